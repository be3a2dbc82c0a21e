//! The connection, against a scripted kernel.

mod hostile;
mod kernel;
mod ordinary;
