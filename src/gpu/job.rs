//! Recording one call's dispatches, within the adapter's limits.

use std::num::NonZero;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use smallvec::SmallVec;

use super::context::{Busy, count};
use super::kernel::Window;
use super::pipeline::Pipeline;
use super::stream::{ARGUMENT_BYTES, Command};
use super::verdict::{Case, Verdict};
use super::{Buffer, Context, Cover, Kernel, Kind, lock};
use crate::{Error, Result};

/// The work of one call. Dropping it files it for its [`Verdict`].
pub(crate) struct Job {
    pub context: &'static Context,
    /// The function, if the results stay on the device.
    pub(super) resident: Option<&'static str>,
    pub(super) verdict: Verdict,
    pub(super) sources: Mutex<SmallVec<[Verdict; 4]>>,
    /// The host met a bad value in what it read back.
    pub(super) failed: AtomicBool,
    ticket: u32,
    _busy: Busy,
}

impl Job {
    pub fn open(context: &'static Context, resident: Option<&'static str>) -> Result<Self> {
        let _busy = context.enter()?;
        let ticket = loop {
            match context.docket.ticket() {
                Some(ticket) => break ticket,
                None => context.read(&mut [])?,
            }
        };
        let (verdict, sources, failed) = Default::default();
        Ok(Self { context, resident, verdict, sources, failed, ticket, _busy })
    }

    /// Ends the job with one readback of `reads`, and tells whether it met a bad value.
    pub fn finish(self, reads: &mut [(&Buffer, &mut [u8])]) -> Result<bool> {
        let (context, verdict, failed) = (self.context, self.verdict.clone(), self.failed.load(Relaxed));
        drop(self);
        context.read(reads)?;
        Ok(failed || verdict.culprit().is_some())
    }

    /// A new buffer, whose contents are unspecified.
    pub fn buffer(&self, kind: Kind, len: usize) -> Result<Buffer> {
        Buffer::new(self.context, "a result", kind, len)
    }

    pub fn zeros(&self, kind: Kind, len: usize) -> Result<Buffer> {
        let buffer = self.buffer(kind, len)?;
        self.context.record(Command::Clear(buffer.memory.raw().clone()), &[], len * kind.bytes())?;
        Ok(buffer)
    }

    /// Copies `elements` of `from` to another buffer, from position `at` on. They are not flags.
    pub fn copy(&self, from: &Buffer, elements: Range<usize>, to: &Buffer, at: usize) -> Result<()> {
        let size = from.kind.bytes();
        let command = Command::Copy {
            from: from.memory.raw().clone(),
            bytes: (elements.start * size) as u64..(elements.end * size) as u64,
            to: to.memory.raw().clone(),
            at: (at * size) as u64,
        };
        self.context.record(command, &[], 2 * elements.len() * size)
    }

    /// Records `groups` workgroups of a kernel that has its `main`. `cover` tells what a range of them
    /// touches, and the shader numbers them from `args.first_group`.
    pub fn launch(
        &self,
        kernel: &Kernel,
        groups: usize,
        cover: &dyn Fn(Range<usize>) -> Cover,
    ) -> Result<()> {
        if groups == 0 {
            return Ok(());
        }
        let pipeline = self.context.pipeline(kernel.shader())?;
        self.dispatch(kernel, &pipeline, 0..groups, cover)
    }

    /// Halves the range until its workgroups and every binding's window are within the limits.
    fn dispatch(
        &self,
        kernel: &Kernel,
        pipeline: &Pipeline,
        groups: Range<usize>,
        cover: &dyn Fn(Range<usize>) -> Cover,
    ) -> Result<()> {
        let limits = &self.context.limits;
        let covered = cover(groups.clone());
        let windows = kernel.windows(&covered, limits.min_storage_buffer_offset_alignment.max(32) as usize);
        let too_wide =
            windows.iter().find(|window| window.bytes.len() as u64 > limits.max_storage_buffer_binding_size);
        if let Some(window) = too_wide
            && groups.len() == 1
        {
            return Err(Error::Device(format!(
                "one workgroup needs {} bytes of {}, but this GPU binds at most {}",
                window.bytes.len(),
                window.name,
                limits.max_storage_buffer_binding_size
            )));
        }
        if too_wide.is_some() || groups.len() > limits.max_compute_workgroups_per_dimension as usize {
            let middle = groups.start + groups.len() / 2;
            self.dispatch(kernel, pipeline, groups.start..middle, cover)?;
            return self.dispatch(kernel, pipeline, middle..groups.end, cover);
        }
        let command = Command::Dispatch {
            pipeline: pipeline.compute.clone(),
            bind_group: self.bind(pipeline, &windows),
            groups: groups.len() as u32,
        };
        let arguments = kernel.arguments(self.ticket, groups.start, &covered, &windows);
        count(&self.context.counters.dispatches);
        self.context.record(command, &arguments, windows.iter().map(|window| window.bytes.len()).sum())
    }

    fn bind(&self, pipeline: &Pipeline, windows: &[Window]) -> wgpu::BindGroup {
        let Context { device, stream, docket, pool, .. } = self.context;
        let places = windows.iter().flat_map(|window| {
            [window.buffer.memory.id(), window.bytes.start as u64, window.bytes.end as u64]
        });
        lock(pool).bind_group(places.chain([pipeline.id]).collect(), || {
            let part = |buffer, bytes: &Range<usize>| {
                let (offset, size) = (bytes.start as u64, NonZero::new(bytes.len() as u64));
                wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset, size })
            };
            let fixed = [part(&stream.arguments, &(0..ARGUMENT_BYTES)), docket.status.as_entire_binding()];
            let arrays = windows.iter().map(|window| part(window.buffer.memory.raw(), &window.bytes));
            let entries: Vec<_> = (0..)
                .zip(fixed.into_iter().chain(arrays))
                .map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource })
                .collect();
            let layout = &pipeline.bindings;
            device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries })
        })
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.context.docket.file(Case {
            ticket: self.ticket,
            resident: self.resident,
            verdict: self.verdict.clone(),
            sources: std::mem::take(&mut lock(&self.sources)),
        });
    }
}
