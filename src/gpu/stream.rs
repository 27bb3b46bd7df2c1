//! The one order in which a device runs the commands of all threads. They are submitted in batches,
//! as a submission costs more than most dispatches.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::{Context, lock};
use crate::Result;

/// The room for one dispatch's scalars. No adapter asks for a coarser alignment.
pub(super) const ARGUMENT_BYTES: usize = 256;
/// A batch ends at this many commands, or once they touch this many bytes.
const COMMANDS: usize = 256;
const BYTES: usize = 1 << 30;
/// Or once this many bytes wait to be uploaded.
const STAGED: usize = 4 << 20;
/// A call's work is submitted at once, unless the last batch is younger than this.
const PATIENCE: Duration = Duration::from_millis(1);
/// The host waits rather than get further ahead, which bounds the memory that batches hold.
const IN_FLIGHT: usize = 8;

pub(super) enum Command {
    Dispatch { pipeline: wgpu::ComputePipeline, bind_group: wgpu::BindGroup, groups: u32 },
    Copy { from: wgpu::Buffer, bytes: Range<u64>, to: wgpu::Buffer, at: u64 },
    Clear(wgpu::Buffer),
}

pub(super) struct Stream {
    /// The scalars of one batch's dispatches, side by side.
    pub arguments: wgpu::Buffer,
    batch: Mutex<Batch>,
}

#[derive(Default)]
struct Batch {
    commands: Vec<Command>,
    arguments: Vec<u8>,
    bytes: usize,
    staged: usize,
    earlier: VecDeque<(wgpu::SubmissionIndex, Instant)>,
}

impl Stream {
    pub fn new(device: &wgpu::Device) -> Self {
        let arguments = device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: (COMMANDS * ARGUMENT_BYTES) as u64,
            usage: wgpu::BufferUsages::UNIFORM | wgpu::BufferUsages::COPY_DST,
            mapped_at_creation: false,
        });
        Self { arguments, batch: Mutex::default() }
    }
}

impl Context {
    /// Appends a command that touches `bytes`. A dispatch has `arguments`.
    pub(super) fn record(&self, command: Command, arguments: &[u32], bytes: usize) -> Result<()> {
        let mut batch = lock(&self.stream.batch);
        if let Command::Dispatch { .. } = command {
            let end = batch.arguments.len() + ARGUMENT_BYTES;
            batch.arguments.extend_from_slice(bytemuck::cast_slice(arguments));
            assert!(batch.arguments.len() <= end, "a kernel has too many scalars");
            batch.arguments.resize(end, 0);
        }
        batch.commands.push(command);
        batch.bytes += bytes;
        if batch.commands.len() == COMMANDS || batch.bytes >= BYTES {
            self.send(&mut batch)?;
        }
        Ok(())
    }

    /// Accounts for `bytes` that were written to the queue, which holds them until they are submitted.
    pub(super) fn stage(&self, bytes: usize) -> Result<()> {
        let mut batch = lock(&self.stream.batch);
        // The driver's own cost of a write is about a page.
        batch.staged += bytes.max(4096);
        if batch.staged >= STAGED { self.send(&mut batch).map(drop) } else { Ok(()) }
    }

    /// Submits the recorded commands, and writes to the queue. The result is the latest submission.
    pub(super) fn submit(&self) -> Result<wgpu::SubmissionIndex> {
        self.send(&mut lock(&self.stream.batch))
    }

    /// Submits the recorded commands, if there are any; with `patient`, only after a pause.
    pub(super) fn flush(&self, patient: bool) -> Result<()> {
        let mut batch = lock(&self.stream.batch);
        let waits = patient && batch.earlier.back().is_some_and(|(_, sent)| sent.elapsed() < PATIENCE);
        if batch.commands.is_empty() || waits { Ok(()) } else { self.send(&mut batch).map(drop) }
    }

    fn send(&self, batch: &mut Batch) -> Result<wgpu::SubmissionIndex> {
        if !batch.arguments.is_empty() {
            self.queue.write_buffer(&self.stream.arguments, 0, &batch.arguments);
        }
        let encoded = self.encode(&batch.commands);
        batch.commands.clear();
        batch.arguments.clear();
        (batch.bytes, batch.staged) = (0, 0);
        let submission = self.queue.submit([encoded]).ok_or_else(|| self.lose("it refuses work"))?;
        batch.earlier.push_back((submission.clone(), Instant::now()));
        if batch.earlier.len() > IN_FLIGHT {
            self.wait(batch.earlier.pop_front().map(|oldest| oldest.0))?;
        }
        self.usable().map(|()| submission)
    }

    fn encode(&self, commands: &[Command]) -> wgpu::CommandBuffer {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        let (mut open_pass, mut offset) = (None, 0);
        for command in commands {
            match command {
                Command::Dispatch { pipeline, bind_group, groups } => {
                    let pass = open_pass.get_or_insert_with(|| {
                        encoder.begin_compute_pass(&Default::default()).forget_lifetime()
                    });
                    pass.set_pipeline(pipeline);
                    pass.set_bind_group(0, bind_group, &[offset]);
                    pass.dispatch_workgroups(*groups, 1, 1);
                    offset += ARGUMENT_BYTES as u32;
                }
                Command::Copy { from, bytes, to, at } => {
                    drop(open_pass.take());
                    encoder.copy_buffer_to_buffer(from, bytes.start, to, *at, bytes.end - bytes.start);
                }
                Command::Clear(buffer) => {
                    drop(open_pass.take());
                    encoder.clear_buffer(buffer, 0, None);
                }
            }
        }
        drop(open_pass);
        encoder.finish()
    }
}
