//! Functions on `f32` vectors alone, for networks.

use std::f64::consts::{LN_2, LOG2_E};

use fearless_simd::Simd;
use fearless_simd::prelude::*;

use super::{Lanes, Real};

impl<S: Simd> Lanes<f32, S> {
    /// The hyperbolic tangent, to three units in the last place. NaN gives any value.
    #[inline(always)]
    pub fn tanh(self) -> Self {
        // x = n ln(2) / 2 + r. The tangent of the first part is (2ⁿ - 1) / (2ⁿ + 1), that of the second
        // is odd / even by Lambert's continued fraction, and the addition formula joins the two.
        let x = self.clamp(-10.0, 10.0);
        let shift = 1.5 * f64::from(1 << f32::FRACTION_BITS) + f32::EXPONENT_BIAS;
        let shifted = x.mul_add(2.0 * LOG2_E, shift);
        let r = (shifted - shift).mul_add(-0.5 * LN_2, x);
        let square = r * r;
        let (odd, even) = (square.mul_add(1.0 / 15.0, 1.0) * r, square.mul_add(0.4, 1.0));
        let power = self.with(SimdFloat::from_bits(shifted.raw.to_bits() << f32::FRACTION_BITS));
        let (below, above) = (power - 1.0, power + 1.0);
        below.mul_add(even, above * odd) / above.mul_add(even, below * odd)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::{isa, vectorized};

    #[test]
    fn tanh_agrees_with_the_standard_library() {
        let small = (1..60).flat_map(|i| [0.5f32.powi(i), -0.5f32.powi(i)]);
        for x in (-12_000..12_000).map(|i| i as f32 * 1e-3).chain(small).chain([1e30, -1e30]).map(f64::from) {
            for level in isa::every_level() {
                let got = vectorized!(level, |simd| Lanes::<f32, _>::splat(simd, x).tanh().largest());
                let bound = 3.0 * f64::from(f32::EPSILON) * x.tanh().abs();
                assert!((got - x.tanh()).abs() <= bound, "tanh({x}) = {got}");
            }
        }
    }
}
