//! Classifies IP addresses as allowed or not for connections from a jail.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

const fn v4(octets: [u8; 4], prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::from_octets(octets), prefix)
}

const fn v6(first: u16, second: u16, prefix: u8) -> Ipv6Net {
    Ipv6Net::new_assert(Ipv6Addr::new(first, second, 0, 0, 0, 0, 0, 0), prefix)
}

const NOT_PUBLIC_V4: [(Ipv4Net, &str); 16] = [
    (v4([0, 0, 0, 0], 8), "unspecified"),
    (v4([10, 0, 0, 0], 8), "private"),
    (v4([100, 64, 0, 0], 10), "carrier-grade NAT"),
    (v4([127, 0, 0, 0], 8), "loopback"),
    // Azure's platform services, which are reachable only from its virtual machines.
    (v4([168, 63, 129, 16], 32), "reserved"),
    (v4([169, 254, 0, 0], 16), "link-local"),
    (v4([172, 16, 0, 0], 12), "private"),
    (v4([192, 0, 0, 0], 24), "reserved"),
    (v4([192, 0, 2, 0], 24), "reserved"),
    (v4([192, 88, 99, 0], 24), "reserved"),
    (v4([192, 168, 0, 0], 16), "private"),
    (v4([198, 18, 0, 0], 15), "reserved"),
    (v4([198, 51, 100, 0], 24), "reserved"),
    (v4([203, 0, 113, 0], 24), "reserved"),
    (v4([224, 0, 0, 0], 4), "multicast"),
    (v4([240, 0, 0, 0], 4), "reserved"),
];

const GLOBAL_UNICAST: Ipv6Net = v6(0x2000, 0, 3);
/// IETF protocol assignments, including Teredo, and the two documentation ranges.
const RESERVED_GLOBAL_UNICAST: [Ipv6Net; 3] =
    [v6(0x2001, 0, 23), v6(0x2001, 0xdb8, 32), v6(0x3fff, 0, 20)];
const NAT64: Ipv6Net = v6(0x64, 0xff9b, 96);
const SIX_TO_FOUR: Ipv6Net = v6(0x2002, 0, 16);

/// Accepts an address that is public or in `allowed_ranges`. The error is the address's category.
pub(super) fn check_address(address: IpAddr, allowed_ranges: &[IpNet]) -> Result<(), &'static str> {
    let address = address.to_canonical();
    if allowed_ranges.iter().any(|range| range.contains(&address)) {
        return Ok(());
    }
    match address {
        IpAddr::V4(address) => match NOT_PUBLIC_V4
            .iter()
            .find(|(range, _)| range.contains(&address))
        {
            Some((_, kind)) => Err(kind),
            None => Ok(()),
        },
        IpAddr::V6(address) => match extract_embedded_v4(address) {
            Some(embedded) => check_address(embedded.into(), allowed_ranges),
            None => check_v6(address),
        },
    }
}

/// Returns the IPv4 address embedded in a NAT64 or 6to4 address.
fn extract_embedded_v4(address: Ipv6Addr) -> Option<Ipv4Addr> {
    let shift = if NAT64.contains(&address) {
        0
    } else if SIX_TO_FOUR.contains(&address) {
        80
    } else {
        return None;
    };
    Some(Ipv4Addr::from_bits((address.to_bits() >> shift) as u32))
}

fn check_v6(address: Ipv6Addr) -> Result<(), &'static str> {
    let reserved = RESERVED_GLOBAL_UNICAST
        .iter()
        .any(|range| range.contains(&address));
    match address {
        _ if GLOBAL_UNICAST.contains(&address) && !reserved => Ok(()),
        Ipv6Addr::UNSPECIFIED => Err("unspecified"),
        Ipv6Addr::LOCALHOST => Err("loopback"),
        _ if address.is_unique_local() => Err("private"),
        _ if address.is_unicast_link_local() => Err("link-local"),
        _ if address.is_multicast() => Err("multicast"),
        _ => Err("reserved"),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn check_text(address: &str, allowed_ranges: &[&str]) -> Result<(), &'static str> {
        let allowed_ranges: Vec<IpNet> = allowed_ranges
            .iter()
            .map(|range| range.parse().unwrap())
            .collect();
        check_address(address.parse().unwrap(), &allowed_ranges)
    }

    #[test]
    fn special_ranges_are_rejected_and_adjacent_addresses_are_not() {
        for (rejected, kind, adjacent) in [
            ("0.0.0.0", "unspecified", "1.0.0.0"),
            ("10.255.255.255", "private", "11.0.0.0"),
            ("100.64.0.0", "carrier-grade NAT", "100.63.255.255"),
            ("100.127.255.255", "carrier-grade NAT", "100.128.0.0"),
            ("127.255.0.1", "loopback", "128.0.0.1"),
            ("169.254.0.1", "link-local", "169.255.0.1"),
            ("172.31.255.255", "private", "172.32.0.0"),
            ("192.168.0.1", "private", "192.169.0.1"),
            ("198.19.0.1", "reserved", "198.20.0.1"),
            ("224.0.0.1", "multicast", "223.255.255.255"),
            ("255.255.255.255", "reserved", "223.255.255.255"),
            ("::", "unspecified", "2600::"),
            ("::1", "loopback", "2600::1"),
            ("::10.0.0.1", "reserved", "2600::10.0.0.1"),
            ("fd00::1", "private", "2a00::1"),
            ("fe80::1", "link-local", "2a00::1"),
            ("ff02::1", "multicast", "2a00::1"),
            ("2001::1", "reserved", "2001:200::1"),
            ("64:ff9b:1::11.0.0.1", "reserved", "64:ff9b::11.0.0.1"),
        ] {
            assert_eq!(check_text(rejected, &[]), Err(kind), "{rejected}");
            assert_eq!(check_text(adjacent, &[]), Ok(()), "{adjacent}");
        }
    }

    #[test]
    fn allowed_range_permits_only_its_own_addresses() {
        assert_eq!(check_text("10.1.2.3", &["10.1.0.0/16"]), Ok(()));
        assert_eq!(check_text("10.2.0.0", &["10.1.0.0/16"]), Err("private"));
        assert_eq!(check_text("fd00::1", &["::/0"]), Ok(()));
        assert_eq!(check_text("::ffff:127.0.0.1", &["::/0"]), Err("loopback"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn ipv6_embedding_does_not_change_the_result(bits: u32, tail in 0..1u128 << 80, is_allowed: bool) {
            let allowed_ranges = Vec::from_iter(is_allowed.then(|| "10.0.0.0/8".parse().unwrap()));
            let plain = check_address(Ipv4Addr::from_bits(bits).into(), &allowed_ranges);
            let bits = u128::from(bits);
            for embedding in [0xffff << 32 | bits, 0x64_ff9b << 96 | bits, 0x2002 << 112 | bits << 80 | tail] {
                prop_assert_eq!(check_address(Ipv6Addr::from_bits(embedding).into(), &allowed_ranges), plain);
            }
        }

        #[test]
        fn addresses_that_std_classifies_as_special_are_rejected(bits: u32) {
            let address = Ipv4Addr::from_bits(bits);
            let special = address.is_private() || address.is_loopback() || address.is_link_local() || address.is_multicast();
            prop_assert!(!special || check_address(address.into(), &[]).is_err());
        }
    }
}
