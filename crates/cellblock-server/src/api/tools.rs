//! The agent tools as function-calling schemas, and the route that calls them.

use axum::Json;
use axum::extract::State;
use cellblock_manager::Manager;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use crate::http::{
    ApiResult, Authenticated, JsonBody, PathParts, QueryString, Routes, RoutingKey,
    parse_routing_fields,
};
use crate::tools::{self, Progress, SessionArgument, ToolCall, ToolDefinition, ToolResponse};

pub(super) fn routes() -> Routes {
    let key = RoutingKey::Body(|_, body| parse_routing_fields::<SessionArgument>(body).to_keys());
    Routes::keyed_by(RoutingKey::Token)
        .routes(routes!(list_tools))
        .merge(Routes::keyed_by(key).routes(routes!(call_tool)))
}

#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Dialect {
    #[default]
    Openai,
    OpenaiResponses,
    Anthropic,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct ListQuery {
    /// The model API whose `tools` parameter the list is for; `openai` is Chat Completions.
    #[serde(default)]
    #[param(inline)]
    format: Dialect,
}

#[derive(Serialize, ToSchema)]
struct ToolList {
    #[schema(value_type = Vec<Object>)]
    tools: Vec<Value>,
}

/// Lists the tools, ready to pass to a model's API.
#[utoipa::path(get, path = "/v1/tools", params(ListQuery), responses((status = OK, body = ToolList)))]
async fn list_tools(
    State(manager): State<Manager>,
    _: Authenticated,
    QueryString(query): QueryString<ListQuery>,
) -> Json<ToolList> {
    let definitions = tools::list_definitions(manager.config()).into_iter();
    let tools = definitions
        .map(|tool| query.format.format_definition(tool))
        .collect();
    Json(ToolList { tools })
}

impl Dialect {
    fn format_definition(self, tool: ToolDefinition) -> Value {
        let (name, description, schema) = (tool.name, tool.description, tool.parameters);
        match self {
            Self::Openai => json!({
                "type": "function",
                "function": {"name": name, "description": description, "parameters": schema},
            }),
            // Strict schemas cannot have optional arguments.
            Self::OpenaiResponses => json!({
                "type": "function", "name": name, "description": description,
                "parameters": schema, "strict": false,
            }),
            Self::Anthropic => {
                json!({"name": name, "description": description, "input_schema": schema})
            }
        }
    }
}

/// Calls a tool with the arguments that a model wrote. Closing the connection interrupts its cell.
#[utoipa::path(
    post,
    path = "/v1/tools/{name}",
    params(("name" = String, Path)),
    request_body = Object,
    responses((status = OK, body = ToolResponse)),
)]
async fn call_tool(
    State(manager): State<Manager>,
    Authenticated(caller): Authenticated,
    PathParts(name): PathParts<String>,
    JsonBody(arguments): JsonBody<Map<String, Value>>,
) -> ApiResult<Json<ToolResponse>> {
    let call = ToolCall {
        manager,
        caller,
        progress: Progress::default(),
    };
    Ok(Json(tools::find_runner(&name)?(call, arguments).await?))
}
