//! The agent tools that `/mcp`, `cellblock mcp` and `/v1/tools` serve.
//!
//! Each tool is a struct of its arguments, and its doc comments are the descriptions that the model
//! reads. Dropping a call's future cancels the call.

mod call;
mod code;
mod files;
mod images;
mod response;
mod state;

use cellblock_manager::{Config, ErrorKind, Result};
use futures_util::future::BoxFuture;
use rmcp::model::JsonObject;
use rmcp::schemars::generate::SchemaSettings;
use rmcp::schemars::transform::RecursiveTransform;
use rmcp::schemars::{JsonSchema, Schema};
use serde::de::DeserializeOwned;
use serde_json::Value;

pub(crate) use self::call::{Progress, SessionArgument, ToolCall};
pub(crate) use self::response::ToolResponse;

pub(crate) const INSTRUCTIONS: &str = "Cellblock runs Python in isolated sessions that keep their \
    variables and files between calls. Begin with run_code and no session_id, then pass the \
    session_id that it returns to every later call.";

/// The maximum length of the output in one response.
const MAX_TEXT_CHARACTERS: usize = 20_000;

const TOOLS: [ToolEntry; 9] = [
    ToolEntry::new::<code::RunCode>(),
    ToolEntry::new::<code::InstallPackages>(),
    ToolEntry::new::<files::UploadFile>(),
    ToolEntry::new::<files::ReadFile>(),
    ToolEntry::new::<files::ListFiles>(),
    ToolEntry::new::<state::ListVariables>(),
    ToolEntry::new::<state::Undo>(),
    ToolEntry::new::<state::ForkSession>(),
    ToolEntry::new::<state::CloseSession>(),
];

/// A tool's effect on a session. MCP hosts use it to decide whether to ask for confirmation.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Effect {
    ReadOnly,
    Additive,
    Destructive,
}

pub(crate) struct ToolDefinition {
    pub(crate) name: &'static str,
    pub(crate) description: String,
    /// The JSON Schema of its arguments.
    pub(crate) parameters: JsonObject,
    pub(crate) effect: Effect,
    pub(crate) has_network_access: bool,
}

trait Tool: DeserializeOwned + JsonSchema + 'static {
    const NAME: &str;
    const EFFECT: Effect;

    /// Returns additional description sentences that depend on the server's configuration.
    fn describe_configuration(_config: &Config) -> Vec<String> {
        Vec::new()
    }

    fn has_network_access(_config: &Config) -> bool {
        false
    }

    fn run(self, call: ToolCall) -> impl Future<Output = Result<ToolResponse>> + Send;
}

type Runner = fn(ToolCall, JsonObject) -> BoxFuture<'static, Result<ToolResponse>>;

struct ToolEntry {
    name: &'static str,
    define_tool: fn(&Config) -> ToolDefinition,
    run: Runner,
}

impl ToolEntry {
    const fn new<T: Tool + Send>() -> Self {
        Self {
            name: T::NAME,
            define_tool: define_tool::<T>,
            run: |call, arguments| {
                Box::pin(async { parse_arguments::<T>(arguments)?.run(call).await })
            },
        }
    }
}

pub(crate) fn list_definitions(config: &Config) -> Vec<ToolDefinition> {
    TOOLS
        .iter()
        .map(|tool| (tool.define_tool)(config))
        .collect()
}

pub(crate) fn find_runner(name: &str) -> Result<Runner> {
    let entry = TOOLS.iter().find(|tool| tool.name == name);
    entry.map(|tool| tool.run).ok_or_else(|| {
        let names = TOOLS.map(|tool| tool.name).join(", ");
        ErrorKind::NotFound.with_message(format!(
            "there is no tool {name:.100}; the tools are {names}"
        ))
    })
}

fn parse_arguments<T: Tool>(mut arguments: JsonObject) -> Result<T> {
    // Models send `null` for an omitted argument, and also `""` for an omitted `session_id`.
    arguments.retain(|name, value| !(value.is_null() || name == "session_id" && value == ""));
    serde_path_to_error::deserialize(Value::Object(arguments))
        .map_err(|error| ErrorKind::Invalid.with_message(format!("{:.500}", error.to_string())))
}

fn define_tool<T: Tool>(config: &Config) -> ToolDefinition {
    let schema = SchemaSettings::draft2020_12()
        .with(|settings| {
            settings.inline_subschemas = true;
            settings.meta_schema = None;
        })
        .with_transform(RecursiveTransform(simplify_schema))
        .into_generator()
        .into_root_schema_for::<T>();
    let mut parameters = schema.as_object().cloned().unwrap_or_default();
    let summary = parameters.shift_remove("description").unwrap_or_default();
    let mut sentences = vec![summary.as_str().unwrap_or_default().to_owned()];
    sentences.extend(T::describe_configuration(config));
    ToolDefinition {
        name: T::NAME,
        description: sentences.join(" "),
        parameters,
        effect: T::EFFECT,
        has_network_access: T::has_network_access(config),
    }
}

/// Removes the JSON Schema keywords and nullable types that some model APIs reject.
fn simplify_schema(schema: &mut Schema) {
    for keyword in ["title", "format", "default"] {
        schema.remove(keyword);
    }
    if let Some(kind) = schema.get_mut("type")
        && let Some(non_null_type) = kind.get(0).cloned()
    {
        *kind = non_null_type;
    }
    if let Some(Value::String(description)) = schema.get_mut("description") {
        *description = description.replace('\n', " ");
    }
}
