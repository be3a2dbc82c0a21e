//! Extractors that authenticate a request and open the session in its path.

use axum::extract::{FromRequestParts, Query};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Uri};
use cellblock_manager::{Caller, ErrorKind, Manager, SessionHandle};
use serde::Deserialize;

use super::{ApiError, ApiResult, PathParts, get_header};

/// The headers in which E2B's clients send tokens.
const TOKEN_HEADERS: [&str; 3] = ["x-api-key", "x-access-token", "e2b-traffic-access-token"];

/// Returns the token in `Authorization: Bearer T`, or in Jupyter's `Authorization: token T`.
pub(crate) fn get_header_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = get_header(headers, "authorization")?.split_once(' ')?;
    ["bearer", "token"]
        .iter()
        .any(|expected| scheme.eq_ignore_ascii_case(expected))
        .then(|| token.trim())
}

/// Returns the `token` query parameter. Jupyter's clients use it because browsers cannot set
/// headers on a websocket.
pub(crate) fn get_query_token(uri: &Uri) -> Option<String> {
    #[derive(Deserialize)]
    struct Fields {
        token: String,
    }
    let Query(Fields { token }) = Query::try_from_uri(uri).ok()?;
    Some(token).filter(|token| !token.is_empty())
}

/// Returns the first valid token in any location that an API accepts, with its caller. For
/// middleware, which does not know the API.
pub(crate) fn find_valid_token(
    manager: &Manager,
    headers: &HeaderMap,
    uri: &Uri,
) -> Option<(String, Caller)> {
    TOKEN_HEADERS
        .iter()
        .filter_map(|name| get_header(headers, name))
        .chain(get_header_token(headers))
        .map(str::to_owned)
        .chain(get_query_token(uri))
        .find_map(|token| Some((token.clone(), manager.authenticate(&token).ok()?)))
}

pub(crate) struct Authenticated(pub(crate) Caller);

impl FromRequestParts<Manager> for Authenticated {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, manager: &Manager) -> ApiResult<Self> {
        let missing = || {
            ErrorKind::Unauthorized
                .with_message("the request has no token")
                .with_hint("send Authorization: Bearer TOKEN")
        };
        Ok(Self(manager.authenticate(
            get_header_token(&parts.headers).ok_or_else(missing)?,
        )?))
    }
}

/// Extracts the session with the path's `{id}`, opened for the authenticated caller.
pub(crate) struct OpenSession(pub(crate) SessionHandle);

impl FromRequestParts<Manager> for OpenSession {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, manager: &Manager) -> ApiResult<Self> {
        #[derive(Deserialize)]
        struct Route {
            id: String,
        }
        let Authenticated(caller) = Authenticated::from_request_parts(parts, manager).await?;
        let PathParts(Route { id }) = PathParts::from_request_parts(parts, manager).await?;
        Ok(Self(manager.get_session(&caller, &id)?))
    }
}
