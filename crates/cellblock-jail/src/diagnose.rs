//! The checks of `cellblock doctor`. Each one exercises a mechanism in a probe jail. Every workload
//! is bounded, so it terminates even if the limit under test is not enforced.

use std::net::TcpListener;
use std::time::Instant;

use serde::Serialize;

use crate::capture::OutputCapture;
use crate::config::{HostConfig, Limits, Mechanism, Storage, Usage};
use crate::error::{Context, Error, Result};
use crate::exit::Exit;
use crate::jailer::Jailer;
use crate::probe::{PROBE_LIMITS, ProbeOutput};
use crate::storage::remove_tree;

const DELEGATION_HINT: &str = "start the server alone in a delegated cgroup: \
    `systemd-run --user --scope -p Delegate=yes cellblock serve`, or `Delegate=yes` in its unit";

/// The result of one check. The field names are keys of `cellblock doctor --json`.
#[derive(Debug, Clone, Serialize)]
pub struct Finding {
    pub name: &'static str,
    /// Whether the check passed.
    #[serde(rename = "holds")]
    pub passed: bool,
    /// Whether the server needs the check to pass.
    pub required: bool,
    pub detail: String,
    pub remedy: Option<String>,
}

impl Finding {
    fn required(name: &'static str, result: Result<String>) -> Self {
        Self {
            name,
            passed: result.is_ok(),
            required: true,
            remedy: result
                .as_ref()
                .err()
                .and_then(Error::hint)
                .map(String::from),
            detail: result.unwrap_or_else(|error| error.to_string()),
        }
    }

    fn optional(name: &'static str, result: Result<String>) -> Self {
        Self {
            required: false,
            ..Self::required(name, result)
        }
    }
}

/// Runs all checks. Safe to call while a server with the same `config` is running.
pub async fn diagnose(mut config: HostConfig) -> Vec<Finding> {
    // Cgroup names derive from `scratch`, and a new jailer removes existing cgroups of its name.
    config
        .scratch_directory
        .push(format!("doctor-{}", std::process::id()));
    let scratch_directory = config.scratch_directory.clone();
    let findings = match Jailer::start(config).await {
        Ok(jailer) => {
            let findings = run_checks(&jailer).await;
            jailer.shutdown().await;
            findings
        }
        Err(error) => vec![Finding::required("jail", Err(error))],
    };
    let _ = remove_tree(&scratch_directory);
    findings
}

async fn run_checks(jailer: &Jailer) -> Vec<Finding> {
    let detail = format!("Python runs with isolation {}", jailer.isolation());
    let mut findings = vec![Finding::required("jail", Ok(detail))];
    if jailer.backend().is_isolated() {
        findings.extend([
            Finding::required("files", check_file_isolation(jailer).await),
            Finding::required("network", check_network_isolation(jailer).await),
            Finding::required("seccomp", check_seccomp(jailer).await),
            Finding::required("small disk quota", check_memory_storage(jailer).await),
        ]);
    } else {
        let error = Error::failed("isolate sessions", "they run as the server's user")
            .with_hint("remove `--isolation none`");
        findings.push(Finding::optional("isolation", Err(error)));
    }
    if jailer.template_paths().is_some() {
        findings.push(Finding::required("template", check_template(jailer).await));
    }
    findings.extend([
        Finding::required("memory limit", check_memory_limit(jailer).await),
        Finding::required("process limit", check_process_limit(jailer).await),
        Finding::optional("CPU limit", check_cpu_limit(jailer).await),
        Finding::optional("cgroups", check_cgroups(jailer)),
    ]);
    findings
}

/// Runs `code` in a new probe jail, and returns its output and the jail's usage afterwards.
async fn run_probe(
    jailer: &Jailer,
    storage: Storage,
    limits: Limits,
    code: &str,
) -> Result<(ProbeOutput, Usage)> {
    let probe = jailer.create_probe(storage, limits).await?;
    let result = async {
        Ok((
            probe.run_python(code).await?,
            probe.jail.measure_usage().await?,
        ))
    }
    .await;
    probe.destroy().await?;
    result
}

/// Runs `allowed_code`, which must succeed, then `denied_code`, which must raise `expected_errno`.
async fn expect_errno(
    jailer: &Jailer,
    storage: Storage,
    allowed_code: &str,
    denied_code: &str,
    expected_errno: i32,
) -> Result<()> {
    let code =
        format!("{allowed_code}\ntry: {denied_code}\nexcept OSError as error: print(error.errno)");
    let (output, _) = run_probe(jailer, storage, PROBE_LIMITS, &code).await?;
    let text = output.check_success()?;
    let actual = if text.is_empty() { "no error" } else { &text };
    ensure(
        text == expected_errno.to_string(),
        &format!("`{denied_code}`: expected errno {expected_errno}, got {actual}"),
    )
}

fn ensure(condition: bool, failure_message: &str) -> Result<()> {
    condition.ok_or_else(|| Error::failed("confine a jail", failure_message))
}

async fn check_file_isolation(jailer: &Jailer) -> Result<String> {
    let allowed_code = "import os; open('/opt/venv/probe', 'w')";
    let denied_code = format!("os.stat({:?})", jailer.scratch_directory());
    expect_errno(
        jailer,
        Storage::Disk,
        allowed_code,
        &denied_code,
        libc::ENOENT,
    )
    .await?;
    Ok("a jail can write to its own virtualenv, and cannot access the server's files".into())
}

async fn check_network_isolation(jailer: &Jailer) -> Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0").context("listen on loopback")?;
    let port = listener.local_addr().context("listen on loopback")?.port();
    let allowed_code = "from socket import *; server = create_server(('127.0.0.2', 0)); \
                        create_connection(server.getsockname())";
    let denied_code = format!("create_connection(('127.0.0.1', {port}))");
    expect_errno(
        jailer,
        Storage::Disk,
        allowed_code,
        &denied_code,
        libc::ECONNREFUSED,
    )
    .await?;
    Ok("a jail has its own loopback interface, and cannot reach the host's".into())
}

async fn check_seccomp(jailer: &Jailer) -> Result<String> {
    let allowed_code = "from socket import *; socket(AF_INET, SOCK_STREAM, IPPROTO_TCP)";
    // Without the filter, this call fails with EPERM.
    let denied_code = "socket(AF_PACKET, SOCK_RAW)";
    expect_errno(
        jailer,
        Storage::Disk,
        allowed_code,
        denied_code,
        libc::EAFNOSUPPORT,
    )
    .await?;
    Ok("the filter is loaded and denies a listed system call".into())
}

async fn check_memory_storage(jailer: &Jailer) -> Result<String> {
    let storage = Storage::Memory {
        bytes: 2 << 20,
        inodes: 64,
    };
    let allowed_code = "from pathlib import Path; Path('small').write_bytes(bytes(1 << 20))";
    let denied_code = "Path('large').write_bytes(bytes(2 << 20))";
    expect_errno(jailer, storage, allowed_code, denied_code, libc::ENOSPC).await?;
    Ok("a tmpfs enforces its size limit".into())
}

async fn check_template(jailer: &Jailer) -> Result<String> {
    let probe = jailer.create_probe(Storage::Disk, PROBE_LIMITS).await?;
    let result = async {
        let runtime = &probe.jail.paths().runtime;
        let code = format!(
            "import os, sys; sys.path.append({runtime:?})\n\
             from cellblock_kernel.template.forking import serve_forks; serve_forks(); print(os.getpid())"
        );
        let (stdio, _template_output) = OutputCapture::open()?;
        let template = jailer
            .start_template(probe.build_python_command(&code, stdio))
            .await?;
        let (stdio, capture) = OutputCapture::open()?;
        let fork = probe.jail.fork(&template, stdio).await?;
        ProbeOutput::collect(&fork, capture).await?.check_success()
    }
    .await;
    probe.destroy().await?;
    let pid = result?;
    ensure(
        pid == "2",
        &format!("expected the fork to be PID 2 in the jail, got {pid}"),
    )?;
    Ok("a template forks into a jail".into())
}

async fn check_memory_limit(jailer: &Jailer) -> Result<String> {
    let limits = Limits {
        memory_bytes: 64 << 20,
        ..PROBE_LIMITS
    };
    let code =
        "import time; print('started', flush=True); data = b'x' * (160 << 20); time.sleep(5)";
    let (ProbeOutput { exit, text }, usage) =
        run_probe(jailer, Storage::Disk, limits, code).await?;
    ensure(
        text == "started" && exit == Exit::KILLED && usage.oom_kills > 0,
        &format!("expected an OOM kill at 160 MiB under a 64 MiB limit, got {exit}: {text}"),
    )?;
    Ok(format!(
        "a process over the limit was killed ({})",
        jailer.enforcement().memory
    ))
}

async fn check_process_limit(jailer: &Jailer) -> Result<String> {
    let code = "import os, time\n\
                for _ in range(32): os.fork() or (os.closerange(0, 3), time.sleep(5), os._exit(0))\n\
                os.wait()";
    let (output, usage) = run_probe(jailer, Storage::Disk, PROBE_LIMITS, code).await?;
    ensure(
        output.text.contains("BlockingIOError") || usage.failed_forks > 0,
        &format!(
            "32 processes started under a limit of {}",
            PROBE_LIMITS.processes
        ),
    )?;
    Ok(format!(
        "processes over the limit were stopped ({})",
        jailer.enforcement().processes
    ))
}

async fn check_cpu_limit(jailer: &Jailer) -> Result<String> {
    let mechanism = jailer.enforcement().cpu;
    if mechanism == Mechanism::None {
        let error = Error::failed("limit CPU", "no writable cgroup has the cpu controller");
        return Err(error.with_hint(DELEGATION_HINT));
    }
    let code = "from time import time\nend = time() + 0.6\nwhile time() < end: pass";
    let limits = Limits {
        cpus: 0.25,
        ..PROBE_LIMITS
    };
    let probe = jailer.create_probe(Storage::Disk, limits).await?;
    let start_time = Instant::now();
    let result = async {
        let initial_cpu_time = probe.jail.usage()?.cpu_time;
        probe.run_python(code).await?.check_success()?;
        let cpu_time = probe.jail.measure_usage().await?.cpu_time - initial_cpu_time;
        Ok::<_, Error>(cpu_time.div_duration_f64(start_time.elapsed()))
    }
    .await;
    probe.destroy().await?;
    let cpu_share = result?;
    let detail = format!("a busy loop used {cpu_share:.2} of a CPU under a limit of 0.25");
    ensure(cpu_share < 0.5, &detail)?;
    Ok(format!("{detail} ({mechanism})"))
}

fn check_cgroups(jailer: &Jailer) -> Result<String> {
    let cgroups = jailer.cgroups();
    let enforcement = jailer.backend().host_enforcement(&cgroups.parent);
    let mechanisms = [enforcement.memory, enforcement.cpu, enforcement.processes];
    if mechanisms.into_iter().all(Mechanism::is_cgroup) {
        return Ok("cgroups limit memory, CPU and processes".into());
    }
    let error = cgroups.setup_errors.first().cloned().unwrap_or_else(|| {
        Error::failed(
            "use cgroups",
            "the memory, cpu or pids controller is unavailable",
        )
    });
    Err(error.with_hint(DELEGATION_HINT))
}
