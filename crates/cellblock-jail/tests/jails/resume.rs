//! What a jail provides to a process that is resumed in it: its PIDs, environment and clock.

use std::fs;
use std::os::unix::fs::symlink;
use std::time::Duration;

use cellblock_jail::{BaseEnvironment, Isolation, Jail, ResumeSpec};
use rustix::time::{ClockId, clock_gettime};

use crate::fixture::{TestContext, create_virtualenv, fork_python, run_python, spawn_python};

const YEAR: Duration = Duration::from_secs(365 * 24 * 60 * 60);
const PRINT_CLOCK: &str = "print(min(time.monotonic(), time.clock_gettime(time.CLOCK_BOOTTIME)))";

async fn create_resumed_jail(context: &TestContext, resume: ResumeSpec) -> Jail {
    let spec = context.build_spec("jail");
    let jail = context.jailer.create_for_resume(spec, resume).await;
    jail.unwrap()
}

async fn create_jail_with_clock(context: &TestContext, min_monotonic_time: Duration) -> Jail {
    let resume = ResumeSpec {
        min_monotonic_time,
        ..ResumeSpec::default()
    };
    create_resumed_jail(context, resume).await
}

fn read_host_clock() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap()
}

fn assert_clock_is_near(output: &str, minimum: Duration) {
    let actual = Duration::from_secs_f64(output.parse().unwrap());
    let expected = minimum..minimum + Duration::from_secs(120);
    assert!(expected.contains(&actual), "{actual:?} {expected:?}");
}

pub(crate) async fn the_next_pid_can_be_selected(context: &TestContext) {
    let jail = context.create_jail().await;
    for pid in [0, 1, (1 << 22) + 1, u32::MAX] {
        let error = jail.set_next_pid(pid).await.unwrap_err().to_string();
        assert!(error.contains("expected a PID from 2 to"), "{error}");
    }
    if context.jailer.isolation() != Isolation::Namespaces {
        return assert_eq!(jail.set_next_pid(500).await.unwrap(), None);
    }
    let code = "import threading; print()\n\
                while input(): thread = threading.Thread(); thread.start(); print(thread.native_id)\n\
                try: open('/proc/sys/kernel/ns_last_pid', 'wb', 0).write(b'9')\n\
                except PermissionError: print('denied')";
    let mut program = spawn_python(&jail, code).await;
    program.read_line().await;
    let mut expected_previous = program.process.pid() + 1;
    for pid in [5000, 40, 777] {
        let previous = jail.set_next_pid(pid).await.unwrap();
        assert_eq!(previous, Some(expected_previous));
        program.write_line("start").await;
        assert_eq!(program.read_line().await, pid.to_string());
        expected_previous = pid + 1;
    }
    program.write_line("").await;
    assert_eq!(program.read_output().await, "denied");
}

pub(crate) async fn a_jail_can_use_another_environment(context: &TestContext) {
    // The other interpreter prefix is a symlink to the current one, which no other jail mounts.
    let prefix_parent = tempfile::tempdir().unwrap();
    let interpreter = prefix_parent.path().join("python");
    symlink(&context.config.interpreter, &interpreter).unwrap();
    let virtualenv = context.directory.join("venv");
    create_virtualenv(&virtualenv, context.config.owner);
    let python = virtualenv.join("bin/python");
    fs::remove_file(&python).unwrap();
    symlink(interpreter.join("bin/python3"), python).unwrap();
    let version_directory = fs::read_dir(virtualenv.join("lib"))
        .unwrap()
        .next()
        .unwrap();
    let module = version_directory
        .unwrap()
        .path()
        .join("site-packages/earlier.py");
    fs::write(module, "").unwrap();

    let create_jail = async |virtualenv, interpreter| {
        let resume = ResumeSpec {
            environment: Some(BaseEnvironment {
                virtualenv,
                interpreter,
            }),
            ..ResumeSpec::default()
        };
        create_resumed_jail(context, resume).await
    };
    let code = &format!(
        "import importlib.util\n\
         print(bool(importlib.util.find_spec('earlier')), os.readlink(sys.executable).startswith({interpreter:?}))"
    );
    let jail = create_jail(virtualenv, interpreter).await;
    assert!(!jail.uses_current_environment());
    assert_eq!(run_python(&jail, code).await, "True True");
    let runtime = format!("print(os.listdir({:?}))", jail.paths().runtime);
    assert_eq!(run_python(&jail, &runtime).await, "['cellblock_kernel']");
    jail.destroy().await;

    let config = context.config.clone();
    let jail = create_jail(config.environment, config.interpreter).await;
    assert!(jail.uses_current_environment());
    assert_eq!(run_python(&jail, code).await, "False False");
}

pub(crate) async fn the_clock_minimum_is_met_or_reported(context: &TestContext) {
    let isolation = context.jailer.isolation();
    let minimum = read_host_clock();
    let jail = create_jail_with_clock(context, minimum).await;
    assert_eq!(
        jail.meets_min_monotonic_time(),
        isolation != Isolation::Gvisor
    );
    assert_eq!(jail.has_private_network(), isolation != Isolation::None);
    if isolation != Isolation::Gvisor {
        let namespace = run_python(&jail, "print(os.readlink('/proc/self/ns/time'))").await;
        assert_eq!(fs::read_link("/proc/self/ns/time").unwrap(), namespace);
    }
    jail.destroy().await;

    let jail = create_jail_with_clock(context, Duration::MAX).await;
    assert!(!jail.meets_min_monotonic_time());
    jail.destroy().await;

    let jail = create_jail_with_clock(context, minimum + YEAR).await;
    assert_eq!(
        jail.meets_min_monotonic_time(),
        isolation == Isolation::Namespaces
    );
    let output = run_python(&jail, PRINT_CLOCK).await;
    if jail.meets_min_monotonic_time() {
        assert_clock_is_near(&output, minimum + YEAR);
    }
}

pub(crate) async fn forks_enter_the_time_namespace(context: &TestContext) {
    let minimum = read_host_clock() + YEAR;
    let template = context.start_template("").await;
    let jail = create_jail_with_clock(context, minimum).await;
    let fork = fork_python(&jail, &template, PRINT_CLOCK).await;
    assert_clock_is_near(&fork.read_output().await, minimum);
}

pub(crate) async fn start_times_ignore_the_clock_offset(context: &TestContext) {
    let jail = create_jail_with_clock(context, read_host_clock() + YEAR).await;
    let code = "old = subprocess.Popen(['sleep', '100']); time.sleep(0.05); print(); input()\n\
                new = subprocess.Popen(['sleep', '100']); print(); print(new.wait(), old.poll())";
    let mut parent = spawn_python(&jail, code).await;
    parent.read_line().await;
    // Without `Jail::snapshot_pids`, only its start time excludes the older child.
    let started = std::time::Instant::now();
    parent.write_line("").await;
    parent.read_line().await;
    parent.process.kill_descendants_since(started);
    assert_eq!(parent.read_line().await, "-9 None");
}
