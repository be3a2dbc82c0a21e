//! A kernel's history as a notebook.

use serde::Serialize;
use serde_json::{Value, json};

use super::{History, Report};
use cellblock_model::status::Status;
use cellblock_model::{IoContext, Result};

/// The key in an execution's metadata that marks a frontend's `silent` request.
pub const SILENT_METADATA_KEY: &str = "jupyter_silent";
const PAGE_SIZE: usize = 100;

/// The kernel whose cells are exported, and the fields of its kernelkernel.
pub struct NotebookKernel<'a> {
    pub id: &'a str,
    pub name: &'a str,
    pub display_name: &'a str,
    pub language: &'a str,
}

#[derive(Serialize)]
struct CodeCell<'a, O> {
    cell_type: &'static str,
    id: &'a str,
    execution_count: Option<u32>,
    metadata: Value,
    source: &'a str,
    outputs: O,
}

/// Returns the cells that ran on `kernel`, as nbformat 4.5.
pub async fn export_notebook(history: &History, kernel: NotebookKernel<'_>) -> Result<Vec<u8>> {
    let metadata = json!({
        "kernelspec": {"name": kernel.name, "display_name": kernel.display_name, "language": kernel.language},
        "language_info": {"name": kernel.language},
    });
    // Written a page at a time, so that the history is never in memory twice.
    let mut json = format!(r#"{{"nbformat":4,"nbformat_minor":5,"metadata":{metadata},"cells":["#)
        .into_bytes();
    let mut after = None;
    loop {
        let page = history.read_page(after.as_deref(), PAGE_SIZE).await?;
        let ran_on_kernel =
            |report: &Report| report.kernel_id == kernel.id && report.started_at.is_some();
        // A frontend's silent cells are internal to it, such as a variable inspector's queries.
        let is_silent = |report: &Report| report.metadata.contains_key(SILENT_METADATA_KEY);
        for report in page
            .reports
            .iter()
            .filter(|report| ran_on_kernel(report) && !is_silent(report))
        {
            if !json.ends_with(b"[") {
                json.push(b',');
            }
            serde_json::to_writer(&mut json, &build_code_cell(report))
                .context("write a notebook")?;
        }
        after = page.next;
        if after.is_none() {
            json.extend(b"]}\n");
            return Ok(json);
        }
    }
}

fn build_code_cell(report: &Report) -> impl Serialize {
    let mut metadata = json!({"cellblock": {"status": report.status, "variables": report.variables, "notices": report.notices}});
    if !matches!(report.status, Status::Ok | Status::Running) {
        // nbconvert and nbclient continue after a cell with this tag.
        metadata["tags"] = json!(["raises-exception"]);
    }
    CodeCell {
        cell_type: "code",
        id: &report.id,
        execution_count: report.execution_count,
        source: &report.code,
        outputs: report.outputs.notebook(),
        metadata,
    }
}
