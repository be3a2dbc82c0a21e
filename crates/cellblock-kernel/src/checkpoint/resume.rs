//! Loads an image into a new process of the session's jail, which becomes a checkpoint.

use std::fs::File;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use cellblock_image::{FrozenProcess, Image, load_image};
use cellblock_jail::{Exit, Stdio};
use cellblock_model::tasks::run_blocking;
use cellblock_model::{Error, ErrorKind, IoContext};
use rustix::io::Errno;
use tokio::time::timeout;

use super::{FrozenCheckpoint, ImageMetadata};
use crate::connection::{ControlRequest, KernelJail, SIGKILL, SharedProcess};
use crate::host::KernelHost;

/// Each attempt after the first starts a new process, which has another address space layout.
const MAX_ATTEMPTS: u32 = 4;
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) enum ResumeError {
    /// The image is at fault, or does not suit this host or the session's limits.
    Unusable(String),
    /// No kernel can be started at present. The image may well be usable.
    Unavailable(Error),
}

impl From<Error> for ResumeError {
    fn from(error: Error) -> Self {
        Self::Unavailable(error)
    }
}

pub(crate) async fn load_checkpoint(
    host: &dyn KernelHost,
    path: PathBuf,
) -> Result<(FrozenCheckpoint, ImageMetadata), ResumeError> {
    let key = host.get_image_policy().key;
    let open = move || {
        let image = Image::open(&path, &key)?;
        Ok((image.get_metadata::<ImageMetadata>()?, Arc::new(image)))
    };
    let (opened, jail) = tokio::join!(run_blocking(open), host.wake_jail());
    let jail = jail?;
    let (metadata, image) = opened.map_err(classify_open_error)?;
    if metadata.environment != jail.describe_for_images().environment {
        return Err(ResumeError::Unusable(
            "the environment that it was written in is no longer available".into(),
        ));
    }
    // The loader must not take an id that the image's process or one of its threads will need.
    let first_pid = metadata.checkpoint_pid.saturating_add(1);
    if let Some(next_pid) = jail
        .set_next_pid(first_pid)
        .await
        .filter(|next_pid| *next_pid > first_pid)
    {
        jail.set_next_pid(next_pid).await;
    }

    let oom_kills = count_oom_kills(&*jail);
    let mut attempt = 1;
    loop {
        let (socket, stdio) = open_loader_stdio().context("create a loader's socket")?;
        let process = host
            .start_loader(image.clone(), stdio, attempt == 1)
            .await?;
        let image = image.clone();
        let load = move || {
            let mut loader = FrozenProcess::connect(socket)?;
            load_image(&mut loader, &image).map(|()| loader)
        };
        let cause = match run_blocking(load).await {
            Ok(loader) => {
                return Ok((
                    FrozenCheckpoint::new(&jail, process, loader, metadata.origin),
                    metadata,
                ));
            }
            Err(cellblock_image::Error::AddressConflict(_)) if attempt < MAX_ATTEMPTS => None,
            // Something else may have killed the loader.
            Err(cellblock_image::Error::Process(_))
                if attempt == 1 && count_oom_kills(&*jail) == oom_kills =>
            {
                None
            }
            Err(error @ cellblock_image::Error::Process(_)) => Some(
                describe_loader_failure(host, &*jail, &process, oom_kills)
                    .await
                    .unwrap_or_else(|| error.to_string()),
            ),
            Err(error) => Some(error.to_string()),
        };
        process.signal(SIGKILL);
        process.wait().await;
        if let Some(cause) = cause {
            return Err(ResumeError::Unusable(cause));
        }
        attempt += 1;
    }
}

/// The server's end of a loader's socket, with the `load` request written, and the loader's streams.
pub fn open_loader_stdio() -> std::io::Result<(UnixStream, Stdio)> {
    let (mut socket, loader_end) = UnixStream::pair()?;
    socket.write_all(&ControlRequest::Load.encode())?;
    let null = File::options().write(true).open("/dev/null")?;
    Ok((
        socket,
        Stdio {
            stdin: loader_end.into(),
            stdout: null.try_clone()?.into(),
            stderr: null.into(),
        },
    ))
}

/// A server that is short of descriptors or memory must not give up a sound image.
fn classify_open_error(error: cellblock_image::Error) -> ResumeError {
    match &error {
        cellblock_image::Error::Io { source, .. }
            if matches!(
                Errno::from_io_error(source),
                Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM)
            ) =>
        {
            ResumeError::Unavailable(ErrorKind::Unavailable.with_message(error))
        }
        _ => ResumeError::Unusable(error.to_string()),
    }
}

fn count_oom_kills(jail: &dyn KernelJail) -> u64 {
    jail.get_limit_counters()
        .map_or(0, |counters| counters.oom_kills)
}

async fn describe_loader_failure(
    host: &dyn KernelHost,
    jail: &dyn KernelJail,
    loader: &SharedProcess,
    earlier_oom_kills: u64,
) -> Option<String> {
    Some(match timeout(EXIT_TIMEOUT, loader.wait()).await.ok()? {
        _ if count_oom_kills(jail) > earlier_oom_kills => format!(
            "limits.memory_mb of {} is too little",
            host.get_kernel_settings().memory_mb
        ),
        Exit::Code(errno @ 1..) => format!(
            "its loader failed: {}",
            std::io::Error::from_raw_os_error(errno)
        ),
        exit => format!("its loader ended with {exit}"),
    })
}
