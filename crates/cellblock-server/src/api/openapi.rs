//! Completes the OpenAPI document with the definitions that all operations share.

use axum::http::StatusCode;
use serde_json::Value;
use utoipa::openapi::path::Operation;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, OpenApi, Ref, RefOr, Required, ResponseBuilder};
use utoipa::{OpenApi as _, PartialSchema, ToSchema};

use crate::http::ErrorBody;

#[derive(utoipa::OpenApi)]
#[openapi(
    info(title = "Cellblock", description = "Stateful, jailed Jupyter kernels."),
    components(schemas(ErrorBody, cellblock_manager::output::Format))
)]
struct BaseDocument;

/// One event of the stream.
#[derive(ToSchema)]
#[expect(dead_code, reason = "only its schema is used")]
struct ServerSentEvent {
    /// The value to send as `Last-Event-ID` to resume after this event.
    id: Option<String>,
    /// The event's name.
    event: String,
    /// One line of JSON.
    data: String,
}

pub(super) fn build_document(operations: OpenApi) -> Value {
    let mut document = BaseDocument::openapi().merge_from(operations);
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    let components = document.components.get_or_insert_default();
    components.add_security_scheme("token", bearer);
    document.security = Some(vec![SecurityRequirement::new("token", [""; 0])]);
    for (path, mut item) in std::mem::take(&mut document.paths.paths) {
        let operations = [
            &mut item.get,
            &mut item.put,
            &mut item.post,
            &mut item.patch,
            &mut item.delete,
        ];
        operations
            .into_iter()
            .flatten()
            .for_each(complete_operation);
        // OpenAPI has no wildcard syntax: rewrite axum's `{*path}` to `{path}`.
        document.paths.paths.insert(path.replace("{*", "{"), item);
    }
    serde_json::to_value(document).expect("the document serializes to JSON")
}

fn complete_operation(operation: &mut Operation) {
    // An empty file or an empty write is valid, and HTTP cannot distinguish it from no body.
    if let Some(RefOr::T(body)) = &mut operation.request_body
        && body.content.contains_key("application/octet-stream")
    {
        body.required = Some(Required::False);
    }
    let responses = &mut operation.responses.responses;
    for (status, response) in responses.iter_mut() {
        if let (RefOr::T(response), Ok(status)) = (response, status.parse::<StatusCode>()) {
            response.description = status.canonical_reason().unwrap_or_default().into();
            if let Some(stream) = response.content.get_mut("text/event-stream") {
                *stream = Content::new(Some(ServerSentEvent::schema())).into();
            }
        }
    }
    let content = Content::new(Some(Ref::from_schema_name("Error")));
    let error = ResponseBuilder::new()
        .description("A refusal, with its cause")
        .content("application/json", content);
    responses.insert("default".into(), error.build().into());
}
