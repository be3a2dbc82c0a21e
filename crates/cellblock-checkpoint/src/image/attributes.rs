//! The attributes of a process that a fork inherits, but that are not in its memory.

use std::ffi::CString;

use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::error::{Context, Result};
use crate::procfs;
use crate::protocol::PAGE_BYTES;
use crate::report::{Difference, Report};
use crate::syscall::{SignalAction, swap_signal_action, syscall};

const SIGNAL_COUNT: usize = 64;
/// The limits that a cell may set. The jail sets the others from the session's current settings.
const RESOURCES: [Resource; 6] = [
    Resource::As,
    Resource::Cpu,
    Resource::Data,
    Resource::Memlock,
    Resource::Nofile,
    Resource::Stack,
];

unsafe extern "C" {
    /// glibc's copy of the program break.
    static mut __curbrk: usize;
}

pub(super) struct ProcessAttributes {
    signal_actions: [SignalAction; SIGNAL_COUNT],
    alternate_stack: libc::stack_t,
    limits: [Rlimit; RESOURCES.len()],
    umask: Mode,
    niceness: i32,
    working_directory: CString,
    memory_layout: MemoryLayout,
}

impl ProcessAttributes {
    pub(super) fn capture() -> Result<Self> {
        let umask = rustix::process::umask(Mode::empty());
        rustix::process::umask(umask);
        let mut alternate_stack = libc::stack_t {
            ss_sp: std::ptr::null_mut(),
            ss_flags: libc::SS_DISABLE,
            ss_size: 0,
        };
        // SAFETY: the call stores one `stack_t`.
        let _ = unsafe { syscall!(SYS_sigaltstack, 0, &raw mut alternate_stack) };
        Ok(Self {
            signal_actions: std::array::from_fn(|index| {
                // SAFETY: no action is installed.
                unsafe { swap_signal_action(index as i32 + 1, None) }.unwrap_or_default()
            }),
            alternate_stack,
            limits: RESOURCES.map(getrlimit),
            umask,
            niceness: rustix::process::getpriority_process(None).unwrap_or(0),
            working_directory: rustix::fs::readlink(c"/proc/self/cwd", Vec::new())
                .context("read the working directory")?,
            memory_layout: MemoryLayout::capture()?,
        })
    }

    pub(super) fn restore(&self, report: &mut Report) -> Result<()> {
        self.memory_layout.restore()?;
        // SAFETY: the handlers and the stack are in the image. SIGKILL and SIGSTOP refuse an action.
        unsafe {
            for (signal, action) in (1..).zip(&self.signal_actions) {
                let _ = swap_signal_action(signal, Some(action));
            }
            let _ = syscall!(SYS_sigaltstack, &raw const self.alternate_stack, 0);
        }
        for (resource, limit) in RESOURCES.into_iter().zip(self.limits) {
            // It fails if this server's hard limit is lower, which then applies.
            let _ = setrlimit(resource, limit);
        }
        rustix::process::umask(self.umask);
        let _ = rustix::process::setpriority_process(None, self.niceness);
        if rustix::process::chdir(&self.working_directory).is_err() {
            report.add(
                Difference::PathMissing,
                -1,
                self.working_directory.to_bytes(),
            );
        }
        Ok(())
    }
}

/// The addresses of `struct prctl_mm_map`, in its order, and the auxiliary vector.
struct MemoryLayout {
    addresses: [u64; 11],
    auxiliary_vector: Vec<u8>,
}

impl MemoryLayout {
    fn capture() -> Result<Self> {
        let stat = procfs::read_file("/proc/self/stat")?;
        let after_name = stat.rsplit(|byte| *byte == b')').next().unwrap_or_default();
        let fields: Vec<u64> = String::from_utf8_lossy(after_name)
            .split_whitespace()
            .map(|field| field.parse().unwrap_or(0))
            .collect();
        // The numbers of proc_pid_stat(5), where the field after the name is the third.
        let get_field = |number: usize| fields.get(number - 3).copied().unwrap_or(0);
        let [start_code, end_code, start_stack] = [26, 27, 28].map(get_field);
        let [
            start_data,
            end_data,
            start_break,
            start_arguments,
            end_arguments,
            start_environment,
            end_environment,
        ] = [45, 46, 47, 48, 49, 50, 51].map(get_field);
        Ok(Self {
            addresses: [
                start_code,
                end_code,
                start_data,
                end_data,
                start_break,
                get_program_break() as u64,
                start_stack,
                start_arguments,
                end_arguments,
                start_environment,
                end_environment,
            ],
            auxiliary_vector: procfs::read_file("/proc/self/auxv")?,
        })
    }

    fn restore(&self) -> Result<()> {
        #[repr(C)]
        struct PrctlMap {
            addresses: [u64; 11],
            auxiliary_vector: *const u8,
            auxiliary_vector_bytes: u32,
            executable_descriptor: i32,
        }
        let map = PrctlMap {
            addresses: self.addresses,
            auxiliary_vector: self.auxiliary_vector.as_ptr(),
            auxiliary_vector_bytes: self.auxiliary_vector.len() as u32,
            executable_descriptor: -1,
        };
        // SAFETY: the addresses describe the memory that the image has restored.
        if unsafe {
            syscall!(
                SYS_prctl,
                libc::PR_SET_MM,
                libc::PR_SET_MM_MAP,
                &raw const map,
                size_of::<PrctlMap>()
            )
        }
        .is_ok()
        {
            return Ok(());
        }
        // gVisor, or Linux without CONFIG_CHECKPOINT_RESTORE: the break stays the loader's. A mapping
        // above it makes `brk` fail, and `malloc` then extends its heap with `mmap`.
        let program_break = get_program_break();
        let guard = program_break.next_multiple_of(PAGE_BYTES);
        // SAFETY: no other thread exists, and no mapping is replaced.
        unsafe {
            __curbrk = program_break;
            match mmap_anonymous(
                guard as _,
                PAGE_BYTES,
                ProtFlags::empty(),
                MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE,
            ) {
                Ok(_) | Err(Errno::EXIST) => Ok(()),
                Err(errno) => Err(errno).context("block the program break"),
            }
        }
    }
}

fn get_program_break() -> usize {
    // SAFETY: zero only queries the break.
    unsafe { syscall!(SYS_brk, 0) }.unwrap_or(0)
}
