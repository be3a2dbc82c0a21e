use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;
use crate::ansi::strip_ansi;

fn redact(secrets: &[&str], text: &str) -> String {
    let mut text = text.to_owned();
    Redactor::new(secrets.iter().copied()).redact_text(&mut text);
    text
}

#[test]
fn overlapping_and_nested_secrets_become_one_placeholder() {
    let secrets = ["abcdef", "defghi", "secret", "a-secret"];
    assert_eq!(
        redact(&secrets, "abcdefghi a-secret secretsecret"),
        "[secret] [secret] [secret][secret]"
    );
}

#[test]
fn escape_sequences_do_not_hide_a_secret() {
    let secrets = ["sk-123456"];
    assert_eq!(
        redact(&secrets, "\x1b[31msk-\x1b[m123456 \x1b[1mrest"),
        "\x1b[31m[secret]\x1b[0m \x1b[1mrest"
    );
    assert_eq!(
        redact(&secrets, "\x1b]8;;http://h/sk-123456\x07link"),
        "\x1b]8;;http://h/[secret]\x07link"
    );
    assert_eq!(redact(&["abc\ndef"], "abc\r\ndef"), "[secret]");
}

#[test]
fn a_stream_buffers_only_a_prefix_of_a_secret() {
    let redactor = Redactor::new(["sk-123456"]);
    let mut stream = StreamRedactor::default();
    let chunks = ["done\n", "key: sk-1", "23456!", "sk-", "x", "tasks"];
    assert_eq!(
        chunks.map(|chunk| stream.push(Some(&redactor), chunk.into())),
        ["done\n", "key: ", "[secret]!", "", "sk-x", "task"]
    );
    assert_eq!(stream.flush(Some(&redactor)), "s");
}

#[test]
fn the_buffer_of_a_stream_is_bounded() {
    let redactor = Redactor::new(["sk-123456"]);
    let mut stream = StreamRedactor::default();
    assert_eq!(stream.push(Some(&redactor), "sk-\x1b]".into()), "");
    stream.push(Some(&redactor), "x".repeat(MAX_PENDING_BYTES));
    assert_eq!(stream.pending, "");
}

#[test]
fn json_keys_are_preserved_up_to_the_schema_depth() {
    let redactor = Redactor::new(["reason", "867530"]);
    let json = r#"{"a": {"reason": 1e400}, "reason" : ["{ \u0072eason", 8675309]}"#;
    let json = RawValue::from_string(json.into()).unwrap();
    assert_eq!(
        redactor.redact_json(&json, 1).unwrap().get(),
        r#"{"a": {"[secret]": 1e400}, "reason" : ["{ [secret]", "[secret]9"]}"#
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_stream_is_redacted_like_its_whole_text(
        parts in vec(select(vec!["aba", "b", "ab", "数", "数ab", "\x1b[1m", "\x1b", "\r", "\n"]), 0..60),
        chunk_length in 1..8_usize,
    ) {
        let secrets = ["ababab", "bababab数", "ab数ab", "aba\nab"];
        let redactor = Redactor::new(secrets);
        let text = parts.concat();
        let characters: Vec<char> = text.chars().collect();
        let mut stream = StreamRedactor::default();
        let chunks = characters.chunks(chunk_length).map(String::from_iter);
        let mut streamed: String = chunks.map(|chunk| stream.push(Some(&redactor), chunk)).collect();
        streamed += &stream.flush(Some(&redactor));

        prop_assert_eq!(&streamed, &redact(&secrets, &text));
        let visible = strip_ansi(streamed.clone()).replace('\r', "");
        prop_assert!(secrets.iter().all(|secret| !streamed.contains(secret) && !visible.contains(secret)));
    }
}
