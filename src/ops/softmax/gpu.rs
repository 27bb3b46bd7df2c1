//! Records the sums of each choice, and the gradient.

use super::Choices;
use crate::Result;
use crate::gpu::{Buffer, Cover, Job, Kernel, Kind, Layout, Reach};
use crate::rows::Rows;

/// Merges parts of a choice. `x` is its peak, `Z`, `M` and the chosen logit; `n.x` counts the last.
const MONOID: &str = include_str!("merge.wgsl");
const SCORES: &str = include_str!("scores.wgsl");

/// Choices on the device. To the shaders, each is a row.
pub(in crate::ops) struct Summed<'a> {
    choices: Choices<'a>,
    layout: Layout<'a>,
    logits: Buffer,
    chosen: Buffer,
    pub mask: Option<Buffer>,
    pub sums: Buffer,
}

impl<'a> Choices<'a> {
    /// The logits of each choice.
    pub fn spans(&self) -> Rows {
        match *self.sizes {
            [width] => Rows::Uniform { count: self.rows(), width },
            _ => Rows::from_lengths(self.sizes.iter().copied().cycle().take(self.chosen.1.len())),
        }
    }

    pub fn record(self, job: &Job, spans: &'a Rows) -> Result<Summed<'a>> {
        let (logits, chosen) =
            (job.floats("logits", self.logits)?, job.indices(self.chosen.0, self.chosen.1)?);
        let (layout, mask) = (job.layout(spans)?, job.flags("mask", self.mask)?);
        let mut summed = Summed { choices: self, layout, sums: logits.clone(), logits, chosen, mask };
        summed.sums = job.reduce_some_rows(summed.over_logits(include_str!("sums.wgsl")), MONOID, spans)?;
        Ok(summed)
    }
}

impl<'a> Summed<'a> {
    /// The rows of the batch that a dispatch over choices touches.
    fn samples(&self) -> Reach<'a> {
        let per_row = self.choices.sizes.len();
        Reach::by(move |cover: &Cover| cover.rows.start / per_row..cover.rows.end.div_ceil(per_row))
    }

    fn over_logits(&self, source: &'static str) -> Kernel<'a> {
        Kernel::new(&[source])
            .rows(&self.layout)
            .read("logits", &self.logits, Reach::Items)
            .read("chosen", &self.chosen, Reach::Rows)
            .mask(self.mask.as_ref(), self.samples())
            .uint("choices", self.choices.sizes.len())
            .float("sharpness", 1.0 / self.choices.temperature)
    }

    /// A kernel over choices that has `scores_of(sums(i))`: the chosen log-probability and the entropy.
    pub fn over_choices(&self, source: &'static str) -> Kernel<'a> {
        let sharpness = 1.0 / self.choices.temperature;
        Kernel::new(&[SCORES, source]).read("sums", &self.sums, Reach::Items).float("sharpness", sharpness)
    }

    /// The gradient by the logits, from each row's upstream gradients of `logp` and of the entropy.
    pub fn gradient(&self, job: &Job, of_logp: &Buffer, of_entropy: Option<&Buffer>) -> Result<Buffer> {
        let grad = job.buffer(Kind::Float, self.logits.len())?;
        let kernel = self
            .over_logits(include_str!("gradient.wgsl"))
            .source(SCORES)
            .read("sums", &self.sums, Reach::Rows)
            .read("of_logp", of_logp, self.samples())
            .read_any("of_entropy", of_entropy, Kind::Float, self.samples())
            .write("grad", &grad, Reach::Items);
        job.map(kernel, grad.len()).map(|()| grad)
    }
}
