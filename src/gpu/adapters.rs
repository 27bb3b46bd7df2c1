//! The machine's adapters, and which of them is in use.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use super::context::Busy;
use super::{Context, lock};
use crate::{Adapter, Error, Result};

const VARIABLE: &str = "PPO_CORE_GPU";

/// The process that first asked for an adapter, or 0.
static OWNER: AtomicU32 = AtomicU32::new(0);
static ENTRIES: OnceLock<Vec<Entry>> = OnceLock::new();
static CHOSEN: Mutex<Option<usize>> = Mutex::new(None);

struct Entry {
    raw: wgpu::Adapter,
    about: Adapter,
    /// Never freed: drivers crash when a device is dropped as the process ends.
    context: Mutex<Option<&'static Context>>,
}

/// Whether the driver's state was inherited through `fork`, and must not be touched.
pub(super) fn forked() -> bool {
    let owner = OWNER.load(Relaxed);
    owner != 0 && owner != std::process::id()
}

pub(super) fn refuse_if_forked() -> Result<()> {
    if !forked() {
        return Ok(());
    }
    Err(Error::Device(
        "the GPU was opened before this process was forked, and does not survive a fork: \
         start workers with the \"spawn\" method, or use device=\"cpu\" in them"
            .into(),
    ))
}

fn entries() -> Result<&'static [Entry]> {
    refuse_if_forked()?;
    OWNER.store(std::process::id(), Relaxed);
    let _busy = Busy::new()?;
    Ok(ENTRIES.get_or_init(|| without_a_display(enumerate)))
}

/// Hardware first.
fn enumerate() -> Vec<Entry> {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        flags: wgpu::InstanceFlags::empty(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    let mut adapters = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::all()));
    adapters.sort_by_key(|adapter| match adapter.get_info().device_type {
        wgpu::DeviceType::DiscreteGpu => 0,
        wgpu::DeviceType::IntegratedGpu => 1,
        wgpu::DeviceType::VirtualGpu | wgpu::DeviceType::Other => 2,
        wgpu::DeviceType::Cpu => 3,
    });
    let entry = |(index, raw): (usize, wgpu::Adapter)| {
        let info = raw.get_info();
        let about = Adapter {
            index,
            software: info.device_type == wgpu::DeviceType::Cpu,
            name: info.name,
            backend: info.backend.to_string(),
            driver: format!("{} {}", info.driver, info.driver_info).trim().into(),
        };
        Entry { raw, about, context: Mutex::default() }
    };
    adapters.into_iter().enumerate().map(entry).collect()
}

/// Mesa's layer that sorts adapters asks Wayland for the display's, and without a desktop session
/// prints a complaint. Only a variable turns it off.
fn without_a_display<R>(work: impl FnOnce() -> R) -> R {
    const OFF: &str = "NODEVICE_SELECT";
    let unset = |name| std::env::var_os(name).is_none();
    if !cfg!(all(feature = "python", target_os = "linux"))
        || !["XDG_RUNTIME_DIR", "MESA_VK_DEVICE_SELECT", OFF].into_iter().all(unset)
    {
        return work();
    }
    // SAFETY: this races only with another thread's `getenv`, as does every assignment to Python's
    // `os.environ`. It happens once, and never in a Rust program.
    unsafe { std::env::set_var(OFF, "1") };
    let result = work();
    // SAFETY: as above.
    unsafe { std::env::remove_var(OFF) };
    result
}

pub(crate) fn list() -> Result<Vec<Adapter>> {
    Ok(entries()?.iter().map(|entry| entry.about.clone()).collect())
}

/// The adapter that `wanted`, the value of `argument`, means: an index, or a part of a name.
fn find(argument: &str, wanted: Option<&str>) -> Result<&'static Entry> {
    let entries = entries()?;
    let best = entries.first().ok_or_else(|| {
        Error::Device(
            "no GPU adapter was found: install your card's Vulkan, Metal or DirectX 12 driver \
             (on Debian and Ubuntu, mesa-vulkan-drivers and libvulkan1 give a software one)"
                .into(),
        )
    })?;
    let Some(wanted) = wanted else { return Ok(best) };
    let part = wanted.trim().to_lowercase();
    let found = match part.parse::<i128>() {
        // A larger number is a card's model.
        Ok(index) if index < 100 => entries.iter().find(|entry| entry.about.index as i128 == index),
        _ if part.is_empty() => None,
        _ => entries.iter().find(|entry| entry.about.name.to_lowercase().contains(&part)),
    };
    found.ok_or_else(|| {
        let all: Vec<_> = entries.iter().map(|entry| entry.about.label()).collect();
        Error::Value(format!(
            "{argument} is {wanted:?}, but must be the index or a part of the name of an adapter: {}",
            all.join(", ")
        ))
    })
}

impl Entry {
    /// A device that was lost is replaced.
    fn open(&self) -> Result<&'static Context> {
        let (_busy, mut context) = (Busy::new()?, lock(&self.context));
        match *context {
            Some(open) if open.usable().is_ok() => return Ok(open),
            Some(lost) => lost.release(),
            None => {}
        }
        Ok(*context.insert(Box::leak(Box::new(Context::open(&self.raw, self.about.clone())?))))
    }
}

/// The device of the adapter `wanted`, or else of the one in use.
pub(crate) fn open(wanted: Option<&str>) -> Result<&'static Context> {
    if wanted.is_some() {
        return find("adapter", wanted)?.open();
    }
    let entries = entries()?;
    let mut chosen = lock(&CHOSEN);
    let index = match *chosen {
        Some(index) => index,
        None => {
            let variable = std::env::var(VARIABLE).ok().filter(|text| !text.is_empty());
            *chosen.insert(find(VARIABLE, variable.as_deref())?.about.index)
        }
    };
    drop(chosen);
    entries[index].open()
}

/// Makes `wanted` the adapter in use.
pub(crate) fn choose(wanted: &str) -> Result<Adapter> {
    let adapter = &open(Some(wanted))?.adapter;
    *lock(&CHOSEN) = Some(adapter.index);
    Ok(adapter.clone())
}

/// The devices that are open. It opens none.
pub(crate) fn opened() -> Result<Vec<&'static Context>> {
    refuse_if_forked()?;
    Ok(ENTRIES.get().into_iter().flatten().filter_map(|entry| *lock(&entry.context)).collect())
}
