//! Converts SIGINT, SIGTERM and SIGHUP into stop requests, so that a command can clean up.

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

#[derive(Clone)]
pub(crate) struct Stop(watch::Sender<Requests>);

#[derive(Default)]
struct Requests {
    count: usize,
    /// The exit code of the first request.
    exit_code: u8,
}

impl Stop {
    pub(crate) fn from_signals() -> io::Result<Self> {
        let stop = Self(watch::Sender::default());
        // Handle SIGHUP only on a terminal. Under `nohup`, a handler would replace the inherited
        // `SIG_IGN`.
        let hangup = io::stderr().is_terminal().then(SignalKind::hangup);
        for kind in [SignalKind::interrupt(), SignalKind::terminate()]
            .into_iter()
            .chain(hangup)
        {
            let (mut signals, stop) = (signal(kind)?, stop.clone());
            tokio::spawn(async move {
                while signals.recv().await.is_some() {
                    stop.request(128 + kind.as_raw_value() as u8);
                }
            });
        }
        Ok(stop)
    }

    pub(crate) fn request(&self, exit_code: u8) {
        self.0.send_modify(|requests| {
            if requests.count == 0 {
                requests.exit_code = exit_code;
            }
            requests.count += 1;
        });
    }

    pub(crate) async fn wait_for_request(&self) {
        self.wait_for_count(1).await;
    }

    /// Resolves at the second request, which asks to skip the graceful shutdown.
    pub(crate) async fn wait_for_second_request(&self) {
        self.wait_for_count(2).await;
    }

    /// None until a stop is requested.
    pub(crate) fn exit_code(&self) -> Option<ExitCode> {
        let requests = self.0.borrow();
        (requests.count > 0).then(|| requests.exit_code.into())
    }

    async fn wait_for_count(&self, count: usize) {
        let mut requests = self.0.subscribe();
        let _ = requests.wait_for(|requests| requests.count >= count).await;
    }
}
