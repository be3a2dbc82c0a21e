//! The server-wide objects that every session uses.

use std::sync::Arc;

use super::Registry;
use crate::access::Tokens;
use crate::admission::Admission;
use crate::audit::AuditLog;
use crate::config::{Config, DefaultSettings};
use crate::metrics::Metrics;
use crate::precheck::Precheck;
use crate::store::Store;

/// This type has no behaviour of its own. What depends on the Python environment is in `Runtime`.
pub(crate) struct Services {
    pub(crate) config: Arc<Config>,
    pub(crate) defaults: DefaultSettings,
    pub(crate) store: Arc<Store>,
    pub(crate) tokens: Tokens,
    pub(crate) precheck: Precheck,
    pub(crate) admission: Admission,
    pub(crate) audit: Arc<AuditLog>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) registry: Arc<Registry>,
}
