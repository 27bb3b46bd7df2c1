//! An open device, and what becomes of its errors.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::memory::Pool;
use super::pipeline::Pipelines;
use super::stream::Stream;
use super::verdict::Docket;
use super::{adapters, lock};
use crate::{Adapter, Error, Result};

/// The least that `PPO_CORE_GPU_BINDING_BYTES` may be: what one workgroup can reach, with room to spare.
const SMALLEST_BINDING: u64 = 1 << 20;

/// The threads that may be inside the driver.
static BUSY: AtomicUsize = AtomicUsize::new(0);
/// No more may go in.
static EXITING: AtomicBool = AtomicBool::new(false);

pub(crate) struct Context {
    pub adapter: Adapter,
    pub counters: Counters,
    pub(super) device: wgpu::Device,
    pub(super) queue: wgpu::Queue,
    pub(super) limits: wgpu::Limits,
    pub(super) subgroups: bool,
    pub(super) pipelines: Pipelines,
    pub(super) pool: Mutex<Pool>,
    pub(super) stream: Stream,
    pub(super) docket: Docket,
    /// Why the device can no longer be used.
    lost: Arc<OnceLock<String>>,
}

/// What the device has been asked to do since it was opened.
#[derive(Default)]
pub(crate) struct Counters {
    pub uploads: AtomicUsize,
    pub readbacks: AtomicUsize,
    pub dispatches: AtomicUsize,
}

pub(super) fn count(counter: &AtomicUsize) {
    counter.fetch_add(1, Ordering::Relaxed);
}

/// Keeps the process from ending while it lives: see [`Context::quiesce`].
pub(super) struct Busy(());

impl Busy {
    pub fn new() -> Result<Self> {
        BUSY.fetch_add(1, Ordering::SeqCst);
        let busy = Self(());
        match EXITING.load(Ordering::SeqCst) {
            true => Err(Error::Device("the GPU cannot be used while the process exits".into())),
            false => Ok(busy),
        }
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        BUSY.fetch_sub(1, Ordering::Release);
    }
}

impl Context {
    /// The device of the adapter in use, opened on first use.
    pub fn get() -> Result<&'static Self> {
        adapters::open(None)
    }

    pub(super) fn open(raw: &wgpu::Adapter, adapter: Adapter) -> Result<Self> {
        let mut limits = raw.limits();
        limits.max_storage_buffer_binding_size = limits.max_storage_buffer_binding_size.min(binding_cap()?);
        // Tests turn subgroups off, to run what an adapter without them would.
        let subgroups = raw.features().contains(wgpu::Features::SUBGROUP)
            && std::env::var("PPO_CORE_GPU_SUBGROUPS").as_deref() != Ok("0");
        let request = wgpu::DeviceDescriptor {
            required_limits: limits.clone(),
            required_features: if subgroups { wgpu::Features::SUBGROUP } else { wgpu::Features::empty() },
            ..Default::default()
        };
        let (device, queue) = pollster::block_on(raw.request_device(&request))
            .map_err(|error| Error::Device(format!("cannot open the GPU {}: {error}", adapter.name)))?;
        let lost = Arc::<OnceLock<String>>::default();
        let (by_driver, by_error) = (lost.clone(), lost.clone());
        device.set_device_lost_callback(move |reason, cause| {
            by_driver.get_or_init(|| format!("{reason:?} {cause}").trim().into());
        });
        // Recorded work may have been dropped with the error, so no result can be trusted.
        device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| {
            by_error.get_or_init(|| error.to_string());
        }));
        let (stream, docket) = (Stream::new(&device), Docket::new(&device));
        let (counters, pipelines, pool) = Default::default();
        let context = Self {
            adapter,
            counters,
            device,
            queue,
            limits,
            subgroups,
            pipelines,
            pool,
            stream,
            docket,
            lost,
        };
        context.usable().map(|()| context)
    }

    pub fn usable(&self) -> Result<()> {
        adapters::refuse_if_forked()?;
        self.lost.get().map_or(Ok(()), |cause| Err(self.lose(cause)))
    }

    pub(super) fn enter(&self) -> Result<Busy> {
        self.usable().and_then(|()| Busy::new())
    }

    /// Gives the device up.
    pub(super) fn lose(&self, cause: impl std::fmt::Display) -> Error {
        Error::Device(format!(
            "the GPU {} was lost ({}), and its arrays with it: the next call opens it again",
            self.adapter.name,
            self.lost.get_or_init(|| cause.to_string())
        ))
    }

    /// Does to the device what a reset by its driver does.
    pub fn destroy(&self) {
        self.device.destroy();
    }

    /// Frees what a lost device holds.
    pub(super) fn release(&self) {
        lock(&self.pool).clear();
        self.pipelines.clear();
        self.device.destroy();
    }

    /// Waits for a submission, or for all.
    pub(super) fn wait(&self, submission_index: Option<wgpu::SubmissionIndex>) -> Result<()> {
        let wait = wgpu::PollType::Wait { submission_index, timeout: None };
        // wgpu reports a device that is lost during the wait by a panic.
        match catch_unwind(AssertUnwindSafe(|| self.device.poll(wait))) {
            Ok(Ok(_)) => self.usable(),
            Ok(Err(error)) => Err(self.lose(error)),
            Err(_) => Err(self.lose("it stopped answering")),
        }
    }

    /// Makes an object whose failure does no harm to the device.
    pub(super) fn try_create<R>(&self, create: impl FnOnce() -> R) -> std::result::Result<R, wgpu::Error> {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        let scopes = [Validation, Internal, OutOfMemory].map(|filter| self.device.push_error_scope(filter));
        let result = create();
        let errors: Vec<_> =
            scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop())).collect();
        errors.into_iter().next().map_or(Ok(result), Err)
    }

    /// The most 4-byte elements that one dispatch can see of a buffer.
    pub fn binding_elements(&self) -> usize {
        (self.limits.max_storage_buffer_binding_size / 4) as usize
    }

    /// Lets other threads' calls and all submitted work end, before the driver is unloaded under them.
    pub fn quiesce() {
        if adapters::forked() {
            return;
        }
        EXITING.store(true, Ordering::SeqCst);
        let deadline = Instant::now() + Duration::from_secs(30);
        while BUSY.load(Ordering::SeqCst) > 0 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        for context in adapters::opened().into_iter().flatten().filter(|context| context.usable().is_ok()) {
            let _ = context.wait(None);
        }
    }
}

/// Tests lower the binding limit, so that arrays of a few megabytes go past it.
fn binding_cap() -> Result<u64> {
    const NAME: &str = "PPO_CORE_GPU_BINDING_BYTES";
    let Ok(text) = std::env::var(NAME) else { return Ok(u64::MAX) };
    let bytes = text.parse().ok().filter(|&bytes| bytes >= SMALLEST_BINDING);
    bytes.ok_or_else(|| Error::Value(format!("{NAME} is {text:?}, but must be {SMALLEST_BINDING} or more")))
}
