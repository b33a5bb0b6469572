//! Builds the arithmetic of `long double`, a type that only the C compiler knows.

fn main() {
    const SOURCE: &str = "src/long_double.c";
    println!("cargo:rerun-if-changed={SOURCE}");
    let mut build = cc::Build::new();
    build.file(SOURCE);
    let macros = build.clone().flag("-dM").expand();
    let is_wide = String::from_utf8_lossy(&macros).contains("#define __SIZEOF_LONG_DOUBLE__ 16");
    println!("cargo:rustc-env=WIDE_LONG_DOUBLE={}", if is_wide { "1" } else { "" });
    build.compile("long_double");
    // Rust has no helpers for IBM's pairs of doubles, and the shared libgcc must stay the program's choice.
    if std::env::var("CARGO_CFG_TARGET_ARCH").is_ok_and(|arch| arch == "powerpc64") {
        println!("cargo:rustc-link-lib=static:-bundle=gcc");
    }
}
