//! Opens every outbound connection: checks the host name, resolves it once, then checks the
//! addresses.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select_ok;
use hyper::StatusCode;
use ipnet::IpNet;
use tokio::net::TcpStream;
use tokio::sync::{Mutex, Semaphore};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::rule::{Host, HostRule};
use super::{IDLE_TIMEOUT, address};
use crate::connection::Connection;
use crate::http::HttpError;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// The delay between connection attempts to a host's successive addresses.
const CONNECTION_ATTEMPT_DELAY: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 8;
/// `getaddrinfo` blocks a thread and cannot be cancelled.
const MAX_CONCURRENT_LOOKUPS: usize = 8;
/// Limits a jail to 500 attempts per second, which also bounds its log output.
const MIN_ATTEMPT_INTERVAL: Duration = Duration::from_millis(2);

pub(super) struct Dialer {
    pub(super) rules: Vec<HostRule>,
    pub(super) private_ranges: Vec<IpNet>,
    lookup_permits: Arc<Semaphore>,
    next_attempt: Mutex<Instant>,
}

impl Dialer {
    pub(super) fn new(rules: Vec<HostRule>, private_ranges: Vec<IpNet>) -> Self {
        Self {
            rules,
            private_ranges,
            lookup_permits: Arc::new(Semaphore::new(MAX_CONCURRENT_LOOKUPS)),
            next_attempt: Mutex::new(Instant::now()),
        }
    }

    pub(super) async fn dial(&self, host: &str, port: u16) -> Result<Connection, HttpError> {
        self.wait_for_rate_limit().await;
        let dialed = timeout(CONNECT_TIMEOUT, self.check_and_connect(host, port))
            .await
            .unwrap_or_else(|_| {
                let cause = format!("{host}:{port} did not respond within {CONNECT_TIMEOUT:?}");
                Err(HttpError::new(StatusCode::GATEWAY_TIMEOUT, cause))
            });
        match dialed {
            Ok((stream, address)) => {
                tracing::info!(host, port, %address, "egress allowed");
                Ok(Connection::new(stream, IDLE_TIMEOUT))
            }
            Err(error) => {
                let outcome = if error.status.is_client_error() {
                    "refused"
                } else {
                    "failed"
                };
                tracing::info!(cause = error.to_header_text(), "egress {outcome}");
                Err(error)
            }
        }
    }

    async fn wait_for_rate_limit(&self) {
        let mut next_attempt = self.next_attempt.lock().await;
        sleep_until(*next_attempt).await;
        *next_attempt = Instant::now() + MIN_ATTEMPT_INTERVAL;
    }

    async fn check_and_connect(
        &self,
        host: &str,
        port: u16,
    ) -> Result<(TcpStream, SocketAddr), HttpError> {
        let host: Host = host.parse().map_err(|cause| {
            HttpError::new(StatusCode::BAD_REQUEST, format!("invalid host: {cause}"))
        })?;
        // The rules are checked first, because a DNS query could itself exfiltrate data.
        if !self.rules.iter().any(|rule| rule.allows(&host, port)) {
            let cause = format!("{host}:{port} is not in this session's allow_hosts");
            return Err(HttpError::new(StatusCode::FORBIDDEN, cause));
        }
        let mut addresses = self.resolve(&host, port).await.map_err(|error| {
            HttpError::bad_gateway(format_args!("cannot resolve {host}"), &error)
        })?;
        let mut rejected_kind = "unspecified";
        addresses.retain(|address| {
            address::check_address(address.ip(), &self.private_ranges)
                .map_err(|kind| rejected_kind = kind)
                .is_ok()
        });
        if addresses.is_empty() {
            let cause = format!(
                "{host}:{port} has an address that is {rejected_kind} and is not in private_ranges"
            );
            return Err(HttpError::new(StatusCode::FORBIDDEN, cause));
        }
        connect_to_first(addresses).await.map_err(|error| {
            HttpError::bad_gateway(format_args!("cannot connect to {host}:{port}"), &error)
        })
    }

    async fn resolve(&self, host: &Host, port: u16) -> io::Result<Vec<SocketAddr>> {
        let name = match host {
            Host::Address(address) => return Ok(vec![SocketAddr::new(*address, port)]),
            Host::Name(name) => name.clone(),
        };
        let permit = self.lookup_permits.clone().acquire_owned().await;
        spawn_blocking(move || {
            let _slot = permit;
            Ok((name, port).to_socket_addrs()?.collect())
        })
        .await?
    }
}

async fn connect_to_first(addresses: Vec<SocketAddr>) -> io::Result<(TcpStream, SocketAddr)> {
    let mut attempts = Vec::new();
    for (index, address) in (0..).zip(addresses).take(MAX_ADDRESSES) {
        attempts.push(Box::pin(async move {
            sleep(CONNECTION_ATTEMPT_DELAY * index).await;
            TcpStream::connect(address)
                .await
                .map(|stream| (stream, address))
        }));
    }
    select_ok(attempts).await.map(|(connected, _)| connected)
}
