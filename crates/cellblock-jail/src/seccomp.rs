//! The seccomp deny list, and its compiler to classic BPF.
//!
//! A denied call returns an errno instead of killing the process, because libraries probe for
//! features and fall back. The fallback depends on the errno, so each rule specifies one.

use libc::{ENOSYS, c_long};

use Comparison::{HasAnyOf, Is, IsNot};

#[cfg(target_arch = "x86_64")]
const ARCHITECTURE: u32 = 0xC000_003E;
#[cfg(target_arch = "aarch64")]
const ARCHITECTURE: u32 = 0xC000_00B7;

/// Fails `syscalls` with `errno` if all `conditions` are true.
struct Rule {
    syscalls: &'static [c_long],
    conditions: &'static [(WordOffset, Comparison)],
    errno: i32,
}

/// The byte offset of a 32-bit word in `struct seccomp_data`.
type WordOffset = u32;
const SYSCALL_NUMBER: WordOffset = 0;
const CALLER_ARCHITECTURE: WordOffset = 4;

/// The low 32 bits of an argument, which are all that Linux reads of an `int` parameter.
const fn low(argument: u32) -> WordOffset {
    16 + 8 * argument
}

const fn high(argument: u32) -> WordOffset {
    low(argument) + 4
}

#[derive(Clone, Copy)]
enum Comparison {
    Is(i32),
    IsNot(i32),
    HasAnyOf(i32),
}

const fn deny(syscalls: &'static [c_long], errno: i32) -> Rule {
    Rule {
        syscalls,
        conditions: &[],
        errno,
    }
}

const fn deny_if(
    syscalls: &'static [c_long],
    conditions: &'static [(WordOffset, Comparison)],
    errno: i32,
) -> Rule {
    Rule {
        syscalls,
        conditions,
        errno,
    }
}

const NEW_NAMESPACES: i32 = libc::CLONE_NEWUSER
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWCGROUP;
const IS_FSIZE: Comparison = Is(libc::RLIMIT_FSIZE as i32);
const IS_NPROC: Comparison = Is(libc::RLIMIT_NPROC as i32);
const SYS_OPEN_TREE_ATTR: c_long = 467;
const FS_IOC_RESVSP: i32 = 0x4030_5828;
const FS_IOC_RESVSP64: i32 = 0x4030_582A;
const FS_IOC_ZERO_RANGE: i32 = 0x4030_5839;

#[rustfmt::skip]
const RULES: &[Rule] = { use libc::*; &[
    // Access to the memory and descriptors of other processes.
    deny(&[SYS_ptrace, SYS_process_vm_readv, SYS_process_vm_writev, SYS_process_madvise,
           SYS_pidfd_getfd, SYS_kcmp], EPERM),
    // Mount operations, and file access that bypasses path resolution.
    deny(&[SYS_mount, SYS_umount2, SYS_pivot_root, SYS_chroot, SYS_open_tree, SYS_OPEN_TREE_ATTR,
           SYS_move_mount, SYS_fsopen, SYS_fsconfig, SYS_fsmount, SYS_fspick, SYS_mount_setattr,
           SYS_open_by_handle_at, SYS_name_to_handle_at, SYS_fanotify_init], EPERM),
    // A new user namespace grants capabilities, which expose much more kernel code.
    deny(&[SYS_unshare, SYS_setns], EPERM),
    deny_if(&[SYS_clone], &[(low(0), HasAnyOf(NEW_NAMESPACES))], EPERM),
    // Seccomp cannot read `clone3`'s flags, which are in a struct. On ENOSYS, libc uses `clone`.
    deny(&[SYS_clone3], ENOSYS),
    // Large interfaces with a history of vulnerabilities. io_uring also bypasses seccomp.
    deny(&[SYS_bpf, SYS_perf_event_open, SYS_userfaultfd, SYS_io_uring_setup, SYS_io_uring_enter,
           SYS_io_uring_register], EPERM),
    #[cfg(target_arch = "x86_64")]
    deny(&[SYS_modify_ldt, SYS_iopl, SYS_ioperm, SYS_uselib], EPERM),
    // Keyrings belong to the host UID, which all jails share.
    deny(&[SYS_add_key, SYS_request_key, SYS_keyctl], EPERM),
    // Host administration.
    deny(&[SYS_init_module, SYS_finit_module, SYS_delete_module, SYS_kexec_load,
           SYS_kexec_file_load, SYS_reboot, SYS_swapon, SYS_swapoff, SYS_acct, SYS_syslog,
           SYS_quotactl, SYS_quotactl_fd, SYS_settimeofday, SYS_clock_settime, SYS_vhangup], EPERM),
    // Other families and protocols autoload rarely used modules. Vsock has no network namespaces.
    deny_if(&[SYS_socket, SYS_socketpair], &[(low(0), IsNot(AF_UNIX)), (low(0), IsNot(AF_INET)),
           (low(0), IsNot(AF_INET6)), (low(0), IsNot(AF_NETLINK))], EAFNOSUPPORT),
    deny_if(&[SYS_socket], &[(low(0), Is(AF_NETLINK)), (low(2), IsNot(NETLINK_ROUTE))],
           EPROTONOSUPPORT),
    deny_if(&[SYS_socket], &[(low(2), IsNot(0)), (low(2), IsNot(IPPROTO_TCP)),
           (low(2), IsNot(IPPROTO_UDP))], EPROTONOSUPPORT),
    // Injecting terminal input, and loading line disciplines.
    deny_if(&[SYS_ioctl], &[(low(1), Is(TIOCSTI as i32))], EPERM),
    deny_if(&[SYS_ioctl], &[(low(1), Is(TIOCSETD as i32))], EPERM),
    // Preallocation consumes disk faster than polling detects, and can exceed RLIMIT_FSIZE. On
    // EOPNOTSUPP, `posix_fallocate` falls back to writes.
    deny(&[SYS_fallocate], EOPNOTSUPP),
    deny_if(&[SYS_ioctl], &[(low(1), Is(FS_IOC_RESVSP))], EOPNOTSUPP),
    deny_if(&[SYS_ioctl], &[(low(1), Is(FS_IOC_RESVSP64))], EOPNOTSUPP),
    deny_if(&[SYS_ioctl], &[(low(1), Is(FS_IOC_ZERO_RANGE))], EOPNOTSUPP),
    // These two rlimits are soft, so that init can raise them. Programs may only read them.
    deny_if(&[SYS_setrlimit], &[(low(0), IS_FSIZE)], EPERM),
    deny_if(&[SYS_setrlimit], &[(low(0), IS_NPROC)], EPERM),
    deny_if(&[SYS_prlimit64], &[(low(1), IS_FSIZE), (low(2), IsNot(0))], EPERM),
    deny_if(&[SYS_prlimit64], &[(low(1), IS_FSIZE), (high(2), IsNot(0))], EPERM),
    deny_if(&[SYS_prlimit64], &[(low(1), IS_NPROC), (low(2), IsNot(0))], EPERM),
    deny_if(&[SYS_prlimit64], &[(low(1), IS_NPROC), (high(2), IsNot(0))], EPERM),
    // Init has the same UID, so a program could lower init's rlimits until it fails.
    deny_if(&[SYS_prlimit64], &[(low(0), Is(1))], EPERM),
    // A non-dumpable process hides its memory and descriptors in `/proc` from the accounting.
    deny_if(&[SYS_prctl], &[(low(0), Is(PR_SET_DUMPABLE)), (low(1), Is(0))], EPERM),
]};

/// Memory that is attached to no process or mount. Polling cannot measure it, and `noexec` mounts
/// do not apply to it.
const DETACHED_MEMORY_RULE: Rule = deny(
    &[
        libc::SYS_memfd_create,
        libc::SYS_memfd_secret,
        libc::SYS_shmget,
        libc::SYS_msgget,
        libc::SYS_semget,
    ],
    ENOSYS,
);

/// Returns the BPF program, with one `u64` for each `sock_filter`.
pub(crate) fn compile_filter(allow_detached_memory: bool) -> Vec<u64> {
    const X32_SYSCALL_BIT: i32 = 0x4000_0000;
    let mut program = Vec::new();
    // The i386, Arm32 and x32 ABIs use different system call numbers, so deny them entirely.
    program.extend(compile_denial(
        &[(CALLER_ARCHITECTURE, IsNot(ARCHITECTURE as i32))],
        ENOSYS,
    ));
    program.extend(compile_denial(
        &[(SYSCALL_NUMBER, HasAnyOf(X32_SYSCALL_BIT))],
        ENOSYS,
    ));
    for rule in RULES
        .iter()
        .chain((!allow_detached_memory).then_some(&DETACHED_MEMORY_RULE))
    {
        let denial = compile_denial(rule.conditions, rule.errno);
        program.push(encode_load(SYSCALL_NUMBER));
        for (remaining_count, &syscall) in (0..rule.syscalls.len()).rev().zip(rule.syscalls) {
            let mismatch_offset = if remaining_count == 0 {
                denial.len()
            } else {
                0
            };
            program.push(encode_jump(
                libc::BPF_JEQ,
                syscall as i32,
                remaining_count,
                mismatch_offset,
            ));
        }
        program.extend(denial);
    }
    program.push(encode_instruction(
        libc::BPF_RET,
        libc::SECCOMP_RET_ALLOW,
        0,
        0,
    ));
    program
}

/// Emits code that returns `errno` if all `conditions` are true, and otherwise falls through.
fn compile_denial(conditions: &[(WordOffset, Comparison)], errno: i32) -> Vec<u64> {
    let mut program = Vec::new();
    for (remaining_count, &(word, comparison)) in (0..conditions.len()).rev().zip(conditions) {
        let exit_offset = 2 * remaining_count + 1;
        program.push(encode_load(word));
        program.push(match comparison {
            Is(value) => encode_jump(libc::BPF_JEQ, value, 0, exit_offset),
            IsNot(value) => encode_jump(libc::BPF_JEQ, value, exit_offset, 0),
            HasAnyOf(bits) => encode_jump(libc::BPF_JSET, bits, 0, exit_offset),
        });
    }
    program.push(encode_instruction(
        libc::BPF_RET,
        libc::SECCOMP_RET_ERRNO | errno as u32,
        0,
        0,
    ));
    program
}

fn encode_load(word: WordOffset) -> u64 {
    encode_instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, word, 0, 0)
}

fn encode_jump(comparison: u32, value: i32, if_true: usize, if_false: usize) -> u64 {
    encode_instruction(libc::BPF_JMP | comparison, value as u32, if_true, if_false)
}

/// Both supported architectures are little-endian.
fn encode_instruction(code: u32, operand: u32, if_true: usize, if_false: usize) -> u64 {
    let encode_offset =
        |count| u64::from(u8::try_from(count).expect("a BPF jump offset must be below 256"));
    u64::from(code)
        | encode_offset(if_true) << 16
        | encode_offset(if_false) << 24
        | u64::from(operand) << 32
}
