//! Any data transfer as a value, which can be kept and posted later.

use std::borrow::Cow;
use std::ffi::c_int;
use std::ptr;

use ripstop_abi::*;
use ripstop_engine::Kind;

use crate::call::{Error, Result, array, complain, invalid};
use crate::calls::{atomic, message, rma};
use crate::info::limits::IOV_LIMIT;

/// The lengths of an atomic's segments count elements, since an `fi_ioc` is laid out as an `iovec` is.
#[derive(Clone)]
pub struct Transfer<'a> {
    /// One of the `FI_OP_*` that are not for counters.
    pub op: u32,
    pub local: Cow<'a, [iovec]>,
    pub comparands: Cow<'a, [iovec]>,
    pub results: Cow<'a, [iovec]>,
    pub remote: Cow<'a, [fi_rma_iov]>,
    pub addr: fi_addr_t,
    pub tag: u64,
    pub ignore: u64,
    pub data: u64,
    pub datatype: u32,
    pub operator: u32,
    pub context: Opaque,
    pub flags: u64,
}

/// # Safety
/// The list is null, or has `count` elements that are laid out as `T` is, for as long as the result is used.
pub unsafe fn list<'a, T: Copy, U>(start: *const U, count: usize) -> Result<Cow<'a, [T]>> {
    if count > IOV_LIMIT {
        return Err(invalid("more segments than iov_limit"));
    }
    // SAFETY: our caller promises that it is null or has its elements.
    unsafe { array(start.cast(), count) }.map(Cow::Borrowed)
}

impl<'a> Transfer<'a> {
    pub fn new(op: u32, local: Cow<'a, [iovec]>, addr: fi_addr_t, context: Opaque, flags: u64) -> Self {
        let (comparands, results, remote, tag, ignore, data, datatype, operator) = Default::default();
        Transfer {
            op,
            local,
            comparands,
            results,
            remote,
            addr,
            tag,
            ignore,
            data,
            datatype,
            operator,
            context,
            flags,
        }
    }

    /// # Safety
    /// The message's lists are as long as it says, for as long as the result is used.
    pub unsafe fn of_rma(op: u32, it: &fi_msg_rma, flags: u64) -> Result<Self> {
        // SAFETY: our caller promises that.
        let (local, remote) =
            unsafe { (list(it.msg_iov, it.iov_count)?, list(it.rma_iov, it.rma_iov_count)?) };
        Ok(Transfer { remote, data: it.data, ..Transfer::new(op, local, it.addr, it.context, flags) })
    }

    /// # Safety
    /// The same, for all three.
    pub unsafe fn of_atomic(
        it: &fi_msg_atomic,
        fetch: Option<&fi_msg_fetch>,
        compare: Option<&fi_msg_compare>,
        flags: u64,
    ) -> Result<Self> {
        let op = [FI_OP_ATOMIC, FI_OP_FETCH_ATOMIC, FI_OP_COMPARE_ATOMIC]
            [fetch.iter().len() + compare.iter().len()];
        // A read has no operands, and callers leave anything in their list.
        let operands = if it.op == FI_ATOMIC_READ { 0 } else { it.iov_count };
        // SAFETY: our caller promises that each list is as long as it is said to be.
        unsafe {
            Ok(Transfer {
                results: fetch.map_or(Ok(Cow::default()), |it| list(it.msg_iov, it.iov_count))?,
                comparands: compare.map_or(Ok(Cow::default()), |it| list(it.msg_iov, it.iov_count))?,
                remote: list(it.rma_iov, it.rma_iov_count)?,
                data: it.data,
                datatype: it.datatype,
                operator: it.op,
                ..Transfer::new(op, list(it.msg_iov, operands)?, it.addr, it.context, flags)
            })
        }
    }

    /// Copies the lists, though not the memory that they describe.
    pub fn keep(self) -> Result<Transfer<'static>> {
        if self.flags & (FI_INJECT | FI_MULTI_RECV | FI_PEEK | FI_CLAIM | FI_DISCARD) != 0 {
            return Err(complain(
                FI_EBADFLAGS,
                "an inject, a multi-receive or a peek cannot wait for a trigger",
            ));
        }
        let [local, comparands, results] =
            [self.local, self.comparands, self.results].map(|list| list.into_owned().into());
        let (remote, flags) = (self.remote.into_owned().into(), self.flags & !FI_TRIGGER);
        let Transfer { op, addr, tag, ignore, data, datatype, operator, context, .. } = self;
        Ok(Transfer {
            op,
            local,
            comparands,
            results,
            remote,
            addr,
            tag,
            ignore,
            data,
            datatype,
            operator,
            context,
            flags,
        })
    }

    /// What its ending is reported as.
    pub fn kind(&self) -> Kind {
        match self.op {
            FI_OP_RECV => Kind::Receive,
            FI_OP_SEND => Kind::Send,
            FI_OP_TRECV => Kind::TaggedReceive,
            FI_OP_TSEND => Kind::TaggedSend,
            FI_OP_READ => Kind::Read,
            FI_OP_WRITE => Kind::Write,
            FI_OP_ATOMIC => Kind::Atomic,
            _ => Kind::FetchAtomic,
        }
    }

    /// Makes the call that a program would have, with this context.
    ///
    /// # Safety
    /// `ep` is an open endpoint, and the memory that the lists describe is lent until the operation ends.
    pub unsafe fn post(&self, ep: Ep, context: Opaque) -> Result {
        let &Transfer { addr, tag, ignore, data, datatype, operator: op, flags, .. } = self;
        let (msg_iov, iov_count, desc) = (self.local.as_ptr(), self.local.len(), ptr::null_mut());
        let (rma_iov, rma_iov_count) = (self.remote.as_ptr(), self.remote.len());
        let untagged = || fi_msg { msg_iov, desc, iov_count, addr, context, data };
        let tagged = || fi_msg_tagged { msg_iov, desc, iov_count, addr, tag, ignore, context, data };
        let one_sided =
            || fi_msg_rma { msg_iov, desc, iov_count, addr, rma_iov, rma_iov_count, context, data };
        let (msg_iov, rma_iov) = (msg_iov.cast(), rma_iov.cast());
        let elements = || fi_msg_atomic {
            msg_iov,
            desc,
            iov_count,
            addr,
            rma_iov,
            rma_iov_count,
            datatype,
            op,
            context,
            data,
        };
        let (results, result_count) = (self.results.as_ptr().cast_mut().cast(), self.results.len());
        let (comparands, compare_count) = (self.comparands.as_ptr().cast(), self.comparands.len());
        // SAFETY: the lists outlive the call, and our caller answers for the rest.
        let code = unsafe {
            match self.op {
                FI_OP_RECV => (message::UNTAGGED.recvmsg)(ep, &untagged(), flags),
                FI_OP_SEND => (message::UNTAGGED.sendmsg)(ep, &untagged(), flags),
                FI_OP_TRECV => (message::TAGGED.recvmsg)(ep, &tagged(), flags),
                FI_OP_TSEND => (message::TAGGED.sendmsg)(ep, &tagged(), flags),
                FI_OP_READ => (rma::OPS.readmsg)(ep, &one_sided(), flags),
                FI_OP_WRITE => (rma::OPS.writemsg)(ep, &one_sided(), flags),
                FI_OP_ATOMIC => (atomic::OPS.writemsg)(ep, &elements(), flags),
                FI_OP_FETCH_ATOMIC => {
                    (atomic::OPS.readwritemsg)(ep, &elements(), results, desc, result_count, flags)
                }
                _ => (atomic::OPS.compwritemsg)(
                    ep,
                    &elements(),
                    comparands,
                    desc,
                    compare_count,
                    results,
                    desc,
                    result_count,
                    flags,
                ),
            }
        };
        if code == 0 { Ok(()) } else { Err(Error(-code as c_int)) }
    }
}
