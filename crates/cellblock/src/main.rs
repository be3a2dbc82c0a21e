//! The command line.

mod doctor;
mod embedded;
mod log;
mod mcp;
mod mounts;
mod options;
mod prepare;
mod run;
mod serve;
mod sessions;
mod stop;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Stateful, jailed Jupyter kernels in milliseconds.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the server
    Serve(serve::Arguments),
    /// Run a script or a notebook in a jail, and save its charts and files
    Run(run::Arguments),
    /// Serve MCP on standard input and output, with no server
    Mcp(mcp::Arguments),
    /// List or close the sessions of a running server
    Sessions(sessions::Arguments),
    /// Check each isolation mechanism on this host, and print a fix for each failure
    Doctor(doctor::Arguments),
    /// Build the Python environment now, so that no later start waits for it
    Prepare(prepare::Arguments),
}

fn main() -> ExitCode {
    cellblock_jail::run_helper_if_requested();
    run(Arguments::parse().command).unwrap_or_else(|error| {
        log::print_error(&error);
        ExitCode::FAILURE
    })
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    if !matches!(command, Command::Serve(_)) {
        log::show_warnings();
    }
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = match command {
        Command::Serve(arguments) => return runtime.block_on(serve::run(arguments)),
        Command::Run(arguments) => runtime.block_on(run::run(arguments)),
        Command::Mcp(arguments) => runtime.block_on(mcp::run(arguments)),
        Command::Sessions(arguments) => runtime.block_on(sessions::run(arguments)),
        Command::Doctor(arguments) => runtime.block_on(doctor::run(arguments)),
        Command::Prepare(arguments) => runtime.block_on(prepare::run(arguments)),
    };
    // Do not join blocking tasks: a `read` of standard input may never return.
    runtime.shutdown_background();
    outcome
}
