//! GAE of one short episode in plain arrays, which skips the reading of options that were not given.

use pyo3::prelude::*;

use super::argument::Argument;
use crate::Output;
use crate::array::Dtype;
use crate::cpu::TILE;
use crate::ops::gae::series;

type Object<'py> = Bound<'py, PyAny>;

/// The advantages, and the returns if they are wanted. Without those, the precision is always `f64`.
/// Whatever is unusual or wrong gives `None`, and is left to the general path.
#[inline]
pub(super) fn estimates<'py>(
    [rewards, values, gamma, gae_lambda]: [Argument<'_, 'py>; 4],
    with_returns: bool,
) -> Option<(Object<'py>, Option<Object<'py>>)> {
    let (call, rewards, values) = (rewards.call, rewards.plain()?, values.plain()?);
    let (shape @ &[1..=TILE], &[_]) = (rewards.shape(), values.shape()) else { return None };
    let rates = [gamma.float()?, gae_lambda.float()?];
    if with_returns {
        call.vote(&rewards);
    }
    let (advantages, first) = call.output(shape, None).ok()?;
    let (returns, second) = if with_returns { Some(call.output(shape, None).ok()?) } else { None }.unzip();
    macro_rules! run {
        ($dtype:ident, $first:ident) => {{
            let second = if let Some(Output::$dtype(second)) = second { second } else { &mut [] };
            series(rewards.in_place(Dtype::$dtype)?, values.in_place(Dtype::$dtype)?, rates, [$first, second])
        }};
    }
    match first {
        Output::F32(first) => run!(F32, first),
        Output::F64(first) => run!(F64, first),
        Output::Resident(_) => false,
    }
    .then_some((advantages, returns))
}
