//! Supervises one Jupyter kernel: its request queue, its output, its checkpoints and its frontends.
//!
//! The crate sees a session only through [`host::KernelHost`], and a jail only through
//! [`connection::KernelJail`]. Each module depends only on those to its right:
//!
//! ```text
//! supervisor → {checkpoint, frontend} → host → connection → execution → output
//! ```

mod checkpoint;
pub mod connection;
pub mod execution;
pub mod frontend;
pub mod host;
pub mod output;
pub mod supervisor;

pub use checkpoint::{ImageMetadata, Recovered, open_loader_stdio};

/// The id of the kernel that a session is created with.
pub const MAIN_KERNEL: &str = "main";
