//! What waiting work does when its time comes.

use std::ffi::c_int;
use std::sync::Arc;

use ripstop_abi::*;

use super::transfer::Transfer;
use crate::call::{Error, Result, complain};
use crate::completion::redirections::Redirection;
use crate::completion::tally::{SUCCESSES, Tally};
use crate::endpoint::{Core, Endpoint};
use crate::objects::Object;

pub enum Action {
    Transfer(Box<Waiting>),
    Count { counter: Arc<Tally>, value: u64, adds: bool },
}

pub struct Waiting {
    /// It is no alias, and takes its work out of the queue before it closes.
    ep: Ep,
    pub core: Arc<Core>,
    pub transfer: Transfer<'static>,
    /// For deferred work.
    redirection: Option<Redirection>,
}

// SAFETY: the pointers are to an endpoint, which is `Sync`, and to memory that a C caller has lent to any thread.
unsafe impl Send for Waiting {}

impl Action {
    pub fn transfer(
        endpoint: &Object<Endpoint>,
        transfer: Transfer<'_>,
        redirection: Option<Redirection>,
    ) -> Result<Self> {
        if !endpoint.core.with(|state| Ok(state.is_enabled()))? {
            return Err(complain(FI_EOPBADSTATE, "the endpoint is not enabled"));
        }
        let (ep, core) = (endpoint.original().fid().cast(), endpoint.core.clone());
        Ok(Action::Transfer(Box::new(Waiting { ep, core, transfer: transfer.keep()?, redirection })))
    }

    pub fn as_transfer(&self) -> Option<&Waiting> {
        if let Action::Transfer(waiting) = self { Some(waiting) } else { None }
    }

    /// Returns `false` if it must be tried again.
    pub fn start(&self) -> bool {
        match *self {
            Action::Transfer(ref waiting) => return waiting.start(),
            Action::Count { ref counter, value, adds: true } => counter.add(SUCCESSES, value),
            Action::Count { ref counter, value, adds: false } => counter.set(SUCCESSES, value),
        }
        true
    }
}

impl Waiting {
    pub fn is_for(&self, endpoint: &Object<Endpoint>) -> bool {
        self.ep == endpoint.fid().cast()
    }

    /// The context under which its ending finds its way.
    fn register(&self) -> Result<u64> {
        let Some(redirection) = &self.redirection else { return Ok(self.transfer.context as u64) };
        self.core.with(|state| state.runtime.reporter().deferred.add(redirection.clone()))
    }

    fn start(&self) -> bool {
        let context = match self.register() {
            Ok(context) => context,
            // Any other error means that the endpoint has failed, and reports nothing more.
            Err(Error(error)) => return error != FI_ENOMEM,
        };
        // SAFETY: the endpoint is open while its work waits, and the memory was lent when that was accepted.
        match unsafe { self.transfer.post(self.ep, context as Opaque) } {
            Ok(()) => {}
            Err(Error(FI_EAGAIN)) => {
                self.core.visit(|state| _ = state.runtime.reporter().deferred.take(context));
                return false;
            }
            Err(Error(error)) => self.fail_as(context, error),
        }
        true
    }

    pub fn cancel(&self) {
        self.fail_as(self.register().unwrap_or(self.transfer.context as u64), FI_ECANCELED);
    }

    fn fail_as(&self, context: u64, error: c_int) {
        self.core.visit(|state| {
            state.runtime.reporter().fail(self.transfer.kind(), context, error);
            state.runtime.note_report();
        });
    }
}
