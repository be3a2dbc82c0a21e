mod displays;
mod event_log;
mod formats;
mod streams;

use cellblock_wire::Message;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{Collector, Event, Output, Outputs, StreamName};

const LIMIT: usize = 1024 * 1024;

fn build_stdout(text: impl Into<String>) -> Output {
    Output::Stream {
        name: StreamName::Stdout,
        text: text.into(),
    }
}

fn build_stderr(text: impl Into<String>) -> Output {
    Output::Stream {
        name: StreamName::Stderr,
        text: text.into(),
    }
}

fn build_message(msg_type: &str, content: impl ToString) -> Output {
    let content = RawValue::from_string(content.to_string()).unwrap();
    Output::from_message(&Message::new(msg_type, "", &content)).unwrap()
}

fn build_display(data: Value) -> Output {
    build_message("display_data", json!({"data": data}))
}

fn run_collector(limit: usize, outputs: impl IntoIterator<Item = Output>) -> (Outputs, Vec<Event>) {
    let mut collector = Collector::new(limit);
    let events = outputs
        .into_iter()
        .filter_map(|output| collector.push(output))
        .collect();
    (collector.finish(), events)
}

fn collect_outputs(outputs: impl IntoIterator<Item = Output>) -> Outputs {
    run_collector(LIMIT, outputs).0
}

fn to_json(value: impl Serialize) -> Value {
    serde_json::to_value(value).unwrap()
}

fn list_notice_codes(outputs: &Outputs) -> Vec<String> {
    outputs
        .notices()
        .into_iter()
        .map(|notice| notice.code.to_string())
        .collect()
}
