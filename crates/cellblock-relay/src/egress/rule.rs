//! Rules for the hosts and ports that a session may connect to.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const WEB_PORTS: [u16; 2] = [80, 443];
const MAX_NAME_BYTES: usize = 253;
const MAX_LABEL_BYTES: usize = 63;

/// Hosts and ports that may be reached.
///
/// | rule | hosts | ports |
/// |---|---|---|
/// | `example.com`, `192.0.2.1`, `[2001:db8::1]` | that one | 80 and 443 |
/// | `*.example.com` | all its subdomains, but not `example.com` | 80 and 443 |
/// | `*` | all | all |
/// | any of these, then `:5432` | the same | that one |
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct HostRule {
    hosts: Hosts,
    port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Hosts {
    All,
    Subdomains(String),
    Exact(Host),
}

/// A host in canonical form: lower-case ASCII without a trailing dot, or an address that is not
/// IPv4-mapped.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Host {
    Name(String),
    Address(IpAddr),
}

/// An error from parsing a [`HostRule`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a host rule: {cause}")]
pub struct HostRuleError {
    text: String,
    cause: &'static str,
}

impl HostRule {
    /// Whether this rule allows everything that `other` does.
    pub fn covers(&self, other: &HostRule) -> bool {
        let hosts = match (&self.hosts, &other.hosts) {
            (Hosts::All, _) => true,
            (own_hosts, other_hosts) if own_hosts == other_hosts => true,
            (
                Hosts::Subdomains(domain),
                Hosts::Subdomains(name) | Hosts::Exact(Host::Name(name)),
            ) => name
                .strip_suffix(domain)
                .is_some_and(|labels| labels.ends_with('.')),
            _ => false,
        };
        let ports = match (self.port, other.port) {
            (Some(_), _) => self.port == other.port,
            (None, Some(port)) => self.hosts == Hosts::All || WEB_PORTS.contains(&port),
            (None, None) => true,
        };
        hosts && ports
    }

    pub(super) fn allows(&self, host: &Host, port: u16) -> bool {
        self.covers(&Self {
            hosts: Hosts::Exact(host.clone()),
            port: Some(port),
        })
    }

    /// Returns the host and port if the rule matches exactly one of each.
    pub(super) fn get_exact_target(&self) -> Option<(&Host, u16)> {
        match &self.hosts {
            Hosts::Exact(host) => Some((host, self.port?)),
            _ => None,
        }
    }

    fn parse(text: &str) -> Result<Self, &'static str> {
        if text.contains(['/', '@']) {
            return Err(
                "expected a host and an optional port, with no scheme, user, path or prefix length",
            );
        }
        let (hosts, port) = match text.rsplit_once(':') {
            Some((hosts, port)) if !text.ends_with(']') && text.parse::<Ipv6Addr>().is_err() => {
                let port = port.parse().ok().filter(|&port| port != 0);
                (
                    hosts,
                    Some(port.ok_or("the port must be a number from 1 to 65535")?),
                )
            }
            _ => (text, None),
        };
        let hosts = match hosts.strip_prefix("*.") {
            None if hosts == "*" => Hosts::All,
            None => Hosts::Exact(hosts.parse()?),
            Some(domain) => match domain.parse()? {
                Host::Name(domain) => Hosts::Subdomains(domain),
                Host::Address(_) => return Err("`*.` must precede a name, not an address"),
            },
        };
        Ok(Self { hosts, port })
    }
}

impl FromStr for Host {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bracketed = text
            .strip_prefix('[')
            .and_then(|text| text.strip_suffix(']'));
        if let Ok(address) = bracketed.unwrap_or(text).parse::<IpAddr>() {
            return Ok(Self::Address(address.to_canonical()));
        }
        if text.contains('*') {
            return Err("`*` must be the whole host or the first label, as in *.example.com");
        }
        let name = match url::Host::parse(text) {
            Ok(url::Host::Domain(name)) => name,
            // Resolvers parse 0x7f.1 as hexadecimal and 010.0.0.1 as octal, so both are rejected.
            Ok(_) | Err(url::ParseError::InvalidIpv4Address) => {
                return Err("an IPv4 address must be four decimal numbers from 0 to 255");
            }
            Err(url::ParseError::EmptyHost) => return Err("the host is empty"),
            Err(_) => return Err("the host is neither a name nor an IP address"),
        };
        let name = name.strip_suffix('.').unwrap_or(&name);
        if !name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        {
            return Err("a name may contain only letters, digits, `-`, `_` and `.`");
        }
        if name.len() > MAX_NAME_BYTES
            || name
                .split('.')
                .any(|label| !(1..=MAX_LABEL_BYTES).contains(&label.len()))
        {
            return Err("a name has at most 253 characters, and 1 to 63 between its dots");
        }
        Ok(Self::Name(name.to_owned()))
    }
}

impl FromStr for HostRule {
    type Err = HostRuleError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::parse(text).map_err(|cause| HostRuleError {
            text: text.chars().take(MAX_NAME_BYTES).collect(),
            cause,
        })
    }
}

impl TryFrom<String> for HostRule {
    type Error = HostRuleError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<HostRule> for String {
    fn from(rule: HostRule) -> Self {
        rule.to_string()
    }
}

impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => formatter.write_str(name),
            Self::Address(IpAddr::V4(address)) => write!(formatter, "{address}"),
            Self::Address(IpAddr::V6(address)) => write!(formatter, "[{address}]"),
        }
    }
}

impl fmt::Display for HostRule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            Hosts::All => formatter.write_str("*")?,
            Hosts::Subdomains(domain) => write!(formatter, "*.{domain}")?,
            Hosts::Exact(host) => write!(formatter, "{host}")?,
        }
        self.port
            .map_or(Ok(()), |port| write!(formatter, ":{port}"))
    }
}
