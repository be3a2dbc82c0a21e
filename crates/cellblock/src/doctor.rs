//! `cellblock doctor`.

use std::process::ExitCode;

use cellblock_jail::{Finding, diagnose};
use cellblock_manager::Config;

use crate::embedded::PrivateDirectory;
use crate::options::HostFlags;
use crate::prepare;
use crate::stop::Stop;

#[derive(clap::Args)]
#[command(
    after_help = "Exits with 1 if something that the server requires fails. Run it as the user, and with the settings, that the server will have; the server may be running."
)]
pub(crate) struct Arguments {
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    host: HostFlags,
}

pub(crate) async fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let (config, stop) = (arguments.host.resolve()?.manager, Stop::from_signals()?);
    let findings = run_checks(&config, &stop).await;
    if let Some(code) = stop.exit_code() {
        return Ok(code);
    }
    let can_run = findings
        .iter()
        .all(|finding| finding.passed || !finding.required);
    if arguments.json {
        println!(
            "{}",
            serde_json::json!({"ok": can_run, "findings": findings})
        );
    } else {
        let verdict = if can_run { "can" } else { "cannot" };
        println!("{}\nCellblock {verdict} run here.", format_table(&findings));
    }
    Ok(u8::from(!can_run).into())
}

async fn run_checks(config: &Config, stop: &Stop) -> Vec<Finding> {
    let required = |name, passed, detail| Finding {
        name,
        passed,
        required: true,
        detail,
        remedy: None,
    };
    let scratch = match PrivateDirectory::create_in(&config.data_dir) {
        Ok(directory) => directory,
        Err(error) => return vec![required("data folder", false, format!("{error:#}"))],
    };
    let writable = format!("{} is writable", config.data_dir.display());
    let mut findings = vec![required("data folder", true, writable)];
    match prepare::wait_unless_stopped(config.prepare_environment(), stop).await {
        Ok(Some(environment)) => {
            let path = environment.virtualenv.display().to_string();
            findings.push(required("environment", true, path));
            findings.extend(diagnose(config.build_jail_config(&environment, &scratch.path)).await);
        }
        Ok(None) => {}
        Err(error) => findings.push(Finding {
            remedy: error.hint,
            ..required("environment", false, error.message)
        }),
    }
    findings
}

fn format_table(findings: &[Finding]) -> String {
    let names = findings.iter().map(|finding| finding.name.len());
    let width = names.max().unwrap_or_default();
    let mut table = String::new();
    for finding in findings {
        let label = match (finding.passed, finding.required) {
            (true, _) => "ok",
            (false, false) => "warn",
            (false, true) => "FAIL",
        };
        let remedy = finding.remedy.iter().map(|remedy| format!("fix: {remedy}"));
        let mut heading = format!("{label:4}  {}", finding.name);
        for line in finding.detail.lines().map(String::from).chain(remedy) {
            table += &format!("{:1$}  {line}\n", std::mem::take(&mut heading), width + 6);
        }
    }
    table
}
