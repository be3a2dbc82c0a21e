//! Builds the base virtualenv from the lock.

use std::fs::{self, File};
use std::path::{self, Path};
use std::process::Command;

use cellblock_relay::IndexSettings;
use url::Url;

use crate::command;
use crate::embedded::{LOCK, REQUIREMENTS};
use crate::error::{Error, Result, map_cache_error};
use crate::interpreter::{self, Interpreter};
use crate::store::{self, Entry};
use crate::uv::Uv;

/// The virtualenv's directory in its cache entry. The server's user remains the entry's owner.
pub(crate) const DIRECTORY_NAME: &str = "venv";

/// Increment this when a change to this file must invalidate existing virtualenvs.
const BUILD_VERSION: &str = "1";

/// Like [`BUILD_VERSION`], for a change that affects only the installation of extra packages.
const EXTRA_PACKAGES_BUILD_VERSION: &str = "2";

/// A `.pth` line that enables the bundled fonts in every Python process of a session.
const STARTUP_HOOK: &str = "import os, sys; \
    (runtime := os.environ.get('CELLBLOCK_RUNTIME')) and \
    (sys.path.append(runtime), __import__('cellblock_kernel.fonts').fonts.adapt())\n";

/// Relative to site-packages, where the kernel package's font code reads it.
const FONT_LIST_DIRECTORY: &str = "cellblock-font-list";

pub(crate) struct VirtualenvSpec<'a> {
    interpreter: &'a Interpreter,
    packages: Vec<String>,
    /// Searched for `packages` before the host's own sources.
    indexes: &'a [Url],
    owner: Option<(u32, u32)>,
}

impl<'a> VirtualenvSpec<'a> {
    pub(crate) fn new(
        interpreter: &'a Interpreter,
        packages: &[String],
        indexes: &'a [Url],
        owner: Option<(u32, u32)>,
    ) -> Result<Self> {
        let mut packages = packages
            .iter()
            .map(|package| parse_requirement(package))
            .collect::<Result<Vec<_>>>()?;
        packages.sort();
        packages.dedup();
        Ok(Self {
            interpreter,
            packages,
            indexes,
            owner,
        })
    }

    /// Identifies the interpreter and the packages.
    pub(crate) fn compute_fingerprint(&self) -> String {
        let extras = self.packages.iter().map(|package| {
            if package.starts_with('/') {
                interpreter::get_file_version(Path::new(package))
            } else {
                package.clone()
            }
        });
        store::compute_key(
            [LOCK.to_owned(), self.interpreter.format_id()]
                .into_iter()
                .chain(extras),
        )
    }

    pub(crate) fn get_or_build(&self, cache: &Path, fingerprint: &str) -> Result<Entry> {
        let owner = format!("{:?}", self.owner);
        let mut key_parts = vec![fingerprint, BUILD_VERSION, STARTUP_HOOK, &owner];
        if !self.packages.is_empty() {
            key_parts.push(EXTRA_PACKAGES_BUILD_VERSION);
        }
        let key = store::compute_key(key_parts);
        let store = cache.join("environments");
        store::get_or_build(&store, &key, |directory| {
            let version = self.interpreter.version();
            eprintln!(
                "Building the Python {version} environment, once, in {}",
                store.display()
            );
            self.build(directory)
        })
    }

    fn build(&self, directory: &Path) -> Result<()> {
        let virtualenv = directory.join(DIRECTORY_NAME);
        let site_packages = virtualenv.join(self.interpreter.site_packages());
        self.install(directory, &virtualenv)?;
        build_font_cache(&virtualenv, &site_packages)?;
        store::write_file(&site_packages.join("cellblock.pth"), STARTUP_HOOK)?;
        remove_direct_urls(&site_packages)?;
        // After this call another user may own the virtualenv, so nothing more is executed from it.
        store::set_shared_permissions(&virtualenv, self.owner)?;
        File::open(directory)
            .and_then(|directory| Ok(rustix::fs::syncfs(directory)?))
            .map_err(map_cache_error("flush", directory))
    }

    fn install(&self, directory: &Path, virtualenv: &Path) -> Result<()> {
        let work_directory =
            tempfile::tempdir_in(directory).map_err(map_cache_error("write to", directory))?;
        store::write_file(&work_directory.path().join("requirements.txt"), LOCK)?;
        store::write_file(&work_directory.path().join("requirements.in"), REQUIREMENTS)?;
        let mut settings = IndexSettings::discover(&[])?;
        let uv = Uv::find_or_download(work_directory.path(), &settings)?;
        uv.configure(&settings)?;
        command::run_step(
            uv.build_command()
                .args([
                    "venv",
                    "--quiet",
                    "--relocatable",
                    "--no-project",
                    "--python",
                ])
                .args([&self.interpreter.executable, virtualenv]),
            "create the virtualenv",
            "check that the Python installation is complete, or name another with --python",
        )?;
        let install = || {
            let mut command = uv.build_command();
            // Unlike hard links into uv's cache, copies can be given to another user. Bytecode is
            // compiled now, because a read-only root cannot cache it.
            command.args([
                "pip",
                "install",
                "--link-mode=copy",
                "--compile-bytecode",
                "--python",
            ]);
            command.arg(virtualenv);
            command
        };
        command::run_step(
            // The hashes make it safe to take a locked version from any index that has it.
            install()
                .args(["--require-hashes", "--index-strategy=unsafe-first-match"])
                .args(["-r", "requirements.txt"]),
            "install the locked packages",
            "check that the package index can be reached, and pip's or uv's index and \
             certificate settings",
        )?;
        if self.packages.is_empty() {
            return Ok(());
        }
        settings.prepend_indexes(self.indexes)?;
        uv.configure_for_unlocked_packages(settings)?;
        command::run_step(
            // Resolved with the base packages, which keep their versions unless an extra needs
            // others.
            install()
                .args([
                    "--index-strategy=first-index",
                    "-r",
                    "requirements.in",
                    "--",
                ])
                .args(&self.packages),
            "install the extra packages",
            "check their names and versions; they may replace any locked version but ipykernel's",
        )
    }
}

/// Validates an extra package. A local path is made absolute, because uv runs in another directory.
fn parse_requirement(package: &str) -> Result<String> {
    let invalid = || Error::InvalidPackage {
        package: package.to_owned(),
    };
    let package = package.trim();
    if package.is_empty() || package.starts_with('-') || package.contains(char::is_control) {
        return Err(invalid());
    }
    if (package.contains('/') || package.ends_with(".whl")) && Path::new(package).exists() {
        let path = path::absolute(package).map_err(|_| invalid())?;
        return path.into_os_string().into_string().map_err(|_| invalid());
    }
    Ok(package.to_owned())
}

/// Builds matplotlib's font cache now, because the template cannot write one. The host's fonts are
/// excluded, because a jail may not have them.
fn build_font_cache(virtualenv: &Path, site_packages: &Path) -> Result<()> {
    command::run_step(
        Command::new(virtualenv.join("bin/python"))
            .args(["-I", "-c", "import matplotlib.font_manager"])
            .current_dir(virtualenv)
            .env("MPLCONFIGDIR", site_packages.join(FONT_LIST_DIRECTORY))
            .env("MPL_IGNORE_SYSTEM_FONTS", "1")
            .env_remove("MPLBACKEND"),
        "import matplotlib in the new environment",
        "check that the extra packages are compatible with it",
    )
}

/// Removes each `direct_url.json`, because the URL that it records may hold a token.
fn remove_direct_urls(site_packages: &Path) -> Result<()> {
    for entry in fs::read_dir(site_packages).map_err(map_cache_error("read", site_packages))? {
        let directory = entry
            .map_err(map_cache_error("read", site_packages))?
            .path();
        let origin = directory.join("direct_url.json");
        if origin.exists() {
            fs::remove_file(&origin).map_err(map_cache_error("remove", &origin))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_option_is_not_a_package() {
        for package in ["", " ", "--index-url=x", " -e .", "six\n--pre"] {
            assert!(parse_requirement(package).is_err(), "{package:?}");
        }
        assert_eq!(parse_requirement(" numpy<2.4 ").unwrap(), "numpy<2.4");
    }

    #[test]
    fn a_local_path_becomes_absolute() {
        assert_eq!(
            parse_requirement("./src").unwrap(),
            concat!(env!("CARGO_MANIFEST_DIR"), "/src")
        );
        assert_eq!(parse_requirement("src").unwrap(), "src");
    }
}
