//! Which rewards, or rows, belong together. Ids are grouped on the host for both devices.

use foldhash::HashMap;

use crate::array::{Shape, try_read};
use crate::error::{ensure, no_room, refuse, try_collect, try_reserve, try_vec, try_with_capacity};
use crate::rows::Rows;
use crate::{Array, Error, Result};

/// How `B` samples form groups.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Groups<'a> {
    /// That many consecutive samples a group. It must divide `B`.
    Size(usize),
    /// An integer id for each sample, in any order.
    Ids(Array<'a>),
}

impl Groups<'_> {
    /// The number of ids, if no two of them are equal. It stops at the first that repeats.
    #[cfg(feature = "python")]
    pub(crate) fn count_if_distinct(&self) -> Option<usize> {
        let (Self::Ids(ids), mut seen) = (self, foldhash::HashSet::default()) else { return None };
        crate::fault::find(ids, 0..ids.len(), |_, id: i64| !seen.insert(id)).is_none().then(|| ids.len())
    }
}

/// Groups as consecutive rows of *members*, in the order of their first samples. A member is a
/// sample, or the first piece of a rollout.
pub(in crate::ops) struct Grouping {
    pub rows: Rows,
    /// Absent where member `i` is sample `i`.
    pub order: Option<Order>,
}

pub(in crate::ops) struct Order {
    /// The sample that each member is.
    pub samples: Vec<usize>,
    /// The member that stands for each sample.
    pub members: Vec<usize>,
}

impl Grouping {
    /// Groups `[G, K]` rewards by row, or `[B]` and `[B, 1]` rewards by `groups`.
    pub fn of_rewards(
        name: &str,
        rewards: &Array,
        groups: Option<&Groups>,
        rollouts: Option<&Array>,
    ) -> Result<Self> {
        let shape = Shape(rewards.shape());
        let by_row;
        let groups = match (rewards.shape(), groups) {
            (&[_] | &[_, 1], Some(groups)) => groups,
            (&[_] | &[_, 1], None) => refuse!(
                "{name} has shape {shape}, which does not say what the groups are: pass group_size or \
                 groups, or reshape {name} to [G, K], with one group in each row"
            ),
            (&[count, 0], None) => return Ok(Self { rows: Rows::Uniform { count, width: 0 }, order: None }),
            (&[_, size], None) => {
                by_row = Groups::Size(size);
                &by_row
            }
            (&[_, _], Some(_)) => {
                refuse!(
                    "{name} is 2-D, with shape {shape}, so each row is already a group: \
                     leave out groups and group_size"
                )
            }
            _ => refuse!("{name} must be [G, K], [B] or [B, 1], but has shape {shape}"),
        };
        Self::new(groups, rollouts, rewards.len(), (name, rewards))
    }

    /// Groups `count` samples, which errors call by `source`.
    pub fn new(
        groups: &Groups,
        rollouts: Option<&Array>,
        count: usize,
        source: (&str, &Array),
    ) -> Result<Self> {
        let read = |name, ids| read_ids(name, ids, count, source);
        let labels = match *groups {
            Groups::Size(size) => {
                ensure!(
                    size > 0 && count.is_multiple_of(size),
                    "group_size must be at least 1 and divide the {count} samples of {}, not {size}",
                    source.0
                );
                if rollouts.is_none() {
                    return Ok(Self {
                        rows: Rows::Uniform { count: count / size, width: size },
                        order: None,
                    });
                }
                try_collect((0..count).map(|sample| sample / size))?
            }
            Groups::Ids(ref ids) => {
                let ids = read("groups", ids)?;
                if are_numbered(&ids) {
                    try_collect(ids.iter().map(|&id| id as usize))?
                } else {
                    number(ids.into_iter())?
                }
            }
        };
        let rollouts = rollouts.map(|ids| read("rollouts", ids)).transpose()?;
        Self::sort(&labels, rollouts.map(|ids| number(labels.iter().zip(ids))).transpose()?)
    }

    /// A counting sort by group. Both kinds of label are numbered in order of first appearance.
    fn sort(groups: &[usize], rollouts: Option<Vec<usize>>) -> Result<Self> {
        let rollout = |sample: usize| rollouts.as_ref().map_or(sample, |rollouts| rollouts[sample]);
        let (mut sizes, mut firsts) = (Vec::new(), 0);
        for (sample, &group) in groups.iter().enumerate() {
            if group == sizes.len() {
                try_reserve(&mut sizes, 1)?;
                sizes.push(0);
            }
            if rollout(sample) == firsts {
                sizes[group] += 1;
                firsts += 1;
            }
        }
        let rows = Rows::from_lengths(sizes.into_iter())?;
        let mut next = try_collect((0..rows.count()).map(|group| rows.start(group)))?;
        let (mut samples, mut of_rollouts) = (try_vec(0, firsts)?, try_with_capacity(firsts)?);
        for (sample, &group) in groups.iter().enumerate() {
            if rollout(sample) == of_rollouts.len() {
                samples[next[group]] = sample;
                of_rollouts.push(next[group]);
                next[group] += 1;
            }
        }
        let members = try_collect((0..groups.len()).map(|sample| of_rollouts[rollout(sample)]))?;
        Ok(Self { rows, order: Some(Order { samples, members }) })
    }

    /// Checks that the pieces of each rollout agree in `rewards`, which has `width` elements a sample.
    pub fn check_pieces(&self, rewards: &Array, width: usize) -> Result<()> {
        let Some(order) = &self.order else { return Ok(()) };
        let firsts = order.members.iter().map(|&member| order.samples[member]);
        for (sample, first) in firsts.enumerate().filter(|(sample, first)| sample != first) {
            for (i, j) in (sample * width..).zip(first * width..).take(width) {
                let (own, other) = (rewards.get::<f64>(i), rewards.get::<f64>(j));
                ensure!(
                    own == other || own.is_nan() && other.is_nan(),
                    "rewards{} is {own} and rewards{} is {other}, but they have the same id in rollouts, \
                     and all the pieces of a rollout must have the same reward",
                    rewards.position(i),
                    rewards.position(j)
                );
            }
        }
        Ok(())
    }

    /// The members' values, from the samples'.
    #[cfg(feature = "gpu")]
    pub fn gather(&self, job: &crate::gpu::Job, samples: &crate::gpu::Buffer) -> Result<crate::gpu::Buffer> {
        match &self.order {
            Some(order) => job.gather(samples, &job.positions("groups", &order.samples)?),
            None => Ok(samples.clone()),
        }
    }

    /// The samples that count in a group: of each rollout, its first piece.
    pub fn samples(&self, group: usize) -> impl Iterator<Item = usize> + Clone {
        self.rows.span(group).map(|member| self.order.as_ref().map_or(member, |order| order.samples[member]))
    }

    /// The group of each sample.
    pub fn labels(&self) -> Result<Vec<usize>> {
        let mut of_members = try_with_capacity(self.rows.len())?;
        for group in 0..self.rows.count() {
            of_members.resize(self.rows.start(group + 1), group);
        }
        match &self.order {
            Some(order) => try_collect(order.members.iter().map(|&member| of_members[member])),
            None => Ok(of_members),
        }
    }
}

fn read_ids(name: &str, ids: &Array, count: usize, (source, like): (&str, &Array)) -> Result<Vec<i64>> {
    let shape = ids.shape();
    ensure!(
        shape == [count] || shape == [count, 1] || (shape == like.shape() && ids.len() == count),
        "{name} has shape {}, but {source} has shape {}, so {name} must hold {count} ids",
        Shape(shape),
        Shape(like.shape())
    );
    if ids.dtype().is_float() && count > 0 {
        return Err(Error::Type(format!(
            "{name} holds floats, but ids must be integers, strings, UUIDs or tuples"
        )));
    }
    try_read(ids)
}

/// Whether [`number`] would change nothing, as with the labels of strings.
fn are_numbered(ids: &[i64]) -> bool {
    ids.iter().try_fold(0, |next, &id| (0..=next).contains(&id).then(|| next.max(id + 1))).is_some()
}

/// Numbers ids in order of first appearance.
pub(crate) fn number<Id: Eq + std::hash::Hash>(ids: impl ExactSizeIterator<Item = Id>) -> Result<Vec<usize>> {
    let (mut numbers, mut labels) = (HashMap::default(), try_with_capacity(ids.len())?);
    for id in ids {
        let next = numbers.len();
        numbers.try_reserve(1).map_err(|_| no_room(next + 1))?;
        labels.push(*numbers.entry(id).or_insert(next));
    }
    Ok(labels)
}
