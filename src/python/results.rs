//! Builds the classes of `ppo_core._results`.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCFunction, PyDict, PyTuple};

use crate::later::Later;
use crate::{ImportanceStats, PolicyStats, ValueStats};

type Object<'py> = Bound<'py, PyAny>;

fn class<'py>(py: Python<'py>, name: &str) -> PyResult<Object<'py>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    MODULE.get_or_try_init(py, || py.import("ppo_core._results").map(Bound::unbind))?.bind(py).getattr(name)
}

/// A named tuple of two arrays.
pub(super) struct NamedPair {
    name: &'static str,
    /// `tuple.__new__` and the class. The class's own `__new__` is Python code, and slow.
    parts: PyOnceLock<(Py<PyAny>, Py<PyAny>)>,
}

pub(super) static ESTIMATES: NamedPair = NamedPair { name: "Estimates", parts: PyOnceLock::new() };
pub(super) static LOG_PROBS: NamedPair = NamedPair { name: "LogProbs", parts: PyOnceLock::new() };

impl NamedPair {
    #[inline]
    pub fn of<'py>(&self, first: Object<'py>, second: Object<'py>) -> PyResult<Object<'py>> {
        let py = first.py();
        let (new, class) = self.parts.get_or_try_init(py, || {
            PyResult::Ok((
                py.get_type::<PyTuple>().getattr("__new__")?.unbind(),
                class(py, self.name)?.unbind(),
            ))
        })?;
        new.bind(py).call1((class, (first, second)))
    }
}

/// Statistics that become fields of a result.
pub(super) trait Scalars: 'static {
    fn add_to<'py>(&self, fields: Fields<'py>) -> PyResult<Fields<'py>>;
}

macro_rules! scalars {
    ($($type:ty: $($field:ident),+;)+) => {$(
        impl Scalars for $type {
            fn add_to<'py>(&self, fields: Fields<'py>) -> PyResult<Fields<'py>> {
                $(let fields = fields.with(stringify!($field), self.$field)?;)+
                Ok(fields)
            }
        }
    )+};
}

scalars! {
    PolicyStats: loss, approx_kl, clip_fraction, cut_fraction, entropy, count;
    ValueStats: loss, cut_fraction, count;
    ImportanceStats: ess, mean, outside_fraction, count;
}

/// The statistics of a loss that may have a reference policy.
pub(super) struct WithReference(pub PolicyStats);

impl Scalars for WithReference {
    fn add_to<'py>(&self, fields: Fields<'py>) -> PyResult<Fields<'py>> {
        self.0.add_to(fields)?.with("ref_kl", self.0.ref_kl)
    }
}

/// The fields of a frozen result.
pub(super) struct Fields<'py>(Bound<'py, PyDict>);

impl<'py> Fields<'py> {
    pub fn new(py: Python<'py>) -> Self {
        Self(PyDict::new(py))
    }

    pub fn with(self, name: &str, value: impl IntoPyObject<'py>) -> PyResult<Self> {
        self.0.set_item(name, value.into_bound_py_any(self.0.py())?).map(|()| self)
    }

    pub fn build(self, name: &str) -> PyResult<Object<'py>> {
        class(self.0.py(), name)?.call((), Some(&self.0))
    }

    /// Scalars that are still on the GPU are read when the first is asked for.
    pub fn build_with<S: Scalars + Send>(self, name: &str, scalars: Later<S>) -> PyResult<Object<'py>> {
        let read = match scalars {
            Later::Now(scalars) => return scalars.add_to(self)?.build(name),
            Later::Recorded(read) => read,
        };
        let fields = PyCFunction::new_closure(self.0.py(), None, None, move |arguments, _| {
            let py = arguments.py();
            py.detach(&read)?.add_to(Fields::new(py)).map(|fields| fields.0.unbind())
        })?;
        class(self.0.py(), name)?.call_method1("_deferred", (self.0, fields))
    }
}
