//! The axes of an array that is not dense, and a row-major copy of a transposed one.

use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use bytemuck::Pod;

use super::Array;
use crate::cpu::parts;
use crate::error::try_vec;

/// The side of the squares that are turned over in the L1 cache.
const SQUARE: usize = 32;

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
        // SAFETY: these are the array's own axes, and each type has the size of its elements.
        unsafe {
            match self.dtype.size() {
                1 => transpose::<u8>(self.data, rows, columns, &mut words),
                2 => transpose::<u16>(self.data, rows, columns, &mut words),
                4 => transpose::<u32>(self.data, rows, columns, &mut words),
                _ => transpose::<u64>(self.data, rows, columns, &mut words),
            }
        }
        let Self { dtype, len, swapped, weak, .. } = *self;
        let (data, shape) = (words.as_ptr().cast(), self.shape.clone());
        Some((Array { data, dtype, shape, len, swapped, weak, ..Array::from(&[0u8; 0]) }, words))
    }
}

/// # Safety
/// `width` columns of `rows` adjoining elements must be readable from `data` on, `stride` bytes apart.
unsafe fn transpose<E: Pod>(data: *const u8, rows: usize, (width, stride): Axis, words: &mut [u64]) {
    let (output, mut square) = (bytemuck::cast_slice_mut::<u64, E>(words), [[E::zeroed(); SQUARE]; SQUARE]);
    for columns in parts(0..width, SQUARE) {
        for rows in parts(0..rows, SQUARE) {
            for (column, piece) in columns.clone().zip(&mut square) {
                let piece: &mut [u8] = bytemuck::cast_slice_mut(&mut piece[..rows.len()]);
                let first =
                    data.wrapping_offset(column as isize * stride).wrapping_add(rows.start * size_of::<E>());
                // SAFETY: the piece is a part of one column.
                unsafe { first.copy_to_nonoverlapping(piece.as_mut_ptr(), piece.len()) };
            }
            for (i, row) in (0..SQUARE).zip(rows) {
                let output = &mut output[row * width..][columns.clone()];
                output.iter_mut().zip(&square).for_each(|(to, piece)| *to = piece[i]);
            }
        }
    }
}
