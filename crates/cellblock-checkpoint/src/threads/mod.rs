//! Stops the process's other threads, and recreates them in a copy of the process.
//!
//! A thread is stopped by a signal whose handler waits. Linux has then stored all of the thread's
//! registers, its signal mask and its alternate stack in the signal frame. A new thread with the same
//! thread pointer continues the old one by `rt_sigreturn` from that frame.

mod registration;

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicPtr, AtomicU32};

use rustix::io::Errno;
use rustix::thread::futex;
use rustix::time::Timespec;

pub(crate) use self::registration::{Registration, THREAD_LAYOUT};
use crate::error::{Context, Result};
use crate::ids::IdRequester;
use crate::syscall::{SignalAction, check_result, get_thread_id, swap_signal_action, syscall};
use crate::{arch, procfs, vdso};

/// glibc reserves this signal for `setuid`, and lets no thread block it.
const STOP_SIGNAL: i32 = 33;
const SA_RESTORER: i32 = 0x0400_0000;
/// After this long without another thread stopping, those that have not are signalled again.
const RETRY_INTERVAL: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 2_000_000,
};
/// With [`RETRY_INTERVAL`], five seconds.
const MAX_RETRIES: u32 = 2500;

/// Odd while threads must stay in the handler.
static GENERATION: AtomicU32 = AtomicU32::new(0);
/// How many threads are in the handler, stopped or not.
static HANDLER_COUNT: AtomicU32 = AtomicU32::new(0);
static STOPPED_COUNT: AtomicU32 = AtomicU32::new(0);
static STOPPED_LIST: AtomicPtr<StoppedThread> = AtomicPtr::new(std::ptr::null_mut());

/// A node of [`STOPPED_LIST`], on the stack of its thread's handler.
struct StoppedThread {
    registration: Registration,
    context: usize,
    next: *mut StoppedThread,
}

/// The other threads stay stopped until this is dropped.
pub(crate) struct StoppedThreads {
    /// glibc's action for [`STOP_SIGNAL`]. None if there was no other thread.
    original_action: Option<SignalAction>,
}

impl StoppedThreads {
    pub(crate) fn stop() -> Result<Self> {
        let mut running = list_other_threads()?;
        // A thread that was late for the previous stop must not add itself to this one's list.
        while !running.is_empty() && HANDLER_COUNT.load(SeqCst) > 0 {
            rustix::thread::sched_yield();
        }
        STOPPED_LIST.store(std::ptr::null_mut(), SeqCst);
        STOPPED_COUNT.store(0, SeqCst);
        if running.is_empty() {
            return Ok(Self {
                original_action: None,
            });
        }
        let action = SignalAction {
            handler: handle_stop_signal as *const () as usize,
            flags: (libc::SA_SIGINFO | libc::SA_RESTART | libc::SA_ONSTACK | SA_RESTORER) as u64,
            restorer: arch::return_from_handler as *const () as usize,
            mask: u64::MAX,
        };
        // SAFETY: both functions are in this library, which is never unloaded.
        let original_action = unsafe { swap_signal_action(STOP_SIGNAL, Some(&action)) };
        let stopped = Self {
            original_action: Some(original_action.context("install the stop handler")?),
        };
        GENERATION.fetch_add(1, SeqCst);

        // Each round also finds the threads that were started during the previous one.
        for _ in 0..MAX_RETRIES {
            let expected_count = STOPPED_COUNT.load(SeqCst) + running.len() as u32;
            for thread_id in &running {
                // SAFETY: the call takes no pointer. It fails if the thread has exited.
                let _ = unsafe {
                    syscall!(
                        SYS_tgkill,
                        rustix::process::getpid().as_raw_pid(),
                        *thread_id,
                        STOP_SIGNAL
                    )
                };
            }
            wait_for_stopped_count(expected_count);
            // In this order: a thread that is missing from the first list cannot have started another unseen.
            let stopped_ids: Vec<_> = stopped
                .iter()
                .map(|thread| thread.registration.thread_id)
                .collect();
            running = list_other_threads()?;
            running.retain(|thread_id| !stopped_ids.contains(thread_id));
            if running.is_empty() {
                return Ok(stopped);
            }
        }
        Err(Errno::TIMEDOUT).context(format_args!("stop thread {}", running[0]))
    }

    fn iter(&self) -> impl Iterator<Item = &StoppedThread> {
        // SAFETY: each node stays on its thread's stack until `self` is dropped.
        unsafe {
            std::iter::successors(STOPPED_LIST.load(SeqCst).as_ref(), |thread| {
                thread.next.as_ref()
            })
        }
    }

    /// In a copy of the process, creates each thread again. They run once `self` is dropped.
    pub(crate) fn recreate(&self, ids: &mut IdRequester) -> Result<(), Errno> {
        const FLAGS: i32 = libc::CLONE_VM
            | libc::CLONE_FS
            | libc::CLONE_FILES
            | libc::CLONE_SIGHAND
            | libc::CLONE_THREAD
            | libc::CLONE_SYSVSEM
            | libc::CLONE_SETTLS
            | libc::CLONE_PARENT_SETTID
            | libc::CLONE_CHILD_CLEARTID;
        /// The handler's frame lies between the node and the signal frame; new frames go below both.
        const STACK_GAP_BYTES: usize = 256;

        let mut threads: Vec<_> = self.iter().collect();
        threads.sort_unstable_by_key(|thread| thread.registration.thread_id);
        HANDLER_COUNT.store(threads.len() as u32, SeqCst);
        for thread in threads {
            let Registration {
                thread_id,
                thread_pointer,
                thread_id_address,
                ..
            } = thread.registration;
            let address = std::ptr::from_ref(thread) as usize;
            ids.request_id(thread_id);
            // SAFETY: no task of this process uses that stack or thread control block.
            let result = unsafe {
                arch::clone_task(
                    FLAGS as usize,
                    address - STACK_GAP_BYTES,
                    thread_id_address,
                    thread_pointer,
                    run_recreated_thread,
                    address,
                )
            };
            ids.record_id(check_result(result)? as u32);
        }
        Ok(())
    }
}

impl Drop for StoppedThreads {
    fn drop(&mut self) {
        let Some(original_action) = &self.original_action else {
            return;
        };
        let ignore = SignalAction {
            handler: libc::SIG_IGN,
            ..SignalAction::default()
        };
        // SAFETY: this restores glibc's action. Ignoring the signal first discards pending instances,
        // which glibc's handler would take for a `setuid` request.
        unsafe {
            let _ = swap_signal_action(STOP_SIGNAL, Some(&ignore));
            let _ = swap_signal_action(STOP_SIGNAL, Some(original_action));
        }
        GENERATION.fetch_add(1, SeqCst);
        let _ = futex::wake(&GENERATION, futex::Flags::PRIVATE, i32::MAX as u32);
    }
}

fn list_other_threads() -> Result<Vec<u32>> {
    let (mut thread_ids, _) = procfs::list_numbers("/proc/self/task")?;
    let own_id = get_thread_id();
    thread_ids.retain(|thread_id| *thread_id != own_id);
    Ok(thread_ids)
}

/// Returns early when no thread stops within [`RETRY_INTERVAL`].
fn wait_for_stopped_count(expected_count: u32) {
    loop {
        let count = STOPPED_COUNT.load(SeqCst);
        if count >= expected_count
            || futex::wait(
                &STOPPED_COUNT,
                futex::Flags::PRIVATE,
                count,
                Some(&RETRY_INTERVAL),
            ) == Err(Errno::TIMEDOUT)
        {
            return;
        }
    }
}

fn wait_for_release(generation: u32) {
    while generation % 2 == 1 && GENERATION.load(SeqCst) == generation {
        let _ = futex::wait(&GENERATION, futex::Flags::PRIVATE, generation, None);
    }
}

extern "C" fn handle_stop_signal(_signal: i32, _info: usize, context: &libc::ucontext_t) {
    HANDLER_COUNT.fetch_add(1, SeqCst);
    let generation = GENERATION.load(SeqCst);
    // An image cannot resume inside the vDSO, which belongs to the host. That thread is signalled again.
    if generation % 2 == 1
        && !vdso::contains_address(arch::get_instruction_pointer(context))
        && let Some(layout) = &*THREAD_LAYOUT
    {
        let mut thread = StoppedThread {
            registration: Registration::capture(layout),
            context: std::ptr::from_ref(context) as usize,
            next: std::ptr::null_mut(),
        };
        let node = &raw mut thread;
        STOPPED_LIST.update(SeqCst, SeqCst, |head| {
            // SAFETY: no other thread can see the node before the update succeeds.
            unsafe { (*node).next = head };
            node
        });
        STOPPED_COUNT.fetch_add(1, SeqCst);
        let _ = futex::wake(&STOPPED_COUNT, futex::Flags::PRIVATE, 1);
        wait_for_release(generation);
    }
    HANDLER_COUNT.fetch_sub(1, SeqCst);
}

/// # Safety
///
/// `thread` must be the address of a [`StoppedThread`] whose thread does not exist in this process.
unsafe extern "C" fn run_recreated_thread(thread: usize) -> ! {
    // SAFETY: guaranteed by the caller.
    let thread = unsafe { &*(thread as *const StoppedThread) };
    thread.registration.restore();
    // The next stop waits for `HANDLER_COUNT` to reach zero, so an odd generation is still the thaw's.
    wait_for_release(GENERATION.load(SeqCst));
    HANDLER_COUNT.fetch_sub(1, SeqCst);
    // SAFETY: the signal frame is as Linux wrote it, above this function's stack.
    unsafe { arch::restore_signal_frame(thread.context) }
}
