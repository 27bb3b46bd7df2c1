//! Records the policy loss.

use super::{Objective, Plan, RatioLevel};
use crate::gpu::{Job, Kernel, Kind, Reach, SUM};
use crate::later::Later;
use crate::ops::band::RATIO;
use crate::ops::gspo_ratios::gpu::row_sums;
use crate::ops::tally::Tally;
use crate::rows::Spread;
use crate::{Output, Result};

pub(super) fn run(
    plan: &Plan,
    job: &Job,
    grad: Output,
    grad_entropy: Option<Output>,
) -> Result<Later<Tally>> {
    let (call, terms, len) = (plan.call, plan.terms, plan.rows.len());
    let (logp, old_logp) = (job.floats("logp", &call.logp)?, job.floats("old_logp", &call.old_logp)?);
    let mask = job.flags("mask", call.mask.as_ref())?;
    let sums = (call.ratio == RatioLevel::Sequence)
        .then(|| row_sums(job, [&logp, &old_logp], mask.as_ref(), &plan.rows))
        .transpose()?;
    let scales = plan.reducer.record(job, mask.as_ref(), &plan.rows, sums.as_ref())?;
    let grads = job.buffer(Kind::Float, len)?;
    let entropy_grads = grad_entropy.as_ref().map(|_| job.buffer(Kind::Float, len)).transpose()?;
    let kernel = Kernel::new(&[RATIO, include_str!("policy_loss.wgsl")])
        .rows(&job.layout(&plan.rows)?)
        .read("logp", &logp, Reach::Items)
        .read("old_logp", &old_logp, Reach::Items)
        .mask(mask.as_ref(), Reach::Items)
        .read_any("row_sums", sums.as_ref(), Kind::Acc, Reach::Rows)
        .spread(job, "advantages", plan.advantages)?
        .spread(job, "weights", plan.weights)?
        .spread(job, "ref_logp", Spread::or(call.ref_logp.as_ref(), 0.0))?
        .spread(job, "entropy", Spread::or(call.entropy.as_ref(), 0.0))?
        .write("grad", &grads, Reach::Items)
        .write_any("grad_entropy", entropy_grads.as_ref(), Reach::Items)
        .switch("is_cispo", terms.objective == Objective::Cispo)
        .switch("is_sapo", terms.objective == Objective::Sapo)
        .switch("kl_ratio", terms.kl_ratio)
        .bound("dual_clip", terms.dual_clip)
        .float("tau_rising", terms.tau[0])
        .float("tau_falling", terms.tau[1])
        .float("kl_coef", terms.kl_coef)
        .float("ent_coef", terms.ent_coef);
    let sums = job.map_reduce(terms.kl.declare(terms.bounds.declare(scales.declare(kernel))), SUM, len)?;
    job.deliver(&grads, grad)?;
    if let Some((buffer, output)) = entropy_grads.zip(grad_entropy) {
        job.deliver(&buffer, output)?;
    }
    Tally::of(job, &sums)
}
