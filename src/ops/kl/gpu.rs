//! Records the estimators.

use super::{Kl, KlEstimate};
use crate::gpu::{Job, Kernel};
use crate::ops::band::RATIO;
use crate::{Output, Result};

const FORMULA: &str = "
fn formula(i: u32, row: u32) -> f32 { return kl_of(checked(ref_logp(i)) - checked(logp(i))).x; }
";

impl Kl {
    /// Gives a shader `kl_of`. It must have [`RATIO`].
    pub(in crate::ops) fn declare(self, kernel: Kernel) -> Kernel {
        kernel
            .source(include_str!("kl.wgsl"))
            .switch("is_k1", self == Self::K1)
            .switch("is_k2", self == Self::K2)
    }
}

pub(super) fn run(call: &KlEstimate, job: &Job, output: Output) -> Result<()> {
    let kernel = Kernel::new(&[RATIO, FORMULA]).input(job, "logp", &call.logp)?.input(
        job,
        "ref_logp",
        &call.ref_logp,
    )?;
    let mask = job.flags("mask", call.mask.as_ref())?;
    let result = job.map_formula(call.kind.declare(kernel), mask.as_ref(), call.logp.len())?;
    job.deliver(&result, output)
}
