//! The sandbox lifecycle: timeout, pause, resume and kill.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{delete, post, put};
use cellblock_manager::{LimitsRequest, Seconds, SettingsRequest};
use serde::Deserialize;
use serde_json::Value;

use super::access::SelectedSandbox;
use super::error::{E2bBody, E2bError, E2bResult};
use super::sandbox::{DEFAULT_TIMEOUT, Sandbox, build_lifetime_settings};
use super::state::E2bState;
use crate::http::{JsonBody, Routes, RoutingKey};

pub(super) fn routes() -> Routes<E2bState> {
    Routes::keyed_by(RoutingKey::PathId)
        .route("/sandboxes/{id}", delete(kill_sandbox))
        .route("/sandboxes/{id}/timeout", post(set_timeout))
        .route("/sandboxes/{id}/paused-retention", put(set_retention))
        .route("/sandboxes/{id}/pause", post(pause_sandbox))
        .route("/sandboxes/{id}/connect", post(connect_sandbox))
        .route("/v2/sandboxes/{id}/connect", post(connect_sandbox))
}

async fn kill_sandbox(SelectedSandbox(sandbox): SelectedSandbox) -> E2bResult<StatusCode> {
    sandbox.session.delete().await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
struct TimeoutRequest {
    timeout: Seconds,
}

async fn set_timeout(
    State(e2b): State<E2bState>,
    SelectedSandbox(sandbox): SelectedSandbox,
    E2bBody(JsonBody(request)): E2bBody<JsonBody<TimeoutRequest>>,
) -> E2bResult<StatusCode> {
    if sandbox.is_paused() {
        return Err(E2bError::not_found("the sandbox is paused"));
    }
    let settings = build_lifetime_settings(&e2b.manager, &sandbox.options, request.timeout)?;
    sandbox.session.change_settings(settings).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RetentionRequest {
    paused_retention_seconds: Option<Seconds>,
}

async fn set_retention(
    SelectedSandbox(sandbox): SelectedSandbox,
    E2bBody(JsonBody(request)): E2bBody<JsonBody<RetentionRequest>>,
) -> E2bResult<StatusCode> {
    let retention_s = Some(request.paused_retention_seconds);
    let settings = SettingsRequest {
        retention_s,
        ..Default::default()
    };
    sandbox.session.change_settings(settings).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
struct PauseRequest {
    memory: Option<bool>,
}

async fn pause_sandbox(
    SelectedSandbox(sandbox): SelectedSandbox,
    E2bBody(JsonBody(request)): E2bBody<JsonBody<PauseRequest>>,
) -> E2bResult<StatusCode> {
    if sandbox.is_paused() {
        return Err(E2bError::new(
            StatusCode::CONFLICT,
            "the sandbox is already paused",
        ));
    }
    let session = sandbox.session.clone();
    let deadline = session.settings().deadline;
    let set_deadline = move |deadline| SettingsRequest {
        deadline: Some(deadline),
        ..Default::default()
    };
    // Clear the deadline first, or it could delete the sandbox during a slow save. Use a separate
    // task, so that a client disconnect cannot leave the sandbox running without a deadline.
    let pausing = tokio::spawn(async move {
        session.change_settings(set_deadline(None)).await?;
        let paused = async {
            if request.memory == Some(false) {
                restart_kernels(&sandbox).await?;
            }
            E2bResult::Ok(session.hibernate().await?)
        };
        let paused = paused.await;
        if paused.is_err() {
            session.change_settings(set_deadline(deadline)).await?;
        }
        paused
    });
    pausing
        .await
        .map_err(|error| E2bError::new(StatusCode::INTERNAL_SERVER_ERROR, error))??;
    Ok(StatusCode::NO_CONTENT)
}

async fn restart_kernels(Sandbox { session, .. }: &Sandbox) -> E2bResult<()> {
    for kernel in session.list_kernels() {
        session.get_kernel(Some(&kernel.id))?.restart().await?;
    }
    Ok(())
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ConnectRequest {
    timeout: Option<Seconds>,
    memory: Option<bool>,
    cpu_count: Option<f64>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
}

/// Resumes a paused sandbox. For a running one, it can extend the deadline but never shorten it.
async fn connect_sandbox(
    State(e2b): State<E2bState>,
    SelectedSandbox(sandbox): SelectedSandbox,
    E2bBody(JsonBody(request)): E2bBody<JsonBody<ConnectRequest>>,
) -> E2bResult<(StatusCode, Json<Value>)> {
    let Sandbox { session, options } = &sandbox;
    let mut settings = build_lifetime_settings(
        &e2b.manager,
        options,
        request.timeout.unwrap_or(DEFAULT_TIMEOUT),
    )?;
    if !sandbox.is_paused() {
        let deadlines = [session.settings().deadline, settings.deadline.flatten()];
        let [current, requested] = deadlines.map(|deadline| deadline.map(|deadline| deadline.at));
        if requested > current {
            session.change_settings(settings).await?;
        }
        return Ok((StatusCode::OK, Json(e2b.connect_sandbox(&sandbox)?)));
    }
    settings.limits = Some(LimitsRequest {
        cpus: request.cpu_count,
        memory_mb: request.memory_mb,
        ..Default::default()
    });
    session.change_settings(settings).await?;
    if request.memory == Some(false) {
        restart_kernels(&sandbox).await?;
    }
    Ok((StatusCode::CREATED, Json(e2b.connect_sandbox(&sandbox)?)))
}
