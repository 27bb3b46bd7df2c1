//! What each group teaches, added up for each step. `docs/rollouts.md` says what the figures mean.
//!
//! The groups are cut into runs that have one step and one size. The kernels give a run's advantages. Its groups
//! are then measured a vector at a time, with a group in each lane.

mod graders;
mod ranks;
mod run;
mod totals;

use std::ops::Range;

use self::graders::{GraderFigures, Graders};
use self::ranks::{AtK, Ranks};
use self::run::Run;
use self::totals::{Totals, add_groups};
use super::scores::Scores;
use crate::cpu::{Lanes, Merge, map_reduce, parts, vectorized};
use crate::error::{ensure, try_vec};
use crate::{Error, Missing, Normalize, Result};

pub(crate) use self::totals::MARKS;

/// The largest group whose responses are compared in all their pairs.
const FEW: usize = 16;

/// Defines a struct with a field for each figure, and lists its fields.
macro_rules! figures {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub(super) struct $name<T> {
            $($(#[$field_doc])* pub $field: T,)+
        }

        impl $name<()> {
            pub const NAMES: &[&str] = &[$(stringify!($field)),+];
        }

        impl<T: Copy> $name<T> {
            #[inline(always)]
            pub fn all(value: T) -> Self {
                Self { $($field: value),+ }
            }

            #[inline(always)]
            pub fn values(&self) -> [T; $name::<()>::NAMES.len()] {
                [$(self.$field),+]
            }
        }
    };
}
use figures;

/// A group of responses, which are consecutive in every column.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Group {
    pub start: u64,
    pub size: u64,
    /// Its position among the steps.
    pub step: u64,
}

impl Group {
    fn span(&self) -> Range<usize> {
        self.start as usize..(self.start + self.size) as usize
    }
}

/// What the report's samples and its lists of prompts are chosen by.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Outcome {
    /// A bit for each of [`MARKS`].
    pub marks: u32,
    pub judged: u32,
    pub right: u32,
}

/// The responses of a training run. Every column has a value for each.
pub(crate) struct Measure<'a> {
    /// Any order gives the same figures, and one by step and size is fastest.
    pub groups: &'a [Group],
    pub steps: usize,
    /// The columns whose weighted sum is the reward, and their weights.
    pub terms: Vec<(Scores<'a>, f64)>,
    /// Whether the terms were computed in float32, whose rounding must not break a tie.
    pub is_float32: bool,
    pub missing: Missing,
    pub normalize: Normalize,
    pub tolerance: f64,
    /// NaN where a response has none.
    pub rewards: Scores<'a>,
    /// The column that says whether a response is right.
    pub verdicts: Scores<'a>,
    pub right_at_least: f64,
    pub wrong_at_most: f64,
    /// Each grader's scores, and its weight if that is known.
    pub graders: Vec<(Scores<'a>, Option<f64>)>,
    /// The length of each response, and the hash of its text.
    pub texts: Option<(&'a [u32], &'a [u64])>,
    pub ks: &'a [usize],
}

/// What a figure is for.
pub(crate) enum Subject {
    Step,
    Grader(usize),
    K(usize),
}

/// The step and the figures of each run of groups, end to end, and the first error.
#[derive(Default)]
struct Runs(Vec<f64>, Option<Error>);

impl Merge for Runs {
    fn merge(&mut self, later: Self) {
        self.0.extend(later.0);
        self.1 = self.1.take().or(later.1);
    }
}

impl Measure<'_> {
    /// The name and the subject of each row of the result.
    pub fn figures(&self) -> Vec<(&'static str, Subject)> {
        let of_step = Totals::NAMES.iter().map(|&name| (name, Subject::Step));
        let of_grader =
            |grader| GraderFigures::NAMES.iter().map(move |&name| (name, Subject::Grader(grader)));
        let at_k = |&k| AtK::NAMES.iter().map(move |&name| (name, Subject::K(k)));
        of_step
            .chain((0..self.graders.len()).flat_map(of_grader))
            .chain(self.ks.iter().flat_map(at_k))
            .collect()
    }

    /// Each figure's sum in each step, as `[figures, steps]`. `outcomes` gets one for each group.
    pub fn run(&self, outcomes: &mut [Outcome]) -> Result<Vec<f64>> {
        self.check(outcomes)?;
        let mean_size = self.rewards.len() / self.groups.len().max(1);
        let Runs(runs, error) =
            map_reduce(outcomes.len(), 32 * mean_size, outcomes, |range, mut outcomes| {
                let mut found = Vec::new();
                let mut runs = self.groups[range].chunk_by(|a, b| (a.step, a.size) == (b.step, b.size));
                let done = runs.try_for_each(|groups| {
                    let own;
                    (own, outcomes) = std::mem::take(&mut outcomes).split_at_mut(groups.len());
                    found.push(groups[0].step as f64);
                    self.measure_run(&Run::new(self, groups)?, own, &mut found)
                });
                Runs(found, done.err())
            })?;
        error.map_or(Ok(()), Err)?;
        let figures = self.figures().len();
        let mut sums = try_vec(0.0, figures * self.steps)?;
        for run in runs.chunks_exact(1 + figures) {
            let of_step = sums.iter_mut().skip(run[0] as usize).step_by(self.steps);
            of_step.zip(&run[1..]).for_each(|(sum, value)| *sum += value);
        }
        Ok(sums)
    }

    fn check(&self, outcomes: &[Outcome]) -> Result<()> {
        let len = self.rewards.len();
        let scores = self.terms.iter().map(|term| term.0).chain(self.graders.iter().map(|grader| grader.0));
        ensure!(
            scores.chain([self.verdicts]).all(|column| column.len() == len)
                && self.texts.is_none_or(|(lengths, hashes)| lengths.len() == len && hashes.len() == len),
            "every column must have a value for each response"
        );
        let fits = |group: &Group| {
            let end = group.start.saturating_add(group.size);
            group.size > 0 && end <= len as u64 && group.step < self.steps as u64
        };
        ensure!(self.groups.iter().all(fits), "every group must be within the responses and the steps");
        ensure!(outcomes.len() == self.groups.len(), "there must be an outcome for each group");
        ensure!(!self.ks.contains(&0), "k must be at least 1, not 0");
        Ok(())
    }

    /// Appends the run's [`Self::figures`] to `found`.
    fn measure_run(&self, run: &Run, outcomes: &mut [Outcome], found: &mut Vec<f64>) -> Result<()> {
        vectorized!(|simd| {
            let zero = Lanes::splat(simd, 0.0);
            let (mut totals, mut graders) = (Totals::all(zero), Graders::new(simd, self));
            for groups in parts(0..outcomes.len(), Lanes::lanes_for(simd, &run.rewards)) {
                let (vector, outcomes) = (run.vector(simd, groups.clone()), &mut outcomes[groups]);
                add_groups(self, &vector, &mut totals, &mut graders, outcomes);
            }
            for sum in totals.values() {
                found.push(sum.total());
            }
            graders.write(found);
        });
        let mut ranks = Ranks::default();
        for (rewards, outcome) in run.rewards.chunks_exact(run.size).zip(outcomes) {
            ranks.add(rewards, outcome)?;
        }
        found.extend(self.ks.iter().flat_map(|&k| ranks.at(k).values()));
        Ok(())
    }
}
