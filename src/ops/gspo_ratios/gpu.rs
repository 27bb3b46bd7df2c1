//! Records row sums of log-ratios.

use super::GspoRatios;
use crate::gpu::{Buffer, Job, Kernel, Reach, SUM};
use crate::ops::band::RATIO;
use crate::rows::Rows;
use crate::{Output, Result};

const FORMULA: &str = "
fn formula(i: u32, row: u32) -> f32 { return ratio_of(sums(i).x.x / f32(max(sums(i).n.x, 1u))).value; }
";

/// For each row, an accumulator with its live tokens in `n.x` and the sum of their `new - old` in `x.x`.
pub(in crate::ops) fn row_sums(
    job: &Job,
    [new, old]: [&Buffer; 2],
    mask: Option<&Buffer>,
    rows: &Rows,
) -> Result<Buffer> {
    let kernel = Kernel::new(&[include_str!("gspo_ratios.wgsl")])
        .read("logp", new, Reach::Items)
        .read("old_logp", old, Reach::Items)
        .mask(mask, Reach::Items);
    job.reduce_rows(kernel, SUM, rows)
}

pub(super) fn run(call: &GspoRatios, job: &Job, rows: &Rows, output: Output) -> Result<()> {
    let (new, old) = (job.floats("logp", &call.logp)?, job.floats("old_logp", &call.old_logp)?);
    let mask = job.flags("mask", call.mask.as_ref())?;
    let sums = row_sums(job, [&new, &old], mask.as_ref(), rows)?;
    let ratios =
        job.map_formula(Kernel::new(&[RATIO, FORMULA]).read("sums", &sums, Reach::Items), None, sums.len())?;
    job.deliver(&ratios, output)
}
