//! The recurrence on vectors.
//!
//! A value that may not be used is NaN: a missing bootstrap or final value, and the state behind a
//! masked flag. So one look at the results finds bad inputs and broken endings alike.

use std::ops::Range;

use super::{Bootstrap, Plan};
use crate::Result;
use crate::array::{Pair, with_pair};
use crate::cpu::scan::{self, Along, Chain, Recurrence, Spot};
use crate::cpu::{Flags, Lanes, Mask, RUN, Real, Simd, SpreadSource, Tile, WIDEST, prefetch};
use crate::fault::{self, Alarm};
use crate::rows::Spread;

pub(in crate::ops) fn run(plan: &Plan, alarm: &Alarm, outputs: Pair) -> Result<()> {
    with_pair!(outputs, outputs => scan::run(&Formula { plan, alarm }, &plan.steps, plan.width, outputs))
}

struct Formula<'a> {
    plan: &'a Plan<'a>,
    alarm: &'a Alarm,
}

struct Reader<'a, T> {
    /// The rewards, the values and the final values.
    floats: [SpreadSource<'a, T>; 3],
    /// Absent for a constant, which stays in `f64`.
    discounts: Option<SpreadSource<'a, T>>,
    /// The mask, `terminated` and `truncated`.
    flags: [Flags<'a>; 3],
}

impl<'a, T: Real> Recurrence<T> for Formula<'a> {
    type Reader = Reader<'a, T>;

    #[inline]
    fn reader(&self) -> Self::Reader {
        let Self { plan, alarm } = *self;
        let rewards =
            if let Spread::PerItem(_) = plan.rewards { plan.rewards } else { Spread::Constant(0.0) };
        let source = |spread| SpreadSource::new(spread, &plan.steps);
        Reader {
            floats: [
                source(rewards),
                source(Spread::or(plan.values, 0.0)),
                source(Spread::or(plan.final_values, f64::NAN)),
            ],
            discounts: plan.discount.array().map(|_| source(plan.discount)),
            flags: [
                Flags::mask(plan.mask, alarm),
                Flags::new(plan.terminated, alarm),
                Flags::new(plan.truncated, alarm),
            ],
        }
    }

    #[inline]
    fn start(&self, row: usize, columns: Range<usize>, states: &mut [f64]) {
        let plan = self.plan;
        match (plan.bootstraps(), plan.bootstrap) {
            (Some((array, stride, offset)), _) => array.read(row * stride + offset + columns.start, states),
            (None, Bootstrap::Constant(value)) => states.fill(value),
            (None, _) => states.fill(f64::NAN),
        }
        if let (Bootstrap::ExtraStep(_), Some(mask)) = (plan.bootstrap, plan.mask) {
            let first = (plan.steps.span(row).end - 1) * plan.width + columns.start;
            fault::find(mask, first..first + states.len(), |i, live: u8| {
                states[i - first] = if live == 0 { f64::NAN } else { states[i - first] };
                false
            });
        }
        let payout = if let Spread::PerRow(rewards) = plan.rewards { rewards.get(row) } else { 0.0 };
        states.iter_mut().for_each(|state| *state = payout + plan.carry * *state);
    }

    #[inline(always)]
    fn tile<S: Simd>(
        &self,
        simd: S,
        reader: &mut Self::Reader,
        row: usize,
        mut tile: Range<usize>,
        chain: &mut impl Chain<S>,
        mut outputs: [&mut [T]; 2],
    ) {
        let plan = self.plan;
        let ([rewards, values, finals], [mask, terminated, truncated]) =
            (&mut reader.floats, &mut reader.flags);
        let live = mask.read(simd, tile.clone());
        let truncates = truncated.read(simd, tile.clone()) > 0;
        let ends = terminated.read(simd, tile.clone()) > 0 || truncates;
        if live == 0 && !ends {
            if chain.writes() {
                outputs.iter_mut().for_each(|output| output.fill(T::default()));
            }
            return;
        }
        // In a lone series, live steps that adjoin and end no episode all have the same gain.
        let mut steady = chain.along().is_some() && !ends && reader.discounts.is_none();
        if steady && live < tile.len() {
            let stretch = mask.live(tile.len(), 1);
            steady = stretch.len() == live;
            if steady {
                tile = tile.start + stretch.start..tile.start + stretch.end;
                outputs = outputs.map(|output| narrow(output, stretch.clone()));
            }
        }
        let len = tile.len();
        let reach = chain.reach(len, if steady { WIDEST } else { Lanes::<f64, S>::LEN });
        let lambda = plan.lambda.1.of_row(row);
        self.alarm.raise_if(live > 0 && !(0.0..=1.0).contains(&lambda));
        let surplus = row * plan.values_surplus();
        let steps = Steps {
            len,
            ahead: plan.width.max(256),
            rewards: rewards.read_reaching(simd, tile.clone(), reach),
            values: values.read_reaching(simd, tile.start + surplus..tile.end + surplus, reach),
            finals: if truncates { Some(finals.read_reaching(simd, tile.clone(), reach)) } else { None },
            discounts: reader.discounts.as_mut().map(
                #[inline(always)]
                |source| source.read_reaching(simd, tile, reach),
            ),
            discount: if let Spread::Constant(discount) = plan.discount { discount } else { 0.0 },
            of_value: plan.carry * (1.0 - lambda),
            of_return: plan.carry * lambda,
            flags: &reader.flags,
        };
        let plain = live == len && reach == len && !truncates && steps.discounts.is_none();
        let (widest, [advantages, returns]) = (chain.reach(len, WIDEST) == len, &mut outputs);
        let written = [&mut **advantages, &mut **returns];
        match chain.along() {
            Some(chain) if steady => steps.walk_steady(simd, chain, written),
            _ if !plain => self.alarm.raise_if(!steps.walk(simd, chain, written)),
            _ if widest => steps.walk_plain(simd, chain, WIDEST, written),
            _ => steps.walk_plain(simd, chain, Lanes::<f64, S>::LEN, written),
        }
        if chain.writes() {
            self.alarm.raise_if(!(all_finite(simd, advantages) && all_finite(simd, returns)));
        }
    }
}

/// The part of an output in `range`. The rest is cleared.
fn narrow<T: Real>(output: &mut [T], range: Range<usize>) -> &mut [T] {
    if output.is_empty() {
        return output;
    }
    output[..range.start].fill(T::default());
    output[range.end..].fill(T::default());
    &mut output[range]
}

/// Writes the results that fit in `output` from `start` on.
#[inline(always)]
fn put<T: Real>(results: [T; WIDEST], output: &mut [T], start: usize) {
    let Some(rest) = output.get_mut(start..) else { return };
    match rest.first_chunk_mut() {
        Some(whole) => *whole = results,
        None => rest.copy_from_slice(&{ results }[..rest.len()]),
    }
}

/// Results are checked once they are narrow, and still in the L1 cache.
#[inline(always)]
fn all_finite<T: Real, S: Simd>(simd: S, values: &[T]) -> bool {
    let (lanes, mut probes) = (Lanes::<T, S>::LEN, [Lanes::<T, S>::splat(simd, 0.0); RUN]);
    let runs = values.chunks_exact(RUN * lanes);
    for at in Lanes::offsets_for(simd, runs.remainder()) {
        probes[0] = probes[0].probe(Lanes::load(simd, runs.remainder(), at));
    }
    for run in runs {
        for (i, probe) in probes.iter_mut().enumerate() {
            *probe = probe.probe(Lanes::load(simd, run, i * lanes));
        }
    }
    !((probes[0] + probes[1]) + (probes[2] + probes[3])).tripped()
}

/// One tile's inputs.
struct Steps<'a, T> {
    len: usize,
    /// How many elements back the memory is asked for.
    ahead: usize,
    rewards: Tile<'a, T>,
    values: Tile<'a, T>,
    /// Present if a step is truncated.
    finals: Option<Tile<'a, T>>,
    discounts: Option<Tile<'a, T>>,
    discount: f64,
    /// The shares of a step's value and return in its state.
    of_value: f64,
    of_return: f64,
    flags: &'a [Flags<'a>; 3],
}

/// A vector of steps. The reward of a truncated one includes its final value.
struct Step<S: Simd> {
    reward: Lanes<f64, S>,
    value: Lanes<f64, S>,
    discount: Lanes<f64, S>,
    live: Mask<f64, S>,
    ended: Mask<f64, S>,
}

impl<T: Real> Steps<'_, T> {
    /// Asks for the memory of the spot that is `self.ahead` before the one at `at`. Processors follow a
    /// falling stream poorly, and not at all from one step's strip to the next.
    #[inline(always)]
    fn prefetch(&self, at: usize, outputs: [&[T]; 2]) {
        for line in (0..WIDEST).step_by(64 / size_of::<T>()).rev() {
            let distance = line as isize - self.ahead as isize;
            prefetch(self.rewards.slice(at, WIDEST), distance);
            prefetch(self.values.slice(at, WIDEST), distance);
            for output in outputs.into_iter().filter(|output| !output.is_empty()) {
                prefetch(output, at as isize + distance);
            }
        }
    }

    /// For live steps of a lone series, with one discount and no ending.
    #[inline(always)]
    fn walk_steady<S: Simd>(&self, simd: S, chain: &mut Along<S>, [advantages, returns]: [&mut [T]; 2]) {
        let Self { rewards, values, discount, of_value, of_return, .. } = *self;
        chain.steady(
            self.len,
            discount * of_return,
            #[inline(always)]
            |start, offsets| {
                let (rewards, values) = (rewards.slice(start, WIDEST), values.slice(start, WIDEST));
                for at in Lanes::<f64, S>::offsets(WIDEST).rev() {
                    let value = Lanes::load_wide(simd, values, at) * of_value;
                    Lanes::load_wide(simd, rewards, at).mul_add(of_return, value).store(offsets, at);
                }
            },
            #[inline(always)]
            |start, states| {
                let (rewards, values) = (rewards.slice(start, WIDEST), values.slice(start, WIDEST));
                self.prefetch(start, [advantages, returns]);
                let mut results = [[T::default(); WIDEST]; 2];
                for at in Lanes::<f64, S>::offsets(WIDEST).rev() {
                    let total =
                        Lanes::load(simd, states, at).mul_add(discount, Lanes::load_wide(simd, rewards, at));
                    (total - Lanes::load_wide(simd, values, at)).store_wide(&mut results[0], at);
                    total.store_wide(&mut results[1], at);
                }
                put(results[0], advantages, start);
                put(results[1], returns, start);
            },
        );
    }

    /// For whole spots of live steps, with one discount and no truncation. Most have no ending either.
    #[inline(always)]
    fn walk_plain<S: Simd>(
        &self,
        simd: S,
        chain: &mut impl Chain<S>,
        span: usize,
        [advantages, returns]: [&mut [T]; 2],
    ) {
        let (lanes, terminated) = (Lanes::<f64, S>::LEN, &self.flags[1]);
        let (discount, none) = (Lanes::splat(simd, self.discount), Mask::new(simd, 0));
        chain.walk(
            self.len,
            span,
            #[inline(always)]
            |chain, spot| {
                let (at, ends) = (spot.at, terminated.bits(spot.at) & ((1 << span) - 1));
                let (rewards, values) = (self.rewards.slice(at, span), self.values.slice(at, span));
                self.prefetch(at, [advantages, returns]);
                let mut outputs = [advantages.get_mut(at..at + span), returns.get_mut(at..at + span)];
                macro_rules! vectors {
                    ($cuts:literal) => {
                        for offset in (0..span / lanes).rev().map(|i| i * lanes) {
                            let reward = Lanes::load_wide(simd, rewards, offset);
                            let value = Lanes::load_wide(simd, values, offset);
                            let ended = if $cuts { Mask::new(simd, ends >> offset) } else { none };
                            let step = Step { reward, value, discount, live: !none, ended };
                            let results = self.link::<S, $cuts>(chain, spot.vector(offset, lanes), step);
                            store(results, &mut outputs, offset);
                        }
                    };
                }
                // With no ending in the spot, a NaN that enters it is a fault whatever the gain.
                if ends == 0 { vectors!(false) } else { vectors!(true) }
            },
        );
    }

    /// For any steps. Returns whether their discounts are in range.
    #[inline(always)]
    fn walk<S: Simd>(
        &self,
        simd: S,
        chain: &mut impl Chain<S>,
        [advantages, returns]: [&mut [T]; 2],
    ) -> bool {
        let ([mask, terminated, truncated], mut sound) = (self.flags, !Mask::new(simd, 0));
        chain.walk(
            self.len,
            Lanes::<f64, S>::LEN,
            #[inline(always)]
            |chain, spot| {
                let (at, live) = (spot.at, Mask::new(simd, mask.bits(spot.at) & spot.lanes()));
                let (mut reward, value) = (self.rewards.load_wide(simd, at), self.values.load_wide(simd, at));
                let (mut discount, mut ends) = (Lanes::splat(simd, self.discount), terminated.bits(at));
                if let Some(discounts) = self.discounts {
                    discount = discounts.load_wide(simd, at);
                    sound = sound & (!live | discount.ge(0.0) & discount.le(1.0));
                }
                if let Some(finals) = self.finals {
                    let cut_off = Mask::new(simd, truncated.bits(at) & !ends);
                    reward = cut_off.select(discount.mul_add(finals.load_wide(simd, at), reward), reward);
                    ends |= truncated.bits(at);
                }
                let step =
                    Step { reward, value, discount, live, ended: Mask::new(simd, ends & spot.lanes()) };
                let results = self.link::<S, true>(chain, spot, step);
                store(results, &mut [advantages.get_mut(at..spot.end), returns.get_mut(at..spot.end)], 0);
            },
        );
        sound.all()
    }

    /// The advantages and returns, unless the chain writes none.
    #[inline(always)]
    fn link<S: Simd, const CUTS: bool>(
        &self,
        chain: &mut impl Chain<S>,
        spot: Spot,
        step: Step<S>,
    ) -> Option<[Lanes<f64, S>; 2]> {
        let Step { reward, value, discount, live, ended } = step;
        let gain = ended.select(0.0, live.select(discount * self.of_return, 1.0));
        let offset = live.select(reward.mul_add(self.of_return, value * self.of_value), ended.keep(f64::NAN));
        let next = chain.link::<CUTS>(spot, gain, offset);
        if !chain.writes() {
            return None;
        }
        let total = live.keep(discount.mul_add(ended.select(0.0, next), reward));
        Some([live.keep(total - value), total])
    }
}

#[inline(always)]
fn store<T: Real, S: Simd>(
    results: Option<[Lanes<f64, S>; 2]>,
    outputs: &mut [Option<&mut [T]>; 2],
    at: usize,
) {
    let Some(results) = results else { return };
    for (result, output) in results.into_iter().zip(outputs) {
        if let Some(output) = output {
            result.store_wide(output, at);
        }
    }
}
