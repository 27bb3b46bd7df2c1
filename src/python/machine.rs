//! Threads, instruction sets and the GPU adapter.

use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::argument::Value;
use super::call::Call;
use crate::cpu::isa;

/// Set the most threads that a call uses, from 1 to 1024. Results do not depend on it.
#[pyfunction]
fn set_num_threads<'py>(py: Python<'py>, n: Value<'py>) -> PyResult<()> {
    Ok(crate::set_num_threads(Call::new(py).argument("n", &n).count("a number of threads from 1 to 1024")?)?)
}

/// The most threads that a call uses.
///
/// The default is the first that is set of `PPO_CORE_NUM_THREADS`, `RAYON_NUM_THREADS` and
/// `OMP_NUM_THREADS`, else the number of usable cores.
#[pyfunction]
fn get_num_threads() -> PyResult<usize> {
    Ok(crate::get_num_threads()?)
}

/// What kernels run on: `version`, `simd`, `threads`, `gpu` and `gpu_error`.
///
/// `gpu` is a dict of the adapter's `name`, its `backend` and whether it is a `software` one. Without
/// an adapter it is None, and `gpu_error` says why. The call opens the adapter.
#[pyfunction]
fn info(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    let (info, dict) = (py.detach(crate::info)?, PyDict::new(py));
    let describe = |adapter| super::gpu::describe(py, adapter);
    dict.set_item("version", info.version)?;
    dict.set_item("simd", info.simd)?;
    dict.set_item("threads", info.threads)?;
    dict.set_item("gpu", info.gpu.as_ref().ok().map(describe).transpose()?)?;
    dict.set_item("gpu_error", info.gpu.err().map(|error| error.to_string()))?;
    Ok(dict)
}

/// The instruction sets that this processor runs, best first.
#[pyfunction]
fn _simd_levels() -> Vec<&'static str> {
    isa::supported()
}

/// Switch every later call to one of `_simd_levels()`.
#[pyfunction]
fn _set_simd(name: &str) -> PyResult<()> {
    Ok(isa::force(name)?)
}

pub(super) fn export(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(set_num_threads, module)?)?;
    module.add_function(wrap_pyfunction!(get_num_threads, module)?)?;
    module.add_function(wrap_pyfunction!(info, module)?)?;
    module.add_function(wrap_pyfunction!(_simd_levels, module)?)?;
    module.add_function(wrap_pyfunction!(_set_simd, module)?)
}
