//! Endpoints: opening, binding, enabling and closing.

pub mod atomic;
mod buffers;
mod message;
mod options;
mod rma;
mod state;
mod table;

use std::ffi::c_int;
use std::net::SocketAddr;
use std::sync::Arc;

use ripstop_abi::*;
use ripstop_runtime::{Settings, lock};

pub use self::state::{Core, State};
use crate::av::Av;
use crate::call::{Error, Result, check_flags, complain, int, invalid, non_null, unsupported};
use crate::counter::Counter;
use crate::cq::Cq;
use crate::domain::{Domain, job_key, source_address};
use crate::eq::Eq;
use crate::info::alloc::{Layout, Parts};
use crate::members::Members;
use crate::object::{Class, Object, Shared, class_of};
use crate::outlets::{COUNTED, Outlets, Side};

pub struct Endpoint {
    core: Arc<Core>,
    domain: Shared<Domain>,
    caps: u64,
}

impl Class for Endpoint {
    type Header = fid_ep;
    const CLASS: usize = FI_CLASS_EP;

    unsafe fn bind(this: &Object<Self>, other: *mut fid, flags: u64) -> Result {
        this.core.with(|state| {
            if state.is_enabled() {
                return Err(complain(FI_EOPBADSTATE, "an endpoint takes no bindings once it is enabled"));
            }
            // SAFETY: the contract, and each object is taken for the class that it says it is.
            unsafe {
                match class_of(other)? {
                    FI_CLASS_AV => this.bind_av(state, Object::of(other)),
                    FI_CLASS_CQ => this.bind_cq(state, Object::of(other), flags),
                    FI_CLASS_CNTR => this.bind_counter(state, Object::of(other), flags),
                    _ => Object::<Eq>::checked(other).map(|eq| state.eq = Some(eq.share())),
                }
            }
        })
    }

    unsafe fn control(this: &Object<Self>, command: c_int, argument: Opaque) -> Result {
        match command {
            FI_ENABLE => this.enable(),
            // SAFETY: the contract.
            FI_GETOPSFLAG | FI_SETOPSFLAG => unsafe {
                options::default_flags(this, command, argument.cast())
            },
            _ => Err(Error(FI_ENOSYS)),
        }
    }
}

/// What an endpoint is bound to, held apart from its lock: a queue's list is locked before its members.
struct Bindings {
    av: Option<Shared<Av>>,
    cqs: [Option<Shared<Cq>>; 2],
    counters: [Option<Shared<Counter>>; 6],
}

impl Bindings {
    fn of(state: &mut State) -> Self {
        let outlets = state.runtime.reporter();
        Bindings { cqs: outlets.cqs.clone(), counters: outlets.counters.clone(), av: state.av.clone() }
    }

    fn pollers<'a>(&'a self, domain: &'a Domain) -> impl Iterator<Item = &'a Members> {
        let queues = self.cqs.iter().flatten().map(|cq| &cq.members);
        let counters = self.counters.iter().flatten().map(|counter| &counter.members);
        queues.chain(counters).chain(domain.progress.iter().map(|thread| thread.members()))
    }
}

impl Endpoint {
    fn check_domain(&self, other: &Shared<Domain>) -> Result {
        let same = Arc::ptr_eq(&self.domain, other);
        same.then_some(())
            .ok_or_else(|| complain(FI_EDOMAIN, "an endpoint binds only to objects of its own domain"))
    }

    fn bind_av(&self, state: &mut State, av: &Object<Av>) -> Result {
        self.check_domain(&av.domain)?;
        if state.av.is_some() {
            return Err(invalid("the endpoint has an address vector already"));
        }
        state.av = Some(av.share());
        state.runtime.reporter().sources = state.av.clone().filter(|_| self.caps & FI_SOURCE != 0);
        Ok(())
    }

    fn bind_cq(&self, state: &mut State, cq: &Object<Cq>, flags: u64) -> Result {
        self.check_domain(&cq.domain)?;
        check_flags(flags, FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION)?;
        let sides = [(FI_TRANSMIT, Side::Transmit), (FI_RECV, Side::Receive)].into_iter();
        let sides: Vec<Side> = sides.filter(|(flag, _)| flags & flag != 0).map(|(_, side)| side).collect();
        if sides.is_empty() || sides.iter().any(|&side| state.runtime.reporter().cqs[side as usize].is_some())
        {
            return Err(invalid("a queue is bound for FI_TRANSMIT, FI_RECV or both, and each of them once"));
        }
        for side in sides {
            state.runtime.reporter().cqs[side as usize] = Some(cq.share());
            state.sides[side as usize].implied =
                if flags & FI_SELECTIVE_COMPLETION == 0 { FI_COMPLETION } else { 0 };
        }
        Ok(())
    }

    fn bind_counter(&self, state: &mut State, counter: &Object<Counter>, flags: u64) -> Result {
        self.check_domain(&counter.domain)?;
        check_flags(flags, COUNTED.iter().sum())?;
        let counters = &mut state.runtime.reporter().counters;
        let chosen = || (0..COUNTED.len()).filter(|&index| flags & COUNTED[index] != 0);
        if chosen().any(|index| counters[index].is_some()) {
            return Err(invalid("the endpoint has a counter for that already"));
        }
        chosen().for_each(|index| counters[index] = Some(counter.share()));
        Ok(())
    }

    fn enable(&self) -> Result {
        let bindings = self.core.with(|state| {
            let outlets = state.runtime.reporter();
            let silent =
                outlets.cqs.iter().all(Option::is_none) && outlets.counters.iter().all(Option::is_none);
            let clogged = outlets.cqs.iter().flatten().any(|cq| cq.is_clogged());
            match state {
                _ if state.is_enabled() => Ok(None),
                _ if clogged => Err(complain(FI_EAGAIN, "fi_enable: the completion queue is full")),
                _ if silent => Err(complain(FI_ENOCQ, "fi_enable: bind a completion queue first")),
                State { av: None, .. } => Err(complain(FI_ENOAV, "fi_enable: bind an address vector first")),
                _ => Ok(Some(Bindings::of(state))),
            }
        })?;
        let Some(bindings) = bindings else { return Ok(()) };
        bindings.av.iter().for_each(|av| lock(&av.endpoints).push(self.core.clone()));
        if self.caps & (FI_REMOTE_READ | FI_REMOTE_WRITE) != 0 {
            let mut exposure = lock(&self.domain.exposure);
            let regions = &exposure.regions;
            self.core.visit(|state| {
                regions.iter().for_each(|(&key, region)| state.runtime.expose(key, region.clone()))
            });
            exposure.endpoints.push(self.core.clone());
        }
        self.core.visit(State::enable);
        bindings.pollers(&self.domain).try_for_each(|members| members.add(&self.core))
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // From here on no other thread finds it, so it may take its time to close.
        let Some(mut state) = self.core.take() else { return };
        let bindings = Bindings::of(&mut state);
        let others = |list: &mut Vec<Arc<Core>>| list.retain(|core| !Arc::ptr_eq(core, &self.core));
        bindings.pollers(&self.domain).for_each(|members| members.remove(&self.core));
        bindings.av.iter().for_each(|av| others(&mut lock(&av.endpoints)));
        others(&mut lock(&self.domain.exposure).endpoints);
        for cq in bindings.cqs.iter().flatten() {
            cq.adopt(state.runtime.reporter().entries_for(cq));
        }
    }
}

static COLLECTIVE: fi_ops_collective = fi_ops_collective {
    size: size_of::<fi_ops_collective>(),
    barrier: unsupported,
    broadcast: unsupported,
    alltoall: unsupported,
    allreduce: unsupported,
    allgather: unsupported,
    reduce_scatter: unsupported,
    reduce: unsupported,
    scatter: unsupported,
    gather: unsupported,
    msg: unsupported,
    barrier2: unsupported,
};

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut Ep,
    context: Opaque,
) -> c_int {
    // SAFETY: the contract.
    unsafe { open_with_flags(domain, info, out, 0, context) }
}

pub unsafe extern "C" fn open_with_flags(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut Ep,
    flags: u64,
    context: Opaque,
) -> c_int {
    // SAFETY: the contract.
    int(|| unsafe {
        check_flags(flags, 0)?;
        let domain = Object::<Domain>::of(domain);
        let parts = Parts::read(non_null(info)?, Layout::at_least(domain.fabric.api_version));
        let caps = crate::info::offer::endpoint_caps(&parts).map_err(|mismatch| invalid(&mismatch))?;
        let key = job_key(parts.ep.auth_key, parts.ep.auth_key_size)?.or_else(|| domain.settings.key.clone());
        let address = match source_address(&parts.info, domain.format)? {
            Some(address) if !address.ip().is_unspecified() => address,
            wildcard => SocketAddr::new(domain.address, wildcard.map_or(0, |address| address.port())),
        };
        let settings = Settings { key, ..domain.settings.clone() };
        let runtime =
            ripstop_runtime::Endpoint::bind(address, &settings, Outlets::default()).map_err(|error| {
                log::error!("{error}");
                Error::from(error.source)
            })?;
        let state = State::new(runtime, caps, [parts.tx.op_flags, parts.rx.op_flags]);
        let endpoint = Endpoint { core: Core::new(state, domain.locking), domain: domain.share(), caps };
        let header = |fid| fid_ep {
            fid,
            ops: &options::OPS,
            cm: &options::CM,
            msg: &message::UNTAGGED,
            rma: &rma::OPS,
            tagged: &message::TAGGED,
            atomic: &atomic::OPS,
            collective: &COLLECTIVE,
        };
        Object::open(out, context, header, endpoint)
    })
}
