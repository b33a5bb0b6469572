//! `fid_nic` in the C heap. It is copied, printed and freed through its own table, since it may come from a
//! caller or from another libfabric, and ours may go to one.

use std::ffi::{CString, c_char, c_int};
use std::ptr;

use ripstop_abi::*;

use super::alloc::{allocate, duplicate_string};
use super::hardware::Hardware;
use crate::call::{self, Error, copy_text, int, read_prefix, text, unsupported, write};
use crate::diagnostics::tostr;
use crate::objects::handles::refuse;

/// `fi_ops`, in which others may leave any slot empty.
#[derive(Clone, Copy)]
#[repr(C)]
struct Table {
    size: usize,
    close: Option<unsafe extern "C" fn(*mut fid_nic) -> c_int>,
    bind: Option<extern "C" fn(*mut fid, *mut fid, u64) -> c_int>,
    control: Option<unsafe extern "C" fn(*mut fid_nic, c_int, Opaque) -> c_int>,
    ops_open: Option<Untyped>,
    tostr: Option<unsafe extern "C" fn(*const fid_nic, *mut c_char, usize) -> c_int>,
    ops_set: Option<Untyped>,
}

const _: () = assert!(size_of::<Table>() == size_of::<fi_ops>());

static OURS: Table = Table {
    size: size_of::<Table>(),
    close: Some(close_ours),
    bind: Some(refuse),
    control: Some(control_ours),
    ops_open: Some(unsupported),
    tostr: Some(print_ours),
    ops_set: Some(unsupported),
};

/// # Safety
/// `nic` is null or valid, and its table is null or as long as it says.
unsafe fn table(nic: *const fid_nic) -> Table {
    // SAFETY: a table begins with its size, no more than that is read, and zero is an empty slot.
    unsafe {
        let table = nic.as_ref().map_or(ptr::null(), |nic| nic.fid.ops.cast::<Table>());
        read_prefix(table, table.cast::<usize>().as_ref().map_or(0, |size| *size))
    }
}

/// Null if it cannot be copied.
///
/// # Safety
/// As [`table`].
pub unsafe fn duplicate(nic: *mut fid_nic) -> *mut fid_nic {
    let mut copy: *mut fid_nic = ptr::null_mut();
    // SAFETY: the function is the object's own, and `FI_DUP` writes one pointer.
    unsafe { table(nic).control.map(|control| control(nic, FI_DUP, (&raw mut copy).cast())) };
    copy
}

/// # Safety
/// As [`table`], and it is not used again.
pub unsafe fn close(nic: *mut fid_nic) {
    // SAFETY: the function is the object's own.
    unsafe { table(nic).close.map(|close| close(nic)) };
}

/// Its lines for `fi_tostr`, if it can print itself.
///
/// # Safety
/// As [`table`].
pub unsafe fn print(nic: *const fid_nic) -> Option<String> {
    let mut buffer = vec![0; 4096];
    // SAFETY: the function is the object's own, and the last byte, which it is not given, ends the text.
    unsafe {
        table(nic).tostr?(nic, buffer.as_mut_ptr(), buffer.len() - 1);
        text(buffer.as_ptr()).map(String::from)
    }
}

/// One of ours, with copies of the attributes. Callers read those unchecked, so all three are there.
///
/// # Safety
/// The strings are null or valid.
unsafe fn new(mut device: fi_device_attr, bus: fi_bus_attr, mut link: fi_link_attr) -> *mut fid_nic {
    for string in strings(&mut device, &mut link) {
        // SAFETY: our caller promises that it is null or a C string.
        *string = unsafe { duplicate_string(*string) };
    }
    allocate(&[fid_nic {
        fid: fid { fclass: FI_CLASS_NIC, context: ptr::null_mut(), ops: (&raw const OURS).cast() },
        device_attr: allocate(&[device]),
        bus_attr: allocate(&[bus]),
        link_attr: allocate(&[link]),
        prov_attr: ptr::null_mut(),
    }])
}

fn strings<'a>(device: &'a mut fi_device_attr, link: &'a mut fi_link_attr) -> [&'a mut *mut c_char; 8] {
    let fi_device_attr { name, device_id, device_version, vendor_id, driver, firmware } = device;
    [name, device_id, device_version, vendor_id, driver, firmware, &mut link.address, &mut link.network_type]
}

/// One that the caller has taken away is all zeros.
///
/// # Safety
/// Each is null or valid.
unsafe fn attributes(nic: &fid_nic) -> (fi_device_attr, fi_bus_attr, fi_link_attr) {
    // SAFETY: they have never grown, and are all integers and pointers.
    unsafe {
        (
            read_prefix(nic.device_attr, usize::MAX),
            read_prefix(nic.bus_attr, usize::MAX),
            read_prefix(nic.link_attr, usize::MAX),
        )
    }
}

unsafe extern "C" fn close_ours(nic: *mut fid_nic) -> c_int {
    // SAFETY: it has our table, so it and each of its parts is null or from `malloc`.
    unsafe {
        let (mut device, _, mut link) = attributes(&*nic);
        strings(&mut device, &mut link).into_iter().for_each(|string| libc::free(string.cast()));
        let fid_nic { device_attr, bus_attr, link_attr, .. } = *nic;
        let blocks: [Opaque; 4] = [device_attr.cast(), bus_attr.cast(), link_attr.cast(), nic.cast()];
        blocks.into_iter().for_each(|block| libc::free(block));
    }
    0
}

unsafe extern "C" fn control_ours(nic: *mut fid_nic, command: c_int, argument: Opaque) -> c_int {
    // SAFETY: it has our table, so its parts are null or valid, and `FI_DUP` takes the place of a pointer.
    int(|| unsafe {
        if command != FI_DUP {
            return Err(Error(FI_ENOSYS));
        }
        let (out, (device, bus, link)) = (call::non_null(argument)?, attributes(&*nic));
        write(out.cast(), new(device, bus, link))
    })
}

/// It adds to what the buffer holds.
unsafe extern "C" fn print_ours(nic: *const fid_nic, buffer: *mut c_char, len: usize) -> c_int {
    // SAFETY: it has our table, so its parts are null or valid, and the buffer has `len` bytes.
    int(|| unsafe {
        let (used, (device, bus, link)) = (libc::strnlen(call::non_null(buffer)?, len), attributes(&*nic));
        copy_text(tostr::nic(&device, &bus, &link).as_bytes(), buffer.add(used), len - used);
        Ok(())
    })
}

/// The original that entries get copies of.
pub struct Nic(*mut fid_nic);

impl Nic {
    pub fn new(hardware: &Hardware) -> Nic {
        let string = |text: &CString| text.as_ptr().cast_mut();
        let device = fi_device_attr {
            name: string(&hardware.name),
            device_id: string(&hardware.device_id),
            device_version: string(&hardware.device_version),
            vendor_id: string(&hardware.vendor_id),
            driver: string(&hardware.driver),
            firmware: string(&hardware.firmware),
        };
        let bus = fi_bus_attr {
            bus_type: if hardware.pci.is_some() { FI_BUS_PCI } else { FI_BUS_UNKNOWN },
            attr: hardware.pci.unwrap_or(fi_pci_attr {
                domain_id: 0,
                bus_id: 0,
                device_id: 0,
                function_id: 0,
            }),
        };
        let link = fi_link_attr {
            address: string(&hardware.address),
            mtu: hardware.mtu,
            speed: hardware.speed,
            // MPICH drops an entry whose link is down, though its endpoints would work within the host.
            state: if hardware.up { FI_LINK_UP } else { FI_LINK_UNKNOWN },
            network_type: string(&hardware.network_type),
        };
        // SAFETY: the strings are those of `hardware`.
        Nic(unsafe { new(device, bus, link) })
    }

    pub fn as_ptr(&self) -> *mut fid_nic {
        self.0
    }
}

impl Drop for Nic {
    fn drop(&mut self) {
        // SAFETY: it is ours, and only copies of it were given out.
        unsafe { close(self.0) };
    }
}
