//! The part of libibverbs' C interface that ripstop uses. A structure that ends in `_rest` is longer in C,
//! and is only ever made by the library.

use std::ffi::{c_char, c_int, c_void};

use crate::Names;

/// The `rdma` member of a work request's `wr`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct wr_rdma {
    pub remote_addr: u64,
    pub rkey: u32,
    pub _rest: [u32; 5],
}

/// A work request's `bind_mw`, and the `ibv_mw_bind_info` in it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct wr_bind_mw {
    pub mw: *mut ibv_mw,
    pub rkey: u32,
    pub bind_info: ibv_mw_bind_info,
}

pub enum ibv_pd {}
pub enum ibv_cq {}
pub enum ibv_srq {}

macro_rules! call {
    ($($argument:ty),* => $result:ty) => { Option<unsafe extern "C" fn($($argument),*) -> $result> };
}

/// The members of a `verbs_context` that lie before its `ibv_context`. Later ones are added at the front.
#[repr(C)]
pub struct verbs_context {
    pub advise_mr: call!(*mut ibv_pd, c_int, u32, *mut ibv_sge, u32 => c_int),
    _0: [usize; 25],
    pub query_device_ex: call!(*mut ibv_context, *const c_void, *mut ibv_device_attr_ex, usize => c_int),
    _1: [usize; 11],
    /// Of all the members that this library has, with the `ibv_context`.
    pub sz: usize,
}

structures! {
    ibv_device { _ops: [usize; 2], node_type: c_int, transport_type: c_int, name: [c_char; 64], _rest: () }
    ibv_context {
        device: *mut ibv_device, ops: ibv_context_ops, cmd_fd: c_int, async_fd: c_int, _0: [u64; 6],
        abi_compat: usize,
    }
    ibv_context_ops {
        _0: [usize; 7],
        alloc_mw: call!(*mut ibv_pd, c_int => *mut ibv_mw),
        _1: usize,
        dealloc_mw: call!(*mut ibv_mw => c_int),
        _2: usize,
        poll_cq: call!(*mut ibv_cq, c_int, *mut ibv_wc => c_int),
        req_notify_cq: call!(*mut ibv_cq, c_int => c_int),
        _3: [usize; 7],
        post_srq_recv: call!(*mut ibv_srq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr => c_int),
        _4: [usize; 4],
        post_send: call!(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr => c_int),
        post_recv: call!(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr => c_int),
        _5: [usize; 5],
    }
    ibv_device_attr {
        _0: [u64; 13], _1: u32, max_qp: c_int, max_qp_wr: c_int, device_cap_flags: u32, _2: [c_int; 3],
        max_cqe: c_int, _3: [c_int; 2], max_qp_rd_atom: c_int, _4: [c_int; 2], max_qp_init_rd_atom: c_int,
        _5: [c_int; 13], max_srq: c_int, max_srq_wr: c_int, _6: [c_int; 3],
    }
    ibv_device_attr_ex { orig_attr: ibv_device_attr, comp_mask: u32, odp_caps: ibv_odp_caps, _rest: () }
    ibv_odp_caps { general_caps: u64, per_transport_caps: [u32; 3] }
    ibv_port_attr {
        state: c_int, max_mtu: c_int, active_mtu: c_int, gid_tbl_len: c_int, port_cap_flags: u32, max_msg_sz: u32,
        _0: [u32; 2], pkey_tbl_len: u16, lid: u16, _1: [u8; 16],
    }
    ibv_comp_channel { context: *mut ibv_context, fd: c_int, _rest: () }
    ibv_async_event { element: *mut c_void, event_type: c_int }
    ibv_mr { _0: [usize; 4], handle: u32, lkey: u32, rkey: u32 }
    ibv_mw { _0: [usize; 2], rkey: u32, _rest: () }
    ibv_mw_bind_info { mr: *mut ibv_mr, addr: u64, length: u64, mw_access_flags: u32 }
    ibv_qp { _0: [usize; 6], handle: u32, qp_num: u32, _rest: () }
    ibv_srq_attr { max_wr: u32, max_sge: u32, srq_limit: u32 }
    ibv_srq_init_attr { srq_context: *mut c_void, attr: ibv_srq_attr }
    ibv_qp_cap { max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32 }
    ibv_qp_init_attr {
        qp_context: *mut c_void, send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq, srq: *mut ibv_srq, cap: ibv_qp_cap,
        qp_type: c_int, sq_sig_all: c_int,
    }
    ibv_global_route { dgid: [u64; 2], flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8 }
    ibv_ah_attr {
        grh: ibv_global_route, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8, port_num: u8,
    }
    ibv_qp_attr {
        qp_state: c_int, cur_qp_state: c_int, path_mtu: c_int, path_mig_state: c_int, qkey: u32, rq_psn: u32,
        sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32, cap: ibv_qp_cap, ah_attr: ibv_ah_attr,
        alt_ah_attr: ibv_ah_attr, pkey_index: u16, alt_pkey_index: u16, en_sqd_async_notify: u8, sq_draining: u8,
        max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8,
        rnr_retry: u8, alt_port_num: u8, alt_timeout: u8, rate_limit: u32,
    }
    ibv_sge { addr: u64, length: u32, lkey: u32 }
    ibv_recv_wr { wr_id: u64, next: *mut ibv_recv_wr, sg_list: *mut ibv_sge, num_sge: c_int }
    ibv_send_wr {
        wr_id: u64, next: *mut ibv_send_wr, sg_list: *mut ibv_sge, num_sge: c_int, opcode: u32, send_flags: u32,
        invalidate_rkey: u32, wr: wr_rdma, _0: u64, bind_mw: wr_bind_mw,
    }
    ibv_wc {
        wr_id: u64, status: c_int, opcode: c_int, vendor_err: u32, byte_len: u32, imm_data: u32, qp_num: u32,
        _0: [u32; 4],
    }
}

groups! {
    KINDS: c_int { IBV_QPT_RC = 2, IBV_WC_SUCCESS = 0, IBV_PORT_ACTIVE = 4, IBV_MW_TYPE_2 = 2 }
    FORK: c_int { IBV_FORK_UNNEEDED = 2 }
    CAPABILITIES: u32 { IBV_DEVICE_MEM_WINDOW_TYPE_2B = 1 << 24 }
    STATES: c_int { IBV_QPS_INIT = 1, IBV_QPS_RTR = 2, IBV_QPS_RTS = 3, IBV_QPS_ERR = 6 }
    ATTRIBUTES: c_int {
        IBV_QP_STATE = 1 << 0, IBV_QP_ACCESS_FLAGS = 1 << 3, IBV_QP_PKEY_INDEX = 1 << 4, IBV_QP_PORT = 1 << 5,
        IBV_QP_AV = 1 << 7, IBV_QP_PATH_MTU = 1 << 8, IBV_QP_TIMEOUT = 1 << 9, IBV_QP_RETRY_CNT = 1 << 10,
        IBV_QP_RNR_RETRY = 1 << 11, IBV_QP_RQ_PSN = 1 << 12, IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13,
        IBV_QP_MIN_RNR_TIMER = 1 << 15, IBV_QP_SQ_PSN = 1 << 16, IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17,
        IBV_QP_DEST_QPN = 1 << 20,
    }
    ACCESS: u32 {
        IBV_ACCESS_LOCAL_WRITE = 1 << 0, IBV_ACCESS_REMOTE_WRITE = 1 << 1, IBV_ACCESS_REMOTE_READ = 1 << 2,
        IBV_ACCESS_MW_BIND = 1 << 4, IBV_ACCESS_ON_DEMAND = 1 << 6, IBV_ACCESS_RELAXED_ORDERING = 1 << 20,
    }
    PAGING: u32 {
        IBV_ODP_SUPPORT = 1 << 0, IBV_ODP_SUPPORT_WRITE = 1 << 2, IBV_ODP_SUPPORT_READ = 1 << 3,
        IBV_ADVISE_MR_FLAG_FLUSH = 1 << 0,
    }
    ADVICE: c_int { IBV_ADVISE_MR_ADVICE_PREFETCH = 0, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE = 1 }
    OPCODES: u32 {
        IBV_WR_RDMA_WRITE = 0, IBV_WR_SEND = 2, IBV_WR_RDMA_READ = 4, IBV_WR_LOCAL_INV = 7, IBV_WR_BIND_MW = 8,
    }
    SEND_FLAGS: u32 { IBV_SEND_SIGNALED = 1 << 1, IBV_SEND_INLINE = 1 << 3 }
    EVENTS: c_int {
        IBV_EVENT_CQ_ERR = 0, IBV_EVENT_DEVICE_FATAL = 8, IBV_EVENT_PORT_ERR = 10, IBV_EVENT_SRQ_ERR = 14,
        IBV_EVENT_QP_LAST_WQE_REACHED = 16,
    }
}

/// Every structure.
pub fn structures() -> impl Iterator<Item = &'static crate::Structure> {
    STRUCTURES.iter()
}

/// Every constant.
pub fn constants() -> impl Iterator<Item = (&'static str, u64)> {
    GROUPS.iter().flat_map(|group| group.iter().copied())
}
