//! One job that many operations record on, so that together they have one verdict and one readback.

use std::sync::{Arc, Mutex};

use foldhash::HashMap;

use super::mode::Mode;
use super::{Buffer, Context, Job, Kind, lock};
use crate::Result;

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

    /// Runs an operation on resident arrays without waiting. If it is a loss, the result is its sums.
    pub fn lend<R>(self: &Arc<Self>, operation: impl FnOnce() -> Result<R>) -> Result<Option<Buffer>> {
        Mode::Lent(self.clone()).during(operation).map(|_| lock(&self.total).take())
    }

    /// Keeps a loss's sums for [`Self::lend`].
    pub(super) fn keep(&self, sums: &Buffer) {
        *lock(&self.total) = Some(sums.clone());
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
