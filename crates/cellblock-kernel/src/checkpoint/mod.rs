//! Copies of a kernel's state: checkpoints in memory, and images and pickles on disk.

mod allowance;
mod frozen;
mod image;
mod image_writer;
mod recovered;
mod resume;
mod set;
mod snapshot;

pub(crate) use self::allowance::{MemoryAction, MemoryAllowance};
pub(crate) use self::frozen::{FrozenCheckpoint, KernelPause};
pub(crate) use self::image::{ImageEvent, ImageStore};
pub use self::image_writer::ImageMetadata;
pub(crate) use self::image_writer::{ImageError, ImageWrite, ProcessDescription, WritePriority};
pub use self::recovered::Recovered;
pub use self::resume::open_loader_stdio;
pub(crate) use self::resume::{ResumeError, load_checkpoint};
pub(crate) use self::set::{Checkpoint, CheckpointSet};
pub(crate) use self::snapshot::{PickleRole, SnapshotStore};
