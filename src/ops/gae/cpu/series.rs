//! One short, unbroken episode, for which making a plan would take longer than the arithmetic.

use super::Steps;
use crate::cpu::scan::Along;
use crate::cpu::{Real, TILE, isa, vectorized};

/// GAE with no flags, where `values` may have an extra step and an output that is not wanted is empty.
/// Returns false for anything else, or if a value is bad: the plan then does the work, or names the fault.
#[inline]
pub(crate) fn series<T: Real>(
    rewards: &[T],
    values: &[T],
    [gamma, lambda]: [f64; 2],
    outputs: [&mut [T]; 2],
) -> bool {
    let (len, fractions) = (rewards.len(), 0.0..=1.0);
    let bootstrap = match values.get(len..) {
        Some([]) => 0.0,
        Some(&[value]) => value.into(),
        _ => return false,
    };
    if len > TILE || !fractions.contains(&gamma) || !fractions.contains(&lambda) || isa::ready().is_err() {
        return false;
    }
    let steps = Steps {
        len,
        ahead: 0,
        rewards,
        values,
        finals: None,
        discounts: None,
        discount: gamma,
        of_value: 1.0 - lambda,
        of_return: lambda,
        flags: None,
        rough: false,
    };
    vectorized!(|simd| steps.walk(simd, &mut Along::new(simd, bootstrap, true), outputs))
}
