//! Tiles for kernels with many inputs, where a branch or a bounds check for each load would cost more
//! than the arithmetic.

use std::ops::Range;

use smallvec::SmallVec;

use super::{Lanes, Real, Simd, Source, TILE};
use crate::Array;
use crate::rows::{Rows, Spread};

/// The lanes of the widest vector.
pub(crate) const WIDEST: usize = 16;

/// A tile's values, followed by padding of no meaning. Where all values are the same, it holds just one
/// vector's worth, and every load lands on that.
#[derive(Clone, Copy)]
pub(crate) struct Tile<'a, T>(&'a [T]);

impl<'a, T: Real> Tile<'a, T> {
    #[inline(always)]
    pub fn new(values: &'a [T]) -> Self {
        assert!(values.len() >= WIDEST);
        Self(values)
    }

    /// Up to [`WIDEST`] values from `at` on.
    #[inline(always)]
    pub fn slice(self, at: usize, lanes: usize) -> &'a [T] {
        assert!(lanes <= WIDEST);
        let at = at.min(self.0.len() - lanes);
        // SAFETY: `new` saw to it that the tile has `WIDEST` elements, so `at + lanes` is in bounds.
        unsafe { self.0.get_unchecked(at..at + lanes) }
    }

    #[inline(always)]
    pub fn load<S: Simd>(self, simd: S, at: usize) -> Lanes<T, S> {
        Lanes::load(simd, self.slice(at, Lanes::<T, S>::LEN), 0)
    }
}

/// Reads an array as tiles that may be loaded from any position. The array's last tile has to be copied to
/// get its padding, and a copy of ordinary size stays on the stack, so that a minibatch allocates nothing.
pub(crate) struct TileSource<'a, T> {
    array: &'a Array<'a>,
    copy: SmallVec<[T; 4 * TILE]>,
}

impl<'a, T: Real> TileSource<'a, T> {
    #[inline(always)]
    pub fn new(array: &'a Array<'a>) -> Self {
        Self { array: array.row_major(), copy: SmallVec::new() }
    }

    #[inline(always)]
    pub fn read(&mut self, range: Range<usize>) -> Tile<'_, T> {
        let in_place = self.array.in_place(T::DTYPE).and_then(|all| all.get(range.start..range.end + WIDEST));
        Tile::new(match in_place {
            Some(values) => values,
            None => self.convert(range),
        })
    }

    #[inline(never)]
    fn convert(&mut self, range: Range<usize>) -> &[T] {
        self.copy.resize(range.len() + WIDEST, T::default());
        self.array.read(range.start, &mut self.copy[..range.len()]);
        &self.copy
    }
}

/// Reads a [`Spread`] as one value an item.
pub(crate) struct SpreadSource<'a, T> {
    /// Absent for a constant.
    source: Option<Source<'a, T>>,
    /// Present for one value a row.
    rows: Option<&'a Rows>,
    same: [T; WIDEST],
    repeated: Vec<T>,
}

impl<'a, T: Real> SpreadSource<'a, T> {
    #[inline]
    pub fn new(spread: Spread<'a>, rows: &'a Rows) -> Self {
        Self {
            source: spread.array().map(Source::new),
            rows: matches!(spread, Spread::PerRow(_)).then_some(rows),
            same: [if let Spread::Constant(value) = spread { T::from_f64(value) } else { T::default() };
                WIDEST],
            repeated: Vec::new(),
        }
    }

    /// The values of at most [`TILE`] items, to be loaded at [`Lanes::offsets`].
    #[inline(always)]
    pub fn read<S: Simd>(&mut self, simd: S, items: Range<usize>) -> Tile<'_, T> {
        let reach = items.len().next_multiple_of(Lanes::<T, S>::LEN);
        let Some(source) = &mut self.source else { return Tile::new(&self.same) };
        let Some(rows) = self.rows else { return Tile::new(source.padded(items, reach.max(WIDEST))) };
        let covering = rows.covering(&items);
        let values = source.read(covering.clone());
        if let [value] = values {
            self.same = [*value; WIDEST];
            return Tile::new(&self.same);
        }
        // Whole vectors run over into the next row, which then overwrites them.
        self.repeated.resize(TILE + WIDEST, T::default());
        for (row, &value) in covering.zip(values) {
            let span = rows.span(row);
            let (start, end) = (span.start.max(items.start), span.end.min(items.end));
            for at in Lanes::<T, S>::offsets(end - start) {
                Lanes::<T, S>::splat(simd, value.into()).store(&mut self.repeated, start - items.start + at);
            }
        }
        Tile::new(&self.repeated)
    }
}
