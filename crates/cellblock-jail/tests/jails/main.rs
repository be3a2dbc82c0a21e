//! Tests with real jails. As root, they run again as an ordinary user, which has no writable
//! cgroups. Tests that need root or `runsc` are reported as ignored without it.

mod containment;
mod fixture;
mod lifecycle;
mod limits;
mod resume;
mod seccomp;
mod staging;

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::sync::{Arc, OnceLock};

use cellblock_jail::Isolation;
use libtest_mimic::{Arguments, Failed, Trial};
use tokio::runtime::Runtime;

use fixture::{NOBODY, TestContext, TestServer};

/// The tests of one isolation, which share a server that starts on first use.
struct Suite {
    isolation: Isolation,
    server: OnceLock<(Runtime, Arc<TestServer>)>,
}

impl Suite {
    fn new(isolation: Isolation) -> Arc<Self> {
        Arc::new(Self {
            isolation,
            server: OnceLock::new(),
        })
    }

    fn create_trial(
        self: &Arc<Self>,
        name: &str,
        test: impl AsyncFn(&TestContext) + Send + 'static,
    ) -> Trial {
        let suite = Arc::clone(self);
        Trial::test(format!("{}::{name}", self.isolation), move || {
            let (runtime, server) = suite.server.get_or_init(|| {
                let runtime = Runtime::new().unwrap();
                let server =
                    runtime.block_on(TestServer::start("/var/tmp".as_ref(), suite.isolation));
                (runtime, server)
            });
            runtime.block_on(test(&TestContext::new(server)));
            Ok(())
        })
        .with_ignored_flag(!self.is_available())
    }

    /// False for gVisor if `runsc` is not on `PATH`.
    fn is_available(&self) -> bool {
        let search_path = std::env::var_os("PATH").unwrap_or_default();
        self.isolation != Isolation::Gvisor
            || std::env::split_paths(&search_path)
                .any(|directory| directory.join("runsc").is_file())
    }
}

macro_rules! trials {
    ($suites:expr => $($test:path),+ $(,)?) => {
        $suites.into_iter().flat_map(|suite| [$(suite.create_trial(stringify!($test), $test)),+])
    };
}

fn main() -> ExitCode {
    cellblock_jail::run_helper_if_requested();
    lifecycle::run_child_server_if_requested();

    let suites = [Isolation::Namespaces, Isolation::Gvisor, Isolation::None].map(Suite::new);
    let [namespaces, gvisor, none] = &suites;
    let mut trials = Vec::new();
    let is_root = rustix::process::geteuid().is_root();
    for (suite, filter) in [
        (namespaces, "namespaces::"),
        (none, "none::"),
        (gvisor, "gvisor::limits::memory_is_limited"),
    ] {
        let trial = Trial::test(format!("unprivileged::{filter}"), move || {
            run_as_nobody(filter)
        });
        trials.push(trial.with_ignored_flag(!is_root || !suite.is_available()));
    }
    trials.extend(trials!([gvisor, namespaces, none] =>
        lifecycle::programs_inherit_nothing_and_report_exits,
        lifecycle::stdin_can_be_the_controlling_terminal,
        lifecycle::watched_exits_are_reported_for_any_parent,
        lifecycle::only_descendants_after_the_mark_are_killed,
        lifecycle::home_tmp_and_virtualenv_outlive_a_jail,
        lifecycle::inbound_and_outbound_connections_work,
        lifecycle::a_killed_server_leaks_no_resources,
        limits::memory_is_limited,
        limits::processes_are_limited,
        limits::file_size_follows_the_limit,
        resume::the_next_pid_can_be_selected,
        resume::a_jail_can_use_another_environment,
        resume::the_clock_minimum_is_met_or_reported,
    ));
    trials.extend(trials!([gvisor, namespaces] =>
        containment::spawned_processes_are_confined,
        limits::memory_storage_is_sized_and_not_executable,
        limits::deleted_files_are_counted,
    ));
    trials.extend(trials!([namespaces, none] => limits::diagnose_matches_the_enforcement));
    trials.extend(trials!([namespaces] =>
        lifecycle::jails_outlive_a_template,
        lifecycle::an_unsafe_template_is_rejected,
        containment::forks_are_confined,
        seccomp::each_rule_applies_to_spawned_processes,
        seccomp::each_rule_applies_to_forks,
        containment::bad_mounts_and_names_are_rejected,
        limits::a_fork_is_not_charged_for_template_memory,
        resume::forks_enter_the_time_namespace,
        resume::start_times_ignore_the_clock_offset,
        staging::forks_share_staged_memory,
        staging::a_staged_template_exits_when_dropped,
        staging::invalid_windows_are_rejected,
    ));

    let conclusion = libtest_mimic::run(&Arguments::from_args(), trials);
    for (runtime, server) in suites.iter().filter_map(|suite| suite.server.get()) {
        runtime.block_on(server.jailer.shutdown());
    }
    conclusion.exit_code()
}

fn run_as_nobody(filter: &str) -> Result<(), Failed> {
    let mut command = Command::new("/proc/self/exe");
    command
        .arg(filter)
        .uid(NOBODY.uid)
        .gid(NOBODY.gid)
        .current_dir("/");
    let output = command.output()?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if output.status.success() && !text.contains(" 0 passed") {
        Ok(())
    } else {
        Err(text.into())
    }
}
