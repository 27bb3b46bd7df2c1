//! The affine-scan driver.
//!
//! Time is cut into spans, a workgroup to a span of some series. Where rows are short or series are many,
//! each span can start from the end of a row, and one pass reads the inputs once. Otherwise one pass finds
//! each span's map, a smaller scan of those finds the state that enters each span, and a last pass writes.

use std::ops::Range;

use super::{Buffer, Cover, GROUP, Job, Kernel, Kind, Reach};
use crate::Result;
use crate::rows::Rows;

/// The workgroups that fill a large card.
const ENOUGH: usize = 256;
/// The most tiles, and steps, that an invocation walks. Lavapipe silently ends loops after 65,535 turns.
const TILES: usize = 32;
const SLAB: usize = 1024;
/// The series side by side in a tile: a cache line of floats.
const SERIES: usize = 32;

/// The formula of the upper levels, which replaces each span's map by the state that enters the span.
const OF_SPANS: &str = "
fn link(i: u32, row: u32) -> Link { return maps(i); }
fn start(row: u32, column: u32) -> Link { return Link(); }
fn emit(i: u32, row: u32, entering: Link) { set_maps(i, entering); }
";

/// What a pass does with each span's link.
#[derive(Clone, Copy)]
enum Links<'a> {
    /// There are none: a span looks ahead to the end of its last row.
    None,
    /// It finds the span's map, and writes no results.
    Find(&'a Buffer),
    /// It starts from the state.
    Start(&'a Buffer),
    /// It starts from the state, and leaves the next.
    Carry(&'a Buffer),
}

#[derive(Clone)]
struct Pass<'a> {
    formula: Kernel<'a>,
    items: usize,
    width: usize,
    /// The elements in a step, and the series that an invocation takes.
    stride: usize,
    series: usize,
    steps: Range<usize>,
    /// The invocations side by side, and the steps that each takes in a tile.
    columns: usize,
    own_steps: usize,
    span: usize,
}

impl<'a> Pass<'a> {
    fn new(formula: &Kernel<'a>, steps: usize, width: usize) -> Self {
        let formula =
            if width == 1 || width.is_multiple_of(4) { formula.clone() } else { formula.clone().singly() };
        let (items, lanes) = (steps * width, formula.lanes());
        let (stride, series) = if width == 1 { (lanes, 1) } else { (width, lanes) };
        let (steps, own_steps) = (items.div_ceil(stride), if lanes == 4 { 4 } else { 8 });
        let lines = steps.div_ceil(own_steps).next_power_of_two().min(GROUP);
        let columns = (SERIES / series).max(GROUP / lines).min((width / series).next_power_of_two());
        let span = GROUP / columns * own_steps;
        Self { formula, items, width, stride, series, steps: 0..steps, columns, own_steps, span }
    }

    fn tile_steps(&self) -> usize {
        GROUP / self.columns * self.own_steps
    }

    fn spans(&self) -> usize {
        self.steps.len().div_ceil(self.span)
    }

    fn strips(&self) -> usize {
        self.width.div_ceil(self.columns * self.series)
    }

    /// A span that looks ahead little or not at all, and the most steps that its workgroup then walks.
    fn lone_span(&self, rows: &Rows) -> (usize, usize) {
        let (total, tile) = (self.steps.len(), self.tile_steps());
        let longest = match rows {
            Rows::Uniform { width, .. } if width.is_multiple_of(self.stride * self.own_steps) => {
                let span = width / self.stride * (tile * self.stride / width).max(1);
                return (span, span);
            }
            Rows::Uniform { width, .. } => *width,
            Rows::Packed(starts) => starts.windows(2).map(|row| row[1] - row[0]).max().unwrap_or(0),
        };
        let ahead = longest.div_ceil(self.stride);
        // With what it looks ahead, it fills whole tiles.
        let span = ((5 * ahead).next_multiple_of(tile) - ahead) / self.own_steps * self.own_steps;
        if total <= span + ahead { (total, total) } else { (span, span + ahead) }
    }

    fn record(&self, job: &Job, links: Links) -> Result<()> {
        let kernel = match links {
            Links::None => self.formula.clone().read_any("span_links", None, Kind::Link, Reach::Whole),
            Links::Find(links) | Links::Start(links) | Links::Carry(links) => {
                self.formula.clone().update("span_links", links, Reach::slots())
            }
        };
        let kernel = kernel
            .source(include_str!("scan.wgsl"))
            .switch("across", self.series == 4)
            .switch("summarises", matches!(links, Links::Find(_)))
            .switch("keeps_links", matches!(links, Links::Find(_) | Links::Carry(_)))
            .uint("items", self.items)
            .uint("width", self.width)
            .uint("stride", self.stride)
            .uint("strips", self.strips())
            .uint("columns", self.columns)
            .uint("steps", self.own_steps)
            .uint("span", self.span)
            .uint("first_step", self.steps.start)
            .uint("end_step", self.steps.end);
        let looks_ahead = matches!(links, Links::None);
        job.launch(&kernel, self.spans() * self.strips(), &|groups| self.cover(groups, looks_ahead))
    }

    fn cover(&self, groups: Range<usize>, looks_ahead: bool) -> Cover {
        let (width, stride, strips) = (self.width, self.stride, self.strips());
        let (spans, strip) = (groups.start / strips..groups.end.div_ceil(strips), self.columns * self.series);
        let columns = match spans.len() {
            1 => groups.start % strips * strip..width.min(((groups.end - 1) % strips + 1) * strip),
            _ => 0..width,
        };
        let item = |span| self.items.min(self.steps.end.min(self.steps.start + span * self.span) * stride);
        let mut end = item(spans.end);
        if let Some(rows) = self.formula.rows.filter(|_| looks_ahead) {
            end = self.items.min(rows.start(rows.row_of(end - 1) + 1).next_multiple_of(stride));
        }
        let cover = self.formula.cover(item(spans.start) + columns.start..end - width + columns.end);
        let slots = spans.start * width + columns.start..(spans.end - 1) * width + columns.end;
        Cover { slots, columns, ..cover }
    }
}

impl Job {
    /// Scans `width` series of `steps` steps. The formula's rows count elements, not steps.
    pub fn scan(&self, formula: &Kernel, steps: usize, width: usize) -> Result<()> {
        self.scan_within(formula, steps, width, self.context.binding_elements() / 3)
    }

    /// One workgroup's steps may have `room` elements.
    fn scan_within(&self, formula: &Kernel, steps: usize, width: usize, room: usize) -> Result<()> {
        let Some(rows) = formula.rows.filter(|_| steps * width > 0) else { return Ok(()) };
        let pass = Pass::new(formula, steps, width);
        let (tile, fit) = (pass.tile_steps(), room / pass.stride);
        if fit < tile.min(pass.steps.len()) {
            // So many series that a binding holds few steps: an invocation walks its own, a slab a dispatch.
            let (states, slab) = (self.zeros(Kind::Link, width)?, fit.clamp(1, SLAB));
            return crate::cpu::parts(pass.steps.clone(), slab).rev().try_for_each(|steps| {
                let pass = Pass { steps, columns: GROUP, own_steps: slab, span: slab, ..pass.clone() };
                pass.record(self, Links::Carry(&states))
            });
        }
        let (span, walked) = pass.lone_span(rows);
        let lone = Pass { span, ..pass.clone() };
        let most_tiles = if lone.spans() * lone.strips() >= ENOUGH { TILES } else { 2 };
        if walked <= most_tiles * tile && walked.min(pass.steps.len()) <= fit {
            return lone.record(self, Links::None);
        }
        let links = self.buffer(Kind::Link, pass.spans() * width)?;
        pass.record(self, Links::Find(&links))?;
        let rows = Rows::Uniform { count: 1, width: links.len() };
        let of_spans =
            Kernel::new(&[OF_SPANS]).rows(&self.layout(&rows)?).update("maps", &links, Reach::Items);
        // A link is four times as large as a float.
        self.scan_within(&of_spans, pass.spans(), width, self.context.binding_elements() / 5)?;
        pass.record(self, Links::Start(&links))
    }
}
