//! The Gaussian loss on vectors, a block of samples at a time.
//!
//! A block is walked in strips one vector wide, so that what depends on the column stays in registers.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use super::{HALF_LN_TWO_PI, Outputs, Plan};
use crate::array::any_double;
use crate::cpu::{
    Lanes, Mask, Merge, RUN, Real, Simd, Source, Sum, TILE, Tile, TileSource, WIDEST, Wide, map_reduce,
    parts, prefetch, vectorized,
};
use crate::fault::Alarm;
use crate::ops::heads::cpu::{BLOCK, Block};
use crate::ops::tally::Tally;
use crate::{Output, Result};

/// The gradient of a shared `log_std`. Empty for no work.
#[derive(Default)]
struct Columns(SmallVec<[f64; 64]>);

impl Merge for Columns {
    fn merge(&mut self, later: Self) {
        self.0.resize(later.0.len(), 0.0);
        self.0.iter_mut().zip(later.0).for_each(|(sum, part)| *sum += part);
    }
}

pub(super) fn run(plan: &Plan, alarm: &Alarm, outputs: Outputs) -> Result<Tally> {
    let inputs =
        [plan.mean, plan.log_std, &plan.head.samples.actions].map(Some).into_iter().chain(plan.head.inputs());
    let tally =
        match any_double(inputs, &[&outputs.grad_mean, &outputs.grad_log_std, &outputs.logp].map(Some)) {
            true => typed::<f64>(plan, alarm, outputs),
            false => typed::<f32>(plan, alarm, outputs),
        };
    Ok(tally?.checked(alarm))
}

fn typed<T: Real>(
    plan: &Plan,
    alarm: &Alarm,
    Outputs { grad_mean, mut grad_log_std, logp }: Outputs,
) -> Result<Tally> {
    let (width, scale, len) = (plan.head.width, plan.head.scale(alarm)?, grad_log_std.len());
    let per_sample = (!plan.shared).then(|| Wide(grad_log_std.slice(0..len), width));
    let outputs = ((Wide(grad_mean, width), per_sample), logp);
    let (tally, Columns(mut sums)) =
        map_reduce(plan.head.count, 2 * width + 8, outputs, |range, ((grad_mean, per_sample), logp)| {
            let task = Task { plan, alarm, scale, range, grad_mean: grad_mean.0, logp };
            match per_sample {
                None => vectorized!(|simd| task.run::<T, _, true>(simd, Output::F32(&mut []))),
                Some(Wide(grad, _)) => vectorized!(|simd| task.run::<T, _, false>(simd, grad)),
            }
        })?;
    if plan.shared {
        sums.resize(width, 0.0);
        alarm.raise_if(sums.iter().any(|sum| sum.is_nan()) || grad_log_std.assign(&sums).is_err());
    }
    Ok(tally)
}

struct Task<'a, 'o> {
    plan: &'a Plan<'a>,
    alarm: &'a Alarm,
    scale: f64,
    range: Range<usize>,
    grad_mean: Output<'o>,
    logp: Output<'o>,
}

impl Task<'_, '_> {
    /// With a `SHARED` `log_std`, its gradient is returned and not written.
    #[inline(always)]
    fn run<T: Real, S: Simd, const SHARED: bool>(
        self,
        simd: S,
        mut grad_log_std: Output,
    ) -> (Tally, Columns) {
        let Self { plan, alarm, scale, range, mut grad_mean, mut logp } = self;
        let (width, mut block) = (plan.head.width, Block::<T, S>::new(simd, &plan.head, scale, alarm));
        let mut means = TileSource::<T>::new(plan.mean);
        let mut log_stds = TileSource::<T>::new(plan.log_std);
        let mut actions = TileSource::<T>::new(&plan.head.samples.actions);
        let (mut columns, mut inverses) = (Columns::default(), SmallVec::<[T; 64]>::new());
        let (mut log_scales, mut steepest) = ([0.0; BLOCK], [Lanes::<T, S>::splat(simd, 0.0); 2]);
        if SHARED {
            let mut source = Source::<T>::new(plan.log_std);
            let (log_std, padded) = (source.read(0..width), width.next_multiple_of(WIDEST));
            (columns.0, inverses) = (smallvec![0.0; padded], smallvec![T::default(); padded]);
            for at in Lanes::offsets_for(simd, log_std) {
                (-Lanes::load(simd, log_std, at)).exp().store(&mut inverses, at);
            }
            log_scales = [log_std.iter().map(|&x| x.into()).sum(); BLOCK];
        }
        for samples in parts(range.clone(), (2 * TILE / width / WIDEST * WIDEST).clamp(WIDEST, BLOCK)) {
            let (first, count) = (samples.start - range.start, samples.len());
            let (elements, own) =
                (samples.start * width..samples.end * width, first * width..(first + count) * width);
            let rows = Rows::<T, S, SHARED> {
                simd,
                width,
                count,
                means: means.read(elements.clone()),
                actions: actions.read(elements.clone()),
                spreads: if SHARED { Tile::new(&inverses) } else { log_stds.read(elements) },
            };
            let squares = rows.totals::<false>();
            if !SHARED {
                log_scales = rows.totals::<true>();
            }
            for i in 0..BLOCK {
                let constant = log_scales[i] + width as f64 * HALF_LN_TWO_PI;
                block.set(i, -0.5 * squares[i] - constant, constant + 0.5 * width as f64);
            }
            let all_live = block.open(samples.clone());
            block.close(samples, logp.slice(first..first + count));
            let grads = [grad_mean.slice(own.clone()), grad_log_std.slice(if SHARED { 0..0 } else { own })];
            steepest = rows.backward(&block, all_live, grads, &mut columns.0, steepest);
        }
        alarm.raise_if(steepest[0].overflows(&grad_mean) || steepest[1].overflows(&grad_log_std));
        (block.total(), columns)
    }
}

/// The inputs of a block.
#[derive(Clone, Copy)]
struct Rows<'a, T, S, const SHARED: bool> {
    simd: S,
    width: usize,
    count: usize,
    means: Tile<'a, T>,
    actions: Tile<'a, T>,
    /// One row of `1 / std` if that is `SHARED`, else every row's `log_std`.
    spreads: Tile<'a, T>,
}

impl<T: Real, S: Simd, const SHARED: bool> Rows<'_, T, S, SHARED> {
    /// `z` and `1 / std` from element `at` on. `shared` is the strip's vector of `self.spreads`.
    #[inline(always)]
    fn standardized(&self, at: usize, shared: Lanes<T, S>) -> (Lanes<T, S>, Lanes<T, S>) {
        let inverse = if SHARED { shared } else { (-self.spreads.load(self.simd, at)).exp() };
        ((self.actions.load(self.simd, at) - self.means.load(self.simd, at)) * inverse, inverse)
    }

    /// Each row's sum of `z²`, or of the `LOGS` of its spreads. Those past the last row are junk.
    #[inline(always)]
    fn totals<const LOGS: bool>(&self) -> [f64; BLOCK] {
        let (Self { simd, width, count, .. }, lanes) = (*self, Lanes::<T, S>::LEN);
        let mut totals = [0.0; BLOCK];
        for rows in parts(0..count, lanes) {
            for run in parts(0..width, RUN * lanes) {
                let mut sums = [Lanes::splat(simd, 0.0); WIDEST];
                for column in Lanes::<T, S>::offsets(run.len()).map(|at| run.start + at) {
                    let (inside, shared) =
                        (Mask::leading(simd, width - column), self.spreads.load(simd, column));
                    for (i, sum) in sums[..lanes].iter_mut().enumerate() {
                        let at = (rows.start + i) * width + column;
                        *sum = if LOGS {
                            *sum + inside.keep(self.spreads.load(simd, at))
                        } else {
                            let z = inside.keep(self.standardized(at, shared).0);
                            z.mul_add(z, *sum)
                        };
                    }
                }
                Sum::add_each(Lanes::totals(sums), &mut totals[rows.start..][..lanes], 0);
            }
        }
        totals
    }

    /// Writes the gradients, or adds that of a shared `log_std` to `columns`, and returns `steepest` widened to them.
    #[inline(always)]
    fn backward(
        &self,
        block: &Block<T, S>,
        all_live: bool,
        [mut grad_mean, mut grad_log_std]: [Output; 2],
        columns: &mut [f64],
        mut steepest: [Lanes<T, S>; 2],
    ) -> [Lanes<T, S>; 2] {
        let (Self { simd, width, count, .. }, lanes) = (*self, Lanes::<T, S>::LEN);
        let (zero, of_entropy) = (Lanes::splat(simd, 0.0), Lanes::splat(simd, block.of_entropy()));
        // The last strip's vectors run over into the next row, so it is written first. What those lanes
        // add up to is dropped.
        for column in Lanes::<T, S>::offsets(width).rev() {
            let (inside, shared) = (Mask::leading(simd, width - column), self.spreads.load(simd, column));
            let (mut sums, [mut of_mean, mut of_log_std]) = ([0.0; WIDEST], [zero; 2]);
            for rows in parts(0..count, RUN) {
                let mut sum = zero;
                for row in rows {
                    let (at, slope) = (row * width + column, block.slope(row));
                    let (z, inverse) = self.standardized(at, shared);
                    // The next block arrives meanwhile.
                    prefetch(self.means.slice(at, lanes), (count * width) as isize);
                    prefetch(self.actions.slice(at, lanes), (count * width) as isize);
                    let (by_mean, by_log_std) = match all_live || block.is_live(row) {
                        true => (z * slope * inverse, z.mul_add(z, -1.0).mul_add(slope, of_entropy)),
                        false => (zero, zero),
                    };
                    by_mean.write(&mut grad_mean, at);
                    of_mean = of_mean.envelope(by_mean);
                    if SHARED {
                        sum = sum + by_log_std;
                    } else {
                        by_log_std.write(&mut grad_log_std, at);
                        of_log_std = of_log_std.envelope(by_log_std);
                    }
                }
                Sum::add_each(sum, &mut sums[..lanes], 0);
            }
            steepest =
                [steepest[0].envelope(inside.keep(of_mean)), steepest[1].envelope(inside.keep(of_log_std))];
            if SHARED {
                columns[column..width].iter_mut().zip(sums).for_each(|(column, sum)| *column += sum);
            }
        }
        steepest
    }
}
