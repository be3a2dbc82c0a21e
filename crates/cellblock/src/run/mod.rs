//! `cellblock run`.

mod console;
mod inputs;
mod notebook;
mod output_directory;
mod program;
mod runner;
mod workspace;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use cellblock_manager::{Caller, Config, MEBIBYTE, Manager, Profile, Seconds, SettingsRequest};

use self::console::Console;
use self::inputs::Input;
use self::output_directory::OutputDirectory;
use self::program::Program;
use self::runner::Runner;
use crate::embedded::{describe_data_dir, with_manager};
use crate::mounts::MountFlags;
use crate::options::HostFlags;
use crate::stop::Stop;

const AFTER_HELP: &str = "\
In the jail, data/a.csv keeps its path; an absolute path, or one with .., becomes a.csv.
The exit code is the code's own, or 124 at the timeout, 130 at Ctrl-C and 137 when out of memory.

Example:
  cellblock run report.py --input sales.csv --timeout 60 -- --year 2026";

#[derive(clap::Args)]
#[command(
    after_help = AFTER_HELP,
    mut_arg("data_dir", describe_data_dir),
    mut_arg("pool", |pool| pool.hide(true))
)]
pub(crate) struct Arguments {
    /// A Python script, or a notebook whose name ends in .ipynb
    file: PathBuf,
    /// The script's arguments; put -- before any that starts with -
    #[arg(value_name = "ARGUMENT")]
    arguments: Vec<String>,
    /// Copy a file or a directory into the jail (repeatable)
    #[arg(short, long = "input", value_name = "PATH")]
    inputs: Vec<PathBuf>,
    /// Where to save charts and written files; nothing there is overwritten
    #[arg(short, long, value_name = "DIR", default_value = "cellblock-output")]
    output: PathBuf,
    /// The timeout for the whole script or notebook [default: a day]
    #[arg(short, long, value_name = "SECONDS", value_parser = parse_timeout)]
    timeout: Option<Seconds>,
    /// The memory limit, in MiB [default: 2048]
    #[arg(long, value_name = "MIB")]
    memory: Option<u64>,
    #[command(flatten)]
    mounts: MountFlags,
    #[command(flatten)]
    host: HostFlags,
}

fn parse_timeout(text: &str) -> Result<Seconds, String> {
    match text.parse::<f64>() {
        Ok(seconds) if seconds > 0.0 => seconds.try_into(),
        _ => Err("it must be a number above 0".into()),
    }
}

/// The inputs of a run, validated before the jail is created.
struct Plan {
    program: Program,
    inputs: Vec<Input>,
    output: OutputDirectory,
    timeout: Seconds,
}

pub(crate) async fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let mut config = arguments.host.resolve()?.manager;
    arguments.mounts.apply(&mut config)?;
    let file = &arguments.file;
    let program = Program::read(file, arguments.arguments, &config)
        .with_context(|| format!("cannot run {}", file.display()))?;
    let ceiling = config.ceilings.timeout_s;
    let timeout = arguments.timeout.or(config.defaults.timeout_s);
    let plan = Plan {
        inputs: inputs::collect_inputs([file].into_iter().chain(&arguments.inputs))?,
        output: OutputDirectory::new(arguments.output)?,
        timeout: timeout.unwrap_or(ceiling),
        program,
    };
    ensure!(
        plan.timeout <= ceiling,
        "the timeout is {} s; the maximum, ceilings.timeout_s, is {ceiling} s",
        plan.timeout
    );

    let limits = config.defaults.limits.get_or_insert_default();
    limits.memory_mb = arguments.memory.or(limits.memory_mb);
    configure_for_single_run(&mut config, &plan);

    let stop = Stop::from_signals()?;
    let run_result = with_manager(config, &stop, async |manager| {
        tokio::select! {
            code = execute_plan(plan, manager, &stop) => code,
            () = stop.wait_for_second_request() => Ok(1),
        }
    });
    let code = run_result.await?.unwrap_or_default();
    Ok(stop.exit_code().unwrap_or(code.into()))
}

/// Disables the pool, checkpoints and retention, which benefit only long-lived servers.
fn configure_for_single_run(config: &mut Config, plan: &Plan) {
    config.pool = 0;
    config.capacity.sessions = 1;
    config.defaults.retention_s = Some(Some(Seconds::from_secs(0)));
    config.defaults.checkpoints = Some(false);
    config.defaults.kernel = Some(plan.program.kernel().to_owned());
    // A custom `preload` always applies, because code may rely on its side effects.
    let has_default_preload = config.environment.preload == Config::default().environment.preload;
    if has_default_preload && limits_allow_imports(&config.defaults, plan.timeout) {
        config.environment.preload.clear();
    }
}

/// Whether the code can afford to import pandas and matplotlib itself. Unlike the template's
/// imports, its own count against its limits: about 60 MiB and 0.5 s.
fn limits_allow_imports(settings: &SettingsRequest, timeout: Seconds) -> bool {
    let limits = settings.limits.clone().unwrap_or_default();
    settings.profile != Some(Profile::Strict)
        && limits.memory_mb.is_none_or(|memory_mb| memory_mb >= 1024)
        && limits.cpus.is_none_or(|cpus| cpus >= 1.0)
        && timeout >= Seconds::from_secs(30)
}

async fn execute_plan(mut plan: Plan, manager: &Manager, stop: &Stop) -> anyhow::Result<u8> {
    let caller = Caller::operator();
    let session = manager
        .create_session(&caller, SettingsRequest::default())
        .await?;
    let session = session.session;
    let files = session.open_files()?;
    tokio::select! {
        uploaded = workspace::upload_inputs(&plan.inputs, &files) => uploaded?,
        () = stop.wait_for_request() => return Ok(1),
    }
    let initial_files = workspace::list_files(&files).await?;
    plan.output
        .set_quota(session.settings().limits.disk_mb * MEBIBYTE);

    let console = Console::start(stop.clone());
    let mut runner = Runner::new(&console, plan.output, plan.timeout, stop);
    let run_result = plan.program.run(&session, &mut runner).await;
    let save_result = workspace::save_changes(&files, &initial_files, &mut runner).await;
    let is_complete = runner.is_complete();
    console.finish().await;
    let code = run_result?;
    save_result?;
    // Exit with at least 1 if any output or file was lost.
    Ok(code.max(u8::from(!is_complete)))
}
