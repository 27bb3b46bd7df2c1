//! One job that many operations record on, so that together they have one verdict and one readback.

use std::cell::RefCell;
use std::sync::{Arc, Mutex};

use foldhash::HashMap;

use super::{Buffer, Context, Job, Kind, lock};
use crate::Result;

thread_local! {
    static CURRENT: RefCell<Option<Arc<Loan>>> = const { RefCell::new(None) };
}

pub(crate) struct Loan {
    pub job: Job,
    total: Mutex<Option<Buffer>>,
    /// Operations on rows of the same lengths need the same positions, which are uploaded once.
    tables: Mutex<HashMap<Vec<u32>, Buffer>>,
}

impl Loan {
    pub fn open(context: &'static Context) -> Result<Arc<Self>> {
        let (total, tables) = Default::default();
        Ok(Arc::new(Self { job: Job::open(context, None)?, total, tables }))
    }

    /// The one that this thread's operations record on.
    pub(super) fn current() -> Option<Arc<Self>> {
        CURRENT.with_borrow(Clone::clone)
    }

    /// Runs an operation on resident arrays without waiting. If it is a loss, the result is its sums.
    pub fn lend<R>(self: &Arc<Self>, operation: impl FnOnce() -> Result<R>) -> Result<Option<Buffer>> {
        struct Restore(Option<Arc<Loan>>);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0.take());
            }
        }
        let _restore = Restore(CURRENT.replace(Some(self.clone())));
        operation().map(|_| lock(&self.total).take())
    }

    /// Keeps a loss's sums for [`Self::lend`]. The result stands for the function in an error.
    pub(super) fn keep(&self, sums: &Buffer) -> &'static str {
        *lock(&self.total) = Some(sums.clone());
        "a loss"
    }

    pub(super) fn table(&self, name: &str, positions: Vec<u32>) -> Result<Buffer> {
        let mut tables = lock(&self.tables);
        if let Some(table) = tables.get(&positions) {
            return Ok(table.clone());
        }
        let table = self.job.context.upload_slice(name, Kind::Index, &positions)?;
        tables.insert(positions, table.clone());
        Ok(table)
    }
}
