//! Scalable endpoints. The transmit and the receive context of one index are the two sides of one base, so contexts
//! with different indices share no lock.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use ripstop_abi::*;

use super::base::{Base, Description};
use super::{Endpoint, Kind};
use crate::call::{Result, complain, int, invalid};
use crate::calls::options;
use crate::completion::router::Side;
use crate::info::contexts;
use crate::objects::Object;

pub(super) struct Contexts {
    pub bases: Vec<Arc<Base>>,
    /// By [`Side`] and index.
    are_open: [Vec<AtomicBool>; 2],
}

impl Contexts {
    /// The bases close in turn, and each waits until its injects are taken or their peer is closing. Two endpoints
    /// could wait for each other's later contexts, unless all say so first.
    pub fn wind_down(&self) {
        let owes =
            |base: &Arc<Base>| base.core.with(|state| Ok(state.runtime.has_queued_injects())) == Ok(true);
        if self.bases.len() > 1 && self.bases.iter().any(owes) {
            for base in &self.bases {
                base.core.visit(|state| {
                    state.runtime.wind_down();
                    state.runtime.progress_fully();
                });
            }
        }
    }
}

pub(super) static OPS: fi_ops_ep = fi_ops_ep { tx_ctx, rx_ctx, ..options::OPS };

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut Ep,
    context: Opaque,
) -> c_int {
    // SAFETY: the call came through the table of an open domain, `info` is from `fi_getinfo` or `fi_dupinfo`, and
    // `out` may be written.
    int(|| unsafe {
        let description = Description::read(domain, info)?;
        let counts = [description.parts.ep.tx_ctx_cnt, description.parts.ep.rx_ctx_cnt];
        let counts = counts.map(|count| if count == FI_SHARED_CONTEXT { 1 } else { count.max(1) });
        let (count, most) = (counts[0].max(counts[1]), contexts::most(description.endpoint_type));
        if description.endpoint_type == FI_EP_MSG {
            return Err(complain(FI_ENOSYS, "a connected endpoint cannot be scalable"));
        } else if count > most {
            return Err(complain(
                FI_EINVAL,
                format_args!("{count} contexts are asked for, and {most} offered"),
            ));
        }
        let bases = description.open(count)?;
        let are_open = counts.map(|count| (0..count).map(|_| false.into()).collect());
        let first = bases[0].clone();
        Endpoint::new(first, description.defaults(), Kind::Scalable(Contexts { bases, are_open })).open(
            FI_CLASS_SEP,
            out,
            context,
        )
    })
}

fn contexts(scalable: &Endpoint) -> &Contexts {
    let Kind::Scalable(contexts) = &scalable.kind else {
        unreachable!("only a scalable endpoint has contexts")
    };
    contexts
}

/// # Safety
/// `scalable` is an open scalable endpoint, and `out` is null or valid for writing.
unsafe fn open_context(
    scalable: Ep,
    (side, index): (Side, c_int),
    op_flags: Option<u64>,
    out: *mut Ep,
    context: Opaque,
) -> Result {
    // SAFETY: our caller promises that it is open.
    let scalable = unsafe { Object::<Endpoint>::of(scalable) };
    let Contexts { bases, are_open } = contexts(scalable);
    let index = usize::try_from(index).unwrap_or(usize::MAX);
    let is_open = are_open[side as usize].get(index).ok_or_else(|| {
        invalid(
            "a context's index must be below the tx_ctx_cnt or rx_ctx_cnt that its endpoint was opened with",
        )
    })?;
    let (class, direction) = [(FI_CLASS_TX_CTX, FI_TRANSMIT), (FI_CLASS_RX_CTX, FI_RECV)][side as usize];
    let endpoint =
        Endpoint::new(bases[index].clone(), scalable.both_defaults(), Kind::Context(scalable.share(), side));
    op_flags.map_or(Ok(()), |flags| endpoint.set_defaults(flags & !(FI_TRANSMIT | FI_RECV) | direction))?;
    if is_open.swap(true, SeqCst) {
        return Err(complain(FI_EBUSY, "that context is open already"));
    }
    // SAFETY: our caller promises that `out` is null or may be written.
    unsafe { endpoint.open(class, out, context) }.inspect_err(|_| is_open.store(false, SeqCst))
}

/// Of the attributes only the default flags can differ from the endpoint's. The rest ask for no more than it has.
unsafe extern "C" fn tx_ctx(
    ep: Ep,
    index: c_int,
    attr: *mut fi_tx_attr,
    out: *mut Ep,
    context: Opaque,
) -> c_int {
    // SAFETY: the call came through a scalable endpoint's table, `attr` is null or valid, and `out` may be written.
    int(|| unsafe {
        open_context(ep, (Side::Transmit, index), (!attr.is_null()).then(|| (*attr).op_flags), out, context)
    })
}

unsafe extern "C" fn rx_ctx(
    ep: Ep,
    index: c_int,
    attr: *mut fi_rx_attr,
    out: *mut Ep,
    context: Opaque,
) -> c_int {
    // SAFETY: the call came through a scalable endpoint's table, `attr` is null or valid, and `out` may be written.
    int(|| unsafe {
        open_context(ep, (Side::Receive, index), (!attr.is_null()).then(|| (*attr).op_flags), out, context)
    })
}

/// Programs pass the flags for both sides to each context, which must not take the other's place.
pub(super) fn narrow_binding(side: Side, flags: u64) -> u64 {
    let others = Side::ALL.into_iter().filter(|&other| other != side).map(Side::events).sum::<u64>();
    if flags & side.events() != 0 { flags & !others } else { flags }
}

/// The base stays, for the other side and for what its peers are owed.
pub(super) fn close_context(scalable: &Endpoint, base: &Arc<Base>, side: Side) {
    base.close_side(side);
    let Contexts { bases, are_open } = contexts(scalable);
    let index = bases.iter().position(|other| Arc::ptr_eq(other, base)).expect("it was opened from those");
    are_open[side as usize][index].store(false, SeqCst);
}
