//! The environment that every session starts from.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, fs, io};

use serde::{Deserialize, Serialize};
use url::Url;

use crate::error::{Error, Result, map_cache_error};
use crate::interpreter::{self, Interpreter};
use crate::runtime;
use crate::store::Entry;
use crate::virtualenv::{self, VirtualenvSpec};

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The directory that stores builds. The default is [`default_cache_dir`].
    pub cache_dir: Option<PathBuf>,
    /// By default, the first `python3` on `PATH` that is 3.11 or newer.
    pub python: Option<PathBuf>,
    /// Requirements to install in addition to the locked ones, whose versions they may override.
    pub packages: Vec<String>,
    /// Simple indexes that are searched for `packages` before the host's own sources.
    pub indexes: Vec<Url>,
    /// The UID and GID that will own the virtualenv. That user can modify it, so a more privileged
    /// user must never execute anything from it.
    pub owner: Option<(u32, u32)>,
}

/// A built environment. Its directories are not evicted from the cache until all clones are
/// dropped.
#[derive(Clone, Debug)]
pub struct Environment {
    /// The base virtualenv, which is relocatable.
    pub virtualenv: PathBuf,
    /// The Python installation that the virtualenv links to: its `sys.base_prefix`.
    pub interpreter: PathBuf,
    /// The directory that contains `cellblock_kernel/` and `fonts/`, which is relocatable.
    pub runtime: PathBuf,
    /// Relative to the virtualenv, as in `lib/python3.11/site-packages`.
    pub site_packages: PathBuf,
    /// Changes with the interpreter, the lock and the extra packages, but not with the runtime.
    pub fingerprint: String,
    virtualenv_entry: Arc<Entry>,
    _runtime_entry: Arc<Entry>,
}

/// Identifies an environment's virtualenv and interpreter for [`Environment::reopen`]. It is stored
/// in data directories, so its field names must not change.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct EnvironmentId {
    /// The cache entry that contains the virtualenv.
    entry: PathBuf,
    interpreter: PathBuf,
    site_packages: PathBuf,
    fingerprint: String,
}

impl Environment {
    pub fn id(&self) -> EnvironmentId {
        EnvironmentId {
            entry: self.virtualenv_entry.path.clone(),
            interpreter: self.interpreter.clone(),
            site_packages: self.site_packages.clone(),
            fingerprint: self.fingerprint.clone(),
        }
    }

    /// Opens the environment `id` of the same cache, with this environment's runtime. Blocks on
    /// file I/O.
    pub fn reopen(&self, id: &EnvironmentId) -> Result<Self> {
        let create_error = |reason: String| Error::Reopen {
            entry: id.entry.clone(),
            reason,
        };
        let entry = self
            .virtualenv_entry
            .open_sibling(&id.entry)
            .map_err(|error| match error.kind() {
                io::ErrorKind::NotFound => create_error("it is no longer in the cache".into()),
                _ => create_error(error.to_string()),
            })?;
        let virtualenv = entry.path.join(virtualenv::DIRECTORY_NAME);
        if !virtualenv.join(&id.site_packages).is_dir() {
            return Err(create_error(format!(
                "its virtualenv has no {}",
                id.site_packages.display()
            )));
        }
        if !interpreter::has_standard_library(&id.interpreter, &id.site_packages) {
            return Err(create_error(format!(
                "the standard library of its Python is no longer installed in {}",
                id.interpreter.display()
            )));
        }
        Ok(Self {
            virtualenv,
            interpreter: id.interpreter.clone(),
            site_packages: id.site_packages.clone(),
            fingerprint: id.fingerprint.clone(),
            virtualenv_entry: Arc::new(entry),
            ..self.clone()
        })
    }

    /// Prevents every server from evicting the virtualenv for as long as the path `referrer`
    /// exists. `referrer` must already exist. Idempotent, and a no-op in a read-only cache. Blocks
    /// on file I/O, and calls `fsync` for a new pin.
    pub fn pin(&self, referrer: &Path) -> Result<()> {
        self.virtualenv_entry.pin(referrer)
    }

    /// Returns the environment variables for the template and for every process of a session. The
    /// arguments are paths as seen inside the jail.
    pub fn build_variables(runtime_in_jail: &Path, tmp_in_jail: &Path) -> Vec<(String, String)> {
        let text = |path: &Path| path.to_string_lossy().into_owned();
        [
            // The virtualenv's startup hook puts this directory on `sys.path`.
            ("CELLBLOCK_RUNTIME", text(runtime_in_jail)),
            (
                "MATPLOTLIBRC",
                text(&runtime_in_jail.join(runtime::MATPLOTLIB_SETTINGS)),
            ),
            ("MPLCONFIGDIR", text(&tmp_in_jail.join(".matplotlib"))),
            // For scripts that a cell runs. The kernel itself draws inline.
            ("MPLBACKEND", "agg".to_owned()),
            // An idle OpenBLAS thread spins for 2^22 cycles, not for 100 ms of the session's CPU.
            ("OPENBLAS_THREAD_TIMEOUT", "22".to_owned()),
            // Importing pyarrow would start a thread, and the template must have none.
            ("JE_ARROW_MALLOC_CONF", "background_thread:false".to_owned()),
        ]
        .map(|(name, value)| (name.to_owned(), value))
        .into()
    }
}

/// `cellblock` in `$XDG_CACHE_HOME`, or else in `~/.cache`.
pub fn default_cache_dir() -> Result<PathBuf> {
    env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .filter(|directory| directory.is_absolute())
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .map(|directory| directory.join("cellblock"))
        .ok_or(Error::NoCacheDirectory)
}

/// Returns the environment, building any part that is not cached. Progress goes to stderr.
pub async fn prepare(options: Options) -> Result<Environment> {
    tokio::task::spawn_blocking(move || prepare_blocking(options))
        .await
        .unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}

fn prepare_blocking(options: Options) -> Result<Environment> {
    let cache = options.cache_dir.map_or_else(default_cache_dir, Ok)?;
    let cache = fs::create_dir_all(&cache)
        .and_then(|()| fs::canonicalize(&cache))
        .map_err(map_cache_error("create", &cache))?;
    let interpreter = Interpreter::find(options.python.as_deref(), &cache)?;
    let spec = VirtualenvSpec::new(
        &interpreter,
        &options.packages,
        &options.indexes,
        options.owner,
    )?;
    let fingerprint = spec.compute_fingerprint();
    let built = spec.get_or_build(&cache, &fingerprint)?;
    let runtime = runtime::get_or_unpack(&cache, &interpreter)?;
    Ok(Environment {
        virtualenv: built.path.join(virtualenv::DIRECTORY_NAME),
        site_packages: interpreter.site_packages(),
        interpreter: interpreter.prefix,
        runtime: runtime.path.clone(),
        fingerprint,
        virtualenv_entry: Arc::new(built),
        _runtime_entry: Arc::new(runtime),
    })
}
