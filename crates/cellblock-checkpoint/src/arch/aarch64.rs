//! AArch64, with the AAPCS64 calling convention.

use std::arch::{asm, global_asm, naked_asm};
use std::sync::atomic::AtomicUsize;

use super::{ResumeArguments, TaskEntry};
use crate::protocol::{INSTRUCTION_WORDS, LOADER_SOCKET, PAGE_BYTES, instruction};
use crate::syscall::syscall;

pub(crate) const RSEQ_SIGNATURE: u32 = 0xd428_bc00;

/// The stack pointer of the latest [`call_resumable`].
static RESUME_STACK: AtomicUsize = AtomicUsize::new(0);

/// # Safety
///
/// The arguments must be valid for the system call.
pub(crate) unsafe fn syscall(number: libc::c_long, arguments: [usize; 6]) -> isize {
    let result;
    // SAFETY: the instruction changes only the registers that are listed.
    unsafe {
        asm!(
            "svc 0",
            in("x8") number,
            inlateout("x0") arguments[0] => result,
            in("x1") arguments[1], in("x2") arguments[2], in("x3") arguments[3],
            in("x4") arguments[4], in("x5") arguments[5],
            options(nostack),
        );
    }
    result
}

pub(crate) fn get_thread_pointer() -> usize {
    let pointer;
    // SAFETY: the instruction only reads a register.
    unsafe { asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, nomem)) };
    pointer
}

/// # Safety
///
/// `pointer` must be the calling thread's thread control block.
pub(crate) unsafe fn set_thread_pointer(pointer: usize) {
    // SAFETY: guaranteed by the caller.
    unsafe { asm!("msr tpidr_el0, {}", in(reg) pointer, options(nostack)) };
}

pub(crate) fn get_instruction_pointer(context: &libc::ucontext_t) -> usize {
    context.uc_mcontext.pc as usize
}

/// Forks by `clone` with these flags. The child continues on its copy of the stack.
///
/// # Safety
///
/// `flags` must not include `CLONE_VM`, and `thread_id` must be the calling thread's id field.
pub(crate) unsafe fn clone_process(
    flags: i32,
    thread_id: usize,
) -> Result<usize, rustix::io::Errno> {
    // SAFETY: guaranteed by the caller.
    unsafe { syscall!(SYS_clone, flags, 0, 0, 0, thread_id) }
}

/// Creates a task that calls `entry(argument)` on the stack that ends at `stack`.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn clone_task(
    flags: usize,
    stack: usize,
    thread_id: usize,
    thread_pointer: usize,
    entry: TaskEntry,
    argument: usize,
) -> isize {
    naked_asm!(
        "and x1, x1, -16",
        "stp x4, x5, [x1, -16]!",
        "mov x4, x2",
        "mov x8, {clone}",
        "svc 0",
        "cbz x0, 2f",
        "ret",
        "2:",
        "ldp x1, x0, [sp], 16",
        "blr x1",
        "udf 0",
        clone = const libc::SYS_clone,
    )
}

/// The `sa_restorer` of a signal action.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn return_from_handler() -> ! {
    naked_asm!("mov x8, {}", "svc 0", const libc::SYS_rt_sigreturn)
}

/// Continues the calling thread from a signal frame, given the `ucontext_t` in it.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn restore_signal_frame(context: usize) -> ! {
    // The frame starts with a `siginfo_t`.
    naked_asm!(
        "sub sp, x0, {info_bytes}",
        "b {restore}",
        info_bytes = const size_of::<libc::siginfo_t>(),
        restore = sym return_from_handler,
    )
}

/// Saves the callee-saved registers and the floating-point modes, then calls `function(argument)`.
#[unsafe(naked)]
pub(super) unsafe extern "C" fn call_resumable(
    argument: usize,
    function: usize,
) -> ResumeArguments {
    naked_asm!(
        "stp x29, x30, [sp, -176]!",
        "stp x19, x20, [sp, 16]", "stp x21, x22, [sp, 32]", "stp x23, x24, [sp, 48]",
        "stp x25, x26, [sp, 64]", "stp x27, x28, [sp, 80]",
        "stp d8, d9, [sp, 96]", "stp d10, d11, [sp, 112]",
        "stp d12, d13, [sp, 128]", "stp d14, d15, [sp, 144]",
        "mrs x9, fpcr",
        "str x9, [sp, 160]",
        "adrp x9, {stack}",
        "mov x10, sp",
        "str x10, [x9, :lo12:{stack}]",
        "blr x1",
        "mov x0, 0",
        "mov x1, 0",
        "b {resume}",
        stack = sym RESUME_STACK,
        resume = sym resume,
    )
}

/// Returns from the latest [`call_resumable`] with these two values. It needs no stack.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn resume(first: usize, second: usize) -> ! {
    naked_asm!(
        "adrp x9, {stack}",
        "ldr x9, [x9, :lo12:{stack}]",
        "mov sp, x9",
        "ldr x9, [sp, 160]",
        "msr fpcr, x9",
        "ldp x19, x20, [sp, 16]", "ldp x21, x22, [sp, 32]", "ldp x23, x24, [sp, 48]",
        "ldp x25, x26, [sp, 64]", "ldp x27, x28, [sp, 80]",
        "ldp d8, d9, [sp, 96]", "ldp d10, d11, [sp, 112]",
        "ldp d12, d13, [sp, 128]", "ldp d14, d15, [sp, 144]",
        "ldp x29, x30, [sp], 176",
        "ret",
        stack = sym RESUME_STACK,
    )
}

/// Code that jumps to `target`, or that returns `-ENOSYS` if there is none.
pub(crate) fn encode_jump(target: Option<usize>) -> Vec<u8> {
    let (load, branch, value) = match target {
        Some(target) => (0x5800_0050_u32, 0xd61f_0200_u32, target as i64), // ldr x16, value; br x16
        None => (0x5800_0040, 0xd65f_03c0, -i64::from(libc::ENOSYS)),      // ldr x0, value; ret
    };
    [
        &load.to_le_bytes()[..],
        &branch.to_le_bytes(),
        &value.to_le_bytes(),
    ]
    .concat()
}

// The loader's interpreter. It is copied to a mapping of its own and uses no stack, because its
// instructions replace all other memory. x19 points to the current instruction, in the next page.
global_asm!(
    ".pushsection .rodata",
    ".balign 4",
    ".globl cellblock_loader_start, cellblock_loader_end",
    ".hidden cellblock_loader_start, cellblock_loader_end",
    "cellblock_loader_start:",
    "adr x19, .",
    "add x19, x19, {page_bytes}",
    // Fetch an instruction.
    "3:",
    "mov x1, x19",
    "mov x2, {instruction_bytes}",
    "adr x20, 5f",
    // Read x2 bytes to x1, then continue at x20.
    "4:",
    "mov x0, {socket}",
    "mov x8, {read}",
    "svc 0",
    "cmp x0, 0",
    "b.le 7f",
    "add x1, x1, x0",
    "subs x2, x2, x0",
    "b.ne 4b",
    "br x20",
    // Execute the instruction.
    "5:",
    "ldp x8, x0, [x19]",
    "ldp x1, x2, [x19, 16]",
    "cmn x8, {store}",
    "b.ne 6f",
    "mov x2, x1",
    "mov x1, x0",
    "adr x20, 3b",
    "b 4b",
    "6:",
    "cmn x8, {jump}",
    "b.eq 8f",
    "ldp x3, x4, [x19, 32]",
    "ldp x5, x21, [x19, 48]",
    "svc 0",
    "cmn x0, 4095",
    "b.cc 3b",
    "cbnz x21, 3b",
    // Exit with the errno.
    "7:",
    "neg x0, x0",
    "mov x8, {exit_group}",
    "svc 0",
    "8:",
    "mov x16, x0",
    "mov x0, x1",
    "mov x1, x2",
    "br x16",
    "cellblock_loader_end:",
    ".popsection",
    page_bytes = const PAGE_BYTES,
    instruction_bytes = const 8 * INSTRUCTION_WORDS,
    socket = const LOADER_SOCKET,
    store = const instruction::STORE.wrapping_neg(),
    jump = const instruction::JUMP.wrapping_neg(),
    read = const libc::SYS_read,
    exit_group = const libc::SYS_exit_group,
);
