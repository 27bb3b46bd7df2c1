//! The columns of an Arrow batch from the query, by their types. A null number is NaN, and a null text is empty.

use std::borrow::Cow;
use std::hash::{BuildHasher, Hash};

use arrow_array::cast::AsArray;
use arrow_array::types::Float64Type;
use arrow_array::{Array, ArrowPrimitiveType, LargeStringArray, PrimitiveArray, RecordBatch};

use crate::cpu::prefetch_all;
use crate::{Error, Result};

/// How many bytes before it is read a text is asked for.
const AHEAD: usize = 4096;

/// The same in every process.
pub(super) fn hash(seed: u64, value: impl Hash) -> u64 {
    foldhash::quality::FixedState::with_seed(seed).hash_one(value)
}

pub(super) struct Batch<'a>(pub &'a RecordBatch);

#[derive(Clone, Copy)]
pub(super) struct Texts<'a>(&'a LargeStringArray);

impl<'a> Texts<'a> {
    #[inline]
    pub fn get(self, row: usize) -> &'a str {
        if self.0.is_null(row) { "" } else { self.0.value(row) }
    }

    /// Another thread may have written them, some time ago, so it asks for the next ones early.
    pub fn iter(self) -> impl Iterator<Item = &'a str> {
        let texts = (0..self.0.len()).map(move |row| self.get(row));
        texts.inspect(|text| prefetch_all(text.as_bytes(), AHEAD, text.len().min(AHEAD)))
    }
}

impl<'a> Batch<'a> {
    pub fn numbers<T: ArrowPrimitiveType>(&self, column: usize) -> Result<&'a PrimitiveArray<T>> {
        self.0.column(column).as_primitive_opt().ok_or_else(|| self.wrong_type(column))
    }

    pub fn floats(&self, column: usize) -> Result<Cow<'a, [f64]>> {
        let floats = self.numbers::<Float64Type>(column)?;
        Ok(match floats.null_count() {
            0 => Cow::Borrowed(floats.values()),
            _ => floats.iter().map(|value| value.unwrap_or(f64::NAN)).collect(),
        })
    }

    pub fn texts(&self, column: usize) -> Result<Texts<'a>> {
        self.0.column(column).as_string_opt().map(Texts).ok_or_else(|| self.wrong_type(column))
    }

    fn wrong_type(&self, column: usize) -> Error {
        Error::Type(format!("the query gave a column of the wrong type: {}", self.0.schema().field(column)))
    }
}
