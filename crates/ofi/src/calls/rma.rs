//! `fi_rma`.

use ripstop_abi::*;
use ripstop_engine::{Remote, Segment};

use crate::call::{Result, array};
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
    /// Its place, if it is one segment with room for `len` elements.
    ///
    /// # Safety
    /// A list is null, or has as many segments as it says.
    #[inline(always)]
    pub unsafe fn single(self, len: usize) -> Option<Remote> {
        match self {
            Target::At(address, key) => Some(Remote { key, address }),
            Target::List(only, 1) => {
                // SAFETY: a list that is not null has its one segment.
                let only = unsafe { only.as_ref() }.filter(|only| only.len >= len)?;
                Some(Remote { key: only.key, address: only.addr })
            }
            Target::List(..) => None,
        }
    }

    /// The segments of one that is not [single](Target::single), whose lengths count elements of this size.
    ///
    /// # Safety
    /// As [`Target::single`], for as long as they are used.
    pub unsafe fn segments(self, element: usize) -> Result<impl ExactSizeIterator<Item = Segment>> {
        let Target::List(segments, count) = self else { unreachable!("an address is a single place") };
        // SAFETY: our caller promises that a list is null or has its segments.
        let segments = unsafe { array(segments, count) }?;
        Ok(segments.iter().map(move |it| Segment {
            remote: Remote { key: it.key, address: it.addr },
            len: it.len.saturating_mul(element),
        }))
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
                Ok(match target.single(result.len()) {
                    Some(remote) => state.runtime.read(peer, remote, &result, post.options()),
                    None => state.runtime.read_segments(peer, target.segments(1)?, &result, post.options()),
                }?)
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
                let remote = target.single(payload.len())?;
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
                let (data, options) = (post.data(data), post.options());
                Ok(match target.single(body.len()) {
                    Some(remote) => state.runtime.write(peer, remote, &body, data, options),
                    None => state.runtime.write_segments(peer, target.segments(1)?, &body, data, options),
                }?)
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
