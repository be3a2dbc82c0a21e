//! A duration in the API's representation.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize, Serializer};
use utoipa::ToSchema;

/// 100 years, so that adding any value to a timestamp cannot overflow.
const MAX_SECONDS: f64 = 3_155_760_000.0;

/// Seconds, whole or not.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Deserialize, ToSchema)]
#[serde(try_from = "f64")]
pub struct Seconds(f64);

impl Seconds {
    pub const fn from_secs(seconds: u32) -> Self {
        Self(seconds as f64)
    }

    pub fn duration(self) -> Duration {
        Duration::from_secs_f64(self.0)
    }
}

impl TryFrom<f64> for Seconds {
    type Error = String;

    fn try_from(seconds: f64) -> Result<Self, String> {
        if (0.0..=MAX_SECONDS).contains(&seconds) {
            Ok(Self(seconds.abs()))
        } else {
            Err(format!(
                "{seconds:?} is not a number of seconds from 0 to {MAX_SECONDS}"
            ))
        }
    }
}

impl Serialize for Seconds {
    /// Whole numbers have no fraction, so that typed clients can read them as integers.
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        if self.0.fract() == 0.0 {
            output.serialize_u64(self.0 as u64)
        } else {
            output.serialize_f64(self.0)
        }
    }
}

impl fmt::Display for Seconds {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}
