//! Finds the Python installation that the virtualenv is built on.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::{command, store};

const MIN_VERSION: [u32; 3] = [3, 11, 0];

/// Reports the base installation behind shims, symlinks and virtualenvs. It also runs on
/// unsupported versions, so that an error can name the version.
const PROBE_SCRIPT: &str = r#"
import json, os, sys
print(json.dumps({
    "executable": os.path.realpath(getattr(sys, "_base_executable", sys.executable)),
    "prefix": os.path.realpath(sys.base_prefix),
    "version": sys.version_info[:3],
    "abi_flags": sys.abiflags,
}))
"#;

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Interpreter {
    pub(crate) executable: PathBuf,
    pub(crate) prefix: PathBuf,
    version: [u32; 3],
    abi_flags: String,
}

impl Interpreter {
    /// Uses `configured_program` if it is set, and otherwise the first supported `python3` on
    /// `PATH`.
    pub(crate) fn find(configured_program: Option<&Path>, cache: &Path) -> Result<Self> {
        if let Some(program) = configured_program {
            return Self::probe(program).map_err(|reason| Error::PythonNotFound { reason });
        }
        let mut reasons = Vec::new();
        for directory in env::split_paths(&env::var_os("PATH").unwrap_or_default()) {
            let program = directory.join("python3");
            if program.is_file() {
                match Self::probe_with_cache(&program, cache) {
                    Ok(interpreter) => return Ok(interpreter),
                    Err(reason) => reasons.push(reason),
                }
            }
        }
        if reasons.is_empty() {
            reasons.push("there is no python3 on PATH".to_owned());
        }
        let reason = reasons.join("; ");
        Err(Error::PythonNotFound { reason })
    }

    /// Running a version manager's shim takes longer than the rest of the server's startup. The
    /// result is therefore cached until the shim or its interpreter is modified.
    fn probe_with_cache(program: &Path, cache: &Path) -> Result<Self, String> {
        let cache_path = cache
            .join("interpreters")
            .join(store::compute_key([get_file_version(program)]));
        if let Ok(text) = fs::read(&cache_path)
            && let Ok((cached_version, cached)) = serde_json::from_slice::<(String, Self)>(&text)
            && cached_version == get_file_version(&cached.executable)
        {
            return Ok(cached);
        }
        let interpreter = Self::probe(program)?;
        if let Ok(text) =
            serde_json::to_vec(&(get_file_version(&interpreter.executable), &interpreter))
        {
            // A missing or partially written cache file only causes another probe.
            let _ = store::write_file(&cache_path, text);
        }
        Ok(interpreter)
    }

    fn probe(program: &Path) -> Result<Self, String> {
        let name = program.display();
        let stdout =
            command::capture_stdout(Command::new(program).args(["-I", "-S", "-c", PROBE_SCRIPT]))
                .map_err(|reason| format!("{name} failed: {reason}"))?;
        let interpreter: Self =
            serde_json::from_str(&stdout).map_err(|_| format!("{name} is not Python"))?;
        if interpreter.version < MIN_VERSION {
            return Err(format!("{name} is Python {}", interpreter.version()));
        }
        Ok(interpreter)
    }

    pub(crate) fn version(&self) -> String {
        self.version.map(|part| part.to_string()).join(".")
    }

    /// Returns an id that differs between installations that cannot share a virtualenv.
    pub(crate) fn format_id(&self) -> String {
        format!("{} {}", self.executable.display(), self.version())
    }

    /// Where a virtualenv keeps its packages, relative to its root.
    pub(crate) fn site_packages(&self) -> PathBuf {
        let [major, minor, _] = self.version;
        let free_threaded = if self.abi_flags.contains('t') {
            "t"
        } else {
            ""
        };
        format!("lib/python{major}.{minor}{free_threaded}/site-packages").into()
    }
}

/// Returns a string that changes when the file at `path` is replaced or modified.
pub(crate) fn get_file_version(path: &Path) -> String {
    let state = fs::metadata(path).map(|file| (file.size(), file.mtime(), file.mtime_nsec()));
    format!("{:?} {:?}", fs::canonicalize(path).ok(), state.ok())
}

/// Whether `prefix` has the standard library of the Python version in `site_packages`, which is
/// a value of [`Interpreter::site_packages`].
pub(crate) fn has_standard_library(prefix: &Path, site_packages: &Path) -> bool {
    let version_directory = site_packages.parent().and_then(Path::file_name);
    // CPython also locates its standard library by `os.py`. `sys.platlibdir` is `lib64` on Fedora.
    version_directory.is_some_and(|name| {
        ["lib", "lib64"]
            .iter()
            .any(|library| prefix.join(library).join(name).join("os.py").is_file())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cached_interpreter_equals_the_probed_one() {
        let cache = tempfile::tempdir().unwrap();
        let probed = Interpreter::find(None, cache.path()).unwrap();
        let cached = Interpreter::find(None, cache.path()).unwrap();
        assert_eq!(probed.format_id(), cached.format_id());
        assert!(
            fs::read(&probed.executable)
                .unwrap()
                .starts_with(b"\x7fELF")
        );
    }

    #[test]
    fn error_names_a_program_that_is_not_python() {
        for (program, reason) in [
            ("/missing/python3", "/missing/python3 failed: No such file"),
            ("true", "true is not Python"),
        ] {
            let error = Interpreter::find(Some(Path::new(program)), Path::new("")).unwrap_err();
            assert!(error.to_string().contains(reason), "{error}");
        }
    }
}
