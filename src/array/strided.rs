//! The axes of an array that is not dense, and a row-major copy of a transposed one.

use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use bytemuck::{Pod, Zeroable};
use fearless_simd::{SimdBase, u8x16, u16x8, u32x8, u32x16, u64x4};

use super::Array;
use crate::cpu::{Lanes, Simd, parts, vectorized};
use crate::error::try_vec;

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
        let Some(layout) = &self.strided.0 else { return self };
        match layout.axes[..] {
            [columns, (rows, step)] if step == self.dtype.size() as isize => {
                layout.copy.get_or_init(|| self.copy(rows, columns)).as_ref().map_or(self, |copy| &copy.0)
            }
            _ => self,
        }
    }

    fn copy(&self, rows: usize, columns: Axis) -> Option<(Array<'static>, Vec<u64>)> {
        let mut words = try_vec(0u64, self.len.checked_mul(self.dtype.size())?.div_ceil(8)).ok()?;
        let (data, output) = (self.data, &mut words[..]);
        // SAFETY: these are the array's own axes, and each vector's lanes have the size of its elements.
        unsafe {
            vectorized!(|simd| match self.dtype.size() {
                1 => transpose::<_, u8x16<_>, 16>(simd, data, rows, columns, output),
                2 => transpose::<_, u16x8<_>, 8>(simd, data, rows, columns, output),
                4 if Lanes::lanes_for(simd, &[0f32]) == 16 =>
                    transpose::<_, u32x16<_>, 16>(simd, data, rows, columns, output),
                4 => transpose::<_, u32x8<_>, 8>(simd, data, rows, columns, output),
                _ => transpose::<_, u64x4<_>, 4>(simd, data, rows, columns, output),
            });
        }
        let Self { dtype, len, swapped, weak, .. } = *self;
        let (data, shape) = (words.as_ptr().cast(), self.shape.clone());
        Some((Array { data, dtype, shape, len, swapped, weak, ..Array::from(&[0u8; 0]) }, words))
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
        data.wrapping_offset(column as isize * stride).cast::<V::Element>().wrapping_add(row)
    };
    let (whole_rows, whole_columns) = (rows / N * N, width / N * N);
    for rows in parts(0..whole_rows, BAND) {
        for column in (0..whole_columns).step_by(N) {
            for row in rows.clone().step_by(N) {
                let mut square = [V::splat(simd, Zeroable::zeroed()); N];
                for (i, vector) in square.iter_mut().enumerate() {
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
