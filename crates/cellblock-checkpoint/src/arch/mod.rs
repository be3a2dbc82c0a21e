//! The instructions that differ between processors. Each module offers the same items.

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod native;

pub(crate) use native::*;

/// What [`call_resumable`] returns: zeros if its function returned, else the arguments of [`resume`].
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub(crate) struct ResumeArguments(pub(crate) usize, pub(crate) usize);

/// The first function of a task that [`clone_task`] creates.
pub(crate) type TaskEntry = unsafe extern "C" fn(usize) -> !;

/// Runs `work`. Returns `None` when it returns, or the arguments of a call to [`resume`] in a process
/// that has a copy of this one's memory from the time that `work` ran.
///
/// Resuming discards the frames of `work`, so it must own nothing that needs to be dropped, and must
/// leave what it borrows unchanged. Calls do not nest.
pub(crate) fn run_resumable(mut work: impl FnMut()) -> Option<ResumeArguments> {
    extern "C" fn call_work(work: *mut &mut dyn FnMut()) {
        // SAFETY: this is the pointer that `run_resumable` passes, whose frame is still live.
        unsafe { (*work)() }
    }
    let mut work: &mut dyn FnMut() = &mut work;
    // SAFETY: `call_work` accepts this argument, and `resume` returns through the same frame.
    let arguments =
        unsafe { call_resumable(&raw mut work as usize, call_work as *const () as usize) };
    (arguments != ResumeArguments(0, 0)).then_some(arguments)
}
