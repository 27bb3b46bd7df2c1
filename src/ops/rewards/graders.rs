//! Several graders' scores as one reward, or as one advantage.

use crate::array::Shape;
use crate::check::choice;
use crate::error::{check_room, ensure, refuse, try_collect, try_read, try_vec};
use crate::ops::grouping::Grouping;
use crate::ops::groups::GROUPING_BYTES;
use crate::{
    Array, Baseline, Device, GroupAdvantages, GroupedRewards, Groups, Nan, Output, Result, Scale, check,
    fault,
};

/// The weighted sum of each sample's scores. A NaN score is a grader that does not apply; a sample
/// to which none applies gets NaN, for [`Nan::Skip`] to leave out.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct CombineRewards<'a> {
    /// `[B, K]`, a grader a column.
    pub rewards: Array<'a>,
    /// `[K]`; all 1 by default.
    pub weights: Option<Array<'a>>,
}

/// Checked scores, row after row.
struct Scores {
    scores: Vec<f64>,
    weights: Vec<f64>,
}

impl<'a> CombineRewards<'a> {
    /// With equal weights.
    pub fn new(rewards: impl Into<Array<'a>>) -> Self {
        Self { rewards: rewards.into(), weights: None }
    }

    /// Fills an output of one element a sample.
    pub fn run<'o>(&self, output: impl Into<Output<'o>>) -> Result<()> {
        output.into().assign(&self.read()?.sums()?)
    }

    fn read(&self) -> Result<Scores> {
        let rewards = &self.rewards;
        let &[_, graders @ (1..)] = rewards.shape() else {
            refuse!("rewards must be [B, K], a grader a column, but has shape {}", Shape(rewards.shape()))
        };
        let (scores, mut weights) = (try_read(rewards)?, try_vec(1.0, graders)?);
        if let Some(given) = &self.weights {
            check::shape("weights", given, &[graders], ("rewards", rewards))?;
            fault::finite(None, &[("weights", Some(given))])?;
            given.read(0, &mut weights);
        }
        fault::first("rewards", rewards, "finite, or NaN where a grader does not apply", |_, x| {
            x.is_infinite()
        })?;
        Ok(Scores { scores, weights })
    }
}

impl Scores {
    fn sums(&self) -> Result<Vec<f64>> {
        let samples = self.scores.chunks_exact(self.weights.len());
        let mut sums = try_vec(f64::NAN, samples.len())?;
        for (sample, scores) in samples.enumerate() {
            let terms = scores.iter().zip(&self.weights).filter(|(score, _)| !score.is_nan());
            if let Some(sum) = terms.map(|(score, weight)| score * weight).reduce(|sum, term| sum + term) {
                ensure!(sum.is_finite(), "the weighted sum of rewards[{sample}] overflows float64");
                sums[sample] = sum;
            }
        }
        Ok(sums)
    }
}

choice! {
    /// What is turned into group advantages.
    Normalize {
        /// The weighted sum of the scores.
        Sum = "sum",
        /// Each grader's scores; the weighted sum is that of the advantages (GDPO, Liu et al., 2026).
        Each = "each",
    }
}

/// [`GroupAdvantages`] from several graders. A NaN score is left out of every statistic and adds 0.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct GraderAdvantages<'a> {
    /// The scores and their weights.
    pub graders: CombineRewards<'a>,
    /// The groups of the `B` samples.
    pub groups: Groups<'a>,
    /// As in [`GroupedRewards`].
    pub rollouts: Option<Array<'a>>,
    /// Whether summing or normalising comes first.
    pub normalize: Normalize,
    /// As in [`GroupAdvantages`].
    pub baseline: Baseline,
    /// As in [`GroupAdvantages`].
    pub scale: Scale,
    /// As in [`GroupAdvantages`].
    pub eps: f64,
    /// As in [`GroupAdvantages`].
    pub ddof: usize,
}

impl<'a> GraderAdvantages<'a> {
    /// With the default options.
    pub fn new(graders: CombineRewards<'a>, groups: Groups<'a>) -> Self {
        let (normalize, baseline, scale) = Default::default();
        Self { graders, groups, rollouts: None, normalize, baseline, scale, eps: 1e-6, ddof: 1 }
    }

    /// Fills an output of one element a sample.
    pub fn run<'o>(&self, output: impl Into<Output<'o>>) -> Result<()> {
        let mut table = self.graders.read()?;
        let graders = table.weights.len();
        let (rewards, output) = (&self.graders.rewards, output.into());
        check_room(rewards.len() / graders, GROUPING_BYTES)?;
        let grouping = Grouping::new(
            &self.groups,
            self.rollouts.as_ref(),
            rewards.len() / graders,
            ("rewards", rewards),
        )?;
        grouping.check_pieces(rewards, graders)?;
        if self.normalize == Normalize::Sum {
            let mut sums = table.sums()?;
            // Sums that tie in the caller's precision, as 0.1 + 0.2 and 0.3 do, carry no signal.
            if !output.is_double() {
                sums.iter_mut()
                    .filter(|sum| sum.abs() <= output.limit())
                    .for_each(|sum| *sum = (*sum as f32).into());
            }
            return output.assign(&self.advantages(&sums)?);
        }
        for grader in 0..graders {
            let scores = try_collect(table.scores.iter().skip(grader).step_by(graders).copied())?;
            let column = table.scores.iter_mut().skip(grader).step_by(graders);
            column.zip(self.advantages(&scores)?).for_each(|(score, advantage)| *score = advantage);
        }
        output.assign(&table.sums()?)
    }

    fn advantages(&self, rewards: &[f64]) -> Result<Vec<f64>> {
        let Self { baseline, scale, eps, ddof, .. } = *self;
        let (groups, rollouts) = (Some(self.groups.clone()), self.rollouts.clone());
        let grouped = GroupedRewards { rewards: rewards.into(), groups, rollouts, nan: Nan::Skip };
        let mut advantages = try_vec(0.0, rewards.len())?;
        GroupAdvantages { grouped, baseline, scale, eps, ddof }.run(Device::Cpu, &mut advantages)?;
        Ok(advantages)
    }
}
