use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;
use crate::output::Utf8Decoder;
use crate::output::truncation::truncate_middle;

#[test]
fn many_small_prints_all_arrive_in_order() {
    let lines = || (0..20_000).map(|number| format!("{number}\n"));
    let (outputs, events) = run_collector(LIMIT, lines().map(build_stdout));
    assert_eq!(outputs.stdout(), lines().collect::<String>());
    assert_eq!(
        (outputs.iter().len(), events.len(), outputs.truncated()),
        (1, 20_000, false)
    );
}

#[test]
fn oversize_output_keeps_its_head_and_tail_and_counts_the_rest() {
    let chunks = (0..100).map(|_| build_stdout("x".repeat(100_000)));
    let outputs = run_collector(
        200,
        [build_stdout("start")]
            .into_iter()
            .chain(chunks)
            .chain([build_stdout("end\n")]),
    )
    .0;
    let expected = format!(
        "start{}\n[... 9999857 bytes left out ...]\n{}end\n",
        "x".repeat(95),
        "x".repeat(48)
    );
    assert_eq!(outputs.stdout(), expected);
    assert_eq!(list_notice_codes(&outputs), ["stdout_truncated"]);
    assert!(outputs.notices()[0].message.contains("9999857"));
}

#[test]
fn redraws_fold_before_truncation() {
    let frames = (1..=5000).map(|step| build_stderr(format!("\r{step}/5000")));
    let (outputs, events) = run_collector(100, frames.chain([build_stderr("\n")]));
    assert_eq!(
        (&*outputs.stderr(), outputs.truncated()),
        ("5000/5000\n", false)
    );
    assert_eq!(to_json(&events[0]), json!({"text": "\r1/5000"}));

    let outputs = run_collector(
        100,
        [
            build_stdout("kept\n"),
            build_stdout("x".repeat(1000)),
            build_stdout("\rlast\r"),
        ],
    )
    .0;
    assert_eq!(
        (&*outputs.stdout(), outputs.truncated()),
        ("kept\nlast", false)
    );
}

#[test]
fn a_windows_line_ending_keeps_both_lines() {
    assert_eq!(
        collect_outputs([build_stdout("a\r"), build_stdout("\nb\n")]).stdout(),
        "a\nb\n"
    );
}

#[test]
fn a_progress_bar_folds_around_other_prints() {
    let outputs = collect_outputs([
        build_stderr("\r1/2"),
        build_stdout("a\n"),
        build_stderr("\r2/2"),
        build_stdout("b\n"),
    ]);
    assert_eq!(outputs.text(100), "a\n2/2\nb");
}

#[test]
fn alternating_streams_lose_no_text_and_make_a_bounded_number_of_items() {
    let outputs = collect_outputs((0..10_000).flat_map(|_| [build_stdout("o"), build_stderr("e")]));
    assert_eq!(
        (outputs.stdout(), outputs.stderr()),
        ("o".repeat(10_000), "e".repeat(10_000))
    );
    assert!(outputs.iter().len() < 10_000);
}

#[test]
fn escape_sequences_are_stripped_even_when_split() {
    let (outputs, events) =
        run_collector(LIMIT, ["a\x1b[3", "1", "mb\x1b", "[0m"].map(build_stdout));
    assert_eq!(outputs.stdout(), "ab");
    assert_eq!(to_json(events), json!([{"text": "a"}, {"text": "b"}]));

    let link = "\x1b]8;;file:///数\x1b\\link\x1b]8;;\x07\x1b(B\t\u{2028}";
    assert_eq!(
        collect_outputs([build_stdout(link)]).stdout(),
        "link\t\u{2028}"
    );
}

#[test]
fn a_stray_escape_hides_no_later_line() {
    assert_eq!(
        collect_outputs([build_stdout("\x1b]oops\nnext\x1b数")]).stdout(),
        "\nnext数"
    );
}

#[test]
fn characters_split_between_reads_stay_whole() {
    let text = "数".repeat(50_000);
    let mut decoder = Utf8Decoder::default();
    let outputs = collect_outputs(
        text.as_bytes()
            .chunks(1000)
            .map(|chunk| build_stdout(decoder.decode(chunk))),
    );
    assert_eq!(outputs.stdout(), text);
    assert_eq!(decoder.decode(b"\x89a\xe6\x95"), "\u{FFFD}a");
    assert_eq!(decoder.finish(), "\u{FFFD}");
}

fn generate_stream_bytes() -> impl Strategy<Value = Vec<u8>> {
    let fragments: Vec<&[u8]> = vec![
        b"a",
        b"some longer text",
        b"\n",
        b"\r",
        b"\r\n",
        b"\x1b[1;31m",
        b"\x1b",
        b"]",
        b"\x07",
        b"\x89",
        b"\xe6",
        "数".as_bytes(),
        "😀".as_bytes(),
    ];
    vec(select(fragments), 0..60).prop_map(|fragments| fragments.concat())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn the_result_does_not_depend_on_where_chunks_split(
        writes in vec((0..8, generate_stream_bytes(), 1..20_usize), 0..6),
        limit in 0..400_usize,
    ) {
        let result = |is_split: bool| {
            let mut outputs = Vec::new();
            let mut decoders = [Utf8Decoder::default(), Utf8Decoder::default()];
            for (kind, bytes, size) in &writes {
                let chunks = bytes.chunks(if is_split { *size } else { usize::MAX });
                match kind {
                    0 => outputs.push(Output::Clear { wait: true }),
                    1 => outputs.push(build_display(json!({"text/plain": "1"}))),
                    2..5 => outputs.extend(chunks.map(|chunk| build_stdout(decoders[0].decode(chunk)))),
                    _ => outputs.extend(chunks.map(|chunk| build_stderr(decoders[1].decode(chunk)))),
                }
            }
            to_json(run_collector(limit, outputs).0)
        };
        prop_assert_eq!(result(true), result(false));
    }

    #[test]
    fn a_stream_equals_its_whole_text_folded_and_then_truncated(
        bytes in generate_stream_bytes(),
        size in 1..20_usize,
        limit in 100..200_usize,
    ) {
        let bytes: Vec<u8> = bytes.into_iter().filter(|&byte| byte != 0x1b).collect();
        let whole = String::from_utf8_lossy(&bytes);
        let last_frames = whole.split('\n').map(|line| line.rsplit('\r').find(|frame| !frame.is_empty()).unwrap_or(""));
        let mut expected = last_frames.collect::<Vec<_>>().join("\n");
        truncate_middle(&mut expected, limit);

        let mut decoder = Utf8Decoder::default();
        let mut prints: Vec<_> = bytes.chunks(size).flat_map(|chunk| [build_stdout(decoder.decode(chunk)), build_stderr(".")]).collect();
        prints.push(build_stdout(decoder.finish()));
        prop_assert!(expected.len() <= limit);
        prop_assert_eq!(run_collector(limit, prints).0.stdout(), expected);
    }
}
