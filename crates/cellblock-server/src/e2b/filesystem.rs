//! Filesystem operations: stat, list, create directory, move and remove.

use axum::http::StatusCode;
use cellblock_manager::{ErrorKind, Files};
use cellblock_workspace::{Entry, EntryKind, FilePath};
use serde::Deserialize;
use serde_json::{Value, json};

use super::access::SANDBOX_ID_HEADER;
use super::connect::unary;
use super::error::{E2bError, E2bResult};
use super::sandbox::Sandbox;
use super::state::E2bState;
use super::system_files;
use crate::http::{Routes, RoutingKey};

pub(super) const HOME: &str = "/home/user";

pub(super) fn routes() -> Routes<E2bState> {
    Routes::keyed_by(RoutingKey::Header(SANDBOX_ID_HEADER))
        .route("/filesystem.Filesystem/Stat", unary(stat_path))
        .route("/filesystem.Filesystem/ListDir", unary(list_directory))
        .route("/filesystem.Filesystem/MakeDir", unary(create_directory))
        .route("/filesystem.Filesystem/Move", unary(move_path))
        .route("/filesystem.Filesystem/Remove", unary(remove_path))
}

/// Resolves `path`, which may be relative or start with `~`, against `HOME`.
pub(super) fn to_absolute_path(path: &str) -> String {
    match path.split('/').next() {
        _ if path.starts_with('/') => path.to_owned(),
        Some("" | "~") => format!("{HOME}{}", path.trim_start_matches('~')),
        _ => format!("{HOME}/{path}"),
    }
}

/// Parses a path that the caller may modify or watch.
pub(super) fn parse_writable_path(path: &str) -> E2bResult<FilePath> {
    FilePath::parse_jail_path(path).map_err(|error| match error {
        cellblock_workspace::Error::OutsideWorkspace(_) => E2bError::unsupported(format!(
            "changing or watching {path:.200}: a sandbox's own files are in {HOME} and /tmp"
        )),
        other => other.into(),
    })
}

/// `owner` is `None` for the sandbox's user.
pub(super) fn describe_entry(entry: &Entry, kind: EntryKind, owner: Option<&str>) -> Value {
    let letter = match entry.kind {
        EntryKind::Directory => 'd',
        EntryKind::Symlink => 'L',
        _ => '-',
    };
    let bits = "rwxrwxrwx".chars().zip((0..9).rev());
    let bits = bits.map(|(letter, bit)| {
        if entry.mode >> bit & 1 == 1 {
            letter
        } else {
            '-'
        }
    });
    let (path, owner) = (entry.to_jail_path(), owner.unwrap_or("user"));
    json!({
        "name": path.rsplit('/').next(),
        "path": path,
        "type": match kind {
            EntryKind::Directory => "FILE_TYPE_DIRECTORY",
            EntryKind::Symlink => "FILE_TYPE_SYMLINK",
            EntryKind::File | EntryKind::Other => "FILE_TYPE_FILE",
        },
        "size": entry.size,
        "mode": entry.mode & 0o777,
        "permissions": std::iter::once(letter).chain(bits).collect::<String>(),
        "owner": owner,
        "group": owner,
        "modifiedTime": entry.modified,
        "isSymlink": entry.kind == EntryKind::Symlink,
        "symlinkTarget": entry.target,
    })
}

/// As in E2B, a symlink is reported with its target's type.
pub(super) async fn describe_workspace_entry(files: &Files, entry: &Entry) -> Value {
    let target = entry.target.as_ref().and_then(|target| {
        let target_path = std::path::Path::new(&entry.to_jail_path()).with_file_name(target);
        FilePath::parse_jail_path(target_path.to_str()?).ok()
    });
    let kind = match target {
        Some(target) => files
            .stat(&target)
            .await
            .map_or(entry.kind, |target| target.kind),
        None => entry.kind,
    };
    describe_entry(entry, kind, None)
}

#[derive(Deserialize)]
struct PathRequest {
    #[serde(default)]
    path: String,
    #[serde(default)]
    depth: usize,
}

async fn stat_path(sandbox: Sandbox, PathRequest { path, .. }: PathRequest) -> E2bResult<Value> {
    let files = sandbox.session.open_files()?;
    let found = async { files.stat(&FilePath::parse_jail_path(&path)?).await };
    let entry = match found.await {
        Ok(entry) => describe_workspace_entry(&files, &entry).await,
        Err(error) if error.kind == ErrorKind::Forbidden => {
            system_files::stat_path(&sandbox, &path).await?
        }
        // `ENOTDIR`: a parent component of the path is a file.
        Err(error) if error.kind == ErrorKind::Conflict => return Err(E2bError::not_found(error)),
        Err(error) => return Err(error.into()),
    };
    Ok(json!({"entry": entry}))
}

async fn list_directory(
    sandbox: Sandbox,
    PathRequest { path, depth }: PathRequest,
) -> E2bResult<Value> {
    let (files, depth) = (sandbox.session.open_files()?, depth.max(1));
    let found = async {
        files
            .list_entries(&FilePath::parse_jail_path(&path)?, depth)
            .await
    };
    let mut entries = Vec::new();
    match found.await {
        Err(error) if error.kind == ErrorKind::Forbidden => {
            entries = system_files::list_directory(&sandbox, &path, depth).await?;
        }
        found => {
            for entry in found? {
                entries.push(describe_workspace_entry(&files, &entry).await);
            }
        }
    }
    Ok(json!({"entries": entries}))
}

async fn create_directory(
    sandbox: Sandbox,
    PathRequest { path, .. }: PathRequest,
) -> E2bResult<Value> {
    let (files, path) = (sandbox.session.open_files()?, parse_writable_path(&path)?);
    let is_directory = |entry: Entry| entry.kind == EntryKind::Directory;
    match files.create_directory(&path).await {
        Err(error)
            if files.stat(&path).await.is_ok_and(is_directory)
                && error.kind != ErrorKind::Forbidden =>
        {
            Err(E2bError::new(StatusCode::CONFLICT, error))
        }
        created => Ok(json!({"entry": describe_workspace_entry(&files, &created?).await})),
    }
}

#[derive(Deserialize)]
struct MoveRequest {
    source: String,
    destination: String,
}

async fn move_path(sandbox: Sandbox, request: MoveRequest) -> E2bResult<Value> {
    let (from, to) = (
        parse_writable_path(&request.source)?,
        parse_writable_path(&request.destination)?,
    );
    let files = sandbox.session.open_files()?;
    let entry = files.rename(&from, &to).await?;
    Ok(json!({"entry": describe_workspace_entry(&files, &entry).await}))
}

/// As in E2B, removing a path that does not exist succeeds.
async fn remove_path(sandbox: Sandbox, PathRequest { path, .. }: PathRequest) -> E2bResult<Value> {
    match sandbox
        .session
        .open_files()?
        .remove(&parse_writable_path(&path)?)
        .await
    {
        Err(error) if error.kind != ErrorKind::NotFound => Err(error.into()),
        _ => Ok(json!({})),
    }
}
