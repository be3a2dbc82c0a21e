//! System calls that `rustix` does not offer. They never touch `errno` or other thread-local data.

use rustix::io::Errno;

/// `syscall!(SYS_name, arguments...)`. Each argument is cast to a word. Use it in an `unsafe` block.
macro_rules! syscall {
    ($number:ident $(, $argument:expr)* $(,)?) => {
        $crate::syscall::check_result($crate::arch::syscall(
            libc::$number,
            $crate::syscall::pad_arguments(&[$($argument as usize),*]),
        ))
    };
}
pub(crate) use syscall;

pub(crate) fn pad_arguments(arguments: &[usize]) -> [usize; 6] {
    std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0))
}

pub(crate) fn check_result(result: isize) -> Result<usize, Errno> {
    match result {
        -4095..0 => Err(Errno::from_raw_os_error(-result as i32)),
        _ => Ok(result as usize),
    }
}

pub(crate) fn exit_process(code: i32) -> ! {
    loop {
        // SAFETY: the call takes no pointer.
        let _ = unsafe { syscall!(SYS_exit_group, code) };
    }
}

pub(crate) fn get_thread_id() -> u32 {
    rustix::thread::gettid().as_raw_pid() as u32
}

/// Linux's `struct sigaction`, which differs from the C library's.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct SignalAction {
    pub(crate) handler: usize,
    pub(crate) flags: u64,
    pub(crate) restorer: usize,
    pub(crate) mask: u64,
}

/// Installs `action`, if any, and returns the previous one.
///
/// # Safety
///
/// The action's handler and restorer must be valid for as long as it is installed.
pub(crate) unsafe fn swap_signal_action(
    signal: i32,
    action: Option<&SignalAction>,
) -> Result<SignalAction, Errno> {
    let mut previous = SignalAction::default();
    let action = action.map_or(std::ptr::null(), std::ptr::from_ref);
    // SAFETY: both pointers are null or point to a `SignalAction`.
    unsafe {
        syscall!(
            SYS_rt_sigaction,
            signal,
            action,
            &raw mut previous,
            size_of::<u64>()
        )
    }?;
    Ok(previous)
}

/// Sets the calling thread's signal mask, and returns the previous one.
pub(crate) fn swap_signal_mask(mask: u64) -> u64 {
    let mut previous = 0u64;
    // SAFETY: both pointers point to a mask of the given size.
    let _ = unsafe {
        syscall!(
            SYS_rt_sigprocmask,
            libc::SIG_SETMASK,
            &raw const mask,
            &raw mut previous,
            size_of::<u64>()
        )
    };
    previous
}
