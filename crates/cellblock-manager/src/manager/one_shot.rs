//! Runs one cell in a session that is created for it and then deleted.

use std::sync::Arc;

use bytes::Bytes;
use cellblock_kernel::execution::Report;
use cellblock_model::settings::{Origin, PYTHON_KERNEL, Seconds, SettingsRequest};
use cellblock_model::{ErrorKind, IoContext, Result};
use cellblock_workspace::FilePath;
use tokio::io::AsyncReadExt;

use super::Manager;
use crate::access::Caller;
use crate::handle::{Cell, Download, SessionHandle};

const MAX_ARGS_BYTES: usize = 256 << 10;
/// The maximum total size of the files that are returned.
const MAX_RETURNED_BYTES: u64 = 32 << 20;

#[derive(Default)]
pub struct OneShot {
    pub cell: Cell,
    pub settings: SettingsRequest,
    /// The cell's `sys.argv[1:]`.
    pub args: Vec<String>,
    pub files: Vec<(FilePath, Bytes)>,
    pub return_files: bool,
}

pub struct OneShotReport {
    pub report: Arc<Report>,
    /// The path and bytes of each file that the cell wrote, if `return_files` was set, up to 32 MiB in total.
    pub files: Vec<(String, Vec<u8>)>,
}

/// This future must not be cancelled.
pub(super) async fn run_one_shot(
    manager: Manager,
    caller: Caller,
    run: OneShot,
) -> Result<OneShotReport> {
    let OneShot {
        cell,
        mut settings,
        args,
        files,
        return_files,
    } = run;
    let args_bytes: usize = args.iter().map(|argument| argument.len() + 1).sum();
    if args_bytes > MAX_ARGS_BYTES {
        return Err(ErrorKind::TooLarge.with_message(format!(
            "args take {args_bytes} bytes; the maximum is {MAX_ARGS_BYTES}"
        )));
    }
    if !args.is_empty()
        && settings
            .kernel
            .as_deref()
            .is_some_and(|kernel| kernel != PYTHON_KERNEL)
    {
        return Err(ErrorKind::Invalid.with_message("args: only a python3 kernel takes them"));
    }
    settings.retention_s = Some(Some(Seconds::from_secs(0)));
    settings.checkpoints = Some(false);
    let session = manager
        .create_session_with_args(&caller, settings, Origin::Native, args)
        .await?
        .session;
    let outcome = run_cell_with_files(&session, cell, files, return_files).await;
    session.delete().await?;
    outcome
}

async fn run_cell_with_files(
    session: &SessionHandle,
    cell: Cell,
    inputs: Vec<(FilePath, Bytes)>,
    return_files: bool,
) -> Result<OneShotReport> {
    let workspace = session.open_files()?;
    for (path, bytes) in inputs {
        let mut upload = workspace
            .start_upload(&path, Some(bytes.len() as u64))
            .await?;
        upload.write(bytes).await?;
        upload.commit().await?;
    }
    let report = session.get_kernel(None)?.execute(cell).await?.wait().await;
    let (mut files, mut remaining_bytes) = (Vec::new(), MAX_RETURNED_BYTES);
    for change in report
        .get_unredacted_files()
        .iter()
        .filter(|_| return_files)
    {
        let opened = async { workspace.download(&FilePath::parse(&change.path)?).await }.await;
        if let Ok(Download::File { file, info, .. }) = opened
            && info.size <= remaining_bytes
        {
            let mut bytes = Vec::new();
            tokio::fs::File::from_std(file)
                .take(info.size)
                .read_to_end(&mut bytes)
                .await
                .context("read a file")?;
            remaining_bytes -= info.size;
            files.push((change.path.clone(), bytes));
        }
    }
    Ok(OneShotReport { report, files })
}
