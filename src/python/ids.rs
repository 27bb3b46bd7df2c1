//! Numbers ids that are Python objects.

use numpy::PyArray1;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PySet};

/// Labels that are equal where the items are, and the set of the items' types.
#[pyfunction]
fn _label_ids<'py>(items: &Bound<'py, PyList>) -> PyResult<(Bound<'py, PyArray1<i64>>, Bound<'py, PySet>)> {
    let py = items.py();
    // A dict uses the hash that a string keeps, and compares a repeated object by its address.
    let (known, types) = (PyDict::new(py), PySet::empty(py)?);
    let (mut labels, mut last_type) = (Vec::with_capacity(items.len()), std::ptr::null_mut());
    for item in items {
        if item.get_type_ptr() != last_type {
            last_type = item.get_type_ptr();
            types.add(item.get_type())?;
        }
        let next = known.len() as i64;
        labels.push(match known.get_item(&item)? {
            Some(label) => label.extract()?,
            None => known.set_item(item, next).map(|()| next)?,
        });
    }
    Ok((PyArray1::from_vec(py, labels), types))
}

pub(super) fn export(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(_label_ids, module)?)
}
