//! The sign-in link that `serve` prints. It may be logged, so it contains a one-time code instead
//! of the token.

use std::time::Duration;

use axum::Json;
use axum::extract::{Request, State};
use axum::http::header::CACHE_CONTROL;
use axum::response::IntoResponse;
use cellblock_manager::{ErrorKind, Manager};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::http::{ApiResult, Authenticated, parse_json, read_body};

const SIGNATURE_PURPOSE: &str = "sign in";
const CODE_LIFETIME: Duration = Duration::from_secs(600);

/// Not persisted, so that a restart cannot make a used code valid again.
static PENDING_CODES: Mutex<PendingCodes> = Mutex::new(PendingCodes(Vec::new()));

struct PendingCodes(Vec<PendingCode>);

/// The code is the HMAC of `nonce`.
struct PendingCode {
    nonce: String,
    expires_at: Timestamp,
}

impl PendingCodes {
    fn add(&mut self, nonce: String, now: Timestamp) {
        let expires_at = now + CODE_LIFETIME;
        self.0.push(PendingCode { nonce, expires_at });
    }

    fn take(&mut self, now: Timestamp, is_signed: impl Fn(&str) -> bool) -> bool {
        self.0.retain(|code| now < code.expires_at);
        let index = self.0.iter().position(|code| is_signed(&code.nonce));
        index.map(|index| self.0.remove(index)).is_some()
    }
}

/// Creates a link that signs in one browser within `CODE_LIFETIME`. The code is in the URL
/// fragment, which browsers do not send.
pub fn create_sign_in_link(manager: &Manager, base_url: &str) -> String {
    let nonce = Uuid::new_v4().to_string();
    let code = manager.sign(SIGNATURE_PURPOSE, &nonce);
    PENDING_CODES.lock().add(nonce, Timestamp::now());
    format!("{base_url}/#code={code}")
}

#[derive(Deserialize)]
struct RedeemRequest {
    code: String,
}

pub(super) async fn redeem_code(
    State(manager): State<Manager>,
    request: Request,
) -> ApiResult<impl IntoResponse> {
    // This route is unauthenticated, so the body is limited to 1 MiB.
    let RedeemRequest { code } = parse_json(&read_body(request, 1).await?)?;
    let is_signed = |nonce: &str| manager.verify(SIGNATURE_PURPOSE, nonce, &code);
    if !PENDING_CODES.lock().take(Timestamp::now(), is_signed) {
        return Err(ErrorKind::Forbidden
            .with_message("this link has been used, or has expired")
            .with_hint("paste the token instead")
            .into());
    }
    tracing::info!("a browser signed in with the link");
    let body = Json(json!({"token": manager.server_token()}));
    Ok(([(CACHE_CONTROL, "no-store")], body))
}

/// Returns the token's scope, so that the page can hide the actions that it does not permit.
pub(super) async fn get_rights(Authenticated(caller): Authenticated) -> Json<Value> {
    Json(json!({"session": caller.session(), "read_only": caller.is_read_only()}))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_code_is_valid_once_and_only_within_its_lifetime() {
        let (mut codes, start) = (PendingCodes(Vec::new()), Timestamp::UNIX_EPOCH);
        let just_before_expiry = start + (CODE_LIFETIME - Duration::from_secs(1));
        codes.add("prompt".into(), start);
        codes.add("late".into(), start);
        assert!(!codes.take(start, |nonce| nonce == "unknown"));
        assert!(codes.take(just_before_expiry, |nonce| nonce == "prompt"));
        assert!(!codes.take(just_before_expiry, |nonce| nonce == "prompt"));
        assert!(!codes.take(start + CODE_LIFETIME, |nonce| nonce == "late"));
    }
}
