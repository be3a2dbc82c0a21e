//! The Model Context Protocol server, which serves the agent tools over HTTP and stdio.

mod handler;
mod http;
mod stdio;

pub(crate) use http::routes;
pub use stdio::{ManagerStart, serve_stdio};
