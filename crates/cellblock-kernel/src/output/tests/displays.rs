use super::*;
use crate::output::{
    CellError, MAX_DISPLAY_BYTES, MAX_DISPLAYS, MAX_ERROR_TEXT_BYTES, MAX_TRACEBACK_ENTRIES,
};

fn build_named_display(msg_type: &str, id: &str, data: Value) -> Output {
    build_message(
        msg_type,
        json!({"data": data, "transient": {"display_id": id}}),
    )
}

fn build_error(name: &str) -> CellError {
    CellError {
        name: name.to_owned(),
        ..CellError::default()
    }
}

#[test]
fn json_stays_json_with_every_digit_even_in_storage() {
    let content = r#"{"data":{"application/json":{"n":1180591620717411303424}}}"#;
    let (outputs, events) = run_collector(LIMIT, [build_message("display_data", content)]);
    let stored: Outputs = serde_json::from_str(&serde_json::to_string(&outputs).unwrap()).unwrap();
    for json in [
        serde_json::to_string(&stored.results()),
        serde_json::to_string(&stored.notebook()),
        serde_json::to_string(&events),
    ] {
        assert!(json.unwrap().contains(r#":{"n":1180591620717411303424}"#));
    }
}

#[test]
fn each_mime_type_is_normalized() {
    let data = json!({
        "text/plain": ["\x1b[1ma\n", "b"], "image/png": "iVBO\nRw==\n", "image/svg+xml": "<svg>\n</svg>",
        "text/html": 5, "text/latex": null,
    });
    let content = json!({"data": data, "metadata": {"image/png": {"width": 2}}, "transient": 7});
    assert_eq!(
        to_json(collect_outputs([build_message("display_data", content)]).results()),
        json!([
            {"output": 0, "type": "text/plain", "data": "a\nb"},
            {"output": 0, "type": "image/png", "data": "iVBORw==", "metadata": {"width": 2}},
            {"output": 0, "type": "image/svg+xml", "data": "<svg>\n</svg>"},
            {"output": 0, "type": "text/html", "data": "5"},
        ])
    );
}

#[test]
fn the_result_has_the_last_frame_and_the_events_have_all() {
    let frames = (0..3).flat_map(|step| {
        [
            build_stdout(format!("{step}\n")),
            build_display(json!({"text/plain": "chart"})),
            Output::Clear { wait: true },
        ]
    });
    let (outputs, events) = run_collector(LIMIT, frames);
    assert_eq!((&*outputs.text(100), events.len()), ("2\nchart", 9));
    let cleared = collect_outputs([build_stdout("a"), build_message("clear_output", "{}")]);
    assert_eq!(cleared.iter().len(), 0);
}

#[test]
fn an_update_replaces_its_display_in_place() {
    let (outputs, events) = run_collector(
        LIMIT,
        [
            build_named_display("display_data", "a", json!({"text/plain": "old"})),
            build_named_display("display_data", "b", json!({"text/plain": "other"})),
            build_named_display("update_display_data", "a", json!({"text/plain": "new"})),
            build_named_display(
                "update_display_data",
                "earlier",
                json!({"text/plain": "elsewhere"}),
            ),
        ],
    );
    assert_eq!(outputs.text(100), "new\nother");
    assert_eq!(
        events.iter().map(Event::name).collect::<Vec<_>>(),
        ["display", "display", "update", "update"]
    );
}

#[test]
fn many_displays_keep_the_first_and_the_last() {
    let outputs = collect_outputs(vec![build_display(json!({"text/plain": "x"})); 3000]);
    let numbers: Vec<_> = outputs.results().iter().map(|entry| entry.output).collect();
    assert_eq!(numbers.len(), MAX_DISPLAYS);
    assert_eq!(numbers, (0..500).chain(2500..3000).collect::<Vec<_>>());
    assert!(
        outputs.notices()[0]
            .message
            .starts_with("Left out 2000 displays")
    );
}

#[test]
fn updates_cannot_grow_a_result_past_its_limit() {
    let small = build_named_display("display_data", "a", json!({"text/plain": "x"}));
    let large = build_named_display(
        "update_display_data",
        "a",
        json!({"application/json": "x".repeat(1 << 20)}),
    );
    let outputs = collect_outputs(vec![small; 100].into_iter().chain([large]));
    assert_eq!(outputs.iter().len(), 63);
    assert_eq!(list_notice_codes(&outputs), ["displays_truncated"]);
}

#[test]
fn an_oversize_display_keeps_what_fits() {
    let (large, long) = ("x".repeat(MAX_DISPLAY_BYTES), "y".repeat(500));
    let content = format!(r#"{{"data":{{"application/json":"{large}","text/plain":"{long}"}}}}"#);
    let outputs = run_collector(200, [build_message("display_data", content)]).0;
    assert_eq!(outputs.results().len(), 1);
    assert!(
        outputs
            .text(1000)
            .contains("y\n[... 348 bytes left out ...]\ny")
    );
    assert_eq!(list_notice_codes(&outputs), ["display_truncated"]);
}

#[test]
fn a_huge_error_keeps_its_head_and_tail() {
    let value = format!("start{}end", "x".repeat(1_000_000));
    let traceback: Vec<_> = (0..20_000)
        .map(|number| format!("\x1b[31m{number}"))
        .collect();
    let outputs = collect_outputs([build_message(
        "error",
        json!({"ename": "E", "evalue": value, "traceback": traceback}),
    )]);
    let CellError {
        value, traceback, ..
    } = outputs.error().unwrap();
    assert!(
        value.len() <= MAX_ERROR_TEXT_BYTES && value.starts_with("start") && value.ends_with("end")
    );
    assert_eq!(
        (traceback.len(), &*traceback[0]),
        (MAX_TRACEBACK_ENTRIES, "0")
    );
    assert!(traceback.last().unwrap().ends_with("\n19999"));
    assert_eq!(list_notice_codes(&outputs), ["error_truncated"]);
}

#[test]
fn the_servers_error_replaces_only_the_latest() {
    let mut collector = Collector::new(LIMIT);
    collector.push(Output::Error(build_error("Shown")));
    collector.push(Output::Error(build_error("KeyboardInterrupt")));
    collector.set_error(build_error("Timeout"));
    assert_eq!(collector.snapshot().text(100), "Shown: \nTimeout: ");
    collector.push(Output::Clear { wait: false });
    assert_eq!(collector.finish().error(), Some(&build_error("Timeout")));
}
