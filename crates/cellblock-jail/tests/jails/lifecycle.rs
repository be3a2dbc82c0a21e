//! Starting, watching and terminating jails and their processes.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::time::Duration;

use cellblock_jail::{Error, Exit, Isolation};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::fixture::{
    KILLED, TestContext, TestServer, build_python_command, duplicate_as_stdio, fork_python,
    open_stdio_socket, run_python, spawn_python, with_timeout,
};

const CHILD_SERVER_ISOLATION: &str = "CELLBLOCK_TEST_CHILD_SERVER_ISOLATION";

pub(crate) async fn programs_inherit_nothing_and_report_exits(context: &TestContext) {
    let jail = context.create_jail().await;
    let code = "print(sorted(os.listdir('/proc/self/fd')), os.getsid(0) == os.getpid(), \
                 signal.pthread_sigmask(0, []), set(os.environ) - {'LC_CTYPE'}, os.getcwd())";
    let home = jail.paths().home.display();
    assert_eq!(
        run_python(&jail, code).await,
        format!("['0', '1', '2', '3'] True set() {{'PATH'}} {home}")
    );
    assert_eq!(
        spawn_python(&jail, "sys.exit(7)")
            .await
            .wait_for_exit()
            .await,
        Exit::Code(7)
    );
    assert_eq!(
        spawn_python(&jail, "os.abort()")
            .await
            .wait_for_exit()
            .await
            .to_string(),
        "signal SIGABRT"
    );

    let mut missing = build_python_command(
        &jail.paths().venv,
        &jail.paths().home,
        "",
        open_stdio_socket().1,
    );
    missing.argv = vec!["no-such-program".into()];
    let error = jail.spawn(missing).await.unwrap_err().to_string();
    assert!(
        error.starts_with("cannot run no-such-program: No such file"),
        "{error}"
    );

    let (signalled, last) = (
        spawn_python(&jail, "input()").await,
        spawn_python(&jail, "input()").await,
    );
    signalled.process.signal_group(libc::SIGTERM);
    assert_eq!(signalled.wait_for_exit().await, Exit::Signal(libc::SIGTERM));
    with_timeout(jail.destroy()).await;
    assert_eq!(last.wait_for_exit().await, KILLED);
    assert!(matches!(
        jail.watch_process(2).await,
        Err(Error::JailTerminated)
    ));
    assert_eq!(jail.usage().unwrap().processes, 0);
}

pub(crate) async fn stdin_can_be_the_controlling_terminal(context: &TestContext) {
    let jail = context.create_jail().await;
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    for (terminal, code) in [(true, 0), (false, 1)] {
        let master = openpt(flags).unwrap();
        unlockpt(&master).unwrap();
        let stdio = duplicate_as_stdio(ioctl_tiocgptpeer(&master, flags).unwrap());
        let mut command = build_python_command(
            &jail.paths().venv,
            &jail.paths().home,
            "open('/dev/tty')",
            stdio,
        );
        command.terminal = terminal;
        match jail.spawn(command).await {
            Err(Error::Unsupported(_)) => {
                assert!(terminal && context.jailer.isolation() == Isolation::Gvisor)
            }
            process => assert_eq!(
                with_timeout(process.unwrap().wait()).await,
                Exit::Code(code)
            ),
        }
    }
}

pub(crate) async fn watched_exits_are_reported_for_any_parent(context: &TestContext) {
    let jail = context.create_jail().await;
    let code = "a, b = (subprocess.Popen(['sleep', '100']) for _ in 'ab')\n\
                print(a.pid); print(b.pid); input(); a.kill(); a.wait(); input()";
    let mut parent = spawn_python(&jail, code).await;
    let reaped = jail
        .watch_process(parent.read_line().await.parse().unwrap())
        .await
        .unwrap();
    let orphan = jail
        .watch_process(parent.read_line().await.parse().unwrap())
        .await
        .unwrap();
    parent.write_line("").await;
    assert_eq!(with_timeout(reaped.wait()).await, KILLED);
    parent.process.signal(libc::SIGKILL);
    assert_eq!(parent.wait_for_exit().await, KILLED);
    orphan.signal(libc::SIGHUP);
    assert_eq!(
        with_timeout(orphan.wait()).await,
        Exit::Signal(libc::SIGHUP)
    );

    for pid in [0, 1, orphan.pid(), std::process::id(), u32::MAX] {
        assert!(
            matches!(jail.watch_process(pid).await, Err(Error::NoSuchProcess(_))),
            "{pid}"
        );
    }
}

pub(crate) async fn only_descendants_after_the_mark_are_killed(context: &TestContext) {
    let jail = context.create_jail().await;
    let code = "start = lambda **options: subprocess.Popen(['sleep', '100'], **options)\n\
                old = start(); print(); input()\n\
                new, detached, tracked = start(), start(start_new_session=True), start()\n\
                print(tracked.pid); print(new.wait(), detached.wait()); input()\n\
                print(old.poll(), tracked.poll())";
    let mut kernel = spawn_python(&jail, code).await;
    kernel.read_line().await;
    jail.measure_usage().await.unwrap();
    let started = jail.snapshot_pids();
    kernel.write_line("").await;
    let _tracked = jail
        .watch_process(kernel.read_line().await.parse().unwrap())
        .await
        .unwrap();
    kernel.process.kill_descendants_since(started);
    assert_eq!(kernel.read_line().await, "-9 -9");
    kernel.write_line("").await;
    assert_eq!(kernel.read_line().await, "None None");
}

pub(crate) async fn home_tmp_and_virtualenv_outlive_a_jail(context: &TestContext) {
    let first = context.create_jail().await;
    let write = format!(
        "import site; open(site.getsitepackages()[0] + '/added.py', 'w').write('x = 5')\n\
         open('kept', 'w').close(); open({:?} + '/saved', 'w').close()\n\
         os.chdir({:?}); os.symlink(os.getcwd() + '/../home', 'link')\n\
         for _ in range(100): os.mkdir('deep'); os.chdir('deep'); os.chmod('..', 0)",
        first.paths().tmp,
        first.paths().run
    );
    run_python(&first, &write).await;
    first.destroy().await;

    let second = context.create_jail().await;
    let read = format!(
        "import added; print(added.x, os.listdir(), os.listdir({:?}), os.listdir({:?}))",
        second.paths().tmp,
        second.paths().run
    );
    assert_eq!(run_python(&second, &read).await, "5 ['kept'] ['saved'] []");
    rustix::fs::statat(second.storage(), "home/kept", rustix::fs::AtFlags::empty()).unwrap();
    let other = context
        .jailer
        .create(context.build_spec("other"))
        .await
        .unwrap();
    assert_eq!(
        spawn_python(&other, "import added")
            .await
            .wait_for_exit()
            .await,
        Exit::Code(1)
    );
}

pub(crate) async fn inbound_and_outbound_connections_work(context: &TestContext) {
    let hosts = vec![("db.example".into(), [127, 0, 1, 5].into())];
    let jail = context.create_jail_with(|spec| spec.hosts = hosts).await;
    let (name, port) = match context.jailer.isolation() {
        Isolation::None => ("127.0.1.5", 0),
        _ => ("db.example", 443),
    };
    let listener = jail.listen(([127, 0, 1, 5], port).into()).await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let code = format!(
        "import socket; client = socket.create_connection(('{name}', {port}))\n\
         client.sendall(bytes(1 << 20)); client.shutdown(socket.SHUT_WR)\n\
         print(len(client.makefile().read()))"
    );
    let client = spawn_python(&jail, &code).await;
    let (mut connection, mut received) =
        (with_timeout(listener.accept()).await.unwrap().0, Vec::new());
    with_timeout(connection.read_to_end(&mut received))
        .await
        .unwrap();
    with_timeout(connection.write_all(&received)).await.unwrap();
    drop(connection);
    assert_eq!(client.read_output().await, "1048576");

    let code = format!(
        "import socket; listener = socket.create_server({:?}, family=socket.AF_UNIX)\n\
         print(); listener.accept()[0].send(b'hello'); input()",
        jail.paths().run.join("socket")
    );
    let mut server = spawn_python(&jail, &code).await;
    assert_eq!(server.read_line().await, "");
    let path = format!("/proc/self/fd/{}/run/socket", jail.storage().as_raw_fd());
    let mut greeting = String::new();
    with_timeout(
        UnixStream::connect(path)
            .await
            .unwrap()
            .read_to_string(&mut greeting),
    )
    .await
    .unwrap();
    assert_eq!(greeting, "hello");
}

pub(crate) async fn jails_outlive_a_template(context: &TestContext) {
    let jail = context.create_jail().await;
    let template = context.start_template("name = 'first'").await;
    let mut survivor = fork_python(
        &jail,
        &template,
        "print(name, os.getpid()); input(); sys.exit(3)",
    )
    .await;
    assert_eq!(
        survivor.read_line().await,
        format!("first {}", survivor.process.pid())
    );
    assert!(survivor.process.private_memory().unwrap() > 0);
    drop(template);

    let template = context.start_template("name = 'second'").await;
    assert_eq!(
        fork_python(&jail, &template, "print(name)")
            .await
            .read_output()
            .await,
        "second"
    );
    survivor.write_line("").await;
    assert_eq!(survivor.wait_for_exit().await, Exit::Code(3));

    // The jail must terminate even though no handle waits for this fork.
    drop(fork_python(&jail, &template, "time.sleep(100)").await);
    drop(template);
    with_timeout(jail.destroy()).await;
}

pub(crate) async fn an_unsafe_template_is_rejected(context: &TestContext) {
    for (preload, expected_message) in [
        (
            "import threading; threading.Timer(100, print).start()",
            "left threads running",
        ),
        (
            "import mmap; shared = mmap.mmap(-1, 4096)",
            "mapped shared memory",
        ),
        ("raise SystemExit(4)", "exit code 4"),
    ] {
        let error = with_timeout(context.start_template(preload).await.wait_until_ready())
            .await
            .unwrap_err();
        assert!(error.to_string().contains(expected_message), "{error}");
    }
}

pub(crate) async fn a_killed_server_leaks_no_resources(context: &TestContext) {
    let mut server = std::process::Command::new("/proc/self/exe")
        .env(
            CHILD_SERVER_ISOLATION,
            context.jailer.isolation().to_string(),
        )
        .arg(&context.directory)
        .stdout(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    let cgroups = BufReader::new(server.stdout.take().unwrap())
        .lines()
        .next()
        .unwrap()
        .unwrap();
    let descendant_pids = list_descendants(server.id());
    assert!(descendant_pids.len() >= 4, "{descendant_pids:?}");
    let subtree_name = cgroups
        .split('/')
        .find(|part| part.starts_with("cellblock-") && *part != "cellblock-server");
    assert_eq!(
        subtree_name.is_some(),
        context.jailer.enforcement().cpu.is_cgroup()
    );
    server.kill().unwrap();
    server.wait().unwrap();

    let is_running = |pid| {
        fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
    };
    with_timeout(async {
        while descendant_pids.iter().any(is_running) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    })
    .await;
    assert!(
        !fs::read_to_string("/proc/self/mountinfo")
            .unwrap()
            .contains(context.directory.to_str().unwrap())
    );
    if let Some(subtree_name) = subtree_name {
        let found = std::process::Command::new("find")
            .args(["/sys/fs/cgroup", "-name", subtree_name])
            .output();
        assert_eq!(found.unwrap().stdout, b"");
    }
}

/// Starts processes in a jail, prints their cgroups, and waits to be killed.
pub(crate) fn run_child_server_if_requested() {
    let Ok(isolation) = std::env::var(CHILD_SERVER_ISOLATION) else {
        return;
    };
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let directory = std::env::args().nth(1).unwrap();
        let context = TestContext::new(
            &TestServer::start(directory.as_ref(), isolation.parse().unwrap()).await,
        );
        let jail = context.create_jail().await;
        let code =
            "subprocess.Popen(['sleep', '100'], start_new_session=True); print(); time.sleep(100)";
        let mut tracked = None;
        let mut kernel = match context.jailer.template_paths() {
            Some(_) => {
                fork_python(
                    &jail,
                    tracked.insert(context.start_template("").await),
                    code,
                )
                .await
            }
            None => spawn_python(&jail, code).await,
        };
        kernel.read_line().await;
        let cgroups = list_descendants(std::process::id())
            .into_iter()
            .map(|pid| format!("/proc/{pid}/cgroup"));
        println!(
            "{:?}",
            cgroups.flat_map(fs::read_to_string).collect::<Vec<_>>()
        );
        tokio::time::sleep(Duration::from_secs(100)).await;
    });
    std::process::exit(1);
}

fn list_descendants(ancestor: u32) -> Vec<u32> {
    let parent = format!("\nPPid:\t{ancestor}\n");
    let pids = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .flat_map(|entry| entry.file_name().to_string_lossy().parse());
    let is_child = |pid: &u32| {
        fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|text| text.contains(&parent))
    };
    pids.filter(is_child)
        .flat_map(|child| list_descendants(child).into_iter().chain([child]))
        .collect()
}
