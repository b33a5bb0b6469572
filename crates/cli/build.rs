//! Builds `libfabric.so.1` for the command to carry inside it, since `cargo install` installs only
//! executables and a package cannot depend on another's shared library.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn main() {
    let variable = |name: &str| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    let crates = Path::new(&variable("CARGO_MANIFEST_DIR")).join("..");
    let (out, target, profile) =
        (PathBuf::from(variable("OUT_DIR")), variable("TARGET"), variable("PROFILE"));
    // Every crate counts unless it is known not to, so that a new one cannot leave the library stale.
    let every =
        fs::read_dir(&crates).expect("the workspace is there").flatten().map(|entry| entry.file_name());
    let inputs = every.filter(|name| !["cli", "hostile", "sim"].iter().any(|other| name == other));
    for input in inputs.chain(["../Cargo.toml".into(), "../Cargo.lock".into()]) {
        println!("cargo:rerun-if-changed={}", crates.join(input).display());
    }

    // The outer build holds the lock on its own directory. This one is beside `OUT_DIR`, so that
    // builds, checks and tests share it.
    let directory = out.ancestors().nth(2).expect("OUT_DIR is two deep").join("libfabric");
    let status = Command::new(variable("CARGO"))
        .args(["build", "--quiet", "--package", "ripstop-ofi", "--target", &target])
        .args((profile == "release").then_some("--release"))
        .args(env::var_os("CARGO_FEATURE_STOCK").is_none().then_some("--no-default-features"))
        .arg("--target-dir")
        .arg(&directory)
        .current_dir(&crates)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env_remove("CARGO_BUILD_BUILD_DIR")
        .status()
        .expect("cargo runs");
    assert!(status.success(), "building the library failed");

    let library =
        fs::read(directory.join(&target).join(profile).join("libfabric.so")).expect("cargo made the library");
    let mut hasher = DefaultHasher::new();
    library.hash(&mut hasher);
    println!("cargo:rustc-env=LIBRARY_HASH={:016x}", hasher.finish());
    // For the tests that need an optimised library, and so must build one.
    println!("cargo:rustc-env=LIBRARY_TARGET={target}");
    fs::write(out.join("libfabric.so"), library).expect("OUT_DIR is writable");
}
