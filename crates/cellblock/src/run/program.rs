//! What `cellblock run` runs: a script or a notebook.

use std::path::Path;

use anyhow::{Context, ensure};
use cellblock_manager::{Config, MEBIBYTE, PYTHON_KERNEL, SessionHandle};
use cellblock_workspace::FilePath;
use serde_json::json;

use super::inputs::get_jail_path;
use super::notebook::{Notebook, decode_utf8};
use super::runner::{CellOutcome, Runner};

const SCRIPT_LAUNCHER: &str = include_str!("script.py");
const MAX_FILE_MEBIBYTES: u64 = 512;

pub(super) struct Program {
    /// The path of the script or notebook in the workspace.
    jail_path: FilePath,
    kind: Kind,
}

enum Kind {
    Script {
        source: Vec<u8>,
        arguments: Vec<String>,
    },
    Notebook(Notebook),
}

impl Program {
    pub(super) fn read(
        file: &Path,
        arguments: Vec<String>,
        config: &Config,
    ) -> anyhow::Result<Self> {
        let metadata = file.metadata()?;
        ensure!(metadata.is_file(), "it is not a regular file");
        ensure!(
            metadata.len() <= MAX_FILE_MEBIBYTES * MEBIBYTE,
            "it is larger than {MAX_FILE_MEBIBYTES} MiB"
        );
        let (source, extension) = (std::fs::read(file)?, file.extension().unwrap_or_default());
        let kind = if extension.eq_ignore_ascii_case("ipynb") {
            ensure!(arguments.is_empty(), "a notebook takes no arguments");
            Kind::Notebook(Notebook::parse(&source, config)?)
        } else {
            // A notebook's JSON is often a valid Python expression, which would run with no effect.
            ensure!(
                Notebook::parse(&source, config).is_err(),
                "it contains a notebook, so its name must end in .ipynb"
            );
            Kind::Script { source, arguments }
        };
        Ok(Self {
            jail_path: get_jail_path(file)?,
            kind,
        })
    }

    pub(super) fn kernel(&self) -> &str {
        match &self.kind {
            Kind::Script { .. } => PYTHON_KERNEL,
            Kind::Notebook(notebook) => &notebook.kernel,
        }
    }

    /// Returns the exit code.
    pub(super) async fn run(
        self,
        session: &SessionHandle,
        runner: &mut Runner<'_>,
    ) -> anyhow::Result<u8> {
        let path = self.jail_path.to_string();
        match self.kind {
            // The pre-check must analyze the script's source, not the launcher.
            Kind::Script { source, arguments } if session.settings().precheck => {
                ensure!(
                    arguments.is_empty(),
                    "with the pre-check on, a script takes no arguments"
                );
                let code = decode_utf8(&source)
                    .context("the script is not UTF-8")?
                    .to_owned();
                Ok(runner
                    .run(&session.get_kernel(None)?, code)
                    .await?
                    .1
                    .exit_code())
            }
            Kind::Script { arguments, .. } => {
                // A JSON array of strings is also a Python list literal.
                let argv = json!([vec![path], arguments].concat());
                let code = format!("{SCRIPT_LAUNCHER}\nrun_script({argv})");
                Ok(runner
                    .run(&session.get_kernel(None)?, code)
                    .await?
                    .1
                    .exit_code())
            }
            Kind::Notebook(notebook) => run_notebook(notebook, &path, session, runner).await,
        }
    }
}

/// Runs cells until one fails or exits, and saves a copy of the notebook with their outputs.
async fn run_notebook(
    mut notebook: Notebook,
    path: &str,
    session: &SessionHandle,
    runner: &mut Runner<'_>,
) -> anyhow::Result<u8> {
    // As in Jupyter, the working directory is the notebook's directory.
    let kernel = match path.rsplit_once('/') {
        Some((directory, _)) => session.add_kernel(None, Some(directory.into())).await?,
        None => session.get_kernel(None)?,
    };
    let mut outcome = Ok(0);
    for cell in notebook.code_cells() {
        let Some(code) = cell.get_runnable_code() else {
            continue;
        };
        match runner.run(&kernel, code).await {
            Ok((report, cell_outcome)) => {
                cell.record_report(&report);
                match cell_outcome {
                    CellOutcome::Finished => continue,
                    CellOutcome::Raised if cell.may_raise() => continue,
                    _ => outcome = Ok(cell_outcome.exit_code()),
                }
                if cell_outcome.exit_code() != 0 {
                    runner
                        .print_message(format!("stopped at cell {}", cell.number))
                        .await;
                }
            }
            Err(error) => outcome = Err(error.context(format!("cell {}", cell.number))),
        }
        break;
    }
    runner.save(path, notebook.to_json().as_slice()).await;
    outcome
}
