//! Count, mean, spread and minimum of each row.

use super::{Buffer, Job, Kernel, Reach};
use crate::Result;
use crate::rows::Rows;

/// Reads the accumulators that [`Job::moments`] leaves. The mean is `origin_of + shift_of`, kept
/// apart so that a large offset costs no precision.
pub(crate) const MOMENTS: &str = "
fn count_of(m: Acc) -> f32 { return f32(m.n.x); }
fn varies(m: Acc) -> bool { return m.n.w != 0u; }
fn origin_of(m: Acc) -> f32 { return m.x.x; }
fn shift_of(m: Acc) -> f32 { return m.x.y; }
fn lowest_of(m: Acc) -> f32 { return m.x.w; }
fn std_of(m: Acc, ddof: f32) -> f32 { return sqrt(checked(m.x.z) / (count_of(m) - ddof)); }
";

const LOAD: &str = "
fn load(i: u32, row: u32) -> Acc {
    if !mask(i) || (skip_nan && is_nan(values(i))) { return empty(); }
    let x = checked(values(i));
    return Acc(vec4(x, 0.0, 0.0, x), vec4(1u, 0u, 0u, 0u));
}
";

impl Job {
    /// The moments of the values that `mask` keeps, less the NaNs if `skip_nan`.
    pub fn moments(
        &self,
        values: &Buffer,
        mask: Option<&Buffer>,
        skip_nan: bool,
        rows: &Rows,
    ) -> Result<Buffer> {
        let kernel = Kernel::new(&[LOAD])
            .read("values", values, Reach::Items)
            .mask(mask, Reach::Items)
            .switch("skip_nan", skip_nan);
        self.reduce_rows(kernel, include_str!("moments.wgsl"), rows)
    }
}
