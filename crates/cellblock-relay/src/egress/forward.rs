//! TCP forwarding for clients without proxy support. Each host gets an address inside the jail.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};
use std::sync::Arc;

use ipnet::{IpNet, Ipv4AddrRange};
use tokio::io::copy_bidirectional;

use super::address;
use super::dial::Dialer;
use super::rule::{Host, HostRule};
use crate::connection::Connection;

/// An address inside the jail whose connections are forwarded to `host`.
///
/// A host name is assigned a loopback address, which the caller must add to the jail's
/// `/etc/hosts`. An IPv4 address is used unchanged: unless it is a loopback address, the caller
/// must add it to the jail's loopback interface before binding.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Forward {
    pub host: String,
    pub address: SocketAddrV4,
}

impl Forward {
    /// Whether `host` is a name, for `/etc/hosts`, and not an address.
    pub fn has_host_name(&self) -> bool {
        self.host.parse::<Ipv4Addr>().is_err()
    }
}

pub(super) fn plan_forwards(rules: &[HostRule], private_ranges: &[IpNet]) -> Vec<Forward> {
    let exact_targets = || rules.iter().filter_map(HostRule::get_exact_target);
    let mut free_addresses =
        Ipv4AddrRange::new(Ipv4Addr::new(127, 1, 0, 1), Ipv4Addr::new(127, 1, 255, 254)).filter(
            |&candidate| exact_targets().all(|(host, _)| *host != Host::Address(candidate.into())),
        );
    // Clients resolve `localhost` without reading /etc/hosts.
    let mut named = HashMap::from([("localhost", Some(Ipv4Addr::LOCALHOST))]);
    let mut forwards = Vec::<Forward>::new();
    for (host, port) in exact_targets() {
        let jail_address = match host {
            Host::Name(name) => *named.entry(name).or_insert_with(|| free_addresses.next()),
            Host::Address(literal @ IpAddr::V4(jail_address)) => {
                address::check_address(*literal, private_ranges)
                    .ok()
                    .map(|()| *jail_address)
            }
            Host::Address(IpAddr::V6(_)) => None,
        };
        if let Some(address) =
            jail_address.map(|jail_address| SocketAddrV4::new(jail_address, port))
            && forwards.iter().all(|forward| forward.address != address)
        {
            forwards.push(Forward {
                host: host.to_string(),
                address,
            });
        }
    }
    forwards
}

/// TCP cannot carry an error message, so a rejected connection is closed and the cause is logged.
pub(super) async fn serve(dialer: Arc<Dialer>, forward: Forward, mut client: Connection) {
    if let Ok(mut server) = dialer.dial(&forward.host, forward.address.port()).await
        && let Err(error) = copy_bidirectional(&mut client, &mut server).await
    {
        tracing::debug!(%error, "a forwarded connection ended early");
    }
}
