//! The text that is kept for the report to show: each prompt once, and a random choice of whole groups.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;

use crate::Result;
use crate::error::{no_room, try_reserve};

pub(crate) struct KeptTexts {
    /// If groups are runs of rows of a known size.
    pub group_size: Option<NonZeroUsize>,
    pub groups: TextSample,
    /// The first row of each prompt, without its response.
    pub prompts: TextSample,
}

impl KeptTexts {
    /// It keeps about so many bytes of groups and of prompts.
    pub fn new(
        input_bytes: usize,
        group_bytes: usize,
        prompt_bytes: usize,
        group_size: Option<NonZeroUsize>,
    ) -> Self {
        let share = group_bytes as f64 / input_bytes.max(1) as f64;
        Self {
            group_size,
            // The conversion saturates, so a small input keeps every group.
            groups: TextSample::new(group_bytes, (share * u64::MAX as f64) as u64, false),
            prompts: TextSample::new(prompt_bytes, u64::MAX, true),
        }
    }
}

/// Each row has a random key, which it may share with others. The rows with the lowest keys are kept.
pub(crate) struct TextSample {
    wanted_bytes: usize,
    highest_key: u64,
    /// The kept keys, if only the first row with each is wanted.
    seen: Option<foldhash::HashSet<u64>>,
    rows: Vec<KeptRow>,
    /// The kept texts, end to end.
    text: String,
    /// Where each is in `text`.
    spans: Vec<Range<usize>>,
}

struct KeptRow {
    number: usize,
    key: u64,
    /// Those of its texts, which may differ from file to file.
    names: Arc<[String]>,
    first_span: usize,
}

impl TextSample {
    fn new(wanted_bytes: usize, highest_key: u64, is_distinct: bool) -> Self {
        let seen = is_distinct.then(Default::default);
        Self { wanted_bytes, highest_key, seen, rows: Vec::new(), text: String::new(), spans: Vec::new() }
    }

    #[inline]
    pub fn wants(&self, key: u64) -> bool {
        key <= self.highest_key && !self.seen.as_ref().is_some_and(|seen| seen.contains(&key))
    }

    /// Keeps a row that it [`Self::wants`]. Rows must come in order, with a text for each of `names`.
    pub fn keep<'t>(
        &mut self,
        number: usize,
        key: u64,
        names: &Arc<[String]>,
        texts: impl Iterator<Item = &'t str>,
    ) -> Result<()> {
        if let Some(seen) = &mut self.seen {
            seen.try_reserve(1).map_err(|_| no_room(seen.len()))?;
            seen.insert(key);
        }
        if self.rows.is_empty() {
            // Room that is never written to takes no memory, and it saves the copies.
            self.text.try_reserve(self.most_bytes()).map_err(|_| no_room(self.most_bytes()))?;
        }
        try_reserve(&mut self.rows, 1)?;
        try_reserve(&mut self.spans, names.len())?;
        self.rows.push(KeptRow { number, key, names: names.clone(), first_span: self.spans.len() });
        for text in texts {
            self.text.try_reserve(text.len()).map_err(|_| no_room(text.len()))?;
            self.spans.push(self.text.len()..self.text.len() + text.len());
            self.text.push_str(text);
        }
        Ok(())
    }

    fn most_bytes(&self) -> usize {
        self.wanted_bytes / 2 * 3
    }

    /// Halves the sample while it is too large.
    pub fn trim(&mut self) -> Result<()> {
        // A text counts for the quotes and the name around it in a file too, so that empty ones are bounded.
        while self.text.len() + 8 * self.spans.len() > self.most_bytes() && self.highest_key > 0 {
            let mut half = Self::new(self.wanted_bytes, self.highest_key / 2, self.seen.is_some());
            for row in self.rows.iter().filter(|row| row.key <= self.highest_key / 2) {
                half.keep(row.number, row.key, &row.names, self.texts_of(row))?;
            }
            *self = half;
        }
        Ok(())
    }

    /// Forgets the rows that are about to be read again.
    pub fn forget_from(&mut self, number: usize) {
        let kept = self.rows.partition_point(|row| row.number < number);
        if let Some(seen) = &mut self.seen {
            for row in &self.rows[kept..] {
                seen.remove(&row.key);
            }
        }
        if let Some(first) = self.rows.drain(kept..).next() {
            self.spans.truncate(first.first_span);
            self.text.truncate(self.spans.last().map_or(0, |span| span.end));
        }
    }

    /// The numbers of the kept rows, rising.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = usize> {
        self.rows.iter().map(|row| row.number)
    }

    /// The names and the texts of a row, if it was kept.
    pub fn texts(&self, number: usize) -> Option<impl Iterator<Item = (&String, &str)>> {
        let row = &self.rows[self.rows.binary_search_by_key(&number, |row| row.number).ok()?];
        Some(row.names.iter().zip(self.texts_of(row)))
    }

    fn texts_of(&self, row: &KeptRow) -> impl Iterator<Item = &str> {
        self.spans[row.first_span..][..row.names.len()].iter().map(|span| &self.text[span.clone()])
    }
}
