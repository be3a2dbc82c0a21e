//! Builds this crate a second time, as the shared library that the server embeds.
//!
//! Cargo cannot yet depend on another target's artifact, so this runs a nested build with its own
//! target directory. The library is optimized in every profile, because it runs after each cell.

use std::env;
use std::path::Path;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=src");
    if env::var_os("CARGO_FEATURE_SHARED_LIBRARY").is_some() {
        return;
    }
    let get_variable = |name| env::var(name).expect("cargo sets it for a build script");
    let (output_directory, target) = (get_variable("OUT_DIR"), get_variable("TARGET"));
    let status = Command::new(get_variable("CARGO"))
        .args([
            "rustc",
            "--lib",
            "--crate-type=cdylib",
            "--features=shared-library",
            "--profile=checkpoint",
        ])
        .args(["--target", &target, "--target-dir", &output_directory])
        // Clippy checks this crate in the outer build, whose lock is on its own build directory.
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env("CARGO_BUILD_BUILD_DIR", &output_directory)
        .status()
        .expect("cargo is running, so it can be started");
    assert!(
        status.success(),
        "building the shared library failed with {status}"
    );
    let library = Path::new(&output_directory)
        .join(target)
        .join("checkpoint/libcellblock_checkpoint.so");
    println!("cargo::rustc-env=SHARED_LIBRARY_PATH={}", library.display());
}
