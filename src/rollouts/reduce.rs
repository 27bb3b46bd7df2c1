//! Reduces the query's rows to a few numbers each, as they stream by. `rollouts/_query.py` names its columns.
//!
//! Ids and texts become 64-bit hashes. A row's *labels* are its step, its id and its prompt. They are written once
//! for each run of rows that share them all, beside the row at which the run starts.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_array::types::{Int32Type, UInt8Type};
use bytemuck::Pod;

use super::batch::{Batch, Texts, hash};
use super::scores::ScoreWriter;
use super::text_sample::{KeptTexts, TextSample};
use crate::error::{ensure, refuse, try_vec};
use crate::{Error, Result};

/// Reads one query's batches, in order.
pub(crate) struct Reducer {
    /// The step is the first.
    labels: Vec<(String, Label)>,
    columns: Vec<(&'static str, Column)>,
    /// Each with the name and the number of the query's column.
    scores: Vec<(String, usize, ScoreWriter)>,
    /// The query's columns of the response, and of the part of it that was sampled.
    response: Option<[usize; 2]>,
    /// The query's column of verl's uids.
    uids: Option<usize>,
    /// What the report shows of a group's rows, and of a prompt.
    shown: [Shown; 2],
    /// The query's column with each row's file, if there are several.
    file: Option<usize>,
    /// The rows of the queries before this one.
    first_row: usize,
    last_labels: Vec<u64>,
    pub rows: usize,
    runs: usize,
    /// The rows of each file.
    pub counts: Vec<usize>,
}

/// Some of the query's columns of text.
struct Shown {
    columns: Vec<usize>,
    names: Arc<[String]>,
}

/// What a label is made from. The numbers, here and below, are those of the query's columns.
enum Label {
    Step(usize),
    Hash(Vec<usize>),
}

/// What a column with a value for each row is made from.
enum Column {
    Flags(usize),
    Session,
    Piece,
}

impl Reducer {
    /// `names` are those of the query's columns. With `has_sessions`, its first id is verl's uid.
    pub fn new(names: &[&str], has_sessions: bool, files: usize, first_row: usize) -> Result<Self> {
        let starting = |starts: &[&str]| -> Vec<usize> {
            (0..names.len()).filter(|&i| starts.iter().any(|start| names[i].starts_with(start))).collect()
        };
        let first = |start| starting(&[start]).first().copied();
        let (Some(step), Some(flags)) = (first("step"), first("flags")) else {
            refuse!("the query must have a step and flags")
        };
        let mut labels = vec![("step".to_owned(), Label::Step(step))];
        for name in ["id", "loose_id", "prompt"].into_iter().filter(|name| first(name).is_some()) {
            labels.push((name.to_owned(), Label::Hash(starting(&[name]))));
        }
        let mut columns = vec![("flags", Column::Flags(flags))];
        if has_sessions {
            columns.extend([("session", Column::Session), ("piece", Column::Piece)]);
        }
        let scores = starting(&["number"]).into_iter().map(|i| (names[i].to_owned(), i, ScoreWriter::new()));
        let shown = [starting(&["id", "prompt", "response"]), starting(&["id", "prompt"])]
            .map(|columns| Shown { names: columns.iter().map(|&i| names[i].to_owned()).collect(), columns });
        Ok(Self {
            labels,
            columns,
            scores: scores.collect(),
            response: first("response").map(|response| [response, first("sampled").unwrap_or(response)]),
            uids: first("id").filter(|_| has_sessions),
            shown,
            file: first("file"),
            first_row,
            last_labels: Vec::new(),
            rows: 0,
            runs: 0,
            counts: try_vec(0, files)?,
        })
    }

    /// The name and the NumPy type of each output, and how many values it has so far. None has more than there
    /// are rows. The name of one with a value for each run starts with `label_`.
    pub fn outputs(&self) -> Vec<(String, &'static str, usize)> {
        let mut outputs = vec![("label_start".to_owned(), "int64", self.runs)];
        for (name, label) in &self.labels {
            let dtype = if matches!(label, Label::Step(_)) { "float64" } else { "uint64" };
            outputs.push((format!("label_{name}"), dtype, self.runs));
        }
        for (name, column) in &self.columns {
            let dtype = if matches!(column, Column::Flags(_)) { "uint8" } else { "int32" };
            outputs.push((name.to_string(), dtype, self.rows));
        }
        for (name, _, writer) in &self.scores {
            let [values, codes] = writer.lengths(self.rows);
            outputs.extend([(name.clone(), "float64", values), (format!("codes_{name}"), "uint8", codes)]);
        }
        if self.response.is_some() {
            outputs
                .extend([("response".into(), "uint64", self.rows), ("length".into(), "uint32", self.rows)]);
        }
        outputs
    }

    /// Appends a batch to the bytes of the [`Self::outputs`], which start as zeros.
    pub fn add(
        &mut self,
        batch: &RecordBatch,
        outputs: &mut [&mut [u8]],
        kept: Option<&mut KeptTexts>,
    ) -> Result<()> {
        ensure!(outputs.len() == self.outputs().len(), "an output is missing");
        let (for_runs, for_rows) = outputs.split_at_mut(1 + self.labels.len());
        let (for_columns, for_rows) = for_rows.split_at_mut(self.columns.len());
        let (for_scores, for_response) = for_rows.split_at_mut(2 * self.scores.len());
        let (rows, batch) = (self.rows..self.rows + batch.num_rows(), Batch(batch));
        let uids: Vec<Uid> = match self.uids {
            Some(column) => batch.texts(column)?.iter().map(Uid::split).collect(),
            None => Vec::new(),
        };
        for ((_, column), output) in self.columns.iter().zip(for_columns) {
            column.write(&batch, &uids, output, rows.clone())?;
        }
        for ((_, column, writer), [values, codes]) in self.scores.iter_mut().zip(for_scores.as_chunks_mut().0)
        {
            writer.write(&batch.floats(*column)?, part(values, 0..rows.end)?, part(codes, 0..rows.end)?);
        }
        if let (Some([whole, sampled]), [hashes, lengths]) = (self.response, for_response) {
            let (hashes, lengths) = (part(hashes, rows.clone())?, part(lengths, rows.clone())?);
            write_responses(batch.texts(whole)?, batch.texts(sampled)?, hashes, lengths);
        }
        let starts = self.starts_of_runs(&batch, &uids)?;
        let labels = self.labels.iter().map(|(_, label)| self.read_label(label, &batch, &uids, &starts));
        let labels = labels.collect::<Result<Vec<_>>>()?;
        self.write_runs(&starts, &labels, for_runs)?;
        if let Some(kept) = kept {
            self.keep_texts(&batch, &starts, &labels, &uids, kept)?;
        }
        self.count(&batch)?;
        self.rows = rows.end;
        Ok(())
    }

    /// The batch's first row, and each whose labels are not those of the row before. Comparing a text is faster
    /// than hashing it.
    fn starts_of_runs(&self, batch: &Batch, uids: &[Uid]) -> Result<Vec<usize>> {
        let mut is_start = vec![false; batch.0.num_rows()];
        for (_, label) in &self.labels {
            match label {
                &Label::Step(column) => mark_changes(steps(batch, column)?.into_iter(), &mut is_start),
                Label::Hash(columns) => {
                    for &column in columns {
                        match self.uids == Some(column) {
                            true => mark_changes(uids.iter().map(|uid| uid.prompt), &mut is_start),
                            false => mark_changes(batch.texts(column)?.iter(), &mut is_start),
                        }
                    }
                }
            }
        }
        Ok((0..is_start.len()).filter(|&row| is_start[row]).collect())
    }

    /// Its bits in each of these rows.
    fn read_label(&self, label: &Label, batch: &Batch, uids: &[Uid], rows: &[usize]) -> Result<Vec<u64>> {
        match label {
            &Label::Step(column) => {
                steps(batch, column).map(|steps| rows.iter().map(|&row| steps[row]).collect())
            }
            Label::Hash(columns) => {
                let mut hashes = vec![0; rows.len()];
                for &column in columns {
                    let (texts, is_uid) = (batch.texts(column)?, self.uids == Some(column));
                    for (slot, &row) in hashes.iter_mut().zip(rows) {
                        *slot = hash(*slot, if is_uid { uids[row].prompt } else { texts.get(row) });
                    }
                }
                Ok(hashes)
            }
        }
    }

    /// The batch's first run may go on from the batch before.
    fn write_runs(&mut self, starts: &[usize], labels: &[Vec<u64>], outputs: &mut [&mut [u8]]) -> Result<()> {
        let Some(last) = starts.len().checked_sub(1) else { return Ok(()) };
        let of_run = |run: usize| labels.iter().map(|label| label[run]).collect::<Vec<_>>();
        let first = usize::from(of_run(0) == self.last_labels);
        let runs = self.runs..self.runs + starts.len() - first;
        let starts: Vec<_> = starts.iter().map(|start| (self.rows + start) as u64).collect();
        for (output, values) in outputs.iter_mut().zip([&starts].into_iter().chain(labels)) {
            part(output, runs.clone())?.copy_from_slice(&values[first..]);
        }
        (self.runs, self.last_labels) = (runs.end, of_run(last));
        Ok(())
    }

    fn keep_texts(
        &self,
        batch: &Batch,
        starts: &[usize],
        labels: &[Vec<u64>],
        uids: &[Uid],
        kept: &mut KeptTexts,
    ) -> Result<()> {
        let label = |wanted| self.labels.iter().position(|(name, _)| name == wanted).map(|i| &labels[i]);
        let (first, len) = (self.first_row + self.rows, batch.0.num_rows());
        let [of_groups, of_prompts] = &self.shown;
        let rows = |run: usize| starts[run]..starts.get(run + 1).map_or(len, |&end| end);
        if let Some(size) = kept.group_size {
            let each = (0..len).map(|row| (row..row + 1, hash(0, (first + row) / size)));
            of_groups.offer(batch, first, each, &mut kept.groups)?;
        } else if let Some(ids) = label("id").or(label("prompt")) {
            // Without ids or a size, TRL's groups are runs of one prompt.
            let runs = (0..starts.len()).map(|run| (rows(run), hash(labels[0][run], ids[run])));
            of_groups.offer(batch, first, runs, &mut kept.groups)?;
        }
        // The input of a rollout's later piece holds the turns before it, and is no prompt.
        let continues = |row: usize| {
            let pair = row.checked_sub(1).and_then(|before| uids.get(before..=row));
            pair.is_some_and(|pair| {
                pair[1].piece > pair[0].piece
                    && pair[1].session == pair[0].session
                    && pair[1].prompt == pair[0].prompt
            })
        };
        let keys = label("prompt").or(label("id")).into_iter().flatten();
        let prompts = keys
            .enumerate()
            .filter_map(|(run, &key)| rows(run).find(|&row| !continues(row)).map(|row| (row..row + 1, key)));
        of_prompts.offer(batch, first, prompts, &mut kept.prompts)
    }

    fn count(&mut self, batch: &Batch) -> Result<()> {
        let mut add = |file: usize, rows| {
            ensure!(file < self.counts.len(), "the query gave a row of an unknown file");
            self.counts[file] += rows;
            Ok(())
        };
        let Some(column) = self.file else { return add(0, batch.0.num_rows()) };
        let files = batch.numbers::<Int32Type>(column)?.values();
        files.chunk_by(i32::eq).try_for_each(|run| add(run[0] as usize, run.len()))
    }
}

/// The bits of each row's step. -0.0 is step 0 too.
fn steps(batch: &Batch, column: usize) -> Result<Vec<u64>> {
    Ok(batch.floats(column)?.iter().map(|step| (step + 0.0).to_bits()).collect())
}

/// Marks the first value, and each that differs from the one before.
fn mark_changes<T: PartialEq + Copy>(values: impl Iterator<Item = T>, marks: &mut [bool]) {
    let mut last = None;
    for (mark, value) in marks.iter_mut().zip(values) {
        *mark = *mark || last != Some(value);
        last = Some(value);
    }
}

impl Shown {
    /// Offers some of the batch's rows, with their keys. `first` is the number of its first row.
    fn offer(
        &self,
        batch: &Batch,
        first: usize,
        offered: impl Iterator<Item = (Range<usize>, u64)>,
        sample: &mut TextSample,
    ) -> Result<()> {
        let columns: Vec<_> =
            self.columns.iter().map(|&column| batch.texts(column)).collect::<Result<_>>()?;
        // In a loop of their own, the lookups wait for memory together. Few keys pass, and those may repeat.
        let mut offered: Vec<_> = offered.collect();
        offered.retain(|&(_, key)| sample.wants(key));
        for (rows, key) in offered {
            if sample.wants(key) {
                for row in rows {
                    sample.keep(first + row, key, &self.names, columns.iter().map(|texts| texts.get(row)))?;
                }
            }
        }
        sample.trim()
    }
}

impl Column {
    fn write(&self, batch: &Batch, uids: &[Uid], output: &mut [u8], rows: Range<usize>) -> Result<()> {
        match *self {
            Self::Flags(i) => {
                write_nonzero(part(output, rows)?, batch.numbers::<UInt8Type>(i)?.values().iter().copied())
            }
            Self::Session => write_nonzero(part(output, rows)?, uids.iter().map(|uid| uid.session)),
            Self::Piece => write_nonzero(part(output, rows)?, uids.iter().map(|uid| uid.piece)),
        }
        Ok(())
    }
}

/// The hash of each, and the characters of its sampled part. One pass does both, while the text is in the cache.
fn write_responses(whole: Texts, sampled: Texts, hashes: &mut [u64], lengths: &mut [u32]) {
    for (row, text) in whole.iter().enumerate() {
        hashes[row] = hash(0, text);
        lengths[row] = bytecount::num_chars(sampled.get(row).as_bytes()) as u32;
    }
}

fn part<T: Pod>(output: &mut [u8], items: Range<usize>) -> Result<&mut [T]> {
    let part = bytemuck::try_cast_slice_mut(output).ok().and_then(|all| all.get_mut(items));
    part.ok_or_else(|| Error::Value("an output has no room for the batch".into()))
}

/// A column of zeros, as flags and pieces usually are, is then never touched and takes no memory.
fn write_nonzero<T: Default + PartialEq>(output: &mut [T], values: impl Iterator<Item = T>) {
    output
        .iter_mut()
        .zip(values)
        .filter(|(_, value)| *value != T::default())
        .for_each(|(slot, value)| *slot = value);
}

/// verl's `{prompt}_{session}_{piece}`.
struct Uid<'a> {
    prompt: &'a str,
    session: i32,
    piece: i32,
}

impl<'a> Uid<'a> {
    /// A uid of another form is all prompt, and has session -1.
    fn split(uid: &'a str) -> Self {
        let parts = split_number(uid).and_then(|(start, piece)| Some((split_number(start)?, piece)));
        let ((prompt, session), piece) = parts.unwrap_or(((uid, -1), 0));
        Self { prompt, session, piece }
    }
}

/// What comes before a last `_` and its digits, and their number.
#[inline(always)]
fn split_number(text: &str) -> Option<(&str, i32)> {
    if let [.., b'_', digit @ b'0'..=b'9'] = text.as_bytes() {
        return Some((text.get(..text.len() - 2)?, (digit - b'0').into()));
    }
    let at = text.bytes().rposition(|byte| !byte.is_ascii_digit())?;
    let (start, digits) = text.split_at(at + 1);
    Some((start.strip_suffix('_')?, digits.parse().ok()?))
}
