//! What each grader adds to the advantage.
//!
//! An advantage is a sum of one *part* for each grader, times a scale. A grader's share is its part's projection
//! on the advantage. Its *own* part is that of the scores which it gave. The two differ where a missing score
//! counts as 0.

use super::run::{GroupVector, Mean, is_given};
use super::{Measure, figures};
use crate::Missing;
use crate::cpu::{Lanes, Mask, Simd};

figures! {
    /// One grader's sums over groups.
    GraderFigures {
        /// The responses that it did not score.
        missing,
        partly_missing,
        /// The groups in which the scores that it gave differ.
        separates,
        /// The groups in which both it and the others prefer some responses.
        compared,
        disagrees,
        /// The groups whose advantages come from it alone.
        sole,
        sole_by_missing,
        share,
        share_by_missing,
    }
}

/// A grader disagrees if its agreement with the others is further below 0 than this share of their sizes.
const ROUNDING: f64 = 1e-6;

pub(super) struct Graders<S: Simd>(Vec<Grader<S>>);

struct Grader<S: Simd> {
    sums: GraderFigures<Lanes<f64, S>>,
    /// In the vector of groups at hand.
    groups: InGroups<S>,
}

#[derive(Clone, Copy)]
struct InGroups<S: Simd> {
    own_mean: Mean<S>,
    /// With missing scores as 0.
    mean: Mean<S>,
    missing: Lanes<f64, S>,
    separates: Mask<f64, S>,
    /// Whether its part is anything but 0.
    moves: Mask<f64, S>,
    /// Its own part and its part of the response at hand.
    own: Lanes<f64, S>,
    part: Lanes<f64, S>,
    /// Sums over the responses.
    own_size: Lanes<f64, S>,
    own_by_others: Lanes<f64, S>,
    part_by_advantage: Lanes<f64, S>,
    missing_by_advantage: Lanes<f64, S>,
}

impl<S: Simd> InGroups<S> {
    #[inline(always)]
    fn new(simd: S) -> Self {
        let (zero, none, mean) = (Lanes::splat(simd, 0.0), Mask::new(simd, 0), Mean::new(simd));
        Self {
            own_mean: mean,
            mean,
            missing: zero,
            separates: none,
            moves: none,
            own: zero,
            part: zero,
            own_size: zero,
            own_by_others: zero,
            part_by_advantage: zero,
            missing_by_advantage: zero,
        }
    }

    /// The first pass over a grader's scores.
    #[inline(always)]
    fn start(measure: &Measure, groups: &GroupVector<S>, grader: usize) -> Self {
        let mut found = Self::new(groups.simd);
        let mut least = Lanes::splat(groups.simd, f64::INFINITY);
        let mut greatest = -least;
        for i in 0..groups.size {
            let (score, is_scored) = (groups.score(grader, i), is_given(groups.reward(i)));
            found.own_mean.add(score, is_scored & is_given(score));
            found.mean.add(is_given(score).keep(score), is_scored);
            found.missing = found.missing + (!is_given(score)).keep(1.0);
            least = score.lt(least).select(score, least);
            greatest = score.gt(greatest).select(score, greatest);
        }
        (found.own_mean, found.mean) = (found.own_mean.finish(), found.mean.finish());
        found.separates = (greatest - least).gt(measure.tolerance);
        found
    }
}

impl<S: Simd> Graders<S> {
    #[inline(always)]
    pub fn new(simd: S, measure: &Measure) -> Self {
        let mut graders = Vec::with_capacity(measure.graders.len());
        for _ in &measure.graders {
            graders.push(Grader {
                sums: GraderFigures::all(Lanes::splat(simd, 0.0)),
                groups: InGroups::new(simd),
            });
        }
        Self(graders)
    }

    /// Adds a vector of groups, whose squared advantages add up to `power`. It returns those in which a grader
    /// disagrees with the others, and those in which a missing score is the only signal.
    #[inline(always)]
    pub fn add(
        &mut self,
        measure: &Measure,
        groups: &GroupVector<S>,
        power: Lanes<f64, S>,
    ) -> [Mask<f64, S>; 2] {
        for (number, grader) in self.0.iter_mut().enumerate() {
            grader.groups = InGroups::start(measure, groups, number);
        }
        let zero = Lanes::splat(groups.simd, 0.0);
        let [mut total_size, mut projection, mut movers] = [zero; 3];
        for i in 0..groups.size {
            let (total, advantage) = (self.find_parts(measure, groups, i), groups.advantage(i));
            total_size = total_size + total.abs();
            for Grader { groups: it, .. } in &mut self.0 {
                it.moves = it.moves | !it.part.eq(0.0);
                it.own_size = it.own_size + it.own.abs();
                it.own_by_others = it.own_by_others + it.own * (total - it.part);
                it.part_by_advantage = it.part_by_advantage + it.part * advantage;
                it.missing_by_advantage = it.missing_by_advantage + (it.part - it.own) * advantage;
            }
        }
        for (grader, (_, weight)) in self.0.iter().zip(&measure.graders) {
            movers = movers + grader.groups.moves.keep(1.0);
            if weight.is_some() {
                projection = projection + grader.groups.part_by_advantage;
            }
        }

        let is_shared_out = projection.gt(0.0) & groups.live;
        let [mut disagreed, mut only_missing] = [Mask::new(groups.simd, 0); 2];
        for (Grader { sums, groups: it }, (_, weight)) in self.0.iter_mut().zip(&measure.graders) {
            let is_compared = it.separates & movers.gt(it.moves.keep(1.0));
            let disagrees = is_compared & it.own_by_others.lt(it.own_size * total_size * -ROUNDING);
            let is_sole = power.gt(0.0) & it.moves & movers.eq(1.0);
            let is_sole = if weight.is_some() { is_sole } else { Mask::new(groups.simd, 0) };
            let is_partly_missing = it.missing.gt(0.0) & it.missing.lt(groups.size as f64);
            let scale = power / projection;
            sums.missing = sums.missing + groups.live.keep(it.missing);
            sums.partly_missing = sums.partly_missing + groups.count(is_partly_missing);
            sums.separates = sums.separates + groups.count(it.separates);
            sums.compared = sums.compared + groups.count(is_compared);
            sums.disagrees = sums.disagrees + groups.count(disagrees);
            sums.sole = sums.sole + groups.count(is_sole);
            sums.sole_by_missing = sums.sole_by_missing + groups.count(is_sole & !it.separates);
            sums.share = sums.share + is_shared_out.keep(it.part_by_advantage * scale);
            sums.share_by_missing =
                sums.share_by_missing + is_shared_out.keep(it.missing_by_advantage * scale);
            (disagreed, only_missing) = (disagreed | disagrees, only_missing | (is_sole & !it.separates));
        }
        [disagreed, only_missing]
    }

    /// Sets each grader's parts of response `i`, and returns their sum. A weight that is unknown counts as 1.
    #[inline(always)]
    fn find_parts(&mut self, measure: &Measure, groups: &GroupVector<S>, i: usize) -> Lanes<f64, S> {
        let (mut total, is_scored) = (Lanes::splat(groups.simd, 0.0), is_given(groups.reward(i)));
        for (number, (grader, &(_, weight))) in self.0.iter_mut().zip(&measure.graders).enumerate() {
            let it = &mut grader.groups;
            if let Some(part) = groups.part(number, i) {
                (it.own, it.part) = (part, part);
            } else {
                let score = groups.score(number, i);
                it.own = it.own_mean.centre(score, is_scored & is_given(score)) * weight.unwrap_or(1.0);
                it.part = match (measure.missing, weight) {
                    (Missing::Zero, Some(weight)) => {
                        it.mean.centre(is_given(score).keep(score), is_scored) * weight
                    }
                    _ => it.own,
                };
            }
            total = total + it.part;
        }
        total
    }

    /// Appends each grader's sums to `found`.
    #[inline(always)]
    pub fn write(&self, found: &mut Vec<f64>) {
        for grader in &self.0 {
            for sum in grader.sums.values() {
                found.push(sum.total());
            }
        }
    }
}
