//! `cellblock mcp`.

use std::process::ExitCode;

use anyhow::Context;
use cellblock_manager::{Error, ErrorKind};
use cellblock_server::mcp::serve_stdio;
use tokio::sync::watch;

use crate::embedded::{describe_data_dir, with_manager};
use crate::mounts::MountFlags;
use crate::options::HostFlags;
use crate::stop::Stop;

#[derive(clap::Args)]
#[command(
    after_help = "An MCP host starts this command. Its sessions are deleted when it ends.",
    mut_arg("data_dir", describe_data_dir),
    mut_arg("pool", |pool| pool.default_value("1").help("How many sessions to start in advance"))
)]
pub(crate) struct Arguments {
    #[command(flatten)]
    mounts: MountFlags,
    #[command(flatten)]
    host: HostFlags,
}

pub(crate) async fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let stop = Stop::from_signals()?;
    let mut config = arguments.host.resolve()?.manager;
    arguments.mounts.apply(&mut config)?;

    let (manager_sender, manager_receiver) = watch::channel(None);
    let (mcp_config, mcp_stop) = (config.clone(), stop.clone());
    // A separate task, so that the handshake completes while the manager starts.
    let serving = tokio::spawn(async move {
        let served = tokio::select! {
            served = serve_stdio(&mcp_config, manager_receiver) => served,
            () = mcp_stop.wait_for_request() => Ok(()),
        };
        mcp_stop.request(0);
        served
    });
    let hosting = with_manager(config, &stop, async |manager| {
        manager_sender.send_replace(Some(Ok(manager.clone())));
        stop.wait_for_request().await;
        Ok(())
    });
    let failure = hosting.await.err();
    if let Some(error) = &failure {
        crate::log::print_error(error);
        // MCP hosts hide standard error, so every tool call also returns the startup error.
        manager_sender.send_replace(Some(Err(Error {
            hint: error
                .downcast_ref()
                .and_then(|error: &Error| error.hint.clone()),
            ..ErrorKind::Unavailable.with_message(format!("Cellblock could not start: {error:#}"))
        })));
    }
    serving.await?.context("the MCP connection failed")?;
    Ok(match failure {
        Some(_) => ExitCode::FAILURE,
        None => stop.exit_code().unwrap_or_default(),
    })
}
