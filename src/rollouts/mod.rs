//! The passes over every row that `ppo-core rewards` makes. Python chooses the columns, and writes the report.

mod batch;
pub(crate) mod measure;
pub(crate) mod reduce;
pub(crate) mod scores;
pub(crate) mod text_sample;
