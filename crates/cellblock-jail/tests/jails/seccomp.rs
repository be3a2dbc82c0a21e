//! Checks each rule of the seccomp filter. `seccomp.py` contains the cases and the method.

use cellblock_jail::Storage;

use crate::fixture::{MEBIBYTE, TestContext, fork_python, run_python};

macro_rules! list_syscalls {
    ($($constant:ident)+) => {
        [$((&stringify!($constant)["SYS_".len()..], libc::$constant)),+]
    };
}

fn build_script(allows_detached_memory: bool) -> String {
    let mut syscalls = Vec::from(list_syscalls!(
        SYS_ptrace SYS_process_vm_readv SYS_process_vm_writev SYS_process_madvise SYS_pidfd_getfd
        SYS_kcmp SYS_mount SYS_umount2 SYS_pivot_root SYS_chroot SYS_open_tree SYS_move_mount
        SYS_fsopen SYS_fsconfig SYS_fsmount SYS_fspick SYS_mount_setattr SYS_open_by_handle_at
        SYS_name_to_handle_at SYS_fanotify_init SYS_unshare SYS_setns SYS_clone SYS_clone3 SYS_bpf
        SYS_perf_event_open SYS_userfaultfd SYS_io_uring_setup SYS_io_uring_enter
        SYS_io_uring_register SYS_add_key SYS_request_key SYS_keyctl SYS_init_module
        SYS_finit_module SYS_delete_module SYS_kexec_load SYS_kexec_file_load SYS_reboot SYS_swapon
        SYS_swapoff SYS_acct SYS_syslog SYS_quotactl SYS_quotactl_fd SYS_settimeofday
        SYS_clock_settime SYS_vhangup SYS_socket SYS_socketpair SYS_ioctl SYS_fallocate
        SYS_setrlimit SYS_prlimit64 SYS_prctl SYS_memfd_create SYS_memfd_secret SYS_shmget
        SYS_msgget SYS_semget SYS_getpid SYS_seccomp
    ));
    #[cfg(target_arch = "x86_64")]
    syscalls.extend(list_syscalls!(SYS_modify_ldt SYS_iopl SYS_ioperm SYS_uselib));
    syscalls.extend([
        ("open_tree_attr", 467),
        ("x32_getpid", 0x4000_0000 | libc::SYS_getpid),
    ]);
    format!(
        "PARAMETERS = dict({syscalls:?}), {}\n{}",
        u8::from(allows_detached_memory),
        include_str!("seccomp.py")
    )
}

pub(crate) async fn each_rule_applies_to_spawned_processes(context: &TestContext) {
    let storage = Storage::Memory {
        bytes: MEBIBYTE,
        inodes: 64,
    };
    let jail = context
        .create_jail_with(|spec| spec.storage = storage)
        .await;
    assert_eq!(run_python(&jail, &build_script(false)).await, "verified");
}

pub(crate) async fn each_rule_applies_to_forks(context: &TestContext) {
    let (jail, template) = (
        context.create_jail().await,
        context.start_template("").await,
    );
    let script = build_script(context.jailer.enforcement().memory.is_cgroup());
    let fork = fork_python(&jail, &template, &script).await;
    assert_eq!(fork.read_output().await, "verified");
}
