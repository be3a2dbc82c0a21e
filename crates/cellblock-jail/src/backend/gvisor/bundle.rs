//! The OCI bundle from which `runsc` starts a sandbox.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::backend::namespaces::{Entry, HOSTNAME, Node};
use crate::config::{JailSpec, Paths, Storage};
use crate::error::{Context, Error, Result};
use crate::protocol::HELPER_NAME;

/// Both paths are in the outer jail.
const BUNDLE_DIRECTORY: &str = "/opt/gvisor";
const STATE_DIRECTORY: &str = "/run/gvisor";

/// The host paths of the programs that every sandbox needs.
pub(super) struct Bundle {
    runsc: PathBuf,
    init: PathBuf,
}

/// The command line that starts the sandbox in the outer jail.
pub(super) fn build_runsc_argv() -> Vec<String> {
    let command_line = format!(
        "{BUNDLE_DIRECTORY}/runsc --rootless --root={STATE_DIRECTORY} --ignore-cgroups \
         --network=none --host-uds=create --overlay2=none run --bundle={BUNDLE_DIRECTORY} jail"
    );
    command_line.split(' ').map(String::from).collect()
}

impl Bundle {
    pub(super) fn prepare(scratch_directory: &Path) -> Result<Self> {
        let search_path = std::env::var_os("PATH").unwrap_or_default();
        let runsc = std::env::split_paths(&search_path)
            .map(|directory| directory.join("runsc"))
            .find(|path| path.is_file());
        let runsc = runsc.ok_or_else(|| {
            Error::failed("find runsc", "it is not in any directory of PATH")
                .with_hint("install gVisor: `apt install runsc`")
        })?;
        // Copy the running binary, because an upgrade may replace its file on disk.
        let init = scratch_directory.join(HELPER_NAME);
        let copy_binary = || {
            let _ = fs::remove_file(&init);
            fs::copy("/proc/self/exe", &init)?;
            fs::set_permissions(&init, Permissions::from_mode(0o555))
        };
        copy_binary().context("copy the guest init's binary")?;
        Ok(Self {
            runsc: runsc.canonicalize().context("find runsc")?,
            init,
        })
    }

    /// Returns the entries that the bundle adds to the outer jail's root file system.
    pub(super) fn list_entries(&self, spec: &JailSpec, paths: &Paths) -> [Entry; 4] {
        let create_entry = |name, node| Entry {
            path: Path::new(BUNDLE_DIRECTORY).join(name),
            node,
        };
        [
            create_entry("runsc", Node::ReadOnly(self.runsc.clone())),
            create_entry(HELPER_NAME, Node::ReadOnly(self.init.clone())),
            create_entry(
                "config.json",
                Node::File(build_oci_config(spec, paths).to_string()),
            ),
            Entry {
                path: STATE_DIRECTORY.into(),
                node: Node::Tmpfs,
            },
        ]
    }
}

/// Builds `config.json` in the format of the OCI runtime specification.
fn build_oci_config(spec: &JailSpec, paths: &Paths) -> serde_json::Value {
    let exec_option = if spec.storage == Storage::Disk {
        "exec"
    } else {
        "noexec"
    };
    // gVisor caches the root mount. It revalidates separate bind mounts, so it sees the server's
    // writes to them.
    let bind_mounts = [&paths.home, &paths.tmp, &paths.run, &paths.snapshots, &paths.data].map(
        |path| json!({"type": "bind", "source": path, "destination": path, "options": ["rbind", exec_option]}),
    );
    let tmpfs_mounts = [
        json!({"type": "tmpfs", "destination": "/dev/shm", "options": ["noexec", "mode=1777"]}),
        json!({"type": "tmpfs", "destination": STATE_DIRECTORY, "options": ["ro"]}),
    ];
    let capabilities = [
        "CAP_CHOWN",
        "CAP_KILL",
        "CAP_NET_BIND_SERVICE",
        "CAP_SETUID",
        "CAP_SETGID",
        "CAP_SYS_PTRACE",
        "CAP_SYS_RESOURCE",
    ];
    json!({
        "ociVersion": "1.0.0",
        "hostname": HOSTNAME,
        "root": {"path": "/"},
        "mounts": bind_mounts.into_iter().chain(tmpfs_mounts).collect::<Vec<_>>(),
        "process": {
            "args": [HELPER_NAME],
            "env": [format!("PATH={BUNDLE_DIRECTORY}")],
            "cwd": "/",
            "user": {"uid": 0, "gid": 0},
            "capabilities": {"bounding": capabilities, "permitted": capabilities, "effective": capabilities},
        },
    })
}
