//! The server's client of one init: it matches replies and exit events to requests.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::{oneshot, watch};

use crate::config::{Command, Usage};
use crate::confinement::Confinement;
use crate::error::{Context, Error, Result};
use crate::exit::Exit;
use crate::protocol::{Call, Event, NO_REPLY, Program, Request, START_TIMEOUT};
use crate::socket::Socket;

const MAX_START_ERROR_BYTES: u64 = 64 * 1024;

/// The result of `Event::Reply`, and the descriptors that were attached.
type Reply = Result<(u32, Vec<OwnedFd>)>;

/// Dropping it closes the socket, which makes init terminate the jail.
pub(crate) struct Channel(Arc<Connection>);

struct Connection {
    socket: Socket,
    state: Mutex<ConnectionState>,
    closed: watch::Sender<bool>,
}

#[derive(Default)]
struct ConnectionState {
    last_id: u64,
    pending_replies: HashMap<u64, oneshot::Sender<Reply>>,
    pending_exits: HashMap<u64, watch::Sender<Option<Exit>>>,
    polled_usage: Usage,
    reported_pids: Vec<u32>,
}

/// A subscription to the exit of one process. Dropping it sends `Request::Unwatch`.
pub(crate) struct ExitWatch {
    channel: Arc<Channel>,
    id: u64,
    exit: watch::Receiver<Option<Exit>>,
}

impl Channel {
    pub(crate) fn new(socket: Socket) -> Arc<Self> {
        let closed = watch::Sender::new(false);
        let shared = Arc::new(Connection {
            socket,
            state: Mutex::default(),
            closed,
        });
        tokio::spawn(Arc::clone(&shared).dispatch_events());
        Arc::new(Self(shared))
    }

    pub(crate) async fn call(&self, request: Request) -> Reply {
        self.call_with_descriptors(request, &[]).await
    }

    pub(crate) async fn call_with_descriptors(
        &self,
        request: Request,
        descriptors: &[BorrowedFd<'_>],
    ) -> Reply {
        let id = self.0.state.lock().allocate_id();
        self.call_with_id(id, request, descriptors).await
    }

    async fn call_with_id(
        &self,
        id: u64,
        request: Request,
        descriptors: &[BorrowedFd<'_>],
    ) -> Reply {
        let (sender, reply) = oneshot::channel();
        self.0.state.lock().pending_replies.insert(id, sender);
        if let Err(error) = self.0.socket.send(&Call { id, request }, descriptors).await {
            self.0.state.lock().pending_replies.remove(&id);
            return match error.kind() {
                io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => {
                    Err(Error::JailTerminated)
                }
                _ => Err(error).context("send a request to the jail"),
            };
        }
        reply.await.unwrap_or(Err(Error::JailTerminated))
    }

    /// Sends `request` without waiting for a reply. Init handles requests in order.
    pub(crate) fn notify(&self, request: Request) {
        match self.0.socket.try_send(&Call {
            id: NO_REPLY,
            request,
        }) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                tracing::warn!("the socket to a jail's init is full; terminating the jail");
                self.close();
            }
            _ => {}
        }
    }

    /// Sends a `Spawn` or `Watch` request, and returns the PID and a subscription to its exit.
    pub(crate) async fn call_and_watch(
        self: &Arc<Self>,
        request: Request,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<(u32, ExitWatch)> {
        let (sender, exit) = watch::channel(None);
        let id = self.0.state.lock().allocate_id();
        self.0.state.lock().pending_exits.insert(id, sender);
        let exit_watch = ExitWatch {
            channel: Arc::clone(self),
            id,
            exit,
        };
        let (pid, _) = self.call_with_id(id, request, descriptors).await?;
        Ok((pid, exit_watch))
    }

    /// Runs `command`, with `extra_descriptor` as its descriptor 3.
    pub(crate) async fn spawn(
        self: &Arc<Self>,
        command: Command,
        extra_descriptor: Option<OwnedFd>,
        confinement: Confinement,
        procs_files: &[OwnedFd],
    ) -> Result<(u32, ExitWatch)> {
        let Command {
            argv,
            env,
            cwd,
            stdio,
            terminal,
        } = command;
        let (error_reader, error_writer) = io::pipe().context("create a pipe")?;
        let mut descriptors = vec![error_writer.as_fd()];
        descriptors.extend(stdio.descriptors());
        descriptors.extend(extra_descriptor.iter().chain(procs_files).map(AsFd::as_fd));
        let descriptor_count = 3 + usize::from(extra_descriptor.is_some());
        let program = Program {
            argv,
            env,
            cwd,
            terminal,
            descriptor_count,
            confinement,
        };
        let (pid, exit_watch) = self
            .call_and_watch(Request::Spawn(program), &descriptors)
            .await?;
        drop(error_writer);

        // The pipe is close-on-exec, so EOF without data means that `execve` succeeded.
        let mut error_json = Vec::new();
        let read_error = async {
            let mut error_reader =
                pipe::Receiver::from_owned_fd(error_reader.into())?.take(MAX_START_ERROR_BYTES);
            tokio::time::timeout(START_TIMEOUT, error_reader.read_to_end(&mut error_json)).await?
        };
        if let Err(error) = read_error.await {
            self.notify(Request::Signal {
                pid,
                signal: libc::SIGKILL,
                to_group: false,
            });
            return Err(error).context("start a program in the jail");
        }
        if error_json.is_empty() {
            return Ok((pid, exit_watch));
        }
        Err(serde_json::from_slice(&error_json).context("parse the start-up error of a program")?)
    }

    /// The value of the last `Event::UsageChanged`.
    pub(crate) fn polled_usage(&self) -> Usage {
        self.0.state.lock().polled_usage
    }

    /// The value of the last `Event::PidsChanged`.
    pub(crate) fn reported_pids(&self) -> Vec<u32> {
        self.0.state.lock().reported_pids.clone()
    }

    pub(crate) fn close(&self) {
        self.0.socket.close();
    }

    pub(crate) async fn wait_until_closed(&self) {
        let _ = self.0.closed.subscribe().wait_for(|closed| *closed).await;
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.close();
    }
}

impl ConnectionState {
    fn allocate_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}

impl Connection {
    async fn dispatch_events(self: Arc<Self>) {
        while let Ok(Some((event, descriptors))) = self.socket.receive().await {
            let mut state = self.state.lock();
            match event {
                Event::Reply { id, result } => {
                    if let Some(caller) = state.pending_replies.remove(&id) {
                        let _ = caller.send(result.map(|pid| (pid, descriptors)));
                    }
                }
                Event::Exited { id, exit } => {
                    if let Some(waiters) = state.pending_exits.remove(&id) {
                        waiters.send_replace(Some(exit));
                    }
                }
                Event::UsageChanged(usage) => state.polled_usage = usage,
                Event::PidsChanged(pids) => state.reported_pids = pids,
            }
        }
        // Close before clearing the maps, so that a later call fails instead of waiting forever.
        self.socket.close();
        let mut state = self.state.lock();
        state.pending_replies.clear();
        state.pending_exits.clear();
        self.closed.send_replace(true);
    }
}

impl ExitWatch {
    /// Returns SIGKILL if init exits first, because that kills every process of the jail.
    pub(crate) async fn wait(&self) -> Exit {
        let exit = self
            .exit
            .clone()
            .wait_for(Option::is_some)
            .await
            .map(|exit| *exit);
        exit.ok().flatten().unwrap_or(Exit::KILLED)
    }

    pub(crate) fn has_exited(&self) -> bool {
        self.exit.borrow().is_some()
    }
}

impl Drop for ExitWatch {
    fn drop(&mut self) {
        if self
            .channel
            .0
            .state
            .lock()
            .pending_exits
            .remove(&self.id)
            .is_some()
        {
            self.channel.notify(Request::Unwatch { id: self.id });
        }
    }
}
