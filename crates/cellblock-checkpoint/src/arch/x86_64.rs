//! x86-64, with the System V calling convention.

use std::arch::{asm, global_asm, naked_asm};
use std::sync::atomic::AtomicUsize;

use super::{ResumeArguments, TaskEntry};
use crate::protocol::{INSTRUCTION_WORDS, LOADER_SOCKET, PAGE_BYTES, instruction};
use crate::syscall::syscall;

pub(crate) const RSEQ_SIGNATURE: u32 = 0x5305_3053;
const ARCH_SET_FS: usize = 0x1002;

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
            "syscall",
            inlateout("rax") number as isize => result,
            in("rdi") arguments[0], in("rsi") arguments[1], in("rdx") arguments[2],
            in("r10") arguments[3], in("r8") arguments[4], in("r9") arguments[5],
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    result
}

pub(crate) fn get_thread_pointer() -> usize {
    let pointer;
    // SAFETY: the ABI stores the thread pointer in the first word of the thread control block.
    unsafe { asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly)) };
    pointer
}

/// # Safety
///
/// `pointer` must be the calling thread's thread control block.
pub(crate) unsafe fn set_thread_pointer(pointer: usize) {
    // SAFETY: guaranteed by the caller.
    let _ = unsafe { syscall!(SYS_arch_prctl, ARCH_SET_FS, pointer) };
}

pub(crate) fn get_instruction_pointer(context: &libc::ucontext_t) -> usize {
    context.uc_mcontext.gregs[libc::REG_RIP as usize] as usize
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
    unsafe { syscall!(SYS_clone, flags, 0, 0, thread_id, 0) }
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
        "and rsi, -16",
        "sub rsi, 16",
        "mov [rsi], r8",
        "mov [rsi + 8], r9",
        "mov r10, rdx",
        "mov r8, rcx",
        "mov eax, {clone}",
        "syscall",
        "test rax, rax",
        "jz 2f",
        "ret",
        "2:",
        "pop rax",
        "pop rdi",
        "call rax",
        "ud2",
        clone = const libc::SYS_clone,
    )
}

/// The `sa_restorer` of a signal action.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn return_from_handler() -> ! {
    naked_asm!("mov eax, {}", "syscall", const libc::SYS_rt_sigreturn)
}

/// Continues the calling thread from a signal frame, given the `ucontext_t` in it.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn restore_signal_frame(context: usize) -> ! {
    naked_asm!("mov rsp, rdi", "jmp {}", sym return_from_handler)
}

/// Saves the callee-saved registers and the floating-point modes, then calls `function(argument)`.
#[unsafe(naked)]
pub(super) unsafe extern "C" fn call_resumable(
    argument: usize,
    function: usize,
) -> ResumeArguments {
    naked_asm!(
        "push rbp", "push rbx", "push r12", "push r13", "push r14", "push r15",
        "sub rsp, 8",
        "stmxcsr [rsp]",
        "fnstcw [rsp + 4]",
        "mov [rip + {stack}], rsp",
        "call rsi",
        "xor edi, edi",
        "xor esi, esi",
        "jmp {resume}",
        stack = sym RESUME_STACK,
        resume = sym resume,
    )
}

/// Returns from the latest [`call_resumable`] with these two values. It needs no stack.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn resume(first: usize, second: usize) -> ! {
    naked_asm!(
        "mov rsp, [rip + {stack}]",
        "ldmxcsr [rsp]",
        "fldcw [rsp + 4]",
        "add rsp, 8",
        "pop r15", "pop r14", "pop r13", "pop r12", "pop rbx", "pop rbp",
        "mov rax, rdi",
        "mov rdx, rsi",
        "ret",
        stack = sym RESUME_STACK,
    )
}

/// Code that jumps to `target`, or that returns `-ENOSYS` if there is none.
pub(crate) fn encode_jump(target: Option<usize>) -> Vec<u8> {
    let (value, last_instruction): (_, &[u8]) = match target {
        Some(target) => (target as i64, &[0xff, 0xe0]), // jmp rax
        None => (-i64::from(libc::ENOSYS), &[0xc3]),    // ret
    };
    [&[0x48, 0xb8][..], &value.to_le_bytes(), last_instruction].concat() // mov rax, value
}

// The loader's interpreter. It is copied to a mapping of its own and uses no stack, because its
// instructions replace all other memory. rbx points to the current instruction, in the next page.
global_asm!(
    ".pushsection .rodata",
    ".globl cellblock_loader_start, cellblock_loader_end",
    ".hidden cellblock_loader_start, cellblock_loader_end",
    "cellblock_loader_start:",
    "2:",
    "lea rbx, [rip + 2b + {page_bytes}]",
    // Fetch an instruction.
    "3:",
    "mov rsi, rbx",
    "mov edx, {instruction_bytes}",
    "lea rbp, [rip + 5f]",
    // Read rdx bytes to rsi, then continue at rbp.
    "4:",
    "mov edi, {socket}",
    "mov eax, {read}",
    "syscall",
    "test rax, rax",
    "jle 7f",
    "add rsi, rax",
    "sub rdx, rax",
    "jnz 4b",
    "jmp rbp",
    // Execute the instruction.
    "5:",
    "mov rax, [rbx]",
    "mov rdi, [rbx + 8]",
    "mov rsi, [rbx + 16]",
    "mov rdx, [rbx + 24]",
    "cmp rax, {store}",
    "jne 6f",
    "mov rdx, rsi",
    "mov rsi, rdi",
    "lea rbp, [rip + 3b]",
    "jmp 4b",
    "6:",
    "cmp rax, {jump}",
    "je 8f",
    "mov r10, [rbx + 32]",
    "mov r8, [rbx + 40]",
    "mov r9, [rbx + 48]",
    "syscall",
    "cmp rax, -4095",
    "jb 3b",
    "cmp qword ptr [rbx + 56], 0",
    "jne 3b",
    // Exit with the errno.
    "7:",
    "neg rax",
    "mov edi, eax",
    "mov eax, {exit_group}",
    "syscall",
    "8:",
    "mov rax, rdi",
    "mov rdi, rsi",
    "mov rsi, rdx",
    "jmp rax",
    "cellblock_loader_end:",
    ".popsection",
    page_bytes = const PAGE_BYTES,
    instruction_bytes = const 8 * INSTRUCTION_WORDS,
    socket = const LOADER_SOCKET,
    store = const instruction::STORE as i64,
    jump = const instruction::JUMP as i64,
    read = const libc::SYS_read,
    exit_group = const libc::SYS_exit_group,
);
