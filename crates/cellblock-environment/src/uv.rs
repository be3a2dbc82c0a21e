//! Finds uv, or downloads the locked version from the host's package sources.

use std::fs::File;
use std::io::{self, Cursor};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use cellblock_relay::{Index, IndexConfig, IndexError, IndexSettings, NetworkSettings};
use sha2::{Digest, Sha256};
use tokio::runtime::Handle;

use crate::embedded::LOCK;
use crate::error::{Error, Result};
use crate::{command, store, uv_config};

/// Older versions lack flat indexes or `ignore-error-codes`.
const MIN_VERSION: (u32, u32) = (0, 8);
const MAX_DOWNLOAD_BYTES: u64 = 256 << 20;
const CONFIG_FILENAME: &str = "uv.toml";

pub(crate) struct Uv {
    program: PathBuf,
    work_directory: PathBuf,
    network: NetworkSettings,
}

impl Uv {
    /// Must be called on a blocking thread. `work_directory` receives the download and a file with
    /// the sources' credentials, so other users must not be able to read it.
    pub(crate) fn find_or_download(
        work_directory: &Path,
        settings: &IndexSettings,
    ) -> Result<Self> {
        let mut program = PathBuf::from("uv");
        if get_installed_version().is_none_or(|version| version < MIN_VERSION) {
            program = work_directory.join("uv");
            Handle::current().block_on(download_program(settings, &program))?;
        }
        Ok(Self {
            program,
            work_directory: work_directory.to_owned(),
            network: settings.network.clone(),
        })
    }

    /// Sets the package sources for later commands. They are passed in a file, because any user can
    /// read a command line and the URLs may hold passwords.
    pub(crate) fn configure(&self, settings: &IndexSettings) -> Result<()> {
        let config = uv_config::render_config(settings);
        store::write_file(&self.work_directory.join(CONFIG_FILENAME), config)
    }

    /// Like [`Self::configure`], for packages without a locked hash. For those, uv must skip a
    /// source exactly when the relay would.
    pub(crate) fn configure_for_unlocked_packages(
        &self,
        mut settings: IndexSettings,
    ) -> Result<()> {
        let build_error = |reason| Error::Step {
            action: "install the extra packages",
            reason,
            hint: "correct the host's uv or pip settings",
        };
        let index = open_index(settings.clone(), &self.work_directory)
            .map_err(|error| build_error(error.to_string()))?;
        // The last source needs no probe, because no source follows it.
        let probe_count = settings.sources.len().saturating_sub(1);
        for source in &mut settings.sources[..probe_count] {
            // uv treats a local index that does not exist as empty.
            if source.is_missing() {
                return Err(build_error(format!(
                    "the package source {source} does not exist"
                )));
            }
            let status_code = Handle::current().block_on(index.detect_absence_status(source));
            source.ignored_status_codes.extend(status_code);
        }
        self.configure(&settings)
    }

    pub(crate) fn build_command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.current_dir(&self.work_directory);
        command.env("UV_CONFIG_FILE", self.work_directory.join(CONFIG_FILENAME));
        for name in uv_config::SOURCE_VARIABLES {
            command.env_remove(name);
        }
        let paths = [
            ("SSL_CERT_FILE", &self.network.ca_bundle),
            ("SSL_CLIENT_CERT", &self.network.client_certificate),
            ("NETRC", &self.network.netrc_path),
        ];
        command.envs(
            paths
                .iter()
                .filter_map(|(name, path)| Some((name, path.as_ref()?))),
        );
        command
    }
}

fn open_index(settings: IndexSettings, work_directory: &Path) -> Result<Index, IndexError> {
    Index::new(IndexConfig {
        settings,
        cache_dir: work_directory.join("package-cache"),
        cache_bytes: MAX_DOWNLOAD_BYTES,
        allow: Vec::new(),
        deny: Vec::new(),
    })
}

fn get_installed_version() -> Option<(u32, u32)> {
    let output = command::capture_stdout(Command::new("uv").arg("--version")).ok()?;
    let mut numbers = output.strip_prefix("uv ")?.split('.').map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

/// Does not use pip, which many systems' Python lacks. The wheel's hash is locked, so it is safe to
/// continue with the next source after a failure.
async fn download_program(settings: &IndexSettings, program: &Path) -> Result<()> {
    let mut reasons = Vec::new();
    for source in &settings.sources {
        eprintln!("Downloading uv {} from {source}", get_locked_version());
        let settings = IndexSettings {
            sources: vec![source.clone()],
            ..settings.clone()
        };
        let wheel = download_wheel(settings, program.parent().unwrap_or(program)).await;
        match wheel.and_then(|wheel| extract_program(wheel, program)) {
            Ok(()) => return Ok(()),
            Err(error) => reasons.push(format!("{source}: {error}")),
        }
    }
    if reasons.is_empty() {
        reasons.push("no-index is set, and find-links is empty".to_owned());
    }
    let reason = reasons.join("; ");
    Err(Error::UvDownload { reason })
}

/// Accepts the musl wheel, which is static and runs on any Linux. A wheelhouse that `pip download`
/// filled has the glibc wheel instead, which is the fallback.
async fn download_wheel(settings: IndexSettings, work_directory: &Path) -> io::Result<Vec<u8>> {
    let index = open_index(settings, work_directory).map_err(io::Error::other)?;
    for platform in ["musllinux", "manylinux"] {
        let prefix = format!("uv-{}-py3-none-", get_locked_version());
        let suffix = format!("_{}.whl", std::env::consts::ARCH);
        let is_match = move |filename: &str| {
            filename.starts_with(&prefix)
                && filename.contains(platform)
                && filename.ends_with(&suffix)
        };
        if let Some(wheel) = index.download_file("uv", is_match).await? {
            return Ok(wheel);
        }
    }
    Err(io::Error::other(format!(
        "no wheel for {}",
        std::env::consts::ARCH
    )))
}

fn extract_program(wheel: Vec<u8>, program: &Path) -> io::Result<()> {
    let digest = hex::encode(Sha256::digest(&wheel));
    if !get_lock_entry().contains(&digest) {
        let message = format!("the wheel's SHA-256 hash {digest} is not in the lock file");
        return Err(io::Error::other(message));
    }
    let mut archive = zip::ZipArchive::new(Cursor::new(wheel))?;
    let mut member = archive.by_name(&format!("uv-{}.data/scripts/uv", get_locked_version()))?;
    let mut file = File::options()
        .write(true)
        .create_new(true)
        .mode(0o700)
        .open(program)?;
    io::copy(&mut member, &mut file).map(drop)
}

/// Returns uv's version and hashes, as they appear in the lock file.
fn get_lock_entry() -> &'static str {
    let (_, rest) = LOCK.split_once("\nuv==").expect("the lock file lists uv");
    rest.split("==").next().unwrap_or(rest)
}

fn get_locked_version() -> &'static str {
    get_lock_entry().split(' ').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;
    use std::thread;

    use cellblock_relay::{PackageSource, SourceKind};
    use url::Url;
    use zip::write::SimpleFileOptions;

    use super::*;

    fn write_wheel(directory: &Path, version: &str) {
        let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
        let metadata_path = format!("demo-{version}.dist-info/METADATA");
        archive
            .start_file(metadata_path, SimpleFileOptions::default())
            .unwrap();
        write!(
            archive,
            "Metadata-Version: 2.1\nName: demo\nVersion: {version}\n"
        )
        .unwrap();
        let filename = format!("demo-{version}-py3-none-any.whl");
        store::write_file(
            &directory.join(&filename),
            archive.finish().unwrap().into_inner(),
        )
        .unwrap();
        store::write_file(
            &directory.join("index.html"),
            format!("<a href='{filename}'></a>"),
        )
        .unwrap();
    }

    /// Returns an index from pip's settings that responds to every request with `status`.
    fn start_failing_index(status: u16) -> PackageSource {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/simple", listener.local_addr().unwrap());
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let mut lines = BufReader::new(&stream).lines().map_while(io::Result::ok);
                lines.find(String::is_empty);
                let headers = "connection: close\r\ncontent-length: 0";
                let _ = write!(stream, "HTTP/1.1 {status} Error\r\n{headers}\r\n\r\n");
            }
        });
        PackageSource {
            skips_access_errors: true,
            ..PackageSource::new("test", url.parse().unwrap(), SourceKind::Simple).unwrap()
        }
    }

    #[test]
    fn uv_takes_an_extra_package_from_the_same_source_as_the_relay() {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let _runtime_guard = runtime.enter();
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path();
        write_wheel(&root.join("private/demo"), "1.0");
        write_wheel(&root.join("public/demo"), "9.0");
        let build_source = |path, kind| {
            PackageSource::new("test", Url::from_file_path(root.join(path)).unwrap(), kind).unwrap()
        };
        let uv = Uv::find_or_download(root, &IndexSettings::discover(&[]).unwrap()).unwrap();
        store::write_file(&root.join("requirements.in"), "demo").unwrap();

        for (first_source, expected) in [
            (
                build_source("private", SourceKind::Simple),
                Some("demo==1.0"),
            ),
            (
                build_source("private/demo", SourceKind::FindLinks),
                Some("demo==1.0"),
            ),
            (build_source("unmounted", SourceKind::Simple), None),
            (start_failing_index(403), Some("demo==9.0")),
            (start_failing_index(401), None),
        ] {
            let description = first_source.to_string();
            let settings = IndexSettings {
                sources: vec![first_source, build_source("public", SourceKind::Simple)],
                ..IndexSettings::default()
            };
            let resolution = uv
                .configure_for_unlocked_packages(settings)
                .ok()
                .and_then(|()| {
                    let arguments =
                        "pip compile --no-cache --no-header --no-annotate requirements.in";
                    command::capture_stdout(uv.build_command().args(arguments.split(' '))).ok()
                });
            assert_eq!(
                resolution.as_deref().map(str::trim),
                expected,
                "{description}"
            );
        }
    }

    #[tokio::test]
    async fn wheel_with_unlocked_hash_is_rejected() {
        let directory = tempfile::tempdir().unwrap();
        let (version, architecture) = (get_locked_version(), std::env::consts::ARCH);
        let wheel = format!("simple/uv/uv-{version}-py3-none-musllinux_1_1_{architecture}.whl");
        store::write_file(&directory.path().join(wheel), "another file").unwrap();
        let mut settings = IndexSettings::default();
        let url = Url::from_file_path(directory.path().join("simple")).unwrap();
        settings.prepend_indexes(&[url]).unwrap();
        let program = directory.path().join("uv");

        let error = download_program(&settings, &program).await.unwrap_err();

        assert!(
            error.to_string().contains("is not in the lock file"),
            "{error}"
        );
        assert!(!program.exists());
    }
}
