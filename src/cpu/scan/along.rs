//! A lone series, scanned inside the vector.

use std::hint::black_box;
use std::ops::Range;

use super::Wide;
use super::chain::{Chain, apply, flush};
use crate::cpu::{Simd, WIDEST, parts};

/// The steps of one gain whose offsets are held at a time.
const STEADY: usize = 128;

/// The lanes are consecutive steps of one series.
pub(crate) struct Along<S: Simd> {
    pub(super) state: Wide<S>,
    pub(super) gain: Wide<S>,
    writes: bool,
}

impl<S: Simd> Along<S> {
    #[inline(always)]
    pub fn new(simd: S, state: f64, writes: bool) -> Self {
        Self { state: Wide::splat(simd, state), gain: Wide::splat(simd, 1.0), writes }
    }

    /// Takes the state back through `len` steps of one gain, with no shuffle: the state that enters a step is
    /// a polynomial in the next few offsets, plus its share of the state that enters a vector later.
    /// `fill` writes the offsets of [`WIDEST`] steps from a position on, and `visit` is shown the states that
    /// enter them.
    #[inline(always)]
    pub fn steady(
        &mut self,
        len: usize,
        gain: f64,
        fill: impl Fn(usize, &mut [f64; WIDEST]),
        mut visit: impl FnMut(usize, &[f64; WIDEST]),
    ) {
        let (simd, lanes, mut state) = (self.state.simd, Wide::<S>::LEN, self.state.first());
        let (stride, mut offsets) =
            (flush(Wide::splat(simd, gain.powi(lanes as i32))), [0.0; STEADY + 2 * WIDEST]);
        for part in parts(0..len, STEADY).rev() {
            let (first, len) = (part.start, part.len().min(STEADY));
            let spans = 0..len.div_ceil(WIDEST);
            for i in spans.clone().rev() {
                fill(first + i * WIDEST, &mut offsets.as_chunks_mut().0[i]);
            }
            offsets[len..len + 2 * WIDEST].fill(0.0);
            offsets[len] = state;
            let mut entering = Wide::splat(simd, 0.0);
            for start in spans.rev().map(|i| i * WIDEST) {
                // Unless the offsets are hidden from it, the compiler turns overlapping loads into shuffles.
                let (later, mut states) =
                    (&black_box(&offsets)[start + 1..][..WIDEST + lanes], [0.0; WIDEST]);
                for at in Wide::<S>::offsets(WIDEST).rev() {
                    let mut near = Wide::load(simd, later, at + lanes - 1);
                    for i in (0..lanes - 1).rev() {
                        near = near.mul_add(gain, Wide::load(simd, later, at + i));
                    }
                    entering = entering.mul_add(stride, near);
                    entering.store(&mut states, at);
                }
                if self.writes {
                    visit(first + start, &states);
                }
            }
            state = gain * entering.first() + offsets[0];
        }
        self.state = flush(Wide::splat(simd, state));
        if !self.writes {
            self.gain = flush(self.gain * gain.powi(len as i32));
        }
    }
}

impl<S: Simd> Chain<S> for Along<S> {
    #[inline(always)]
    fn along(&mut self) -> Option<&mut Self> {
        Some(self)
    }

    #[inline(always)]
    fn writes(&self) -> bool {
        self.writes
    }

    #[inline(always)]
    fn walk(&mut self, len: usize, mut visit: impl FnMut(&mut Self, Range<usize>)) {
        visit(self, 0..len);
        (self.state, self.gain) = (flush(self.state), flush(self.gain));
    }

    #[inline(always)]
    fn link<const CUTS: bool>(&mut self, _: usize, mut gain: Wide<S>, mut offset: Wide<S>) -> Wide<S> {
        macro_rules! compose {
            ($($distance:literal),+) => {$(
                if Wide::<S>::LEN > $distance {
                    offset = apply::<S, CUTS>(gain, offset, offset.shift::<$distance>(0.0));
                    gain = gain * gain.shift::<$distance>(1.0);
                }
            )+};
        }
        compose!(1, 2, 4);
        let entering = apply::<S, CUTS>(gain.shift::<1>(1.0), offset.shift::<1>(0.0), self.state);
        // From the whole vector's map, which keeps shuffles out of the chain between vectors.
        let simd = gain.simd;
        let (gain, offset) = (Wide::splat(simd, gain.first()), Wide::splat(simd, offset.first()));
        self.state = apply::<S, CUTS>(gain, offset, self.state);
        if !self.writes {
            self.gain = self.gain * gain;
        }
        entering
    }
}
