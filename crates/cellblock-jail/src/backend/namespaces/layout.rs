//! Describes a jail's root file system as a list of entries, which `rootfs` creates.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::config::{HostConfig, JailSpec, Mount, Paths, Storage};
use crate::error::{Error, Result};
use crate::privileges::USER_ID;
use crate::storage::canonicalize_path;

pub(crate) const HOSTNAME: &str = "cellblock";

/// Mounted read-only if they exist on the host. `/usr` is not mounted as a whole, because
/// `/usr/src`, `/usr/local/etc` and similar directories often contain applications and their
/// configuration.
#[rustfmt::skip]
const SYSTEM_PATHS: &[&str] = &[
    "/usr/bin", "/usr/sbin", "/usr/lib", "/usr/lib64", "/usr/libexec", "/usr/include", "/usr/share",
    "/usr/local/bin", "/usr/local/lib", "/usr/local/lib64", "/usr/local/libexec",
    "/usr/local/include", "/usr/local/share",
    "/bin", "/sbin", "/lib", "/lib64",
    "/etc/alternatives", "/etc/ld.so.cache", "/etc/fonts", "/etc/mime.types", "/etc/os-release",
    "/etc/protocols", "/etc/services",
    // Only the public certificates: sibling directories contain private keys.
    "/etc/ssl/certs", "/etc/ssl/cert.pem", "/etc/pki/tls/certs", "/etc/pki/tls/cert.pem",
    "/etc/pki/ca-trust/extracted", "/etc/ca-certificates/extracted",
    "/sys/devices/system/cpu",
];
const DEVICE_NAMES: &[&str] = &["null", "zero", "full", "random", "urandom", "tty"];
/// These files describe the host and can contain its secrets.
const MASKED_PROC_FILES: &[&str] = &["/proc/cmdline", "/proc/keys"];

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub path: PathBuf,
    pub node: Node,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Node {
    Directory,
    File(String),
    Symlink(PathBuf),
    ReadOnly(PathBuf),
    Writable(PathBuf),
    Device(PathBuf),
    /// An overlayfs of `lower`, with `upper` and `work` in the directory `changes`.
    Overlay {
        lower: PathBuf,
        changes: PathBuf,
    },
    /// Its pages are charged to the memory of the process that writes them.
    Tmpfs,
    Devpts,
    Proc,
}

impl Entry {
    fn new(path: impl Into<PathBuf>, node: Node) -> Self {
        Self {
            path: path.into(),
            node,
        }
    }

    fn symlink(path: &str, target: impl Into<PathBuf>) -> Self {
        Self::new(path, Node::Symlink(target.into()))
    }
}

/// The entries that are the same for all jails of a server.
pub(crate) struct Layout {
    pub paths: Paths,
    environment: PathBuf,
    system: Vec<Entry>,
    /// Mounted last, because the interpreter or a configured mount may be below `/home/user`.
    extra_entries: Vec<Entry>,
}

impl Layout {
    pub(crate) fn new(config: &HostConfig) -> Result<Self> {
        let paths = Paths {
            home: "/home/user".into(),
            tmp: "/tmp".into(),
            venv: "/opt/venv".into(),
            run: "/run/cellblock".into(),
            snapshots: "/run/snapshots".into(),
            runtime: "/opt/cellblock".into(),
            data: "/data".into(),
        };
        let mut system = list_system_entries();
        system.extend(list_generated_entries(&paths));
        system.push(Entry::new(
            &paths.runtime,
            Node::ReadOnly(config.runtime.clone()),
        ));

        let mut extra_entries = Vec::new();
        for prefix in [
            config.interpreter.clone(),
            canonicalize_path(&config.interpreter)?,
        ] {
            let library = prefix.join("lib");
            let contains_library = |entry: &Entry| library.starts_with(&entry.path);
            if !system.iter().chain(&extra_entries).any(contains_library) {
                extra_entries.push(Entry::new(&prefix, Node::ReadOnly(prefix.clone())));
            }
        }
        for mount in &config.mounts {
            extra_entries.push(build_mount_entry(mount, Path::new("/"))?);
        }
        let layout = Self {
            paths,
            environment: config.environment.clone(),
            system,
            extra_entries,
        };
        layout.check_not_mounted(&config.scratch_directory)?;
        Ok(layout)
    }

    /// Fails if `scratch` is inside a mount source, where every jail could read it.
    fn check_not_mounted(&self, scratch: &Path) -> Result<()> {
        let scratch = canonicalize_path(scratch)?;
        for entry in self.system.iter().chain(&self.extra_entries) {
            if let Node::ReadOnly(source) = &entry.node
                && scratch.starts_with(canonicalize_path(source)?)
            {
                let step = format!("store the server's files in {}", scratch.display());
                let cause = format!("every jail can read {}", source.display());
                return Err(Error::failed(step, cause)
                    .with_hint("set `data_dir` to a directory that is not mounted in jails"));
            }
        }
        Ok(())
    }

    pub(crate) fn list_jail_entries(&self, spec: &JailSpec) -> Result<Vec<Entry>> {
        let Paths {
            home,
            tmp,
            venv,
            run,
            snapshots,
            data,
            ..
        } = &self.paths;
        let storage = spec.directory.join("storage");
        let lower = self.environment.clone();
        let mut root = self.system.clone();
        root.extend([
            Entry::new("/proc", Node::Proc),
            Entry::new("/etc/hosts", build_hosts_file(spec)?),
            Entry::new(home, Node::Writable(storage.join("home"))),
            Entry::new(tmp, Node::Writable(storage.join("tmp"))),
            Entry::new(run, Node::Writable(storage.join("run"))),
            Entry::new(snapshots, Node::ReadOnly(spec.directory.join("snapshots"))),
            Entry::new(
                venv,
                match spec.storage {
                    Storage::Disk => Node::Overlay {
                        lower,
                        changes: storage.join("venv"),
                    },
                    // An overlay would bypass the `noexec` flag of the tmpfs.
                    Storage::Memory { .. } => Node::ReadOnly(lower),
                },
            ),
        ]);
        root.extend(self.extra_entries.iter().cloned());
        for dataset in &spec.datasets {
            root.push(build_mount_entry(dataset, data)?);
        }
        Ok(root)
    }

    /// Uses the same paths as a jail, so that paths cached by the template are valid in its forks.
    pub(crate) fn list_template_entries(&self) -> Vec<Entry> {
        let Paths {
            home,
            tmp,
            venv,
            run,
            snapshots,
            ..
        } = &self.paths;
        let mut root = self.system.clone();
        root.extend([home, tmp, run].map(|path| Entry::new(path, Node::Tmpfs)));
        root.extend([
            Entry::new("/proc", Node::Writable("/proc".into())),
            Entry::new("/etc/hosts", Node::File(format_loopback_hosts())),
            Entry::new(snapshots, Node::Directory),
            Entry::new(venv, Node::ReadOnly(self.environment.clone())),
        ]);
        root.extend(self.extra_entries.iter().cloned());
        root
    }
}

fn list_system_entries() -> Vec<Entry> {
    let is_system = |path: PathBuf| {
        SYSTEM_PATHS
            .iter()
            .any(|system_path| path.starts_with(system_path))
    };
    let existing = SYSTEM_PATHS
        .iter()
        .filter_map(|&path| Some((path, fs::canonicalize(path).ok()?)));
    let mut entries: Vec<_> = existing
        .map(
            |(path, resolved)| match resolved != Path::new(path) && is_system(resolved.clone()) {
                true => Entry::symlink(path, resolved),
                false => Entry::new(path, Node::ReadOnly(resolved)),
            },
        )
        .collect();
    let devices = DEVICE_NAMES.iter().map(|name| Path::new("/dev").join(name));
    entries.extend(devices.map(|path| Entry::new(&path, Node::Device(path.clone()))));
    entries
}

fn list_generated_entries(paths: &Paths) -> Vec<Entry> {
    let file = |path, text: &str| Entry::new(path, Node::File(text.to_owned()));
    let home = paths.home.display();
    vec![
        file(
            "/etc/passwd",
            &format!(
                "user:x:{USER_ID}:{USER_ID}::{home}:/bin/bash\n\
                 nobody:x:65534:65534::/nonexistent:/bin/false\n"
            ),
        ),
        file(
            "/etc/group",
            &format!("user:x:{USER_ID}:\nnogroup:x:65534:\n"),
        ),
        file("/etc/hostname", &format!("{HOSTNAME}\n")),
        file(
            "/etc/nsswitch.conf",
            "passwd: files\ngroup: files\nhosts: files\n",
        ),
        Entry::symlink("/etc/localtime", "/usr/share/zoneinfo/UTC"),
        Entry::symlink("/etc/mtab", "/proc/self/mounts"),
        Entry::new("/dev/shm", Node::Tmpfs),
        Entry::new("/dev/pts", Node::Devpts),
        Entry::symlink("/dev/ptmx", "pts/ptmx"),
        Entry::symlink("/dev/fd", "/proc/self/fd"),
        Entry::symlink("/dev/stdin", "/proc/self/fd/0"),
        Entry::symlink("/dev/stdout", "/proc/self/fd/1"),
        Entry::symlink("/dev/stderr", "/proc/self/fd/2"),
        Entry::symlink("/mnt/data", &paths.home),
        Entry::symlink("/var/tmp", &paths.tmp),
        Entry::new(&paths.data, Node::Directory),
    ]
}

fn format_loopback_hosts() -> String {
    format!("127.0.0.1 localhost {HOSTNAME}\n::1 ip6-localhost\n")
}

fn build_hosts_file(spec: &JailSpec) -> Result<Node> {
    let mut text = format_loopback_hosts();
    for (name, address) in &spec.hosts {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
        if name.is_empty() || !name.bytes().all(is_allowed) {
            return Err(Error::failed(
                format!("add {name:?} to /etc/hosts"),
                "expected a hostname of ASCII letters, digits, `.`, `-` and `_`",
            ));
        }
        let _ = writeln!(text, "{address} {name}");
    }
    Ok(Node::File(text))
}

fn build_mount_entry(mount: &Mount, parent: &Path) -> Result<Entry> {
    mount.strip_target_prefix(parent)?;
    Ok(Entry::new(
        &mount.target,
        Node::ReadOnly(mount.source.clone()),
    ))
}

/// Returns the entries that mount `/dev/null` over each existing file in `MASKED_PROC_FILES`.
pub(super) fn list_proc_masks() -> impl Iterator<Item = Entry> {
    MASKED_PROC_FILES
        .iter()
        .filter(|path| Path::new(path).exists())
        .map(|path| Entry::new(path, Node::Device("/dev/null".into())))
}
