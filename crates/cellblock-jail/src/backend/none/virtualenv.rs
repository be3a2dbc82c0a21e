//! A per-jail virtualenv that is layered over the base one without an overlay mount.

use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;

/// A larger file in the base virtualenv's `bin` is treated as a binary, not a script.
const MAX_SCRIPT_BYTES: u64 = 64 * 1024;

/// Creates a virtualenv at `venv` whose `sys.path` has its own packages before those of `base`.
pub(super) fn create_layered_virtualenv(base: &Path, venv: &Path) -> io::Result<()> {
    fs::create_dir_all(venv.join("bin"))?;
    fs::copy(base.join("pyvenv.cfg"), venv.join("pyvenv.cfg"))?;
    for program in fs::read_dir(base.join("bin"))? {
        let program = program?;
        let (source, target) = (program.path(), venv.join("bin").join(program.file_name()));
        let metadata = program.metadata()?;
        if target.is_symlink() {
            // It may resolve to the interpreter of a previous jail's base virtualenv.
            fs::remove_file(&target)?;
        }
        if target.exists() {
            continue;
        } else if metadata.is_symlink() {
            symlink(fs::read_link(source)?, target)?;
        } else if metadata.is_file() && metadata.len() <= MAX_SCRIPT_BYTES {
            // A relocatable script runs the Python next to its resolved path, so it must be a copy.
            fs::copy(source, target)?;
        } else {
            symlink(source, target)?;
        }
    }
    for version in fs::read_dir(base.join("lib"))? {
        let packages = Path::new("lib")
            .join(version?.file_name())
            .join("site-packages");
        if base.join(&packages).is_dir() {
            // A JSON string is also a valid Python string literal.
            let path_literal = serde_json::to_string(&base.join(&packages))?;
            fs::create_dir_all(venv.join(&packages))?;
            let pth_line = format!("import site; site.addsitedir({path_literal})\n");
            fs::write(venv.join(&packages).join("_base_environment.pth"), pth_line)?;
        }
    }
    Ok(())
}
