//! A session's running jail, and the server-side tasks that last as long as it does.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use cellblock_environment::Environment;
use cellblock_jail::{Isolation, Jail, JailSpec, Jailer, Mount, ResumeSpec};
use cellblock_kernel::connection::CheckpointProcesses;
use cellblock_model::settings::{Limits, MEBIBYTE, Settings};
use cellblock_model::{ErrorKind, Result};
use cellblock_relay::Egress;
use cellblock_workspace::{DiskGuard, DiskWatch, Storage, Tracker, compute_inode_quota};
use futures_util::FutureExt;
use rustix::io::Errno;
use tokio::sync::{Mutex, watch};
use tokio::task::JoinSet;

use super::SharedResources;
use super::network::serve_network;
use super::process::build_base_env;
use crate::config::Config;
use crate::store::StateDirectory;

pub(crate) struct LiveJail {
    pub(crate) jail: Arc<Jail>,
    pub(crate) storage: Arc<Storage>,
    /// The runtime's own, or an earlier one that the session's images need.
    pub(crate) environment: Arc<Environment>,
    pub(super) config: Arc<Config>,
    /// Changes to a description of the violation each time that the session exceeds its disk quota.
    pub(crate) quota_violations: watch::Receiver<String>,
    pub(super) file_tracker: Tracker,
    /// `None` if the files are on a tmpfs, whose size is the quota.
    pub(super) disk_watch: Option<Arc<DiskWatch>>,
    pub(super) started_at: Instant,
    pub(super) checkpoint_processes: CheckpointProcesses,
    network_env: BTreeMap<String, String>,
    applied_limits: Mutex<AppliedLimits>,
    _tasks: JoinSet<()>,
}

struct AppliedLimits {
    limits: Limits,
    /// The bytes that each kernel's checkpoints may use above the memory limit, by kernel id.
    allowances: HashMap<String, u64>,
}

impl LiveJail {
    pub(super) async fn start(
        resources: &SharedResources,
        jailer: &Jailer,
        directory: &StateDirectory,
        settings: &Settings,
        environment: Arc<Environment>,
        resume: ResumeSpec,
    ) -> Result<Self> {
        let config = &resources.config;
        let disk_bytes = settings.limits.disk_mb * MEBIBYTE;
        // Files that were copied from a snapshot are already on disk.
        let uses_tmpfs = settings.keeps_files_in_memory()
            && config.isolation != Isolation::None
            && !directory.has_storage();
        directory.create()?;
        let allow_hosts = &settings.network.allow_hosts;
        let egress = (!allow_hosts.is_empty())
            .then(|| Egress::new(allow_hosts.clone(), config.network.private_ranges.clone()));
        let named_forwards = egress
            .iter()
            .flat_map(Egress::plan_forwards)
            .filter(|forward| forward.has_host_name());
        let spec = JailSpec {
            directory: directory.as_path().to_owned(),
            storage: match uses_tmpfs {
                true => cellblock_jail::Storage::Memory {
                    bytes: disk_bytes,
                    inodes: compute_inode_quota(disk_bytes),
                },
                false => cellblock_jail::Storage::Disk,
            },
            limits: build_jail_limits(settings.limits, 0),
            datasets: settings
                .datasets
                .iter()
                .map(|name| build_dataset_mount(config, name))
                .collect::<Result<_>>()?,
            hosts: named_forwards
                .map(|forward| (forward.host, *forward.address.ip()))
                .collect(),
        };
        let jail = Arc::new(jailer.create_for_resume(spec, resume).await?);

        let storage = Storage::open(jail.storage().clone(), config.get_file_owner())?;
        storage.set_quota(disk_bytes);
        let disk_watch = (!uses_tmpfs).then(|| watch_disk(&resources.store.disk, &jail, &storage));
        if let Some(disk_watch) = &disk_watch {
            // The first measurement is tolerated, so that a session which wakes above its quota can delete files.
            disk_watch.check().await;
        }
        let mut tasks = JoinSet::new();
        let (violation_sender, quota_violations) = watch::channel(String::new());
        tasks.spawn(publish_quota_violations(
            disk_watch.clone(),
            violation_sender,
        ));
        let package_index = resources
            .package_index
            .clone()
            .filter(|_| settings.package_relay);
        let network_env = serve_network(&jail, package_index, egress, &mut tasks).await?;
        Ok(Self {
            file_tracker: resources.file_watcher.track(&storage).await,
            applied_limits: Mutex::new(AppliedLimits {
                limits: settings.limits,
                allowances: HashMap::new(),
            }),
            checkpoint_processes: Default::default(),
            started_at: Instant::now(),
            _tasks: tasks,
            config: config.clone(),
            environment,
            jail,
            storage,
            disk_watch,
            quota_violations,
            network_env,
        })
    }

    pub(crate) fn uses_tmpfs(&self) -> bool {
        self.disk_watch.is_none()
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.jail.wait_until_terminated().now_or_never().is_some()
    }

    /// The variables that this session adds to the template's environment.
    pub(super) fn build_session_env(&self, settings: &Settings) -> BTreeMap<String, String> {
        let variables = self
            .network_env
            .iter()
            .chain(&settings.env)
            .chain(settings.secrets.variables());
        variables
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect()
    }

    /// The complete environment of a process that is spawned rather than forked.
    pub(crate) fn build_full_env(&self, settings: &Settings) -> BTreeMap<String, String> {
        let mut env = build_base_env(self.jail.paths());
        env.extend(self.build_session_env(settings));
        env
    }

    /// On an error, the previous limits stay in force.
    pub(crate) async fn set_limits(&self, limits: Limits) -> Result<()> {
        let mut applied = self.applied_limits.lock().await;
        if applied.limits == limits {
            return Ok(());
        }
        let allowance = applied.allowances.values().sum();
        if let Err(error) = self
            .jail
            .set_limits(build_jail_limits(limits, allowance))
            .await
        {
            // The limits are written one at a time, so some may have changed.
            let _ = self
                .jail
                .set_limits(build_jail_limits(applied.limits, allowance))
                .await;
            return Err(error.into());
        }
        self.storage.set_quota(limits.disk_mb * MEBIBYTE);
        applied.limits = limits;
        Ok(())
    }

    /// Raises the memory limit by `bytes` for the checkpoints of `kernel_id`.
    pub(super) async fn update_allowance(&self, kernel_id: &str, bytes: u64) {
        let mut applied = self.applied_limits.lock().await;
        applied.allowances.insert(kernel_id.to_owned(), bytes);
        applied.allowances.retain(|_, bytes| *bytes > 0);
        let limits = build_jail_limits(applied.limits, applied.allowances.values().sum());
        if let Err(error) = self.jail.set_limits(limits).await
            && !matches!(error, cellblock_jail::Error::JailTerminated)
            // The cgroup of a session that is being deleted may already have been removed.
            && error.errno() != Some(Errno::NOENT.raw_os_error())
        {
            tracing::warn!(%error, "cannot adjust the memory limit for a checkpoint");
        }
    }
}

/// The checkpoint allowance at most doubles the memory limit.
fn build_jail_limits(limits: Limits, allowance_bytes: u64) -> cellblock_jail::Limits {
    let memory_bytes = limits.memory_mb * MEBIBYTE;
    cellblock_jail::Limits {
        memory_bytes: memory_bytes + allowance_bytes.min(memory_bytes),
        cpus: limits.cpus,
        processes: limits.processes,
        file_bytes: limits.disk_mb * MEBIBYTE,
    }
}

fn build_dataset_mount(config: &Config, name: &str) -> Result<Mount> {
    match config.datasets.get(name) {
        Some(source) => Ok(Mount {
            source: source.clone(),
            target: Path::new("/data").join(name),
        }),
        None => Err(ErrorKind::Conflict
            .with_message(format!("this server no longer offers the dataset {name:?}"))),
    }
}

fn watch_disk(disk: &DiskGuard, jail: &Arc<Jail>, storage: &Arc<Storage>) -> Arc<DiskWatch> {
    let jail = Arc::downgrade(jail);
    let measure_unlinked_bytes = move || {
        let jail = jail.upgrade();
        async move {
            match jail {
                Some(jail) => jail.unlinked_bytes().await,
                None => 0,
            }
        }
        .boxed()
    };
    Arc::new(disk.watch(storage.clone(), measure_unlinked_bytes))
}

async fn publish_quota_violations(
    disk_watch: Option<Arc<DiskWatch>>,
    sender: watch::Sender<String>,
) {
    let Some(disk_watch) = disk_watch else {
        return sender.closed().await;
    };
    loop {
        sender.send_replace(disk_watch.wait_for_violation().await.to_string());
    }
}
