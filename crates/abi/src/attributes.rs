//! The plain data that calls take and give. Structures only ever grow at the end, so an older caller's
//! are shorter than these.

use std::ffi::{c_char, c_int, c_void};

use crate::{fid, fid_cntr, fid_domain, fid_ep, fid_fabric, fid_nic};

pub type fi_addr_t = u64;

structures! {
    iovec { iov_base: *mut c_void, iov_len: usize }
    fi_ioc { addr: *mut c_void, count: usize }
    fi_rma_iov { addr: u64, len: usize, key: u64 }
    fi_rma_ioc { addr: u64, count: usize, key: u64 }

    fi_info {
        next: *mut fi_info, caps: u64, mode: u64, addr_format: u32, src_addrlen: usize, dest_addrlen: usize,
        src_addr: *mut c_void, dest_addr: *mut c_void, handle: *mut fid, tx_attr: *mut fi_tx_attr,
        rx_attr: *mut fi_rx_attr, ep_attr: *mut fi_ep_attr, domain_attr: *mut fi_domain_attr,
        fabric_attr: *mut fi_fabric_attr, nic: *mut fid_nic,
    }
    fi_tx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64, inject_size: usize, size: usize,
        iov_limit: usize, rma_iov_limit: usize, tclass: u32,
    }
    fi_rx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64, total_buffered_recv: usize,
        size: usize, iov_limit: usize,
    }
    fi_ep_attr {
        r#type: u32, protocol: u32, protocol_version: u32, max_msg_size: usize, msg_prefix_size: usize,
        max_order_raw_size: usize, max_order_war_size: usize, max_order_waw_size: usize, mem_tag_format: u64,
        tx_ctx_cnt: usize, rx_ctx_cnt: usize, auth_key_size: usize, auth_key: *mut u8, xpu_ctx: *mut fid,
    }
    fi_domain_attr {
        domain: *mut fid_domain, name: *mut c_char, threading: u32, control_progress: u32, data_progress: u32,
        resource_mgmt: u32, av_type: u32, mr_mode: c_int, mr_key_size: usize, cq_data_size: usize,
        cq_cnt: usize, ep_cnt: usize, tx_ctx_cnt: usize, rx_ctx_cnt: usize, max_ep_tx_ctx: usize,
        max_ep_rx_ctx: usize, max_ep_stx_ctx: usize, max_ep_srx_ctx: usize, cntr_cnt: usize,
        mr_iov_limit: usize, caps: u64, mode: u64, auth_key: *mut u8, auth_key_size: usize,
        max_err_data: usize, mr_cnt: usize, tclass: u32, max_ep_auth_key: usize, max_group_id: u32,
        max_cntr_value: u64, max_err_cntr_value: u64, max_xpu_ctx_cnt: usize,
    }
    fi_fabric_attr {
        fabric: *mut fid_fabric, name: *mut c_char, prov_name: *mut c_char, prov_version: u32, api_version: u32,
    }

    fi_device_attr {
        name: *mut c_char, device_id: *mut c_char, device_version: *mut c_char, vendor_id: *mut c_char,
        driver: *mut c_char, firmware: *mut c_char,
    }
    fi_pci_attr { domain_id: u16, bus_id: u8, device_id: u8, function_id: u8 }
    fi_bus_attr { bus_type: u32, attr: fi_pci_attr }
    fi_link_attr { address: *mut c_char, mtu: usize, speed: usize, state: u32, network_type: *mut c_char }

    fi_av_attr {
        r#type: u32, rx_ctx_bits: c_int, count: usize, ep_per_node: usize, name: *const c_char,
        map_addr: *mut c_void, flags: u64,
    }
    fi_cq_attr {
        size: usize, flags: u64, format: u32, wait_obj: u32, signaling_vector: c_int, wait_cond: u32,
        wait_set: *mut fid, xpu_ctx: *mut fid,
    }
    fi_cntr_attr { events: u32, wait_obj: u32, wait_set: *mut fid, flags: u64, xpu_ctx: *mut fid }
    fi_wait_attr { wait_obj: u32, flags: u64 }
    fi_wait_pollfd { change_index: u64, nfds: usize, fd: *mut c_void }
    fi_poll_attr { flags: u64 }
    fi_alias { fid: *mut *mut fid, flags: u64 }
    fi_eq_attr { size: usize, flags: u64, wait_obj: u32, signaling_vector: c_int, wait_set: *mut fid }
    fi_mr_attr {
        mr_iov: *const iovec, iov_count: usize, access: u64, offset: u64, requested_key: u64,
        context: *mut c_void, auth_key_size: usize, auth_key: *mut u8, iface: u32, device: u64,
        hmem_data: *mut c_void, page_size: usize, base_mr: *const fid, sub_mr_cnt: usize,
    }
    fi_mr_raw_attr { flags: u64, base_addr: *mut u64, raw_key: *mut u8, key_size: *mut usize }
    fi_mr_map_raw { flags: u64, base_addr: u64, raw_key: *mut u8, key_size: usize, key: *mut u64 }
    fi_atomic_attr { count: usize, size: usize }
    fi_param { name: *const c_char, r#type: u32, help_string: *const c_char, value: *const c_char }

    fi_msg {
        msg_iov: *const iovec, desc: *mut *mut c_void, iov_count: usize, addr: fi_addr_t, context: *mut c_void,
        data: u64,
    }
    fi_msg_tagged {
        msg_iov: *const iovec, desc: *mut *mut c_void, iov_count: usize, addr: fi_addr_t, tag: u64, ignore: u64,
        context: *mut c_void, data: u64,
    }
    fi_msg_rma {
        msg_iov: *const iovec, desc: *mut *mut c_void, iov_count: usize, addr: fi_addr_t,
        rma_iov: *const fi_rma_iov, rma_iov_count: usize, context: *mut c_void, data: u64,
    }
    fi_msg_atomic {
        msg_iov: *const fi_ioc, desc: *mut *mut c_void, iov_count: usize, addr: fi_addr_t,
        rma_iov: *const fi_rma_ioc, rma_iov_count: usize, datatype: u32, op: u32, context: *mut c_void,
        data: u64,
    }
    fi_msg_fetch { msg_iov: *mut fi_ioc, desc: *mut *mut c_void, iov_count: usize }
    fi_msg_compare { msg_iov: *const fi_ioc, desc: *mut *mut c_void, iov_count: usize }

    fi_trigger_threshold { cntr: *mut fid_cntr, threshold: usize }
    // The trigger is a union, which starts with an `fi_trigger_threshold`.
    fi_triggered_context { event_type: u32, trigger: [usize; 3] }
    fi_deferred_work {
        context: [usize; 8], threshold: u64, triggering_cntr: *mut fid_cntr, completion_cntr: *mut fid_cntr,
        op_type: u32, op: *mut c_void,
    }
    fi_op_msg { ep: *mut fid_ep, msg: fi_msg, flags: u64 }
    fi_op_tagged { ep: *mut fid_ep, msg: fi_msg_tagged, flags: u64 }
    fi_op_rma { ep: *mut fid_ep, msg: fi_msg_rma, flags: u64 }
    fi_op_atomic { ep: *mut fid_ep, msg: fi_msg_atomic, flags: u64 }
    fi_op_fetch_atomic { ep: *mut fid_ep, msg: fi_msg_atomic, fetch: fi_msg_fetch, flags: u64 }
    fi_op_compare_atomic {
        ep: *mut fid_ep, msg: fi_msg_atomic, fetch: fi_msg_fetch, compare: fi_msg_compare, flags: u64,
    }
    fi_op_cntr { cntr: *mut fid_cntr, value: u64 }

    fi_cq_entry { op_context: *mut c_void }
    fi_cq_msg_entry { op_context: *mut c_void, flags: u64, len: usize }
    fi_cq_data_entry { op_context: *mut c_void, flags: u64, len: usize, buf: *mut c_void, data: u64 }
    fi_cq_tagged_entry { op_context: *mut c_void, flags: u64, len: usize, buf: *mut c_void, data: u64, tag: u64 }
    fi_cq_err_entry {
        op_context: *mut c_void, flags: u64, len: usize, buf: *mut c_void, data: u64, tag: u64, olen: usize,
        err: c_int, prov_errno: c_int, err_data: *mut c_void, err_data_size: usize, src_addr: fi_addr_t,
    }
    fi_eq_entry { fid: *mut fid, context: *mut c_void, data: u64 }
    fi_eq_cm_entry { fid: *mut fid, info: *mut fi_info }
    fi_eq_err_entry {
        fid: *mut fid, context: *mut c_void, data: u64, err: c_int, prov_errno: c_int, err_data: *mut c_void,
        err_data_size: usize,
    }
}
