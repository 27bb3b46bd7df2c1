//! Whether a job met a bad value, which the host learns at some later readback.
//!
//! Each job has a ticket, and a shader that meets a bad value writes the ticket into its slot of one
//! status buffer. Every readback brings that buffer along.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock};

use smallvec::SmallVec;

use super::lock;
use crate::{Error, Result};

/// The jobs that may wait for their verdict. `prelude.wgsl` has the same number.
pub(super) const SLOTS: usize = 1024;

/// A slot has two tickets, which differ in this bit and are not 0. It takes the other after a failure, so
/// the status need never be cleared.
const OTHER_TICKET: u32 = 2 * SLOTS as u32;

/// Once known: `None` for a sound job, else the function that met the bad value. That is the job's
/// own, or an earlier one whose results it took.
#[derive(Clone, Default)]
pub(crate) struct Verdict(Arc<OnceLock<Option<&'static str>>>);

impl Verdict {
    pub fn is_known(&self) -> bool {
        self.0.get().is_some()
    }

    pub fn culprit(&self) -> Option<&'static str> {
        self.0.get().copied().flatten()
    }
}

/// The first function that met a bad value and whose thread has not been told.
type Mailbox = Arc<Mutex<Option<&'static str>>>;

thread_local! {
    static MAILBOX: Mailbox = Mailbox::default();
}

/// Refuses to go on after this thread's first unreported bad value, or else after `verdict`'s.
pub(super) fn report(verdict: Option<&Verdict>) -> Result<()> {
    let Some(function) = MAILBOX.with(|mailbox| lock(mailbox).take()).or_else(|| verdict?.culprit()) else {
        return Ok(());
    };
    Err(Error::Value(format!(
        "{function} met a bad value on the GPU: a live NaN or infinity, a flag other than 0 or 1, an index \
         or option out of range, an ending that it refuses, or a result that overflows. To have the \
         argument and index named, call it with each GpuArray's .numpy()"
    )))
}

/// A job whose commands have all been recorded.
pub(super) struct Case {
    pub ticket: u32,
    /// The function, if its results stay on the device. Its thread's next readback then reports it,
    /// whichever array that reads.
    pub resident: Option<&'static str>,
    pub verdict: Verdict,
    /// Those of the jobs that made its inputs.
    pub sources: SmallVec<[Verdict; 4]>,
}

pub(super) struct Docket {
    pub status: wgpu::Buffer,
    cases: Mutex<Cases>,
}

struct Cases {
    /// One for each slot that is free.
    tickets: Vec<u32>,
    waiting: VecDeque<(Case, Option<Mailbox>)>,
    decided: u64,
}

impl Docket {
    pub fn new(device: &wgpu::Device) -> Self {
        let status = device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: 4 * SLOTS as u64,
            usage: wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC,
            mapped_at_creation: false,
        });
        let tickets = (SLOTS as u32..2 * SLOTS as u32).collect();
        Self { status, cases: Mutex::new(Cases { tickets, waiting: VecDeque::new(), decided: 0 }) }
    }

    /// `None` until a readback has decided some cases.
    pub fn ticket(&self) -> Option<u32> {
        lock(&self.cases).tickets.pop()
    }

    pub fn file(&self, case: Case) {
        let mailbox = case.resident.map(|_| MAILBOX.with(Clone::clone));
        lock(&self.cases).waiting.push_back((case, mailbox));
    }

    /// How many cases were ever filed. A copy of the status that is recorded later decides them.
    pub fn filed(&self) -> u64 {
        let cases = lock(&self.cases);
        cases.decided + cases.waiting.len() as u64
    }

    pub fn decide(&self, filed: u64, status: &[u32]) {
        let mut cases = lock(&self.cases);
        while cases.decided < filed
            && let Some((case, mailbox)) = cases.waiting.pop_front()
        {
            let failed = status[case.ticket as usize % SLOTS] == case.ticket;
            let function = case.resident.unwrap_or_default();
            let inherited = case.sources.iter().find_map(Verdict::culprit);
            if let Some(mailbox) = mailbox.filter(|_| failed && inherited.is_none()) {
                lock(&mailbox).get_or_insert(function);
            }
            case.verdict.0.get_or_init(|| inherited.or(failed.then_some(function)));
            cases.tickets.push(case.ticket ^ if failed { OTHER_TICKET } else { 0 });
            cases.decided += 1;
        }
    }
}
