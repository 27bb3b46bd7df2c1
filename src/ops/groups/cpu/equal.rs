//! Groups of one size, a vector of groups at a time: they share each division and square root.

use super::BATCH;
use crate::cpu::{Lanes, Mask, Real, Simd, WIDEST, parts};

/// The largest group that is worked this way.
pub(super) const LARGEST: usize = 256;
/// The largest group that is dealt out into one lane, since vectors along it would be mostly empty.
const SMALL: usize = 12;

pub(super) struct Equal {
    pub size: usize,
    pub ddof: f64,
    pub eps: f64,
    /// What a deviation from the mean is multiplied by.
    pub factor: f64,
    /// The divisor, unless each group has its own.
    pub common: Option<f64>,
}

impl Equal {
    /// Writes the advantages of whole groups, and returns whether they and their moments are finite. Values
    /// are measured from a group's first, as in [`Moments`](crate::cpu::Moments).
    #[inline(always)]
    pub fn run<T: Real, S: Simd>(&self, simd: S, rewards: &[T], output: &mut [T]) -> bool {
        if self.size <= SMALL {
            self.across(simd, rewards, output)
        } else {
            self.along(simd, rewards, output)
        }
    }

    /// What the deviations of groups with these sums of `squares` are multiplied by.
    #[inline(always)]
    fn scales<S: Simd>(&self, squares: Lanes<f64, S>) -> Lanes<f64, S> {
        let divisor = match self.common {
            Some(common) => Lanes::splat(squares.simd, common),
            None => (squares / (self.size as f64 - self.ddof)).sqrt() + self.eps,
        };
        Lanes::splat(squares.simd, self.factor) / divisor
    }

    /// With vectors along each group.
    #[inline(always)]
    fn along<T: Real, S: Simd>(&self, simd: S, rewards: &[T], output: &mut [T]) -> bool {
        let (size, lanes, zero) = (self.size, Lanes::<f64, S>::LEN, Lanes::<f64, S>::splat(simd, 0.0));
        let (mut probe, mut largest) = (zero, zero);
        for groups in parts(0..rewards.len() / size, lanes) {
            let (mut sums, mut shifts, mut scales) = ([zero; WIDEST], [0.0; WIDEST], [0.0; WIDEST]);
            let spans = groups.map(|group| group * size..(group + 1) * size).zip(0..lanes);
            for (span, lane) in spans.clone() {
                sums[lane] = fold(
                    simd,
                    &rewards[span],
                    0.0,
                    zero,
                    #[inline(always)]
                    |sum, _, x| sum + x,
                );
            }
            (Lanes::totals(sums) / size as f64).store(&mut shifts, 0);
            for (span, lane) in spans.clone() {
                sums[lane] = fold(
                    simd,
                    &rewards[span],
                    shifts[lane],
                    zero,
                    #[inline(always)]
                    |sum, _, x| x.mul_add(x, sum),
                );
            }
            let squares = Lanes::totals(sums);
            probe = probe.probe(squares);
            self.scales(squares).store(&mut scales, 0);
            for (span, lane) in spans {
                let (group, output, scale) = (&rewards[span.clone()], &mut output[span], scales[lane]);
                // Equal rewards deviate by exactly 0, which only an infinite scale spoils.
                if scale.is_infinite() && group.iter().all(|&reward| reward.into() == group[0].into()) {
                    output.fill(T::default());
                    continue;
                }
                largest = fold(
                    simd,
                    group,
                    shifts[lane],
                    largest,
                    #[inline(always)]
                    |largest, at, x| {
                        (x * scale).store_wide(output, at);
                        largest.envelope(x * scale)
                    },
                );
            }
        }
        !probe.tripped() && largest.within(T::LARGEST).all()
    }

    /// With a group in each lane.
    #[inline(always)]
    fn across<T: Real, S: Simd>(&self, simd: S, rewards: &[T], output: &mut [T]) -> bool {
        let (size, zero) = (self.size.clamp(1, SMALL), Lanes::<f64, S>::splat(simd, 0.0));
        let (mut table, mut sound) = ([[[T::default(); BATCH]; SMALL]; 2], !Mask::new(simd, 0));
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
                let scale = self.scales(squares);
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

/// Folds the position and the deviations of each vector of a group. Lanes past its end are 0.
#[inline(always)]
fn fold<T: Real, S: Simd>(
    simd: S,
    group: &[T],
    shift: f64,
    mut total: Lanes<f64, S>,
    mut add: impl FnMut(Lanes<f64, S>, usize, Lanes<f64, S>) -> Lanes<f64, S>,
) -> Lanes<f64, S> {
    let (lanes, origin): (usize, f64) = (Lanes::<f64, S>::LEN, group[0].into());
    let whole = group.len() / lanes * lanes;
    for (i, rewards) in group.chunks_exact(lanes).enumerate() {
        total = add(total, i * lanes, Lanes::load_wide(simd, rewards, 0) - origin - shift);
    }
    if whole < group.len() {
        let inside = Mask::leading(simd, group.len() - whole);
        total = add(total, whole, inside.keep(Lanes::load_wide(simd, group, whole) - origin - shift));
    }
    total
}
