//! Records group advantages.

use super::{Baseline, GroupAdvantages, Members, Scale};
use crate::gpu::{Buffer, Job, Kernel, Kind, MIXED, Reach};
use crate::rows::Rows;
use crate::{Output, Result};

/// Checks that the pieces of a rollout carry its reward.
const SAME_REWARD: &str = "
fn apply(i: u32, row: u32) {
    let skipped = is_nan(own(i));
    fail_if(skipped != is_nan(first(i)) || (!skipped && own(i) != first(i)));
}
";

pub(super) fn run(members: &Members, job: &Job, call: &GroupAdvantages, output: Output) -> Result<()> {
    let (rows, samples) = (&members.grouping.rows, job.floats("rewards", members.rewards)?);
    let rewards = members.grouping.gather(job, &samples)?;
    let whole = Rows::Uniform { count: 1, width: rows.len() };
    let batch = (call.scale == Scale::Batch)
        .then(|| job.moments(&rewards, None, members.skip_nan, &whole))
        .transpose()?;
    let middles = (call.baseline == Baseline::Median)
        .then(|| middles(job, &rewards, members.skip_nan, rows))
        .transpose()?;
    let mut advantages = job.map_with_moments((&rewards, None, members.skip_nan), rows, |kernel| {
        kernel
            .source(include_str!("groups.wgsl"))
            .read_any("batch", batch.as_ref(), Kind::Acc, Reach::Whole)
            .read_any("middles", middles.as_ref(), Kind::Acc, Reach::Rows)
            .switch("from_min", call.baseline == Baseline::Min)
            .switch("leaves_one_out", call.baseline == Baseline::LeaveOneOut)
            .switch("by_group", call.scale == Scale::Group)
            .float("eps", call.eps)
            .float("ddof", call.ddof as f64)
    })?;
    if let Some(order) = &members.grouping.order {
        let positions = job.positions("groups", &order.members)?;
        advantages = job.gather(&advantages, &positions)?;
        if rows.len() < samples.len() {
            let first = job.gather(&rewards, &positions)?;
            let kernel = Kernel::new(&[SAME_REWARD]).read("own", &samples, Reach::Items).read(
                "first",
                &first,
                Reach::Items,
            );
            job.map(kernel, samples.len())?;
        }
    }
    job.deliver(&advantages, output)
}

/// Selects each group's middle rewards, two bits a pass: see `median.wgsl`.
fn middles(job: &Job, rewards: &Buffer, skip_nan: bool, rows: &Rows) -> Result<Buffer> {
    let moments = job.moments(rewards, None, skip_nan, rows)?;
    let mut found = job.buffer(Kind::Acc, rows.count())?;
    for pass in 0..=16 {
        let kernel = Kernel::new(&[include_str!("median.wgsl")])
            .read("rewards", rewards, Reach::Items)
            .read("moments", &moments, Reach::Rows)
            .read("found", &found, Reach::Rows)
            .uint("known_bits", 2 * pass);
        found = job.reduce_rows(kernel, MIXED, rows)?;
    }
    Ok(found)
}
