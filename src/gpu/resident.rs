//! Arrays that stay on the device between calls.

use std::fmt;
use std::sync::Mutex;

use super::verdict::{self, Verdict};
use super::{Buffer, Context, Job, Kernel, Kind, Reach, adapters, lock};
use crate::array::{Dtype, NOT_A_FLAG};
use crate::{Array, Error, Result, fault};

/// The elements of an array on a device.
///
/// No job writes to a buffer that one holds: as an output, it gets a new buffer. So two may share one.
pub struct Resident {
    pub(crate) context: &'static Context,
    pub(crate) len: usize,
    /// Absent until it has been an output.
    contents: Mutex<Option<Contents>>,
}

#[derive(Clone)]
struct Contents {
    buffer: Buffer,
    /// That of the job that made it.
    verdict: Option<Verdict>,
}

impl fmt::Debug for Resident {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} elements on {}", self.len, self.context.adapter.name)
    }
}

impl Resident {
    /// To be an output.
    pub(crate) fn empty(context: &'static Context, len: usize) -> Self {
        Self { context, len, contents: Mutex::default() }
    }

    /// Floats become `f32`. Integers that are all 0 or 1 become flags, which spares a mask any conversion.
    pub(crate) fn upload(context: &'static Context, name: &str, array: &Array) -> Result<Self> {
        let buffer = if array.dtype().is_float() {
            context.upload_floats(name, array)?
        } else if array.dtype() == Dtype::Bool
            || fault::find(array, 0..array.len(), |_, flag: u8| flag == NOT_A_FLAG).is_none()
        {
            context.upload_array(name, Kind::Flag, array, |flag: u8| flag)?
        } else {
            context.upload_array(name, Kind::Long, array, |integer: i64| integer)?
        };
        Ok(Self { context, len: array.len(), contents: Mutex::new(Some(Contents { buffer, verdict: None })) })
    }

    fn contents(&self) -> Result<Contents> {
        self.context.usable()?;
        lock(&self.contents).clone().ok_or_else(|| Error::Value("this GpuArray was never written".into()))
    }

    pub(super) fn set(&self, buffer: &Buffer, verdict: &Verdict) {
        *lock(&self.contents) = Some(Contents { buffer: buffer.clone(), verdict: Some(verdict.clone()) });
    }

    /// Another with the same elements.
    pub(crate) fn share(&self) -> Result<Self> {
        Ok(Self { context: self.context, len: self.len, contents: Mutex::new(Some(self.contents()?)) })
    }

    /// What [`Self::read`] gives: `f32`, `bool` or `i64`.
    pub(crate) fn stored_as(&self) -> Result<Dtype> {
        Ok(match self.contents()?.buffer.kind {
            Kind::Flag => Dtype::Bool,
            Kind::Long => Dtype::I64,
            _ => Dtype::F32,
        })
    }

    /// Waits for the elements. A bad value that this thread's calls met, or that went into them, is an error.
    pub(crate) fn read(&self, to: &mut [u8]) -> Result<()> {
        let Contents { buffer, verdict } = self.contents()?;
        // The job that another thread is writing it with may not have ended yet.
        loop {
            self.context.read(&mut [(&buffer, to)])?;
            if verdict.as_ref().is_none_or(Verdict::is_known) {
                return verdict::report(verdict.as_ref());
            }
        }
    }

    /// Records a copy of its floats, by the driver's own means or by a shader.
    pub(crate) fn copy_to(&self, to: &Self, by_shader: bool) -> Result<()> {
        let job = Job::open(self.context, Some("copy"))?;
        let (from, copy) = (job.take(self, Dtype::F32, Kind::Float)?, job.buffer(Kind::Float, self.len)?);
        if by_shader {
            let kernel = Kernel::new(&["fn apply(i: u32, row: u32) { set_copy(i, original(i)); }\n"]);
            job.map(
                kernel.read("original", &from, Reach::Items).write("copy", &copy, Reach::Items),
                self.len,
            )?;
        } else {
            job.copy(&from, 0..self.len, &copy, 0)?;
        }
        to.set(&copy, &job.verdict);
        self.context.flush(true)
    }

    /// Waits for all devices, and reports a bad value that this thread's calls met.
    pub(crate) fn synchronize() -> Result<()> {
        // Another thread may have met the loss of a device first, and replaced it.
        super::mode::LATEST.take().map(Context::usable).transpose()?;
        let mut usable = adapters::opened()?.into_iter().filter(|context| context.usable().is_ok());
        usable.try_for_each(|context| context.read(&mut []))?;
        verdict::report(None)
    }
}

impl Job {
    /// A resident input of type `dtype` as a buffer of `kind`, converted if it is stored as another.
    pub(super) fn take(&self, resident: &Resident, dtype: Dtype, kind: Kind) -> Result<Buffer> {
        let Contents { buffer, verdict } = resident.contents()?;
        lock(&self.sources).extend(verdict);
        if buffer.kind == kind {
            return Ok(buffer);
        }
        let read = match buffer.kind {
            Kind::Flag => "fn number(i: u32) -> Number { return of_long(vec2(u32(stored(i)), 0u)); }\n",
            Kind::Long => "fn number(i: u32) -> Number { return of_long(stored(i)); }\n",
            _ => "fn number(i: u32) -> Number { return of_float(stored(i)); }\n",
        };
        let write = match kind {
            Kind::Flag => "fn apply(i: u32, row: u32) { set_converted(i, as_flag(number(i))); }\n",
            Kind::Index => "fn apply(i: u32, row: u32) { set_converted(i, number(i).index); }\n",
            _ => "fn apply(i: u32, row: u32) { set_converted(i, number(i).value); }\n",
        };
        let converted = self.buffer(kind, buffer.len())?;
        let kernel = Kernel::new(&[include_str!("convert.wgsl"), read, write])
            .read("stored", &buffer, Reach::Items)
            .write("converted", &converted, Reach::Items)
            .switch("is_signed", dtype != Dtype::U64);
        self.map(kernel, buffer.len()).map(|()| converted)
    }
}
