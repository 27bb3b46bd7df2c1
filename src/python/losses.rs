//! Ratios, and the losses of token batches.

use pyo3::PyResult;

use super::argument::{self, Argument, band};
use super::functions;
use super::results::Fields;
use crate::{Array, ClippedSurrogate, GspoRatios, KlEstimate, Reduce, ValueLoss};

fn reduce<'c>(arguments: [Argument<'c, '_>; 6]) -> PyResult<Reduce<'c>> {
    let [reduction, total_tokens, total_rows, total_groups, groups, group_size] = arguments;
    Ok(Reduce {
        reduction: reduction.choice()?,
        total_tokens: total_tokens.maybe_number()?,
        total_rows: total_rows.maybe_number()?,
        total_groups: total_groups.maybe_number()?,
        groups: argument::groups(groups, group_size)?,
    })
}

/// The shape of one result for each row of a token batch. The kernel refuses what is no such batch.
pub(super) fn per_row(tokens: &Array, lengths: Option<&Array>) -> [usize; 1] {
    [lengths.unwrap_or(tokens).shape().first().copied().unwrap_or_default()]
}

/// `policy_loss` and `gspo_loss`, which differ in `ratio` and one default.
macro_rules! policy_loss {
    ($(#[doc = $doc:literal])* $name:ident, $new:ident, $reduction:tt $(, $ratio:ident)?) => {
        $crate::python::functions! {
            $(#[doc = $doc])*
            fn $name(call: logp, old_logp, advantages; mask = None; *, lengths = None, objective = "clip",
                $($ratio = "token",)? clip = None, clip_low = None, clip_high = None, dual_clip = None,
                tau = None, weights = None, ref_logp = None, kl_coef = 0.0, kl = "k3", kl_ratio = False,
                entropy = None, ent_coef = 0.0, reduction = $reduction, total_tokens = None,
                total_rows = None, total_groups = None, groups = None, group_size = None, device = None,
                out = None) {
                use $crate::python::argument::{Argument, band};
                device.device()?;
                let (logp, old_logp) = (logp.floats()?, old_logp.floats()?);
                let reduce = [reduction, total_tokens, total_rows, total_groups, groups, group_size];
                let kernel = $crate::PolicyLoss {
                    mask: mask.maybe_array()?,
                    lengths: lengths.maybe_host_array()?,
                    objective: objective.choice()?,
                    $(ratio: $ratio.choice()?,)?
                    band: band(clip, clip_low, clip_high)?,
                    dual_clip: dual_clip.maybe_number()?,
                    tau: tau.optional(Argument::pair)?,
                    weights: weights.maybe_floats()?,
                    ref_logp: ref_logp.maybe_floats()?,
                    kl_coef: kl_coef.number()?,
                    kl: kl.choice()?,
                    kl_ratio: kl_ratio.switch()?,
                    entropy: entropy.maybe_floats()?,
                    ent_coef: ent_coef.number()?,
                    reduce: super::reduce(reduce)?,
                    ..$crate::PolicyLoss::$new(logp, old_logp, advantages.floats()?)
                };
                let (grad, output) = call.gradient(&kernel.logp, Some(out))?;
                let by_entropy = kernel.entropy.as_ref().map(|entropy| call.gradient(entropy, None));
                let (grad_entropy, second) = by_entropy.transpose()?.unzip();
                let stats = call.run(|device| kernel.start(device, output, second))?;
                let fields = super::Fields::new(call.py).with("grad", grad)?.with("grad_entropy", grad_entropy)?;
                fields.build_with("PolicyLoss", stats.map($crate::python::results::WithReference))
            }
        }
    };
}

pub(super) mod policy {
    policy_loss! {
        /// The policy loss of a token batch, and its gradient by `logp`. Returns `PolicyLoss`.
        ///
        /// `advantages` and `weights` are per-token or per-row. With `ρ = exp(logp - old_logp)`, a token's
        /// loss is `weights * objective + kl_coef * kl_estimate - ent_coef * entropy`:
        ///
        /// ```text
        /// "clip"   -min(ρ A, clamp(ρ) A); with dual_clip=c and A < 0, at most -c A
        /// "cispo"  -stop_gradient(clamp(ρ)) A logp
        /// "sapo"   -A (4 / τ) sigmoid(τ (ρ - 1)); τ is tau[0] where A > 0, else tau[1]
        /// ```
        ///
        /// The band is `[1 - clip_low, 1 + clip_high]`; a side that is not given is `clip`, else 0.2.
        /// `ratio="sequence"` gives every token its row's GSPO ratio, and the band 3e-4 and 4e-4.
        /// `kl_ratio=True` multiplies the KL term by `ρ`, gradient included. `reduction` is one of:
        ///
        /// ```text
        /// "token_mean"   token losses / live tokens, or total_tokens
        /// "seq_mean"     row means / rows with a live token, or total_rows
        /// "seq_sum"      token losses / rows with a live token, or total_rows
        /// "prompt_mean"  token means of the groups of rows / groups with a live token, or total_groups
        /// "sum"          token losses
        /// ```
        ///
        /// With the whole batch's totals, micro-batches add up to the whole batch. For "prompt_mean", rows
        /// form groups by `groups` or `group_size`, as in `group_advantages`, and a micro-batch must hold
        /// whole groups.
        ///
        /// Continue the gradient with `logp.backward(torch.from_numpy(result.grad))`. If a per-token
        /// `entropy` was given, `grad_entropy` is the derivative by that.
        ///
        /// >>> result = policy_loss([[-1.0, -1.0]], [[-1.0, -2.0]], [1.0])
        /// >>> result.loss, result.grad, result.clip_fraction
        /// (-1.1, array([[-0.5, -0. ]]), 0.5)
        policy_loss, new, "token_mean", ratio
    }
}

pub(super) mod gspo {
    policy_loss! {
        /// GSPO's loss (Zheng et al., 2025): `policy_loss` with `ratio="sequence"`, and "seq_mean" by
        /// default.
        ///
        /// >>> gspo_loss([[-1.0, -1.0]], [[-0.5, -1.5]], [2.0]).grad
        /// array([[-1., -1.]])
        gspo_loss, gspo, "seq_mean"
    }
}

functions! {
    /// GSPO's ratio of each row, `exp(mean of logp - old_logp)`, as `[B]`. An empty row has 1.
    ///
    /// >>> gspo_ratios([-1.0, -2.0], [-2.0, -1.0], lengths=[2, 0])
    /// array([1., 1.])
    fn gspo_ratios(call: logp, old_logp; mask = None; *, lengths = None, device = None, out = None) {
        device.device()?;
        let (mask, lengths) = (mask.maybe_array()?, lengths.maybe_host_array()?);
        let kernel = GspoRatios { logp: logp.floats()?, old_logp: old_logp.floats()?, mask, lengths };
        call.fill(&per_row(&kernel.logp, kernel.lengths.as_ref()), out, |device, output| {
            kernel.run(device, output)
        })
    }

    /// `min(ratios * A, clamp(ratios) * A)` for each element, with the band of `policy_loss`.
    ///
    /// >>> clipped_surrogate([2.0, 2.0], [1.0, -1.0])
    /// array([ 1.2, -2. ])
    fn clipped_surrogate(call: ratios, advantages; *, clip = None, clip_low = None, clip_high = None,
        device = None, out = None) {
        device.device()?;
        let band = band(clip, clip_low, clip_high)?;
        let kernel = ClippedSurrogate { ratios: ratios.floats()?, advantages: advantages.floats()?, band };
        call.fill(kernel.ratios.shape(), out, |device, output| kernel.run(device, output))
    }

    /// An estimate of KL(policy || reference) for each element (Schulman, 2020).
    ///
    /// With `x = ref_logp - logp`, "k1" is `-x`, "k2" is `x * x / 2`, and "k3" is `exp(x) - 1 - x` with `x`
    /// clamped to ±20.
    ///
    /// >>> kl_estimate([-1.0, -1.0], [-3.0, -1.0], kind="k2")
    /// array([2., 0.])
    fn kl_estimate(call: logp, ref_logp; mask = None; *, kind = "k3", device = None, out = None) {
        device.device()?;
        let (mask, kind) = (mask.maybe_array()?, kind.choice()?);
        let kernel = KlEstimate { logp: logp.floats()?, ref_logp: ref_logp.floats()?, mask, kind };
        call.fill(kernel.logp.shape(), out, |device, output| kernel.run(device, output))
    }

    /// The loss `(values - returns)**2 / 2`, and its gradient by `values`. Returns `ValueLoss`.
    ///
    /// `clip` and `old_values` come together. Where `|values - old_values| > clip`, there is also the term
    /// of the value clamped to `old_values ± clip`, which has no gradient: "max" takes the larger term,
    /// and "clamp" (Stable-Baselines3's) the clamped one. The reductions are those of `policy_loss`.
    ///
    /// >>> result = value_loss([1.0, 3.0], [0.0, 1.0])
    /// >>> result.loss, result.grad
    /// (1.25, array([0.5, 1. ]))
    fn value_loss(call: values, returns; mask = None; *, lengths = None, old_values = None, clip = None,
        clip_mode = "max", reduction = "token_mean", total_tokens = None, total_rows = None,
        total_groups = None, groups = None, group_size = None, device = None, out = None) {
        device.device()?;
        let kernel = ValueLoss {
            values: values.floats()?,
            returns: returns.floats()?,
            mask: mask.maybe_array()?,
            lengths: lengths.maybe_host_array()?,
            old_values: old_values.maybe_floats()?,
            clip: clip.maybe_number()?,
            clip_mode: clip_mode.choice()?,
            reduce: reduce([reduction, total_tokens, total_rows, total_groups, groups, group_size])?,
        };
        let (grad, output) = call.gradient(&kernel.values, Some(out))?;
        let stats = call.run(|device| kernel.start(device, output))?;
        Fields::new(call.py).with("grad", grad)?.build_with("ValueLoss", stats)
    }
}
