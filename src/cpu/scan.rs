//! The affine-scan driver: `state[t] = gain[t] * state[t + 1] + offset[t]`, backward, in `f64`.
//!
//! Side-by-side series fill the lanes of a vector. A lone series is scanned inside the vector, by
//! composing maps. A long one is cut into blocks for the threads: first each block's map is found,
//! then the state that enters each block, then the results. A gain of 0 cuts the series by select,
//! so nothing crosses it, not even NaN.

use std::hint::black_box;
use std::marker::PhantomData;
use std::mem::take;
use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use super::reduce::task_size;
use super::{Lanes, Real, Simd, TILE, WIDEST, parts, pool, vectorized};
use crate::Result;
use crate::rows::{Piece, Rows};

/// The steps in a block of a lone series.
const BLOCK: usize = 1 << 16;
/// The steps of one gain whose offsets are held at a time.
const STEADY: usize = 128;
/// States and gains below this become 0: arithmetic on subnormals is very slow on some processors.
const TINY: f64 = 1e-300;
/// Side-by-side states are flushed no more often than this.
const FLUSH_STEPS: usize = 64;

type Wide<S> = Lanes<f64, S>;
type States = SmallVec<[f64; 8]>;

/// An operation's formula. Element `(step, column)` of the arrays is at `step * width + column`.
pub(crate) trait Recurrence<T: Real>: Sync {
    /// One task's sources.
    type Reader;

    fn reader(&self) -> Self::Reader;

    /// The state after the last step of some columns of a row.
    fn start(&self, row: usize, columns: Range<usize>, states: &mut [f64]);

    /// Calls `chain.link` for each of `chain.walk`'s vectors, and writes `outputs` if `chain.writes()`.
    fn tile<S: Simd>(
        &self,
        simd: S,
        reader: &mut Self::Reader,
        row: usize,
        tile: Range<usize>,
        chain: &mut impl Chain<S>,
        outputs: [&mut [T]; 2],
    );
}

/// A vector of a tile, or a few that adjoin.
#[derive(Clone, Copy)]
pub(crate) struct Spot {
    pub at: usize,
    /// Lanes from here on belong to another step, or to none.
    pub end: usize,
    column: usize,
}

impl Spot {
    /// The whole vector of `lanes` that starts `offset` elements into it.
    #[inline(always)]
    pub fn vector(self, offset: usize, lanes: usize) -> Self {
        Self { at: self.at + offset, end: self.at + offset + lanes, column: self.column + offset }
    }

    /// A bit for each lane that belongs to it.
    #[inline(always)]
    pub fn lanes(self) -> u32 {
        (1 << (self.end - self.at)) - 1
    }
}

/// Carries the state from vector to vector.
pub(crate) trait Chain<S: Simd> {
    /// The chain of a lone series.
    fn along(&mut self) -> Option<&mut Along<S>>;

    /// False while the driver only wants the block's map.
    fn writes(&self) -> bool;

    /// How many elements a tile of `len` has if its spots of `span` are made whole. If it is `len`, they are.
    fn reach(&self, len: usize, span: usize) -> usize;

    /// Calls `visit` on the spots of a tile of `len` elements, later steps first. They span one vector, or
    /// several if they are all whole.
    fn walk(&mut self, len: usize, span: usize, visit: impl FnMut(&mut Self, Spot));

    /// Applies each lane's map and returns the state that entered it. Unused lanes must hold the
    /// identity, gain 1 and offset 0. Without `CUTS`, a gain of 0 lets NaN through.
    fn link<const CUTS: bool>(&mut self, spot: Spot, gain: Wide<S>, offset: Wide<S>) -> Wide<S>;
}

#[inline(always)]
fn apply<S: Simd, const CUTS: bool>(gain: Wide<S>, offset: Wide<S>, state: Wide<S>) -> Wide<S> {
    gain.mul_add(if CUTS { gain.eq(0.0).select(0.0, state) } else { state }, offset)
}

/// A block's gain may have overflowed, which does no harm to a state of 0.
fn apply_one(gain: f64, offset: f64, state: f64) -> f64 {
    if gain == 0.0 || state == 0.0 { offset } else { gain * state + offset }
}

#[inline(always)]
fn flush<S: Simd>(x: Wide<S>) -> Wide<S> {
    x.within(TINY).select(0.0, x)
}

/// The lanes are consecutive steps of one series.
pub(crate) struct Along<S: Simd> {
    state: Wide<S>,
    gain: Wide<S>,
    writes: bool,
}

impl<S: Simd> Along<S> {
    /// Takes the state back through `len` steps of one gain, with no shuffle: the state that enters a step is
    /// a polynomial in the next few offsets, plus its share of the state that enters a vector later.
    /// `fill` writes the offsets of [`WIDEST`] steps from a position on, and `visit` is shown the states that
    /// enter them.
    #[inline(always)]
    pub fn steady(
        &mut self,
        len: usize,
        gain: f64,
        fill: impl Fn(usize, &mut [f64; WIDEST]),
        mut visit: impl FnMut(usize, &[f64; WIDEST]),
    ) {
        let (simd, lanes, mut state) = (self.state.simd, Wide::<S>::LEN, self.state.first());
        let (stride, mut offsets) =
            (flush(Wide::splat(simd, gain.powi(lanes as i32))), [0.0; STEADY + 2 * WIDEST]);
        for part in parts(0..len, STEADY).rev() {
            let (first, len) = (part.start, part.len().min(STEADY));
            let spans = 0..len.div_ceil(WIDEST);
            for i in spans.clone().rev() {
                fill(first + i * WIDEST, &mut offsets.as_chunks_mut().0[i]);
            }
            offsets[len..len + 2 * WIDEST].fill(0.0);
            offsets[len] = state;
            let mut entering = Wide::splat(simd, 0.0);
            for start in spans.rev().map(|i| i * WIDEST) {
                // Unless the offsets are hidden from it, the compiler turns overlapping loads into shuffles.
                let (later, mut states) =
                    (&black_box(&offsets)[start + 1..][..WIDEST + lanes], [0.0; WIDEST]);
                for at in Wide::<S>::offsets(WIDEST).rev() {
                    let mut near = Wide::load(simd, later, at + lanes - 1);
                    for i in (0..lanes - 1).rev() {
                        near = near.mul_add(gain, Wide::load(simd, later, at + i));
                    }
                    entering = entering.mul_add(stride, near);
                    entering.store(&mut states, at);
                }
                if self.writes {
                    visit(first + start, &states);
                }
            }
            state = gain * entering.first() + offsets[0];
        }
        self.state = flush(Wide::splat(simd, state));
        if !self.writes {
            self.gain = flush(self.gain * gain.powi(len as i32));
        }
    }
}

impl<S: Simd> Chain<S> for Along<S> {
    #[inline(always)]
    fn along(&mut self) -> Option<&mut Self> {
        Some(self)
    }

    #[inline(always)]
    fn writes(&self) -> bool {
        self.writes
    }

    #[inline(always)]
    fn reach(&self, len: usize, span: usize) -> usize {
        len.next_multiple_of(span)
    }

    #[inline(always)]
    fn walk(&mut self, len: usize, span: usize, mut visit: impl FnMut(&mut Self, Spot)) {
        for at in (0..len.div_ceil(span)).rev().map(|i| i * span) {
            visit(self, Spot { at, end: len.min(at + span), column: 0 });
        }
        (self.state, self.gain) = (flush(self.state), flush(self.gain));
    }

    #[inline(always)]
    fn link<const CUTS: bool>(&mut self, _: Spot, mut gain: Wide<S>, mut offset: Wide<S>) -> Wide<S> {
        macro_rules! compose {
            ($($distance:literal),+) => {$(
                if Wide::<S>::LEN > $distance {
                    offset = apply::<S, CUTS>(gain, offset, offset.shift::<$distance>(0.0));
                    gain = gain * gain.shift::<$distance>(1.0);
                }
            )+};
        }
        compose!(1, 2, 4);
        let entering = apply::<S, CUTS>(gain.shift::<1>(1.0), offset.shift::<1>(0.0), self.state);
        // From the whole vector's map, which keeps shuffles out of the chain between vectors.
        let simd = gain.simd;
        let (gain, offset) = (Wide::splat(simd, gain.first()), Wide::splat(simd, offset.first()));
        self.state = apply::<S, CUTS>(gain, offset, self.state);
        if !self.writes {
            self.gain = self.gain * gain;
        }
        entering
    }
}

/// The lanes are neighbouring series. Both slices are padded to whole vectors.
struct Across<'a> {
    width: usize,
    states: &'a mut [f64],
    gains: Option<&'a mut [f64]>,
    /// The steps since the states were flushed.
    unflushed: usize,
}

impl<S: Simd> Chain<S> for Across<'_> {
    #[inline(always)]
    fn along(&mut self) -> Option<&mut Along<S>> {
        None
    }

    #[inline(always)]
    fn writes(&self) -> bool {
        self.gains.is_none()
    }

    #[inline(always)]
    fn reach(&self, len: usize, span: usize) -> usize {
        len + self.width.next_multiple_of(span) - self.width
    }

    #[inline(always)]
    fn walk(&mut self, len: usize, span: usize, mut visit: impl FnMut(&mut Self, Spot)) {
        // A local copy, which the compiler need not read again after every store.
        let (width, padded) = (self.width, self.width.next_multiple_of(Wide::<S>::LEN));
        let gains = take(&mut self.gains);
        let mut local = Self { width, states: take(&mut self.states), gains, unflushed: self.unflushed };
        assert!(local.states.len() >= padded);
        let mut end = len;
        while end > 0 {
            let start = end - width;
            // Backward too, so that the prefetcher sees one falling stream.
            for column in (0..width.div_ceil(span)).rev().map(|i| i * span) {
                let at = start + column;
                visit(&mut local, Spot { at, end: end.min(at + span), column });
            }
            (end, local.unflushed) = (start, local.unflushed + 1);
        }
        if local.unflushed >= FLUSH_STEPS {
            local.states.iter_mut().for_each(|state| *state = if state.abs() <= TINY { 0.0 } else { *state });
            local.unflushed = 0;
        }
        *self = local;
    }

    #[inline(always)]
    fn link<const CUTS: bool>(&mut self, spot: Spot, gain: Wide<S>, offset: Wide<S>) -> Wide<S> {
        let (simd, lanes) = (gain.simd, spot.column..spot.column + Wide::<S>::LEN);
        let states = &mut self.states[lanes.clone()];
        let entering = Wide::load(simd, states, 0);
        apply::<S, CUTS>(gain, offset, entering).store(states, 0);
        if let Some(gains) = &mut self.gains {
            flush(gain * Wide::load(simd, &gains[lanes.clone()], 0)).store(&mut gains[lanes], 0);
        }
        entering
    }
}

/// An output whose tiles go to different threads although they interleave.
struct Shared<'a, T> {
    data: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it only hands out slices, and `tile`'s contract keeps them apart.
unsafe impl<T: Send> Sync for Shared<'_, T> {}

impl<T> Shared<'_, T> {
    /// The elements in `range`, or none if the output is empty (not wanted).
    ///
    /// # Safety
    /// No other slice of these elements may be alive.
    #[inline(always)]
    #[expect(clippy::mut_from_ref)]
    unsafe fn tile(&self, range: Range<usize>) -> &mut [T] {
        if self.len == 0 {
            return &mut [];
        }
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: in bounds by the assert, and exclusive by the contract.
        unsafe { std::slice::from_raw_parts_mut(self.data.add(range.start), range.len()) }
    }
}

/// A piece of the rows, a strip of the columns, and for a block inside a row the state that enters it.
struct Task {
    piece: Piece,
    columns: Range<usize>,
    entering: Option<States>,
}

struct Scan<'a, T, F> {
    formula: &'a F,
    steps: &'a Rows,
    width: usize,
    outputs: [Shared<'a, T>; 2],
}

/// Scans `width` side-by-side series for each row of `steps`. An empty output is not written.
pub(crate) fn run<T: Real, F: Recurrence<T>>(
    formula: &F,
    steps: &Rows,
    width: usize,
    outputs: [&mut [T]; 2],
) -> Result<()> {
    let elements = steps.len() * width;
    if elements == 0 {
        return Ok(());
    }
    let outputs = outputs.map(|out| Shared { data: out.as_mut_ptr(), len: out.len(), borrow: PhantomData });
    let scan = Scan { formula, steps, width, outputs };
    let strip = if width < 512 { width } else { (width / 4).next_multiple_of(64).clamp(256, TILE) };
    let block = (BLOCK / strip).max(4 * TILE);
    let batch = (task_size(elements) / strip).min(block);
    let tasks = steps.pieces(batch, block).flat_map(|piece| {
        parts(0..width, strip).map(move |columns| Task { piece: piece.clone(), columns, entering: None })
    });
    let work = elements.saturating_mul(2);
    if steps.len() <= block {
        return pool::run(work, tasks, |task| scan.finish(task), drop);
    }
    let mut tasks: Vec<Task> = tasks.collect();
    scan.enter_blocks(&mut tasks, width.div_ceil(strip))?;
    pool::run(work, tasks.into_iter(), |task| scan.finish(task), drop)
}

impl<T: Real, F: Recurrence<T>> Scan<'_, T, F> {
    fn blank(columns: &Range<usize>, value: f64) -> States {
        smallvec![value; columns.len().next_multiple_of(8)]
    }

    /// Sets `entering` for every block that does not end its row. The task `strips` before a block
    /// has the same columns and the steps before it.
    fn enter_blocks(&self, tasks: &mut [Task], strips: usize) -> Result<()> {
        let follows = |task: &Task| task.piece.items.start > self.steps.start(task.piece.rows.start);
        let later = tasks.iter().enumerate().filter(|(_, task)| follows(task));
        let work = later.clone().map(|(_, task)| task.piece.items.len() * task.columns.len()).sum();
        let mut maps = Vec::new();
        pool::run(work, later, |(i, task)| (i, self.block_map(task)), |map| maps.push(map))?;
        for (i, (gains, offsets)) in maps.into_iter().rev() {
            let mut states = self.entering(&tasks[i], tasks[i].piece.rows.start);
            for (column, state) in states.iter_mut().enumerate() {
                *state = apply_one(gains[column], offsets[column], *state);
            }
            tasks[i - strips].entering = Some(states);
        }
        Ok(())
    }

    #[inline]
    fn entering(&self, task: &Task, row: usize) -> States {
        task.entering.clone().unwrap_or_else(|| {
            let mut states = Self::blank(&task.columns, 0.0);
            self.formula.start(row, task.columns.clone(), &mut states[..task.columns.len()]);
            states
        })
    }

    /// A block's gains and offsets. It is built up from the block's first steps, so that it can stop
    /// as soon as every gain is 0: at an ending, or when the discount has underflowed.
    fn block_map(&self, task: &Task) -> (States, States) {
        let (columns, reader) = (&task.columns, &mut self.formula.reader());
        let (mut gains, mut offsets) = (Self::blank(columns, 1.0), Self::blank(columns, 0.0));
        for steps in parts(task.piece.items.clone(), (TILE / columns.len()).max(64)) {
            let (mut part_gains, mut states) = (Self::blank(columns, 1.0), Self::blank(columns, 0.0));
            self.sweep(reader, task.piece.rows.start, steps, columns, &mut states, Some(&mut part_gains));
            for i in 0..columns.len() {
                offsets[i] = apply_one(gains[i], offsets[i], states[i]);
                gains[i] = Some(gains[i] * part_gains[i]).filter(|gain| gain.abs() > TINY).unwrap_or(0.0);
            }
            if gains[..columns.len()].iter().all(|&gain| gain == 0.0) {
                break;
            }
        }
        (gains, offsets)
    }

    fn finish(&self, task: Task) {
        let reader = &mut self.formula.reader();
        for row in task.piece.rows.clone() {
            let steps = task.piece.part(self.steps, row);
            if !steps.is_empty() {
                self.sweep(reader, row, steps, &task.columns, &mut self.entering(&task, row), None);
            }
        }
    }

    /// Takes `states` back through some steps of one task. With `gains`, it multiplies those up
    /// instead of writing results.
    #[inline(never)]
    fn sweep(
        &self,
        reader: &mut F::Reader,
        row: usize,
        steps: Range<usize>,
        columns: &Range<usize>,
        states: &mut [f64],
        gains: Option<&mut [f64]>,
    ) {
        if self.width > 1 {
            let mut chain = Across { width: columns.len(), states, gains, unflushed: 0 };
            return vectorized!(|simd| self.tiles(simd, reader, row, steps, columns, &mut chain));
        }
        vectorized!(|simd| {
            let (state, gain) = (Wide::splat(simd, states[0]), Wide::splat(simd, 1.0));
            let mut chain = Along { state, gain, writes: gains.is_none() };
            self.tiles(simd, reader, row, steps, columns, &mut chain);
            states[0] = chain.state.first();
            if let Some(gains) = gains {
                gains[0] = chain.gain.first();
            }
        });
    }

    #[inline(always)]
    fn tiles<S: Simd>(
        &self,
        simd: S,
        reader: &mut F::Reader,
        row: usize,
        steps: Range<usize>,
        columns: &Range<usize>,
        chain: &mut impl Chain<S>,
    ) {
        // Steps adjoin in memory only if the strip has every column.
        let steps_per_tile = if columns.len() == self.width { TILE / self.width } else { 1 };
        for steps in parts(steps, steps_per_tile).rev() {
            let tile = steps.start * self.width + columns.start..(steps.end - 1) * self.width + columns.end;
            // SAFETY: the tile is inside one task's steps and columns, which no other task has.
            let outputs = unsafe { [self.outputs[0].tile(tile.clone()), self.outputs[1].tile(tile.clone())] };
            self.formula.tile(simd, reader, row, tile, chain, outputs);
        }
    }
}
