//! The pool of device memory.
//!
//! The device runs commands in the order in which they are recorded. So a block may be handed out
//! again as soon as its owner lets go, although work on it is still waiting.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::{Context, adapters, lock};
use crate::{Error, Result};

/// The most bytes that are kept for reuse.
const CACHE: u64 = 1 << 30;
/// The most bind groups that are.
const BIND_GROUPS: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Purpose {
    /// Shaders work on it.
    Storage,
    /// The host reads it.
    Readback,
}

#[derive(Clone)]
struct Block {
    raw: wgpu::Buffer,
    id: u64,
}

#[derive(Default)]
pub(super) struct Pool {
    /// By purpose, size and time of release.
    free: BTreeMap<(Purpose, u64, u64), Block>,
    clock: u64,
    in_use: u64,
    cached: u64,
    /// By pipeline, blocks and windows. They keep their blocks alive, so they go when any block does.
    bind_groups: HashMap<Vec<u64>, wgpu::BindGroup>,
}

impl Pool {
    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    fn take(&mut self, purpose: Purpose, size: u64) -> Option<Block> {
        let latest = *self.free.range((purpose, size, 0)..=(purpose, size, u64::MAX)).next_back()?.0;
        self.cached -= size;
        self.in_use += size;
        self.free.remove(&latest)
    }

    fn put(&mut self, purpose: Purpose, block: Block) {
        let (size, now) = (block.raw.size(), self.tick());
        self.in_use -= size;
        if size > CACHE {
            return self.bind_groups.clear();
        }
        self.free.insert((purpose, size, now), block);
        self.cached += size;
        if self.cached > CACHE {
            let mut keys: Vec<_> = self.free.keys().copied().collect();
            keys.sort_unstable_by_key(|key| std::cmp::Reverse(key.2));
            while let Some(oldest) = keys.pop().filter(|_| self.cached > CACHE) {
                self.free.remove(&oldest);
                self.cached -= oldest.1;
            }
            self.bind_groups.clear();
        }
    }

    pub fn clear(&mut self) {
        self.free.clear();
        self.bind_groups.clear();
        self.cached = 0;
    }

    pub fn bind_group(&mut self, key: Vec<u64>, create: impl FnOnce() -> wgpu::BindGroup) -> wgpu::BindGroup {
        if self.bind_groups.len() >= BIND_GROUPS {
            self.bind_groups.clear();
        }
        self.bind_groups.entry(key).or_insert_with(create).clone()
    }
}

/// A block that is in use. It holds whatever its last user left.
pub(super) struct Allocation {
    context: &'static Context,
    purpose: Purpose,
    block: Block,
}

impl Allocation {
    pub fn new(context: &'static Context, name: &str, purpose: Purpose, bytes: u64) -> Result<Self> {
        // Sizes go in steps of at most an eighth, so that similar arrays share blocks.
        let step = (bytes.next_power_of_two() / 16).max(256);
        let size = bytes.max(1).next_multiple_of(step).min(context.limits.max_buffer_size / 32 * 32);
        if let Some(block) = lock(&context.pool).take(purpose, size) {
            return Ok(Self { context, purpose, block });
        }
        use wgpu::BufferUsages as Usage;
        let usage = match purpose {
            Purpose::Storage => Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST,
            Purpose::Readback => Usage::MAP_READ | Usage::COPY_DST,
        };
        let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        let create = || context.try_create(|| context.device.create_buffer(&descriptor)).ok();
        let raw = match create() {
            Some(raw) => raw,
            None => context.empty_cache().map(|()| create())?.ok_or_else(|| {
                Error::Device(format!(
                    "the GPU {} is out of memory: {name} needs {size} bytes beside the {} in use: \
                     delete arrays, or split the batch",
                    context.adapter.name,
                    context.memory().0
                ))
            })?,
        };
        let mut pool = lock(&context.pool);
        pool.in_use += size;
        Ok(Self { context, purpose, block: Block { raw, id: pool.tick() } })
    }

    pub fn raw(&self) -> &wgpu::Buffer {
        &self.block.raw
    }

    pub fn id(&self) -> u64 {
        self.block.id
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let block = self.block.clone();
        if adapters::forked() {
            // The handle that is forgotten keeps the parent's driver from being called.
            std::mem::forget(block);
        } else if self.context.usable().is_ok() {
            lock(&self.context.pool).put(self.purpose, block);
        }
    }
}

impl Context {
    /// The bytes in use, and those kept for reuse.
    pub fn memory(&self) -> (u64, u64) {
        let pool = lock(&self.pool);
        (pool.in_use, pool.cached)
    }

    /// Waits for the recorded work, and gives the memory that is kept for reuse back to the driver.
    pub fn empty_cache(&self) -> Result<()> {
        let _busy = self.enter()?;
        lock(&self.pool).clear();
        self.submit()?;
        self.wait(None)
    }
}
