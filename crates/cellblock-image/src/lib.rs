//! Process images: a frozen process's memory on disk, which another process can resume.
//!
//! An image is a directory. Its [`manifest`] lists the mappings, and says which [`layer`] holds each
//! page. A new image has one new layer, with the pages that no earlier image has; the other layers are
//! hard links. So images share their storage, and each can be removed on its own.
//!
//! The frozen process belongs to a session, so all that it sends is untrusted, and so is an image.
//! The server only bounds, stores and compares that data. It runs in a process that is already confined.
//!
//! All calls block.

mod capture;
mod cipher;
mod error;
mod frozen;
#[cfg(test)]
mod fuzz;
mod image;
mod layer;
mod load;
mod manifest;
mod mapping;
mod processor;
mod survey;

pub use capture::{CaptureOptions, PendingImage, capture_base_image, capture_image};
pub use cellblock_checkpoint::protocol::ThawMessage;
pub use cipher::{KEY_BYTES, Key};
pub use error::{Error, Result};
pub use frozen::FrozenProcess;
pub use image::{Image, link_image, measure_image, read_metadata};
pub use load::{StagedPages, load_image, stage_image};
