//! Extractors that reject bad input with an `ApiError` that names the field.

use std::time::Duration;

use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request};
use axum::http::request::Parts;
use bytes::Bytes;
use cellblock_manager::{ErrorKind, MEBIBYTE};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::{ApiError, ApiResult, get_content_length};

/// Large enough for a JSON-escaped cell of the default `ceilings.code_kb`.
const MAX_JSON_MEBIBYTES: u64 = 32;
/// The total time allowed for receiving a buffered body.
const WHOLE_BODY_TIMEOUT: Duration = Duration::from_secs(300);

/// Parses the body as a JSON object, regardless of `Content-Type`. An empty body is treated as
/// `{}`.
pub(crate) struct JsonBody<T>(pub(crate) T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for JsonBody<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> ApiResult<Self> {
        parse_json(&read_body(request, MAX_JSON_MEBIBYTES).await?).map(Self)
    }
}

pub(crate) async fn read_body(request: Request, max_mebibytes: u64) -> ApiResult<Bytes> {
    let too_large = || {
        ErrorKind::TooLarge
            .with_message(format!("the body is larger than {max_mebibytes} MiB"))
            .into()
    };
    if get_content_length(request.headers()) > Some(max_mebibytes * MEBIBYTE) {
        return Err(too_large());
    }
    let reading = Limited::new(request.into_body(), (max_mebibytes * MEBIBYTE) as usize).collect();
    let timed_out = |_| {
        build_invalid_error(format!(
            "the body took more than {WHOLE_BODY_TIMEOUT:?} to arrive"
        ))
    };
    match timeout(WHOLE_BODY_TIMEOUT, reading)
        .await
        .map_err(timed_out)?
    {
        Ok(body) => Ok(body.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => Err(too_large()),
        Err(error) => Err(build_invalid_error(format!(
            "the body is incomplete: {error}"
        ))),
    }
}

pub(crate) fn parse_json<T: DeserializeOwned>(body: &[u8]) -> ApiResult<T> {
    let body = match body.trim_ascii() {
        b"" | b"null" => b"{}",
        // serde would otherwise deserialize the array's items as the struct's fields, by position.
        [b'[', ..] => {
            return Err(build_invalid_error(
                "the body must be a JSON object, not an array".into(),
            ));
        }
        _ => body,
    };
    let mut parser = serde_json::Deserializer::from_slice(body);
    let malformed = |error: &serde_json::Error| {
        build_invalid_error(format!("the body is not valid JSON: {error}"))
    };
    let value =
        serde_path_to_error::deserialize(&mut parser).map_err(|error| match error.inner() {
            cause if cause.is_data() => build_invalid_error(format!("{:.500}", error.to_string())),
            _ if error.path().iter().next().is_some() => build_invalid_error(format!(
                "the body is not valid JSON: {:.500}",
                error.to_string()
            )),
            cause => malformed(cause),
        })?;
    parser.end().map_err(|error| malformed(&error))?;
    Ok(value)
}

pub(crate) struct QueryString<T>(pub(crate) T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for QueryString<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> ApiResult<Self> {
        Query::try_from_uri(&parts.uri)
            .map(|Query(query)| Self(query))
            .map_err(|rejection| build_invalid_error(rejection.body_text()))
    }
}

pub(crate) struct PathParts<T>(pub(crate) T);

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for PathParts<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> ApiResult<Self> {
        let path = Path::from_request_parts(parts, state).await;
        path.map(|Path(path)| Self(path))
            .map_err(|rejection| build_invalid_error(rejection.body_text()))
    }
}

fn build_invalid_error(message: String) -> ApiError {
    ErrorKind::Invalid.with_message(message).into()
}
