//! MCP on this process's standard input and output.

use std::io;

use cellblock_manager::{Caller, Config, ErrorKind, MEBIBYTE, Manager, Result};
use rmcp::service::{RequestContext, ServerInitializeError};
use rmcp::transport::async_rw::AsyncRwTransport;
use rmcp::{RoleServer, ServiceExt};
use tokio::sync::watch;

use super::handler::{Handler, MAX_MESSAGE_MEBIBYTES, Transport};
use crate::tools::Progress;

/// Holds `None` until the manager has started or failed to start. Only tool calls wait for it.
pub type ManagerStart = watch::Receiver<Option<Result<Manager>>>;

/// Serves until standard input closes.
pub async fn serve_stdio(config: &Config, manager: ManagerStart) -> io::Result<()> {
    let streams = AsyncRwTransport::new_server(tokio::io::stdin(), tokio::io::stdout())
        .with_max_line_length((MAX_MESSAGE_MEBIBYTES * MEBIBYTE) as usize);
    match Handler::new(StdioTransport(manager), config)
        .serve(streams)
        .await
    {
        Ok(service) => Ok(service.waiting().await.map(drop)?),
        Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
        Err(error) => Err(io::Error::other(error)),
    }
}

struct StdioTransport(ManagerStart);

impl Transport for StdioTransport {
    async fn resolve_caller(
        &self,
        _: &RequestContext<RoleServer>,
        progress: &Progress,
    ) -> Result<(Manager, Caller)> {
        let mut start = self.0.clone();
        progress.set("Starting. The first start builds the Python environment.");
        let started = start.wait_for(Option::is_some).await.ok();
        let manager = started
            .and_then(|started| started.clone())
            .ok_or_else(|| ErrorKind::Unavailable.with_message("the server is shutting down"))??;
        progress.set("");
        Ok((manager, Caller::operator()))
    }
}
