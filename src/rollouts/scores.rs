//! A column of scores. Most graders give few distinct scores, and then a byte for each row says which it has.

use crate::Result;
use crate::error::ensure;

/// The most distinct scores that have codes.
const CODES: usize = 256;
const SLOT_BITS: u32 = 12;

/// A whole column.
#[derive(Clone, Copy)]
pub(crate) struct Scores<'a> {
    /// One for each code or, without codes, for each row.
    values: &'a [f64],
    codes: Option<&'a [u8]>,
}

impl<'a> Scores<'a> {
    pub fn new(values: &'a [f64], codes: Option<&'a [u8]>) -> Result<Self> {
        let highest = codes.and_then(|codes| codes.iter().copied().max());
        ensure!(highest.is_none_or(|code| usize::from(code) < values.len()), "every code must have a score");
        Ok(Self { values, codes })
    }

    pub fn len(&self) -> usize {
        self.codes.map_or(self.values.len(), <[u8]>::len)
    }

    /// Fills `output` with the scores from row `start` on.
    #[inline]
    pub fn read(&self, start: usize, output: &mut [f64]) {
        let rows = start..start + output.len();
        match self.codes {
            None => output.copy_from_slice(&self.values[rows]),
            Some(codes) => {
                output
                    .iter_mut()
                    .zip(&codes[rows])
                    .for_each(|(x, &code)| *x = self.values[usize::from(code)]);
            }
        }
    }
}

/// Writes a column, batch by batch. It gives up the codes when it meets one distinct score too many.
pub(super) struct ScoreWriter {
    /// The score of each code, while there are codes.
    distinct: Option<Vec<f64>>,
    /// For each hash, the code of the last score that had it.
    slots: Box<[u8; 1 << SLOT_BITS]>,
}

impl ScoreWriter {
    pub fn new() -> Self {
        Self { distinct: Some(Vec::new()), slots: Box::new([0; 1 << SLOT_BITS]) }
    }

    /// How many values and codes it has written for so many rows.
    pub fn lengths(&self, rows: usize) -> [usize; 2] {
        self.distinct.as_ref().map_or([rows, 0], |distinct| [distinct.len(), rows])
    }

    /// `values` and `codes` each have a place for every row up to the last of `scores`.
    pub fn write(&mut self, scores: &[f64], values: &mut [f64], codes: &mut [u8]) {
        let start = codes.len() - scores.len();
        if let Some(distinct) = &mut self.distinct {
            if encode(scores, distinct, &mut self.slots, &mut codes[start..]) {
                return values[..distinct.len()].copy_from_slice(distinct);
            }
            Scores { values: distinct, codes: Some(codes) }.read(0, &mut values[..start]);
            self.distinct = None;
        }
        values[start..].copy_from_slice(scores);
    }
}

/// Whether there was a code for each score. Scores are compared by their bits, so NaN has a code too.
fn encode(
    scores: &[f64],
    distinct: &mut Vec<f64>,
    slots: &mut [u8; 1 << SLOT_BITS],
    codes: &mut [u8],
) -> bool {
    for (&score, code) in scores.iter().zip(codes) {
        let bits = score.to_bits();
        let is_same = |other: &f64| other.to_bits() == bits;
        let hash = (bits ^ (bits >> 32)).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (64 - SLOT_BITS);
        let slot = &mut slots[hash as usize];
        if !distinct.get(usize::from(*slot)).is_some_and(is_same) {
            let position = distinct.iter().position(is_same).unwrap_or(distinct.len());
            if position == CODES {
                return false;
            } else if position == distinct.len() {
                distinct.push(score);
            }
            *slot = position as u8;
        }
        *code = *slot;
    }
    true
}
