//! Authentication. A caller holds the server token, a named API key, or a token for one session.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use hmac::{Hmac, KeyInit, Mac};
use jiff::Timestamp;
use sha2::{Digest, Sha256};

use crate::config::KeyConfig;
use cellblock_model::ErrorKind::{Forbidden, Invalid, Unauthorized};
use cellblock_model::Result;

const OPERATOR: &str = "operator";

/// The server's secrets. Each one that is `None` is generated and stored in the data directory.
#[derive(Default)]
pub struct Credentials {
    pub token: Option<String>,
    /// Signs sessions' tokens and links. The servers of a cluster share it.
    pub signing_key: Option<String>,
}

/// An authenticated caller, as returned by [`crate::Manager::authenticate`].
#[derive(Clone, Debug)]
pub struct Caller(Scope);

#[derive(Clone, Debug)]
enum Scope {
    Server { name: Arc<str> },
    Session(Arc<Grant>),
}

/// The claims of a session token. The token contains them and their HMAC, so the server stores nothing.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Grant {
    pub(crate) session: String,
    pub(crate) read_only: bool,
    pub(crate) expires_at: Option<Timestamp>,
}

impl Caller {
    /// The holder of the server token, or a program that embeds the manager.
    pub fn operator() -> Self {
        Self(Scope::Server {
            name: OPERATOR.into(),
        })
    }

    /// The caller's name in the audit log.
    pub fn name(&self) -> &str {
        match &self.0 {
            Scope::Server { name } => name,
            Scope::Session(grant) if grant.read_only => "read-only session token",
            Scope::Session(_) => "session token",
        }
    }

    /// The one session that this caller may open, if it holds a session's token.
    pub fn session(&self) -> Option<&str> {
        self.grant().map(|grant| grant.session.as_str())
    }

    /// When the token expires. Streams that were opened with it must be closed at that time.
    pub fn expires_at(&self) -> Option<Timestamp> {
        self.grant()?.expires_at
    }

    pub fn is_read_only(&self) -> bool {
        self.grant().is_some_and(|grant| grant.read_only)
    }

    fn grant(&self) -> Option<&Grant> {
        match &self.0 {
            Scope::Server { .. } => None,
            Scope::Session(grant) => Some(grant),
        }
    }

    /// Whether the caller may access the session or snapshot with this `id` and `owner`.
    pub(crate) fn can_access(&self, id: &str, owner: &str) -> bool {
        match &self.0 {
            Scope::Server { name } => &**name == OPERATOR || &**name == owner,
            Scope::Session(grant) => grant.session == id,
        }
    }

    pub fn require_server_token(&self, action: &str) -> Result<()> {
        match self.0 {
            Scope::Server { .. } => Ok(()),
            Scope::Session(_) => {
                Err(Forbidden.with_message(format!("a session's own token cannot {action}")))
            }
        }
    }

    pub(crate) fn require_operator(&self, action: &str) -> Result<()> {
        match &self.0 {
            Scope::Server { name } if &**name == OPERATOR => Ok(()),
            _ => Err(Forbidden.with_message(format!("only the server's own token can {action}"))),
        }
    }

    pub fn require_write(&self) -> Result<()> {
        check_expiry(self.expires_at())?;
        if self.is_read_only() {
            return Err(Forbidden.with_message("this token is read-only"));
        }
        Ok(())
    }
}

pub(crate) struct Tokens {
    server: String,
    /// Caller names, by the SHA-256 of the API key or server token.
    names: HashMap<Vec<u8>, Arc<str>>,
    signer: Hmac<Sha256>,
}

impl Tokens {
    pub(crate) fn new(
        server: String,
        signing_key: &str,
        keys: &BTreeMap<String, KeyConfig>,
    ) -> Result<Self> {
        let mut names = HashMap::from([(Sha256::digest(&server).to_vec(), OPERATOR.into())]);
        for (name, key) in keys {
            let invalid = |cause| Invalid.with_message(format!("keys.{name}: {cause}"));
            // These names, and names with a space, identify other callers in the audit log.
            if [OPERATOR, "server", ""].contains(&name.as_str()) || name.contains(' ') {
                return Err(invalid(
                    "the name must not be empty, contain a space, or be operator or server",
                ));
            }
            let digest = hex::decode(&key.sha256)
                .ok()
                .filter(|digest| digest.len() == 32);
            if names
                .insert(
                    digest.ok_or_else(|| invalid("sha256 must be 64 hex digits"))?,
                    name.as_str().into(),
                )
                .is_some()
            {
                return Err(invalid("sha256 duplicates another key or the server token"));
            }
        }
        let signer =
            Hmac::new_from_slice(signing_key.as_bytes()).expect("HMAC accepts a key of any length");
        Ok(Self {
            server,
            names,
            signer,
        })
    }

    pub(crate) fn server_token(&self) -> &str {
        &self.server
    }

    pub(crate) fn issue(&self, grant: &Grant) -> String {
        let rights = if grant.read_only { "ro" } else { "rw" };
        let expiry = grant.expires_at.map_or(0, Timestamp::as_millisecond);
        let claims = format!("{}.{rights}.{expiry}", grant.session);
        format!("{claims}.{}", self.sign("token", &claims))
    }

    pub(crate) fn authenticate(&self, token: &str) -> Result<Caller> {
        // The lookup is by digest, so its timing reveals nothing about a token's prefix.
        if let Some(name) = self.names.get(&Sha256::digest(token)[..]) {
            return Ok(Caller(Scope::Server { name: name.clone() }));
        }
        let grant = self
            .parse_grant(token)
            .ok_or_else(|| Unauthorized.with_message("the token is not valid"))?;
        check_expiry(grant.expires_at)?;
        Ok(Caller(Scope::Session(Arc::new(grant))))
    }

    fn parse_grant(&self, token: &str) -> Option<Grant> {
        let (claims, signature) = token.rsplit_once('.')?;
        if !self.verify("token", claims, signature) {
            return None;
        }
        let (rest, expiry) = claims.rsplit_once('.')?;
        let (session, rights) = rest.rsplit_once('.')?;
        let expires_at = match expiry.parse().ok()? {
            0 => None,
            millisecond => Some(Timestamp::from_millisecond(millisecond).ok()?),
        };
        Some(Grant {
            session: session.to_owned(),
            read_only: rights != "rw",
            expires_at,
        })
    }

    /// Returns an HMAC of `text` that verifies only with the same `purpose`.
    pub(crate) fn sign(&self, purpose: &str, text: &str) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(self.compute_mac(purpose, text).finalize().into_bytes())
    }

    pub(crate) fn verify(&self, purpose: &str, text: &str, signature: &str) -> bool {
        let signature = BASE64_URL_SAFE_NO_PAD.decode(signature);
        signature.is_ok_and(|signature| {
            self.compute_mac(purpose, text)
                .verify_slice(&signature)
                .is_ok()
        })
    }

    fn compute_mac(&self, purpose: &str, text: &str) -> Hmac<Sha256> {
        self.signer
            .clone()
            .chain_update(purpose)
            .chain_update([0])
            .chain_update(text)
    }
}

fn check_expiry(expires_at: Option<Timestamp>) -> Result<()> {
    match expires_at {
        Some(at) if at <= Timestamp::now() => {
            Err(Unauthorized.with_message(format!("the token expired at {at}")))
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_modified_at_any_index_is_rejected() {
        let tokens = Tokens::new("server".into(), "key", &BTreeMap::new()).unwrap();
        let grant = Grant {
            session: "a1".into(),
            read_only: true,
            expires_at: None,
        };
        let token = tokens.issue(&grant);
        assert_eq!(tokens.authenticate(&token).unwrap().grant(), Some(&grant));
        for index in 0..token.len() {
            let mut forged = token.clone();
            forged.replace_range(
                index..=index,
                if &token[index..=index] == "w" {
                    "x"
                } else {
                    "w"
                },
            );
            assert!(tokens.authenticate(&forged).is_err(), "{forged}");
        }
        assert!(
            Tokens::new("server".into(), "other key", &BTreeMap::new())
                .unwrap()
                .authenticate(&token)
                .is_err()
        );
    }
}
