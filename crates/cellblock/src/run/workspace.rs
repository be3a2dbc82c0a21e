//! Copies inputs into the workspace, and changed files out of it.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::Context;
use bytes::BytesMut;
use cellblock_manager::{Download, Files};
use cellblock_workspace::{FileInfo, FilePath, MAX_PAGE_FILES};
use tokio::io::AsyncReadExt;

use super::inputs::Input;
use super::runner::Runner;

const CHUNK_BYTES: usize = 1 << 20;

/// The workspace's files, by path.
pub(super) type Listing = BTreeMap<String, FileInfo>;

pub(super) async fn upload_inputs(inputs: &[Input], files: &Files) -> anyhow::Result<()> {
    for input in inputs.iter().filter(|input| !input.jail_path.is_root()) {
        let uploaded = upload_input(input, files).await;
        uploaded
            .with_context(|| format!("cannot copy {} into the jail", input.source.display()))?;
    }
    Ok(())
}

async fn upload_input(input: &Input, files: &Files) -> anyhow::Result<()> {
    if input.is_directory {
        return Ok(files.create_directory(&input.jail_path).await.map(drop)?);
    }
    let mut file = tokio::fs::File::open(&input.source).await?;
    let size = file.metadata().await?.len();
    let mut upload = files.start_upload(&input.jail_path, Some(size)).await?;
    loop {
        let mut chunk = BytesMut::with_capacity(CHUNK_BYTES);
        if file.read_buf(&mut chunk).await? == 0 {
            return Ok(upload.commit().await.map(drop)?);
        }
        upload.write(chunk.freeze()).await?;
    }
}

/// Lists the whole workspace. A run compares two listings, because the list of changed files in a
/// cell's report is truncated.
pub(super) async fn list_files(files: &Files) -> anyhow::Result<Listing> {
    let (mut listing, mut after) = (Listing::new(), None);
    loop {
        let page = files.list_files(None, after, MAX_PAGE_FILES).await?;
        listing.extend(page.files.into_iter().map(|file| (file.path.clone(), file)));
        after = page.next;
        if after.is_none() {
            return Ok(listing);
        }
    }
}

pub(super) async fn save_changes(
    files: &Files,
    initial_files: &Listing,
    runner: &mut Runner<'_>,
) -> anyhow::Result<()> {
    for (path, info) in list_files(files).await? {
        if initial_files.get(&path) == Some(&info) || is_cache(&path) {
            continue;
        }
        match async { files.download(&FilePath::parse(&path)?).await }.await {
            Ok(Download::File { file, info, .. }) => runner.save(&path, file.take(info.size)).await,
            Ok(Download::Archive(_)) => {}
            Err(error) => {
                runner
                    .report_loss(format!("cannot save {path}: {error}"))
                    .await
            }
        }
    }
    Ok(())
}

/// The workspace is also `$HOME`, where tools keep caches in hidden directories.
fn is_cache(path: &str) -> bool {
    path.starts_with('.') && path.contains('/') || path.split('/').any(|name| name == "__pycache__")
}
