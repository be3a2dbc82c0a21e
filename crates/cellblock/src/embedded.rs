//! Runs a manager inside this process, on a temporary data directory that the command removes.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use cellblock_jail::{Isolation, remove_tree};
use cellblock_manager::{Caller, Config, Manager, Metadata};

use crate::prepare;
use crate::stop::Stop;

const DIRECTORY_PREFIX: &str = "private-";
/// Distinguishes a `PrivateDirectory` from a user's directory with the same prefix.
const MARKER_FILE: &str = "remove-when-unlocked";

/// Sets the help text of `--data-dir` for a command that stores nothing permanently.
pub(crate) fn describe_data_dir(flag: clap::Arg) -> clap::Arg {
    flag.help("Where its temporary directory is created [default: ~/.local/share/cellblock]")
}

/// Starts a manager, runs `operation` on it, and deletes its sessions and data directory. Returns
/// `None` if a stop is requested before `operation` starts.
pub(crate) async fn with_manager<T>(
    mut config: Config,
    stop: &Stop,
    operation: impl AsyncFnOnce(&Manager) -> anyhow::Result<T>,
) -> anyhow::Result<Option<T>> {
    if config.isolation == Isolation::None {
        eprintln!("warning: with isolation none, code can read and change what its user can");
    }
    let directory = PrivateDirectory::create_in(&config.data_dir)?;
    config.data_dir = directory.path.clone();
    // `Manager::start` would also build the environment, but it is not cancel-safe.
    let Some(_environment) =
        prepare::wait_unless_stopped(config.prepare_environment(), stop).await?
    else {
        return Ok(None);
    };
    let manager = Manager::start(config, Default::default()).await?;
    let outcome = match stop.exit_code() {
        Some(_) => Ok(None),
        None => operation(&manager).await.map(Some),
    };
    // Delete the sessions first, so that the shutdown does not hibernate them.
    for session in manager.list_sessions(&Caller::operator(), &Metadata::new(), None, usize::MAX) {
        let _ = session.delete().await;
    }
    manager.shut_down().await;
    outcome
}

/// A temporary directory, held under `flock`. It is removed on drop or, after SIGKILL, by the next
/// call of `create_in`.
///
/// It is created in the data directory because `/tmp` is often a small tmpfs.
pub(crate) struct PrivateDirectory {
    pub(crate) path: PathBuf,
    _lock: File,
}

impl PrivateDirectory {
    pub(crate) fn create_in(parent: &Path) -> anyhow::Result<Self> {
        Self::create(parent).with_context(|| {
            let parent = parent.display();
            format!(
                "cannot create a temporary directory in {parent}; choose another with --data-dir"
            )
        })
    }

    fn create(parent: &Path) -> io::Result<Self> {
        let mut builder = DirBuilder::new();
        builder.mode(0o700).recursive(true).create(parent)?;
        let parent = parent.canonicalize()?;
        // Held until the new directory is locked, so that a concurrent command cannot remove it as
        // abandoned.
        let parent_lock = File::open(&parent)?;
        parent_lock.lock()?;
        remove_abandoned(&parent)?;
        // Indexes are reused, because a jailer removes stale cgroups by its data directory's name.
        let path = (1..)
            .map(|index| parent.join(format!("{DIRECTORY_PREFIX}{index}")))
            .find(|path| path.symlink_metadata().is_err())
            .expect("an unbounded range contains an unused index");
        builder.recursive(false).create(&path)?;
        let lock = File::open(&path)?;
        lock.lock()?;
        File::create(path.join(MARKER_FILE))?;
        Ok(Self { path, _lock: lock })
    }
}

fn remove_abandoned(parent: &Path) -> io::Result<()> {
    for entry in fs::read_dir(parent)? {
        let entry = entry?;
        if entry
            .file_name()
            .to_string_lossy()
            .starts_with(DIRECTORY_PREFIX)
            && entry.path().join(MARKER_FILE).exists()
            && File::open(entry.path()).is_ok_and(|directory| directory.try_lock().is_ok())
        {
            remove_or_warn(&entry.path());
        }
    }
    Ok(())
}

impl Drop for PrivateDirectory {
    fn drop(&mut self) {
        remove_or_warn(&self.path);
    }
}

fn remove_or_warn(directory: &Path) {
    if let Err(error) = remove_tree(directory) {
        eprintln!("warning: cannot remove {}: {error}", directory.display());
    }
}
