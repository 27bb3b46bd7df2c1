//! A summary of a batch.

use crate::cpu::{Extent, Moments};
use crate::error::try_read;
use crate::fault::{self, Alarm, Live};
use crate::{Array, Nan, Result, check};

/// Summarises the live values of an array.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Summarize<'a> {
    /// Of any shape.
    pub x: Array<'a>,
    /// The live values.
    pub mask: Option<Array<'a>>,
    /// The quantiles to find, each in `[0, 1]`.
    pub quantiles: &'a [f64],
    /// The variance divides by `count - ddof`. 0 or 1; 1 by default.
    pub ddof: usize,
    /// What a NaN means.
    pub nan: Nan,
}

/// With no values, every field is 0. So is the `std` of one value.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Summary {
    /// The number of values.
    pub count: usize,
    /// Their mean.
    pub mean: f64,
    /// Their standard deviation.
    pub std: f64,
    /// The least.
    pub min: f64,
    /// The greatest.
    pub max: f64,
    /// The quantile 0.5.
    pub median: f64,
    /// The quantiles that were asked for, interpolated linearly between neighbouring values.
    pub quantiles: Vec<f64>,
}

impl<'a> Summarize<'a> {
    /// With the default options.
    pub fn new(x: impl Into<Array<'a>>) -> Self {
        Self { x: x.into(), mask: None, quantiles: &[], ddof: 1, nan: Nan::Raise }
    }

    /// The summary. It holds a copy of the live values while it selects the quantiles.
    pub fn run(&self) -> Result<Summary> {
        let (x, mask, skip_nan, alarm) =
            (&self.x, self.mask.as_ref(), self.nan == Nan::Skip, Alarm::default());
        check::same_shape(("x", x), &[("mask", mask)])?;
        let ddof = check::ddof(self.ddof)?;
        self.quantiles.iter().try_for_each(|&level| check::fraction("quantiles", level).map(drop))?;
        let (moments, extent) =
            (Moments::of::<f64>(x, mask, skip_nan, &alarm)?, Extent::of::<f64>(x, mask, &alarm)?);
        alarm.explain("x", || {
            let live = Live::new(mask)?;
            fault::first("x", x, "finite", |i, x| !(x.is_finite() || skip_nan && x.is_nan()) && live.at(i))
        })?;
        let mut values = self.live_values()?;
        let (min, max) = if moments.count > 0 { (extent.least, extent.greatest) } else { (0.0, 0.0) };
        let median = quantile(&mut values, 0.5);
        let quantiles = self.quantiles.iter().map(|&level| quantile(&mut values, level)).collect();
        Ok(Summary {
            count: moments.count,
            mean: moments.mean(),
            std: moments.std(ddof),
            min,
            max,
            median,
            quantiles,
        })
    }

    fn live_values(&self) -> Result<Vec<f64>> {
        let mut values = try_read::<f64>(&self.x)?;
        let mut live = self.mask.as_ref().map_or(Ok(Vec::new()), try_read::<u8>)?.into_iter();
        values.retain(|value| live.next() != Some(0) && !value.is_nan());
        Ok(values)
    }
}

/// It reorders `values`.
fn quantile(values: &mut [f64], level: f64) -> f64 {
    let Some(last) = values.len().checked_sub(1) else { return 0.0 };
    let rank = level * last as f64;
    let (_, &mut lower, above) = values.select_nth_unstable_by(rank as usize, f64::total_cmp);
    match rank.fract() {
        0.0 => lower,
        share => lower + share * (above.iter().copied().fold(f64::INFINITY, f64::min) - lower),
    }
}
