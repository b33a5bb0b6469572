//! The posts of an endpoint that has `FI_TRIGGER`. They are tables of their own, so that no other endpoint pays for them.

use std::borrow::Cow;
use std::ptr;

use ripstop_abi::*;
use ripstop_runtime::with_stack;

use super::transfer::{Transfer, list};
use super::{Action, Condition, Work};
use crate::call::{Result, complain, read};
use crate::calls::buffers::Buffer;
use crate::calls::message::{self, tables};
use crate::calls::table::{calls, with_message};
use crate::calls::{atomic, rma};
use crate::completion::router::Side;
use crate::endpoint::Endpoint;
use crate::endpoint::state::Flags;
use crate::objects::Object;
use crate::objects::counter::Counter;

/// Posts it, or keeps it for its trigger.
///
/// # Safety
/// `ep` is an open endpoint, and the transfer is as the caller of a post has described it.
unsafe fn submit(ep: Ep, transfer: Transfer<'_>) -> Result {
    // SAFETY: under `FI_TRIGGER` the context is an `fi_triggered_context`, whose counter is open.
    with_stack(|| unsafe {
        if transfer.flags & FI_TRIGGER == 0 {
            return transfer.post(ep, transfer.context);
        }
        let context = read(transfer.context.cast::<fi_triggered_context>())?;
        if context.event_type != FI_TRIGGER_THRESHOLD {
            return Err(complain(FI_ENOSYS, "the only trigger is FI_TRIGGER_THRESHOLD"));
        }
        let trigger = ptr::from_ref(&context.trigger).cast::<fi_trigger_threshold>().read();
        let (endpoint, counter) =
            (Object::<Endpoint>::of(ep), Object::<Counter>::checked(trigger.cntr.cast())?);
        endpoint.domain.check_own(&counter.domain)?;
        let condition = Condition { counter, threshold: trigger.threshold as u64, counts_errors: false };
        let action = Action::transfer(endpoint, transfer, None)?;
        endpoint.domain.triggers.add(condition, Work { action, request: 0 })
    })
}

/// # Safety
/// `ep` is an open endpoint.
unsafe fn flags_of(ep: Ep, side: Side, flags: Flags) -> u64 {
    match flags {
        // SAFETY: our caller promises that it is open.
        Flags::Defaults(extra) => extra | unsafe { Object::<Endpoint>::of(ep) }.defaults(side),
        Flags::Given(given) => given,
        Flags::Inject(extra) => extra | FI_INJECT,
    }
}

/// # Safety
/// A list has as many segments as it says, for as long as the result is used.
unsafe fn segments<'a>(buffer: Buffer, one: &'a mut Option<iovec>) -> Result<Cow<'a, [iovec]>> {
    match buffer {
        Buffer::One(start, iov_len) => {
            Ok(std::slice::from_ref(one.insert(iovec { iov_base: start.cast_mut(), iov_len })).into())
        }
        // SAFETY: our caller promises that.
        Buffer::Many(start, count) => unsafe { list(start, count) },
    }
}

tables!(UNTAGGED, TAGGED: receive, send);

unsafe fn send(
    ep: Ep,
    buffer: Buffer,
    to: fi_addr_t,
    tag: Option<u64>,
    data: u64,
    flags: Flags,
    context: Opaque,
) -> Result {
    // SAFETY: these are the arguments of a send on an open endpoint.
    unsafe {
        let all = flags_of(ep, Side::Transmit, flags);
        if all & FI_TRIGGER == 0 {
            return message::send(ep, buffer, to, tag, data, flags, context);
        }
        let (op, mut one) = (if tag.is_some() { FI_OP_TSEND } else { FI_OP_SEND }, None);
        let transfer = Transfer::new(op, segments(buffer, &mut one)?, to, context, all);
        submit(ep, Transfer { tag: tag.unwrap_or(0), data, ..transfer })
    }
}

unsafe fn receive(
    ep: Ep,
    buffer: Buffer,
    from: fi_addr_t,
    tag: Option<u64>,
    ignore: u64,
    flags: Flags,
    context: Opaque,
) -> Result {
    // SAFETY: these are the arguments of a receive on an open endpoint.
    unsafe {
        let mut all = flags_of(ep, Side::Receive, flags);
        if all & FI_TRIGGER == 0 {
            return message::receive(ep, buffer, from, tag, ignore, flags, context);
        } else if tag.is_some() && matches!(flags, Defaults(_)) {
            all &= !FI_MULTI_RECV;
        }
        let (op, mut one) = (if tag.is_some() { FI_OP_TRECV } else { FI_OP_RECV }, None);
        let transfer = Transfer::new(op, segments(buffer, &mut one)?, from, context, all);
        submit(ep, Transfer { tag: tag.unwrap_or(0), ignore, ..transfer })
    }
}

/// An RMA or an atomic that is not given as a message: it has one remote segment, and the default flags.
struct Plain {
    op: u32,
    /// The operands, the comparands and the results.
    buffers: [Buffer; 3],
    data: Option<u64>,
    /// The datatype and the operator.
    atomic: (u32, u32),
}

const NONE: Buffer = Many(ptr::null(), 0);

impl Plain {
    fn rma(op: u32, buffer: Buffer, data: Option<u64>) -> Self {
        Plain { op, buffers: [buffer, NONE, NONE], data, atomic: (0, 0) }
    }

    fn atomic(op: u32, buffers: [Buffer; 3], datatype: u32, operator: u32) -> Self {
        Plain { op, buffers, data: None, atomic: (datatype, operator) }
    }

    /// # Safety
    /// These are the arguments of such a call on an open endpoint.
    unsafe fn submit(self, ep: Ep, (to, addr, key): (fi_addr_t, u64, u64), context: Opaque) -> Result {
        let (Plain { op, buffers, data, atomic: (datatype, operator) }, mut ones) = (self, [None; 3]);
        let [first, second, third] = &mut ones;
        // SAFETY: our caller promises that the endpoint is open, and that the lists are as long as they say.
        unsafe {
            let (local, comparands) = (segments(buffers[0], first)?, segments(buffers[1], second)?);
            let results = segments(buffers[2], third)?;
            let measured = if results.is_empty() { &local } else { &results };
            let len = measured.iter().fold(0, |len, it| it.iov_len.saturating_add(len));
            let flags = flags_of(ep, Side::Transmit, Defaults(data.map_or(0, |_| FI_REMOTE_CQ_DATA)));
            let (remote, data) = (&[fi_rma_iov { addr, len, key }], data.unwrap_or(0));
            let transfer = Transfer::new(op, local, to, context, flags);
            submit(
                ep,
                Transfer { comparands, results, remote: remote.into(), data, datatype, operator, ..transfer },
            )
        }
    }
}

calls! {
    pub static RMA: fi_ops_rma = {
        read(ep: Ep, buf: Out, len: usize, _desc: Opaque, from: u64, addr: u64, key: u64, context: Opaque) =>
            Plain::rma(FI_OP_READ, One(buf, len), None).submit(ep, (from, addr, key), context);
        readv(
            ep: Ep, iov: *const iovec, _desc: Descriptors, count: usize, from: u64, addr: u64, key: u64,
            context: Opaque
        ) => Plain::rma(FI_OP_READ, Many(iov, count), None).submit(ep, (from, addr, key), context);
        readmsg(ep: Ep, message: *const fi_msg_rma, flags: u64) =>
            with_message(message, |it| submit(ep, Transfer::of_rma(FI_OP_READ, it, flags)?));
        write(ep: Ep, buf: In, len: usize, _desc: Opaque, to: u64, addr: u64, key: u64, context: Opaque) =>
            Plain::rma(FI_OP_WRITE, One(buf, len), None).submit(ep, (to, addr, key), context);
        writev(
            ep: Ep, iov: *const iovec, _desc: Descriptors, count: usize, to: u64, addr: u64, key: u64,
            context: Opaque
        ) => Plain::rma(FI_OP_WRITE, Many(iov, count), None).submit(ep, (to, addr, key), context);
        writemsg(ep: Ep, message: *const fi_msg_rma, flags: u64) =>
            with_message(message, |it| submit(ep, Transfer::of_rma(FI_OP_WRITE, it, flags)?));
        writedata(
            ep: Ep, buf: In, len: usize, _desc: Opaque, data: u64, to: u64, addr: u64, key: u64, context: Opaque
        ) => Plain::rma(FI_OP_WRITE, One(buf, len), Some(data)).submit(ep, (to, addr, key), context);
    }
    inject: rma::OPS.inject,
    injectdata: rma::OPS.injectdata,
}

calls! {
    pub static ATOMIC: fi_ops_atomic = {
        write(
            ep: Ep, buf: In, count: usize, _desc: Opaque, to: u64, addr: u64, key: u64, datatype: u32, op: u32,
            context: Opaque
        ) => Plain::atomic(FI_OP_ATOMIC, [One(buf, count), NONE, NONE], datatype, op).submit(ep, (to, addr, key), context);
        writev(
            ep: Ep, iov: *const fi_ioc, _desc: Descriptors, count: usize, to: u64, addr: u64, key: u64,
            datatype: u32, op: u32, context: Opaque
        ) => {
            let buffers = [Buffer::elements(iov, count), NONE, NONE];
            Plain::atomic(FI_OP_ATOMIC, buffers, datatype, op).submit(ep, (to, addr, key), context)
        };
        writemsg(ep: Ep, message: *const fi_msg_atomic, flags: u64) =>
            with_message(message, |it| submit(ep, Transfer::of_atomic(it, None, None, flags)?));

        readwrite(
            ep: Ep, buf: In, count: usize, _desc: Opaque, result: Out, _result_desc: Opaque, to: u64, addr: u64,
            key: u64, datatype: u32, op: u32, context: Opaque
        ) => {
            let buffers = [One(buf, count), NONE, One(result, count)];
            Plain::atomic(FI_OP_FETCH_ATOMIC, buffers, datatype, op).submit(ep, (to, addr, key), context)
        };
        readwritev(
            ep: Ep, iov: *const fi_ioc, _desc: Descriptors, count: usize, results: *mut fi_ioc,
            _result_desc: Descriptors, result_count: usize, to: u64, addr: u64, key: u64, datatype: u32, op: u32,
            context: Opaque
        ) => {
            let operands = if op == FI_ATOMIC_READ { NONE } else { Buffer::elements(iov, count) };
            let buffers = [operands, NONE, Buffer::elements(results, result_count)];
            Plain::atomic(FI_OP_FETCH_ATOMIC, buffers, datatype, op).submit(ep, (to, addr, key), context)
        };
        readwritemsg(
            ep: Ep, message: *const fi_msg_atomic, msg_iov: *mut fi_ioc, desc: Descriptors, iov_count: usize,
            flags: u64
        ) => with_message(message, |it| {
            submit(ep, Transfer::of_atomic(it, Some(&fi_msg_fetch { msg_iov, desc, iov_count }), None, flags)?)
        });

        compwrite(
            ep: Ep, buf: In, count: usize, _desc: Opaque, compare: In, _compare_desc: Opaque, result: Out,
            _result_desc: Opaque, to: u64, addr: u64, key: u64, datatype: u32, op: u32, context: Opaque
        ) => {
            let buffers = [One(buf, count), One(compare, count), One(result, count)];
            Plain::atomic(FI_OP_COMPARE_ATOMIC, buffers, datatype, op).submit(ep, (to, addr, key), context)
        };
        compwritev(
            ep: Ep, iov: *const fi_ioc, _desc: Descriptors, count: usize, compare: *const fi_ioc,
            _compare_desc: Descriptors, compare_count: usize, results: *mut fi_ioc, _result_desc: Descriptors,
            result_count: usize, to: u64, addr: u64, key: u64, datatype: u32, op: u32, context: Opaque
        ) => {
            let lists = [(iov, count), (compare, compare_count), (results.cast_const(), result_count)];
            let buffers = lists.map(|(start, count)| Buffer::elements(start, count));
            Plain::atomic(FI_OP_COMPARE_ATOMIC, buffers, datatype, op).submit(ep, (to, addr, key), context)
        };
        compwritemsg(
            ep: Ep, message: *const fi_msg_atomic, compare: *const fi_ioc, desc: Descriptors, compare_count: usize,
            results: *mut fi_ioc, _result_desc: Descriptors, result_count: usize, flags: u64
        ) => with_message(message, |it| {
            let fetch = fi_msg_fetch { msg_iov: results, desc, iov_count: result_count };
            let compare = fi_msg_compare { msg_iov: compare, desc, iov_count: compare_count };
            submit(ep, Transfer::of_atomic(it, Some(&fetch), Some(&compare), flags)?)
        });
    }
    inject: atomic::OPS.inject,
    writevalid: atomic::OPS.writevalid,
    readwritevalid: atomic::OPS.readwritevalid,
    compwritevalid: atomic::OPS.compwritevalid,
}
