//! A session's status, as the API reports it. The doc comments are part of the OpenAPI document.

use cellblock_jail::Enforcement;
use cellblock_model::settings::{MEBIBYTE, Settings};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::session::Session;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum SessionStatus {
    Idle,
    Busy,
    Hibernated,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Session)]
pub struct SessionInfo {
    pub id: String,
    pub status: SessionStatus,
    #[schema(value_type = String, format = DateTime)]
    pub created_at: Timestamp,
    #[schema(value_type = String, format = DateTime)]
    pub last_active_at: Timestamp,
    /// When its processes end, unless a call comes first.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub hibernates_at: Option<Timestamp>,
    /// When it is deleted, unless a call comes first.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub expires_at: Option<Timestamp>,
    #[serde(flatten)]
    pub settings: Settings,
    /// `namespaces`, `gvisor` or `none`.
    pub isolation: String,
    /// The mechanism that holds each limit.
    #[schema(value_type = Object)]
    pub enforcement: Value,
    /// Null while it is hibernated.
    pub usage: Option<SessionUsage>,
}

#[derive(Serialize, ToSchema)]
pub struct SessionUsage {
    /// What the session adds to the template, checkpoints included.
    pub memory_mb: f64,
    /// CPU time since it last woke.
    pub cpu_s: f64,
    pub processes: u32,
}

impl SessionInfo {
    pub(super) fn collect(session: &Session) -> Self {
        let is_busy = session.kernels.is_busy();
        let live = session.state.get_live_jail();
        let usage = live
            .as_ref()
            .and_then(|live| live.jail.usage().ok())
            .map(|usage| SessionUsage {
                memory_mb: (usage.memory_bytes as f64 / MEBIBYTE as f64 * 10.0).round() / 10.0,
                cpu_s: usage.cpu_time.as_millis() as f64 / 1000.0,
                processes: usage.processes,
            });
        let Enforcement {
            memory,
            cpu,
            processes,
            ..
        } = session.runtime.jailer.enforcement();
        let disk = if live.is_some_and(|live| live.uses_tmpfs()) {
            "tmpfs"
        } else {
            "polled"
        };
        let state = session.state.lock();
        Self {
            id: session.id.clone(),
            status: match state.hibernated_at {
                _ if is_busy => SessionStatus::Busy,
                Some(_) => SessionStatus::Hibernated,
                None => SessionStatus::Idle,
            },
            created_at: session.created_at,
            last_active_at: state.last_active,
            hibernates_at: state.get_hibernation_time(),
            expires_at: state.get_expiry_time(),
            settings: Settings::clone(&state.settings),
            isolation: session.services.config.isolation.to_string(),
            enforcement: json!({"memory": memory, "cpu": cpu, "processes": processes, "disk": disk}),
            usage,
        }
    }
}
