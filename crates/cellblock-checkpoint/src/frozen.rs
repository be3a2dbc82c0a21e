//! Takes a checkpoint, and runs the frozen copy until it is thawed or discarded.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::process::{Pid, WaitOptions};

use crate::connection::{ATTACHMENT_COUNT, Connection, Received};
use crate::descriptors::{DescriptorTable, Roles, close_omitted};
use crate::error::{Context, Result};
use crate::ids::IdRequester;
use crate::protocol::{Request, ThawMessage};
use crate::report::{Difference, Report};
use crate::syscall::{check_result, exit_process, get_thread_id, swap_signal_mask};
use crate::threads::{Registration, StoppedThreads};
use crate::timers::Timers;
use crate::{arch, image};

/// The C library's record of the thread id follows the process.
const FORK_FLAGS: i32 = libc::SIGCHLD | libc::CLONE_CHILD_SETTID | libc::CLONE_CHILD_CLEARTID;
const INTERMEDIATE_STACK_BYTES: usize = 32 << 10;

/// What a process has besides its memory and the attributes that a fork inherits.
struct Checkpoint {
    main_thread: Registration,
    other_threads: StoppedThreads,
    descriptors: DescriptorTable,
    timers: Timers,
}

/// Forks a frozen copy that serves `socket`, which must be one of the omitted descriptors.
///
/// Returns None in the calling process. Returns again, with a report, in each process that is thawed
/// from the copy or from an image of it. With `pause`, which must be omitted too, the calling process
/// keeps all its threads stopped until the server closes the other end of that socket.
pub(crate) fn take_checkpoint(
    socket: OwnedFd,
    pause: Option<BorrowedFd>,
    roles: &Roles,
    main_thread: Registration,
) -> Result<Option<Report>> {
    // No handler may run while the other threads are stopped.
    let signal_mask = swap_signal_mask(u64::MAX);
    let fork_frozen_copy = || {
        let other_threads = StoppedThreads::stop()?;
        let checkpoint = Checkpoint {
            main_thread,
            other_threads,
            descriptors: DescriptorTable::capture(roles)?,
            timers: Timers::capture(),
        };
        // As a sibling, the copy is invisible to a cell that waits for any child.
        // SAFETY: the address is this thread's.
        match unsafe {
            arch::clone_process(
                FORK_FLAGS | libc::CLONE_PARENT,
                main_thread.thread_id_address,
            )
        }
        .context("fork")?
        {
            0 => Ok(Some(checkpoint.freeze(socket, roles))),
            _ => {
                if let Some(pause) = pause {
                    // The server must see the socket close if the copy fails.
                    drop(socket);
                    let _ = rustix::io::retry_on_intr(|| rustix::io::read(pause, &mut [0]));
                }
                Ok(None)
            }
        }
    };
    let result = fork_frozen_copy();
    swap_signal_mask(signal_mask);
    result
}

impl Checkpoint {
    /// Runs in the copy. Returns only in a thawed process, whose threads continue when it does.
    fn freeze(self, mut socket: OwnedFd, roles: &Roles) -> Report {
        // Out of reach of signals to the kernel's group, and no longer holding its PID as a session id.
        let _ = rustix::process::setsid();
        close_omitted(roles, socket.as_fd());
        if let Err(error) = self.descriptors.detach(roles) {
            Connection(socket.as_fd()).send_error(&error);
            exit_process(1);
        }
        // Only for the first thaw after an image has been resumed.
        let mut resume_report = None;
        Connection(socket.as_fd()).send_greeting();
        loop {
            let connection = Connection(socket.as_fd());
            match connection.receive_request() {
                Received {
                    request: Request::Thaw,
                    arguments: [end_threads, ..],
                    attachments: [Some(control), Some(stdout), Some(stderr)],
                } => {
                    if self.fork_orphan(control.as_fd()) {
                        drop(socket);
                        let mut report = resume_report.unwrap_or_else(|| {
                            let mut report = Report::default();
                            report.add(Difference::SharedMemory, -1, b"");
                            report
                        });
                        if end_threads == 1 {
                            report.add(Difference::EndThreads, -1, b"");
                        }
                        self.thaw([control, stdout, stderr], &mut report);
                        return report;
                    }
                    resume_report = None;
                }
                Received {
                    request: Request::BeginImage,
                    arguments: [save_dev_shm, ..],
                    ..
                } => {
                    if let Some(resumed) = image::serve_image(
                        connection,
                        &self.main_thread,
                        &self.descriptors,
                        save_dev_shm != 0,
                    ) {
                        // Its number belonged to the original process.
                        std::mem::forget(std::mem::replace(&mut socket, resumed.socket));
                        resume_report = Some(resumed.report);
                        Connection(socket.as_fd()).send_greeting();
                    }
                }
                _ => exit_process(libc::EPROTO),
            }
        }
    }

    /// Forks a process with the kernel's PID, and returns true in it. Its parent is an intermediate
    /// process that exits at once, so the jail's init adopts it and learns how it ends.
    fn fork_orphan(&self, control: BorrowedFd) -> bool {
        struct Intermediate<'a> {
            ids: IdRequester<'a>,
            main_thread: &'a Registration,
        }

        unsafe extern "C" fn run_intermediate(argument: usize) -> ! {
            // SAFETY: the frozen copy passed this address, and is suspended until this process exits.
            let Intermediate { ids, main_thread } =
                unsafe { &mut *(argument as *mut Intermediate) };
            ids.request_pid(main_thread.thread_id);
            // SAFETY: this process runs with the main thread's thread pointer. The child has its own
            // copy of the memory, including the frame that `resume` returns to.
            match unsafe { arch::clone_process(FORK_FLAGS, main_thread.thread_id_address) } {
                // SAFETY: as above.
                Ok(0) => unsafe { arch::resume(1, 0) },
                Ok(_) => {}
                Err(errno) => ids.send(ThawMessage::Failed, errno.raw_os_error() as u32),
            }
            exit_process(0)
        }

        let mut stack = vec![0u8; INTERMEDIATE_STACK_BYTES];
        let stack_end = stack.as_mut_ptr_range().end as usize;
        let fork = || {
            let mut intermediate = Intermediate {
                ids: IdRequester::new(Connection(control)),
                main_thread: &self.main_thread,
            };
            let flags = libc::SIGCHLD | libc::CLONE_VM | libc::CLONE_VFORK;
            // SAFETY: CLONE_VFORK keeps the stack and the argument alive for as long as the task uses them.
            let result = unsafe {
                arch::clone_task(
                    flags as usize,
                    stack_end,
                    0,
                    0,
                    run_intermediate,
                    &raw mut intermediate as usize,
                )
            };
            match check_result(result) {
                Ok(pid) => drop(rustix::process::waitpid(
                    Pid::from_raw(pid as i32),
                    WaitOptions::empty(),
                )),
                Err(errno) => intermediate
                    .ids
                    .send(ThawMessage::Failed, errno.raw_os_error() as u32),
            }
        };
        arch::run_resumable(fork).is_some()
    }

    fn thaw(self, server_streams: [OwnedFd; ATTACHMENT_COUNT], report: &mut Report) {
        let mut ids = IdRequester::new(Connection(server_streams[0].as_fd()));
        ids.record_id(get_thread_id());
        let mut restore = || {
            rustix::process::setsid()?;
            self.main_thread.restore();
            self.descriptors.restore(&server_streams, report)?;
            self.other_threads.recreate(&mut ids)?;
            self.timers.restore(report);
            Ok::<_, Errno>(())
        };
        if let Err(errno) = restore() {
            ids.send(ThawMessage::Failed, errno.raw_os_error() as u32);
            exit_process(1);
        }
        ids.send(ThawMessage::Done, get_thread_id());
        // Before the threads continue, so that they find the same descriptor numbers free.
        drop(server_streams);
    }
}
