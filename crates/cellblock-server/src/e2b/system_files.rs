//! Reads the jail's paths outside the workspace and `/tmp`, such as `/etc` and `/data`.
//!
//! A command inside the jail does the reading, so no path can resolve to a host file.

use std::io;

use axum::body::Body;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use cellblock_manager::commands::{CommandRequest, CommandStatus};
use cellblock_manager::output::{self, Event};
use cellblock_workspace::{Entry, EntryKind, MAX_DEPTH};
use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use serde_json::Value;

use super::error::{E2bError, E2bResult};
use super::filesystem::{describe_entry, to_absolute_path};
use super::processes::ScopedCommand;
use super::sandbox::Sandbox;

const MAX_LISTING_BYTES: usize = 4 << 20;
/// The `-printf` format: type, symlink target's type, size, mode, mtime, owner, symlink target and
/// path.
const FIND_FORMAT: &str = r"%y\0%Y\0%s\0%m\0%Ts\0%u\0%l\0%p\0";

struct HelperCommand(ScopedCommand);

impl HelperCommand {
    async fn start(sandbox: &Sandbox, argv: &[&str]) -> E2bResult<Self> {
        let env = [("LC_ALL", "C"), ("PATH", "/usr/bin:/bin")];
        let request = CommandRequest {
            argv: argv.iter().map(|&argument| argument.to_owned()).collect(),
            env: env
                .map(|(name, value)| (name.to_owned(), value.to_owned()))
                .into(),
            ..Default::default()
        };
        ScopedCommand::start(sandbox, request).await.map(Self)
    }

    /// Returns the next chunk of stdout, `None` after a successful exit, or stderr as an error.
    async fn read_chunk(&mut self) -> E2bResult<Option<String>> {
        while let Some(entry) = self.0.output.next().await {
            let output::Entry::Event { event, .. } = entry else {
                return Err(E2bError::invalid(
                    "part of the file was dropped because the client read too slowly",
                ));
            };
            if let Event::Stdout { text } = &*event {
                return Ok(Some(text.clone()));
            }
        }
        let report = self.0.command.get_report();
        let stderr = report.reason.or(report.stderr).unwrap_or_default();
        match (report.status, stderr.trim()) {
            (CommandStatus::Ok, _) => Ok(None),
            (_, cause) if cause.ends_with("No such file or directory") => {
                Err(E2bError::not_found(cause))
            }
            (_, cause) => Err(E2bError::invalid(format!("{cause:.500}"))),
        }
    }
}

pub(super) async fn stat_path(sandbox: &Sandbox, path: &str) -> E2bResult<Value> {
    let found = run_find(sandbox, &to_absolute_path(path), 0).await?.pop();
    found.ok_or_else(|| E2bError::not_found(format!("{path:.200} does not exist")))
}

pub(super) async fn list_directory(
    sandbox: &Sandbox,
    path: &str,
    depth: usize,
) -> E2bResult<Vec<Value>> {
    // The trailing slash makes `find` follow a symlink and reject a regular file.
    let directory = format!("{}/", to_absolute_path(path).trim_end_matches('/'));
    let mut entries: Vec<_> = run_find(sandbox, &directory, depth)
        .await?
        .into_iter()
        .skip(1)
        .collect();
    entries.sort_by(|first, second| first["path"].as_str().cmp(&second["path"].as_str()));
    Ok(entries)
}

async fn run_find(sandbox: &Sandbox, path: &str, depth: usize) -> E2bResult<Vec<Value>> {
    let depth = depth.min(MAX_DEPTH).to_string();
    let mut helper = HelperCommand::start(
        sandbox,
        &["find", path, "-maxdepth", &depth, "-printf", FIND_FORMAT],
    )
    .await?;
    let mut listing = String::new();
    loop {
        match helper.read_chunk().await {
            Ok(Some(chunk)) if listing.len() < MAX_LISTING_BYTES => listing += &chunk,
            Ok(Some(_)) => {
                return Err(E2bError::invalid(
                    "the listing is larger than 4 MiB: request a smaller depth",
                ));
            }
            // `find` exits with 1 for an unreadable subdirectory; keep the other entries.
            Err(error)
                if listing.is_empty() || helper.0.command.get_summary().exit_code != Some(1) =>
            {
                return Err(error);
            }
            _ => break,
        }
    }
    let fields: Vec<_> = listing.split('\0').collect();
    Ok(fields
        .as_chunks()
        .0
        .iter()
        .filter_map(parse_entry)
        .collect())
}

fn parse_entry(
    &[kind, target_kind, size, mode, time, owner, target, path]: &[&str; 8],
) -> Option<Value> {
    let parse_kind = |letter| match letter {
        "d" => EntryKind::Directory,
        "l" | "L" | "N" => EntryKind::Symlink,
        _ => EntryKind::File,
    };
    let entry = Entry {
        path: path.to_owned(),
        kind: parse_kind(kind),
        size: size.parse().ok()?,
        mode: u32::from_str_radix(mode, 8).ok()?,
        modified: Timestamp::from_second(time.parse().ok()?).ok()?,
        target: (!target.is_empty()).then(|| target.to_owned()),
    };
    Some(describe_entry(&entry, parse_kind(target_kind), Some(owner)))
}

/// Command output is decoded as text, so the file is transferred as base64.
pub(super) async fn read_file(sandbox: &Sandbox, path: &str) -> E2bResult<Body> {
    let mut helper =
        HelperCommand::start(sandbox, &["base64", "--wrap=0", &to_absolute_path(path)]).await?;
    // Read the first chunk now, so that a failure to open the file becomes an HTTP error.
    let first = helper.read_chunk().await?.unwrap_or_default();
    let chunks = stream::try_unfold((helper, first), async |(mut helper, mut encoded)| {
        while encoded.len() < 4 {
            match helper.read_chunk().await.map_err(io::Error::other)? {
                Some(chunk) => encoded += &chunk,
                None => return io::Result::Ok(None),
            }
        }
        let (complete, rest) = encoded.as_bytes().split_at(encoded.len() / 4 * 4);
        let bytes = BASE64_STANDARD.decode(complete).map_err(io::Error::other)?;
        Ok(Some((
            bytes,
            (helper, String::from_utf8_lossy(rest).into_owned()),
        )))
    });
    Ok(Body::from_stream(chunks.boxed()))
}
