//! The data directory. No other module knows its layout or the format of its records.
//!
//! ```text
//! format, lock, token, signing-key, expired, audit.jsonl
//! sessions/ID/    session.json, storage/, images/, snapshots/, history.jsonl, history.1.jsonl
//! snapshots/ID/   snapshot.json, storage/, images/, snapshots/
//! pending/        one file for each uncommitted fork
//! environments/   one empty file for each environment that an image may name
//! base-images/, scratch/, package-cache/
//! ```

mod batch;
mod copy;
mod directory;
mod disk_syncer;
mod expired;
mod files;
mod image_key;
mod records;
mod snapshots;

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use cellblock_model::ids::{generate_id, generate_routable_id};
use cellblock_model::settings::MEBIBYTE;
use cellblock_model::{ErrorKind, IoContext, Result};
use cellblock_workspace::DiskGuard;

pub(crate) use self::batch::PendingBatch;
pub(crate) use self::copy::{copy_state_directory, copy_storage};
pub(crate) use self::directory::{PACKAGE_OVERLAY, StateDirectory};
use self::disk_syncer::DiskSyncer;
pub(crate) use self::expired::ExpiredIds;
pub(crate) use self::files::Durability;
use self::files::{create_private_directory, replace_file};
pub use self::records::SnapshotInfo;
pub(crate) use self::records::{SessionRecord, SnapshotRecord, build_cursor};
pub(crate) use self::snapshots::{Snapshot, SnapshotCatalog};
use crate::config::Config;

const FORMAT_VERSION: u32 = 2;
const SESSIONS: &str = "sessions";
const SNAPSHOTS: &str = "snapshots";
const PENDING_BATCHES: &str = "pending";
const ENVIRONMENTS: &str = "environments";
const BASE_IMAGES: &str = "base-images";
const SCRATCH: &str = "scratch";

pub(crate) struct Store {
    pub(crate) disk: DiskGuard,
    pub(crate) disk_syncer: DiskSyncer,
    pub(crate) snapshots: SnapshotCatalog,
    pub(crate) image_key: cellblock_image::Key,
    root: PathBuf,
    node: u16,
    /// See [`Config::get_file_owner`].
    file_owner: Option<(u32, u32)>,
    _lock: File,
}

impl Store {
    /// Locks the data directory, checks its format, and rolls back interrupted forks.
    pub(crate) fn open(config: &Config) -> Result<Self> {
        let operation = format!("open the data directory {}", config.data_dir.display());
        create_private_directory(&config.data_dir).context(&operation)?;
        let root = config.data_dir.canonicalize().context(&operation)?;
        let lock = File::create(root.join("lock")).context(&operation)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                return Err(ErrorKind::Conflict
                    .with_message(format!("another server is using {}", root.display()))
                    .with_hint("give each server its own --data-dir"));
            }
            other => other.context(&operation)?,
        }
        check_format(&root)?;
        // They are of an earlier server's templates.
        files::remove_tree_or_warn(&root.join(BASE_IMAGES));
        for name in [SESSIONS, SNAPSHOTS, PENDING_BATCHES, ENVIRONMENTS, SCRATCH] {
            create_private_directory(&root.join(name)).context(&operation)?;
        }
        let reserve_bytes = config.capacity.disk_reserve_mb.saturating_mul(MEBIBYTE);
        let store = Self {
            disk: DiskGuard::start(&root, reserve_bytes)?,
            snapshots: SnapshotCatalog::load(root.join(SNAPSHOTS))?,
            image_key: image_key::load_image_key(config, &root)?,
            disk_syncer: DiskSyncer::start(File::open(&root).context(&operation)?),
            node: config.node,
            file_owner: config.get_file_owner(),
            root,
            _lock: lock,
        };
        PendingBatch::roll_back_all(&store)?;
        Ok(store)
    }

    /// Generates an id for a session or a snapshot, which a cluster routes to this server.
    pub(crate) fn generate_id(&self) -> String {
        generate_routable_id(self.node)
    }

    pub(crate) fn get_session_directory(&self, id: &str) -> StateDirectory {
        StateDirectory::new(self.root.join(SESSIONS).join(id))
    }

    pub(crate) fn get_scratch_path(&self) -> PathBuf {
        self.root.join(SCRATCH)
    }

    /// The parent of the templates' images.
    pub(crate) fn prepare_base_image_directory(&self) -> Result<PathBuf> {
        let path = self.root.join(BASE_IMAGES);
        create_private_directory(&path).context("create the directory of the template's image")?;
        Ok(path)
    }

    /// The files in it keep environments in the cache. Each is named by an environment's fingerprint.
    pub(crate) fn get_environment_pins_path(&self) -> PathBuf {
        self.root.join(ENVIRONMENTS)
    }

    /// The directory of every session and snapshot, whether or not it has a record.
    pub(crate) fn list_state_directories(&self) -> io::Result<Vec<StateDirectory>> {
        let entries =
            fs::read_dir(self.root.join(SESSIONS))?.chain(fs::read_dir(self.root.join(SNAPSHOTS))?);
        entries
            .map(|entry| Ok(StateDirectory::new(entry?.path())))
            .collect()
    }

    pub(crate) fn get_package_cache_path(&self) -> PathBuf {
        self.root.join("package-cache")
    }

    pub(crate) fn get_default_audit_path(&self) -> PathBuf {
        self.root.join("audit.jsonl")
    }

    pub(crate) fn load_sessions(&self) -> Result<Vec<SessionRecord>> {
        SessionRecord::read_all(&self.root.join(SESSIONS))
    }

    pub(crate) fn load_expired_ids(&self) -> ExpiredIds {
        ExpiredIds::load(self.root.join("expired"))
    }

    pub(crate) fn load_server_token(&self) -> Result<String> {
        load_secret(&self.root.join("token"))
    }

    pub(crate) fn load_signing_key(&self) -> Result<String> {
        load_secret(&self.root.join("signing-key"))
    }
}

/// Format 2 adds images and keeps `/tmp`, so format 1 needs no change but its number. The number keeps
/// an earlier release from restoring a pickle that is older than an image.
fn check_format(root: &Path) -> Result<()> {
    let path = root.join("format");
    let version = read_or_create(&path, || FORMAT_VERSION.to_string())?;
    if version == "1" {
        return replace_file(
            &path,
            format!("{FORMAT_VERSION}\n").as_bytes(),
            Durability::Synced,
        );
    }
    if version != FORMAT_VERSION.to_string() {
        return Err(ErrorKind::Conflict
            .with_message(format!(
                "{} has format {version}; this release reads formats 1 to {FORMAT_VERSION}",
                root.display()
            ))
            .with_hint("run the release that wrote it, or a later one"));
    }
    Ok(())
}

/// Reads a secret. If `path` does not exist, generates one and writes it with mode 0600.
fn load_secret(path: &Path) -> Result<String> {
    let secret = read_or_create(path, || format!("{}{}", generate_id(), generate_id()))?;
    if secret.is_empty() || !secret.is_ascii() || secret.contains(char::is_control) {
        return Err(ErrorKind::Invalid
            .with_message(format!("{} must hold one line of ASCII", path.display()))
            .with_hint("save it with no byte order mark, or delete it to have one generated"));
    }
    Ok(secret)
}

fn read_or_create(path: &Path, generate: impl FnOnce() -> String) -> Result<String> {
    match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let text = generate();
            replace_file(path, format!("{text}\n").as_bytes(), Durability::Synced)?;
            Ok(text)
        }
        read => Ok(read
            .context(format_args!("read {}", path.display()))?
            .trim()
            .to_owned()),
    }
}
