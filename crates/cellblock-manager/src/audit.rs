//! The audit log: one line of JSON for each action and each outcome.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::Value;

use crate::config::AuditConfig;
use crate::metrics::Metrics;
use cellblock_model::settings::{MEBIBYTE, Seconds, Secrets};
use cellblock_model::{AuditEvent, IoContext, Result};

/// Each string in an entry, such as a cell's source, is truncated to this length.
const MAX_STRING_BYTES: usize = 16 << 10;
/// The number of digits in a rotated log's extension, a Unix time in milliseconds.
const TIMESTAMP_DIGITS: usize = 13;

pub(crate) struct AuditLog {
    path: PathBuf,
    rotate_bytes: u64,
    retention: Option<Seconds>,
    log: Mutex<LogFile>,
    metrics: Arc<Metrics>,
}

struct LogFile {
    file: File,
    bytes: u64,
}

#[derive(Serialize)]
pub(crate) struct AuditEntry<'a> {
    pub(crate) event: AuditEvent,
    /// `server` for actions that no caller requested.
    pub(crate) caller: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) session: Option<&'a str>,
    /// An object whose fields are merged into the entry.
    #[serde(flatten)]
    pub(crate) details: &'a Value,
}

/// Redacts and truncates each string value in `details`. Keys are constants, and are left unchanged.
pub(crate) fn sanitize_details(details: &mut Value, secrets: &Secrets) {
    match details {
        Value::String(text) => {
            secrets.redact(text);
            text.truncate(text.floor_char_boundary(MAX_STRING_BYTES));
        }
        Value::Array(items) => items
            .iter_mut()
            .for_each(|item| sanitize_details(item, secrets)),
        Value::Object(fields) => fields
            .values_mut()
            .for_each(|field| sanitize_details(field, secrets)),
        _ => {}
    }
}

impl AuditLog {
    pub(crate) fn open(
        config: &AuditConfig,
        default_path: PathBuf,
        metrics: Arc<Metrics>,
    ) -> Result<Self> {
        let path = config.path.clone().unwrap_or(default_path);
        let log = LogFile::open(&path).context(format_args!("open {}", path.display()))?;
        let audit = Self {
            path: std::path::absolute(path).context("resolve the audit log's path")?,
            rotate_bytes: config.rotate_mb.saturating_mul(MEBIBYTE),
            retention: config.retention_s,
            log: Mutex::new(log),
            metrics,
        };
        audit.delete_expired();
        Ok(audit)
    }

    /// Uses one unbuffered `write`, so that SIGKILL can neither lose nor split a line.
    pub(crate) fn record(&self, entry: AuditEntry<'_>) {
        self.metrics.count_event(entry.event);
        if let Err(error) = self.append(entry) {
            tracing::error!(%error, "cannot write the audit log");
        }
    }

    fn append(&self, entry: AuditEntry<'_>) -> io::Result<()> {
        #[derive(Serialize)]
        struct Line<'a> {
            time: Timestamp,
            #[serde(flatten)]
            entry: AuditEntry<'a>,
        }
        let mut line = serde_json::to_vec(&Line {
            time: Timestamp::now(),
            entry,
        })?;
        line.push(b'\n');
        let mut log = self.log.lock();
        let is_full = log.bytes > self.rotate_bytes;
        if is_full && let Err(error) = self.rotate(&mut log) {
            tracing::error!(%error, "cannot rotate the audit log");
        }
        log.bytes += line.len() as u64;
        let written = log.file.write_all(&line);
        drop(log);
        if is_full {
            self.delete_expired();
        }
        written
    }

    fn rotate(&self, log: &mut LogFile) -> io::Result<()> {
        // If the rotation fails, the next attempt is after another `rotate_bytes`.
        log.bytes = 0;
        match self.path.symlink_metadata() {
            // A symlink or a device, such as `/dev/stdout`, is never renamed.
            Ok(found) if !found.is_file() => return Ok(()),
            Ok(_) => {
                // The name is unique, so that a flood of entries cannot overwrite older logs.
                let time = Timestamp::now().as_millisecond().to_string();
                fs::rename(&self.path, self.path.with_added_extension(time))?;
            }
            // The operator has renamed or deleted the file.
            Err(_) => {}
        }
        *log = LogFile::open(&self.path)?;
        Ok(())
    }

    /// Deletes by age and never by count, so that a flood of entries cannot evict a recent log.
    fn delete_expired(&self) {
        let (Some(retention), Some(directory)) = (self.retention, self.path.parent()) else {
            return;
        };
        let oldest_kept = Timestamp::now() - retention.duration();
        for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
            let path = entry.path();
            if self
                .parse_rotation_time(&path)
                .is_some_and(|at| at < oldest_kept)
                && let Err(error) = fs::remove_file(&path)
            {
                tracing::warn!(path = %path.display(), %error, "cannot delete an old audit log");
            }
        }
    }

    /// None for any file that [`Self::rotate`] did not name, such as logrotate's `audit.jsonl.1`.
    fn parse_rotation_time(&self, path: &Path) -> Option<Timestamp> {
        let time = path.extension()?.to_str()?;
        let is_rotated_log = time.len() == TIMESTAMP_DIGITS && path.with_extension("") == self.path;
        Timestamp::from_millisecond(time.parse().ok().filter(|_| is_rotated_log)?).ok()
    }
}

impl LogFile {
    fn open(path: &Path) -> io::Result<Self> {
        let file = OpenOptions::new()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(path)?;
        Ok(Self {
            bytes: file.metadata()?.len(),
            file,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Writes 2.5 MiB to a log that rotates at 1 MiB. Returns the file count and the line count.
    fn write_entries(directory: &Path, after_open: impl FnOnce(&Path)) -> (usize, usize) {
        let config = AuditConfig {
            rotate_mb: 1,
            ..AuditConfig::default()
        };
        let audit = AuditLog::open(&config, directory.join("audit.jsonl"), Arc::default()).unwrap();
        after_open(&audit.path);
        let details = &serde_json::json!({"code": "x".repeat(128 << 10)});
        for _ in 0..20 {
            let (event, caller, session) = (AuditEvent::Created, "server", None);
            audit.record(AuditEntry {
                event,
                caller,
                session,
                details,
            });
        }
        let paths = fs::read_dir(directory)
            .unwrap()
            .map(|entry| entry.unwrap().path());
        let files = paths.filter(|path| !path.is_symlink());
        let lines: Vec<_> = files
            .map(|path| fs::read_to_string(path).unwrap().lines().count())
            .collect();
        (lines.len(), lines.iter().sum())
    }

    #[test]
    fn rotation_loses_no_line_even_if_the_log_was_moved_away() {
        let [untouched, moved] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        assert_eq!(write_entries(untouched.path(), |_| ()), (3, 20));
        let move_away = |log: &Path| fs::rename(log, log.with_extension("moved")).unwrap();
        assert_eq!(write_entries(moved.path(), move_away), (3, 20));
    }

    #[test]
    fn only_rotated_logs_past_a_retention_that_was_set_are_deleted() {
        let directory = tempfile::tempdir().unwrap();
        let recent = format!("audit.jsonl.{}", Timestamp::now().as_millisecond());
        let old = "audit.jsonl.1700000000000";
        let files = [old, &recent, "audit.jsonl.1", "other.1700000000000"]
            .map(|name| directory.path().join(name));
        files.iter().for_each(|file| fs::write(file, "").unwrap());
        let list_surviving = |retention_s| {
            let config = AuditConfig {
                retention_s,
                ..AuditConfig::default()
            };
            AuditLog::open(
                &config,
                directory.path().join("audit.jsonl"),
                Arc::default(),
            )
            .unwrap();
            files.each_ref().map(|file| file.exists())
        };
        assert_eq!(list_surviving(None), [true; 4]);
        let an_hour = Some(Seconds::from_secs(3600));
        assert_eq!(list_surviving(an_hour), [false, true, true, true]);
    }

    #[test]
    fn a_symlink_is_not_rotated() {
        let directory = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink("elsewhere", directory.path().join("audit.jsonl")).unwrap();
        assert_eq!(write_entries(directory.path(), |_| ()), (1, 20));
    }
}
