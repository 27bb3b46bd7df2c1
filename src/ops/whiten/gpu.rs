//! Records whitening.

use super::Whiten;
use crate::gpu::Job;
use crate::rows::Rows;
use crate::{Output, Result};

pub(super) fn run(whiten: &Whiten, job: &Job, output: Output) -> Result<()> {
    let (x, mask) = (job.floats("x", &whiten.x)?, job.flags("mask", whiten.mask.as_ref())?);
    let result = job.map_with_moments(
        (&x, mask.as_ref(), false),
        &Rows::Uniform { count: 1, width: x.len() },
        |kernel| {
            kernel
                .source(include_str!("whiten.wgsl"))
                .float("eps", whiten.eps)
                .float("ddof", whiten.ddof as f64)
        },
    )?;
    job.deliver(&result, output)
}
