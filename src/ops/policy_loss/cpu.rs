//! The policy loss on vectors: a pass over the rows if the options need one, then one over the tokens.

mod by_row;

use std::ops::Range;

use super::{Objective, Plan, RatioLevel, Terms};
use crate::array::any_double;
use crate::cpu::{
    Flags, Lanes, Mask, RUN, Real, Simd, SpreadSource, Sum, map_reduce, parts, prefetch_ahead, tiles,
    vectorized,
};
use crate::error::try_vec;
use crate::fault::Alarm;
use crate::ops::LOG_RATIO_LIMIT;
use crate::ops::band::Ratio;
use crate::ops::gspo_ratios::cpu as sequences;
use crate::ops::tally::Tally;
use crate::rows::Spread;
use crate::{Array, Element, Output, Result};

type Outputs<'a> = (Output<'a>, Option<Output<'a>>);

pub(super) fn run<'o>(
    plan: &Plan,
    alarm: &Alarm,
    grad: Output<'o>,
    grad_entropy: Option<Output<'o>>,
) -> Result<Tally> {
    let call = plan.call;
    let inputs = [Some(&call.logp), Some(&call.advantages), call.weights.as_ref()];
    let inputs = inputs.into_iter().chain(call.per_token().map(|input| input.1));
    match any_double(inputs, &[Some(&grad), grad_entropy.as_ref()]) {
        true => typed::<f64>(plan, alarm, (grad, grad_entropy)),
        false => typed::<f32>(plan, alarm, (grad, grad_entropy)),
    }
}

fn typed<T: Real + Element>(plan: &Plan, alarm: &Alarm, outputs: Outputs) -> Result<Tally> {
    let (call, mask) = (plan.call, plan.call.mask.as_ref());
    let (by_row, mut sums, mut counts) = (by_row::applies(plan), Vec::new(), None);
    if call.ratio == RatioLevel::Sequence {
        sums = sequences::row_sums::<T>([&call.logp, &call.old_logp], mask, &plan.rows, by_row, alarm)?;
        counts = Some(sums.iter().map(|row| row.count).collect());
    }
    let (mut logs, mut ratios) = (try_vec(T::default(), sums.len())?, try_vec(T::default(), sums.len())?);
    sequences::ratios(&sums, &mut ratios, &mut logs);
    let of_rows = [Array::from(&logs), Array::from(&ratios)];
    let tally = plan.reducer.scales(mask, &plan.rows, counts, alarm)?.with(|scales| {
        if by_row {
            return by_row::run(plan, &sums, [&logs, &ratios], scales, alarm, outputs.0);
        }
        map_reduce(call.logp.len(), 2, outputs, |range, outputs| {
            let spread = |values| SpreadSource::<T>::new(values, &plan.rows);
            let per_token = |array| spread(Spread::PerItem(array));
            let mut reader = Reader {
                logp: per_token(&call.logp),
                old_logp: per_token(&call.old_logp),
                ref_logp: call.ref_logp.as_ref().map(per_token),
                entropy: call.entropy.as_ref().map(per_token),
                advantages: spread(plan.advantages),
                weights: spread(plan.weights),
                scales: spread(scales),
                of_rows: (call.ratio == RatioLevel::Sequence)
                    .then(|| of_rows.each_ref().map(|a| spread(Spread::PerRow(a)))),
                mask: Flags::mask(mask, alarm),
            };
            let Terms { objective, dual_clip, .. } = plan.terms;
            match (objective, dual_clip, &call.ref_logp, &call.entropy) {
                (Objective::Clip, None, None, None) => {
                    vectorized!(|simd| reader.tokens::<_, true>(simd, plan.terms, range, outputs, alarm))
                }
                _ => vectorized!(|simd| reader.tokens::<_, false>(simd, plan.terms, range, outputs, alarm)),
            }
        })
    })?;
    Ok(tally.checked(alarm))
}

struct Reader<'a, T> {
    logp: SpreadSource<'a, T>,
    old_logp: SpreadSource<'a, T>,
    ref_logp: Option<SpreadSource<'a, T>>,
    entropy: Option<SpreadSource<'a, T>>,
    advantages: SpreadSource<'a, T>,
    weights: SpreadSource<'a, T>,
    scales: SpreadSource<'a, T>,
    /// Each row's mean log-ratio and ratio.
    of_rows: Option<[SpreadSource<'a, T>; 2]>,
    mask: Flags<'a>,
}

impl<T: Real> Reader<'_, T> {
    /// `PLAIN` is the clip objective and nothing else, which then keeps its state in registers.
    #[inline(always)]
    fn tokens<S: Simd, const PLAIN: bool>(
        &mut self,
        simd: S,
        terms: Terms,
        range: Range<usize>,
        outputs: Outputs,
        alarm: &Alarm,
    ) -> Tally {
        let (mut grads, mut entropy_grads) = (outputs.0, outputs.1.filter(|_| !PLAIN));
        let terms =
            if PLAIN { Terms { objective: Objective::Clip, dual_clip: None, ..terms } } else { terms };
        let (mut tally, zero) = (Tally::<Sum<S>>::new(simd), Lanes::<T, S>::splat(simd, 0.0));
        let (mut probe, mut steepest, mut steepest_by_entropy) = (zero, zero, zero);
        let size = RUN * Lanes::<T, S>::LEN;
        for tile in tiles(range.clone()) {
            let part = tile.start - range.start..tile.end - range.start;
            let mut grads = grads.slice(part.clone());
            let mut entropy_grads = entropy_grads.as_mut().map(|output| output.slice(part));
            tally.count += self.mask.read(simd, tile.clone());
            let live = self.mask.live(tile.len(), size);
            grads.clear_outside(&live);
            entropy_grads.iter_mut().for_each(|output| output.clear_outside(&live));
            if live.is_empty() {
                continue;
            }
            let (logp, old_logp) =
                (self.logp.read(simd, tile.clone()), self.old_logp.read(simd, tile.clone()));
            let [ref_logp, entropy] = [&mut self.ref_logp, &mut self.entropy].map(|source| {
                source.as_mut().filter(|_| !PLAIN).map(|source| source.read(simd, tile.clone()))
            });
            let advantages = self.advantages.read(simd, tile.clone());
            let (weights, scales) =
                (self.weights.read(simd, tile.clone()), self.scales.read(simd, tile.clone()));
            let of_rows = self.of_rows.as_mut().map(
                #[inline(always)]
                |[logs, ratios]| (logs.read(simd, tile.clone()), ratios.read(simd, tile)),
            );
            for run in parts(live, size) {
                if self.mask.none_and_all(run.start, size).0 {
                    grads.slice(run.clone()).clear();
                    entropy_grads.iter_mut().for_each(|output| output.slice(run.clone()).clear());
                    continue;
                }
                for input in [logp, old_logp, advantages] {
                    prefetch_ahead(input.slice(run.start, 1), size);
                }
                let (mut losses, mut excesses, mut outside, mut cut) = (zero, zero, 0u64, 0u64);
                for at in Lanes::<T, S>::offsets(run.len()).map(|at| run.start + at) {
                    let live: Mask<T, S> = self.mask.lanes(simd, at);
                    let (logp, scale) = (logp.load(simd, at), scales.load(simd, at));
                    let difference = live.keep(logp - old_logp.load(simd, at));
                    let (own, excess) = Ratio::of(difference);
                    let mut ratio = own;
                    if let Some((logs, ratios)) = of_rows {
                        ratio = of_row(logs.load(simd, at), ratios.load(simd, at));
                    }
                    let advantage = advantages.load(simd, at);
                    let term = terms.objective(ratio, advantage, logp);
                    let factor = -(advantage * weights.load(simd, at));
                    let (mut loss, mut grad) = (factor * term.value, factor * term.slope);
                    if let Some(ref_logp) = ref_logp {
                        let gap = live.keep(ref_logp.load(simd, at) - logp);
                        let (mut kl, mut slope) = terms.kl.estimate(gap);
                        tally.ref_kl.add(kl);
                        if terms.kl_ratio {
                            (kl, slope) = (kl * own.value, slope.mul_add(own.value, kl * own.slope));
                        }
                        (loss, grad) = (kl.mul_add(terms.kl_coef, loss), slope.mul_add(terms.kl_coef, grad));
                        probe = probe.probe(gap);
                    }
                    if let Some(entropy) = entropy {
                        let entropy = live.keep(entropy.load(simd, at));
                        tally.entropy.add(entropy);
                        loss = entropy.mul_add(-terms.ent_coef, loss);
                        if let Some(output) = &mut entropy_grads {
                            let slope = live.keep(scale * -terms.ent_coef);
                            steepest_by_entropy = steepest_by_entropy.envelope(slope);
                            slope.write(output, at);
                        }
                    }
                    let grad = live.keep(grad * scale);
                    grad.write(&mut grads, at);
                    (probe, steepest) = (probe.probe(difference), steepest.envelope(grad));
                    (losses, excesses) = (losses + live.keep(loss * scale), excesses + excess);
                    outside = outside << Lanes::<T, S>::LEN | u64::from((live & term.outside).bits());
                    cut = cut << Lanes::<T, S>::LEN | u64::from((live & term.cut).bits());
                }
                tally.loss.add(losses);
                tally.approx_kl.add(excesses);
                tally.outside += outside.count_ones() as usize;
                tally.cut += cut.count_ones() as usize;
            }
        }
        alarm.raise_if(probe.tripped() || steepest.overflows(&grads));
        if let Some(output) = &entropy_grads {
            alarm.raise_if(steepest_by_entropy.overflows(output));
        }
        tally.total()
    }
}

/// A sequence ratio, from its row's mean log-ratio and its value.
#[inline(always)]
fn of_row<T: Real, S: Simd>(mean: Lanes<T, S>, value: Lanes<T, S>) -> Ratio<T, S> {
    let log = mean.clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT);
    Ratio { value, log, slope: log.eq(mean).keep(value) }
}

/// What `-A` multiplies in a token's objective, and its derivative by `logp`.
struct Term<T: Real, S: Simd> {
    value: Lanes<T, S>,
    slope: Lanes<T, S>,
    outside: Mask<T, S>,
    cut: Mask<T, S>,
}

impl Terms {
    #[inline(always)]
    fn objective<T: Real, S: Simd>(
        &self,
        ratio: Ratio<T, S>,
        advantage: Lanes<T, S>,
        logp: Lanes<T, S>,
    ) -> Term<T, S> {
        let none = Mask::new(logp.simd, 0);
        match self.objective {
            Objective::Clip => {
                let clipped = self.bounds.clip(ratio, advantage);
                let (mut value, mut cut) = (clipped.ratio, clipped.cut);
                if let Some(bound) = self.dual_clip {
                    let beyond = advantage.lt(0.0) & value.gt(bound);
                    (value, cut) = (beyond.select(bound, value), cut | beyond);
                }
                Term { value, slope: cut.select(0.0, ratio.slope), outside: clipped.outside, cut }
            }
            Objective::Cispo => {
                let weight = ratio.value.clamp(self.bounds.low, self.bounds.high);
                Term {
                    value: weight * logp,
                    slope: weight,
                    outside: self.bounds.clip(ratio, advantage).outside,
                    cut: none,
                }
            }
            Objective::Sapo => {
                let rising = advantage.gt(0.0);
                let z = (ratio.value - 1.0) * rising.select(self.tau[0], self.tau[1]);
                // The sigmoid from exp(-|z|), which cannot overflow.
                let small = (-z.abs()).exp();
                let larger = Lanes::splat(logp.simd, 1.0) / (small + 1.0);
                let value = z.ge(0.0).select(larger, small * larger)
                    * rising.select(4.0 / self.tau[0], 4.0 / self.tau[1]);
                Term { value, slope: small * larger * larger * ratio.slope * 4.0, outside: none, cut: none }
            }
        }
    }
}
