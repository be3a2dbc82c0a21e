//! Checkpoints and images of a real Python process.

mod fixture;
mod state;
mod storage;
