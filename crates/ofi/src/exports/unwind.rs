//! `_dl_find_object`, for the unwinder that is linked into the library. Taking glibc's would tie a build to 2.35
//! or later, and leave out hosts that have all else that it needs.

use std::ffi::{c_int, c_void};
use std::{ptr, slice};

use super::stubs::{entry, jump};

// Hidden, so that only our own unwinder calls it.
std::arch::global_asm!(
    ".pushsection .text",
    ".hidden _dl_find_object",
    entry!("_dl_find_object"),
    jump!(),
    ".popsection",
    target = sym find_object,
);

/// The start of glibc's `struct dl_find_object`, of which the unwinder reads only `eh_frame`.
#[repr(C)]
pub struct Found {
    flags_range_and_link_map: [usize; 4],
    eh_frame: usize,
}

/// Finds the unwinding tables of the loaded object that contains `address`. Returns 0, or -1 if there is none.
///
/// # Safety
/// `found` can be written.
pub unsafe extern "C" fn find_object(address: usize, found: *mut Found) -> c_int {
    let mut search = Search { address, eh_frame: None };
    // SAFETY: `visit` gets the `Search` that it expects, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), ptr::from_mut(&mut search).cast()) };
    let Some(eh_frame) = search.eh_frame else { return -1 };
    // SAFETY: the caller vouches for `found`.
    unsafe { found.write(Found { flags_range_and_link_map: [0; 4], eh_frame }) };
    0
}

struct Search {
    address: usize,
    eh_frame: Option<usize>,
}

unsafe extern "C" fn visit(object: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
    // SAFETY: the loader describes a loaded object, and `find_object` passed its own `Search`.
    let (object, search) = unsafe { (&*object, &mut *search.cast::<Search>()) };
    // SAFETY: a loaded object's program headers are mapped, and there are this many.
    let headers = unsafe { slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()) };
    let of_type = |kind| headers.iter().filter(move |header| header.p_type == kind);
    let start = |header: &libc::Elf64_Phdr| object.dlpi_addr.wrapping_add(header.p_vaddr) as usize;
    let contains =
        of_type(libc::PT_LOAD).any(|it| search.address.wrapping_sub(start(it)) < it.p_memsz as usize);
    if contains {
        search.eh_frame = of_type(libc::PT_GNU_EH_FRAME).next().map(start);
    }
    contains.into()
}
