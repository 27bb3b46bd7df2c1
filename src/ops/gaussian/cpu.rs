//! The Gaussian loss on vectors, a block of samples at a time.
//!
//! Only the sums go row by row. The rest treats a block as one flat array, so any width fills the lanes.

use std::ops::Range;

use smallvec::SmallVec;

use super::{HALF_LN_TWO_PI, Outputs, Plan};
use crate::array::any_double;
use crate::cpu::{
    Lanes, Mask, Merge, Real, Simd, Source, Sum, WIDEST, Wide, map_reduce, prefetch, vectorized,
};
use crate::fault::Alarm;
use crate::ops::heads::cpu::Block;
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
            let grads = (grad_mean.0, per_sample.map(|wide| wide.0));
            vectorized!(|simd| samples(
                Block::<T, _>::new(simd, &plan.head, scale, alarm),
                simd,
                plan,
                range,
                grads,
                logp,
                alarm
            ))
        })?;
    if plan.shared {
        sums.resize(width, 0.0);
        alarm.raise_if(sums.iter().any(|sum| sum.is_nan()) || grad_log_std.assign(&sums).is_err());
    }
    Ok(tally)
}

/// A value for each element of a block, and a vector's worth of padding. Only very wide rows allocate.
type Scratch<T> = SmallVec<[T; 1536]>;

/// Fills `inverses` with `1 / std`.
#[inline(always)]
fn invert<T: Real, S: Simd>(simd: S, log_std: &[T], inverses: &mut [T]) {
    for at in Lanes::offsets_for(simd, log_std) {
        (-Lanes::load(simd, log_std, at)).exp().store(inverses, at);
    }
}

/// The sum of the first `width` values, or of their squares.
#[inline(always)]
fn total<T: Real, S: Simd, const SQUARES: bool>(simd: S, values: &[T], width: usize) -> f64 {
    let lanes = Lanes::<f64, S>::LEN;
    let last = width.saturating_sub(1) / lanes * lanes;
    let tail = Mask::leading(simd, width - last).keep(Lanes::load_wide(simd, values, last));
    let mut sum = if SQUARES { tail * tail } else { tail };
    for whole in values[..last].chunks_exact(lanes) {
        let x = Lanes::load_wide(simd, whole, 0);
        sum = if SQUARES { x.mul_add(x, sum) } else { x + sum };
    }
    sum.total()
}

#[inline(always)]
fn samples<T: Real, S: Simd>(
    mut block: Block<T, S>,
    simd: S,
    plan: &Plan,
    range: Range<usize>,
    (mut grad_mean, mut grad_log_std): (Output, Option<Output>),
    mut logp: Output,
    alarm: &Alarm,
) -> (Tally, Columns) {
    let (width, shared, lanes) = (plan.head.width, plan.shared, Lanes::<T, S>::LEN);
    let [mut means, mut log_stds, mut actions] =
        [plan.mean, plan.log_std, &plan.head.samples.actions].map(Source::<T>::new);
    let longest = plan.head.blocks(range.clone()).next().map_or(0, |samples| samples.len() * width);
    let (mut zs, mut inverses, mut slopes, mut sums) =
        (Scratch::new(), Scratch::new(), Scratch::new(), Scratch::new());
    for scratch in [&mut zs, &mut inverses, &mut slopes] {
        scratch.resize(longest + WIDEST, T::default());
    }
    let (zs, inverses, slopes) = (&mut zs[..], &mut inverses[..], &mut slopes[..]);
    let mut log_scale = 0.0;
    if shared {
        sums.resize(longest + WIDEST, 0.0);
        let log_std = log_stds.read(0..width);
        log_scale = total::<T, S, false>(simd, log_std, width);
        invert(simd, log_std, inverses);
        let mut filled = width;
        while filled < longest {
            inverses.copy_within(..filled.min(longest - filled), filled);
            filled *= 2;
        }
    }
    let (sums, zero, of_entropy) = (&mut sums[..], Lanes::<T, S>::splat(simd, 0.0), block.of_entropy());
    let (mut steepest_mean, mut steepest_log_std) = (zero, zero);
    for samples in plan.head.blocks(range.clone()) {
        let (first, count, len) = (samples.start - range.start, samples.len(), samples.len() * width);
        let elements = samples.start * width..samples.end * width;
        let (means, actions) = (&means.read(elements.clone())[..len], &actions.read(elements.clone())[..len]);
        let log_stds = if shared { &[] } else { log_stds.read(elements) };
        invert(simd, log_stds, inverses);
        for (((z, inverse), mean), action) in zs.iter_mut().zip(&*inverses).zip(means).zip(actions) {
            *z = (*action - *mean) * *inverse;
        }
        let all_live = block.open(samples.clone());
        for i in 0..count {
            // The next block arrives while this one is summed.
            prefetch(means, (len + i * width) as isize);
            prefetch(actions, (len + i * width) as isize);
            let log_scale =
                if shared { log_scale } else { total::<T, S, false>(simd, &log_stds[i * width..], width) };
            let constant = log_scale + width as f64 * HALF_LN_TWO_PI;
            let squares = total::<T, S, true>(simd, &zs[i * width..], width);
            block.set(i, -0.5 * squares - constant, constant + 0.5 * width as f64);
        }
        block.close(samples.clone(), logp.slice(first..first + count));
        // Whole vectors run over into the next row, which then overwrites them. NaN marks what is not live.
        for i in 0..count {
            let slope = if all_live || block.is_live(i) { block.upstream(i)[0] } else { f64::NAN };
            for lanes in slopes[i * width..][..width.next_multiple_of(lanes)].chunks_exact_mut(lanes) {
                lanes.fill(T::from_f64(slope));
            }
        }
        Lanes::splat(simd, f64::NAN).store(slopes, len);
        let span = first * width..first * width + len;
        let (mut grad_mean, mut grad_log_std) =
            (grad_mean.slice(span.clone()), grad_log_std.as_mut().map(|grad| grad.slice(span)));
        let vectors =
            zs.chunks_exact(lanes).zip(inverses.chunks_exact(lanes)).zip(slopes.chunks_exact(lanes));
        for (at, ((z, inverse), slope)) in Lanes::<T, S>::offsets(len).zip(vectors) {
            let (z, slope) = (Lanes::load(simd, z, 0), Lanes::load(simd, slope, 0));
            let live = slope.eq(slope);
            let by_mean = live.keep(z * slope * Lanes::load(simd, inverse, 0));
            let by_log_std = live.keep(z.mul_add(z, -1.0).mul_add(slope, of_entropy));
            by_mean.write(&mut grad_mean, at);
            steepest_mean = steepest_mean.envelope(by_mean);
            match &mut grad_log_std {
                Some(grad) => {
                    by_log_std.write(grad, at);
                    steepest_log_std = steepest_log_std.envelope(by_log_std);
                }
                None => Sum::add_each(by_log_std, &mut sums[at..at + lanes], 0),
            }
        }
    }
    alarm.raise_if(steepest_mean.overflows(&grad_mean));
    let mut columns = Columns::default();
    if let Some(grad) = &grad_log_std {
        alarm.raise_if(steepest_log_std.overflows(grad));
    } else {
        columns.0.resize(width, 0.0);
        for row in sums[..longest].chunks_exact(width) {
            columns.0.iter_mut().zip(row).for_each(|(sum, part)| *sum += part);
        }
    }
    (block.total(), columns)
}
