//! Presents a session as an E2B sandbox.
//!
//! A running sandbox has a deadline. A paused one has none, and is hibernated. Resuming only sets
//! a deadline: the next call that needs a process wakes the session.

use std::collections::BTreeMap;

use cellblock_manager::{
    Caller, Deadline, DeadlineAction, Manager, Metadata, Origin, SandboxOptions, Seconds,
    SessionHandle, SessionInfo, SessionStatus, SettingsRequest,
};
use futures_util::FutureExt;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::error::{E2bError, E2bResult};

pub(super) const DEFAULT_TIMEOUT: Seconds = Seconds::from_secs(300);
/// The SDK enables features according to this version of E2B's daemon.
const DAEMON_VERSION: &str = "0.6.4";
/// The SDK's `get_host` uses this without a request, so the name serves as the error message.
const DOMAIN: &str = "cellblock-has-no-public-ports.invalid";

/// Builds the settings that keep a sandbox running for `timeout` from now.
pub(super) fn build_lifetime_settings(
    manager: &Manager,
    options: &SandboxOptions,
    timeout: Seconds,
) -> E2bResult<SettingsRequest> {
    let ceiling = manager.config().ceilings.idle_timeout_s;
    if timeout > ceiling {
        return Err(E2bError::invalid(format!(
            "timeout is {timeout}; this server's ceiling is {ceiling}"
        )));
    }
    let then = match options.auto_pause {
        true => DeadlineAction::Hibernate,
        false => DeadlineAction::Delete,
    };
    let at = Timestamp::now() + timeout.duration();
    Ok(SettingsRequest {
        deadline: Some(Some(Deadline { at, then })),
        // The deadline always precedes the idle timeout, so hibernation never kills a background
        // command early.
        idle_timeout_s: Some(ceiling),
        ..Default::default()
    })
}

#[derive(Clone)]
pub(super) struct Sandbox {
    pub(super) session: SessionHandle,
    pub(super) options: SandboxOptions,
}

impl Sandbox {
    /// Returns `None` for a session that another API created, so that E2B clients cannot list or
    /// kill it.
    pub(super) fn from_session(session: SessionHandle) -> Option<Self> {
        let Origin::E2b(options) = session.adapter_state().origin.clone() else {
            return None;
        };
        Some(Self { session, options })
    }

    pub(super) fn open(manager: &Manager, caller: &Caller, id: &str) -> E2bResult<Self> {
        Self::from_session(manager.get_session(caller, id)?).ok_or_else(|| {
            E2bError::not_found(format!("session {id} was not created as a sandbox"))
        })
    }

    /// Lists the sandboxes whose metadata includes `labels`, oldest first.
    pub(super) fn list(
        manager: &Manager,
        caller: &Caller,
        labels: &Metadata,
    ) -> impl Iterator<Item = Self> + use<> {
        let sessions = manager.list_sessions(caller, labels, None, usize::MAX);
        sessions.into_iter().filter_map(Self::from_session)
    }

    pub(super) fn is_paused(&self) -> bool {
        self.session.settings().deadline.is_none()
            && self.session.get_info().status == SessionStatus::Hibernated
    }

    pub(super) fn is_killed(&self) -> bool {
        self.session.wait_until_deleted().now_or_never().is_some()
    }

    pub(super) fn issue_token(&self) -> E2bResult<String> {
        let read_only = self.session.caller().is_read_only();
        Ok(self.session.issue_token(read_only, None)?.token)
    }

    /// Returns E2B's standard environment variables, merged with `overrides`.
    pub(super) fn build_env(
        &self,
        overrides: Option<BTreeMap<String, String>>,
    ) -> BTreeMap<String, String> {
        let standard = [
            ("E2B_SANDBOX", "true"),
            ("E2B_SANDBOX_ID", self.session.id()),
            ("E2B_TEMPLATE_ID", &self.options.template),
        ];
        let standard = standard.map(|(name, value)| (name.to_owned(), value.to_owned()));
        standard
            .into_iter()
            .chain(overrides.into_iter().flatten())
            .collect()
    }

    /// Returns the id and tokens with which the SDK calls the sandbox and signs URLs.
    pub(super) fn describe_connection(&self) -> E2bResult<Value> {
        let token = self.issue_token()?;
        Ok(json!({
            "sandboxID": self.session.id(),
            "templateID": self.options.template,
            "clientID": "cellblock",
            "envdVersion": DAEMON_VERSION,
            "envdAccessToken": token,
            "trafficAccessToken": token,
            "domain": DOMAIN,
        }))
    }

    pub(super) fn describe(&self) -> Value {
        let SessionInfo {
            id,
            created_at,
            last_active_at,
            hibernates_at,
            expires_at,
            settings,
            ..
        } = self.session.get_info();
        let (options, paused) = (&self.options, self.is_paused());
        let end = settings
            .deadline
            .map(|deadline| deadline.at)
            .or(hibernates_at);
        json!({
            "sandboxID": id,
            "templateID": options.template,
            "alias": options.template,
            "clientID": "cellblock",
            "envdVersion": DAEMON_VERSION,
            "domain": DOMAIN,
            "state": if paused { "paused" } else { "running" },
            "startedAt": created_at,
            "endAt": end.unwrap_or(last_active_at),
            "cpuCount": settings.limits.cpus.ceil() as u64,
            "memoryMB": settings.limits.memory_mb,
            "diskSizeMB": settings.limits.disk_mb,
            "metadata": settings.metadata,
            "pausedRetentionSeconds": settings.retention_s,
            "expiresAt": expires_at.filter(|_| paused),
            "allowInternetAccess": false,
            "network": {"allowOut": settings.network.allow_hosts, "allowPublicTraffic": false},
            "lifecycle": {
                "onTimeout": if options.auto_pause { "pause" } else { "kill" },
                "autoResume": options.auto_resume,
            },
        })
    }
}
