//! Starts a program from init.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;

use rustix::io::fcntl_dupfd_cloexec;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use super::InitHooks;
use crate::error::{Context, Error, Result};
use crate::protocol::Program;
use crate::sys::{self, SingleThreaded};

/// Returns the PID without waiting for `execve`, because another process of the jail could stop the
/// child and so block init. The server waits instead, on the error pipe.
pub(super) fn spawn_program(
    single_threaded: SingleThreaded,
    hooks: &dyn InitHooks,
    program: &Program,
    mut descriptors: Vec<OwnedFd>,
) -> Result<u32> {
    if descriptors.len() <= program.descriptor_count {
        return Err(rustix::io::Errno::MFILE).context("receive a program's descriptors");
    }
    let procs_files = descriptors.split_off(1 + program.descriptor_count);
    let child = single_threaded.fork(|| {
        // Duplicate above `descriptor_count`, so that `dup2` cannot overwrite a source.
        let duplicate =
            |descriptor| fcntl_dupfd_cloexec(descriptor, program.descriptor_count as RawFd);
        let Ok(mut duplicates) = descriptors
            .iter()
            .map(duplicate)
            .collect::<Result<Vec<_>, _>>()
        else {
            sys::exit(126)
        };
        let error_pipe = File::from(duplicates.remove(0));
        let Err(error) = execute_program(single_threaded, hooks, program, &duplicates, procs_files);
        let _ = serde_json::to_writer(error_pipe, &error);
        sys::exit(127)
    });
    Ok(child.context("fork in the jail")?.as_raw_pid() as u32)
}

/// Runs in the child, and returns only on failure.
fn execute_program(
    single_threaded: SingleThreaded,
    hooks: &dyn InitHooks,
    program: &Program,
    descriptors: &[OwnedFd],
    procs_files: Vec<OwnedFd>,
) -> Result<std::convert::Infallible> {
    for procs_file in procs_files {
        rustix::io::write(procs_file, b"0").context("join the jail's cgroup")?;
    }
    hooks.prepare_child(single_threaded)?;
    sys::start_session().context("start a session")?;
    for (number, descriptor) in (0..).zip(descriptors) {
        sys::duplicate_descriptor(descriptor.as_fd(), number).context("duplicate a descriptor")?;
    }
    if program.terminal {
        rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())
            .context("set the controlling terminal")?;
    }
    rustix::process::chdir(&program.cwd)
        .context(format_args!("enter {}", program.cwd.display()))?;
    sys::reset_signals();
    // Needed to write `/proc/self/oom_score_adj`. Until `execve`, init's capability still prevents
    // other processes of the jail from accessing this one.
    set_dumpable_behavior(DumpableBehavior::Dumpable).context("set the dumpable flag")?;
    program.confinement.apply()?;

    let (name, arguments) = program
        .argv
        .split_first()
        .ok_or_else(|| Error::failed("run a program", "argv is empty"))?;
    let error = std::process::Command::new(name)
        .args(arguments)
        .env_clear()
        .envs(&program.env)
        .exec();
    Err(error).context(format_args!("run {name}"))
}
