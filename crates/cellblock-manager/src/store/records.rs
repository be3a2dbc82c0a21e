//! The JSON records of sessions and snapshots.
//!
//! Their field names are part of the on-disk format, and a new field needs a default. A directory
//! without a record is incomplete, and is deleted when the server starts.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use cellblock_kernel::connection::Loss;
use cellblock_kernel::host::KernelInfo;
use cellblock_kernel::supervisor::PendingNotices;
use cellblock_model::settings::{AdapterState, Settings};
use cellblock_model::{IoContext, Result};
use jiff::Timestamp;
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::StateDirectory;
use super::files::{Durability, remove_tree_or_warn, replace_file};

/// Revision 0, which has no `revision` field, kept the [`AdapterState`] inside `metadata`.
const REVISION: u32 = 1;
const SESSION_FILE: &str = "session.json";
const SNAPSHOT_FILE: &str = "snapshot.json";

#[derive(Deserialize, Serialize)]
pub(crate) struct SessionRecord {
    pub(crate) id: String,
    pub(crate) owner: String,
    pub(crate) created_at: Timestamp,
    pub(crate) last_active: Timestamp,
    /// `None` while the session has processes, and therefore also after a crash of the server.
    pub(crate) hibernated_at: Option<Timestamp>,
    #[serde(deserialize_with = "deserialize_settings")]
    pub(crate) settings: Settings,
    #[serde(default)]
    pub(crate) adapters: AdapterState,
    /// The secrets themselves are never stored.
    #[serde(default)]
    pub(crate) had_secrets: bool,
    pub(crate) kernels: Vec<KernelInfo>,
    /// What each kernel's next result must report, by kernel id.
    #[serde(default, rename = "untold")]
    pub(crate) pending_notices: BTreeMap<String, PendingNotices>,
}

#[derive(Clone, Deserialize, Serialize, ToSchema)]
#[schema(as = Snapshot)]
pub struct SnapshotInfo {
    pub id: String,
    pub name: Option<String>,
    pub session_id: String,
    #[schema(value_type = String, format = DateTime)]
    pub created_at: Timestamp,
    pub bytes: u64,
    /// What could not be saved.
    pub skipped: Vec<Loss>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct SnapshotRecord {
    pub(crate) info: SnapshotInfo,
    pub(crate) owner: String,
    #[serde(deserialize_with = "deserialize_settings")]
    pub(crate) settings: Settings,
    pub(crate) kernels: Vec<KernelInfo>,
    /// The ids of the kernels whose variables had been lost, or could not be saved.
    #[serde(default)]
    pub(crate) lost_kernels: Vec<String>,
}

#[derive(Deserialize)]
struct Header {
    #[serde(default)]
    revision: u32,
}

#[derive(Serialize)]
struct Versioned<T> {
    revision: u32,
    #[serde(flatten)]
    record: T,
}

impl SessionRecord {
    pub(super) fn read_all(parent: &Path) -> Result<Vec<Self>> {
        read_records(parent, SESSION_FILE, |record: &mut Self| {
            record.adapters =
                AdapterState::extract_from_metadata(&mut record.settings.metadata, &record.id);
        })
    }

    pub(crate) fn write(&self, directory: &StateDirectory, durability: Durability) -> Result<()> {
        write_record(&directory.as_path().join(SESSION_FILE), self, durability)
    }

    pub(crate) fn remove(directory: &StateDirectory) {
        let _ = fs::remove_file(directory.as_path().join(SESSION_FILE));
    }
}

impl SnapshotRecord {
    pub(super) fn read_all(parent: &Path) -> Result<Vec<Self>> {
        read_records(parent, SNAPSHOT_FILE, |record: &mut Self| {
            AdapterState::extract_from_metadata(
                &mut record.settings.metadata,
                &record.info.session_id,
            );
        })
    }

    pub(super) fn write(&self, directory: &StateDirectory) -> Result<()> {
        write_record(
            &directory.as_path().join(SNAPSHOT_FILE),
            self,
            Durability::Synced,
        )
    }

    pub(super) fn remove(directory: &StateDirectory) {
        let _ = fs::remove_file(directory.as_path().join(SNAPSHOT_FILE));
    }
}

impl SnapshotInfo {
    /// A pagination cursor that sorts by creation time.
    pub fn cursor(&self) -> String {
        build_cursor(self.created_at, &self.id)
    }
}

/// A pagination cursor whose lexicographic order is the order of creation.
pub(crate) fn build_cursor(created_at: Timestamp, id: &str) -> String {
    format!("{:016x}-{id}", created_at.as_microsecond())
}

fn write_record(path: &Path, record: &impl Serialize, durability: Durability) -> Result<()> {
    let versioned = Versioned {
        revision: REVISION,
        record,
    };
    let json = serde_json::to_vec(&versioned).context("serialize a record")?;
    replace_file(path, &json, durability)
}

/// Reads `file_name` in each subdirectory of `parent`, and applies `migrate` to those of revision 0.
fn read_records<T: DeserializeOwned>(
    parent: &Path,
    file_name: &str,
    migrate: impl Fn(&mut T),
) -> Result<Vec<T>> {
    let operation = format!("read {}", parent.display());
    let mut records = Vec::new();
    for entry in fs::read_dir(parent).context(&operation)? {
        let directory = entry.context(&operation)?.path();
        let json = fs::read(directory.join(file_name));
        match json.and_then(|json| {
            Ok((
                serde_json::from_slice(&json)?,
                serde_json::from_slice(&json)?,
            ))
        }) {
            Ok((Header { revision }, mut record)) => {
                if revision == 0 {
                    migrate(&mut record);
                }
                records.push(record);
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                remove_tree_or_warn(&directory)
            }
            // The directory may hold the only copy of a user's data, so it is left for the operator.
            Err(error) => {
                tracing::error!(directory = %directory.display(), %error, "cannot read {file_name}")
            }
        }
    }
    Ok(records)
}

/// Gives the default value to each setting that did not exist when the record was written.
fn deserialize_settings<'de, D: Deserializer<'de>>(input: D) -> Result<Settings, D::Error> {
    fn fill_defaults(stored: &mut Value, defaults: &Value) {
        if let (Value::Object(stored), Value::Object(defaults)) = (stored, defaults) {
            for (name, default) in defaults {
                fill_defaults(
                    stored.entry(name).or_insert_with(|| default.clone()),
                    default,
                );
            }
        }
    }
    let mut stored = Value::deserialize(input)?;
    fill_defaults(&mut stored, &json!(Settings::default()));
    Settings::deserialize(stored).map_err(D::Error::custom)
}
