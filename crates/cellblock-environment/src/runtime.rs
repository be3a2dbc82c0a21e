//! Unpacks the runtime: the kernel's Python package and the fonts.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::command;
use crate::embedded::{FONTS, Files, KERNEL};
use crate::error::{Result, map_cache_error};
use crate::interpreter::Interpreter;
use crate::store::{self, Entry};

/// An empty settings file. Without one, matplotlib searches its configuration directory, which must
/// be writable.
pub(crate) const MATPLOTLIB_SETTINGS: &str = "matplotlibrc";

/// A font's header contains a checksum of each table, so hashing this prefix identifies the font.
const FONT_HEADER_BYTES: usize = 8192;

pub(crate) fn get_or_unpack(cache: &Path, interpreter: &Interpreter) -> Result<Entry> {
    let fonts_key = compute_content_key(FONTS, FONT_HEADER_BYTES);
    let kernel_key = compute_content_key(KERNEL, usize::MAX);
    let key = store::compute_key([&kernel_key, &fonts_key, &interpreter.version()]);
    store::get_or_build(&cache.join("runtimes"), &key, |directory| {
        unpack_files(KERNEL, directory)?;
        store::write_file(&directory.join(MATPLOTLIB_SETTINGS), "")?;
        command::run_step(
            Command::new(&interpreter.executable)
                .args(["-I", "-S", "-m", "compileall", "-q"])
                .arg(directory),
            "compile the kernel's package",
            "check that the Python installation is complete",
        )?;
        let fonts = store::get_or_build(&cache.join("fonts"), &fonts_key, |target| {
            unpack_files(FONTS, target)
        })?;
        link_fonts(&fonts.path, &directory.join("fonts"))?;
        store::set_shared_permissions(directory, None)
    })
}

fn compute_content_key(files: Files, max_bytes_per_file: usize) -> String {
    store::compute_key(files.iter().flat_map(|(name, contents)| {
        [
            name.as_bytes(),
            &contents[..contents.len().min(max_bytes_per_file)],
        ]
    }))
}

fn unpack_files(files: Files, directory: &Path) -> Result<()> {
    files
        .iter()
        .try_for_each(|(name, contents)| store::write_file(&directory.join(name), contents))
}

/// Uses hard links, or copies if `link` fails. A symlink would dangle, because a jail mounts only
/// the runtime's own directory of the cache.
fn link_fonts(source: &Path, target: &Path) -> Result<()> {
    fs::create_dir(target).map_err(map_cache_error("create", target))?;
    FONTS.iter().try_for_each(|(name, contents)| {
        let link = target.join(name);
        fs::hard_link(source.join(name), &link).or_else(|_| store::write_file(&link, contents))
    })
}
