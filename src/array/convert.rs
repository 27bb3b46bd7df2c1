//! Reading any element type, stride and byte order as the few types that kernels use.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{Array, Dtype};
use crate::cpu::vectorized;

/// What a value other than 0 or 1 becomes when it is read as a flag.
pub(crate) const NOT_A_FLAG: u8 = 2;

/// A type that elements are read as: a float, a flag (`u8`) or an index (`i64`).
pub(crate) trait Convert: Copy + Default + 'static {
    fn from_f64(x: f64) -> Self;
    fn from_i64(x: i64) -> Self;

    #[inline(always)]
    fn from_u64(x: u64) -> Self {
        Self::from_i64(x as i64)
    }

    #[inline(always)]
    fn from_f32(x: f32) -> Self {
        Self::from_f64(x.into())
    }

    #[inline(always)]
    fn from_halves(halves: &[f16], out: &mut [Self]) {
        for (out, half) in out.iter_mut().zip(halves) {
            *out = Self::from_f32(half.to_f32());
        }
    }
}

macro_rules! convert_to_float {
    ($float:ty, $from_halves:ident) => {
        impl Convert for $float {
            #[inline(always)]
            fn from_f64(x: f64) -> Self {
                x as Self
            }
            #[inline(always)]
            fn from_i64(x: i64) -> Self {
                x as Self
            }
            #[inline(always)]
            fn from_u64(x: u64) -> Self {
                x as Self
            }
            #[inline(always)]
            fn from_halves(halves: &[f16], out: &mut [Self]) {
                halves.$from_halves(out);
            }
        }
    };
}

convert_to_float!(f32, convert_to_f32_slice);
convert_to_float!(f64, convert_to_f64_slice);

impl Convert for u8 {
    #[inline(always)]
    fn from_f64(x: f64) -> Self {
        u8::from(x != 0.0) + u8::from((x != 0.0) & (x != 1.0))
    }

    #[inline(always)]
    fn from_i64(x: i64) -> Self {
        (x as u64).min(NOT_A_FLAG.into()) as u8
    }
}

/// A float that is not a whole number reads as -1, which no index or length may be.
impl Convert for i64 {
    #[inline(always)]
    fn from_f64(x: f64) -> Self {
        if (x as i64) as f64 == x { x as i64 } else { -1 }
    }

    #[inline(always)]
    fn from_i64(x: i64) -> Self {
        x
    }
}

impl Array<'_> {
    /// Fills `out` with the elements from row-major position `start` on.
    pub(crate) fn read<C: Convert>(&self, mut start: usize, mut out: &mut [C]) {
        assert!(start <= self.len && out.len() <= self.len - start, "read past the end of an array");
        assert!(out.is_empty() || !self.data.is_null(), "the host read an array on the GPU");
        let dense = [(self.len, self.dtype.size() as isize)];
        let axes = if self.strided.is_empty() { &dense[..] } else { &self.strided[..] };
        let ((width, stride), (height, pitch)) = (axes[0], axes.get(1).copied().unwrap_or((1, 0)));
        while !out.is_empty() {
            let (mut offset, mut rest) = (0, start);
            for &(len, stride) in axes {
                offset += (rest % len) as isize * stride;
                rest /= len;
            }
            // The runs up to the end of the two innermost axes, with no division for each.
            let (plane, later) = out.split_at_mut((width * height - start % (width * height)).min(out.len()));
            let (mut skipped, mut first) = (start % width, self.data.wrapping_offset(offset));
            (start, out) = (start + plane.len(), later);
            vectorized!(|_simd| {
                let mut plane = plane;
                while !plane.is_empty() {
                    let (part, later) = plane.split_at_mut((width - skipped).min(plane.len()));
                    // SAFETY: `part` ends with the innermost axis or before it, inside the array (see the assert).
                    unsafe { Run { first, stride, swapped: self.swapped }.read(self.dtype, part) };
                    first = first.wrapping_offset(pitch - skipped as isize * stride);
                    (plane, skipped) = (later, 0);
                }
            });
        }
    }
}

/// Evenly spaced elements.
struct Run {
    first: *const u8,
    stride: isize,
    swapped: bool,
}

impl Run {
    /// # Safety
    /// The run must have `out.len()` readable elements of type `dtype`.
    #[inline(always)]
    unsafe fn read<C: Convert>(&self, dtype: Dtype, out: &mut [C]) {
        // A loop for each of the `$step`s, in elements, that is common enough to be put on vectors.
        macro_rules! each {
            ($bits:ty, $x:ident => $value:expr) => {
                each!($bits, [1], $x => $value)
            };
            ($bits:ty, [$($step:literal),+], $x:ident => $value:expr) => {{
                let first = self.first.cast::<$bits>();
                $(if self.stride == isize::wrapping_mul($step, size_of::<$bits>() as isize) && !self.swapped {
                    for (i, out) in out.iter_mut().enumerate() {
                        // SAFETY: element `i` of the run.
                        let $x = unsafe { first.offset(isize::wrapping_mul($step, i as isize)).read_unaligned() };
                        *out = $value;
                    }
                } else)+ {
                    for (i, out) in out.iter_mut().enumerate() {
                        // SAFETY: element `i` of the run.
                        let bits = unsafe { first.byte_offset(i as isize * self.stride).read_unaligned() };
                        let $x = if self.swapped { bits.swap_bytes() } else { bits };
                        *out = $value;
                    }
                }
            }};
        }
        let halves = self.first.cast::<f16>();
        match dtype {
            Dtype::Bool => each!(u8, [1, 2, -1], x => C::from_i64((x != 0).into())),
            Dtype::U8 => each!(u8, x => C::from_i64(x.into())),
            Dtype::I8 => each!(i8, x => C::from_i64(x.into())),
            Dtype::U16 => each!(u16, x => C::from_i64(x.into())),
            Dtype::I16 => each!(i16, x => C::from_i64(x.into())),
            Dtype::U32 => each!(u32, x => C::from_i64(x.into())),
            Dtype::I32 => each!(i32, x => C::from_i64(x.into())),
            Dtype::U64 => each!(u64, x => C::from_u64(x)),
            Dtype::I64 => each!(i64, x => C::from_i64(x)),
            Dtype::F16 if self.stride == 2 && !self.swapped && halves.is_aligned() => {
                // SAFETY: the run's elements are aligned and side by side.
                C::from_halves(unsafe { std::slice::from_raw_parts(halves, out.len()) }, out);
            }
            Dtype::F16 => each!(u16, x => C::from_f32(f16::from_bits(x).to_f32())),
            Dtype::Bf16 => each!(u16, x => C::from_f32(bf16::from_bits(x).to_f32())),
            Dtype::F32 => each!(u32, [1, 2, -1], x => C::from_f32(f32::from_bits(x))),
            Dtype::F64 => each!(u64, [1, 2, -1], x => C::from_f64(f64::from_bits(x))),
        }
    }
}
