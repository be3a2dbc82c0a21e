//! A session: a jail, its workspace, its virtualenv and its kernels, either live or hibernated.
//!
//! [`Session`] only holds the parts. Each part has one job, and each operation that spans several
//! parts is a module of functions. Nothing here checks a caller's rights: `handle` does.
//!
//! Locks are taken in this order: [`KernelSet`]'s exclusive lock, the kernels' guards,
//! [`JailSlot`]'s lock, [`RecordWriter`]'s lock, and last [`SessionState`].

mod activity;
pub(crate) mod changes;
pub(crate) mod copying;
pub(crate) mod creation;
pub(crate) mod deletion;
pub(crate) mod hibernation;
mod jail;
mod kernel_host;
mod kernels;
mod loading;
mod log;
pub(crate) mod packages;
mod reaper;
mod record;
mod registry;
mod services;
mod state;

use std::sync::Arc;

use cellblock_jail::Template;
use cellblock_kernel::execution::History;
use cellblock_model::settings::Settings;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

pub(crate) use self::activity::ActivityGuard;
use self::jail::JailSlot;
pub(crate) use self::jail::{open_storage, wake_session};
use self::kernels::KernelSet;
pub(crate) use self::kernels::{add_kernel, remove_kernel};
pub(crate) use self::loading::load_stored_sessions;
use self::log::SessionLog;
use self::record::RecordWriter;
pub(crate) use self::registry::{Registry, build_not_found_error};
pub(crate) use self::services::Services;
use self::state::{SessionState, State};
use crate::admission::SessionPermit;
use crate::command::CommandTable;
use crate::runtime::Runtime;
use crate::store::{SessionRecord, StateDirectory};

/// Per session. It is below a kernel's limit on frontends, so that a writer can always connect.
pub(crate) const MAX_READ_ONLY_FRONTENDS: usize = 48;

pub(crate) struct Session {
    pub(crate) services: Arc<Services>,
    pub(crate) runtime: Arc<Runtime>,
    pub(crate) id: String,
    /// The name of the API key that created the session.
    pub(crate) owner: String,
    pub(crate) created_at: Timestamp,
    directory: StateDirectory,
    /// `sys.argv[1:]` of a one-shot run.
    args: Vec<String>,
    pub(crate) state: SessionState,
    pub(crate) kernels: KernelSet,
    pub(crate) history: History,
    pub(crate) commands: Arc<CommandTable>,
    pub(crate) log: SessionLog,
    pub(crate) read_only_frontend_permits: Arc<Semaphore>,
    jail: JailSlot,
    /// Holds the memory that a new fork shares with its siblings, until its main kernel has started.
    staged_template: Mutex<Option<Arc<Template>>>,
    record: RecordWriter,
}

impl Session {
    /// Builds a session that has no kernels, and is not registered yet.
    fn new(
        services: &Arc<Services>,
        runtime: &Arc<Runtime>,
        record: SessionRecord,
        permit: SessionPermit,
        history: History,
        args: Vec<String>,
    ) -> Arc<Self> {
        let state = SessionState::new(
            record.id.clone(),
            State {
                settings: Arc::new(record.settings),
                adapters: Arc::new(record.adapters),
                live_jail: None,
                permit: Some(permit),
                live_permit: None,
                active_call_count: 0,
                last_active: record.last_active,
                hibernated_at: record.hibernated_at,
            },
        );
        Arc::new(Self {
            services: services.clone(),
            runtime: runtime.clone(),
            directory: services.store.get_session_directory(&record.id),
            log: SessionLog::new(services.audit.clone(), state.clone()),
            kernels: KernelSet::new(state.clone()),
            id: record.id,
            owner: record.owner,
            created_at: record.created_at,
            commands: Arc::default(),
            read_only_frontend_permits: Arc::new(Semaphore::new(MAX_READ_ONLY_FRONTENDS)),
            jail: JailSlot::default(),
            staged_template: Mutex::default(),
            record: RecordWriter::default(),
            state,
            history,
            args,
        })
    }

    /// Makes the session reachable by its id, and starts its idle and expiry timers.
    fn register(self: &Arc<Self>) {
        self.services.registry.insert(self);
        tokio::spawn(reaper::run_reaper(self.clone()));
    }

    pub(crate) fn get_settings(&self) -> Arc<Settings> {
        self.state.get_settings()
    }
}
