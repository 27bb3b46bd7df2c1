//! Rows of logits on vectors, in parts that stay in the L1 cache.

use std::ops::Range;

use super::Plan;
use crate::array::{NOT_A_FLAG, Pair, any_double, with_pair};
use crate::cpu::{Lanes, Real, Simd, Source, TILE, Wide, map_reduce, parts, vectorized};
use crate::fault::Alarm;
use crate::ops::softmax::Choices;
use crate::ops::softmax::cpu::{Running, Softmax};
use crate::{Array, Output, Result};

const PART: usize = 2 * TILE;

struct Reader<'a, T> {
    choices: Choices<'a>,
    logits: Source<'a, T>,
    tokens: Source<'a, i64>,
    alarm: &'a Alarm,
}

/// A live position.
struct Scored {
    span: Range<usize>,
    token: usize,
    softmax: Softmax,
    logp: f64,
}

impl<'a, T: Real> Reader<'a, T> {
    fn new(choices: Choices<'a>, alarm: &'a Alarm) -> Self {
        Self {
            choices,
            logits: Source::uncopied(choices.logits),
            tokens: Source::indices(choices.chosen.1),
            alarm,
        }
    }

    /// Nothing for a position that is masked, or that raised the alarm.
    #[inline(always)]
    fn score<S: Simd>(&mut self, simd: S, row: usize) -> Option<Scored> {
        let (live, size) = (self.choices.mask.map_or(1, |mask| mask.get::<u8>(row)), self.choices.sizes[0]);
        let (span, token) = (row * size..(row + 1) * size, self.tokens.read(row..row + 1)[0] as usize);
        if live != 1 || token >= size {
            self.alarm.raise_if(live == NOT_A_FLAG || live == 1);
            return None;
        }
        let mut running = Running::new(self.choices.temperature);
        for part in parts(span.clone(), PART) {
            running.stream(simd, self.logits.read(part));
        }
        let softmax = running.finish();
        let logp = softmax.logp(self.logits.read(span.start + token..span.start + token + 1)[0].into());
        self.alarm.raise_if(!(logp >= -T::LARGEST && softmax.entropy.is_finite()));
        Some(Scored { span, token, softmax, logp })
    }
}

pub(super) fn run(plan: &Plan, alarm: &Alarm, outputs: Pair) -> Result<()> {
    with_pair!(outputs, outputs => scores(plan.choices, alarm, outputs))
}

fn scores<T: Real>(choices: Choices, alarm: &Alarm, [logp, entropy]: [&mut [T]; 2]) -> Result<()> {
    map_reduce(choices.rows(), choices.width() + 64, (logp, entropy), |rows, (logp, entropy)| {
        let mut reader = Reader::<T>::new(choices, alarm);
        vectorized!(|simd| for (i, row) in rows.enumerate() {
            let scores =
                reader.score(simd, row).map_or([0.0; 2], |scored| [scored.logp, scored.softmax.entropy]);
            [logp[i], entropy[i]] = scores.map(T::from_f64);
        })
    })
}

pub(super) fn gradient(plan: &Plan, alarm: &Alarm, grad_logp: &Array, grad: Output) -> Result<()> {
    match any_double([Some(plan.choices.logits)], &[Some(&grad)]) {
        true => typed_gradient::<f64>(plan, alarm, grad_logp, grad),
        false => typed_gradient::<f32>(plan, alarm, grad_logp, grad),
    }
}

fn typed_gradient<T: Real>(plan: &Plan, alarm: &Alarm, grad_logp: &Array, grad: Output) -> Result<()> {
    let (choices, size) = (plan.choices, plan.choices.width());
    map_reduce(choices.rows(), 2 * size + 64, Wide(grad, size), |rows, Wide(mut grad, _)| {
        let mut reader = Reader::<T>::new(choices, alarm);
        vectorized!(|simd| for (i, row) in rows.enumerate() {
            let mut grad = grad.slice(i * size..(i + 1) * size);
            let Some(Scored { span, token, softmax, .. }) = reader.score(simd, row) else {
                grad.clear();
                continue;
            };
            let upstream = [grad_logp.get(row), plan.grad_entropy.map_or(0.0, |array| array.get(row))];
            let mut steepest = Lanes::<T, _>::splat(simd, 0.0);
            for part in parts(0..size, PART) {
                let logits = reader.logits.read(span.start + part.start..span.start + part.end);
                let chosen = token.wrapping_sub(part.start);
                steepest = steepest.envelope(softmax.gradient(
                    simd,
                    logits,
                    chosen,
                    upstream,
                    &mut grad.slice(part),
                ));
            }
            alarm.raise_if(steepest.overflows(&grad));
        })
    })
}
