//! The runs of cells, and their history. An execution outlives the request that created it.

mod history;
mod journal;
mod notebook;
mod report;
mod state;

pub use self::history::{ExecutionPage, History};
pub use self::journal::JournalFiles;
pub use self::notebook::{NotebookKernel, SILENT_METADATA_KEY, export_notebook};
pub use self::report::{ExecutionView, Report};
pub use self::state::Execution;
pub(crate) use self::state::{Ending, StopRequest};
