//! Detects the package changes after which a kernel cannot be forked from the template.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use cellblock_environment::Environment;
use rustix::fs::{Dir, Mode, OFlags, ResolveFlags, openat2};

use super::LiveJail;
use crate::store::PACKAGE_OVERLAY;

/// Bounds the scan. A larger directory is assumed to override a package.
const MAX_ENTRY_COUNT: usize = 10_000;

/// Whether the session has replaced or removed a base package, or installed a `.pth` file.
pub(super) fn overrides_base_packages(live: &LiveJail, environment: &Environment) -> bool {
    let path = Path::new(PACKAGE_OVERLAY).join(&environment.site_packages);
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    let directory = openat2(
        live.jail.storage(),
        path,
        flags,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    );
    let entries = match directory.and_then(Dir::new) {
        Ok(entries) => entries,
        Err(error) => return error != rustix::io::Errno::NOENT,
    };
    let base = environment.virtualenv.join(&environment.site_packages);
    entries.flatten().enumerate().any(|(index, entry)| {
        let name = Path::new(OsStr::from_bytes(entry.file_name().to_bytes()));
        // Removing or replacing a package leaves an overlayfs whiteout for its `.dist-info`.
        let hides_base_package =
            || name.extension() == Some("dist-info".as_ref()) && base.join(name).exists();
        index > MAX_ENTRY_COUNT || name.extension() == Some("pth".as_ref()) || hides_base_package()
    })
}
