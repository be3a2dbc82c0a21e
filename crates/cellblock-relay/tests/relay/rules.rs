//! Host rules and the forwards derived from them. These tests open no connections.

use cellblock_relay::{Egress, HostRule};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn parse_rule(text: &str) -> HostRule {
    text.parse().unwrap()
}

#[test]
fn rule_has_a_canonical_form() {
    for (written, formatted) in [
        ("Example.COM.", "example.com"),
        ("*.Example.com:8443", "*.example.com:8443"),
        ("bücher.example", "xn--bcher-kva.example"),
        ("my_db:5432", "my_db:5432"),
        ("2001:DB8:0::1", "[2001:db8::1]"),
        ("[::ffff:192.0.2.1]:80", "192.0.2.1:80"),
        ("*", "*"),
    ] {
        let parsed: HostRule = serde_json::from_value(written.into()).unwrap();
        assert_eq!(serde_json::to_value(parsed).unwrap(), formatted);
    }
}

#[test]
fn invalid_rule_reports_its_cause() {
    for (text, cause) in [
        ("", "empty"),
        ("https://example.com", "no scheme"),
        ("192.0.2.0/24", "prefix length"),
        ("example.com:0", "1 to 65535"),
        ("example.com:65536", "1 to 65535"),
        ("api.*.example.com", "first label"),
        ("*example.com", "first label"),
        ("*.192.0.2.1", "not an address"),
        ("0x7f.1", "four decimal numbers"),
        ("192.0.2.256", "four decimal numbers"),
        ("a..example", "between its dots"),
        ("a,b.example", "only letters"),
        ("a.example\n192.0.2.1 b.example", "neither a name"),
    ] {
        let error = text.parse::<HostRule>().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_rule_covers_what_it_names_and_no_more() {
    for (wide, covered, not_covered) in [
        ("example.com", "example.com:443", "example.com:22"),
        ("example.com", "EXAMPLE.com:80", "www.example.com"),
        ("example.com:443", "example.com:443", "example.com"),
        ("*.example.com", "a.b.example.com", "example.com"),
        ("*.example.com", "a.example.com", "badexample.com"),
        ("*.example.com", "*.a.example.com", "*.com"),
        (
            "*.example.com",
            "*.example.com",
            "a.example.com.example.org",
        ),
        (
            "192.0.2.1:5432",
            "[::ffff:192.0.2.1]:5432",
            "192.0.2.2:5432",
        ),
        ("*:443", "example.com:443", "*"),
    ] {
        assert!(
            parse_rule(wide).covers(&parse_rule(covered)),
            "{wide} {covered}"
        );
        assert!(
            !parse_rule(wide).covers(&parse_rule(not_covered)),
            "{wide} {not_covered}"
        );
    }
}

#[test]
fn each_exact_host_gets_one_address() {
    let rules = [
        "db.example:5432",
        "web.example",
        "*.example:22",
        "cache.example:6379",
        "DB.example:5433",
        "db.example:5432",
        "localhost:9000",
        "127.1.0.1:5432",
        "10.0.0.5:3306",
        "0.0.0.0:80",
        "[2001:db8::1]:5432",
    ];
    let private = ["10.0.0.0/8", "127.0.0.0/8"].map(|range| range.parse().unwrap());
    let forwards = Egress::new(rules.map(parse_rule).into(), private.into()).plan_forwards();
    let formatted = forwards.iter().map(|forward| {
        format!(
            "{} {} {}",
            forward.host,
            forward.address,
            forward.has_host_name()
        )
    });
    assert_eq!(
        formatted.collect::<Vec<_>>(),
        [
            "db.example 127.1.0.2:5432 true",
            "cache.example 127.1.0.3:6379 true",
            "db.example 127.1.0.2:5433 true",
            "localhost 127.0.0.1:9000 true",
            "127.1.0.1 127.1.0.1:5432 false",
            "10.0.0.5 10.0.0.5:3306 false",
        ]
    );
}

/// Few enough rules that they often overlap.
const RULES: &str = r"(\*|(\*\.)?([ab]\.){0,2}a?test|192\.0\.2\.1)(:(80|443|22))?";

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn parsed_rule_round_trips_through_display(text in r"[a-fx019*.:\[\]%é。 \n-]{0,12}") {
        if let Ok(parsed) = text.parse::<HostRule>() {
            let formatted = parsed.to_string();
            prop_assert!(formatted.bytes().all(|byte| byte.is_ascii_graphic()));
            prop_assert_eq!(parse_rule(&formatted), parsed);
        }
    }

    #[test]
    fn a_covered_rule_allows_nothing_more(operator in RULES, session in RULES, target in RULES) {
        let [operator, session, target] = [operator, session, target].map(|text| parse_rule(&text));
        prop_assert!(parse_rule("*").covers(&session) && session.covers(&session));
        prop_assert!(!(operator.covers(&session) && session.covers(&target)) || operator.covers(&target));
    }
}
