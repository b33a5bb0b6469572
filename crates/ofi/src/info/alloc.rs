//! `fi_info` in the C heap. Callers free and replace its parts themselves, so each is its own `malloc`.

use std::ffi::c_char;
use std::mem::offset_of;
use std::ptr;

use ripstop_abi::*;

use super::nic;
use crate::call::{self, array, read_prefix, text};

/// The sizes of the structures that have grown, at one symbol version.
#[derive(Clone, Copy)]
pub struct Layout {
    info: usize,
    tx: usize,
    ep: usize,
    domain: usize,
    fabric: usize,
}

impl Layout {
    pub const NEWEST: Layout = Layout::of(10);

    /// For symbols of version `FABRIC_1.<minor>`.
    pub const fn of(minor: u32) -> Layout {
        const fn until<T>(grown: bool, end: usize) -> usize {
            if grown { size_of::<T>() } else { end }
        }
        Layout {
            info: until::<fi_info>(minor >= 2, offset_of!(fi_info, nic)),
            tx: until::<fi_tx_attr>(minor >= 3, offset_of!(fi_tx_attr, tclass)),
            ep: match minor {
                0 => offset_of!(fi_ep_attr, auth_key_size),
                1..=9 => offset_of!(fi_ep_attr, xpu_ctx),
                _ => size_of::<fi_ep_attr>(),
            },
            fabric: until::<fi_fabric_attr>(minor >= 1, offset_of!(fi_fabric_attr, api_version)),
            domain: match minor {
                0 => offset_of!(fi_domain_attr, cntr_cnt),
                1..=2 => offset_of!(fi_domain_attr, tclass),
                3..=6 => offset_of!(fi_domain_attr, max_ep_auth_key),
                7 => offset_of!(fi_domain_attr, max_group_id),
                8 => offset_of!(fi_domain_attr, max_cntr_value),
                9 => offset_of!(fi_domain_attr, max_xpu_ctx_cnt),
                _ => size_of::<fi_domain_attr>(),
            },
        }
    }

    pub const fn has_nic(self) -> bool {
        self.info > offset_of!(fi_info, nic)
    }

    /// The least that a caller of this API version has, for calls that have no symbol version.
    pub const fn at_least(api_version: u32) -> Layout {
        Layout::of(if api_version >= version(1, 5) { 1 } else { 0 })
    }
}

/// One `fi_info` with its attributes, by value and at their newest sizes. A part that the caller did not
/// give is all zeros. Its strings, addresses and keys still belong to whoever it was read from.
#[derive(Clone, Copy)]
pub struct Parts {
    pub info: fi_info,
    pub tx: fi_tx_attr,
    pub rx: fi_rx_attr,
    pub ep: fi_ep_attr,
    pub domain: fi_domain_attr,
    pub fabric: fi_fabric_attr,
}

impl Parts {
    pub fn zeroed() -> Parts {
        // SAFETY: null is always allowed.
        unsafe { Parts::read(ptr::null(), Layout::NEWEST) }
    }

    /// # Safety
    /// `info` is null or valid, with at least that layout.
    pub unsafe fn read(info: *const fi_info, layout: Layout) -> Parts {
        // SAFETY: each part is null or at least as long as the layout says, and is all integers and pointers.
        unsafe {
            let info = read_prefix(info, layout.info);
            Parts {
                info,
                tx: read_prefix(info.tx_attr, layout.tx),
                rx: read_prefix(info.rx_attr, size_of::<fi_rx_attr>()),
                ep: read_prefix(info.ep_attr, layout.ep),
                domain: read_prefix(info.domain_attr, layout.domain),
                fabric: read_prefix(info.fabric_attr, layout.fabric),
            }
        }
    }

    /// A deep copy in the C heap.
    ///
    /// # Safety
    /// The strings, addresses, keys and `nic` that the parts point to are valid.
    pub unsafe fn allocate(mut self) -> *mut fi_info {
        // SAFETY: our caller promises that the strings, addresses and keys in the parts are null or valid.
        unsafe {
            let bytes = |start: *mut u8, len: usize| match start.is_null() || len == FI_AV_AUTH_KEY {
                true => ptr::null_mut(),
                false => allocate(array(start, len).unwrap_or_default()),
            };
            self.ep.auth_key = bytes(self.ep.auth_key, self.ep.auth_key_size);
            self.domain.auth_key = bytes(self.domain.auth_key, self.domain.auth_key_size);
            self.domain.name = duplicate_string(self.domain.name);
            self.fabric.name = duplicate_string(self.fabric.name);
            self.fabric.prov_name = duplicate_string(self.fabric.prov_name);
            allocate(&[fi_info {
                next: ptr::null_mut(),
                src_addr: bytes(self.info.src_addr.cast(), self.info.src_addrlen).cast(),
                dest_addr: bytes(self.info.dest_addr.cast(), self.info.dest_addrlen).cast(),
                tx_attr: allocate(&[self.tx]),
                rx_attr: allocate(&[self.rx]),
                ep_attr: allocate(&[self.ep]),
                domain_attr: allocate(&[self.domain]),
                fabric_attr: allocate(&[self.fabric]),
                nic: nic::duplicate(self.info.nic),
                ..self.info
            }])
        }
    }
}

/// A copy of `values` that the caller can `free`.
pub fn allocate<T: Copy>(values: &[T]) -> *mut T {
    // SAFETY: the block is as long as what is copied, and `malloc` aligns it for any C type.
    unsafe {
        let block = libc::malloc(size_of_val(values).max(1)).cast::<T>();
        if block.is_null() {
            std::alloc::handle_alloc_error(std::alloc::Layout::for_value(values));
        }
        ptr::copy_nonoverlapping(values.as_ptr(), block, values.len());
        block
    }
}

pub fn copy_string(text: &str) -> *mut c_char {
    allocate(&[text.as_bytes(), &[0]].concat()).cast()
}

/// # Safety
/// `start` is null or a C string.
pub unsafe fn duplicate_string(start: *const c_char) -> *mut c_char {
    // SAFETY: our caller promises that it is null or a C string.
    unsafe { text(start) }.map_or(ptr::null_mut(), |text| copy_string(&text))
}

pub unsafe extern "C" fn fi_dupinfo<const MINOR: u32>(info: *const fi_info) -> *mut fi_info {
    // SAFETY: `info` is null or a whole `fi_info` of this version.
    call::or(ptr::null_mut(), || unsafe { Parts::read(info, Layout::of(MINOR)).allocate() })
}

pub unsafe extern "C" fn fi_freeinfo<const MINOR: u32>(mut next: *mut fi_info) {
    while !next.is_null() {
        // SAFETY: the list is from `fi_getinfo` or `fi_dupinfo`, so every part is null or from `malloc`.
        unsafe {
            let Parts { info, ep, domain, fabric, .. } = Parts::read(next, Layout::of(MINOR));
            nic::close(info.nic);
            let blocks: [Opaque; 13] = [
                info.src_addr,
                info.dest_addr,
                ep.auth_key.cast(),
                domain.auth_key.cast(),
                domain.name.cast(),
                fabric.name.cast(),
                fabric.prov_name.cast(),
                info.tx_attr.cast(),
                info.rx_attr.cast(),
                info.ep_attr.cast(),
                info.domain_attr.cast(),
                info.fabric_attr.cast(),
                next.cast(),
            ];
            blocks.into_iter().for_each(|block| libc::free(block));
            next = info.next;
        }
    }
}

/// An `fi_info` of our own making, which is only read.
pub struct OwnedInfo(*mut fi_info);

// SAFETY: it and its parts are blocks of the C heap that nothing else refers to.
unsafe impl Send for OwnedInfo {}
// SAFETY: it is only read once it has been made.
unsafe impl Sync for OwnedInfo {}

impl OwnedInfo {
    /// # Safety
    /// As [`Parts::allocate`].
    pub unsafe fn copy_of(parts: Parts) -> Self {
        // SAFETY: our caller promises that what the parts point to is null or valid.
        OwnedInfo(unsafe { parts.allocate() })
    }

    pub fn parts(&self) -> Parts {
        // SAFETY: it is live, and was made at the newest sizes.
        unsafe { Parts::read(self.0, Layout::NEWEST) }
    }

    pub fn as_ptr(&self) -> *mut fi_info {
        self.0
    }
}

impl Drop for OwnedInfo {
    fn drop(&mut self) {
        // SAFETY: as in `parts`.
        unsafe { fi_freeinfo::<10>(self.0) };
    }
}
