//! Lists the kernel package's files for `embedded.rs`.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

const PYTHON_ENV: &str = "../../python-env";
const CHECKPOINT_LIBRARY: &str = "cellblock_kernel/checkpoint/libcellblock_checkpoint.so";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed={PYTHON_ENV}/cellblock_kernel");
    let mut files = Vec::new();
    list_files(Path::new("cellblock_kernel"), &mut files)?;
    files.sort();
    let entries: String = files
        .iter()
        .map(|file| {
            let source =
                format!(r#"concat!(env!("CARGO_MANIFEST_DIR"), "/{PYTHON_ENV}/", {file:?})"#);
            format!("({file:?}, include_bytes!({source})),\n")
        })
        .collect();
    let output = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let library = format!("({CHECKPOINT_LIBRARY:?}, cellblock_checkpoint::SHARED_LIBRARY)");
    fs::write(
        output.join("kernel_files.rs"),
        format!("&[\n{entries}{library}]"),
    )
}

fn list_files(directory: &Path, files: &mut Vec<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(Path::new(PYTHON_ENV).join(directory))? {
        let entry = entry?;
        let name = entry.file_name();
        if name == "__pycache__" || name.as_encoded_bytes().starts_with(b".") {
            continue;
        }
        if entry.file_type()?.is_dir() {
            list_files(&directory.join(name), files)?;
        } else {
            files.push(directory.join(name));
        }
    }
    Ok(())
}
