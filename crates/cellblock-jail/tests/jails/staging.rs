//! Staged templates, whose forks share the memory that the server has streamed to them.

use std::os::unix::net::UnixStream;

use cellblock_jail::{Exit, Template};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::fixture::{LIMITS, MEBIBYTE, TestContext, fork_python, with_timeout};

/// Linux maps nothing near this address by default.
const FREE_ADDRESS: u64 = 0x20_0000_0000;
const WINDOW_BYTES: u64 = 2 * MEBIBYTE;

fn encode_header(header: [u64; 4]) -> Vec<u8> {
    header.map(u64::to_le_bytes).concat()
}

fn encode_window(header: [u64; 4], fill_byte: u8) -> Vec<u8> {
    [encode_header(header), vec![fill_byte; header[1] as usize]].concat()
}

/// Returns the staged template, and the open stream to which `bytes` were written.
async fn start_staging(template: &Template, bytes: &[u8]) -> (Template, tokio::net::UnixStream) {
    let (writer, reader) = UnixStream::pair().unwrap();
    writer.set_nonblocking(true).unwrap();
    let mut writer = tokio::net::UnixStream::from_std(writer).unwrap();
    let staged = template.fork_staged(reader.into()).await.unwrap();
    with_timeout(writer.write_all(bytes)).await.unwrap();
    (staged, writer)
}

pub(crate) async fn forks_share_staged_memory(context: &TestContext) {
    let template = context.start_template("").await;
    let mut bytes = Vec::new();
    for index in 0..32 {
        let flags = [0, libc::MAP_NORESERVE as u64][index as usize / 16];
        let header = [
            FREE_ADDRESS + index * WINDOW_BYTES,
            WINDOW_BYTES,
            flags,
            index % 2,
        ];
        bytes.extend(encode_window(header, b'x'));
        // This range is now in use, so its content must be discarded.
        bytes.extend(encode_window([header[0], 3 * 64 * 1024, 0, 0], b'y'));
    }
    let (staged, _) = start_staging(&template, &bytes).await;

    let code = format!(
        "import ctypes; memory = memoryview((ctypes.c_char * (64 << 20)).from_address({FREE_ADDRESS})).cast('B')\n\
         count = lambda: sum(bytes(memory[start:][:1 << 16]).count(b'x') for start in range(0, len(memory), 1 << 16))\n\
         print(count() >> 20, sorted(os.listdir('/proc/self/fd'))); input(); memory[0] = 0; print(len(memory) - count())"
    );
    let mut forks = Vec::new();
    for name in ["first", "second"] {
        let mut spec = context.build_spec(name);
        spec.limits.memory_bytes = 32 * MEBIBYTE;
        let jail = context.jailer.create(spec).await.unwrap();
        let mut fork = fork_python(&jail, &staged, &code).await;
        assert_eq!(fork.read_line().await, "64 ['0', '1', '2', '3']");
        assert!(jail.measure_usage().await.unwrap().memory_bytes < 16 * MEBIBYTE);
        // Polling counts a staged page once no other process maps it.
        jail.set_limits(LIMITS).await.unwrap();
        forks.push((jail, fork));
    }

    let is_mapped = format!("print('{FREE_ADDRESS:x}-' in open('/proc/self/maps').read())");
    let jail = context.create_jail().await;
    for (source, expected) in [(&template, "False"), (&staged, "True")] {
        let fork = fork_python(&jail, source, &is_mapped).await;
        assert_eq!(fork.read_output().await, expected);
    }

    drop((template, staged));
    for (_jail, mut fork) in forks {
        fork.write_line("").await;
        assert_eq!(fork.read_output().await, "1");
    }
}

pub(crate) async fn a_staged_template_exits_when_dropped(context: &TestContext) {
    let template = context.start_template("").await;
    let (staged, mut stream) = start_staging(&template, &[]).await;
    drop(staged);
    assert_eq!(with_timeout(stream.read(&mut [0])).await.unwrap(), 0);

    // It also outlives the template that it was forked from.
    let (staged, _) = start_staging(&template, &[]).await;
    drop(template);
    let jail = context.create_jail().await;
    let fork = fork_python(&jail, &staged, "sys.exit(3)").await;
    assert_eq!(fork.wait_for_exit().await, Exit::Code(3));
}

pub(crate) async fn invalid_windows_are_rejected(context: &TestContext) {
    let template = context.start_template("").await;
    let shared = libc::MAP_SHARED as u64;
    for (bytes, expected) in [
        (encode_header([0, WINDOW_BYTES, 0, 0]), "window address"),
        (
            encode_header([FREE_ADDRESS + 1, WINDOW_BYTES, 0, 0]),
            "window address",
        ),
        (encode_header([FREE_ADDRESS, 0, 0, 0]), "window length"),
        (encode_header([FREE_ADDRESS, 100, 0, 0]), "window length"),
        (
            encode_header([FREE_ADDRESS, 2 * WINDOW_BYTES, 0, 0]),
            "window length",
        ),
        (
            encode_header([FREE_ADDRESS, WINDOW_BYTES, shared, 0]),
            "window flags",
        ),
        (
            encode_header([FREE_ADDRESS, WINDOW_BYTES, 0, 2]),
            "huge page option",
        ),
        (encode_header([1 << 63, WINDOW_BYTES, 0, 0]), "cannot map"),
        (
            encode_header([FREE_ADDRESS, WINDOW_BYTES, 0, 0]),
            "2097152 more bytes",
        ),
        (vec![0; 8], "24 more bytes"),
    ] {
        let (staged, _) = start_staging(&template, &bytes).await;
        let error = with_timeout(staged.wait_until_ready())
            .await
            .unwrap_err()
            .to_string();
        assert!(error.contains(expected), "{error}");
    }
    let jail = context.create_jail().await;
    let fork = fork_python(&jail, &template, "print(1)").await;
    assert_eq!(fork.read_output().await, "1");
}
