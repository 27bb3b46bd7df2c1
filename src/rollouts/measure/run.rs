//! Groups of one step and one size: their scores and advantages, and how a vector of them is read.

use std::ops::Range;

use super::{Group, Measure};
use crate::cpu::{Lanes, Mask, Simd, WIDEST};
use crate::error::{try_collect, try_vec};
use crate::rollouts::scores::Scores;
use crate::{Array, CombineRewards, GraderAdvantages, Groups, Normalize, Output, Result};

/// Each column has the run's responses, group after group.
pub(super) struct Run<'a> {
    groups: &'a [Group],
    /// Of each group.
    pub size: usize,
    pub rewards: Vec<f64>,
    verdicts: Vec<f64>,
    /// Those of each grader.
    scores: Vec<Vec<f64>>,
    advantages: Vec<f64>,
    /// With [`Normalize::Each`], the weighted advantages of each grader by itself.
    parts: Vec<Vec<f64>>,
}

impl<'a> Run<'a> {
    pub fn new(measure: &Measure, groups: &'a [Group]) -> Result<Self> {
        let size = groups[0].span().len();
        let kernel = |scores: Array, weights: &[f64], output: Output| {
            let mut graders = CombineRewards::new(scores);
            (graders.weights, graders.missing) = (Some(weights.into()), measure.missing);
            let mut kernel = GraderAdvantages::new(graders, Groups::Size(size));
            (kernel.normalize, kernel.tolerance) = (measure.normalize, measure.tolerance);
            kernel.run(output)
        };
        let shape @ [len, width] = [groups.len() * size, measure.terms.len()];
        let read = |column: Scores| -> Result<Vec<f64>> {
            let mut values = try_vec(0.0, len)?;
            let mut rest = &mut values[..];
            for adjacent in groups.chunk_by(|a, b| a.span().end == b.span().start) {
                let own;
                (own, rest) = rest.split_at_mut(adjacent.len() * size);
                column.read(adjacent[0].span().start, own);
            }
            Ok(values)
        };
        let (mut scores, mut advantages) = (try_vec(0.0, len * width)?, try_vec(0.0, len)?);
        for (term, &(column, _)) in measure.terms.iter().enumerate() {
            scores.chunks_exact_mut(width).zip(read(column)?).for_each(|(row, x)| row[term] = x);
        }
        let weights: Vec<f64> = measure.terms.iter().map(|term| term.1).collect();
        if measure.is_float32 {
            let (scores, mut narrow) = (try_collect(scores.iter().map(|&x| x as f32))?, try_vec(0f32, len)?);
            kernel(Array::new(&scores, &shape)?, &weights, (&mut narrow).into())?;
            advantages = try_collect(narrow.into_iter().map(f64::from))?;
        } else {
            kernel(Array::new(&scores, &shape)?, &weights, (&mut advantages).into())?;
        }

        let (rewards, verdicts) = (read(measure.rewards)?, read(measure.verdicts)?);
        let scores = measure.graders.iter().map(|grader| read(grader.0)).collect::<Result<Vec<_>>>()?;
        let mut parts = Vec::new();
        if measure.normalize == Normalize::Each {
            for (scores, (_, weight)) in scores.iter().zip(&measure.graders) {
                let counted = scores
                    .iter()
                    .zip(&rewards)
                    .map(|(&x, reward)| if reward.is_nan() { f64::NAN } else { x });
                let (alone, mut part) = (try_collect(counted)?, try_vec(0.0, len)?);
                kernel(Array::new(&alone, &[len, 1])?, &[weight.unwrap_or(1.0)], (&mut part).into())?;
                parts.push(part);
            }
        }
        Ok(Self { groups, size, rewards, verdicts, scores, advantages, parts })
    }

    /// These groups, of which there are no more than lanes. Spare lanes repeat the last.
    #[inline(always)]
    pub fn vector<S: Simd>(&self, simd: S, groups: Range<usize>) -> GroupVector<'_, S> {
        let size = self.size;
        let (mut starts, mut starts_in_run) = ([0; WIDEST], [0; WIDEST]);
        for lane in 0..Lanes::<f64, S>::LEN {
            let group = (groups.start + lane).min(groups.end - 1);
            (starts[lane], starts_in_run[lane]) = (self.groups[group].span().start, group * size);
        }
        GroupVector { simd, run: self, size, live: Mask::leading(simd, groups.len()), starts, starts_in_run }
    }
}

/// A group in each lane.
pub(super) struct GroupVector<'a, S: Simd> {
    pub simd: S,
    run: &'a Run<'a>,
    pub size: usize,
    /// The lanes that are not spare.
    pub live: Mask<f64, S>,
    pub starts: [usize; WIDEST],
    starts_in_run: [usize; WIDEST],
}

impl<S: Simd> GroupVector<'_, S> {
    /// The value of each group's response `i`, in a column of all the responses.
    #[inline(always)]
    pub fn read(&self, column: &[u32], i: usize) -> Lanes<f64, S> {
        self.gather(column, &self.starts, i)
    }

    #[inline(always)]
    pub fn reward(&self, i: usize) -> Lanes<f64, S> {
        self.gather(&self.run.rewards, &self.starts_in_run, i)
    }

    #[inline(always)]
    pub fn verdict(&self, i: usize) -> Lanes<f64, S> {
        self.gather(&self.run.verdicts, &self.starts_in_run, i)
    }

    #[inline(always)]
    pub fn score(&self, grader: usize, i: usize) -> Lanes<f64, S> {
        self.gather(&self.run.scores[grader], &self.starts_in_run, i)
    }

    #[inline(always)]
    pub fn advantage(&self, i: usize) -> Lanes<f64, S> {
        self.gather(&self.run.advantages, &self.starts_in_run, i)
    }

    /// A grader's part of the advantage, if each grader is normalised by itself.
    #[inline(always)]
    pub fn part(&self, grader: usize, i: usize) -> Option<Lanes<f64, S>> {
        let part = self.run.parts.get(grader)?;
        Some(self.gather(part, &self.starts_in_run, i))
    }

    /// 1 in the live lanes that are set, and 0 in the others.
    #[inline(always)]
    pub fn count(&self, set: Mask<f64, S>) -> Lanes<f64, S> {
        (set & self.live).keep(1.0)
    }

    #[inline(always)]
    fn gather<T: Copy + Into<f64>>(&self, column: &[T], starts: &[usize; WIDEST], i: usize) -> Lanes<f64, S> {
        let mut values = [0.0; WIDEST];
        for lane in 0..Lanes::<f64, S>::LEN {
            values[lane] = column[starts[lane] + i].into();
        }
        Lanes::load(self.simd, &values, 0)
    }
}

/// The lanes that are not NaN.
#[inline(always)]
pub(super) fn is_given<S: Simd>(values: Lanes<f64, S>) -> Mask<f64, S> {
    values.eq(values)
}

/// The mean of some of a group's values. It is measured from the first, so that equal values are exactly at it.
#[derive(Clone, Copy)]
pub(super) struct Mean<S: Simd> {
    first: Lanes<f64, S>,
    /// The sum of the distances from `first`, and after [`Self::finish`] their mean.
    shift: Lanes<f64, S>,
    count: Lanes<f64, S>,
}

impl<S: Simd> Mean<S> {
    #[inline(always)]
    pub fn new(simd: S) -> Self {
        let zero = Lanes::splat(simd, 0.0);
        Self { first: zero, shift: zero, count: zero }
    }

    #[inline(always)]
    pub fn add(&mut self, values: Lanes<f64, S>, counts: Mask<f64, S>) {
        self.first = self.count.eq(0.0).select(values, self.first);
        self.shift = self.shift + counts.keep(values - self.first);
        self.count = self.count + counts.keep(1.0);
    }

    #[inline(always)]
    pub fn finish(mut self) -> Self {
        self.shift = self.shift / self.count.max(1.0);
        self
    }

    /// `values` less the mean, and 0 where they do not count.
    #[inline(always)]
    pub fn centre(&self, values: Lanes<f64, S>, counts: Mask<f64, S>) -> Lanes<f64, S> {
        counts.keep(values - self.first - self.shift)
    }
}
