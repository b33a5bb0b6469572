//! `fi_rma`.

use ripstop_abi::*;
use ripstop_engine::Remote;

use crate::call::{Result, invalid};
use crate::calls::buffers::Buffer::{self, Many, One};
use crate::calls::table::{NO_CONTEXT, calls, with_message};
use crate::completion::router::Side;
use crate::endpoint::state::Flags::{self, Defaults, Given, Inject};
use crate::endpoint::state::{post, try_post};

/// The peer's side of a transfer, as a call describes it.
#[derive(Clone, Copy)]
pub enum Target {
    /// An address and a key.
    At(u64, u64),
    List(*const fi_rma_iov, usize),
}

impl Target {
    /// Checks that it has room for `len` elements.
    ///
    /// # Safety
    /// A list is null, or has as many segments as it says.
    #[inline(always)]
    pub unsafe fn remote(self, len: usize) -> Result<Remote> {
        // SAFETY: our caller promises that a list is null or has its segments.
        unsafe { self.check(len) }.map_err(invalid)
    }

    #[inline(always)]
    unsafe fn check(self, len: usize) -> std::result::Result<Remote, &'static str> {
        match self {
            Target::At(address, key) => Ok(Remote { key, address }),
            // SAFETY: a list that is not null has its one segment.
            Target::List(only, 1) => match unsafe { only.as_ref() } {
                Some(only) if only.len >= len => Ok(Remote { key: only.key, address: only.addr }),
                _ => Err("the remote segment is NULL, or shorter than the local buffer"),
            },
            Target::List(..) => Err("an operation has one remote segment (rma_iov_limit)"),
        }
    }
}

use Target::{At, List};

#[inline(always)]
unsafe fn read(
    ep: Ep,
    buffer: Buffer,
    from: fi_addr_t,
    target: Target,
    flags: Flags,
    context: Opaque,
) -> Result {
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
                let (result, peer) = (buffer.scatter(1)?, state.peer(from)?);
                Ok(state.runtime.read(peer, target.remote(result.len())?, &result, post.options())?)
            },
        )
    }
}

#[inline(always)]
unsafe fn write(
    ep: Ep,
    buffer: Buffer,
    to: fi_addr_t,
    target: Target,
    data: u64,
    flags: Flags,
    context: Opaque,
) -> Result {
    // SAFETY: the call came through the table of an open endpoint, whose caller lends the buffers until the
    // operation ends.
    unsafe {
        let posted = try_post(
            ep,
            (Side::Transmit, FI_FENCE),
            flags,
            context,
            #[inline(always)]
            |state, post| {
                let (payload, peer) = (buffer.single()?.as_span(), state.known_peer(to)?);
                let remote = target.check(payload.len()).ok()?;
                Some(state.runtime.try_write(peer, remote, payload, post.data(data), post.options()))
            },
        );
        if posted { Ok(()) } else { write_any(ep, buffer, to, target, data, flags, context) }
    }
}

#[inline(never)]
unsafe fn write_any(
    ep: Ep,
    buffer: Buffer,
    to: fi_addr_t,
    target: Target,
    data: u64,
    flags: Flags,
    context: Opaque,
) -> Result {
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
                let (body, peer) = (buffer.gather(1)?, state.peer(to)?);
                Ok(state.runtime.write(
                    peer,
                    target.remote(body.len())?,
                    &body,
                    post.data(data),
                    post.options(),
                )?)
            },
        )
    }
}

calls! {
    pub static OPS: fi_ops_rma = {
        read(ep: Ep, buf: Out, len: usize, _desc: Opaque, from: u64, addr: u64, key: u64, context: Opaque) =>
            read(ep, One(buf, len), from, At(addr, key), Defaults(0), context);
        readv(
            ep: Ep, iov: *const iovec, _desc: Descriptors, count: usize, from: u64, addr: u64, key: u64,
            context: Opaque
        ) => read(ep, Many(iov, count), from, At(addr, key), Defaults(0), context);
        readmsg(ep: Ep, message: *const fi_msg_rma, flags: u64) => with_message(message, #[inline(always)] |it| {
            let target = List(it.rma_iov, it.rma_iov_count);
            read(ep, Many(it.msg_iov, it.iov_count), it.addr, target, Given(flags), it.context)
        });
        write(ep: Ep, buf: In, len: usize, _desc: Opaque, to: u64, addr: u64, key: u64, context: Opaque) =>
            write(ep, One(buf, len), to, At(addr, key), 0, Defaults(0), context);
        writev(
            ep: Ep, iov: *const iovec, _desc: Descriptors, count: usize, to: u64, addr: u64, key: u64,
            context: Opaque
        ) => write(ep, Many(iov, count), to, At(addr, key), 0, Defaults(0), context);
        writemsg(ep: Ep, message: *const fi_msg_rma, flags: u64) => with_message(message, #[inline(always)] |it| {
            let target = List(it.rma_iov, it.rma_iov_count);
            write(ep, Many(it.msg_iov, it.iov_count), it.addr, target, it.data, Given(flags), it.context)
        });
        inject(ep: Ep, buf: In, len: usize, to: u64, addr: u64, key: u64) =>
            write(ep, One(buf, len), to, At(addr, key), 0, Inject(0), NO_CONTEXT);
        writedata(
            ep: Ep, buf: In, len: usize, _desc: Opaque, data: u64, to: u64, addr: u64, key: u64, context: Opaque
        ) => write(ep, One(buf, len), to, At(addr, key), data, Defaults(FI_REMOTE_CQ_DATA), context);
        injectdata(ep: Ep, buf: In, len: usize, data: u64, to: u64, addr: u64, key: u64) =>
            write(ep, One(buf, len), to, At(addr, key), data, Inject(FI_REMOTE_CQ_DATA), NO_CONTEXT);
    }
}
