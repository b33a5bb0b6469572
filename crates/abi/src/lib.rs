//! The types and constants of libfabric's C interface, as of API 2.7, under their C names.
//!
//! libfabric's man pages say what each means. [`structures`] and [`constants`] describe them all, so
//! that a test can compare them with the real headers.

#![forbid(unsafe_code)]
#![allow(non_camel_case_types, missing_docs)]

/// The size and the fields of one C structure.
pub struct Structure {
    pub name: &'static str,
    pub size: usize,
    /// Each field's name, offset and size.
    pub fields: &'static [(&'static str, usize, usize)],
}

/// The names of a set of values or bits.
pub type Names = &'static [(&'static str, u64)];

macro_rules! structures {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type),* }
        )*

        pub(crate) const STRUCTURES: &[crate::Structure] = &[$(crate::Structure {
            name: stringify!($name),
            size: size_of::<$name>(),
            fields: &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>())),*],
        }),*];
    };
}

macro_rules! groups {
    ($($group:ident: $type:ty { $($name:ident = $value:expr),* $(,)? })*) => {
        $(
            $(pub const $name: $type = $value;)*
            pub const $group: Names = &[$((stringify!($name), $name as u64)),*];
        )*
        pub(crate) const GROUPS: &[Names] = &[$($group),*];
    };
}

mod attributes;
mod operations;
mod values;
pub mod verbs;

pub use attributes::*;
pub use operations::*;
pub use values::*;

/// Every structure.
pub fn structures() -> impl Iterator<Item = &'static Structure> {
    attributes::STRUCTURES.iter().chain(operations::STRUCTURES)
}

/// Every constant.
pub fn constants() -> impl Iterator<Item = (&'static str, u64)> {
    values::GROUPS.iter().flat_map(|group| group.iter().copied())
}

/// `FI_VERSION`.
pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}
