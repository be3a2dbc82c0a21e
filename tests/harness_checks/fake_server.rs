//! A server that panics or exits on request, so the harness is tested against Rust's real output.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::{env, process, thread};

const SIGTERM: i32 = 15;

unsafe extern "C" {
    fn signal(number: i32, handler: extern "C" fn(i32)) -> usize;
    safe fn _exit(code: i32) -> !;
}

extern "C" fn exit_with_success(_: i32) {
    _exit(0)
}

extern "C" fn exit_with_failure(_: i32) {
    _exit(1)
}

fn main() -> std::io::Result<()> {
    let should_fail = env::args().any(|argument| argument == "--fail-on-sigterm");
    let handler = if should_fail {
        exit_with_failure
    } else {
        exit_with_success
    };
    // SAFETY: both handlers call only `_exit`, which is async-signal-safe.
    unsafe { signal(SIGTERM, handler) };

    let listener = TcpListener::bind("127.0.0.1:0")?;
    eprintln!("listening on http://{}", listener.local_addr()?);
    for stream in listener.incoming() {
        let mut stream = stream?;
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let head: String = lines.take_while(|line| !line.is_empty()).collect();
        if head.starts_with("GET /panic ") {
            thread::spawn(|| panic!("requested panic"))
                .join()
                .unwrap_err();
        }
        stream.write_all(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")?;
        if head.starts_with("GET /exit ") {
            process::exit(3);
        }
    }
    Ok(())
}
