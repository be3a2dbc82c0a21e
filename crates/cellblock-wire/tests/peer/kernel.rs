//! A scripted kernel, whose bytes each test writes itself.

use bytes::Bytes;
use cellblock_wire::{Channel, Key, Limits, Receiver, Sender, Streams, connect};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

pub(crate) const MORE: u8 = 1;
pub(crate) const COMMAND: u8 = 4;
pub(crate) const HEADER: &[u8] = br#"{"msg_type":"stream"}"#;

pub(crate) struct Kernel {
    pub(crate) key: Key,
    streams: [UnixStream; 4],
}

impl Kernel {
    pub(crate) fn new() -> (Self, Streams) {
        let [shell, control, stdin, iopub] = Channel::ALL.map(|_| UnixStream::pair().unwrap());
        let kernel = Self {
            key: Key::random(),
            streams: [shell.0, control.0, stdin.0, iopub.0],
        };
        (
            kernel,
            Streams {
                shell: shell.1,
                control: Some(control.1),
                stdin: stdin.1,
                iopub: iopub.1,
            },
        )
    }

    pub(crate) async fn start_connected(limits: Limits) -> (Self, Sender, Receiver) {
        let (mut kernel, streams) = Self::new();
        let connecting = tokio::spawn(connect(streams, kernel.key.clone(), limits));
        for channel in Channel::ALL {
            kernel.perform_handshake(channel).await;
        }
        assert_eq!(kernel.read(Channel::Iopub).await, [&[1][..]]);
        let (sender, receiver) = connecting.await.unwrap().unwrap();
        (kernel, sender, receiver)
    }

    /// Returns the client's `READY` command.
    pub(crate) async fn perform_handshake(&mut self, channel: Channel) -> Bytes {
        let socket_type = if channel == Channel::Iopub {
            "XPUB"
        } else {
            "ROUTER"
        };
        self.write(
            channel,
            &[build_greeting(), build_ready(socket_type)].concat(),
        )
        .await;
        self.stream(channel).read_exact(&mut [0; 64]).await.unwrap();
        self.read(channel).await.remove(0)
    }

    pub(crate) fn stream(&mut self, channel: Channel) -> &mut UnixStream {
        &mut self.streams[channel as usize]
    }

    pub(crate) async fn write(&mut self, channel: Channel, bytes: &[u8]) {
        self.stream(channel).write_all(bytes).await.unwrap();
    }

    pub(crate) async fn read(&mut self, channel: Channel) -> Vec<Bytes> {
        let stream = self.stream(channel);
        let mut parts = Vec::new();
        loop {
            let flags = stream.read_u8().await.unwrap();
            let length = match flags & 2 {
                0 => stream.read_u8().await.unwrap().into(),
                _ => stream.read_u64().await.unwrap(),
            };
            let mut part = vec![0; length as usize];
            stream.read_exact(&mut part).await.unwrap();
            parts.push(part.into());
            if flags & MORE == 0 {
                return parts;
            }
        }
    }
}

pub(crate) fn build_greeting() -> Vec<u8> {
    let mut greeting = b"\xff\0\0\0\0\0\0\0\0\x7f\x03\x01NULL".to_vec();
    greeting.resize(64, 0);
    greeting
}

pub(crate) fn build_ready(socket_type: &str) -> Vec<u8> {
    let length = (socket_type.len() as u32).to_be_bytes();
    build_frame(
        COMMAND,
        &[
            b"\x05READY\x0bSocket-Type",
            &length[..],
            socket_type.as_bytes(),
        ]
        .concat(),
    )
}

pub(crate) fn build_frame_header(flags: u8, length: u64) -> Vec<u8> {
    [&[flags | 2][..], &length.to_be_bytes()].concat()
}

pub(crate) fn build_frame(flags: u8, body: &[u8]) -> Vec<u8> {
    [&build_frame_header(flags, body.len() as u64), body].concat()
}

pub(crate) fn compute_signature(key: &Key, signed: &[u8]) -> String {
    let digest = Hmac::<Sha256>::new_from_slice(key.as_str().as_bytes()).unwrap();
    hex::encode(digest.chain_update(signed).finalize().into_bytes())
}

/// Encodes seven parts, followed by `buffers`.
pub(crate) fn build_message(
    key: &Key,
    header: &[u8],
    content: &[u8],
    buffers: &[&[u8]],
) -> Vec<u8> {
    let signed = [header, b"{}", b"{}", content];
    let signature = compute_signature(key, &signed.concat());
    let parts = [
        &[&b"topic"[..], b"<IDS|MSG>", signature.as_bytes()],
        &signed[..],
        buffers,
    ]
    .concat();
    let (last, rest) = parts.split_last().unwrap();
    let mut frames: Vec<_> = rest.iter().map(|part| build_frame(MORE, part)).collect();
    frames.push(build_frame(0, last));
    frames.concat()
}

pub(crate) fn build_numbered_message(key: &Key, number: usize) -> Vec<u8> {
    build_message(key, HEADER, number.to_string().as_bytes(), &[])
}
