//! Reads a notebook, and writes it again with new outputs.

use std::borrow::Cow;
use std::str::Utf8Error;

use anyhow::{Context, bail, ensure};
use cellblock_manager::{Config, PYTHON_KERNEL, Report};
use regex::{Captures, Regex};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value};

#[derive(Deserialize, Serialize)]
pub(super) struct Notebook {
    cells: Vec<Cell>,
    #[serde(flatten)]
    rest: Map<String, Value>,
    #[serde(skip)]
    pub(super) kernel: String,
}

#[derive(Deserialize, Serialize)]
pub(super) struct Cell {
    cell_type: String,
    source: Source,
    /// Raw JSON, so that large integers in outputs keep their precision.
    #[serde(skip_serializing_if = "Option::is_none")]
    outputs: Option<Box<RawValue>>,
    #[serde(flatten)]
    rest: Map<String, Value>,
    /// The 1-based position among all cells.
    #[serde(skip)]
    pub(super) number: usize,
}

#[derive(Deserialize, Serialize)]
#[serde(
    untagged,
    expecting = "a cell's source must be a string or a list of strings"
)]
enum Source {
    Text(String),
    Lines(Vec<String>),
}

impl Notebook {
    pub(super) fn parse(bytes: &[u8], config: &Config) -> anyhow::Result<Self> {
        let json = decode_utf8(bytes).context("a notebook must be saved as UTF-8")?;
        let mut notebook: Self = serde_json::from_str(&replace_non_finite_numbers(json))
            .context("it is not a notebook in nbformat 4")?;
        notebook.kernel = choose_kernel(notebook.rest.get("metadata"), config)?;
        for (number, cell) in (1..).zip(&mut notebook.cells) {
            cell.number = number;
            match cell.cell_type.as_str() {
                // Clear stored outputs, so that a cell that never runs shows none.
                "code" => cell.set_outputs(&[(); 0], None),
                "markdown" | "raw" => {}
                other => bail!("cell {number} has the unknown cell_type {other:?}"),
            }
        }
        Ok(notebook)
    }

    pub(super) fn code_cells(&mut self) -> impl Iterator<Item = &mut Cell> {
        let cells = self.cells.iter_mut();
        cells.filter(|cell| cell.cell_type == "code")
    }

    pub(super) fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec_pretty(self).expect("a notebook is JSON")
    }
}

/// Decodes UTF-8, skipping a byte order mark.
pub(super) fn decode_utf8(bytes: &[u8]) -> Result<&str, Utf8Error> {
    Ok(str::from_utf8(bytes)?.trim_start_matches('\u{feff}'))
}

/// Replaces the tokens `NaN`, `Infinity` and `-Infinity` with `null`. nbformat writes them, in
/// outputs and in widget state, although JSON does not allow them.
fn replace_non_finite_numbers(json: &str) -> Cow<'_, str> {
    // String literals are matched too, so that their contents are skipped.
    let tokens = Regex::new(r#""(?:[^"\\]|\\.)*"|NaN|-?Infinity"#).expect("the pattern is valid");
    tokens.replace_all(json, |token: &Captures| {
        let token = &json[token.get_match().range()];
        if token.starts_with('"') {
            token
        } else {
            "null"
        }
    })
}

/// Returns the configured kernel that the notebook names. Any other Python kernelspec maps to
/// `PYTHON_KERNEL`, since it names an environment on the author's machine.
fn choose_kernel(metadata: Option<&Value>, config: &Config) -> anyhow::Result<String> {
    let field = |pointer| metadata?.pointer(pointer)?.as_str();
    let name = field("/kernelspec/name").unwrap_or(PYTHON_KERNEL);
    if config.kernels.contains_key(name) {
        return Ok(name.to_owned());
    }
    let language = field("/kernelspec/language").or(field("/language_info/name"));
    let language = language.unwrap_or("python");
    ensure!(
        language.to_lowercase().starts_with("python"),
        "its language is {language:?}, and the configuration has no kernel named {name:?}"
    );
    Ok(PYTHON_KERNEL.to_owned())
}

impl Cell {
    /// Returns `None` for a cell that is empty or tagged `skip-execution`.
    pub(super) fn get_runnable_code(&self) -> Option<String> {
        let code = match &self.source {
            Source::Text(code) => code.clone(),
            Source::Lines(lines) => lines.concat(),
        };
        let code = code.replace("\r\n", "\n");
        (!code.trim().is_empty() && !self.has_tag("skip-execution")).then_some(code)
    }

    pub(super) fn may_raise(&self) -> bool {
        self.has_tag("raises-exception")
    }

    pub(super) fn record_report(&mut self, report: &Report) {
        self.set_outputs(&report.outputs.notebook(), report.execution_count);
    }

    fn set_outputs(&mut self, outputs: &impl Serialize, count: Option<u32>) {
        self.outputs = Some(to_raw_value(outputs).expect("outputs are JSON"));
        self.rest.insert("execution_count".into(), count.into());
    }

    fn has_tag(&self, expected: &str) -> bool {
        let metadata = self.rest.get("metadata");
        let tags = metadata.and_then(|metadata| metadata["tags"].as_array());
        tags.is_some_and(|tags| tags.iter().any(|tag| tag == expected))
    }
}
