//! The axes of an array that is not dense, and row-major copies of a transposed one.

use std::ops::{Deref, Range};
use std::sync::{Arc, OnceLock};

use bytemuck::{Pod, Zeroable};
use fearless_simd::{SimdBase, u8x16, u16x8, u32x8, u32x16, u64x4};
use smallvec::smallvec;

use super::Array;
use crate::cpu::{Lanes, Simd, parts, prefetch_line, vectorized};
use crate::error::try_with_capacity;

/// The rows that are filled together.
const BAND: usize = 64;

/// A length and a stride in bytes.
type Axis = (usize, isize);

#[derive(Clone, Default)]
pub(super) struct Strided(Option<Arc<Layout>>);

struct Layout {
    axes: Vec<Axis>,
    /// A view and the memory behind it. `None` if there was no room.
    copy: OnceLock<Option<(Array<'static>, Vec<u64>)>>,
}

impl From<Vec<Axis>> for Strided {
    fn from(axes: Vec<Axis>) -> Self {
        Self(Some(Arc::new(Layout { axes, copy: OnceLock::new() })))
    }
}

impl Deref for Strided {
    type Target = [Axis];

    #[inline]
    fn deref(&self) -> &[Axis] {
        self.0.as_ref().map_or(&[], |layout| &layout.axes)
    }
}

impl Array<'_> {
    /// The same elements, to be read in order. That would fetch a cache line for each element of a
    /// transposed array, so such an array is copied, once, by the first thread that asks.
    #[inline]
    pub(crate) fn row_major(&self) -> &Self {
        let (Some(layout), Some([rows, columns])) = (&self.strided.0, self.transposed()) else { return self };
        let copy = layout.copy.get_or_init(|| {
            let bytes = self.len.checked_mul(self.dtype.size())?;
            let mut words = try_with_capacity(bytes.div_ceil(8)).ok()?;
            // Clearing a band just before it is filled brings it into the cache.
            for band in parts(0..rows, (BAND * BAND).div_ceil(columns).next_multiple_of(BAND)) {
                let start = words.len();
                words.resize((bytes / rows * band.end).div_ceil(8), 0u64);
                self.patch(band, 0..columns, &mut words[start..]);
            }
            let data = words.as_ptr().cast();
            let (&Self { dtype, len, swapped, weak, .. }, shape) = (self, self.shape.clone());
            Some((Array { data, dtype, shape, len, swapped, weak, ..Array::from(&[0u8; 0]) }, words))
        });
        copy.as_ref().map_or(self, |copy| &copy.0)
    }

    /// The numbers of rows and columns, if the array is a matrix whose columns' elements adjoin.
    #[inline]
    pub(crate) fn transposed(&self) -> Option<[usize; 2]> {
        match self.strided[..] {
            [(columns, _), (rows, step)] if step == self.dtype.size() as isize => Some([rows, columns]),
            _ => None,
        }
    }

    /// A row-major copy, in `words`, of a part of a [transposed](Self::transposed) array.
    pub(crate) fn patch<'w>(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
        words: &'w mut [u64],
    ) -> Array<'w> {
        assert!(self.transposed().is_some_and(|[height, width]| rows.end <= height && columns.end <= width));
        let (dtype, swapped, stride) = (self.dtype, self.swapped, self.strided[0].1);
        let data = self
            .data
            .wrapping_offset(columns.start as isize * stride)
            .wrapping_add(rows.start * dtype.size());
        let (rows, columns, len) = (rows.len(), (columns.len(), stride), rows.len() * columns.len());
        assert!(len * dtype.size() <= size_of_val(words));
        // SAFETY: the part is inside the array by the assert, and each vector's lanes have the size of its elements.
        unsafe {
            vectorized!(|simd| match dtype.size() {
                1 => transpose::<_, u8x16<_>, 16>(simd, data, rows, columns, words),
                2 => transpose::<_, u16x8<_>, 8>(simd, data, rows, columns, words),
                4 if Lanes::lanes_for(simd, &[0f32]) == 16 =>
                    transpose::<_, u32x16<_>, 16>(simd, data, rows, columns, words),
                4 => transpose::<_, u32x8<_>, 8>(simd, data, rows, columns, words),
                _ => transpose::<_, u64x4<_>, 4>(simd, data, rows, columns, words),
            });
        }
        Array {
            data: words.as_ptr().cast(),
            dtype,
            shape: smallvec![len],
            len,
            swapped,
            ..Array::from(&[0u8; 0])
        }
    }
}

/// Turns over squares of `N` vectors of `N` lanes in registers, and the edges an element at a time.
///
/// # Safety
/// `width` columns of `rows` adjoining elements must be readable from `data` on, `stride` bytes apart.
#[inline(always)]
unsafe fn transpose<S: Simd, V: SimdBase<S, Element: Pod>, const N: usize>(
    simd: S,
    data: *const u8,
    rows: usize,
    (width, stride): Axis,
    output: &mut [u64],
) {
    let output = bytemuck::cast_slice_mut::<u64, V::Element>(output);
    let address = |row: usize, column: usize| {
        data.wrapping_offset(stride.wrapping_mul(column as isize)).cast::<V::Element>().wrapping_add(row)
    };
    let (whole_rows, whole_columns) = (rows / N * N, width / N * N);
    for rows in parts(0..whole_rows, BAND) {
        for column in (0..whole_columns).step_by(N) {
            for row in rows.clone().step_by(N) {
                let mut square = [V::splat(simd, Zeroable::zeroed()); N];
                for (i, vector) in square.iter_mut().enumerate() {
                    prefetch_line(address(row, column + i + 2 * N));
                    // SAFETY: a part of one column.
                    let lanes =
                        unsafe { address(row, column + i).cast::<[V::Element; N]>().read_unaligned() };
                    *vector = V::from_slice(simd, &lanes);
                }
                for _ in 0..N.ilog2() {
                    let before = square;
                    for i in 0..N / 2 {
                        (square[2 * i], square[2 * i + 1]) = before[i].interleave(before[i + N / 2]);
                    }
                }
                for (i, vector) in square.iter().enumerate() {
                    vector.store_slice(&mut output[(row + i) * width + column..][..N]);
                }
            }
        }
    }
    for row in 0..rows {
        for column in if row < whole_rows { whole_columns } else { 0 }..width {
            // SAFETY: an element of the array.
            output[row * width + column] = unsafe { address(row, column).read_unaligned() };
        }
    }
}
