//! GSPO proper, where all live tokens of a row have the same term: it is worked out once a row.

use super::{Objective, Plan, RatioLevel, of_row};
use crate::array::with_floats;
use crate::cpu::{Lanes, Real, SpreadSource, TILE, WIDEST, map_reduce, tiles, vectorized};
use crate::error::try_vec;
use crate::fault::Alarm;
use crate::ops::gspo_ratios::cpu::{RowSums, spread};
use crate::ops::tally::Tally;
use crate::rows::Spread;
use crate::{Array, Element, Output, Result};

pub(super) fn applies(Plan { call, advantages, weights, terms, .. }: &Plan) -> bool {
    call.ratio == RatioLevel::Sequence
        && terms.objective != Objective::Cispo
        && ![advantages, weights].iter().any(|values| matches!(values, Spread::PerItem(_)))
        && call.ref_logp.is_none()
        && call.entropy.is_none()
}

/// `logs` and `ratios` are each row's mean log-ratio and ratio.
pub(super) fn run<T: Real + Element>(
    plan: &Plan,
    sums: &[RowSums],
    [logs, ratios]: [&[T]; 2],
    scales: Spread,
    alarm: &Alarm,
    grad: Output,
) -> Result<Tally> {
    let (mut slopes, limit) = (try_vec(T::default(), sums.len())?, grad.limit());
    let tally = map_reduce(sums.len(), 4, &mut slopes[..], |range, slopes| {
        let [mut advantages, mut weights, mut scales] = [plan.advantages, plan.weights, scales]
            .map(|values| SpreadSource::<T>::new(values.array().map_or(values, Spread::PerItem), &plan.rows));
        let (mut tally, mut losses) = (Tally::default(), [T::default(); WIDEST]);
        vectorized!(|simd| for (tile, slopes) in tiles(range).zip(slopes.chunks_mut(TILE)) {
            let (advantages, weights) =
                (advantages.read(simd, tile.clone()), weights.read(simd, tile.clone()));
            let (scales, lanes) = (scales.read(simd, tile.clone()), Lanes::lanes_for(simd, slopes));
            for (at, rows) in (0..).step_by(lanes).zip(sums[tile.clone()].chunks(lanes)) {
                let first = tile.start + at;
                let ratio = of_row(Lanes::load(simd, logs, first), Lanes::load(simd, ratios, first));
                let (advantage, scale) = (advantages.load(simd, at), scales.load(simd, at));
                // Only CISPO reads the third argument.
                let term = plan.terms.objective(ratio, advantage, ratio.log);
                let factor = -(advantage * weights.load(simd, at));
                (factor * term.slope * scale).store(slopes, at);
                (factor * term.value * scale).store(&mut losses, 0);
                let (outside, cut) = (term.outside.bits() as usize, term.cut.bits() as usize);
                for (lane, row) in rows.iter().enumerate().filter(|(_, row)| row.count > 0) {
                    let slope: f64 = slopes[at + lane].into();
                    alarm.raise_if(slope.is_nan() || slope.abs() > limit);
                    tally.loss += losses[lane].into() * row.count as f64;
                    tally.approx_kl += row.excess;
                    tally.count += row.count;
                    tally.outside += (outside >> lane & 1) * row.count;
                    tally.cut += (cut >> lane & 1) * row.count;
                }
            }
        });
        tally
    })?;
    let (slopes, mask) = (Array::from(&slopes), plan.call.mask.as_ref());
    with_floats!(grad, grad => spread(&slopes, &plan.rows, mask, alarm, grad)).map(|()| tally)
}
