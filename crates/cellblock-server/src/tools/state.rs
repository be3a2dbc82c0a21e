//! The tools that inspect, undo, fork and close a session.

use cellblock_manager::{ErrorKind, Result, Variables};
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;

use super::code::describe_variables;
use super::{Effect, Tool, ToolCall, ToolResponse};

/// List a session's variables with their types and a short summary, such as a table's size and
/// columns. Use it to recall what is loaded without running code.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ListVariables {
    /// The session_id from an earlier response.
    session_id: String,
}

#[derive(Deserialize)]
struct Variable {
    name: String,
    r#type: String,
    summary: String,
}

impl Tool for ListVariables {
    const NAME: &str = "list_variables";
    const EFFECT: Effect = Effect::ReadOnly;

    async fn run(self, call: ToolCall) -> Result<ToolResponse> {
        let kernel = call.open_session(&self.session_id)?.get_kernel(None)?;
        let variables: Vec<Variable> = serde_json::from_str(kernel.list_variables().await?.get())
            .map_err(|_| {
            ErrorKind::Conflict.with_message("the kernel returned an invalid variable list")
        })?;
        if variables.is_empty() {
            return Ok(ToolResponse::new("(no variables)"));
        }
        Ok(ToolResponse::from_lines(variables.iter().map(|variable| {
            format!(
                "{} ({}): {}",
                variable.name, variable.r#type, variable.summary
            )
        })))
    }
}

/// Take a session's variables back to how they were before the last run_code, for example after
/// dropping the wrong rows. It goes back one step only, and does not change files or packages.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Undo {
    /// The session_id from an earlier response.
    session_id: String,
}

impl Tool for Undo {
    const NAME: &str = "undo";
    const EFFECT: Effect = Effect::Destructive;

    async fn run(self, call: ToolCall) -> Result<ToolResponse> {
        let kernel = call.open_session(&self.session_id)?.get_kernel(None)?;
        let (_, recovered) = kernel.undo(None).await?;
        let outcome = match recovered.variables {
            Variables::Kept | Variables::RolledBack => {
                "The variables are as they were before the last run_code. Files are unchanged."
            }
            degraded => describe_variables(degraded),
        };
        let notices = recovered.notices.iter();
        let notices = notices.map(|notice| format!("[{}] {}", notice.code, notice.message));
        let mut response =
            ToolResponse::from_lines([outcome.to_owned()].into_iter().chain(notices));
        response.is_error = recovered.variables == Variables::Lost;
        Ok(response)
    }
}

/// Copy a session with its variables, files and packages, and return the copy's session_id. The
/// two sessions are then independent. Use it to try another approach without loading the data again.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ForkSession {
    /// The session to copy.
    session_id: String,
}

impl Tool for ForkSession {
    const NAME: &str = "fork_session";
    const EFFECT: Effect = Effect::Additive;

    async fn run(self, call: ToolCall) -> Result<ToolResponse> {
        let (forks, skipped) = call.open_session(&self.session_id)?.fork(1).await?;
        let skipped = skipped.iter();
        let skipped = skipped.map(|loss| format!("[not copied] {}: {}", loss.name, loss.reason));
        let outcome = "This is the copy. The original keeps its own session_id.";
        let lines = [outcome.to_owned()].into_iter().chain(skipped);
        Ok(ToolResponse::from_lines(lines).with_session_id(forks[0].id()))
    }
}

/// End a session, and delete its variables and files permanently. Use it only once nobody needs them.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct CloseSession {
    /// The session to end.
    session_id: String,
}

impl Tool for CloseSession {
    const NAME: &str = "close_session";
    const EFFECT: Effect = Effect::Destructive;

    async fn run(self, call: ToolCall) -> Result<ToolResponse> {
        call.open_session(&self.session_id)?.delete().await?;
        Ok(ToolResponse::new("The session is closed."))
    }
}
