//! Small groups of one size, a group in each lane: a vector of one group would be mostly empty.

use super::BATCH;
use crate::cpu::{Lanes, Mask, Real, Simd};

/// The largest group that is worked this way.
pub(super) const LARGEST: usize = 12;

pub(super) struct Small {
    pub size: usize,
    pub ddof: f64,
    pub eps: f64,
    /// What a deviation from the mean is multiplied by.
    pub factor: f64,
    /// The divisor, unless each group has its own.
    pub common: Option<f64>,
}

impl Small {
    /// Writes the advantages of whole groups, and returns whether they and their moments are finite. Values
    /// are measured from a group's first, as in [`Moments`](crate::cpu::Moments).
    #[inline(always)]
    pub fn run<T: Real, S: Simd>(&self, simd: S, rewards: &[T], output: &mut [T]) -> bool {
        let (size, zero) = (self.size.clamp(1, LARGEST), Lanes::<f64, S>::splat(simd, 0.0));
        let (mut table, mut sound) = ([[[T::default(); BATCH]; LARGEST]; 2], !Mask::new(simd, 0));
        let [members, advantages] = &mut table;
        for (rewards, output) in rewards.chunks(BATCH * size).zip(output.chunks_mut(BATCH * size)) {
            // Lanes past the last group repeat earlier groups, or are 0.
            for (lane, group) in (0..BATCH).zip(rewards.chunks_exact(size)) {
                members.iter_mut().zip(group).for_each(|(member, &reward)| member[lane] = reward);
            }
            for at in Lanes::<f64, S>::offsets(BATCH) {
                let origin = Lanes::load_wide(simd, &members[0], at);
                let (mut sum, mut squares, mut varied) = (zero, zero, Mask::new(simd, 0));
                for member in &members[1..size] {
                    let reward = Lanes::load_wide(simd, member, at);
                    (sum, varied) = (sum + (reward - origin), varied | !reward.eq(origin));
                }
                let shift = sum / size as f64;
                for member in &members[..size] {
                    let deviation = Lanes::load_wide(simd, member, at) - origin - shift;
                    squares = deviation.mul_add(deviation, squares);
                }
                let divisor = match self.common {
                    Some(common) => Lanes::splat(simd, common),
                    None => (squares / (size as f64 - self.ddof)).sqrt() + self.eps,
                };
                let scale = Lanes::splat(simd, self.factor) / divisor;
                sound = sound & squares.is_finite();
                for (member, advantages) in members[..size].iter().zip(&mut *advantages) {
                    let advantage =
                        varied.keep((Lanes::load_wide(simd, member, at) - origin - shift) * scale);
                    sound = sound & advantage.within(T::LARGEST);
                    advantage.store_wide(advantages, at);
                }
            }
            for (lane, group) in (0..BATCH).zip(output.chunks_exact_mut(size)) {
                group.iter_mut().zip(&*advantages).for_each(|(to, advantages)| *to = advantages[lane]);
            }
        }
        sound.all()
    }
}
