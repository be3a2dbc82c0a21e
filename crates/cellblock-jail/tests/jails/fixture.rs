//! A jailer with an empty virtualenv, and functions that run Python in its jails.

use std::fs;
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use cellblock_jail::{
    Command, Exit, HostConfig, Isolation, Jail, JailSpec, Jailer, Limits, Owner, Process, Stdio,
    Storage, Template,
};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

pub(crate) const NOBODY: Owner = Owner {
    uid: 65534,
    gid: 65534,
};
pub(crate) const KILLED: Exit = Exit::Signal(libc::SIGKILL);
pub(crate) const MEBIBYTE: u64 = 1 << 20;
pub(crate) const LIMITS: Limits = Limits {
    memory_bytes: 256 * MEBIBYTE,
    cpus: 2.0,
    processes: 64,
    file_bytes: 64 * MEBIBYTE,
};
const WAIT_TIMEOUT: Duration = Duration::from_secs(60);
/// Runs the code in the first line of stdin, which is a JSON string.
const RUN_STDIN: &str = "import json, os, signal, subprocess, sys, time; exec(json.loads(input()))";

pub(crate) struct TestServer {
    pub jailer: Jailer,
    pub config: HostConfig,
    directory: PathBuf,
}

/// A shared server, and a directory that only one test uses.
pub(crate) struct TestContext {
    server: Arc<TestServer>,
    pub directory: PathBuf,
}

impl TestServer {
    pub(crate) async fn start(parent: &Path, isolation: Isolation) -> Arc<Self> {
        let directory = tempfile::tempdir_in(parent).unwrap().keep();
        let (environment, runtime) = (directory.join("environment"), directory.join("runtime"));
        let owner = rustix::process::geteuid().is_root().then_some(NOBODY);
        let interpreter = create_virtualenv(&environment, owner);
        fs::create_dir_all(runtime.join("cellblock_kernel/template")).unwrap();
        let forking = include_str!("../../../../python-env/cellblock_kernel/template/forking.py");
        fs::write(
            runtime.join("cellblock_kernel/template/forking.py"),
            forking,
        )
        .unwrap();
        let staging = include_str!("../../../../python-env/cellblock_kernel/template/staging.py");
        fs::write(
            runtime.join("cellblock_kernel/template/staging.py"),
            staging,
        )
        .unwrap();
        let (mounts, scratch_directory) = (Vec::new(), directory.join("scratch"));
        let config = HostConfig {
            isolation,
            owner,
            environment,
            interpreter,
            runtime,
            mounts,
            scratch_directory,
        };
        Arc::new(Self {
            jailer: Jailer::start(config.clone()).await.unwrap(),
            config,
            directory,
        })
    }
}

impl Drop for TestServer {
    fn drop(&mut self) {
        let _ = cellblock_jail::remove_tree(&self.directory);
    }
}

impl Deref for TestContext {
    type Target = TestServer;

    fn deref(&self) -> &TestServer {
        &self.server
    }
}

impl TestContext {
    pub(crate) fn new(server: &Arc<TestServer>) -> Self {
        let directory = tempfile::tempdir_in(&server.directory).unwrap().keep();
        Self {
            server: Arc::clone(server),
            directory,
        }
    }

    pub(crate) fn build_spec(&self, name: &str) -> JailSpec {
        let (datasets, hosts) = (Vec::new(), Vec::new());
        JailSpec {
            directory: self.directory.join(name),
            storage: Storage::Disk,
            limits: LIMITS,
            datasets,
            hosts,
        }
    }

    pub(crate) async fn create_jail(&self) -> Jail {
        self.create_jail_with(|_| {}).await
    }

    pub(crate) async fn create_jail_with(&self, customize: impl FnOnce(&mut JailSpec)) -> Jail {
        let mut spec = self.build_spec("jail");
        customize(&mut spec);
        self.jailer.create(spec).await.unwrap()
    }

    /// A template that runs `preload`, and whose forks run what [`fork_python`] sends them.
    pub(crate) async fn start_template(&self, preload: &str) -> Template {
        let paths = self.jailer.template_paths().unwrap();
        let code = format!(
            "{preload}\nfrom cellblock_kernel.template.forking import serve_forks; serve_forks()\n{RUN_STDIN}"
        );
        let mut command =
            build_python_command(&paths.venv, &paths.runtime, &code, open_stdio_socket().1);
        command.stdio.stderr = rustix::io::dup(std::io::stderr()).unwrap();
        self.jailer.start_template(command).await.unwrap()
    }
}

/// Creates an empty virtualenv at `path`, and returns its interpreter prefix.
pub(crate) fn create_virtualenv(path: &Path, owner: Option<Owner>) -> PathBuf {
    let create_venv =
        "import sys, venv; venv.create(sys.argv[1], symlinks=True); print(sys.base_prefix, end='')";
    let interpreter = run_on_host("python3", &["-c", create_venv], path).into();
    if let Some(Owner { uid, gid }) = owner {
        run_on_host("chown", &["-hR", &format!("{uid}:{gid}")], path);
    }
    interpreter
}

fn run_on_host(program: &str, arguments: &[&str], path: &Path) -> String {
    let output = std::process::Command::new(program)
        .args(arguments)
        .arg(path)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

pub(crate) fn build_python_command(venv: &Path, cwd: &Path, code: &str, stdio: Stdio) -> Command {
    Command {
        argv: ["python", "-u", "-c", code].map(String::from).into(),
        env: [(
            "PATH".into(),
            format!("{}/bin:/usr/bin:/bin", venv.display()),
        )]
        .into(),
        cwd: cwd.into(),
        stdio,
        terminal: false,
    }
}

/// Creates a socket pair: the test's end, and a process's end as stdin, stdout and stderr.
pub(crate) fn open_stdio_socket() -> (BufReader<tokio::net::UnixStream>, Stdio) {
    let (local_end, peer_end) = UnixStream::pair().unwrap();
    local_end.set_nonblocking(true).unwrap();
    (
        BufReader::new(local_end.try_into().unwrap()),
        duplicate_as_stdio(peer_end.into()),
    )
}

pub(crate) fn duplicate_as_stdio(stdin: OwnedFd) -> Stdio {
    Stdio {
        stdout: stdin.try_clone().unwrap(),
        stderr: stdin.try_clone().unwrap(),
        stdin,
    }
}

pub(crate) struct PythonProcess {
    pub process: Process,
    stream: BufReader<tokio::net::UnixStream>,
}

pub(crate) async fn spawn_python(jail: &Jail, code: &str) -> PythonProcess {
    let (stream, stdio) = open_stdio_socket();
    let command = build_python_command(&jail.paths().venv, &jail.paths().home, RUN_STDIN, stdio);
    PythonProcess::start(jail.spawn(command).await.unwrap(), stream, code).await
}

pub(crate) async fn fork_python(jail: &Jail, template: &Template, code: &str) -> PythonProcess {
    let (stream, stdio) = open_stdio_socket();
    PythonProcess::start(jail.fork(template, stdio).await.unwrap(), stream, code).await
}

/// Returns the output of `code`, and asserts that it exits with code 0.
pub(crate) async fn run_python(jail: &Jail, code: &str) -> String {
    spawn_python(jail, code).await.read_output().await
}

pub(crate) async fn with_timeout<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(WAIT_TIMEOUT, future)
        .await
        .expect("the operation exceeded WAIT_TIMEOUT")
}

impl PythonProcess {
    async fn start(
        process: Process,
        stream: BufReader<tokio::net::UnixStream>,
        code: &str,
    ) -> Self {
        let mut running = Self { process, stream };
        running
            .write_line(&serde_json::to_string(code).unwrap())
            .await;
        running
    }

    pub(crate) async fn write_line(&mut self, line: &str) {
        self.stream
            .write_all(format!("{line}\n").as_bytes())
            .await
            .unwrap();
    }

    pub(crate) async fn read_line(&mut self) -> String {
        let mut line = String::new();
        with_timeout(self.stream.read_line(&mut line))
            .await
            .unwrap();
        line.trim_end().to_owned()
    }

    pub(crate) async fn wait_for_exit(&self) -> Exit {
        with_timeout(self.process.wait()).await
    }

    pub(crate) async fn read_output(mut self) -> String {
        let mut text = String::new();
        with_timeout(self.stream.read_to_string(&mut text))
            .await
            .unwrap();
        assert_eq!(self.wait_for_exit().await, Exit::Code(0), "{text}");
        text.trim_end().to_owned()
    }
}
