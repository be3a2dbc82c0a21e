//! Creates sandboxes: empty, from a snapshot, or as forks.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::post;
use cellblock_manager::{
    Caller, LimitsRequest, Manager, Metadata, Network, Origin, SandboxOptions, Seconds,
    SessionHandle, SettingsRequest,
};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::access::{ApiKey, SelectedSandbox};
use super::error::{E2bBody, E2bError, E2bResult};
use super::sandbox::{DEFAULT_TIMEOUT, Sandbox, build_lifetime_settings};
use super::state::E2bState;
use crate::http::{
    BodyKeys, JsonBody, NameKind, Routes, RoutingKey, get_header, parse_routing_fields,
};

/// E2B's built-in templates, which all map to Cellblock's environment.
const STOCK_TEMPLATES: [&str; 3] = ["base", "code-interpreter-v1", "code-interpreter"];
const IDEMPOTENCY_KEY_HEADER: &str = "idempotency-key";
const ALL_TRAFFIC: &str = "0.0.0.0/0";

pub(super) fn routes() -> Routes<E2bState> {
    Routes::keyed_by(RoutingKey::Body(extract_routing_keys))
        .route("/sandboxes", post(create_sandbox))
        .route("/v2/sandboxes", post(create_sandbox))
        .merge(
            Routes::keyed_by(RoutingKey::PathId).route("/sandboxes/{id}/fork", post(fork_sandbox)),
        )
}

fn extract_routing_keys(headers: &HeaderMap, body: &[u8]) -> BodyKeys {
    let NewSandbox { template, .. } = parse_routing_fields(body);
    let idempotency_key = get_header(headers, IDEMPOTENCY_KEY_HEADER).map(str::to_owned);
    BodyKeys::for_session(None)
        .with_name(NameKind::CreationKey, idempotency_key)
        .with_name(
            NameKind::Snapshot,
            template.filter(|name| !is_stock_template(name)),
        )
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NewSandbox {
    #[serde(rename = "templateID")]
    template: Option<String>,
    timeout: Option<Seconds>,
    cpu_count: Option<f64>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
    auto_pause: bool,
    auto_pause_memory: Option<bool>,
    auto_resume: AutoResume,
    paused_retention_seconds: Option<Seconds>,
    metadata: Metadata,
    env_vars: BTreeMap<String, String>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: NetworkRequest,
    mcp: Value,
    iam: Value,
    volume_mounts: Value,
}

#[derive(Default, Deserialize)]
struct AutoResume {
    enabled: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NetworkRequest {
    allow_out: Vec<String>,
    deny_out: Vec<String>,
    #[serde(flatten)]
    other_options: Map<String, Value>,
}

impl NewSandbox {
    fn check_supported(&self) -> E2bResult<()> {
        let features = [
            ("mcp", &self.mcp),
            ("iam", &self.iam),
            ("volumeMounts", &self.volume_mounts),
        ];
        let network = self
            .network
            .other_options
            .iter()
            .map(|(name, value)| (name.as_str(), value));
        let is_requested =
            |value: &Value| ![json!(null), json!(false), json!([]), json!({})].contains(value);
        if let Some((name, _)) = features
            .into_iter()
            .chain(network)
            .find(|(_, value)| is_requested(value))
        {
            return Err(E2bError::unsupported(format!(
                "the sandbox option {name:.64}"
            )));
        }
        if self.auto_pause_memory == Some(false) {
            return Err(E2bError::unsupported(
                "a pause at the timeout that keeps only the files",
            ));
        }
        Ok(())
    }

    /// A session's network is deny-by-default, so `deny_out` needs no translation.
    fn limit_network(&self, settings: &mut SettingsRequest) -> E2bResult<()> {
        let NetworkRequest {
            allow_out,
            deny_out,
            ..
        } = &self.network;
        let is_offline = self.allow_internet_access == Some(false)
            || deny_out.iter().any(|rule| rule == ALL_TRAFFIC);
        if is_offline || !allow_out.is_empty() || !deny_out.is_empty() {
            let network = Network::deserialize(json!({"allow_hosts": allow_out}));
            settings.network =
                Some(network.map_err(|cause| E2bError::invalid(format!("allowOut: {cause}")))?);
        }
        if is_offline && !allow_out.iter().any(|rule| rule == "pypi.org") {
            settings.package_relay = Some(false);
        }
        Ok(())
    }
}

async fn create_sandbox(
    State(e2b): State<E2bState>,
    ApiKey(caller): ApiKey,
    headers: HeaderMap,
    E2bBody(JsonBody(request)): E2bBody<JsonBody<NewSandbox>>,
) -> E2bResult<(StatusCode, Json<Value>)> {
    let sandbox = match get_header(&headers, IDEMPOTENCY_KEY_HEADER) {
        None => start_sandbox(&e2b.manager, &caller, request, None).await?,
        Some(key) => {
            let key = sign_idempotency_key(&e2b.manager, &caller, key);
            let _guard = e2b.creation_lock.lock().await;
            match find_by_signed_key(&e2b.manager, &caller, &key) {
                Some(existing) => existing,
                None => start_sandbox(&e2b.manager, &caller, request, Some(key)).await?,
            }
        }
    };
    Ok((StatusCode::CREATED, Json(e2b.connect_sandbox(&sandbox)?)))
}

/// The HMAC has a fixed length, and scopes the key to its caller.
fn sign_idempotency_key(manager: &Manager, caller: &Caller, key: &str) -> String {
    manager.sign("e2b creation", &format!("{}\n{key}", caller.name()))
}

fn find_by_signed_key(manager: &Manager, caller: &Caller, signed_key: &str) -> Option<Sandbox> {
    Sandbox::list(manager, caller, &Metadata::new())
        .find(|sandbox| sandbox.options.idempotency_key.as_deref() == Some(signed_key))
}

pub(crate) fn find_session_by_idempotency_key(
    manager: &Manager,
    caller: &Caller,
    key: &str,
) -> Option<SessionHandle> {
    find_by_signed_key(manager, caller, &sign_idempotency_key(manager, caller, key))
        .map(|sandbox| sandbox.session)
}

async fn start_sandbox(
    manager: &Manager,
    caller: &Caller,
    request: NewSandbox,
    idempotency_key: Option<String>,
) -> E2bResult<Sandbox> {
    request.check_supported()?;
    let options = SandboxOptions {
        template: request
            .template
            .clone()
            .unwrap_or_else(|| STOCK_TEMPLATES[0].into()),
        timeout: request.timeout.unwrap_or(DEFAULT_TIMEOUT),
        auto_pause: request.auto_pause,
        auto_resume: request.auto_resume.enabled,
        idempotency_key,
        shells: BTreeMap::new(),
    };
    let mut settings = build_lifetime_settings(manager, &options, options.timeout)?;
    request.limit_network(&mut settings)?;
    settings.snapshot = find_snapshot(manager, caller, &options.template)?;
    settings.limits = Some(LimitsRequest {
        cpus: request.cpu_count,
        memory_mb: request.memory_mb,
        ..Default::default()
    });
    settings.retention_s = request.paused_retention_seconds.map(Some);
    settings.env = Some(request.env_vars);
    settings.metadata = Some(request.metadata);
    let origin = Origin::E2b(options.clone());
    let session = manager
        .create_with_origin(caller, settings, origin)
        .await?
        .session;
    Ok(Sandbox { session, options })
}

fn find_snapshot(manager: &Manager, caller: &Caller, template: &str) -> E2bResult<Option<String>> {
    if is_stock_template(template) {
        return Ok(None);
    }
    let snapshot = manager.get_snapshot(caller, template).map_err(|_| {
        E2bError::not_found(format!(
            "template \"{template:.100}\" not found: Cellblock does not support custom templates. \
             Leave the template out, or name a snapshot"
        ))
    })?;
    Ok(Some(snapshot.id))
}

#[derive(Deserialize)]
struct ForkRequest {
    timeout: Option<Seconds>,
    count: Option<usize>,
}

async fn fork_sandbox(
    State(e2b): State<E2bState>,
    SelectedSandbox(parent): SelectedSandbox,
    E2bBody(JsonBody(request)): E2bBody<JsonBody<ForkRequest>>,
) -> E2bResult<(StatusCode, Json<Vec<Value>>)> {
    let timeout = request.timeout.unwrap_or(DEFAULT_TIMEOUT);
    let options = SandboxOptions {
        timeout,
        idempotency_key: None,
        ..parent.options
    };
    // Validate `timeout` before creating any fork.
    build_lifetime_settings(&e2b.manager, &options, timeout)?;
    let (count, origin) = (request.count.unwrap_or(1), Origin::E2b(options.clone()));
    let (sessions, _) = parent.session.fork_with_origin(count, origin).await?;
    let mut forks = Vec::new();
    for session in sessions {
        let settings = build_lifetime_settings(&e2b.manager, &options, timeout)?;
        session.change_settings(settings).await?;
        let fork = Sandbox {
            session,
            options: options.clone(),
        };
        forks.push(json!({"sandbox": e2b.connect_sandbox(&fork)?}));
    }
    Ok((StatusCode::CREATED, Json(forks)))
}

/// Whether `name` denotes an empty sandbox instead of a snapshot.
fn is_stock_template(name: &str) -> bool {
    STOCK_TEMPLATES.contains(&name)
}
