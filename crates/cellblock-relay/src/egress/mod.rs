//! Connections from a jail to the hosts that its session may reach.

mod address;
mod dial;
mod forward;
mod proxy;
mod rule;

use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use tokio::net::TcpListener;

use self::dial::Dialer;
pub use self::forward::Forward;
pub use self::rule::{HostRule, HostRuleError};
use crate::connection::ConnectionLimiter;

/// One hour, because a database connection is idle between cells and during a slow query.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60 * 60);

/// One session's outbound access. Its proxy and its forwards share one connection limit.
#[derive(Clone)]
pub struct Egress {
    dialer: Arc<Dialer>,
    connections: ConnectionLimiter,
}

impl Egress {
    /// Allows the hosts in `rules`, if their addresses are public or in `private_ranges`.
    pub fn new(rules: Vec<HostRule>, private_ranges: Vec<IpNet>) -> Self {
        Self {
            dialer: Arc::new(Dialer::new(rules, private_ranges)),
            connections: ConnectionLimiter::new(IDLE_TIMEOUT),
        }
    }

    /// Serves as `HTTP_PROXY` and `HTTPS_PROXY`. Dropping the future closes its connections.
    pub async fn serve_proxy(self, listener: TcpListener) {
        self.connections
            .accept(listener, |client| proxy::serve(self.dialer.clone(), client))
            .await;
    }

    /// Returns a forward for each rule that has an exact host and port.
    pub fn plan_forwards(&self) -> Vec<Forward> {
        forward::plan_forwards(&self.dialer.rules, &self.dialer.private_ranges)
    }

    /// Forwards each connection to `forward.host`. Dropping the future closes its connections.
    pub async fn serve_forward(self, forward: Forward, listener: TcpListener) {
        self.connections
            .accept(listener, |client| {
                forward::serve(self.dialer.clone(), forward.clone(), client)
            })
            .await;
    }
}
