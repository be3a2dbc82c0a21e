//! Handles MCP requests for both transports.

use std::sync::Arc;
use std::time::Duration;

use cellblock_manager::{Caller, Config, Manager, Result};
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    InitializeResult, ListToolsResult, PaginatedRequestParams, ProgressNotificationParam,
    ServerCapabilities, Tool, ToolAnnotations,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler};
use tokio::time::{Instant, sleep};

use crate::tools::{self, Effect, Progress, ToolCall, ToolDefinition, ToolResponse};

/// The maximum size of a message on either transport.
pub(super) const MAX_MESSAGE_MEBIBYTES: u64 = 32;
/// A call that ends within this interval sends no progress, so its response is plain JSON.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);
/// The progress interval when there is no new output. Clients reset their timeout at each
/// notification.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);

/// The behaviour that differs between HTTP and stdio.
pub(super) trait Transport: Send + Sync + 'static {
    /// Waits for the manager to start, and returns it with the request's caller.
    fn resolve_caller(
        &self,
        context: &RequestContext<RoleServer>,
        progress: &Progress,
    ) -> impl Future<Output = Result<(Manager, Caller)>> + Send;

    /// Resolves when the client cancels the request.
    fn wait_for_cancellation(
        &self,
        context: &RequestContext<RoleServer>,
    ) -> impl Future<Output = ()> + Send {
        context.ct.cancelled()
    }
}

#[derive(Clone)]
pub(super) struct Handler<T> {
    transport: T,
    tools: Arc<[Tool]>,
}

impl<T: Transport> Handler<T> {
    pub(super) fn new(transport: T, config: &Config) -> Self {
        let tools = tools::list_definitions(config).into_iter().map(Tool::from);
        Self {
            transport,
            tools: tools.collect(),
        }
    }
}

impl<T: Transport> ServerHandler for Handler<T> {
    fn get_info(&self) -> InitializeResult {
        InitializeResult::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("cellblock", env!("CARGO_PKG_VERSION")))
            .with_instructions(tools::INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(self.tools.to_vec()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let tool = tools::find_runner(&request.name)
            .map_err(|error| ErrorData::invalid_params(error.message, None))?;
        let progress = Progress::default();
        let calling = async {
            let (manager, caller) = self.transport.resolve_caller(&context, &progress).await?;
            let call = ToolCall {
                manager,
                caller,
                progress: progress.clone(),
            };
            tool(call, request.arguments.unwrap_or_default()).await
        };
        let response = tokio::select! {
            response = calling => response.unwrap_or_else(ToolResponse::from),
            () = self.transport.wait_for_cancellation(&context) => ToolResponse::new("The call was cancelled.").into_error(),
            never = report_progress(&progress, &context) => never,
        };
        Ok(CallToolResult::from(response).into())
    }
}

/// Sends the elapsed seconds and the last output line, if the request has a progress token.
async fn report_progress(progress: &Progress, context: &RequestContext<RoleServer>) -> ! {
    let Some(token) = context.meta.get_progress_token() else {
        std::future::pending::<!>().await
    };
    let (started, mut last_report) = (Instant::now(), None::<(Instant, String)>);
    loop {
        sleep(PROGRESS_INTERVAL).await;
        let line = progress.get_last_line();
        if last_report
            .as_ref()
            .is_some_and(|(reported_at, last_line)| {
                *last_line == line && reported_at.elapsed() < HEARTBEAT_INTERVAL
            })
        {
            continue;
        }
        let seconds = started.elapsed().as_millis() as f64 / 1000.0;
        let report = ProgressNotificationParam::new(token.clone(), seconds).with_message(&line);
        // A disconnect is handled by `wait_for_cancellation`.
        let _ = context.peer.notify_progress(report).await;
        last_report = Some((Instant::now(), line));
    }
}

impl From<ToolDefinition> for Tool {
    fn from(definition: ToolDefinition) -> Self {
        let hints = ToolAnnotations::new()
            .read_only(definition.effect == Effect::ReadOnly)
            .destructive(definition.effect == Effect::Destructive)
            .open_world(definition.has_network_access);
        Self::new(
            definition.name,
            definition.description,
            definition.parameters,
        )
        .with_annotations(hints)
    }
}

impl From<ToolResponse> for CallToolResult {
    /// Omits `structuredContent`: hosts would pass the output to the model twice, or drop the
    /// images.
    fn from(response: ToolResponse) -> Self {
        let images = response.images.into_iter();
        let content = [ContentBlock::text(response.text)]
            .into_iter()
            .chain(images.map(|image| ContentBlock::image(image.data, image.mime_type)))
            .collect();
        match response.is_error {
            true => Self::error(content),
            false => Self::success(content),
        }
    }
}
