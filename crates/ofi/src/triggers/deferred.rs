//! A domain's deferred work queue: `FI_QUEUE_WORK`, `FI_CANCEL_WORK` and `FI_FLUSH_WORK`.

use std::ffi::c_int;

use ripstop_abi::*;

use super::transfer::{Transfer, list};
use super::{Action, Condition, Work};
use crate::call::{Error, Result, complain, invalid, non_null, read};
use crate::completion::redirections::Redirection;
use crate::completion::router::Side;
use crate::endpoint::Endpoint;
use crate::objects::counter::Counter;
use crate::objects::domain::Domain;
use crate::objects::{Object, class_of};

/// # Safety
/// `request` is null, or describes work whose objects are open.
pub unsafe fn control(domain: &Object<Domain>, command: c_int, request: *mut fi_deferred_work) -> Result {
    // SAFETY: our caller promises that the request is null or valid, and its counter null or open.
    unsafe {
        match command {
            FI_QUEUE_WORK => queue(domain, &read(request)?, request.addr()),
            FI_CANCEL_WORK => {
                let request = non_null(request)?.addr();
                let taken = domain.triggers.take(|queue| {
                    queue.named(request).filter(|it| it.1.request == request).map(|it| it.0).collect()
                });
                if taken.is_empty() { Err(Error(FI_ENOENT)) } else { Ok(()) }
            }
            _ => {
                let only = request.as_ref().map(|it| it.triggering_cntr).filter(|it| !it.is_null());
                let only = only.map(|it| counter(domain, it)).transpose()?.map(|it| &*it.tally);
                domain.triggers.discard(only, |work| work.request != 0);
                Ok(())
            }
        }
    }
}

/// # Safety
/// The pointer is null or to an open object.
unsafe fn counter<'a>(domain: &Object<Domain>, pointer: *mut fid_cntr) -> Result<&'a Object<Counter>> {
    // SAFETY: our caller promises that.
    let counter = unsafe { Object::<Counter>::checked(pointer.cast()) }?;
    domain.check_own(&counter.domain).map(|()| counter)
}

/// # Safety
/// The request's objects are open, and its operation is of the type that it says.
unsafe fn queue(domain: &Object<Domain>, request: &fi_deferred_work, address: usize) -> Result {
    // SAFETY: our caller promises both.
    let (trigger, action, changed) = unsafe {
        let trigger = counter(domain, request.triggering_cntr)?;
        let completion =
            (!request.completion_cntr.is_null()).then(|| counter(domain, request.completion_cntr));
        match (request.op_type, completion.transpose()?) {
            (FI_OP_CNTR_SET | FI_OP_CNTR_ADD, None) => {
                let fi_op_cntr { cntr, value } = read(request.op.cast())?;
                let (changed, adds) = (counter(domain, cntr)?, request.op_type == FI_OP_CNTR_ADD);
                (trigger, Action::Count { counter: changed.tally.clone(), value, adds }, Some(changed))
            }
            (FI_OP_CNTR_SET | FI_OP_CNTR_ADD, _) => {
                return Err(invalid("work on a counter has no completion_cntr"));
            }
            (_, completion) => (trigger, transfer(domain, request, completion)?, completion),
        }
    };
    // A wait for the outcome must also make the progress that leads to it.
    changed.map_or(Ok(()), |changed| changed.members.add_those_of(&trigger.members))?;
    let condition = Condition { counter: trigger, threshold: request.threshold, counts_errors: true };
    domain.triggers.add(condition, Work { action, request: address })
}

/// # Safety
/// As [`queue`].
unsafe fn transfer(
    domain: &Object<Domain>,
    request: &fi_deferred_work,
    completion: Option<&Object<Counter>>,
) -> Result<Action> {
    let (op, description) = (request.op_type, request.op);
    // SAFETY: our caller promises that the description is of this type, with lists that are as long as it says.
    let (ep, transfer) = unsafe {
        match op {
            FI_OP_RECV | FI_OP_SEND => {
                let fi_op_msg { ep, msg, flags } = read(description.cast())?;
                let transfer =
                    Transfer::new(op, list(msg.msg_iov, msg.iov_count)?, msg.addr, msg.context, flags);
                (ep, Transfer { data: msg.data, ..transfer })
            }
            FI_OP_TRECV | FI_OP_TSEND => {
                let fi_op_tagged { ep, msg, flags } = read(description.cast())?;
                let transfer =
                    Transfer::new(op, list(msg.msg_iov, msg.iov_count)?, msg.addr, msg.context, flags);
                (ep, Transfer { tag: msg.tag, ignore: msg.ignore, data: msg.data, ..transfer })
            }
            FI_OP_READ | FI_OP_WRITE => {
                let fi_op_rma { ep, msg, flags } = read(description.cast())?;
                (ep, Transfer::of_rma(op, &msg, flags)?)
            }
            FI_OP_ATOMIC => {
                let fi_op_atomic { ep, msg, flags } = read(description.cast())?;
                (ep, Transfer::of_atomic(&msg, None, None, flags)?)
            }
            FI_OP_FETCH_ATOMIC => {
                let fi_op_fetch_atomic { ep, msg, fetch, flags } = read(description.cast())?;
                (ep, Transfer::of_atomic(&msg, Some(&fetch), None, flags)?)
            }
            FI_OP_COMPARE_ATOMIC => {
                let fi_op_compare_atomic { ep, msg, fetch, compare, flags } = read(description.cast())?;
                (ep, Transfer::of_atomic(&msg, Some(&fetch), Some(&compare), flags)?)
            }
            _ => return Err(complain(FI_ENOSYS, "an unknown type of deferred work")),
        }
    };
    // SAFETY: the endpoint is open, and is taken for one only if its class says so.
    let endpoint = match unsafe { class_of(ep.cast()) }? {
        // SAFETY: objects of these classes are all `Endpoint`s.
        FI_CLASS_EP | FI_CLASS_TX_CTX | FI_CLASS_RX_CTX => unsafe { Object::<Endpoint>::of(ep) },
        _ => return Err(invalid("deferred work is for an endpoint, or a context of a scalable one")),
    };
    domain.check_own(&endpoint.domain)?;
    if endpoint.caps & FI_TRIGGER == 0 {
        return Err(complain(FI_ENOSYS, "deferred work needs an endpoint that was opened with FI_TRIGGER"));
    }
    let redirection = Redirection {
        context: transfer.context as u64,
        side: if matches!(op, FI_OP_RECV | FI_OP_TRECV) { Side::Receive } else { Side::Transmit },
        counter: completion.map(|counter| counter.tally.clone()),
        is_reported: transfer.flags & FI_COMPLETION != 0,
    };
    let action = Action::transfer(endpoint, transfer, Some(redirection))?;
    completion.map_or(Ok(()), |counter| counter.members.add(&endpoint.core)).map(|()| action)
}
