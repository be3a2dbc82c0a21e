//! Establishes the ZeroMQ connections to a kernel.

use std::sync::Arc;

use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;
use zeromq::util::PeerIdentity;
use zeromq::{DealerSocket, Socket, SocketOptions, SubSocket};

use crate::receiver::ChannelReader;
use crate::relay::Relay;
use crate::{Channel, Error, Key, Limits, Receiver, Result, Sender, Streams};

/// Performs the handshake on every channel, then subscribes to iopub. A kernel that receives the
/// subscription therefore knows that every channel is connected.
///
/// This stays pending if the kernel never responds, so the caller must set a timeout. The
/// connection lasts until the [`Receiver`] and every [`Sender`] are dropped, or the receiver
/// returns an error.
pub async fn connect(streams: Streams, key: Key, limits: Limits) -> Result<(Sender, Receiver)> {
    // A kernel routes `input_request` to the identity that sent `execute_request`.
    let identity = PeerIdentity::new();
    let options = || {
        let mut options = SocketOptions::default();
        options.peer_identity(identity.clone()).no_connect_timeout();
        options
    };
    let [mut shell, mut control, mut stdin] =
        [(); 3].map(|()| DealerSocket::with_options(options()));
    let mut iopub = SubSocket::with_options(options());

    let (shell_relay, control_relay, stdin_relay, iopub_relay) = tokio::try_join!(
        Relay::handshake(Channel::Shell, &mut shell, streams.shell, limits),
        async {
            let Some(stream) = streams.control else {
                return Ok(None);
            };
            Relay::handshake(Channel::Control, &mut control, stream, limits)
                .await
                .map(Some)
        },
        Relay::handshake(Channel::Stdin, &mut stdin, streams.stdin, limits),
        Relay::handshake(Channel::Iopub, &mut iopub, streams.iopub, limits),
    )?;
    iopub.subscribe("").await.map_err(|cause| Error::ZeroMq {
        channel: Channel::Iopub,
        cause,
    })?;

    let mut relays = JoinSet::new();
    let closing = watch::Sender::new(false);
    let mut start = |relay: Relay| {
        let (result_sender, result_receiver) = oneshot::channel();
        (
            relays.spawn(relay.run(closing.clone(), result_sender)),
            result_receiver,
        )
    };
    let (shell, control, stdin) = (shell.split(), control.split(), stdin.split());
    let mut readers = vec![
        ChannelReader::new(Channel::Shell, shell.1, start(shell_relay)),
        ChannelReader::new(Channel::Stdin, stdin.1, start(stdin_relay)),
        ChannelReader::new(Channel::Iopub, iopub, start(iopub_relay)),
    ];
    let control = control_relay.map(|relay| {
        readers.push(ChannelReader::new(
            Channel::Control,
            control.1,
            start(relay),
        ));
        control.0
    });
    let relays = Arc::new(relays);
    let sockets = [Some(shell.0), control, Some(stdin.0)];
    let sender = Sender::new(
        sockets,
        key.clone(),
        limits,
        closing.clone(),
        relays.clone(),
    );
    Ok((sender, Receiver::new(readers, key, closing, relays)))
}
