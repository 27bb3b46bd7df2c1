//! V-trace on vectors. The TD errors wait in the advantages until the second scan replaces them.

use std::ops::Range;

use super::Plan;
use crate::array::{Pair, with_pair};
use crate::cpu::scan::{self, Chain, Recurrence};
use crate::cpu::{Flags, Lanes, Mask, Real, Simd, Source};
use crate::fault::Alarm;
use crate::ops::band::Ratio;
use crate::ops::gae;
use crate::{Output, Result};

pub(super) fn run(plan: &Plan, alarm: &Alarm, outputs: Pair) -> Result<()> {
    with_pair!(outputs, outputs => {
        gae::cpu::run(&plan.errors, alarm, Pair::only(0, Output::from(&mut *outputs[0])))?;
        scan::run(&Formula { plan, alarm }, &plan.errors.steps, plan.errors.width, outputs)
    })
}

struct Formula<'a> {
    plan: &'a Plan<'a>,
    alarm: &'a Alarm,
}

struct Reader<'a, T> {
    /// The values, `logp` and `old_logp`.
    floats: [Source<'a, T>; 3],
    /// Absent for a constant, which stays in `f64`.
    discounts: Option<Source<'a, T>>,
    /// The mask, `terminated` and `truncated`.
    flags: [Flags<'a>; 3],
}

impl<'a, T: Real> Recurrence<T> for Formula<'a> {
    type Reader = Reader<'a, T>;

    fn reader(&self) -> Self::Reader {
        let (Plan { call, errors, .. }, alarm) = (self.plan, self.alarm);
        Reader {
            floats: [&call.values, &call.logp, &call.old_logp].map(Source::new),
            discounts: errors.discount.array().map(Source::new),
            flags: gae::cpu::flags(errors, alarm),
        }
    }

    fn start(&self, _: usize, _: Range<usize>, states: &mut [f64]) {
        states.fill(0.0);
    }

    #[inline(always)]
    fn tile<S: Simd>(
        &self,
        simd: S,
        reader: &mut Self::Reader,
        row: usize,
        tile: Range<usize>,
        chain: &mut impl Chain<S>,
        [advantages, returns]: [&mut [T]; 2],
    ) {
        let (lambda, [rho_max, c_max, pg_rho_max]) = (self.plan.call.gae_lambda, self.plan.caps);
        for flags in &mut reader.flags {
            flags.read(simd, tile.clone());
        }
        let ([values, logp, old_logp], [mask, terminated, truncated]) = (&mut reader.floats, &reader.flags);
        let surplus = row * self.plan.errors.values_surplus();
        let values = values.read(tile.start + surplus..tile.end + surplus);
        let (logp, old_logp) = (logp.read(tile.clone()), old_logp.read(tile.clone()));
        let discounts = reader.discounts.as_mut().map(|source| source.read(tile));
        let discount = if discounts.is_none() { self.plan.errors.discount.of_row(row) } else { 0.0 };
        let mut sound = !Mask::<f64, S>::new(simd, 0);
        chain.walk(
            logp.len(),
            #[inline(always)]
            |chain, run| {
                for column in Lanes::<f64, S>::offsets(run.len()).rev() {
                    let at = run.start + column;
                    let live = Mask::new(simd, mask.bits(at)) & Mask::leading(simd, run.end - at);
                    let goes_on = live & !Mask::new(simd, terminated.bits(at) | truncated.bits(at));
                    let difference =
                        live.keep(Lanes::load_wide(simd, logp, at) - Lanes::load_wide(simd, old_logp, at));
                    let ratio = Ratio::of(difference).0.value;
                    // Lanes past the run's end are another step's, or another task's.
                    let error = live.keep(Lanes::load_wide(simd, &advantages[..run.end], at));
                    let discount = match discounts {
                        Some(discounts) => Lanes::load_wide(simd, discounts, at),
                        None => Lanes::splat(simd, discount),
                    };
                    let trace = goes_on.keep(discount * lambda);
                    let (gain, offset) = (trace * ratio.min(c_max), error * ratio.min(rho_max));
                    let next = goes_on.keep(chain.link::<true>(column, live.select(gain, 1.0), offset));
                    if chain.writes() {
                        let total =
                            live.keep(Lanes::load_wide(simd, values, at) + gain.mul_add(next, offset));
                        let advantage = trace.mul_add(next, error) * ratio.min(pg_rho_max);
                        sound = sound
                            & difference.is_finite()
                            & total.within(T::LARGEST)
                            & advantage.within(T::LARGEST);
                        advantage.store_wide(&mut advantages[..run.end], at);
                        total.store_wide(&mut returns[..run.end], at);
                    }
                }
            },
        );
        self.alarm.raise_if((!sound).any());
    }
}
