//! What `ppo_core.rollouts` calls. None of it is public.

use std::num::NonZeroUsize;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use arrow_array::ffi_stream::RecordBatchStreamReader;
use arrow_array::{RecordBatch, RecordBatchReader};
use numpy::{
    PyArray1, PyArrayMethods, PyReadonlyArray1, PyReadonlyArray2, PyReadwriteArray1, PyReadwriteArray2,
};
use pyo3::exceptions::{PyKeyError, PyOSError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};

use super::argument::Value;
use super::call::Call;
use crate::cpu::pool::lock;
use crate::error::try_collect;
use crate::ops::shared::grouping::number;
use crate::rollouts::measure::{MARKS, Measure, Subject};
use crate::rollouts::reduce::Reducer;
use crate::rollouts::scores::Scores;
use crate::rollouts::text_sample::KeptTexts;

/// How long a read goes on before Python can show its progress and hear Ctrl-C.
const TURN: Duration = Duration::from_millis(100);

/// The text that a report can show.
#[pyclass(name = "_KeptTexts", module = "ppo_core._native")]
struct Kept(KeptTexts);

#[pymethods]
impl Kept {
    #[new]
    fn new(
        input_bytes: usize,
        group_bytes: usize,
        prompt_bytes: usize,
        group_size: Option<NonZeroUsize>,
    ) -> Self {
        Self(KeptTexts::new(input_bytes, group_bytes, prompt_bytes, group_size))
    }

    /// The rows that have all their texts, and those that have their id and their prompt.
    fn rows<'py>(&self, py: Python<'py>) -> PyResult<(Rows<'py>, Rows<'py>)> {
        let [groups, prompts] =
            [&self.0.groups, &self.0.prompts].map(|sample| try_collect(sample.rows().map(|row| row as i64)));
        Ok((PyArray1::from_vec(py, groups?), PyArray1::from_vec(py, prompts?)))
    }

    /// Those of a kept row, each with the name of the query's column.
    fn texts(&self, row: usize) -> PyResult<Vec<(&String, &str)>> {
        let texts = self.0.groups.texts(row).or_else(|| self.0.prompts.texts(row));
        Ok(texts.ok_or_else(|| PyKeyError::new_err(row))?.collect())
    }
}

type Rows<'py> = Bound<'py, PyArray1<i64>>;

/// The rows of a query, from an Arrow stream whose columns are named `out_...`.
#[pyclass(name = "_RowStream", module = "ppo_core._native")]
struct RowStream {
    /// Only `&mut self` reaches it. The lock is there because a class must be `Sync`.
    batches: Mutex<Option<RecordBatchStreamReader>>,
    /// A batch for which the outputs had no room.
    waiting: Option<RecordBatch>,
    reducer: Reducer,
    kept: Option<Py<Kept>>,
}

/// A failure of the query, in the database's own words.
fn failure(error: impl ToString) -> PyErr {
    let text = error.to_string();
    PyOSError::new_err(text.split_once("Producer error: ").map_or(&*text, |(_, cause)| cause).to_owned())
}

#[pymethods]
impl RowStream {
    #[new]
    fn new(
        capsule: &Bound<PyCapsule>,
        has_sessions: bool,
        files: usize,
        first_row: usize,
        kept: Option<Py<Kept>>,
    ) -> PyResult<Self> {
        let stream = capsule.pointer_checked(Some(c"arrow_array_stream"))?;
        // SAFETY: a capsule of this name holds an `ArrowArrayStream`, which its reader may move out of it.
        let batches =
            unsafe { RecordBatchStreamReader::from_raw(stream.as_ptr().cast()) }.map_err(failure)?;
        let schema = batches.schema();
        let names: Vec<_> =
            schema.fields().iter().map(|field| field.name().trim_start_matches("out_")).collect();
        let reducer = Reducer::new(&names, has_sessions, files, first_row)?;
        if let Some(kept) = &kept {
            let kept = &mut kept.try_borrow_mut(capsule.py())?.0;
            kept.groups.forget_from(first_row);
            kept.prompts.forget_from(first_row);
        }
        Ok(Self { batches: Mutex::new(Some(batches)), waiting: None, reducer, kept })
    }

    /// The name and the type of each output of `read`, and how many values it has so far.
    fn outputs(&self) -> Vec<(String, &'static str, usize)> {
        self.reducer.outputs()
    }

    /// The rows of each file so far.
    fn counts(&self) -> Vec<usize> {
        self.reducer.counts.clone()
    }

    /// Reads for a moment, and appends to the bytes of outputs that have room for `room` rows. It returns the
    /// rows that they must have room for to go on, or None at the end.
    fn read(
        &mut self,
        py: Python,
        mut outputs: Vec<PyReadwriteArray1<u8>>,
        room: usize,
    ) -> PyResult<Option<usize>> {
        let mut outputs = outputs.iter_mut().map(|one| one.as_slice_mut()).collect::<Result<Vec<_>, _>>()?;
        let mut kept = self.kept.as_ref().map(|kept| kept.try_borrow_mut(py)).transpose()?;
        let mut kept = kept.as_mut().map(|kept| &mut kept.0);
        let (batches, waiting, reducer) = (&self.batches, &mut self.waiting, &mut self.reducer);
        py.detach(|| {
            let start = Instant::now();
            while start.elapsed() < TURN {
                let next = waiting.take().map(Ok).or_else(|| lock(batches).as_mut()?.next());
                let Some(batch) = next.transpose().map_err(failure)? else { return Ok(None) };
                let end = reducer.rows + batch.num_rows();
                if end > room {
                    *waiting = Some(batch);
                    return Ok(Some(end));
                }
                reducer.add(&batch, &mut outputs, kept.as_deref_mut())?;
            }
            Ok(Some(reducer.rows))
        })
    }

    /// Ends the query.
    fn close(&mut self) {
        (self.waiting, *lock(&self.batches)) = (None, None);
    }
}

type Column<'py, T> = PyReadonlyArray1<'py, T>;

/// Numbers them as they first appear.
#[pyfunction]
fn _number_keys<'py>(keys: Column<'py, u64>) -> PyResult<Bound<'py, PyArray1<i64>>> {
    let numbers = number(keys.as_slice()?.iter().copied())?;
    Ok(PyArray1::from_vec(keys.py(), numbers.into_iter().map(|number| number as i64).collect()))
}

/// Its values, and perhaps its codes.
type ScoreColumn<'py> = (Column<'py, f64>, Option<Column<'py, u8>>);

/// The fields of [`Measure`], from a dict.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Responses<'py> {
    groups: PyReadonlyArray2<'py, u64>,
    steps: usize,
    terms: Vec<(ScoreColumn<'py>, f64)>,
    is_float32: bool,
    missing: Value<'py>,
    normalize: Value<'py>,
    tolerance: f64,
    rewards: ScoreColumn<'py>,
    verdicts: ScoreColumn<'py>,
    right_at_least: f64,
    wrong_at_most: f64,
    graders: Vec<(ScoreColumn<'py>, Option<f64>)>,
    texts: Option<(Column<'py, u32>, Column<'py, u64>)>,
    ks: Vec<usize>,
}

fn scores<'a>((values, codes): &'a ScoreColumn) -> PyResult<Scores<'a>> {
    Ok(Scores::new(values.as_slice()?, codes.as_ref().map(Column::as_slice).transpose()?)?)
}

fn weighted<'a, W: Copy>(columns: &'a [(ScoreColumn, W)]) -> PyResult<Vec<(Scores<'a>, W)>> {
    columns.iter().map(|(column, weight)| Ok((scores(column)?, *weight))).collect()
}

/// Each figure's sum in each step, under its name, with the grader's name or the k that it is for.
/// `groups` and `outcomes` have a row of three numbers for each group.
#[pyfunction]
fn _measure_groups<'py>(
    given: Responses<'py>,
    names: Vec<String>,
    mut outcomes: PyReadwriteArray2<'py, u32>,
) -> PyResult<Bound<'py, PyDict>> {
    let (py, misshapen) = (outcomes.py(), |_| PyValueError::new_err("a group needs three numbers"));
    let call = Call::new(py);
    let measure = Measure {
        groups: bytemuck::try_cast_slice(given.groups.as_slice()?).map_err(misshapen)?,
        steps: given.steps,
        terms: weighted(&given.terms)?,
        is_float32: given.is_float32,
        missing: call.argument("missing", &given.missing).choice()?,
        normalize: call.argument("normalize", &given.normalize).choice()?,
        tolerance: given.tolerance,
        rewards: scores(&given.rewards)?,
        verdicts: scores(&given.verdicts)?,
        right_at_least: given.right_at_least,
        wrong_at_most: given.wrong_at_most,
        graders: weighted(&given.graders)?,
        texts: match &given.texts {
            Some((lengths, hashes)) => Some((lengths.as_slice()?, hashes.as_slice()?)),
            None => None,
        },
        ks: &given.ks,
    };
    let outcomes = bytemuck::try_cast_slice_mut(outcomes.as_slice_mut()?).map_err(misshapen)?;
    let (sums, figures) = (py.detach(|| measure.run(outcomes))?, measure.figures());
    let (sums, found) =
        (PyArray1::from_vec(py, sums).reshape([figures.len(), given.steps])?, PyDict::new(py));
    for (row, (figure, subject)) in figures.into_iter().enumerate() {
        let sums = sums.get_item(row)?;
        match subject {
            Subject::Step => found.set_item(figure, sums)?,
            Subject::Grader(grader) => found.set_item((figure, names.get(grader)), sums)?,
            Subject::K(k) => found.set_item((figure, k), sums)?,
        }
    }
    Ok(found)
}

pub(super) fn export(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<Kept>()?;
    module.add_class::<RowStream>()?;
    module.add("_GROUP_MARKS", MARKS)?;
    module.add_function(wrap_pyfunction!(_number_keys, module)?)?;
    module.add_function(wrap_pyfunction!(_measure_groups, module)?)
}
