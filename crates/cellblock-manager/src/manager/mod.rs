//! The crate's entry point: startup and shutdown, authentication, and creating and finding sessions.

mod one_shot;
mod shutdown;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cellblock_kernel::connection::{KernelSpec, Loss};
use cellblock_model::settings::{AdapterState, Metadata, Origin, SettingsRequest};
use cellblock_model::tasks::{run_blocking, run_detached};
use cellblock_model::{AuditEvent, ErrorKind, Result};
use prometheus_client::registry::Metric;
use serde_json::json;
use tokio::time::timeout;

pub use self::one_shot::{OneShot, OneShotReport};
use crate::access::{Caller, Credentials, Tokens};
use crate::admission::Admission;
use crate::audit::{AuditEntry, AuditLog};
use crate::config::{Config, DefaultSettings};
use crate::handle::SessionHandle;
use crate::metrics::{Gauges, Metrics};
use crate::precheck::Precheck;
use crate::runtime::{Runtime, SharedResources};
use crate::session::creation::{NewSession, create_empty_session, create_from_snapshot};
use crate::session::{Registry, Services, Session, build_not_found_error, load_stored_sessions};
use crate::store::{Snapshot, SnapshotInfo, Store};

#[derive(Clone)]
pub struct Manager {
    services: Arc<Services>,
    runtime: Arc<Runtime>,
    has_shut_down: Arc<AtomicBool>,
}

pub struct Created {
    pub session: SessionHandle,
    /// The variables of the snapshot that could not be restored.
    pub skipped: Vec<Loss>,
}

#[derive(Default)]
pub struct ShutdownReport {
    /// How many sessions' variables or records could not be written. Each failure is logged.
    pub unsaved_session_count: usize,
}

impl Manager {
    /// Returns after one session has started. The configuration is validated first, so that a
    /// mistake in it does not cost an environment build.
    pub async fn start(config: Config, credentials: Credentials) -> Result<Self> {
        let defaults = DefaultSettings::resolve(&config)?;
        config.check_host_access()?;
        let precheck = Precheck::new(&config.precheck)?;
        let config = Arc::new(config);
        let store = Arc::new(Store::open(&config)?);
        let token = credentials
            .token
            .map_or_else(|| store.load_server_token(), Ok)?;
        let signing_key = credentials
            .signing_key
            .map_or_else(|| store.load_signing_key(), Ok)?;
        let tokens = Tokens::new(token, &signing_key, &config.keys)?;
        let metrics = Arc::new(Metrics::default());
        let audit = Arc::new(AuditLog::open(
            &config.audit,
            store.get_default_audit_path(),
            metrics.clone(),
        )?);
        let resources = Arc::new(SharedResources::new(config.clone(), store.clone())?);
        // This deletes directories that have no record, so it must precede the pool's first session.
        let records = store.load_sessions()?;

        let runtime = Arc::new(
            Runtime::start(resources, &config.environment, defaults.settings.clone()).await?,
        );
        let registry = Arc::new(Registry::new(store.load_expired_ids()));
        let measured_registry = registry.clone();
        let admission = Admission::new(&config, store.disk.clone(), move || {
            measured_registry.measure_memory()
        });
        let services = Arc::new(Services {
            config,
            defaults,
            store,
            tokens,
            precheck,
            admission,
            audit,
            metrics,
            registry,
        });
        load_stored_sessions(&services, &runtime, records);
        Ok(Self {
            services,
            runtime,
            has_shut_down: Arc::default(),
        })
    }

    /// Rejects new work, and waits up to `drain_s` for the accepted cells to finish.
    pub async fn drain(&self) {
        self.services.admission.close();
        let waiting = shutdown::wait_until_idle(self.services.registry.list_all());
        let _ = timeout(self.config().drain_s.duration(), waiting).await;
    }

    /// Interrupts the running cells, hibernates every session, and terminates every process.
    pub async fn shut_down(&self) -> ShutdownReport {
        if self.has_shut_down.swap(true, Ordering::Relaxed) {
            return ShutdownReport::default();
        }
        self.services.admission.close();
        self.runtime.pool.close();
        self.services.store.disk.release_reserve();
        let unsaved_session_count =
            shutdown::hibernate_all(self.services.registry.list_all()).await;
        self.runtime.shut_down().await;
        ShutdownReport {
            unsaved_session_count,
        }
    }

    /// Fails once the server has begun to shut down.
    pub fn check_ready(&self) -> Result<()> {
        self.services.admission.check_open()
    }

    /// Fails unless the server could admit one more session.
    pub fn check_capacity(&self) -> Result<()> {
        self.services
            .admission
            .admit_new_session(Caller::operator().name())
            .map(drop)
    }

    /// Generates an id that a cluster routes to this server.
    pub fn generate_id(&self) -> String {
        self.services.store.generate_id()
    }

    pub fn has_cgroups(&self) -> bool {
        self.runtime.jailer.enforcement().cpu.is_cgroup()
    }

    pub fn config(&self) -> &Config {
        &self.services.config
    }

    /// The host path of the base environment's packages. No session can modify them.
    pub fn site_packages(&self) -> PathBuf {
        let environment = &self.runtime.environment;
        environment.virtualenv.join(&environment.site_packages)
    }

    pub fn kernel_specs(&self) -> &BTreeMap<String, KernelSpec> {
        self.runtime.get_kernel_specs()
    }

    pub fn default_kernel(&self) -> &str {
        &self.services.defaults.settings.kernel
    }

    pub fn server_token(&self) -> &str {
        self.services.tokens.server_token()
    }

    pub fn authenticate(&self, token: &str) -> Result<Caller> {
        self.services.tokens.authenticate(token)
    }

    /// Returns an HMAC of `text` that verifies only with the same `purpose`.
    pub fn sign(&self, purpose: &str, text: &str) -> String {
        self.services.tokens.sign(&qualify_purpose(purpose), text)
    }

    pub fn verify(&self, purpose: &str, text: &str, signature: &str) -> bool {
        self.services
            .tokens
            .verify(&qualify_purpose(purpose), text, signature)
    }

    pub async fn create_session(
        &self,
        caller: &Caller,
        request: SettingsRequest,
    ) -> Result<Created> {
        self.create_with_origin(caller, request, Origin::Native)
            .await
    }

    pub async fn create_with_origin(
        &self,
        caller: &Caller,
        request: SettingsRequest,
        origin: Origin,
    ) -> Result<Created> {
        let (manager, caller) = (self.clone(), caller.clone());
        run_detached(async move {
            manager
                .create_session_with_args(&caller, request, origin, Vec::new())
                .await
        })
        .await
    }

    /// Creates a session, runs one cell in it, and deletes it.
    pub async fn run_one_shot(&self, caller: &Caller, run: OneShot) -> Result<OneShotReport> {
        run_detached(one_shot::run_one_shot(self.clone(), caller.clone(), run)).await
    }

    /// This future must not be cancelled.
    async fn create_session_with_args(
        &self,
        caller: &Caller,
        mut request: SettingsRequest,
        origin: Origin,
        args: Vec<String>,
    ) -> Result<Created> {
        caller.require_server_token("create sessions")?;
        AdapterState::from(origin.clone()).check_size()?;
        let new = NewSession {
            services: &self.services,
            runtime: &self.runtime,
            owner: caller.name(),
            origin,
            args,
        };
        let (session, skipped) = match request.snapshot.take() {
            None => (
                create_empty_session(new, caller, request).await?,
                Vec::new(),
            ),
            Some(key) => {
                let snapshot = self.find_snapshot(caller, &key)?;
                create_from_snapshot(new, caller, &snapshot, request).await?
            }
        };
        Ok(Created {
            session: SessionHandle::new(session, caller),
            skipped,
        })
    }

    /// Another key's session is reported as not found.
    pub fn get_session(&self, caller: &Caller, id: &str) -> Result<SessionHandle> {
        if caller.session().is_some_and(|own_id| own_id != id) {
            return Err(ErrorKind::Forbidden.with_message("this token opens another session"));
        }
        let session = self.services.registry.get(id)?;
        match caller.can_access(id, &session.owner) {
            true => Ok(SessionHandle::new(session, caller)),
            false => Err(build_not_found_error(id)),
        }
    }

    /// The caller's sessions whose metadata includes `labels`, oldest first.
    /// `after` is the [`SessionHandle::cursor`] of the last one on the previous page.
    pub fn list_sessions(
        &self,
        caller: &Caller,
        labels: &Metadata,
        after: Option<&str>,
        limit: usize,
    ) -> Vec<SessionHandle> {
        let is_match = |session: &Session| {
            caller.can_access(&session.id, &session.owner)
                && labels
                    .iter()
                    .all(|(key, value)| session.get_settings().metadata.get(key) == Some(value))
        };
        let page = self.services.registry.list_page(after, limit, is_match);
        page.into_iter()
            .map(|session| SessionHandle::new(session, caller))
            .collect()
    }

    /// Oldest first.
    pub fn list_snapshots(&self, caller: &Caller) -> Result<Vec<SnapshotInfo>> {
        let snapshots = self
            .services
            .store
            .snapshots
            .list(build_snapshot_filter(caller)?);
        Ok(snapshots
            .iter()
            .map(|snapshot| snapshot.record.info.clone())
            .collect())
    }

    /// Returns the snapshot whose id is `key`, or else the newest whose name is `key`.
    pub fn get_snapshot(&self, caller: &Caller, key: &str) -> Result<SnapshotInfo> {
        Ok(self.find_snapshot(caller, key)?.record.info.clone())
    }

    pub async fn delete_snapshot(&self, caller: &Caller, key: &str) -> Result<()> {
        let (store, snapshot) = (
            self.services.store.clone(),
            self.find_snapshot(caller, key)?,
        );
        self.services.audit.record(AuditEntry {
            event: AuditEvent::SnapshotDeleted,
            caller: caller.name(),
            session: None,
            details: &json!({"snapshot": snapshot.record.info.id}),
        });
        run_detached(async move { store.snapshots.delete(&snapshot).await }).await;
        Ok(())
    }

    fn find_snapshot(&self, caller: &Caller, key: &str) -> Result<Arc<Snapshot>> {
        self.services
            .store
            .snapshots
            .find(key, build_snapshot_filter(caller)?)
    }

    /// Adds a metric of a higher layer to the output of [`Self::export_metrics`].
    pub fn register_metric(&self, name: &str, help: &str, metric: impl Metric) {
        self.services.metrics.register(name, help, metric);
    }

    /// The metrics cover every key's sessions, so only the operator may read them.
    pub async fn export_metrics(&self, caller: &Caller) -> Result<String> {
        caller.require_operator("read metrics")?;
        let (services, pooled_count) = (self.services.clone(), self.runtime.pool.count_ready());
        let export = move || {
            let sessions = services.registry.list_all();
            let live: Vec<_> = sessions
                .iter()
                .filter(|session| session.state.get_live_jail().is_some())
                .collect();
            let busy_count = live
                .iter()
                .filter(|session| session.kernels.is_busy())
                .count();
            services.metrics.export(Gauges {
                busy_count,
                idle_count: live.len() - busy_count,
                hibernated_count: sessions.len() - live.len(),
                pooled_count,
                memory_bytes: services.registry.measure_memory(),
            })
        };
        Ok(run_blocking(export).await)
    }
}

/// Separates the adapters' signatures from those of session tokens. The prefix is HMAC input:
/// changing it would invalidate issued links and stored notebook bindings.
fn qualify_purpose(purpose: &str) -> String {
    format!("door {purpose}")
}

/// Returns a predicate on a snapshot's owner.
fn build_snapshot_filter(caller: &Caller) -> Result<impl Fn(&str) -> bool> {
    caller.require_server_token("use snapshots")?;
    Ok(|owner: &str| caller.can_access("", owner))
}
