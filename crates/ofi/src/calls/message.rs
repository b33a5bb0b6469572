//! `fi_msg` and `fi_tagged`. Every call is one of two, with its arguments arranged differently.

use ripstop_abi::*;
use ripstop_engine::{Label, Options, Peek, Selector};

use crate::call::{Result, complain, invalid};
use crate::calls::buffers::Buffer;
use crate::completion::router::Side;
use crate::endpoint::state::Flags;
use crate::endpoint::state::{Post, State, post, try_post};

const PEEKING: u64 = FI_PEEK | FI_CLAIM | FI_DISCARD;

#[inline(always)]
pub(crate) unsafe fn send(
    ep: Ep,
    buffer: Buffer,
    to: fi_addr_t,
    tag: Option<u64>,
    data: u64,
    flags: Flags,
    context: Opaque,
) -> Result {
    // SAFETY: the call came through the table of an open endpoint, whose caller lends the buffers until the
    // operation ends.
    unsafe {
        let posted = (buffer.is_short() && try_send::<true>(ep, buffer, to, tag, data, flags, context))
            || try_send::<false>(ep, buffer, to, tag, data, flags, context);
        if posted { Ok(()) } else { send_any(ep, buffer, to, tag, data, flags, context) }
    }
}

/// `SHORT` is as for [`ripstop_runtime::Endpoint::try_send`].
#[inline(always)]
unsafe fn try_send<const SHORT: bool>(
    ep: Ep,
    buffer: Buffer,
    to: fi_addr_t,
    tag: Option<u64>,
    data: u64,
    flags: Flags,
    context: Opaque,
) -> bool {
    // SAFETY: the call came through the table of an open endpoint, whose caller lends the buffers until the
    // operation ends.
    unsafe {
        try_post(
            ep,
            (Side::Transmit, FI_FENCE | FI_MATCH_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE),
            flags,
            context,
            #[inline(always)]
            |state, post| {
                let (payload, label) = (buffer.single()?.as_span(), Label { tag, data: post.data(data) });
                Some(state.runtime.try_send::<SHORT>(state.known_peer(to)?, label, payload, post.options()))
            },
        )
    }
}

#[inline(never)]
unsafe fn send_any(
    ep: Ep,
    buffer: Buffer,
    to: fi_addr_t,
    tag: Option<u64>,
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
                Ok(state.runtime.send(peer, Label { tag, data: post.data(data) }, &body, post.options())?)
            },
        )
    }
}

#[inline(always)]
pub(crate) unsafe fn receive(
    ep: Ep,
    buffer: Buffer,
    from: fi_addr_t,
    tag: Option<u64>,
    ignore: u64,
    flags: Flags,
    context: Opaque,
) -> Result {
    // SAFETY: the call came through the table of an open endpoint, whose caller lends the buffers until the
    // operation ends.
    unsafe {
        let posted = try_post(
            ep,
            (Side::Receive, PEEKING | FI_MULTI_RECV | FI_INJECT),
            flags,
            context,
            #[inline(always)]
            |state, post| {
                let (buffer, any) = (buffer.single()?, Selector { source: None, tag, ignore });
                // A call for each case lets the compiler work out most of the receive's filter.
                Some(if from != FI_ADDR_UNSPEC && state.directed {
                    let source = Some(state.peers.source(from)?);
                    state.runtime.try_receive(Selector { source, ..any }, buffer, post.options())
                } else {
                    state.runtime.try_receive(any, buffer, post.options())
                })
            },
        );
        if posted { Ok(()) } else { receive_any(ep, buffer, from, tag, ignore, flags, context) }
    }
}

#[inline(never)]
unsafe fn receive_any(
    ep: Ep,
    buffer: Buffer,
    from: fi_addr_t,
    tag: Option<u64>,
    ignore: u64,
    flags: Flags,
    context: Opaque,
) -> Result {
    // An endpoint's default of FI_MULTI_RECV is for its untagged receives.
    let by_default = matches!(flags, Defaults(_));
    let special = PEEKING | if tag.is_some() && by_default { 0 } else { FI_MULTI_RECV };
    // SAFETY: the call came through the table of an open endpoint, whose caller lends the buffers until the
    // operation ends.
    unsafe {
        post(
            ep,
            Side::Receive,
            flags,
            context,
            #[inline(always)]
            |state, post| {
                // A claimed message is found by its context, and callers leave anything in the address.
                let directed =
                    state.directed && from != FI_ADDR_UNSPEC && post.flags & (FI_PEEK | FI_CLAIM) != FI_CLAIM;
                let source = if directed { Some(state.source(from)?) } else { None };
                match post.flags & special {
                    0 => Ok(state.runtime.receive(
                        Selector { source, tag, ignore },
                        buffer.landing()?,
                        post.options(),
                    )?),
                    special => {
                        receive_specially(state, Selector { source, tag, ignore }, buffer, special, post)
                    }
                }
            },
        )
    }
}

#[cold]
pub(crate) unsafe fn receive_specially(
    state: &mut State,
    selector: Selector,
    buffer: Buffer,
    special: u64,
    post: Post,
) -> Result {
    const PEEK_AND_CLAIM: u64 = FI_PEEK | FI_CLAIM;
    const PEEK_AND_DISCARD: u64 = FI_PEEK | FI_DISCARD;
    const CLAIM_AND_DISCARD: u64 = FI_CLAIM | FI_DISCARD;
    // A peek's entry is its whole result.
    let (options, reported) = (post.options(), Options { silent: false, ..post.options() });
    // SAFETY: the caller of a receive lends its buffer until the operation ends.
    let lent = || unsafe { buffer.landing() };
    let posted = match special {
        FI_PEEK => state.runtime.peek(selector, Peek::Look, reported),
        PEEK_AND_CLAIM => state.runtime.peek(selector, Peek::Claim, reported),
        PEEK_AND_DISCARD => state.runtime.peek(selector, Peek::Discard, reported),
        CLAIM_AND_DISCARD => state.runtime.discard_claimed(options),
        FI_CLAIM => state.runtime.receive_claimed(lent()?, options),
        FI_MULTI_RECV if selector.tag.is_none() => {
            let buffer = lent()?;
            if buffer.at(0).len() < buffer.len() {
                return Err(invalid("a multi-receive buffer has one segment"));
            }
            state.runtime.receive_many(selector.source, buffer.at(0), state.min_multi_recv, options)
        }
        _ => return Err(complain(FI_EBADFLAGS, "those flags do not go together in this receive")),
    };
    Ok(posted?)
}

/// The two tables, for an endpoint or a context with these functions to receive and to send.
macro_rules! tables {
    ($untagged:ident, $tagged:ident: $receive:ident, $send:ident) => {
        use crate::calls::buffers::Buffer::{Many, One};
        use crate::endpoint::state::Flags::{Defaults, Given, Inject};
        use crate::calls::table;

        table::calls! {
            pub static $untagged: fi_ops_msg = {
                recv(ep: Ep, buf: Out, len: usize, _desc: Opaque, from: u64, context: Opaque) =>
                    $receive(ep, One(buf, len), from, None, 0, Defaults(0), context);
                recvv(ep: Ep, iov: *const iovec, _desc: Descriptors, count: usize, from: u64, context: Opaque) =>
                    $receive(ep, Many(iov, count), from, None, 0, Defaults(0), context);
                recvmsg(ep: Ep, message: *const fi_msg, flags: u64) => table::with_message(message, #[inline(always)] |it| {
                    $receive(ep, Many(it.msg_iov, it.iov_count), it.addr, None, 0, Given(flags), it.context)
                });
                send(ep: Ep, buf: In, len: usize, _desc: Opaque, to: u64, context: Opaque) =>
                    $send(ep, One(buf, len), to, None, 0, Defaults(0), context);
                sendv(ep: Ep, iov: *const iovec, _desc: Descriptors, count: usize, to: u64, context: Opaque) =>
                    $send(ep, Many(iov, count), to, None, 0, Defaults(0), context);
                sendmsg(ep: Ep, message: *const fi_msg, flags: u64) => table::with_message(message, #[inline(always)] |it| {
                    $send(ep, Many(it.msg_iov, it.iov_count), it.addr, None, it.data, Given(flags), it.context)
                });
                inject(ep: Ep, buf: In, len: usize, to: u64) =>
                    $send(ep, One(buf, len), to, None, 0, Inject(0), table::NO_CONTEXT);
                senddata(ep: Ep, buf: In, len: usize, _desc: Opaque, data: u64, to: u64, context: Opaque) =>
                    $send(ep, One(buf, len), to, None, data, Defaults(FI_REMOTE_CQ_DATA), context);
                injectdata(ep: Ep, buf: In, len: usize, data: u64, to: u64) =>
                    $send(ep, One(buf, len), to, None, data, Inject(FI_REMOTE_CQ_DATA), table::NO_CONTEXT);
            }
        }

        table::calls! {
            pub static $tagged: fi_ops_tagged = {
                recv(ep: Ep, buf: Out, len: usize, _desc: Opaque, from: u64, tag: u64, ignore: u64, context: Opaque) =>
                    $receive(ep, One(buf, len), from, Some(tag), ignore, Defaults(0), context);
                recvv(
                    ep: Ep, iov: *const iovec, _desc: Descriptors, count: usize, from: u64, tag: u64, ignore: u64,
                    context: Opaque
                ) => $receive(ep, Many(iov, count), from, Some(tag), ignore, Defaults(0), context);
                recvmsg(ep: Ep, message: *const fi_msg_tagged, flags: u64) => table::with_message(message, #[inline(always)] |it| {
                    $receive(ep, Many(it.msg_iov, it.iov_count), it.addr, Some(it.tag), it.ignore, Given(flags), it.context)
                });
                send(ep: Ep, buf: In, len: usize, _desc: Opaque, to: u64, tag: u64, context: Opaque) =>
                    $send(ep, One(buf, len), to, Some(tag), 0, Defaults(0), context);
                sendv(ep: Ep, iov: *const iovec, _desc: Descriptors, count: usize, to: u64, tag: u64, context: Opaque) =>
                    $send(ep, Many(iov, count), to, Some(tag), 0, Defaults(0), context);
                sendmsg(ep: Ep, message: *const fi_msg_tagged, flags: u64) => table::with_message(message, #[inline(always)] |it| {
                    $send(ep, Many(it.msg_iov, it.iov_count), it.addr, Some(it.tag), it.data, Given(flags), it.context)
                });
                inject(ep: Ep, buf: In, len: usize, to: u64, tag: u64) =>
                    $send(ep, One(buf, len), to, Some(tag), 0, Inject(0), table::NO_CONTEXT);
                senddata(ep: Ep, buf: In, len: usize, _desc: Opaque, data: u64, to: u64, tag: u64, context: Opaque) =>
                    $send(ep, One(buf, len), to, Some(tag), data, Defaults(FI_REMOTE_CQ_DATA), context);
                injectdata(ep: Ep, buf: In, len: usize, data: u64, to: u64, tag: u64) =>
                    $send(ep, One(buf, len), to, Some(tag), data, Inject(FI_REMOTE_CQ_DATA), table::NO_CONTEXT);
            }
        }
    };
}
pub(crate) use tables;

tables!(UNTAGGED, TAGGED: receive, send);
