//! A few side-by-side series, as many steps of them in a vector as fit.

use std::ops::Range;

use super::Wide;
use super::chain::{Chain, apply, flush};
use crate::cpu::Simd;

/// The state of a lane is that of the lane `width` further on, which for the last lanes is in the next vector.
pub(super) struct Narrow<S: Simd> {
    width: usize,
    /// The states of the vector that was linked last. Between tiles, its first lanes are the series in order.
    later: Wide<S>,
}

impl<S: Simd> Narrow<S> {
    /// `width` is from 2 to the lanes of a vector.
    #[inline(always)]
    pub fn new(simd: S, width: usize, states: &[f64]) -> Self {
        Self { width, later: Wide::load(simd, states, 0) }
    }
}

impl<S: Simd> Chain<S> for Narrow<S> {
    #[inline(always)]
    fn writes(&self) -> bool {
        true
    }

    #[inline(always)]
    fn walk(&mut self, len: usize, mut visit: impl FnMut(&mut Self, Range<usize>)) {
        // Each lane of the vector after the tile's last takes the state of its own series.
        let (mut states, end) = ([0.0; 8], len.next_multiple_of(Wide::<S>::LEN));
        self.later.store(&mut states, 0);
        let states: [f64; 8] = std::array::from_fn(|lane| states[(end + lane) % self.width]);
        self.later = Wide::load(self.later.simd, &states, 0);
        visit(self, 0..len);
        self.later = flush(self.later);
    }

    #[inline(always)]
    fn link<const CUTS: bool>(&mut self, _: usize, gain: Wide<S>, offset: Wide<S>) -> Wide<S> {
        let (mut entering, mut states) = (self.later, self.later);
        // Each round gets `width` more lanes right, from the last one down.
        macro_rules! rounds {
            ($($width:literal),+) => {
                match self.width {
                    $($width if $width < Wide::<S>::LEN => for _ in 0..Wide::<S>::LEN.div_ceil($width) {
                        entering = states.shift::<$width>(self.later);
                        states = apply::<S, CUTS>(gain, offset, entering);
                    })+
                    _ => states = apply::<S, CUTS>(gain, offset, entering),
                }
            };
        }
        rounds!(2, 3, 4, 5, 6, 7);
        self.later = states;
        entering
    }
}
