//! Records whitening.

use super::Whiten;
use crate::gpu::{Job, Kernel, MOMENTS, Reach};
use crate::rows::Rows;
use crate::{Output, Result};

pub(super) fn run(whiten: &Whiten, job: &Job, output: Output) -> Result<()> {
    let (x, mask) = (job.floats("x", &whiten.x)?, job.flags("mask", whiten.mask.as_ref())?);
    let moments = job.moments(&x, mask.as_ref(), false, &Rows::Uniform { count: 1, width: x.len() })?;
    let kernel = Kernel::new(&[MOMENTS, include_str!("whiten.wgsl")])
        .read("values", &x, Reach::Items)
        .read("moments", &moments, Reach::Whole)
        .float("eps", whiten.eps)
        .float("ddof", whiten.ddof as f64);
    let result = job.map_formula(kernel, mask.as_ref(), x.len())?;
    job.deliver(&result, output)
}
