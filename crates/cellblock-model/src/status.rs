//! How an execution ended, and what happened to the kernel's variables.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Queued,
    Running,
    Ok,
    Error,
    Timeout,
    Interrupted,
    OutOfMemory,
    Crashed,
}

/// What became of the variables, from best to worst.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, ToSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Variables {
    #[default]
    Kept,
    /// As they were when the previous cell ended.
    RolledBack,
    /// Brought back from a snapshot, so some may be missing.
    Restored,
    /// The kernel is new and empty.
    Lost,
}

/// Writes the serialized name.
impl fmt::Display for Status {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// Writes the serialized name.
impl fmt::Display for Variables {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}
