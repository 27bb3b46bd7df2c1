//! Which job an operation records on, and who waits for it. A caller sets that for its thread, so no
//! operation needs an argument for it.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use super::loan::Loan;
use super::{Context, Job};
use crate::Result;
use crate::fault::Alarm;

#[derive(Clone, Default)]
pub(super) enum Mode {
    /// A job of its own, which it waits for.
    #[default]
    Waiting,
    /// A job of its own on this device, in the name of this function. A later readback waits.
    Resident(&'static Context, &'static str),
    /// The lender's job. The lender waits.
    Lent(Arc<Loan>),
}

thread_local! {
    static CURRENT: RefCell<Mode> = const { RefCell::new(Mode::Waiting) };
    /// The device of this thread's latest call on resident arrays, until the thread synchronises.
    pub(super) static LATEST: Cell<Option<&'static Context>> = const { Cell::new(None) };
}

impl Mode {
    pub fn current() -> Self {
        CURRENT.with_borrow(Clone::clone)
    }

    /// Is this thread's mode until `call` returns or unwinds.
    pub fn during<R>(self, call: impl FnOnce() -> R) -> R {
        struct Restore(Mode);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(std::mem::take(&mut self.0));
            }
        }
        let _restore = Restore(CURRENT.replace(self));
        call()
    }
}

impl Job {
    /// Runs `call`, whose jobs leave their results on `context` and do not wait. The next readback
    /// reports a bad value in the name of `function`.
    pub fn stay_resident<R>(
        context: &'static Context,
        function: &'static str,
        call: impl FnOnce() -> R,
    ) -> R {
        LATEST.set(Some(context));
        Mode::Resident(context, function).during(call)
    }

    /// Lets `record` use the job that this thread's [`Mode`] calls for. If that is to wait, it raises
    /// `alarm` if a shader met a bad value.
    pub fn run<R>(alarm: &Alarm, record: impl FnOnce(&Self) -> Result<R>) -> Result<R> {
        match Mode::current() {
            Mode::Waiting => {
                let job = Self::open(Context::get()?, None)?;
                let result = record(&job)?;
                alarm.raise_if(job.finish(&mut [])?);
                Ok(result)
            }
            Mode::Resident(context, function) => {
                let result = record(&Self::open(context, Some(function))?)?;
                context.flush(true).map(|()| result)
            }
            Mode::Lent(loan) => record(&loan.job),
        }
    }
}
