use super::*;

fn build_error(name: &str, value: &str, traceback: &[&str]) -> Output {
    build_message(
        "error",
        json!({"ename": name, "evalue": value, "traceback": traceback}),
    )
}

#[test]
fn notebook_outputs_are_in_order() {
    let outputs = collect_outputs([
        build_stdout("a"),
        build_stdout("b\n"),
        build_display(json!({"text/plain": "1"})),
        build_stderr("c\n"),
        build_message(
            "execute_result",
            json!({"data": {"text/plain": "2"}, "execution_count": 3}),
        ),
        build_error("E", "v", &["\x1b[31mE\x1b[0m: v"]),
    ]);
    assert_eq!(
        to_json(outputs.notebook()),
        json!([
            {"output_type": "stream", "name": "stdout", "text": "ab\n"},
            {"output_type": "display_data", "data": {"text/plain": "1"}, "metadata": {}},
            {"output_type": "stream", "name": "stderr", "text": "c\n"},
            {"output_type": "execute_result", "execution_count": 3, "data": {"text/plain": "2"}, "metadata": {}},
            {"output_type": "error", "ename": "E", "evalue": "v", "traceback": ["E: v"]},
        ])
    );
}

#[test]
fn text_gives_each_display_in_its_most_readable_form() {
    let png = "iVBORw0KGgoAAAANSUhEUgAAAoAAAAHgCAYAAAA";
    for (data, expected) in [
        (
            json!({"text/plain": "<Figure>", "image/png": png}),
            "[image/png 640x480]",
        ),
        (
            json!({"text/plain": "   a\n0  1", "text/html": "<table>"}),
            "   a\n0  1",
        ),
        (
            json!({"text/plain": "<Markdown object>", "text/markdown": "# a"}),
            "# a",
        ),
        (
            json!({"text/plain": "<JSON object>", "application/json": [1]}),
            "[1]",
        ),
        (
            json!({"text/plain": "<HTML object>", "text/html": "<b>"}),
            "[text/html]",
        ),
        (json!({"text/plain": "<class 'int'>"}), "<class 'int'>"),
    ] {
        assert_eq!(collect_outputs([build_display(data)]).text(100), expected);
    }
}

#[test]
fn text_has_the_failing_lines_and_hides_library_frames() {
    let describe_frame = |location: &str,
                          function: Option<&str>,
                          source: Option<&str>,
                          is_library: bool,
                          is_innermost: bool| {
        json!({"type": "frame", "location": location, "function": function, "source": source, "is_library": is_library, "is_innermost": is_innermost})
    };
    let descriptions = json!([
        {"type": "heading"},
        describe_frame("Cell In[4], line 2", None, Some("pick('b')"), false, false),
        describe_frame("File ~/helpers.py:9", Some("pick"), Some("return frame[name]"), false, false),
        describe_frame("File table/frame.py:4102", Some("Frame.get"), Some("find(key)"), true, false),
        describe_frame("File index.pyx:167", Some("find"), None, true, false),
        describe_frame("File table/base.py:12", Some("find"), Some("raise KeyError(key)"), true, true),
        {"type": "text"},
    ]);
    let traceback = ["-----", "1", "2", "3", "4", "5", "KeyError: 'b'"];
    let content = json!({"ename": "KeyError", "evalue": "'b'", "traceback": traceback});
    let mut message = Message::new("error", "", &content);
    let metadata = json!({"cellblock": {"traceback": descriptions}});
    message.metadata = serde_json::value::to_raw_value(&metadata).unwrap();
    let error = Output::from_message(&message).unwrap();
    let expected = "\
a
Cell In[4], line 2
    pick('b')
File ~/helpers.py:9, in pick
    return frame[name]
[... 2 library frames ...]
File table/base.py:12, in find
    raise KeyError(key)
KeyError: 'b'";
    let outputs = collect_outputs([build_stdout("a"), error]);
    let stored: Outputs = serde_json::from_str(&serde_json::to_string(&outputs).unwrap()).unwrap();
    assert_eq!([outputs.text(1000), stored.text(1000)], [expected; 2]);
    assert_eq!(to_json(outputs.error()).get("descriptions"), None);
}

#[test]
fn text_keeps_a_syntax_errors_caret() {
    let entry = "  Cell In[5], line 1\n    1 +* 2\n       ^\nSyntaxError: invalid syntax\n";
    let outputs = collect_outputs([build_error(
        "SyntaxError",
        "invalid syntax (11930.py, line 1)",
        &[entry],
    )]);
    assert_eq!(outputs.text(1000), entry.trim_end());
}

#[test]
fn text_stays_within_its_limit_and_always_includes_the_error() {
    let outputs = collect_outputs([
        build_stdout("数".repeat(5000)),
        build_error("Timeout", "after 1 s", &[]),
    ]);
    for max_characters in 0..200 {
        assert!(outputs.text(max_characters).chars().count() <= max_characters);
    }
    let text = outputs.text(200);
    assert!(
        text.contains("数\n[... 4867 characters left out ...]\n数")
            && text.ends_with("数\nTimeout: after 1 s"),
        "{text}"
    );
}
