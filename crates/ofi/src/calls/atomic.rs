//! `fi_atomic`.

use std::ffi::c_int;

use ripstop_abi::*;
use ripstop_engine::AtomicRequest;
use ripstop_engine::limits::FRAME_PAYLOAD_MAX;
use ripstop_memory::{Atomic, Datatype, Operator};

use crate::call::{Error, Result, int, write};
use crate::calls::buffers::Buffer::{self, One};
use crate::calls::rma::Target::{self, At, List};
use crate::calls::table::{NO_CONTEXT, calls, with_message};
use crate::completion::router::Side;
use crate::endpoint::state::Flags::{self, Defaults, Given, Inject};
use crate::endpoint::state::post;

/// Which of the three families a call is of, with the buffers that it has beyond its operands.
#[derive(Clone, Copy)]
enum Family {
    Plain,
    Fetch { result: Buffer },
    Compare { comparands: Buffer, result: Buffer },
}

use Family::{Compare, Fetch, Plain};

/// `family` is 0, `FI_FETCH_ATOMIC` or `FI_COMPARE_ATOMIC`.
#[inline(always)]
fn identify(datatype: u32, op: u32, family: u64) -> Result<Atomic> {
    use Datatype::*;
    let datatype = match datatype {
        FI_INT8..=FI_UINT64 => Some(Datatype::ALL[datatype as usize]),
        FI_INT128 => Some(I128),
        FI_UINT128 => Some(U128),
        FI_FLOAT => Some(F32),
        FI_DOUBLE => Some(F64),
        FI_FLOAT_COMPLEX => Some(ComplexF32),
        FI_DOUBLE_COMPLEX => Some(ComplexF64),
        FI_LONG_DOUBLE => Some(LongDouble),
        FI_LONG_DOUBLE_COMPLEX => Some(ComplexLongDouble),
        _ => None,
    };
    // The operators are in libfabric's order.
    let operator = Operator::ALL.get(op as usize).copied().filter(|operator| {
        matches!((family, operator.inputs()), (0, 1) | (FI_FETCH_ATOMIC, 0 | 1) | (FI_COMPARE_ATOMIC, 2))
    });
    operator
        .zip(datatype)
        .and_then(|(operator, datatype)| Atomic::new(operator, datatype))
        .ok_or(Error(FI_EOPNOTSUPP))
}

fn attributes(datatype: u32, op: u32, family: u64) -> Result<fi_atomic_attr> {
    let atomic = identify(datatype, op, family)?;
    let size = atomic.datatype().size();
    Ok(fi_atomic_attr { count: FRAME_PAYLOAD_MAX / size / atomic.operator().inputs().max(1), size })
}

pub unsafe extern "C" fn query(
    _: *mut fid_domain,
    datatype: u32,
    op: u32,
    out: *mut fi_atomic_attr,
    flags: u64,
) -> c_int {
    int(|| match flags {
        // SAFETY: `out` is null or a place for the attributes.
        0 | FI_FETCH_ATOMIC | FI_COMPARE_ATOMIC => unsafe { write(out, attributes(datatype, op, flags)?) },
        _ if flags & FI_TAGGED != 0 => Err(Error(FI_EOPNOTSUPP)),
        _ => Err(Error(FI_EBADFLAGS)),
    })
}

unsafe extern "C" fn valid<const FAMILY: u64>(_: Ep, datatype: u32, op: u32, count: *mut usize) -> c_int {
    // SAFETY: `count` is null or a place for a size.
    int(|| unsafe { write(count, attributes(datatype, op, FAMILY)?.count) })
}

#[inline(always)]
unsafe fn apply(
    ep: Ep,
    (operands, family): (Buffer, Family),
    (to, target): (fi_addr_t, Target),
    (datatype, op, data): (u32, u32, u64),
    flags: Flags,
    context: Opaque,
) -> Result {
    let (family, comparands, result) = match family {
        Plain => (0, Buffer::NONE, None),
        Fetch { result } => (FI_FETCH_ATOMIC, Buffer::NONE, Some(result)),
        Compare { comparands, result } => (FI_COMPARE_ATOMIC, comparands, Some(result)),
    };
    // SAFETY: the call came through the table of an open endpoint, whose caller lends the buffers until the
    // operation ends.
    unsafe {
        post(
            ep,
            Side::Transmit,
            flags,
            context,
            #[inline(always)]
            |state, post| {
                let atomic = identify(datatype, op, family)?;
                let size = atomic.datatype().size();
                let request = AtomicRequest {
                    atomic,
                    operands: if atomic.operator() == Operator::Read { Buffer::NONE } else { operands }
                        .gather(size)?,
                    comparands: comparands.gather(size)?,
                    result: result.map(|result| result.scatter(size)).transpose()?,
                    data: post.data(data),
                };
                let len = request.result.as_ref().map_or(request.operands.len(), |result| result.len());
                let peer = state.peer(to)?;
                Ok(match target.single(len / size) {
                    Some(remote) => state.runtime.atomic(peer, remote, &request, post.options()),
                    None => {
                        state.runtime.atomic_segments(peer, target.segments(size)?, &request, post.options())
                    }
                }?)
            },
        )
    }
}

unsafe fn apply_message(ep: Ep, message: *const fi_msg_atomic, family: Family, flags: u64) -> Result {
    // SAFETY: the message is null or valid, and an `fi_rma_ioc` is laid out as an `fi_rma_iov` is.
    unsafe {
        with_message(
            message,
            #[inline(always)]
            |it| {
                let (operands, target) =
                    (Buffer::elements(it.msg_iov, it.iov_count), List(it.rma_iov.cast(), it.rma_iov_count));
                apply(
                    ep,
                    (operands, family),
                    (it.addr, target),
                    (it.datatype, it.op, it.data),
                    Given(flags),
                    it.context,
                )
            },
        )
    }
}

calls! {
    pub static OPS: fi_ops_atomic = {
        write(
            ep: Ep, buf: In, count: usize, _desc: Opaque, to: u64, addr: u64, key: u64, datatype: u32, op: u32,
            context: Opaque
        ) => apply(ep, (One(buf, count), Plain), (to, At(addr, key)), (datatype, op, 0), Defaults(0), context);
        writev(
            ep: Ep, iov: *const fi_ioc, _desc: Descriptors, count: usize, to: u64, addr: u64, key: u64,
            datatype: u32, op: u32, context: Opaque
        ) => {
            let buffers = (Buffer::elements(iov, count), Plain);
            apply(ep, buffers, (to, At(addr, key)), (datatype, op, 0), Defaults(0), context)
        };
        writemsg(ep: Ep, message: *const fi_msg_atomic, flags: u64) => apply_message(ep, message, Plain, flags);
        inject(ep: Ep, buf: In, count: usize, to: u64, addr: u64, key: u64, datatype: u32, op: u32) =>
            apply(ep, (One(buf, count), Plain), (to, At(addr, key)), (datatype, op, 0), Inject(0), NO_CONTEXT);

        readwrite(
            ep: Ep, buf: In, count: usize, _desc: Opaque, result: Out, _result_desc: Opaque, to: u64, addr: u64,
            key: u64, datatype: u32, op: u32, context: Opaque
        ) => {
            let buffers = (One(buf, count), Fetch { result: One(result, count) });
            apply(ep, buffers, (to, At(addr, key)), (datatype, op, 0), Defaults(0), context)
        };
        readwritev(
            ep: Ep, iov: *const fi_ioc, _desc: Descriptors, count: usize, results: *mut fi_ioc,
            _result_desc: Descriptors, result_count: usize, to: u64, addr: u64, key: u64, datatype: u32, op: u32,
            context: Opaque
        ) => {
            let buffers = (Buffer::elements(iov, count), Fetch { result: Buffer::elements(results, result_count) });
            apply(ep, buffers, (to, At(addr, key)), (datatype, op, 0), Defaults(0), context)
        };
        readwritemsg(
            ep: Ep, message: *const fi_msg_atomic, results: *mut fi_ioc, _result_desc: Descriptors,
            result_count: usize, flags: u64
        ) => apply_message(ep, message, Fetch { result: Buffer::elements(results, result_count) }, flags);

        compwrite(
            ep: Ep, buf: In, count: usize, _desc: Opaque, compare: In, _compare_desc: Opaque, result: Out,
            _result_desc: Opaque, to: u64, addr: u64, key: u64, datatype: u32, op: u32, context: Opaque
        ) => {
            let buffers = (One(buf, count), Compare { comparands: One(compare, count), result: One(result, count) });
            apply(ep, buffers, (to, At(addr, key)), (datatype, op, 0), Defaults(0), context)
        };
        compwritev(
            ep: Ep, iov: *const fi_ioc, _desc: Descriptors, count: usize, compare: *const fi_ioc,
            _compare_desc: Descriptors, compare_count: usize, results: *mut fi_ioc, _result_desc: Descriptors,
            result_count: usize, to: u64, addr: u64, key: u64, datatype: u32, op: u32, context: Opaque
        ) => {
            let comparands = Buffer::elements(compare, compare_count);
            let family = Compare { comparands, result: Buffer::elements(results, result_count) };
            let buffers = (Buffer::elements(iov, count), family);
            apply(ep, buffers, (to, At(addr, key)), (datatype, op, 0), Defaults(0), context)
        };
        compwritemsg(
            ep: Ep, message: *const fi_msg_atomic, compare: *const fi_ioc, _compare_desc: Descriptors,
            compare_count: usize, results: *mut fi_ioc, _result_desc: Descriptors, result_count: usize, flags: u64
        ) => {
            let comparands = Buffer::elements(compare, compare_count);
            apply_message(ep, message, Compare { comparands, result: Buffer::elements(results, result_count) }, flags)
        };
    }
    writevalid: valid::<0>,
    readwritevalid: valid::<FI_FETCH_ATOMIC>,
    compwritevalid: valid::<FI_COMPARE_ATOMIC>,
}
