//! `fi_tostr`: values by their C names, and structures as indented `field: value` lines.

use std::cell::RefCell;
use std::ffi::{c_char, c_int};
use std::fmt::{Display, Write};
use std::ptr;

use ripstop_abi::*;

use crate::address::Format;
use crate::call::{self, array, copy_text, read_prefix, text};
use crate::info::alloc::{Layout, Parts};
use crate::info::{self, API_VERSION, providers};

/// The name of a value, or its number if it has none.
pub fn name(value: u32, names: Names) -> String {
    names
        .iter()
        .find(|entry| entry.1 == u64::from(value))
        .map_or_else(|| value.to_string(), |entry| entry.0.into())
}

/// The names of a set of bits. Where tables share a bit, the last one names it.
pub fn bits(value: u64, tables: &[Names]) -> String {
    let named = |bit: u64| {
        let entry = tables.iter().rev().flat_map(|names| names.iter()).find(|entry| entry.1 == bit);
        entry.map_or_else(|| format!("{bit:#x}"), |entry| entry.0.into())
    };
    (0..64).map(|shift| 1 << shift).filter(|bit| value & bit != 0).map(named).collect::<Vec<_>>().join(", ")
}

pub fn protocol(value: u32) -> String {
    if value == providers::PROTOCOL { "ripstop".into() } else { name(value, PROTOCOLS) }
}

const FLAGS: &[Names] = &[CAPABILITIES, OPERATION_FLAGS];

#[derive(Default)]
struct Lines {
    text: String,
    depth: usize,
}

/// Prints fields of a structure, each as it is or through a function.
macro_rules! fields {
    ($lines:ident, $title:literal, $value:expr => $($field:ident $(: $show:expr)?),* $(,)?) => {{
        $lines.open($title);
        $($lines.field(stringify!($field).trim_start_matches("r#"), fields!(@show $value.$field $(, $show)?));)*
        $lines.depth -= 1;
    }};
    (@show $value:expr) => { $value };
    (@show $value:expr, $show:expr) => { ($show)($value) };
}

fn set(tables: &[Names]) -> impl Fn(u64) -> String {
    move |value| format!("[ {} ]", bits(value, tables))
}

fn choice(names: Names) -> impl Fn(u32) -> String {
    move |value| name(value, names)
}

fn hex(value: u64) -> String {
    format!("{value:#018x}")
}

fn pointer<T>(value: *mut T) -> String {
    format!("{value:p}")
}

fn dotted(version: u32) -> String {
    format!("{}.{}", version >> 16, version & 0xffff)
}

impl Lines {
    fn field(&mut self, name: &str, value: impl Display) {
        let _ = writeln!(self.text, "{:indent$}{name}: {value}", "", indent = 4 * self.depth);
    }

    fn open(&mut self, title: &str) {
        let _ = writeln!(self.text, "{:indent$}{title}:", "", indent = 4 * self.depth);
        self.depth += 1;
    }

    fn tx(&mut self, attr: &fi_tx_attr) {
        fields!(self, "fi_tx_attr", attr => caps: set(&[CAPABILITIES]), mode: set(&[MODES]), op_flags: set(FLAGS),
            msg_order: set(&[ORDERS]), inject_size, size, iov_limit, rma_iov_limit);
    }

    fn rx(&mut self, attr: &fi_rx_attr) {
        fields!(self, "fi_rx_attr", attr => caps: set(&[CAPABILITIES]), mode: set(&[MODES]), op_flags: set(FLAGS),
            msg_order: set(&[ORDERS]), size, iov_limit);
    }

    fn ep(&mut self, attr: &fi_ep_attr) {
        fields!(self, "fi_ep_attr", attr => r#type: choice(ENDPOINT_TYPES), protocol: protocol, protocol_version,
            max_msg_size, msg_prefix_size, max_order_raw_size, max_order_war_size, max_order_waw_size,
            mem_tag_format: hex, tx_ctx_cnt, rx_ctx_cnt, auth_key_size);
    }

    unsafe fn domain(&mut self, attr: &fi_domain_attr) {
        // SAFETY: a domain's name is null or a C string.
        let string = |name| unsafe { text(name) }.unwrap_or("(null)".into());
        fields!(self, "fi_domain_attr", attr => domain: pointer, name: string, threading: choice(THREADING_MODELS),
            control_progress: choice(PROGRESS_MODELS), data_progress: choice(PROGRESS_MODELS),
            resource_mgmt: choice(RESOURCE_MODELS), av_type: choice(AV_TYPES),
            mr_mode: |mode: c_int| set(&[MR_MODES])(mode as u64), mr_key_size, cq_data_size, cq_cnt, ep_cnt,
            tx_ctx_cnt, rx_ctx_cnt, max_ep_tx_ctx, max_ep_rx_ctx, max_ep_stx_ctx, max_ep_srx_ctx, cntr_cnt,
            mr_iov_limit, caps: set(&[CAPABILITIES]), mode: set(&[MODES]), auth_key_size, max_err_data, mr_cnt);
    }

    unsafe fn fabric(&mut self, attr: &fi_fabric_attr) {
        // SAFETY: a fabric's names are null or C strings.
        let string = |name| unsafe { text(name) }.unwrap_or("(null)".into());
        fields!(self, "fi_fabric_attr", attr => name: string, prov_name: string, prov_version: dotted,
            api_version: dotted);
    }

    unsafe fn info(&mut self, parts: &Parts) {
        let info = &parts.info;
        let address = |start: Opaque, len| {
            if start.is_null() {
                return "(null)".into();
            }
            // SAFETY: an address in an `fi_info` is null or as long as it says.
            let bytes = unsafe { array(start.cast::<u8>(), len) }.unwrap_or_default();
            let described =
                Format::of(info.addr_format).and_then(|format| Some(format.describe(format.decode(bytes)?)));
            described.unwrap_or_else(|| format!("{bytes:02x?}"))
        };
        fields!(self, "fi_info", info => caps: set(&[CAPABILITIES]), mode: set(&[MODES]),
            addr_format: choice(ADDRESS_FORMATS), src_addrlen, dest_addrlen,
            src_addr: |start| address(start, info.src_addrlen), dest_addr: |start| address(start, info.dest_addrlen),
            handle: pointer);
        self.depth += 1;
        self.tx(&parts.tx);
        self.rx(&parts.rx);
        self.ep(&parts.ep);
        // SAFETY: the names in an `fi_info` are null or C strings.
        unsafe {
            self.domain(&parts.domain);
            self.fabric(&parts.fabric);
        }
        // SAFETY: the `nic` of an `fi_info` is null or valid.
        match unsafe { info::nic::print(info.nic) } {
            Some(text) => self.text += &text,
            None if info.nic.is_null() => self.field("nic", "(nil)"),
            None => self.field("nic", pointer(info.nic)),
        }
    }
}

/// Indented as a part of an `fi_info`.
///
/// # Safety
/// The strings are null or valid.
pub unsafe fn nic(device: &fi_device_attr, bus: &fi_bus_attr, link: &fi_link_attr) -> String {
    // SAFETY: our caller promises that each is null or a C string.
    let string = |start| unsafe { text(start) }.unwrap_or("(null)".into());
    let mut lines = Lines { depth: 1, ..Lines::default() };
    lines.open("nic");
    fields!(lines, "fi_device_attr", device => name: string, device_id: string, device_version: string,
        vendor_id: string, driver: string, firmware: string);
    fields!(lines, "fi_bus_attr", bus => bus_type: choice(BUS_TYPES));
    if bus.bus_type == FI_BUS_PCI {
        lines.depth += 1;
        fields!(lines, "fi_pci_attr", bus.attr => domain_id, bus_id, device_id, function_id);
        lines.depth -= 1;
    }
    fields!(lines, "fi_link_attr", link => address: string, mtu, speed, state: choice(LINK_STATES),
        network_type: string);
    lines.text
}

/// This call has no version to tell how long the caller's structures are, so only the fields of API 1.5
/// are read, and the `nic` of an `fi_info` that was made for an API that has one.
unsafe fn describe(data: In, kind: u32) -> Option<String> {
    use std::mem::offset_of;
    if kind == FI_TYPE_VERSION {
        return Some(format!("{}.0 (ripstop {})", dotted(API_VERSION), env!("CARGO_PKG_VERSION")));
    } else if data.is_null() {
        return None;
    }
    let mut lines = Lines::default();
    // SAFETY: `fi_tostr`'s caller passes data of the type that `kind` names.
    unsafe {
        let of = |names| Some(name(data.cast::<u32>().read(), names));
        let all = |tables| Some(bits(data.cast::<u64>().read(), tables));
        match kind {
            FI_TYPE_INFO => {
                let has_nic = Parts::read(data.cast(), Layout::of(1)).fabric.api_version >= version(1, 7);
                lines.info(&Parts::read(data.cast(), Layout::of(if has_nic { 2 } else { 1 })))
            }
            FI_TYPE_TX_ATTR => lines.tx(&read_prefix(data.cast(), offset_of!(fi_tx_attr, tclass))),
            FI_TYPE_RX_ATTR => lines.rx(&*data.cast()),
            FI_TYPE_EP_ATTR => lines.ep(&*data.cast()),
            FI_TYPE_DOMAIN_ATTR => {
                lines.domain(&read_prefix(data.cast(), offset_of!(fi_domain_attr, tclass)))
            }
            FI_TYPE_FABRIC_ATTR => lines.fabric(&*data.cast()),
            FI_TYPE_AV_ATTR => {
                fields!(lines, "fi_av_attr", (*data.cast::<fi_av_attr>()) => r#type: choice(AV_TYPES),
                rx_ctx_bits, count, ep_per_node, flags: hex)
            }
            FI_TYPE_CQ_ATTR => {
                fields!(lines, "fi_cq_attr", (*data.cast::<fi_cq_attr>()) => size, flags: set(FLAGS),
                format: choice(CQ_FORMATS), wait_obj: choice(WAIT_OBJECTS), signaling_vector,
                wait_cond: choice(WAIT_CONDITIONS))
            }
            FI_TYPE_CNTR_ATTR => fields!(lines, "fi_cntr_attr", (*data.cast::<fi_cntr_attr>()) =>
                events: choice(COUNTER_EVENTS), wait_obj: choice(WAIT_OBJECTS), flags: hex),
            FI_TYPE_MR_ATTR => fields!(lines, "fi_mr_attr", (*data.cast::<fi_mr_attr>()) => iov_count,
                access: set(&[CAPABILITIES]), offset, requested_key, context: pointer, auth_key_size),
            FI_TYPE_CQ_ERR_ENTRY => fields!(lines, "fi_cq_err_entry", (*data.cast::<fi_cq_err_entry>()) =>
                op_context: pointer, flags: set(FLAGS), len, buf: pointer, data, tag: hex, olen,
                err: |number: c_int| name(number as u32, ERRORS), prov_errno),
            FI_TYPE_FID if (*data.cast::<fid>()).fclass == FI_CLASS_NIC => {
                return info::nic::print(data.cast()).or_else(|| Some(format!("{data:p}")));
            }
            FI_TYPE_FID => return Some(name((*data.cast::<fid>()).fclass as u32, CLASSES)),
            FI_TYPE_PROTOCOL => return Some(protocol(data.cast::<u32>().read())),
            FI_TYPE_MR_MODE => return Some(bits(data.cast::<u32>().read().into(), &[MR_MODES])),
            FI_TYPE_CAPS => return all(&[CAPABILITIES]),
            FI_TYPE_OP_FLAGS | FI_TYPE_CQ_EVENT_FLAGS => return all(FLAGS),
            FI_TYPE_MSG_ORDER => return all(&[ORDERS]),
            FI_TYPE_MODE => return all(&[MODES]),
            FI_TYPE_EP_TYPE => return of(ENDPOINT_TYPES),
            FI_TYPE_ADDR_FORMAT => return of(ADDRESS_FORMATS),
            FI_TYPE_THREADING => return of(THREADING_MODELS),
            FI_TYPE_PROGRESS => return of(PROGRESS_MODELS),
            FI_TYPE_AV_TYPE => return of(AV_TYPES),
            FI_TYPE_ATOMIC_TYPE => return of(DATATYPES),
            FI_TYPE_ATOMIC_OP => return of(ATOMIC_OPERATIONS),
            FI_TYPE_EQ_EVENT => return of(EVENTS),
            FI_TYPE_OP_TYPE => return of(TRIGGERED_OPERATIONS),
            FI_TYPE_COLLECTIVE_OP => return of(COLLECTIVES),
            FI_TYPE_HMEM_IFACE => return of(MEMORY_KINDS),
            FI_TYPE_CQ_FORMAT => return of(CQ_FORMATS),
            FI_TYPE_LOG_LEVEL => return of(LOG_LEVELS),
            FI_TYPE_LOG_SUBSYS => return of(LOG_SUBSYSTEMS),
            FI_TYPE_CQ_WAIT_COND => return of(WAIT_CONDITIONS),
            FI_TYPE_WAIT_OBJ => return of(WAIT_OBJECTS),
            _ => return Some("Unknown type".into()),
        }
    }
    Some(lines.text)
}

pub unsafe extern "C" fn fi_tostr_r(buffer: *mut c_char, len: usize, data: In, kind: u32) -> *mut c_char {
    // SAFETY: `data` is of the type that `kind` names, and the buffer has `len` bytes.
    call::or(ptr::null_mut(), || unsafe {
        let Some(text) = describe(data, kind).filter(|_| len > 0) else { return ptr::null_mut() };
        copy_text(text.as_bytes(), buffer, len);
        buffer
    })
}

/// The text lasts until this thread's next call.
pub unsafe extern "C" fn fi_tostr(data: In, kind: u32) -> *mut c_char {
    const LEN: usize = 8 << 10;
    thread_local! {
        static BUFFER: RefCell<Box<[c_char]>> = RefCell::new(vec![0; LEN].into());
    }
    // SAFETY: `data` is of the type that `kind` names, and the buffer has `LEN` bytes.
    let print = |buffer: &RefCell<Box<[c_char]>>| unsafe {
        fi_tostr_r(buffer.borrow_mut().as_mut_ptr(), LEN, data, kind)
    };
    BUFFER.try_with(print).unwrap_or(c"".as_ptr().cast_mut())
}
