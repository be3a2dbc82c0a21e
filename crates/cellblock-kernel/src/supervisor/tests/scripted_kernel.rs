//! A kernel process that is a Tokio task. It uses real ZeroMQ sockets, pipes and a control socket.
//!
//! Its state is one integer, and a cell is a list of statements separated by `;`:
//!
//! | statement | effect |
//! |---|---|
//! | `set N`, `get` | sets or prints the integer |
//! | `print TEXT` | writes `TEXT` to stdout |
//! | `raise` | ends the cell with an error |
//! | `sleep` | waits for SIGINT |
//! | `hang` | waits forever, ignoring SIGINT |
//! | `background` | makes checkpoints report a thread, which then changes the integer once |
//! | `crash`, `crash_at_checkpoint` | exits with SIGSEGV now, or at the next checkpoint request |
//!
//! Its checkpoints can be thawed, but cannot become images, so the supervisor saves it as a pickle.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream as StdUnixStream;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use cellblock_checkpoint::protocol::{ERROR_FLAG, ThawMessage, VERSION};
use cellblock_jail::{Exit, Stdio};
use cellblock_wire::{Channel, Message};
use futures_util::future::BoxFuture;
use hmac::{Hmac, KeyInit, Mac};
use parking_lot::Mutex;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use serde_json::{Value, json};
use sha2::Sha256;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::sync::{Notify, watch};
use zeromq::{RouterSocket, Socket, SocketRecv, SocketSend, XPubSocket, ZmqMessage};

use crate::connection::{KernelProcess, SIGCONT, SIGINT, SIGKILL};

const SEGFAULT: Exit = Exit::Signal(11);

/// Every process that has been started, by PID.
pub(super) type ProcessTable = Arc<Mutex<HashMap<u32, Arc<ScriptedProcess>>>>;

#[derive(Default)]
pub(super) struct ScriptedProcess {
    exit: watch::Sender<Option<Exit>>,
    interrupt: Notify,
}

impl ScriptedProcess {
    /// Starts a kernel, and returns its PID.
    pub(super) fn spawn(table: &ProcessTable, stdio: Stdio, value: i64) -> u32 {
        Self::spawn_task(table, |process, _| {
            let table = table.clone();
            Interpreter {
                process,
                table,
                stdio,
                value,
                crashes_at_checkpoint: false,
                has_thread: false,
            }
            .run()
        })
    }

    fn spawn_task<Run: Future<Output = Exit> + Send + 'static>(
        table: &ProcessTable,
        start: impl FnOnce(Arc<Self>, u32) -> Run,
    ) -> u32 {
        let process = Arc::new(Self::default());
        let pid = {
            let mut table = table.lock();
            let pid = table.len() as u32;
            table.insert(pid, process.clone());
            pid
        };
        let run = start(process.clone(), pid);
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = process.wait() => {}
                exit = run => process.set_exit(exit),
            }
        });
        pid
    }

    pub(super) fn is_alive(&self) -> bool {
        self.exit.borrow().is_none()
    }

    fn set_exit(&self, exit: Exit) {
        self.exit
            .send_modify(|current| _ = current.get_or_insert(exit));
    }
}

impl KernelProcess for ScriptedProcess {
    fn wait(&self) -> BoxFuture<'_, Exit> {
        Box::pin(async {
            self.exit
                .subscribe()
                .wait_for(Option::is_some)
                .await
                .unwrap()
                .unwrap()
        })
    }

    fn signal(&self, signal: i32) {
        match signal {
            SIGKILL => self.set_exit(Exit::Signal(SIGKILL)),
            SIGCONT => {}
            SIGINT => self.interrupt.notify_one(),
            _ => panic!("unexpected signal {signal}"),
        }
    }

    fn signal_group(&self, signal: i32) {
        self.signal(signal);
    }

    fn kill_descendants_since(&self, _: Instant) {}

    fn measure_private_memory(&self) -> Option<u64> {
        Some(0)
    }
}

fn open_socket(descriptor: OwnedFd) -> UnixStream {
    let socket = StdUnixStream::from(descriptor);
    socket.set_nonblocking(true).unwrap();
    UnixStream::from_std(socket).unwrap()
}

/// One request with its descriptors, or `None` at end-of-file. Cancel-safe.
async fn receive_request(socket: &UnixStream) -> Option<(Vec<u8>, Vec<OwnedFd>)> {
    let receive = || {
        let (mut bytes, mut space) = (
            vec![0; 4096],
            [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))],
        );
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let length = recvmsg(
            socket,
            &mut [IoSliceMut::new(&mut bytes)],
            &mut ancillary,
            RecvFlags::empty(),
        )?
        .bytes;
        bytes.truncate(length);
        let descriptors = match ancillary.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(descriptors)) => descriptors.collect(),
            _ => Vec::new(),
        };
        Ok((bytes, descriptors))
    };
    socket
        .async_io(Interest::READABLE, receive)
        .await
        .ok()
        .filter(|(bytes, _)| !bytes.is_empty())
}

fn encode_words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

async fn run_checkpoint(table: ProcessTable, socket: OwnedFd, pid: u32, value: i64) -> Exit {
    let mut socket = open_socket(socket);
    socket
        .write_all(&encode_words(&[16, VERSION, pid.into(), 0]))
        .await
        .unwrap();
    while let Some((_, descriptors)) = receive_request(&socket).await {
        let Ok([stdin, stdout, stderr]) = <[OwnedFd; 3]>::try_from(descriptors) else {
            let unsupported = rustix::io::Errno::NOTSUP.raw_os_error() as u64;
            socket
                .write_all(&encode_words(&[ERROR_FLAG, unsupported]))
                .await
                .unwrap();
            continue;
        };
        let mut control = File::from(stdin.try_clone().unwrap());
        let pid = ScriptedProcess::spawn(
            &table,
            Stdio {
                stdin,
                stdout,
                stderr,
            },
            value,
        );
        control
            .write_all(&encode_words(&[ThawMessage::Done as u64, pid.into()]))
            .unwrap();
    }
    Exit::Code(0)
}

struct Interpreter {
    process: Arc<ScriptedProcess>,
    table: ProcessTable,
    stdio: Stdio,
    value: i64,
    crashes_at_checkpoint: bool,
    has_thread: bool,
}

impl Interpreter {
    async fn run(mut self) -> Exit {
        let mut control = open_socket(self.stdio.stdin.try_clone().unwrap());
        let (connect, _) = receive_request(&control).await.unwrap();
        let mut sockets = Sockets::bind(&serde_json::from_slice(&connect).unwrap()).await;
        control
            .write_all(b"{\"ok\": {\"info\": {}, \"lost\": []}}\n")
            .await
            .unwrap();
        sockets.iopub.recv().await.expect("the server subscribes");
        sockets.publish("iopub_welcome", b"{}", json!({})).await;
        loop {
            tokio::select! {
                Some((line, descriptors)) = receive_request(&control) => {
                    let Some(response) = self.handle_control_request(&line, descriptors) else {
                        return SEGFAULT;
                    };
                    control.write_all(response.as_bytes()).await.unwrap();
                }
                Ok(request) = sockets.shell.recv() => {
                    if self.execute(&mut sockets, request.into_vec()).await.is_none() {
                        return SEGFAULT;
                    }
                }
                else => return Exit::Code(0),
            }
        }
    }

    /// Returns `None` for a crash.
    fn handle_control_request(
        &mut self,
        line: &[u8],
        mut descriptors: Vec<OwnedFd>,
    ) -> Option<String> {
        let request: Value = serde_json::from_slice(line).unwrap();
        let mut chunks = String::new();
        let response = match request["request"].as_str().unwrap() {
            "checkpoint" if self.crashes_at_checkpoint => return None,
            "checkpoint" => {
                let (table, socket, value) =
                    (self.table.clone(), descriptors.remove(0), self.value);
                ScriptedProcess::spawn_task(&self.table, |_, pid| {
                    run_checkpoint(table, socket, pid, value)
                });
                json!({"ok": {"has_background_work": self.has_thread}})
            }
            "has_changed" => {
                self.value += i64::from(self.has_thread);
                json!({"ok": std::mem::take(&mut self.has_thread)})
            }
            "configure" => json!({"ok": null}),
            "describe_process" => json!({"ok": {"external": [], "monotonic_ns": 0}}),
            "snapshot" => {
                let text = self.value.to_string();
                chunks = format!("{}\n{text}", json!({"chunk": text.len()}));
                json!({"ok": []})
            }
            "restore" => match fs::read_to_string(request["path"].as_str().unwrap())
                .unwrap()
                .parse()
            {
                Ok(value) => {
                    self.value = value;
                    json!({"ok": []})
                }
                Err(error) => json!({"kind": "ValueError", "error": error.to_string()}),
            },
            "table" => json!({"kind": "KeyError", "error": request["name"]}),
            other => panic!("unexpected control request {other}"),
        };
        Some(format!("{chunks}{response}\n"))
    }

    /// Returns `None` for a crash.
    async fn execute(&mut self, sockets: &mut Sockets, frames: Vec<Bytes>) -> Option<()> {
        let [identity, _delimiter, _signature, parent, _, _, content] = &frames[..] else {
            panic!("expected 7 frames, got {}", frames.len());
        };
        let content: Value = serde_json::from_slice(content).unwrap();
        sockets
            .publish("status", parent, json!({"execution_state": "busy"}))
            .await;
        let mut reply = json!({"status": "ok"});
        for statement in content["code"].as_str().unwrap().split(';').map(str::trim) {
            match statement.split_once(' ').unwrap_or((statement, "")) {
                ("set", number) => self.value = number.parse().unwrap(),
                ("get", _) => self.print(&self.value.to_string()),
                ("print", text) => self.print(text),
                ("raise", _) => reply = json!({"status": "error", "ename": "ScriptedError"}),
                ("sleep", _) => self.process.interrupt.notified().await,
                ("hang", _) => std::future::pending().await,
                ("background", _) => self.has_thread = true,
                ("crash", _) => return None,
                ("crash_at_checkpoint", _) => self.crashes_at_checkpoint = true,
                _ => panic!("unknown statement {statement:?}"),
            }
        }
        let reply = sockets.encode(identity.clone(), "execute_reply", parent, reply);
        sockets.shell.send(reply).await.unwrap();
        sockets
            .publish("status", parent, json!({"execution_state": "idle"}))
            .await;
        Some(())
    }

    fn print(&self, text: &str) {
        let mut stdout = File::from(self.stdio.stdout.try_clone().unwrap());
        stdout.write_all(text.as_bytes()).unwrap();
    }
}

struct Sockets {
    shell: RouterSocket,
    iopub: XPubSocket,
    _stdin: RouterSocket,
    key: String,
}

impl Sockets {
    async fn bind(request: &Value) -> Self {
        let prefix = request["prefix"].as_str().unwrap();
        let build_url = |channel: Channel| format!("ipc://{}", channel.socket_name(prefix));
        let (mut shell, mut iopub, mut stdin) =
            (RouterSocket::new(), XPubSocket::new(), RouterSocket::new());
        shell.bind(&build_url(Channel::Shell)).await.unwrap();
        iopub.bind(&build_url(Channel::Iopub)).await.unwrap();
        stdin.bind(&build_url(Channel::Stdin)).await.unwrap();
        Self {
            shell,
            iopub,
            _stdin: stdin,
            key: request["key"].as_str().unwrap().into(),
        }
    }

    async fn publish(&mut self, msg_type: &str, parent: &[u8], content: Value) {
        let message = self.encode("topic".into(), msg_type, parent, content);
        self.iopub.send(message).await.unwrap();
    }

    fn encode(&self, route: Bytes, msg_type: &str, parent: &[u8], content: Value) -> ZmqMessage {
        let header = serde_json::to_vec(&Message::new(msg_type, "scripted", &()).header).unwrap();
        let parts = [
            header,
            parent.to_vec(),
            b"{}".to_vec(),
            content.to_string().into_bytes(),
        ];
        let mac = Hmac::<Sha256>::new_from_slice(self.key.as_bytes()).unwrap();
        let signature = hex::encode(mac.chain_update(parts.concat()).finalize().into_bytes());
        let mut frames = vec![route, "<IDS|MSG>".into(), signature.into()];
        frames.extend(parts.map(Bytes::from));
        frames.try_into().unwrap()
    }
}
