//! Authenticates the SDK's API keys, access tokens and URL signatures, and opens their sandbox.

use std::future::ready;

use axum::extract::{FromRequestParts, Query};
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method};
use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use cellblock_manager::Caller;
use futures_util::{Stream, StreamExt, stream};
use jiff::Timestamp;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::error::{E2bError, E2bResult};
use super::sandbox::{Sandbox, build_lifetime_settings};
use super::state::E2bState;
use crate::http::{PathParts, get_header, get_header_token, wait_for_token_expiry};

pub(super) const SANDBOX_ID_HEADER: &str = "e2b-sandbox-id";

/// Extracts the caller of a control-plane route.
pub(super) struct ApiKey(pub(super) Caller);

impl FromRequestParts<E2bState> for ApiKey {
    type Rejection = E2bError;

    async fn from_request_parts(parts: &mut Parts, e2b: &E2bState) -> E2bResult<Self> {
        let key =
            get_header(&parts.headers, "x-api-key").or_else(|| get_header_token(&parts.headers));
        let key =
            key.ok_or_else(|| E2bError::unauthorized("set E2B_API_KEY to the server's token"))?;
        Ok(Self(e2b.manager.authenticate(key)?))
    }
}

/// Extracts the sandbox with the path's `{id}`, whether running or paused.
pub(super) struct SelectedSandbox(pub(super) Sandbox);

impl FromRequestParts<E2bState> for SelectedSandbox {
    type Rejection = E2bError;

    async fn from_request_parts(parts: &mut Parts, e2b: &E2bState) -> E2bResult<Self> {
        let ApiKey(caller) = ApiKey::from_request_parts(parts, e2b).await?;
        let PathParts(id) = PathParts::<String>::from_request_parts(parts, e2b).await?;
        Sandbox::open(&e2b.manager, &caller, &id).map(Self)
    }
}

/// Extracts the sandbox in the request's headers. It must be running, or have `auto_resume`.
pub(super) struct RunningSandbox(pub(super) Sandbox);

impl FromRequestParts<E2bState> for RunningSandbox {
    type Rejection = E2bError;

    async fn from_request_parts(parts: &mut Parts, e2b: &E2bState) -> E2bResult<Self> {
        open_sandbox(e2b, &parts.headers).await.map(Self)
    }
}

pub(super) async fn open_sandbox(e2b: &E2bState, headers: &HeaderMap) -> E2bResult<Sandbox> {
    let token =
        get_header(headers, "x-access-token").or(get_header(headers, "e2b-traffic-access-token"));
    let (id, token) = get_header(headers, SANDBOX_ID_HEADER)
        .zip(token)
        .ok_or_else(|| {
            E2bError::unauthorized("the request needs E2b-Sandbox-Id and X-Access-Token")
        })?;
    let sandbox = open_running(e2b, token, id).await?;
    // The SDK sends the user name as the login of HTTP Basic authentication.
    let login = get_header(headers, AUTHORIZATION.as_str())
        .and_then(|value| BASE64_STANDARD.decode(value.strip_prefix("Basic ")?).ok());
    if let Some(login) = login {
        check_user(String::from_utf8_lossy(&login).split(':').next())?;
    }
    Ok(sandbox)
}

async fn open_running(e2b: &E2bState, token: &str, id: &str) -> E2bResult<Sandbox> {
    let sandbox = match Sandbox::open(&e2b.manager, &e2b.manager.authenticate(token)?, id) {
        Err(error) if error.is_not_found() => return Err(E2bError::not_running(id)),
        opened => opened?,
    };
    if sandbox.is_paused() {
        if !sandbox.options.auto_resume {
            return Err(E2bError::not_running(id));
        }
        let request =
            build_lifetime_settings(&e2b.manager, &sandbox.options, sandbox.options.timeout)?;
        sandbox.session.change_settings(request).await?;
    }
    e2b.signers.add(id);
    Ok(sandbox)
}

/// Yields an error when the caller's token expires. The SDK would treat a clean end as success.
pub(super) fn fail_on_token_expiry<T, S: Stream<Item = E2bResult<T>>>(
    items: S,
    caller: &Caller,
) -> impl Stream<Item = E2bResult<T>> + use<T, S> {
    let expired = stream::once(wait_for_token_expiry(caller))
        .map(|()| Err(E2bError::unauthorized("the token has expired")));
    let items = items.map(Some).chain(stream::iter([None]));
    stream::select(expired.map(Some), items).scan((), |(), item| ready(item))
}

pub(super) fn check_user(user: Option<&str>) -> E2bResult<()> {
    match user {
        None | Some("" | "user") => Ok(()),
        Some(other) => Err(E2bError::unsupported(format!(
            "the user \"{other:.64}\": everything in a sandbox runs as \"user\", without root"
        ))),
    }
}

/// The query parameters of `/files`.
#[derive(Deserialize)]
pub(super) struct FileQuery {
    pub(super) path: Option<String>,
    username: Option<String>,
    signature: Option<String>,
    signature_expiration: Option<i64>,
}

impl FileQuery {
    /// Opens the sandbox by signature or by headers. `operation` is `read` or `write`.
    pub(super) async fn open_sandbox(
        &self,
        e2b: &E2bState,
        headers: &HeaderMap,
        operation: &str,
    ) -> E2bResult<Sandbox> {
        let sandbox = match &self.signature {
            Some(signature) => {
                let (id, token) = self.find_signer(e2b, signature, operation)?;
                open_running(e2b, &token, &id).await?
            }
            None => open_sandbox(e2b, headers).await?,
        };
        check_user(self.username.as_deref())?;
        Ok(sandbox)
    }

    /// Returns the id and token of the sandbox that produced `signature`.
    fn find_signer(
        &self,
        e2b: &E2bState,
        signature: &str,
        operation: &str,
    ) -> E2bResult<(String, String)> {
        let mismatch =
            || E2bError::unauthorized("the signature does not match any running sandbox");
        let digest = signature.strip_prefix("v1_").ok_or_else(mismatch)?;
        // Compare digests, so that the comparison's timing reveals nothing about the signature.
        let digest = Sha256::digest(
            BASE64_STANDARD_NO_PAD
                .decode(digest)
                .map_err(|_| mismatch())?,
        );
        let suffix = match self.signature_expiration {
            Some(at) if at < Timestamp::now().as_second() => {
                return Err(E2bError::unauthorized("the signature has expired"));
            }
            Some(at) => format!(":{at}"),
            None => String::new(),
        };
        let [path, user] = [&self.path, &self.username].map(|text| text.as_deref().unwrap_or(""));
        let prefix_hash = Sha256::new_with_prefix(format!("{path}:{operation}:{user}:"));
        let signer = e2b.signers.find(|token| {
            let signed = prefix_hash
                .clone()
                .chain_update(token)
                .chain_update(&suffix);
            Sha256::digest(signed.finalize()) == digest
        });
        signer.ok_or_else(mismatch)
    }
}

impl E2bState {
    /// Whether the request's URL was signed for a sandbox on this node.
    pub(crate) fn can_verify_url(&self, parts: &Parts) -> bool {
        let operation = if parts.method == Method::POST {
            "write"
        } else {
            "read"
        };
        let Ok(Query(query)) = Query::<FileQuery>::try_from_uri(&parts.uri) else {
            return false;
        };
        let signature = query.signature.as_ref();
        signature.is_some_and(|signature| query.find_signer(self, signature, operation).is_ok())
    }
}
