//! Loads and stores that stop at the end of a slice, so that no kernel needs a scalar tail.
//! `fearless_simd` has no masked moves, hence the intrinsics.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use fearless_simd::Simd;
use fearless_simd::prelude::*;

use super::Real;

/// The first lanes of `from`; those past its end are 0.
#[inline(always)]
pub(super) fn load<T: Real, S: Simd>(simd: S, from: &[T]) -> T::Native<S> {
    if let Some(whole) = from.get(..T::Native::<S>::LEN) {
        return T::Native::<S>::from_slice(simd, whole);
    }
    let mut lanes = T::Native::<S>::splat(simd, T::default());
    #[cfg(target_arch = "x86_64")]
    {
        let (words, source, target) = (size_of_val(from) / 4, from.as_ptr().cast(), lanes.as_mut_slice());
        if simd.level().as_avx512().is_some() && size_of_val(target) == 64 {
            // SAFETY: the token proves AVX-512; the mask reads only `from`; `target` has 64 bytes.
            unsafe {
                _mm512_storeu_epi32(
                    target.as_mut_ptr().cast(),
                    _mm512_maskz_loadu_epi32(mask16(words), source),
                )
            };
            return lanes;
        }
        if simd.level().as_avx2().is_some() && size_of_val(target) == 32 {
            // SAFETY: the token proves AVX2; the mask reads only `from`; `target` has 32 bytes.
            unsafe {
                _mm256_storeu_si256(target.as_mut_ptr().cast(), _mm256_maskload_epi32(source, mask8(words)))
            };
            return lanes;
        }
    }
    for i in 0..T::Native::<S>::LEN {
        lanes[i] = from.get(i).copied().unwrap_or_default();
    }
    lanes
}

/// Writes the lanes that fit in `to`.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub(super) fn store<T: Real, S: Simd>(simd: S, lanes: T::Native<S>, to: &mut [T]) {
    if let Some(whole) = to.get_mut(..T::Native::<S>::LEN) {
        return lanes.store_slice(whole);
    }
    #[cfg(target_arch = "x86_64")]
    {
        let (words, source, target) = (size_of_val(to) / 4, lanes.as_slice(), to.as_mut_ptr().cast());
        if simd.level().as_avx512().is_some() && size_of_val(source) == 64 {
            // SAFETY: the token proves AVX-512; `source` has 64 bytes; the mask writes only `to`.
            return unsafe {
                _mm512_mask_storeu_epi32(target, mask16(words), _mm512_loadu_epi32(source.as_ptr().cast()))
            };
        }
        if simd.level().as_avx2().is_some() && size_of_val(source) == 32 {
            // Not a masked store, which AMD's processors take dozens of cycles over.
            // SAFETY: the token proves AVX2; `source` has 32 bytes; the pieces add up to `words`, below 8.
            return unsafe {
                let both = _mm256_loadu_si256(source.as_ptr().cast());
                let (mut rest, mut target): (_, *mut i32) = (_mm256_castsi256_si128(both), target);
                if words & 4 != 0 {
                    _mm_storeu_si128(target.cast(), rest);
                    (rest, target) = (_mm256_extracti128_si256::<1>(both), target.add(4));
                }
                if words & 2 != 0 {
                    _mm_storeu_si64(target.cast(), rest);
                    (rest, target) = (_mm_srli_si128::<8>(rest), target.add(2));
                }
                if words & 1 != 0 {
                    target.write(_mm_cvtsi128_si32(rest));
                }
            };
        }
    }
    for i in 0..T::Native::<S>::LEN {
        if let Some(to) = to.get_mut(i) {
            *to = lanes[i];
        }
    }
}

/// Selects the first `words` of 16, for `words < 16`.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn mask16(words: usize) -> u16 {
    ((1u32 << words) - 1) as u16
}

/// Selects the first `words` of 8.
#[cfg(target_arch = "x86_64")]
#[inline]
#[target_feature(enable = "avx2")]
fn mask8(words: usize) -> __m256i {
    _mm256_cmpgt_epi32(_mm256_set1_epi32(words as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
}
