//! The GPU engine: adapters, memory, shaders and the three drivers. It knows nothing of
//! reinforcement learning.
//!
//! A [`Job`] records work on [`Buffer`]s, which live on the device. Only a readback waits.

pub(crate) mod adapters;
mod buffer;
mod context;
mod job;
mod kernel;
pub(crate) mod loan;
mod map;
mod memory;
mod mode;
mod moments;
mod operands;
mod pipeline;
mod reduce;
mod resident;
mod scan;
mod shader;
mod stream;
mod transfer;
mod verdict;

pub(crate) use buffer::{Buffer, Kind};
pub(crate) use context::Context;
pub(crate) use job::Job;
pub(crate) use kernel::{Cover, Kernel, Layout, Reach};
pub(crate) use reduce::{MIXED, SUM};
pub use resident::Resident;

/// The invocations in a workgroup. `prelude.wgsl` has the same number.
const GROUP: usize = 256;

/// Nothing that a lock of this engine guards is left half changed by a panic.
pub(crate) fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
