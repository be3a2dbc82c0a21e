//! The notices that accompany a result.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The serialized names are part of the API and of the stored history.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum NoticeCode {
    CheckpointFailed,
    DiskLimit,
    DisplayTruncated,
    DisplaysTruncated,
    ErrorTruncated,
    FilesTruncated,
    KernelReplaced,
    MemoryLimit,
    NotRestored,
    NotRolledBack,
    OutputTruncated,
    ProcessLimit,
    RestartRequired,
    Restored,
    RestoredDifferently,
    RolledBack,
    SecretsLost,
    SnapshotSetAside,
    StaleSnapshot,
    StderrTruncated,
    StdoutTruncated,
    VariablesLost,
    Woken,
    /// A code that another release stored. It is served unchanged.
    #[serde(untagged)]
    Unknown(String),
}

/// Writes the serialized name.
impl fmt::Display for NoticeCode {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// Something that the caller must know, such as what was cut.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Notice {
    #[schema(value_type = String)]
    pub code: NoticeCode,
    pub message: String,
}

impl Notice {
    pub fn new(code: NoticeCode, message: impl Into<String>) -> Self {
        Self {
            code,
            message: message.into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn known_and_unknown_codes_survive_a_round_trip() {
        for (name, expected) in [
            ("snapshot_set_aside", NoticeCode::SnapshotSetAside),
            ("added_later", NoticeCode::Unknown("added_later".into())),
        ] {
            let code: NoticeCode = serde_json::from_value(json!(name)).unwrap();
            assert_eq!(code, expected);
            assert_eq!((json!(code), code.to_string()), (json!(name), name.into()));
        }
    }
}
