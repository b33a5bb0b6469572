//! The objects, and the tables of functions that the header's inline calls go through.

use std::ffi::{c_char, c_int, c_void};

use crate::attributes::*;

/// A slot whose arguments nothing in ripstop looks at.
pub type Untyped = unsafe extern "C" fn() -> isize;

/// A buffer that is only read, one that is written, and a value that is only passed on.
pub type In = *const c_void;
pub type Out = *mut c_void;
pub type Opaque = *mut c_void;
pub type Descriptors = *mut *mut c_void;

pub type Ep = *mut fid_ep;
type Av = *mut fid_av;
type Cq = *mut fid_cq;
type Eq = *mut fid_eq;
type Cntr = *mut fid_cntr;
type Domain = *mut fid_domain;
type Fabric = *mut fid_fabric;
type Addr = fi_addr_t;
type Text = *const c_char;

macro_rules! call {
    ($($argument:ty),* => $result:ty) => { unsafe extern "C" fn($($argument),*) -> $result };
}

structures! {
    fid { fclass: usize, context: Opaque, ops: *const fi_ops }
    fid_fabric { fid: fid, ops: *const fi_ops_fabric, api_version: u32 }
    fid_domain { fid: fid, ops: *const fi_ops_domain, mr: *const fi_ops_mr }
    fid_av { fid: fid, ops: *const fi_ops_av }
    fid_mr { fid: fid, mem_desc: Opaque, key: u64 }
    fid_cq { fid: fid, ops: *const fi_ops_cq }
    fid_eq { fid: fid, ops: *const fi_ops_eq }
    fid_cntr { fid: fid, ops: *const fi_ops_cntr }
    fid_ep {
        fid: fid, ops: *const fi_ops_ep, cm: *const fi_ops_cm, msg: *const fi_ops_msg, rma: *const fi_ops_rma,
        tagged: *const fi_ops_tagged, atomic: *const fi_ops_atomic, collective: *const fi_ops_collective,
    }
    fid_pep { fid: fid, ops: *const fi_ops_ep, cm: *const fi_ops_cm }
    fid_stx { fid: fid, ops: *const fi_ops_ep }
    fid_wait { fid: fid, ops: *const fi_ops_wait }
    fid_poll { fid: fid, ops: *const fi_ops_poll }
    fid_nic {
        fid: fid, device_attr: *mut fi_device_attr, bus_attr: *mut fi_bus_attr, link_attr: *mut fi_link_attr,
        prov_attr: Opaque,
    }
    fid_logging { fid: fid, ops: *const fi_ops_log }
    fi_provider {
        version: u32, fi_version: u32, context: [usize; 4], name: Text,
        getinfo: Option<call!(u32, Text, Text, u64, *const fi_info, *mut *mut fi_info => c_int)>,
        fabric: Option<call!(*mut fi_fabric_attr, *mut Fabric, Opaque => c_int)>,
        cleanup: Option<call!(=> ())>,
    }

    fi_ops {
        size: usize,
        close: call!(*mut fid => c_int),
        bind: call!(*mut fid, *mut fid, u64 => c_int),
        control: call!(*mut fid, c_int, Opaque => c_int),
        ops_open: Untyped,
        tostr: Untyped,
        ops_set: Untyped,
    }
    fi_ops_fabric {
        size: usize,
        domain: call!(Fabric, *mut fi_info, *mut Domain, Opaque => c_int),
        passive_ep: call!(Fabric, *mut fi_info, *mut *mut fid_pep, Opaque => c_int),
        eq_open: call!(Fabric, *mut fi_eq_attr, *mut Eq, Opaque => c_int),
        wait_open: call!(Fabric, *mut fi_wait_attr, *mut *mut fid_wait => c_int),
        trywait: call!(Fabric, *mut *mut fid, c_int => c_int),
        domain2: call!(Fabric, *mut fi_info, *mut Domain, u64, Opaque => c_int),
    }
    fi_ops_domain {
        size: usize,
        av_open: call!(Domain, *mut fi_av_attr, *mut Av, Opaque => c_int),
        cq_open: call!(Domain, *mut fi_cq_attr, *mut Cq, Opaque => c_int),
        endpoint: call!(Domain, *mut fi_info, *mut Ep, Opaque => c_int),
        scalable_ep: call!(Domain, *mut fi_info, *mut Ep, Opaque => c_int),
        cntr_open: call!(Domain, *mut fi_cntr_attr, *mut Cntr, Opaque => c_int),
        poll_open: call!(Domain, *mut fi_poll_attr, *mut *mut fid_poll => c_int),
        stx_ctx: call!(Domain, *mut fi_tx_attr, *mut *mut fid_stx, Opaque => c_int),
        srx_ctx: call!(Domain, *mut fi_rx_attr, *mut Ep, Opaque => c_int),
        query_atomic: call!(Domain, u32, u32, *mut fi_atomic_attr, u64 => c_int),
        query_collective: Untyped,
        endpoint2: call!(Domain, *mut fi_info, *mut Ep, u64, Opaque => c_int),
        xpu_ctx: Untyped,
    }
    fi_ops_wait { size: usize, wait: call!(*mut fid_wait, c_int => c_int) }
    fi_ops_poll {
        size: usize,
        poll: call!(*mut fid_poll, *mut Opaque, c_int => c_int),
        poll_add: call!(*mut fid_poll, *mut fid, u64 => c_int),
        poll_del: call!(*mut fid_poll, *mut fid, u64 => c_int),
    }
    fi_ops_mr {
        size: usize,
        reg: call!(*mut fid, In, usize, u64, u64, u64, u64, *mut *mut fid_mr, Opaque => c_int),
        regv: call!(*mut fid, *const iovec, usize, u64, u64, u64, u64, *mut *mut fid_mr, Opaque => c_int),
        regattr: call!(*mut fid, *const fi_mr_attr, u64, *mut *mut fid_mr => c_int),
    }
    fi_ops_av {
        size: usize,
        insert: call!(Av, In, usize, *mut Addr, u64, Opaque => c_int),
        insertsvc: call!(Av, Text, Text, *mut Addr, u64, Opaque => c_int),
        insertsym: call!(Av, Text, usize, Text, usize, *mut Addr, u64, Opaque => c_int),
        remove: call!(Av, *mut Addr, usize, u64 => c_int),
        lookup: call!(Av, Addr, Out, *mut usize => c_int),
        straddr: call!(Av, In, *mut c_char, *mut usize => Text),
        av_set: Untyped,
        insert_auth_key: Untyped,
        lookup_auth_key: Untyped,
        set_user_id: call!(Av, Addr, Addr, u64 => c_int),
        lookup2: call!(Av, Addr, Out, *mut usize, u64, *mut fid => c_int),
    }
    fi_ops_cq {
        size: usize,
        read: call!(Cq, Out, usize => isize),
        readfrom: call!(Cq, Out, usize, *mut Addr => isize),
        readerr: call!(Cq, *mut fi_cq_err_entry, u64 => isize),
        sread: call!(Cq, Out, usize, In, c_int => isize),
        sreadfrom: call!(Cq, Out, usize, *mut Addr, In, c_int => isize),
        signal: call!(Cq => c_int),
        strerror: call!(Cq, c_int, In, *mut c_char, usize => Text),
        export_xpu: Untyped,
    }
    fi_ops_eq {
        size: usize,
        read: call!(Eq, *mut u32, Out, usize, u64 => isize),
        readerr: call!(Eq, *mut fi_eq_err_entry, u64 => isize),
        write: call!(Eq, u32, In, usize, u64 => isize),
        sread: call!(Eq, *mut u32, Out, usize, c_int, u64 => isize),
        strerror: call!(Eq, c_int, In, *mut c_char, usize => Text),
    }
    fi_ops_cntr {
        size: usize,
        read: call!(Cntr => u64),
        readerr: call!(Cntr => u64),
        add: call!(Cntr, u64 => c_int),
        set: call!(Cntr, u64 => c_int),
        wait: call!(Cntr, u64, c_int => c_int),
        adderr: call!(Cntr, u64 => c_int),
        seterr: call!(Cntr, u64 => c_int),
        export_xpu: Untyped,
    }
    fi_ops_ep {
        size: usize,
        cancel: call!(*mut fid, Opaque => isize),
        getopt: call!(*mut fid, c_int, c_int, Out, *mut usize => c_int),
        setopt: call!(*mut fid, c_int, c_int, In, usize => c_int),
        tx_ctx: call!(Ep, c_int, *mut fi_tx_attr, *mut Ep, Opaque => c_int),
        rx_ctx: call!(Ep, c_int, *mut fi_rx_attr, *mut Ep, Opaque => c_int),
        rx_size_left: Untyped,
        tx_size_left: Untyped,
        export_xpu: Untyped,
    }
    fi_ops_cm {
        size: usize,
        setname: call!(*mut fid, Out, usize => c_int),
        getname: call!(*mut fid, Out, *mut usize => c_int),
        getpeer: call!(Ep, Out, *mut usize => c_int),
        connect: call!(Ep, In, In, usize => c_int),
        listen: call!(*mut fid_pep => c_int),
        accept: call!(Ep, In, usize => c_int),
        reject: call!(*mut fid_pep, *mut fid, In, usize => c_int),
        shutdown: call!(Ep, u64 => c_int),
        join: Untyped,
    }
    fi_ops_msg {
        size: usize,
        recv: call!(Ep, Out, usize, Opaque, Addr, Opaque => isize),
        recvv: call!(Ep, *const iovec, Descriptors, usize, Addr, Opaque => isize),
        recvmsg: call!(Ep, *const fi_msg, u64 => isize),
        send: call!(Ep, In, usize, Opaque, Addr, Opaque => isize),
        sendv: call!(Ep, *const iovec, Descriptors, usize, Addr, Opaque => isize),
        sendmsg: call!(Ep, *const fi_msg, u64 => isize),
        inject: call!(Ep, In, usize, Addr => isize),
        senddata: call!(Ep, In, usize, Opaque, u64, Addr, Opaque => isize),
        injectdata: call!(Ep, In, usize, u64, Addr => isize),
    }
    fi_ops_tagged {
        size: usize,
        recv: call!(Ep, Out, usize, Opaque, Addr, u64, u64, Opaque => isize),
        recvv: call!(Ep, *const iovec, Descriptors, usize, Addr, u64, u64, Opaque => isize),
        recvmsg: call!(Ep, *const fi_msg_tagged, u64 => isize),
        send: call!(Ep, In, usize, Opaque, Addr, u64, Opaque => isize),
        sendv: call!(Ep, *const iovec, Descriptors, usize, Addr, u64, Opaque => isize),
        sendmsg: call!(Ep, *const fi_msg_tagged, u64 => isize),
        inject: call!(Ep, In, usize, Addr, u64 => isize),
        senddata: call!(Ep, In, usize, Opaque, u64, Addr, u64, Opaque => isize),
        injectdata: call!(Ep, In, usize, u64, Addr, u64 => isize),
    }
    fi_ops_rma {
        size: usize,
        read: call!(Ep, Out, usize, Opaque, Addr, u64, u64, Opaque => isize),
        readv: call!(Ep, *const iovec, Descriptors, usize, Addr, u64, u64, Opaque => isize),
        readmsg: call!(Ep, *const fi_msg_rma, u64 => isize),
        write: call!(Ep, In, usize, Opaque, Addr, u64, u64, Opaque => isize),
        writev: call!(Ep, *const iovec, Descriptors, usize, Addr, u64, u64, Opaque => isize),
        writemsg: call!(Ep, *const fi_msg_rma, u64 => isize),
        inject: call!(Ep, In, usize, Addr, u64, u64 => isize),
        writedata: call!(Ep, In, usize, Opaque, u64, Addr, u64, u64, Opaque => isize),
        injectdata: call!(Ep, In, usize, u64, Addr, u64, u64 => isize),
    }
    fi_ops_atomic {
        size: usize,
        write: call!(Ep, In, usize, Opaque, Addr, u64, u64, u32, u32, Opaque => isize),
        writev: call!(Ep, *const fi_ioc, Descriptors, usize, Addr, u64, u64, u32, u32, Opaque => isize),
        writemsg: call!(Ep, *const fi_msg_atomic, u64 => isize),
        inject: call!(Ep, In, usize, Addr, u64, u64, u32, u32 => isize),
        readwrite: call!(Ep, In, usize, Opaque, Out, Opaque, Addr, u64, u64, u32, u32, Opaque => isize),
        readwritev: call!(
            Ep, *const fi_ioc, Descriptors, usize, *mut fi_ioc, Descriptors, usize, Addr, u64, u64, u32, u32, Opaque
            => isize
        ),
        readwritemsg: call!(Ep, *const fi_msg_atomic, *mut fi_ioc, Descriptors, usize, u64 => isize),
        compwrite: call!(Ep, In, usize, Opaque, In, Opaque, Out, Opaque, Addr, u64, u64, u32, u32, Opaque => isize),
        compwritev: call!(
            Ep, *const fi_ioc, Descriptors, usize, *const fi_ioc, Descriptors, usize, *mut fi_ioc, Descriptors,
            usize, Addr, u64, u64, u32, u32, Opaque => isize
        ),
        compwritemsg: call!(
            Ep, *const fi_msg_atomic, *const fi_ioc, Descriptors, usize, *mut fi_ioc, Descriptors, usize, u64
            => isize
        ),
        writevalid: call!(Ep, u32, u32, *mut usize => c_int),
        readwritevalid: call!(Ep, u32, u32, *mut usize => c_int),
        compwritevalid: call!(Ep, u32, u32, *mut usize => c_int),
    }
    fi_ops_log {
        size: usize,
        enabled: Option<call!(*const fi_provider, u32, u32, u64 => c_int)>,
        ready: Option<call!(*const fi_provider, u32, u32, u64, *mut u64 => c_int)>,
        log: Option<call!(*const fi_provider, u32, u32, Text, c_int, Text => ())>,
    }
    fi_ops_collective {
        size: usize, barrier: Untyped, broadcast: Untyped, alltoall: Untyped, allreduce: Untyped,
        allgather: Untyped, reduce_scatter: Untyped, reduce: Untyped, scatter: Untyped, gather: Untyped,
        msg: Untyped, barrier2: Untyped,
    }
}
