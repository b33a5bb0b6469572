//! Endpoints, and opening them.

pub mod backlog;
pub mod bindings;
pub mod passive;
pub mod shared;
mod standby;
pub mod state;

use std::ffi::c_int;
use std::io::ErrorKind;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use ripstop_abi::*;
use ripstop_runtime::view::Shown;
use ripstop_runtime::{BindError, Binding, OtherNetworks, Role, Settings};

use crate::address::{Format, names};
use crate::call::{Error, Result, check_flags, complain, int, invalid, non_null, unsupported_table};
use crate::calls::{atomic, cm, message, options, rma};
use crate::completion::router::CompletionRouter;
use crate::endpoint::standby::Standby;
pub use crate::endpoint::state::{Core, State};
use crate::guarded::Locking;
use crate::info::alloc::{Layout, Parts};
use crate::objects::domain::{Domain, keyed_settings, source_address, source_extras};
use crate::objects::eq::{Eq, Subject};
use crate::objects::handles;
use crate::objects::{Class, Object, Shared, class_of};

pub struct Endpoint {
    pub core: Arc<Core>,
    pub domain: Shared<Domain>,
    pub endpoint_type: u32,
    caps: u64,
    /// What a connected endpoint's events call it, once it is enabled.
    subject: OnceLock<Subject>,
    /// Once it is enabled, unless its domain has a thread of its own.
    standby: OnceLock<Standby>,
    _shown: Option<Shown>,
}

impl Class for Endpoint {
    type Header = fid_ep;
    const CLASS: usize = FI_CLASS_EP;

    /// Its queues then pass over it, and can serve the child's own endpoints.
    fn close_inherited(this: Shared<Self>) {
        this.core.mark_closed();
        std::mem::forget(this);
    }

    unsafe fn bind(this: &Object<Self>, other: *mut fid, flags: u64) -> Result {
        this.core.with(|state| {
            if state.is_enabled() {
                return Err(complain(FI_EOPBADSTATE, "an endpoint takes no bindings once it is enabled"));
            }
            // SAFETY: `fi_bind`'s caller passes an open object, which is taken for the class that it says it is.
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
            // SAFETY: these commands pass a word of flags.
            FI_GETOPSFLAG | FI_SETOPSFLAG => unsafe {
                options::default_flags(this, command, argument.cast())
            },
            _ => Err(Error(FI_ENOSYS)),
        }
    }
}

pub(crate) fn refused_address(error: BindError) -> Error {
    log::error!("{error}");
    error.source.into()
}

fn bind_runtime(
    binding: Binding,
    role: Role,
    settings: &Settings,
) -> Result<ripstop_runtime::Endpoint<CompletionRouter>> {
    static OPENED: AtomicUsize = AtomicUsize::new(0);
    let number = OPENED.fetch_add(1, Relaxed);
    let bind =
        |binding| ripstop_runtime::Endpoint::bind(binding, role, settings, CompletionRouter::default());
    let bound = bind(binding).or_else(|error| {
        let taken = error.source.kind() == ErrorKind::AddrInUse;
        names::numbered(binding.address, number).filter(|_| taken).map(Binding::from).map_or(Err(error), bind)
    });
    bound.map_err(refused_address)
}

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut Ep,
    context: Opaque,
) -> c_int {
    // SAFETY: it takes the same arguments, for which our caller answers.
    unsafe { open_with_flags(domain, info, out, 0, context) }
}

pub unsafe extern "C" fn open_with_flags(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut Ep,
    flags: u64,
    context: Opaque,
) -> c_int {
    // SAFETY: the call came through the table of an open domain, `info` is from `fi_getinfo` or `fi_dupinfo`, and
    // `out` may be written.
    int(|| unsafe {
        check_flags(flags, 0)?;
        let domain = Object::<Domain>::of(domain);
        let parts = Parts::read(non_null(info)?, Layout::at_least(domain.fabric.api_version));
        let (endpoint_type, caps) =
            crate::info::offer::for_endpoint(&parts).map_err(|mismatch| invalid(&mismatch))?;
        let mut settings = keyed_settings(&domain.settings, parts.ep.auth_key, parts.ep.auth_key_size)?;
        // The classes that have names mean nothing to an adapter.
        if let Some(class) =
            [parts.tx.tclass, parts.domain.tclass].into_iter().find(|it| it & FI_TC_DSCP != 0)
        {
            settings.suggest_dscp(class as u8);
        }
        let address = source_address(&parts.info, domain.format)?.unwrap_or(domain.address);
        let Binding { mut address, everywhere, others, .. } = Binding::new(address, domain.address);
        let mut extras = source_extras(&parts.info, domain.format);
        extras.is_to_be_private |= parts.info.src_addr.is_null() && domain.is_private;
        let has_fallback = extras.has_other_networks;
        let others = match domain.format {
            Format::Text => OtherNetworks::Never,
            _ if has_fallback => OtherNetworks::Any,
            _ => others,
        };
        let (connectable, handle) = (endpoint_type == FI_EP_MSG, parts.info.handle);
        let mut request = None;
        if connectable && let Some(passive) = handles::passive(handle) {
            passive.visit(|state| {
                address = cm::on_interface(state.runtime.local_address(), domain.address);
                state.runtime.unbind();
            });
        } else if connectable && !handle.is_null() {
            // It gets the passive endpoint's address by accepting, and needs no port.
            request = Some(handles::take_request(handle)?);
            address.set_port(0);
        }
        let role = if connectable { Role::Connected } else { Role::Unconnected };
        let binding =
            extras.guard(Binding { address, everywhere: everywhere && !connectable, others, secret: None });
        let mut state =
            State::new(bind_runtime(binding, role, &settings)?, caps, [parts.tx.op_flags, parts.rx.op_flags]);
        state.runtime.capabilities = caps;
        (state.connectable, state.request) = (connectable, request);
        // Stock would take a name with a fallback for another peer's, and only a setting can make us do without that.
        if domain.fabric.provider.has_stock_wire()
            && settings.stock_peers.unwrap_or(connectable || !has_fallback)
        {
            state.runtime.take_stock_peers();
        }
        if endpoint_type == FI_EP_RDM && domain.fabric.provider.is_retried_at_once() {
            state.runtime.pace_refusals();
        }
        state.runtime.allow_injects(parts.tx.inject_size);
        if crate::info::limits::orders_after_reads(&parts) {
            state.runtime.order_after_reads();
        }
        if parts.tx.msg_order & (FI_ORDER_RAS | FI_ORDER_WAS) == 0 {
            state.runtime.let_rma_pass_sends();
        }
        if endpoint_type == FI_EP_DGRAM {
            state.runtime.send_datagrams();
        }
        // An event queue is no part of the domain, so a thread that reads one is outside its serialisation.
        let core = Core::new(state, if connectable { Locking::Always } else { domain.locking });
        let _shown = settings.top.then(|| core.clone().show()).flatten();
        let (subject, standby) = Default::default();
        let endpoint =
            Endpoint { core, domain: domain.share(), endpoint_type, caps, subject, standby, _shown };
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
