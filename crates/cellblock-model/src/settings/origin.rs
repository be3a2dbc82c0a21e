//! What the Jupyter and E2B APIs store with a session.
//!
//! Unlike the user's metadata, none of it can be set through the native API, and neither a fork nor
//! a snapshot inherits it.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Metadata, Seconds};
use crate::{ErrorKind, Result};

const MAX_SERIALIZED_BYTES: usize = 64 << 10;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct AdapterState {
    pub origin: Origin,
    pub notebooks: Vec<NotebookBinding>,
}

/// The API that created a session.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    /// The native API, MCP or the command line.
    #[default]
    Native,
    Jupyter,
    E2b(SandboxOptions),
}

/// The properties of an E2B sandbox that have no equivalent in a session's settings.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct SandboxOptions {
    pub template: String,
    pub timeout: Seconds,
    pub auto_pause: bool,
    pub auto_resume: bool,
    /// The HMAC of the creating request's `Idempotency-Key` and its caller's name.
    pub idempotency_key: Option<String>,
    /// The working directory of each bash context, by context id.
    pub shells: BTreeMap<String, String>,
}

/// Binds a notebook's path to a kernel. Jupyter's API calls this a session.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct NotebookBinding {
    pub id: String,
    /// The id of the session that runs the notebook.
    pub kernel: String,
    pub path: String,
    pub name: String,
    pub r#type: String,
    /// An HMAC that identifies the binding's creator. Without it, the holder of a session token
    /// could direct another caller's notebook to that session.
    #[serde(default, rename = "seal")]
    pub signature: String,
}

impl From<Origin> for AdapterState {
    fn from(origin: Origin) -> Self {
        Self {
            origin,
            notebooks: Vec::new(),
        }
    }
}

impl AdapterState {
    pub fn check_size(&self) -> Result<()> {
        let size = serde_json::to_vec(self).map_or(usize::MAX, |json| json.len());
        if size > MAX_SERIALIZED_BYTES {
            return Err(ErrorKind::TooLarge.with_message(format!(
                "the session's notebook paths and sandbox contexts take {size} bytes; the maximum is {MAX_SERIALIZED_BYTES}"
            )));
        }
        Ok(())
    }

    /// Removes and returns the state that records of revision 0 hold inside `metadata`. A value of
    /// any other shape under one of those keys is the user's, and stays.
    pub fn extract_from_metadata(metadata: &mut Metadata, session_id: &str) -> Self {
        fn take<T: DeserializeOwned>(metadata: &mut Metadata, key: &str) -> Option<T> {
            let value = T::deserialize(metadata.get(key)?).ok()?;
            metadata.shift_remove(key);
            Some(value)
        }
        let mut notebooks: Vec<NotebookBinding> =
            take(metadata, "jupyter_sessions").unwrap_or_default();
        // A binding to another session was copied by a fork or a snapshot, and so was the marker.
        let is_copy = notebooks.iter().any(|binding| binding.kernel != session_id);
        notebooks.retain(|binding| binding.kernel == session_id);
        let has_jupyter_marker = take(metadata, "jupyter_kernel") == Some(true);
        let origin = match take(metadata, "cellblock.e2b") {
            Some(options) => Origin::E2b(options),
            None if has_jupyter_marker && !is_copy => Origin::Jupyter,
            None => Origin::Native,
        };
        Self { origin, notebooks }
    }
}
