//! Cellblock's HTTP and MCP interfaces. Each API only translates between its protocol and the manager.
//!
//! Dependencies point one way: `app`, then `cluster`, then the APIs (`api`, `mcp`, `jupyter`, `e2b`
//! and `web`), then `tools`, then `http`.

mod api;
mod app;
mod cluster;
mod e2b;
mod http;
mod jupyter;
pub mod mcp;
mod tools;
mod web;

pub use app::build_router;
pub use http::{ServerConfig, Tls, serve};
pub use web::create_sign_in_link;
