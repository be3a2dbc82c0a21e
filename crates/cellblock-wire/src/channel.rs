//! A kernel's channels and their socket names.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::Key;

/// Kernels always bind a heartbeat socket. The server never connects to it.
const HEARTBEAT_PORT: u16 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Channel {
    Shell,
    Control,
    Stdin,
    Iopub,
}

impl Channel {
    pub const ALL: [Self; 4] = [Self::Shell, Self::Control, Self::Stdin, Self::Iopub];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Shell => "shell",
            Self::Control => "control",
            Self::Stdin => "stdin",
            Self::Iopub => "iopub",
        }
    }

    /// The socket that a kernel started with [`render_connection_file`] binds for this channel.
    pub fn socket_name(self, prefix: &str) -> String {
        format!("{prefix}-{}", self.port())
    }

    fn port(self) -> u16 {
        match self {
            Self::Shell => 1,
            Self::Iopub => 2,
            Self::Stdin => 3,
            Self::Control => 4,
        }
    }
}

impl fmt::Display for Channel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.as_str())
    }
}

/// The JSON that tells a kernel to bind Unix sockets from `{prefix}-1` to `{prefix}-5`.
pub fn render_connection_file(prefix: &str, key: &Key) -> String {
    json!({
        "transport": "ipc",
        "ip": prefix,
        "shell_port": Channel::Shell.port(),
        "iopub_port": Channel::Iopub.port(),
        "stdin_port": Channel::Stdin.port(),
        "control_port": Channel::Control.port(),
        "hb_port": HEARTBEAT_PORT,
        "signature_scheme": "hmac-sha256",
        "key": key.as_str(),
    })
    .to_string()
}
