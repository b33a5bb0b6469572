//! Endpoints: opening, binding, enabling and closing.

pub mod atomic;
mod buffers;
mod cm;
mod message;
mod options;
pub mod passive;
mod rma;
pub mod shared;
mod state;
mod table;

use std::ffi::c_int;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use ripstop_abi::*;
use ripstop_runtime::view::Shown;
use ripstop_runtime::{BindError, Role, Settings, lock};

use self::shared::SharedReceives;
pub use self::state::{Core, State};
use crate::av::Av;
use crate::call::{Error, Result, check_flags, complain, int, invalid, non_null, unsupported_table};
use crate::counter::Counter;
use crate::cq::Cq;
use crate::domain::{Domain, keyed_settings, source_address};
use crate::eq::{Eq, Subject};
use crate::guarded::Locking;
use crate::handles;
use crate::info::alloc::{Layout, Parts};
use crate::members::Members;
use crate::object::{Class, Object, Shared, class_of};
use crate::outlets::{COUNTED, Outlets, Side};

pub struct Endpoint {
    core: Arc<Core>,
    domain: Shared<Domain>,
    endpoint_type: u32,
    caps: u64,
    /// What a connected endpoint's events call it, once it is enabled.
    subject: OnceLock<Subject>,
    _shown: Option<Shown>,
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
                    FI_CLASS_SRX_CTX => this.bind_shared_receives(state, Object::of(other)),
                    _ => Object::<Eq>::checked(other).map(|eq| state.eq = Some(eq.share())),
                }
            }
        })
    }

    unsafe fn control(this: &Object<Self>, command: c_int, argument: Opaque) -> Result {
        match command {
            FI_ENABLE => Endpoint::enable(this),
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
    /// Only of a connected endpoint, since no other has events.
    eq: Option<Shared<Eq>>,
    shared_receives: Option<Shared<SharedReceives>>,
}

impl Bindings {
    fn of(state: &mut State) -> Self {
        let outlets = state.runtime.reporter();
        Bindings {
            cqs: outlets.cqs.clone(),
            counters: outlets.counters.clone(),
            av: state.av.clone(),
            eq: state.eq.clone().filter(|_| state.connectable),
            shared_receives: state.shared_receives.clone(),
        }
    }

    fn pollers<'a>(&'a self, domain: &'a Domain) -> impl Iterator<Item = &'a Members> {
        let queues = self.cqs.iter().flatten().map(|cq| &cq.members);
        let counters = self.counters.iter().flatten().map(|counter| &counter.members);
        queues
            .chain(counters)
            .chain(self.eq.iter().map(|eq| &eq.members))
            .chain(domain.progress.iter().map(|thread| thread.members()))
    }
}

impl Endpoint {
    fn bind_av(&self, state: &mut State, av: &Object<Av>) -> Result {
        self.domain.check_own(&av.domain)?;
        if state.av.is_some() {
            return Err(invalid("the endpoint has an address vector already"));
        }
        state.av = Some(av.share());
        state.runtime.reporter().sources = state.av.clone().filter(|_| self.caps & FI_SOURCE != 0);
        state.runtime.reporter().reports_strangers = self.caps & FI_SOURCE_ERR != 0;
        Ok(())
    }

    fn bind_shared_receives(&self, state: &mut State, shared: &Object<SharedReceives>) -> Result {
        self.domain.check_own(&shared.domain)?;
        if state.shared_receives.is_some() {
            return Err(invalid("the endpoint has a shared receive context already"));
        }
        state.shared_receives = Some(shared.share());
        Ok(())
    }

    fn bind_cq(&self, state: &mut State, cq: &Object<Cq>, flags: u64) -> Result {
        self.domain.check_own(&cq.domain)?;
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
        self.domain.check_own(&counter.domain)?;
        check_flags(flags, COUNTED.iter().sum())?;
        let counters = &mut state.runtime.reporter().counters;
        let chosen = || (0..COUNTED.len()).filter(|&index| flags & COUNTED[index] != 0);
        if chosen().any(|index| counters[index].is_some()) {
            return Err(invalid("the endpoint has a counter for that already"));
        }
        chosen().for_each(|index| counters[index] = Some(counter.share()));
        Ok(())
    }

    fn enable(this: &Object<Self>) -> Result {
        let Some(bindings) = this.core.with(|state| Endpoint::check_bindings(this, state))? else {
            return Ok(());
        };
        bindings.av.iter().for_each(|av| lock(&av.endpoints).push(this.core.clone()));
        if this.caps & (FI_REMOTE_READ | FI_REMOTE_WRITE) != 0 {
            let mut exposure = lock(&this.domain.exposure);
            let regions = &exposure.regions;
            this.core.visit(|state| {
                regions.iter().for_each(|(&key, region)| state.runtime.expose(key, region.clone()))
            });
            exposure.counters.iter().try_for_each(|(&key, counter)| counter.watch_region(&this.core, key))?;
            exposure.endpoints.push(this.core.clone());
        }
        this.core.visit(State::enable);
        bindings.shared_receives.iter().for_each(|shared| lock(&shared.endpoints).push(this.core.clone()));
        bindings.pollers(&this.domain).try_for_each(|members| members.add(&this.core))
    }

    /// `None` if it is enabled already.
    fn check_bindings(this: &Object<Self>, state: &mut State) -> Result<Option<Bindings>> {
        if state.is_enabled() {
            return Ok(None);
        }
        let outlets = state.runtime.reporter();
        if outlets.cqs.iter().all(Option::is_none) && outlets.counters.iter().all(Option::is_none) {
            return Err(complain(FI_ENOCQ, "fi_enable: bind a completion queue first"));
        }
        if outlets.cqs.iter().flatten().any(|cq| cq.is_clogged()) {
            return Err(complain(FI_EAGAIN, "fi_enable: the completion queue is full"));
        }
        if state.connectable {
            state.eq = state.eq.take().or_else(|| lock(&this.domain.eq).clone());
            let eq =
                state.eq.clone().ok_or_else(|| complain(FI_ENOEQ, "fi_enable: bind an event queue first"))?;
            state.runtime.observe(cm::observer(eq, *this.subject.get_or_init(|| Subject::of(this))));
        } else if state.av.is_none() {
            return Err(complain(FI_ENOAV, "fi_enable: bind an address vector first"));
        }
        Ok(Some(Bindings::of(state)))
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
        bindings.eq.iter().zip(self.subject.get()).for_each(|(eq, &subject)| eq.forget(subject));
        if let Some(shared) = &bindings.shared_receives {
            others(&mut lock(&shared.endpoints));
            // They are the context's, so closing this endpoint does not discard them.
            state.runtime.cancel_receives();
        }
        for cq in bindings.cqs.iter().flatten() {
            cq.adopt(state.runtime.reporter().entries_for(cq));
        }
    }
}

fn refused_address(error: BindError) -> Error {
    log::error!("{error}");
    error.source.into()
}

fn bind_runtime(
    address: SocketAddr,
    role: Role,
    settings: &Settings,
) -> Result<ripstop_runtime::Endpoint<Outlets>> {
    ripstop_runtime::Endpoint::bind(address, role, settings, Outlets::default()).map_err(refused_address)
}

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
        let (endpoint_type, caps) =
            crate::info::offer::for_endpoint(&parts).map_err(|mismatch| invalid(&mismatch))?;
        let settings = keyed_settings(&domain.settings, parts.ep.auth_key, parts.ep.auth_key_size)?;
        let address = source_address(&parts.info, domain.format)?.unwrap_or((domain.address, 0).into());
        let mut address = cm::on_interface(address, domain.address);
        let (connectable, handle) = (endpoint_type == FI_EP_MSG, parts.info.handle);
        let mut request = None;
        if connectable && let Some(passive) = handles::passive(handle) {
            passive.visit(|state| {
                address = cm::on_interface(state.runtime.address(), domain.address);
                state.runtime.unbind();
            });
        } else if connectable && !handle.is_null() {
            // It gets the passive endpoint's address by accepting, and needs no port.
            request = Some(handles::take_request(handle)?);
            address.set_port(0);
        }
        let role = if connectable { Role::Connected } else { Role::Unconnected };
        let mut state =
            State::new(bind_runtime(address, role, &settings)?, caps, [parts.tx.op_flags, parts.rx.op_flags]);
        (state.connectable, state.request) = (connectable, request);
        if endpoint_type == FI_EP_DGRAM {
            state.runtime.send_datagrams();
        }
        // An event queue is no part of the domain, so a thread that reads one is outside its serialisation.
        let core = Core::new(state, if connectable { Locking::Ours } else { domain.locking });
        let _shown = settings.top.then(|| core.clone().show()).flatten();
        let endpoint =
            Endpoint { core, domain: domain.share(), endpoint_type, caps, subject: OnceLock::new(), _shown };
        let header = |fid| fid_ep {
            fid,
            ops: &options::OPS,
            cm: &cm::OPS,
            msg: &message::UNTAGGED,
            rma: &rma::OPS,
            tagged: &message::TAGGED,
            atomic: &atomic::OPS,
            collective: unsupported_table(),
        };
        Object::open(out, context, header, endpoint)
    })
}
