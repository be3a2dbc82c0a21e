use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::task::Poll;

use cellblock_wire::{Channel, Error, Limits, Message, Streams, connect};
use tokio::io::AsyncReadExt;
use tokio::task::yield_now;

use crate::kernel::{HEADER, Kernel, build_message, build_numbered_message, compute_signature};

#[tokio::test]
async fn messages_are_signed_in_both_directions() {
    let (mut kernel, sender, mut receiver) = Kernel::start_connected(Limits::default()).await;
    for channel in [Channel::Shell, Channel::Control, Channel::Stdin] {
        sender
            .send(channel, Message::new("request", "session", &[channel]))
            .unwrap();
        let parts = kernel.read(channel).await;
        assert_eq!(
            parts[1],
            compute_signature(&kernel.key, &parts[2..].concat())
        );
        assert_eq!(parts[5], format!("[\"{channel}\"]"));
    }
    for channel in Channel::ALL {
        kernel
            .write(
                channel,
                &build_message(&kernel.key, HEADER, b"7", &[b"buffer"]),
            )
            .await;
        let (from, reply) = receiver.recv().await.unwrap();
        assert_eq!(
            (from, reply.msg_type(), reply.parent_id()),
            (channel, "stream", None)
        );
        assert_eq!(reply.buffers, ["buffer"]);
    }
}

#[tokio::test]
async fn subscribes_last_and_shares_an_identity() {
    let (mut kernel, streams) = Kernel::new();
    let _connecting = tokio::spawn(connect(streams, kernel.key.clone(), Limits::default()));
    kernel.perform_handshake(Channel::Iopub).await;
    kernel.perform_handshake(Channel::Control).await;
    let shell = kernel.perform_handshake(Channel::Shell).await;
    let early = kernel.stream(Channel::Iopub).try_read(&mut [0]);
    assert_eq!(early.unwrap_err().kind(), ErrorKind::WouldBlock);
    let stdin = kernel.perform_handshake(Channel::Stdin).await;
    assert_eq!(kernel.read(Channel::Iopub).await, [&[1][..]]);

    let identity = |ready: &[u8]| {
        let start = memchr::memmem::find(ready, b"Identity").unwrap();
        ready[start..][.."Identity".len() + 4 + 16].to_vec()
    };
    assert_eq!(identity(&shell), identity(&stdin));
}

#[tokio::test]
async fn a_crashed_kernels_last_messages_arrive() {
    let (mut kernel, sender, mut receiver) = Kernel::start_connected(Limits::default()).await;
    // Closing a socket with unread data gives the peer `ECONNRESET` instead of end of file.
    sender
        .send(Channel::Shell, Message::new("request", "", &()))
        .unwrap();
    kernel.stream(Channel::Shell).read_u8().await.unwrap();
    for channel in [Channel::Shell, Channel::Iopub] {
        let messages: Vec<_> = (0..200)
            .flat_map(|number| build_numbered_message(&kernel.key, number))
            .collect();
        kernel.write(channel, &messages).await;
        kernel.write(channel, &messages[..40]).await;
    }
    drop(kernel);

    let mut counts = [0; 4];
    for _ in 0..400 {
        let (channel, message) = receiver.recv().await.unwrap();
        assert_eq!(message.parse::<usize>().unwrap(), counts[channel as usize]);
        counts[channel as usize] += 1;
    }
    assert!(matches!(receiver.recv().await, Err(Error::Closed)));
    let late = sender.send(Channel::Shell, Message::new("request", "", &()));
    assert!(matches!(late, Err(Error::Closed)));
}

#[tokio::test]
async fn a_long_message_survives_cancelled_receives_and_is_not_kept() {
    let (mut kernel, _sender, mut receiver) = Kernel::start_connected(Limits::default()).await;
    let long = build_message(&kernel.key, HEADER, b"1", &[&vec![7; 4 << 20]]);
    let receive = async {
        loop {
            let mut once = std::pin::pin!(receiver.recv());
            match std::future::poll_fn(|context| Poll::Ready(once.as_mut().poll(context))).await {
                Poll::Ready(received) => return received.unwrap().1,
                Poll::Pending => yield_now().await,
            }
        }
    };
    let ((), received) = tokio::join!(kernel.write(Channel::Iopub, &long), receive);
    assert_eq!(received.buffers[0].len(), 4 << 20);

    kernel
        .write(Channel::Iopub, &build_numbered_message(&kernel.key, 2))
        .await;
    assert_eq!(receiver.recv().await.unwrap().1.content.get(), "2");
    assert!(received.buffers[0].is_unique());
}

#[tokio::test]
async fn dropping_both_ends_closes_every_socket() {
    let (mut kernel, sender, receiver) = Kernel::start_connected(Limits::default()).await;
    drop((sender, receiver));
    for channel in Channel::ALL {
        assert_eq!(kernel.stream(channel).read(&mut [0]).await.unwrap(), 0);
    }
}

#[tokio::test]
async fn streams_open_sockets_at_any_depth_but_follow_no_link() {
    let root = tempfile::tempdir().unwrap();
    let path = root.path().join("k");
    std::fs::create_dir(&path).unwrap();
    let directory = File::open(&path).unwrap();
    let open = || Streams::open(directory.as_fd(), "kernel", true);
    assert_eq!(open().await.unwrap_err().kind(), ErrorKind::NotFound);

    let _listeners = Channel::ALL
        .map(|channel| UnixListener::bind(path.join(channel.socket_name("kernel"))).unwrap());
    let deep = root.path().join("k".repeat(200));
    std::fs::rename(path, &deep).unwrap();
    open().await.unwrap();

    std::fs::remove_file(deep.join("kernel-1")).unwrap();
    std::os::unix::fs::symlink("kernel-2", deep.join("kernel-1")).unwrap();
    assert_eq!(open().await.unwrap_err().kind(), ErrorKind::InvalidData);
}
