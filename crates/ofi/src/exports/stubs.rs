//! The assembly that stands between a symbol and its Rust function.

/// The start of a global function, whose name is in pieces.
macro_rules! entry {
    ($($name:expr),+) => {
        concat!(
            ".p2align 4\n",
            ".globl ", $($name,)+ "\n",
            ".type ", $($name,)+ ", %function\n",
            $($name,)+ ":\n",
            $crate::exports::stubs::prologue!($($name),+),
        )
    };
}

/// A caller in another object enters with its own TOC in r2 and our address in r12. One in this object has our TOC
/// already, and skips to the local entry.
#[cfg(target_arch = "powerpc64")]
macro_rules! prologue {
    ($($name:expr),+) => {
        concat!(
            "addis 2, 12, .TOC.-", $($name,)+ "@ha\n",
            "addi 2, 2, .TOC.-", $($name,)+ "@l\n",
            ".localentry ", $($name,)+ ", 8\n",
        )
    };
}

#[cfg(not(target_arch = "powerpc64"))]
macro_rules! prologue {
    ($($name:expr),+) => {
        ""
    };
}

#[cfg(target_arch = "x86_64")]
macro_rules! jump {
    () => {
        "jmp {target}"
    };
}

#[cfg(any(target_arch = "aarch64", target_arch = "powerpc64"))]
macro_rules! jump {
    () => {
        "b {target}"
    };
}

/// `@@` marks the version that new programs link to.
macro_rules! export {
    ($stub:ident: $($name:ident $at:literal $node:literal => $target:expr;)*) => {$(
        std::arch::global_asm!(
            ".pushsection .text",
            $crate::exports::stubs::entry!(stringify!($name), ".", $node),
            $stub!(),
            concat!(".symver ", stringify!($name), ".", $node, ", ", stringify!($name), $at, "FABRIC_", $node),
            ".popsection",
            target = sym $target,
        );
    )*};
}

pub(super) use {entry, export, jump, prologue};
