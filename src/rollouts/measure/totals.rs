//! The figures that are for no one grader and no k: rewards, flat groups, lengths and repeats.

use super::graders::Graders;
use super::run::{GroupVector, Mean, is_given};
use super::{FEW, Measure, Outcome, figures};
use crate::cpu::{Lanes, Mask, Simd, WIDEST};

figures! {
    /// Sums over groups.
    Totals {
        groups,
        responses,
        /// The responses that have a reward.
        scored,
        reward,
        flat,
        all_right,
        all_wrong,
        /// The squares of the advantages.
        power,
        length,
        flat_length,
        /// The groups in which both the lengths and the advantages differ.
        correlated,
        correlation,
        correlation_squared,
        /// The responses that equal an earlier one of their group.
        repeats,
    }
}

/// What each bit of [`Outcome::marks`] says of a group, from the lowest.
pub(crate) const MARKS: [&str; 6] =
    ["flat", "all_right", "all_wrong", "disagreed", "only_missing", "has_repeat"];

/// Adds a vector of groups to `totals` and `graders`, and writes their `outcomes`.
#[inline(always)]
pub(super) fn add_groups<S: Simd>(
    measure: &Measure,
    groups: &GroupVector<S>,
    totals: &mut Totals<Lanes<f64, S>>,
    graders: &mut Graders<S>,
    outcomes: &mut [Outcome],
) {
    let (zero, live) = (Lanes::splat(groups.simd, 0.0), groups.live);
    let [mut scored, mut reward, mut power, mut judged, mut right, mut wrong] = [zero; 6];
    let mut flat = live;
    for i in 0..groups.size {
        let (own, verdict) = (groups.reward(i), groups.verdict(i));
        let (advantage, is_right) = (groups.advantage(i), verdict.ge(measure.right_at_least));
        scored = scored + is_given(own).keep(1.0);
        reward = reward + is_given(own).keep(own);
        power = power + advantage * advantage;
        flat = flat & advantage.eq(0.0);
        judged = judged + is_given(verdict).keep(1.0);
        right = right + is_right.keep(1.0);
        wrong = wrong + (verdict.le(measure.wrong_at_most) & !is_right).keep(1.0);
    }
    let all_right = flat & judged.gt(0.0) & right.eq(judged);
    let all_wrong = flat & judged.gt(0.0) & wrong.eq(judged);
    totals.groups = totals.groups + groups.count(live);
    totals.responses = totals.responses + live.keep(groups.size as f64);
    totals.scored = totals.scored + live.keep(scored);
    totals.reward = totals.reward + live.keep(reward);
    totals.flat = totals.flat + groups.count(flat);
    totals.all_right = totals.all_right + groups.count(all_right);
    totals.all_wrong = totals.all_wrong + groups.count(all_wrong);
    totals.power = totals.power + live.keep(power);

    let [disagreed, only_missing] = graders.add(measure, groups, power);
    let mut repeats = [0.0; WIDEST];
    if let Some((lengths, hashes)) = measure.texts {
        add_lengths(groups, lengths, power, flat, totals);
        for (repeats, &start) in repeats.iter_mut().zip(&groups.starts[..outcomes.len()]) {
            *repeats = count_repeats(&hashes[start..][..groups.size]) as f64;
        }
    }
    let repeats = Lanes::load(groups.simd, &repeats, 0);
    totals.repeats = totals.repeats + repeats;

    let mut marks = zero;
    for set in [repeats.gt(0.0), only_missing, disagreed, all_wrong, all_right, flat] {
        marks = marks + marks + set.keep(1.0);
    }
    let mut lanes = [[0.0; WIDEST]; 3];
    for (values, lanes) in [marks, judged, right].into_iter().zip(&mut lanes) {
        values.store(lanes, 0);
    }
    for (lane, outcome) in outcomes.iter_mut().enumerate() {
        let [marks, judged, right] = [0, 1, 2].map(|field| lanes[field][lane] as u32);
        *outcome = Outcome { marks, judged, right };
    }
}

#[inline(always)]
fn add_lengths<S: Simd>(
    groups: &GroupVector<S>,
    lengths: &[u32],
    power: Lanes<f64, S>,
    flat: Mask<f64, S>,
    totals: &mut Totals<Lanes<f64, S>>,
) {
    let [mut total, mut squares, mut products] = [Lanes::splat(groups.simd, 0.0); 3];
    let mut mean = Mean::new(groups.simd);
    for i in 0..groups.size {
        let length = groups.read(lengths, i);
        mean.add(length, is_given(groups.reward(i)));
        total = total + length;
    }
    let mean = mean.finish();
    for i in 0..groups.size {
        let centred = mean.centre(groups.read(lengths, i), is_given(groups.reward(i)));
        squares = squares + centred * centred;
        products = products + centred * groups.advantage(i);
    }
    let norms = (squares * power).sqrt();
    let is_correlated = norms.gt(0.0) & groups.live;
    let correlation = is_correlated.keep(products / norms);
    totals.length = totals.length + groups.live.keep(total);
    totals.flat_length = totals.flat_length + flat.keep(total);
    totals.correlated = totals.correlated + groups.count(is_correlated);
    totals.correlation = totals.correlation + correlation;
    totals.correlation_squared = totals.correlation_squared + correlation * correlation;
}

#[inline(always)]
fn count_repeats(hashes: &[u64]) -> usize {
    if hashes.len() <= FEW {
        let is_repeat = |&i: &usize| hashes[..i].iter().fold(false, |seen, &hash| seen | (hash == hashes[i]));
        return (1..hashes.len()).filter(is_repeat).count();
    }
    let mut sorted = hashes.to_vec();
    sorted.sort_unstable();
    sorted.windows(2).filter(|pair| pair[0] == pair[1]).count()
}
