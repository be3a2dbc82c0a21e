//! Builds the base virtualenv, and unpacks the kernel package and fonts that jails use.

mod command;
mod embedded;
mod environment;
mod error;
mod interpreter;
mod pin;
mod runtime;
mod store;
mod uv;
mod uv_config;
mod virtualenv;

pub use environment::{Environment, EnvironmentId, Options, default_cache_dir, prepare};
pub use error::{Error, Result};
