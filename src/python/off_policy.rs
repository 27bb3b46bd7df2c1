//! Corrections for data from another policy.

use super::advantages::trajectory;
use super::functions;
use super::results::{ESTIMATES, Fields};
use crate::{ImportanceWeights, VTrace};

functions! {
    /// V-trace (Espeholt et al., 2018), with the arguments and ending rules of `gae`. Returns `Estimates`.
    ///
    /// `logp` is under the policy that is learned, and `old_logp` under the one that acted. With
    /// `ρ = exp(logp - old_logp)`, the TD error `δ`, and `D'` that of the episode's next live step:
    ///
    /// ```text
    /// D          = min(ρ, rho_max) δ + gamma * gae_lambda * min(ρ, c_max) * D'
    /// returns    = values + D
    /// advantages = min(ρ, pg_rho_max) * (δ + gamma * gae_lambda * D')
    /// ```
    ///
    /// A cap of None is no cap. On-policy, the results are those of `gae`.
    ///
    /// >>> vtrace([1.0, 1.0], [0.0, 0.0], [-1.0, -1.0], [-2.0, -1.0], gamma=0.5).returns
    /// array([1.5, 1. ])
    fn vtrace(call: rewards, values, logp, old_logp; *, terminated = None, truncated = None,
        last_value = None, final_values = None, mask = None, gamma = 0.99, gae_lambda = 1.0, rho_max = 1.0,
        c_max = 1.0, pg_rho_max = 1.0, time_axis = 0, device = None, out = None) {
        device.device()?;
        let kernel = VTrace {
            trajectory: trajectory([
                rewards,
                terminated,
                truncated,
                last_value,
                final_values,
                mask,
                gamma,
                time_axis,
            ])?,
            values: values.floats()?,
            logp: logp.floats()?,
            old_logp: old_logp.floats()?,
            gae_lambda: gae_lambda.number()?,
            rho_max: rho_max.maybe_number()?,
            c_max: c_max.maybe_number()?,
            pg_rho_max: pg_rho_max.maybe_number()?,
        };
        let [advantages, returns] = call.pair(kernel.trajectory.rewards.shape(), out)?;
        call.run(|device| kernel.run(device, advantages.1, returns.1))?;
        ESTIMATES.of(advantages.0, returns.0)
    }

    /// Weights for the gap between the engine that sampled and the one that trains. Returns
    /// `ImportanceWeights`.
    ///
    /// `logp` is the trainer's, before the update. A token's ratio is `exp(logp - sampler_logp)` at the
    /// `level` "token", the product over its row at "sequence", and their geometric mean at "geometric".
    /// A ratio outside `[low, high]` becomes the bound with `mode="truncate"`, and 0 with "mask". Pass
    /// the result's `weights`, one a token, to `policy_loss`.
    ///
    /// The log-ratio is clamped to ±20 first. `ess` describes the weights as they are returned, so rows
    /// that all hit one bound or the clamp look alike to it: read it with `mean` and `outside_fraction`.
    ///
    /// >>> result = importance_weights([[-1.0, -1.0]], [[-1.0, -3.0]], high=3.0)
    /// >>> result.weights, round(result.ess, 6)
    /// (array([[1., 3.]]), 1.6)
    fn importance_weights(call: logp, sampler_logp; mask = None; *, lengths = None, level = "token",
        mode = "truncate", low = None, high = None, device = None, out = None) {
        device.device()?;
        let kernel = ImportanceWeights {
            logp: logp.floats()?,
            sampler_logp: sampler_logp.floats()?,
            mask: mask.maybe_array()?,
            lengths: lengths.maybe_host_array()?,
            level: level.choice()?,
            mode: mode.choice()?,
            low: low.maybe_number()?,
            high: high.maybe_number()?,
        };
        let (weights, output) = call.output(kernel.logp.shape(), Some(out))?;
        let stats = call.run(|device| kernel.start(device, output))?;
        Fields::new(call.py).with("weights", weights)?.build_with("ImportanceWeights", stats)
    }
}
