//! Records the surrogate.

use super::ClippedSurrogate;
use crate::gpu::{Job, Kernel};
use crate::ops::band::{Bounds, RATIO};
use crate::{Output, Result};

pub(super) fn run(call: &ClippedSurrogate, job: &Job, bounds: Bounds, output: Output) -> Result<()> {
    let kernel = bounds.declare(Kernel::new(&[RATIO, include_str!("surrogate.wgsl")]));
    let result =
        job.pointwise(kernel, &[("ratios", &call.ratios), ("advantages", &call.advantages)], None)?;
    job.deliver(&result, output)
}
