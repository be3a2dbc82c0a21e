//! Environment variables whose values are never returned, logged or stored.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::sync::OnceLock;

use serde::Deserialize;
use tokio::task::block_in_place;

use crate::redaction::Redactor;

/// The limit on the total size of `replaced_values`. The oldest are evicted first.
const MAX_REPLACED_BYTES: usize = 128 << 10;

#[derive(Clone, Default, Deserialize)]
#[serde(transparent)]
pub struct Secrets {
    variables: BTreeMap<String, String>,
    /// A running cell or a variable may still hold these, so they are still redacted.
    #[serde(skip)]
    replaced_values: VecDeque<String>,
    #[serde(skip)]
    redactor: OnceLock<Redactor>,
}

impl fmt::Debug for Secrets {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} secrets", self.variables.len())
    }
}

impl PartialEq for Secrets {
    fn eq(&self, other: &Self) -> bool {
        self.variables == other.variables
    }
}

impl Secrets {
    pub fn variables(&self) -> &BTreeMap<String, String> {
        &self.variables
    }

    /// Adds the variables of `other`, replacing those with the same name.
    pub fn extend(&mut self, other: Self) {
        for (name, value) in other.variables {
            self.replaced_values.retain(|replaced| *replaced != value);
            let previous = self.variables.insert(name, value.clone());
            self.replaced_values
                .extend(previous.filter(|previous| *previous != value && !previous.is_empty()));
        }
        let mut total_bytes: usize = self.replaced_values.iter().map(String::len).sum();
        while total_bytes > MAX_REPLACED_BYTES {
            total_bytes -= self
                .replaced_values
                .pop_front()
                .map_or(0, |oldest| oldest.len());
        }
        self.redactor.take();
    }

    pub fn redact(&self, text: &mut String) {
        if let Some(redactor) = self.redactor() {
            redactor.redact_text(text);
        }
    }

    /// `None` if there are no secrets. The first call requires a multi-threaded Tokio runtime.
    pub fn redactor(&self) -> Option<&Redactor> {
        if self.variables.is_empty() {
            return None;
        }
        let values = self.variables.values().chain(&self.replaced_values);
        let build = || Redactor::new(values.map(String::as_str));
        // For the largest secrets, building the automaton would stall this worker's other tasks.
        let initialize = || block_in_place(|| self.redactor.get_or_init(build));
        Some(self.redactor.get().unwrap_or_else(initialize))
    }
}
