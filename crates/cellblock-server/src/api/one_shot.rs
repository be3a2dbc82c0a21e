//! `POST /v1/execute`: runs one cell in a temporary session.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::{Request, State};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use cellblock_manager::output::Format;
use cellblock_manager::{Cell, ErrorKind, ExecutionView, Manager, OneShot, SettingsRequest};
use cellblock_workspace::FilePath;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::openapi::{RefOr, Schema};
use utoipa::{PartialSchema, ToSchema};
use utoipa_axum::routes;

use super::sessions::extract_creation_keys;
use crate::http::{ApiResult, Authenticated, Routes, RoutingKey, parse_json, read_body};

/// Larger than the usual JSON limit, because the body contains the input files.
const MAX_BODY_MEBIBYTES: u64 = 64;
const MAX_FILE_COUNT: usize = 1000;

pub(super) fn routes() -> Routes {
    Routes::keyed_by(RoutingKey::Body(extract_creation_keys)).routes(routes!(execute_once))
}

#[derive(Deserialize, ToSchema)]
struct Run {
    code: String,
    format: Option<Format>,
    /// What the cell finds in `sys.argv[1:]`.
    args: Option<Vec<String>>,
    /// Input files by path.
    files: Option<BTreeMap<String, FileContent>>,
    /// With true, the files that the cell wrote come back in `file_contents`, up to 32 MiB.
    return_files: Option<bool>,
}

const RUN_FIELDS: [&str; 5] = ["code", "format", "args", "files", "return_files"];

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = r#"a file must be its text, or {"base64": ...}"#)]
enum FileContent {
    Text(String),
    Binary { base64: String },
}

/// The schema of the request body: one closed object with the properties of `Run` and
/// `SettingsRequest`. A derived `allOf` would be unsatisfiable, because `SettingsRequest` has
/// `additionalProperties: false` and so rejects `code`.
struct OneShotRequest;

impl PartialSchema for OneShotRequest {
    fn schema() -> RefOr<Schema> {
        let [mut merged, settings] =
            [Run::schema(), SettingsRequest::schema()].map(|schema| match schema {
                RefOr::T(Schema::Object(object)) => object,
                _ => unreachable!("the schema of a struct is an object"),
            });
        merged.description =
            Some("A cell, its input files and the settings of its session.".into());
        merged.properties.extend(settings.properties);
        merged.additional_properties = settings.additional_properties;
        merged.into()
    }
}

impl ToSchema for OneShotRequest {
    fn schemas(schemas: &mut Vec<(String, RefOr<Schema>)>) {
        schemas.push((Run::name().into(), Run::schema()));
        Run::schemas(schemas);
        SettingsRequest::schemas(schemas);
    }
}

#[derive(Serialize, ToSchema)]
struct OneShotResult {
    #[serde(flatten)]
    result: ExecutionView,
    /// Base64, by path.
    #[serde(skip_serializing_if = "Option::is_none")]
    file_contents: Option<BTreeMap<String, String>>,
}

/// Runs one cell in a session that is made for it and then destroyed.
#[utoipa::path(post, path = "/v1/execute", request_body = OneShotRequest, responses((status = OK, body = OneShotResult)))]
async fn execute_once(
    State(manager): State<Manager>,
    Authenticated(caller): Authenticated,
    request: Request,
) -> ApiResult<Json<OneShotResult>> {
    caller.require_server_token("create sessions")?;
    let body = read_body(request, MAX_BODY_MEBIBYTES).await?;
    // The two groups of fields are parsed separately: `#[serde(flatten)]` would drop the field's path
    // from an error.
    let run: Run = parse_json(&body)?;
    let mut fields: BTreeMap<String, Box<RawValue>> = parse_json(&body)?;
    fields.retain(|name, _| !RUN_FIELDS.contains(&name.as_str()));
    let settings = parse_json(&serde_json::to_vec(&fields).expect("raw values are JSON"))?;
    let files = run.files.unwrap_or_default();
    if files.len() > MAX_FILE_COUNT {
        return Err(ErrorKind::TooLarge
            .with_message(format!(
                "files has {} entries; the maximum is {MAX_FILE_COUNT}",
                files.len()
            ))
            .into());
    }
    let return_files = run.return_files.unwrap_or(false);
    let files = files
        .into_iter()
        .map(decode_input_file)
        .collect::<ApiResult<_>>()?;
    let one_shot = OneShot {
        cell: Cell::new(run.code),
        settings,
        args: run.args.unwrap_or_default(),
        files,
        return_files,
    };
    let outcome = manager.run_one_shot(&caller, one_shot).await?;
    let contents = outcome
        .files
        .into_iter()
        .map(|(path, bytes)| (path, BASE64_STANDARD.encode(bytes)));
    Ok(Json(OneShotResult {
        result: outcome.report.view(run.format.unwrap_or_default(), false),
        file_contents: return_files.then(|| contents.collect()),
    }))
}

fn decode_input_file((path, content): (String, FileContent)) -> ApiResult<(FilePath, Bytes)> {
    let bytes = match content {
        FileContent::Text(text) => text.into_bytes(),
        FileContent::Binary { base64 } => BASE64_STANDARD.decode(base64).map_err(|error| {
            ErrorKind::Invalid.with_message(format!("files.{path:.200}.base64: {error}"))
        })?,
    };
    Ok((FilePath::parse(&path)?, bytes.into()))
}
