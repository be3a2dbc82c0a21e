//! Changes the credentials of a helper process. The system calls here affect only the calling
//! thread, which is sufficient because helpers are single-threaded.

use std::{fs, io};

use rustix::process::{Gid, Uid};
use rustix::thread::{self, CapabilitySet};

/// The UID and GID of jailed processes, inside their user namespace.
pub(crate) const USER_ID: u32 = 1000;

/// Sets all UIDs and GIDs to `id`. Keeps the capabilities, which `setresuid` clears by default
/// when the previous UID was 0.
pub(crate) fn change_user(id: u32) -> rustix::io::Result<()> {
    let (user, group) = (Uid::from_raw(id), Gid::from_raw(id));
    let capabilities = thread::capabilities(None)?;
    thread::set_keep_capabilities(true)?;
    thread::set_thread_res_gid(group, group, group)?;
    thread::set_thread_res_uid(user, user, user)?;
    thread::set_capabilities(None, capabilities)
}

/// Removes every capability from the bounding set, so that `execve` cannot grant one.
pub(crate) fn clear_bounding_set() -> rustix::io::Result<()> {
    for bit in 0..u64::BITS {
        let capability = CapabilitySet::from_bits_retain(1 << bit);
        match thread::remove_capability_from_bounding_set(capability) {
            // `bit` is greater than this kernel's CAP_LAST_CAP.
            Err(rustix::io::Errno::INVAL) => break,
            result => result?,
        }
    }
    Ok(())
}

/// Maps [`USER_ID`] in the caller's new user namespace to `parent_id` in the parent namespace.
/// The caller must be dumpable and, on Linux, must have written `deny` to `/proc/self/setgroups`.
pub(crate) fn write_id_maps(parent_id: u32) -> io::Result<()> {
    let id_map = format!("{USER_ID} {parent_id} 1\n");
    fs::write("/proc/self/uid_map", &id_map)?;
    fs::write("/proc/self/gid_map", &id_map)
}
