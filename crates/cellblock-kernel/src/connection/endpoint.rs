//! The ZeroMQ sockets of one connection, in a directory that the jail can modify at any time.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;

use cellblock_model::{IoContext, Result};
use cellblock_wire::{Channel, Key, Limits, Receiver, Sender, Streams, render_connection_file};
use rustix::fs::{AtFlags, Mode, OFlags, fchmod, openat, unlinkat};
use tokio::time::sleep;
use uuid::Uuid;

use super::jail::KernelJail;
use super::spec::InterruptMode;

const CONNECT_RETRY_INTERVAL: Duration = Duration::from_millis(10);

pub(super) struct Endpoint {
    directory: OwnedFd,
    /// The common prefix of the sockets' file names.
    name: String,
    /// `name` as an absolute path inside the jail.
    pub(super) prefix: PathBuf,
    pub(super) key: Key,
}

impl Endpoint {
    pub(super) fn new(jail: &dyn KernelJail) -> Result<Self> {
        let name = format!("{:08x}", Uuid::new_v4().as_fields().0);
        Ok(Self {
            directory: jail.open_socket_directory()?,
            prefix: jail.socket_directory().join(&name),
            key: Key::random(),
            name,
        })
    }

    /// Returns the file's path inside the jail.
    pub(super) fn write_connection_file(&self) -> io::Result<String> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let name = format!("{}.json", self.name);
        let file = openat(&self.directory, name, flags, Mode::empty())?;
        fchmod(&file, Mode::from(0o644))?;
        let prefix = self.prefix.display().to_string();
        File::from(file).write_all(render_connection_file(&prefix, &self.key).as_bytes())?;
        Ok(format!("{prefix}.json"))
    }

    /// Retries until the kernel has bound its sockets. The caller sets the timeout.
    pub(super) async fn connect(self, mode: InterruptMode) -> Result<(Sender, Receiver)> {
        use io::ErrorKind::{ConnectionRefused, NotFound};
        let has_control_channel = mode == InterruptMode::Message;
        let streams = loop {
            match Streams::open(self.directory.as_fd(), &self.name, has_control_channel).await {
                Err(error) if matches!(error.kind(), NotFound | ConnectionRefused) => {
                    sleep(CONNECT_RETRY_INTERVAL).await;
                }
                result => break result.context("connect to a kernel")?,
            }
        };
        // Nothing reconnects, and every rollback would otherwise leave four socket files.
        for channel in Channel::ALL {
            let name = channel.socket_name(&self.name);
            let _ = unlinkat(&self.directory, name, AtFlags::empty());
        }
        Ok(cellblock_wire::connect(streams, self.key, Limits::default()).await?)
    }
}
