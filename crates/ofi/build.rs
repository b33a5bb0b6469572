//! Links the library as `libfabric.so.1`, with libfabric's symbol versions.

use std::env;
use std::path::Path;
use std::process::Command;

fn main() {
    let variable = |name: &str| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    let map = Path::new(&variable("CARGO_MANIFEST_DIR")).join("versions.map");
    println!("cargo:rerun-if-changed=versions.map");

    // GNU ld refuses named versions beside the anonymous one that rustc passes, so use Rust's own lld.
    let sysroot =
        Command::new(variable("RUSTC")).args(["--print", "sysroot"]).output().expect("rustc runs").stdout;
    let sysroot = String::from_utf8(sysroot).expect("the sysroot's path is text");
    let arguments = [
        format!("-B{}/lib/rustlib/{}/bin/gcc-ld", sysroot.trim(), variable("HOST")),
        "-fuse-ld=lld".into(),
        format!("-Wl,--version-script={}", map.display()),
        "-Wl,-soname,libfabric.so.1".into(),
        // Our thread and our fork and exit handlers outlive a `dlclose`.
        "-Wl,-z,nodelete".into(),
        // We are loaded first, so the system's libgcc_s would shut out a newer one that the program brings.
        // The unwinder is all that Rust needs of it, and this copy's symbols are hidden.
        "-Wl,--push-state,--whole-archive,-l:libgcc_eh.a,--pop-state".into(),
    ];
    for argument in arguments {
        println!("cargo:rustc-cdylib-link-arg={argument}");
    }
}
