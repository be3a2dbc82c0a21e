//! A jail's network access: the package [`Index`] relay, and [`Egress`] to allowed hosts.
//!
//! Both serve listeners that the caller created in the jail's network namespace, and treat every
//! client as untrusted. Neither has a notion of sessions: log records inherit the span in which
//! `serve` is polled.

mod connection;
mod egress;
mod http;
mod index;
mod settings;

pub use egress::{Egress, Forward, HostRule, HostRuleError};
pub use index::{Index, IndexConfig, IndexError};
pub use settings::{IndexSettings, NetworkSettings, PackageSource, SettingsError, SourceKind};
