//! What a process had is there after a thaw, and after two resumes from an image.

use crate::fixture::{Fixture, thaw};

/// `check` must evaluate to `expected`. It runs only in the last process of each path.
fn assert_survives(setup: &str, check: &str, expected: &str) {
    for is_through_image in [false, true] {
        let mut fixture = Fixture::new();
        let mut subject = fixture.start_subject();
        subject.run(setup);
        for _ in 0..2 {
            let differences;
            (subject, differences) = if is_through_image {
                fixture.resume_elsewhere(subject)
            } else {
                let checkpoint = subject.take_checkpoint();
                subject.end();
                thaw(&checkpoint)
            };
            assert_eq!(differences, "[]", "through an image: {is_through_image}");
        }
        assert_eq!(
            subject.evaluate(check),
            expected,
            "through an image: {is_through_image}"
        );
    }
}

#[test]
fn memory_and_generators_survive() {
    assert_survives(
        "numbers = (n for n in range(9)); next(numbers); big = bytearray(b'x') * 30_000_000",
        "import decimal, subprocess\nmore = [bytes(999) for _ in range(50_000)]; big += b'y' * 9_000_000\nnext(numbers), big.count(b'x'), subprocess.getoutput('echo a')",
        "(1, 30000000, 'a')",
    );
}

#[test]
fn blocked_and_busy_threads_continue() {
    assert_survives(
        "
import concurrent.futures, threading, time
pool = concurrent.futures.ThreadPoolExecutor(8); list(pool.map(time.sleep, [0.01] * 8))
stop = threading.Event(); local = threading.local()
def spin(tag):
    local.tag = tag
    while not stop.is_set(): time.monotonic(); bytes(100_000)
    return local.tag
spinners = [pool.submit(spin, tag) for tag in 'ab']",
        "stop.set(); results = [each.result() for each in spinners]; pool.shutdown()\nresults, threading.active_count(), len(os.listdir('/proc/self/task')) < 9",
        "(['a', 'b'], 1, True)",
    );
}

#[test]
fn files_keep_their_offsets_locks_and_duplicates() {
    assert_survives(
        "
import fcntl, tempfile
Path('a').write_text('0123456789'); reader = os.open('a', os.O_RDONLY); duplicate = os.dup(reader); os.read(reader, 2)
locked = open('lock', 'w'); fcntl.flock(locked, fcntl.LOCK_EX)
unnamed = tempfile.TemporaryFile(); unnamed.write(b'kept'); unnamed.flush()",
        "import subprocess; unnamed.seek(0)\nos.read(reader, 2), os.read(duplicate, 2), unnamed.read(), subprocess.call(['flock', '-n', 'lock', 'true'])",
        "(b'23', b'45', b'kept', 1)",
    );
}

#[test]
fn pipes_sockets_and_event_sources_keep_their_content() {
    assert_survives(
        "
import select, socket
reader, writer = os.pipe(); os.write(writer, b'pipe')
near, far = socket.socketpair(); near.send(b'pair')
counter = os.eventfd(5); poller = select.epoll(); poller.register(counter, select.EPOLLIN)
listener = socket.create_server(('127.0.0.1', 0)); address = listener.getsockname()",
        "socket.create_connection(address).send(b'tcp'); far.send(b'back')\nos.read(reader, 9), far.recv(9), near.recv(9), poller.poll(0) == [(counter, 1)], os.eventfd_read(counter), listener.accept()[0].recv(9)",
        "(b'pipe', b'pair', b'back', True, 5, b'tcp')",
    );
}

#[test]
fn process_attributes_survive() {
    assert_survives(
        "
import faulthandler, resource, signal
os.umask(0o027); os.mkdir('sub'); os.chdir('sub'); faulthandler.enable()
resource.setrlimit(resource.RLIMIT_NOFILE, (555, 777)); signal.alarm(1000)
caught = []; signal.signal(signal.SIGUSR1, lambda *_: caught.append(1)); signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
def get_alternate_stack():
    stack = (ctypes.c_size_t * 3)(); libc.sigaltstack(None, stack); return list(stack)
def get_robust_list():
    head, size = ctypes.c_size_t(), ctypes.c_size_t()
    libc.syscall({'x86_64': 274, 'aarch64': 100}[os.uname().machine], 0, ctypes.byref(head), ctypes.byref(size)); return head.value
before = get_alternate_stack(), get_robust_list()",
        "signal.raise_signal(signal.SIGUSR1); cpu = max(os.sched_getaffinity(0)); os.sched_setaffinity(0, [cpu])\nos.umask(0), Path.cwd().name, resource.getrlimit(resource.RLIMIT_NOFILE), signal.alarm(0) > 900, caught, signal.SIGUSR2 in signal.pthread_sigmask(0, []), before == (get_alternate_stack(), get_robust_list()), libc.sched_getcpu() == cpu",
        "(23, 'sub', (555, 777), True, [1], True, True, True)",
    );
}

#[test]
fn clocks_work_through_the_original_vdso_addresses() {
    assert_survives(
        "import time; started = time.time(), time.monotonic()",
        "0 < time.time() - started[0] < 600, 0 < time.monotonic() - started[1] < 600, 0 <= libc.time(None) - int(started[0]) < 600",
        "(True, True, True)",
    );
}

#[test]
fn discarded_anonymous_pages_read_as_zeros() {
    assert_survives(
        "import mmap; region = mmap.mmap(-1, 1 << 20, mmap.MAP_PRIVATE); region[:] = b'x' * len(region)",
        "region.madvise(mmap.MADV_DONTNEED, 0, 4096); region.resize(2 << 20)\nregion[0], region[4096], region[-1]",
        "(0, 120, 0)",
    );
}

#[test]
fn shared_mappings_stay_shared() {
    assert_survives(
        "
import mmap
Path('m').write_bytes(bytes(4096)); named = mmap.mmap(os.open('m', os.O_RDWR), 0)
anonymous = mmap.mmap(-1, 4096); anonymous[0] = 1",
        "named[0] = 7\nif (pid := os.fork()) == 0: anonymous[1] = 2; os._exit(0)\nos.waitpid(pid, 0)\nPath('m').read_bytes()[0], anonymous[:2]",
        r"(7, b'\x01\x02')",
    );
}

#[test]
fn the_stack_still_grows() {
    assert_survives(
        "import sys; sys.setrecursionlimit(20_000); nested = []\nfor _ in range(1400): nested = [nested]",
        "len(repr(nested))",
        "2802",
    );
}

#[test]
fn a_mapped_file_that_was_replaced_comes_from_the_image() {
    let mut fixture = Fixture::new();
    let mut subject = fixture.start_subject();
    subject.run("import mmap; Path('m').write_bytes(b'a' * 9000); file = open('m'); old = libc.mmap; old.restype = ctypes.c_void_p\naddress = old(None, 9000, 1, 2, file.fileno(), 0); file.close()");
    let image = fixture.write_image(
        "image",
        &mut subject.take_checkpoint(),
        fixture.get_options(),
    );
    // The checkpoint library is replaced too, as an upgrade of the server does.
    std::fs::write(fixture.get_path("m"), "other").unwrap();
    let library = fixture.get_path("libcellblock_checkpoint.so");
    std::fs::remove_file(&library).unwrap();
    std::fs::write(
        library,
        [cellblock_checkpoint::SHARED_LIBRARY, b"upgraded"].concat(),
    )
    .unwrap();

    let (subject, _) = thaw(&fixture.load(&image).unwrap());
    let (mut subject, _) = fixture.resume_elsewhere(subject);
    assert_eq!(
        subject.evaluate("ctypes.string_at(address, 9000) == b'a' * 9000"),
        "True"
    );
}

#[test]
fn what_lies_outside_the_process_is_reported() {
    let mut fixture = Fixture::new();
    let mut subject = fixture.start_subject();
    subject.run("import socket; listener = socket.create_server(('127.0.0.1', 0)); client = socket.create_connection(listener.getsockname())\nchanged = open('a', 'wb')");
    let checkpoint = subject.take_checkpoint();
    subject.run("changed.write(b'later'); changed.flush()");
    subject.end();
    let (mut subject, differences) = thaw(&checkpoint);
    assert_eq!(differences, "['disconnected', 'file_changed']");
    assert_eq!(subject.evaluate("client.recv(1)"), "b''");
    assert!(
        subject
            .evaluate("os.write(changed.fileno(), b'x')")
            .contains("Bad file descriptor")
    );
}
