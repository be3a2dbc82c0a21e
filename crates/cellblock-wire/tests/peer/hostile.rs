use cellblock_wire::{
    Channel, Error, Key, Limits, MAX_HEADER_BYTES, MAX_QUEUED_MESSAGES, Message, Violation, connect,
};
use tokio::io::AsyncWriteExt;
use tokio::task::yield_now;

use crate::kernel::{
    COMMAND, HEADER, Kernel, MORE, build_frame, build_frame_header, build_greeting, build_message,
    build_numbered_message, build_ready,
};

const LIMITS: Limits = Limits {
    message_bytes: 100_000,
    message_parts: 16,
};

/// Sends `valid`, which must arrive, immediately followed by `hostile`. Returns the violation.
async fn receive_violation(
    valid: impl Fn(&Key) -> Vec<u8>,
    hostile: impl Fn(&Key) -> Vec<u8>,
) -> Violation {
    let (mut kernel, sender, mut receiver) = Kernel::start_connected(LIMITS).await;
    let bytes = [valid(&kernel.key), hostile(&kernel.key)].concat();
    kernel.write(Channel::Iopub, &bytes).await;
    receiver
        .recv()
        .await
        .expect("the valid message was rejected");
    let Err(Error::Violation {
        channel: Channel::Iopub,
        violation,
    }) = receiver.recv().await
    else {
        panic!("no violation is reported");
    };
    assert!(matches!(receiver.recv().await, Err(Error::Closed)));
    let late = sender.send(Channel::Shell, Message::new("request", "", &()));
    assert!(matches!(late, Err(Error::Closed)));
    violation
}

fn build_valid_message(key: &Key) -> Vec<u8> {
    build_numbered_message(key, 1)
}

#[tokio::test]
async fn oversized_messages_are_rejected_by_their_headers() {
    let valid = |key: &Key| build_message(key, HEADER, b"1", &[&[0; 99_000]]);
    for hostile in [
        build_frame_header(0, 1 << 40),
        [build_frame(MORE, b"1"), build_frame_header(0, u64::MAX)].concat(),
        [build_frame(MORE, &[0; 1000]), build_frame_header(0, 99_001)].concat(),
    ] {
        let violation = receive_violation(valid, |_| hostile.clone()).await;
        assert_eq!(violation, Violation::MessageTooLarge { limit: 100_000 });
    }
}

#[tokio::test]
async fn too_many_parts_are_rejected() {
    let valid = |key: &Key| build_message(key, HEADER, b"1", &[&[][..]; 9]);
    let violation = receive_violation(valid, |_| [MORE, 0].repeat(17)).await;
    assert_eq!(violation, Violation::TooManyParts { limit: 16 });
}

#[tokio::test]
async fn a_command_after_the_handshake_is_rejected() {
    let violation = receive_violation(build_valid_message, |_| {
        build_frame_header(COMMAND, 1 << 40)
    })
    .await;
    assert_eq!(violation, Violation::FrameFlags(6));
}

#[tokio::test]
async fn a_wrong_signature_is_rejected() {
    assert_eq!(
        receive_violation(build_valid_message, |_| build_valid_message(&Key::random())).await,
        Violation::BadSignature
    );
}

#[tokio::test]
async fn malformed_messages_are_rejected() {
    assert_eq!(
        receive_violation(build_valid_message, |_| build_frame(0, b"<IDS|MSG>")).await,
        Violation::MissingParts
    );
    let violation = receive_violation(build_valid_message, |key| {
        build_message(key, HEADER, b"{", &[])
    })
    .await;
    assert!(matches!(violation, Violation::MalformedJson(_)));
}

#[tokio::test]
async fn deep_json_that_never_closes_is_rejected() {
    let nested = |closed: usize| {
        let json = "[".repeat(40_000) + &"]".repeat(closed);
        move |key: &Key| build_message(key, HEADER, json.as_bytes(), &[])
    };
    let violation = receive_violation(nested(40_000), nested(0)).await;
    assert!(matches!(violation, Violation::MalformedJson(_)));
}

#[tokio::test]
async fn an_oversize_header_is_rejected() {
    let padded = |bytes: usize| {
        let header = " ".repeat(bytes - 2) + "{}";
        move |key: &Key| build_message(key, header.as_bytes(), b"1", &[])
    };
    let violation = receive_violation(padded(MAX_HEADER_BYTES), padded(MAX_HEADER_BYTES + 1)).await;
    assert_eq!(violation, Violation::HeaderTooLarge);
}

#[tokio::test]
async fn a_bad_handshake_fails_the_connect() {
    for (bytes, cause) in [
        (
            [build_greeting(), build_frame_header(COMMAND, 1 << 40)].concat(),
            "invalid ZeroMQ handshake",
        ),
        (
            [build_greeting(), build_frame(MORE, b"")].concat(),
            "invalid ZeroMQ handshake",
        ),
        (b"HTTP/1.1".to_vec(), "invalid ZeroMQ handshake"),
        (
            [build_greeting(), build_ready("PUSH")].concat(),
            "not compatible",
        ),
    ] {
        let (mut kernel, streams) = Kernel::new();
        kernel.write(Channel::Shell, &bytes).await;
        let error = connect(streams, Key::random(), LIMITS).await.unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
    let (_, closed_streams) = Kernel::new();
    assert!(matches!(
        connect(closed_streams, Key::random(), LIMITS).await,
        Err(Error::Closed)
    ));
}

#[tokio::test]
async fn closing_one_socket_ends_the_connection() {
    let (mut kernel, _sender, mut receiver) = Kernel::start_connected(LIMITS).await;
    kernel.stream(Channel::Shell).shutdown().await.unwrap();
    kernel
        .write(Channel::Iopub, &build_valid_message(&kernel.key))
        .await;
    receiver.recv().await.unwrap();
    assert!(matches!(receiver.recv().await, Err(Error::Closed)));
}

#[tokio::test]
async fn backpressure_on_one_channel_does_not_starve_another() {
    let (mut kernel, _sender, mut receiver) = Kernel::start_connected(LIMITS).await;
    let messages = build_valid_message(&kernel.key).repeat(20_000);
    let mut written = 0;
    for _ in 0..1000 {
        written += kernel
            .stream(Channel::Iopub)
            .try_write(&messages[written..])
            .unwrap_or(0);
        yield_now().await;
    }
    assert!(
        (1..messages.len() / 2).contains(&written),
        "{written} bytes were taken"
    );

    kernel
        .write(Channel::Shell, &build_valid_message(&kernel.key))
        .await;
    let mut earlier_message_count = 0;
    while receiver.recv().await.unwrap().0 != Channel::Shell {
        earlier_message_count += 1;
        yield_now().await;
    }
    assert!(earlier_message_count < 100, "{earlier_message_count}");
}

#[tokio::test]
async fn a_kernel_that_stops_reading_fills_only_that_queue() {
    let request = |bytes: usize| Message::new("request", "", &"x".repeat(bytes));
    for (limits, bytes, max_count) in [
        (LIMITS, 30_000, 100),
        (Limits::default(), 0, 3 * MAX_QUEUED_MESSAGES),
    ] {
        let (mut kernel, sender, _receiver) = Kernel::start_connected(limits).await;
        let mut sent = 0;
        while sender.send(Channel::Shell, request(bytes)).is_ok() {
            sent += 1;
            assert!(sent < max_count, "the queue has no bound");
            yield_now().await;
        }
        let full = sender.send(Channel::Shell, request(bytes));
        assert!(matches!(full, Err(Error::QueueFull(Channel::Shell))));
        sender.send(Channel::Control, request(0)).unwrap();
        kernel.read(Channel::Control).await;

        for _ in 0..sent {
            kernel.read(Channel::Shell).await;
        }
        sender.send(Channel::Shell, request(bytes)).unwrap();
    }
}
