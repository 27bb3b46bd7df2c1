//! pass@k and best@k. Groups are first pooled by what those depend on, so that each k costs little.

use std::collections::BTreeMap;

use super::{FEW, Outcome, figures};
use crate::Result;
use crate::error::try_reserve;
use crate::ops::stats::chance_of_a_correct_one;

figures! {
    /// Sums over the groups that have at least k responses that count.
    AtK {
        pass,
        pass_groups,
        best,
        best_groups,
    }
}

#[derive(Default)]
pub(super) struct Ranks {
    /// How many groups have so many judged responses, and so many right ones.
    outcomes: BTreeMap<(u32, u32), usize>,
    /// For each number of rewards: how many groups have it, and the sum of their lowest, of their next, and so on.
    rewards: BTreeMap<usize, (usize, Vec<f64>)>,
    sorted: Vec<f64>,
}

impl Ranks {
    pub fn add(&mut self, rewards: &[f64], outcome: &Outcome) -> Result<()> {
        *self.outcomes.entry((outcome.judged, outcome.right)).or_default() += 1;
        self.sorted.clear();
        try_reserve(&mut self.sorted, rewards.len())?;
        self.sorted.extend(rewards.iter().filter(|reward| !reward.is_nan()));
        sort(&mut self.sorted);
        let (groups, sums) = self.rewards.entry(self.sorted.len()).or_default();
        if *groups == 0 {
            std::mem::swap(sums, &mut self.sorted);
        } else {
            sums.iter_mut().zip(&self.sorted).for_each(|(sum, reward)| *sum += reward);
        }
        *groups += 1;
        Ok(())
    }

    pub fn at(&self, k: usize) -> AtK<f64> {
        let mut found = AtK::all(0.0);
        for (&(judged, right), &groups) in self.outcomes.iter().filter(|(key, _)| key.0 as usize >= k) {
            found.pass += groups as f64 * chance_of_a_correct_one(judged as usize, right as usize, k);
            found.pass_groups += groups as f64;
        }
        for (_, (groups, sums)) in self.rewards.range(k..) {
            found.best += expected_best(sums, k);
            found.best_groups += *groups as f64;
        }
        found
    }
}

/// A few are sorted without a branch that depends on them, which would often be mispredicted. None is NaN.
fn sort(rewards: &mut [f64]) {
    if rewards.len() > FEW {
        return rewards.sort_unstable_by(f64::total_cmp);
    }
    for next in 1..rewards.len() {
        let mut highest = rewards[next];
        for slot in &mut rewards[..next] {
            let (a, b) = (*slot, highest);
            (*slot, highest) = (if a < b { a } else { b }, if b > a { b } else { a });
        }
        rewards[next] = highest;
    }
}

/// The expected highest of `k` of these rising rewards, drawn without replacement.
fn expected_best(sorted: &[f64], k: usize) -> f64 {
    let (mut expected, mut none_above) = (0.0, 1.0);
    for left in (k..=sorted.len()).rev() {
        // A subnormal chance would add nothing, and take a hundred times as long.
        if none_above < 1e-290 {
            break;
        }
        expected += sorted[left - 1] * (none_above * k as f64 / left as f64);
        none_above *= (left - k) as f64 / left as f64;
    }
    expected
}
