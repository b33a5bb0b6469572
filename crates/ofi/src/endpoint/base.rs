//! Opening what aliases and contexts are views of: one engine, in one domain.

use std::io::ErrorKind;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use ripstop_abi::*;
use ripstop_runtime::view::Shown;
use ripstop_runtime::{BindError, Binding, OtherNetworks, Request, Role, Settings};

use crate::address::{Format, names};
use crate::call::{Error, Result, invalid, non_null};
use crate::calls::cm;
use crate::completion::router::CompletionRouter;
use crate::endpoint::standby::Standby;
use crate::endpoint::{Core, State};
use crate::guarded::Locking;
use crate::info::alloc::{Layout, Parts};
use crate::info::{limits, offer};
use crate::objects::domain::{Domain, keyed_settings, source_address, source_extras};
use crate::objects::eq::Subject;
use crate::objects::{Object, Shared, handles};

type Runtime = ripstop_runtime::Endpoint<CompletionRouter>;

/// Dropping it closes the core.
pub struct Base {
    pub core: Arc<Core>,
    pub domain: Shared<Domain>,
    pub endpoint_type: u32,
    pub caps: u64,
    /// What a connected endpoint's events call it, once it is enabled.
    pub(super) subject: OnceLock<Subject>,
    /// Once it is enabled, unless its domain has a thread of its own.
    pub(super) standby: OnceLock<Standby>,
    _shown: Option<Shown>,
}

pub(crate) fn refused_address(error: BindError) -> Error {
    log::error!("{error}");
    error.source.into()
}

pub(super) fn bind_runtime(binding: Binding, role: Role, settings: &Settings) -> Result<Runtime> {
    static OPENED: AtomicUsize = AtomicUsize::new(0);
    let number = OPENED.fetch_add(1, Relaxed);
    let bind = |binding| Runtime::bind(binding, role, settings, CompletionRouter::default());
    let bound = bind(binding).or_else(|error| {
        let taken = error.source.kind() == ErrorKind::AddrInUse;
        names::numbered(binding.address, number).filter(|_| taken).map(Binding::from).map_or(Err(error), bind)
    });
    bound.map_err(refused_address)
}

/// What an `fi_info` says of an endpoint.
pub(super) struct Description<'a> {
    domain: &'a Object<Domain>,
    pub parts: Parts,
    pub endpoint_type: u32,
    caps: u64,
    settings: Settings,
}

impl Description<'_> {
    /// # Safety
    /// The domain is open, and `info` is null or from `fi_getinfo` or `fi_dupinfo`, for as long as the result is used.
    pub unsafe fn read(domain: *mut fid_domain, info: *mut fi_info) -> Result<Self> {
        // SAFETY: our caller promises both, and an `fi_info`'s key is as long as it says.
        unsafe {
            let domain = Object::<Domain>::of(domain);
            let parts = Parts::read(non_null(info)?, Layout::at_least(domain.fabric.api_version));
            let (endpoint_type, caps) = offer::for_endpoint(&parts).map_err(|mismatch| invalid(&mismatch))?;
            let mut settings = keyed_settings(&domain.settings, parts.ep.auth_key, parts.ep.auth_key_size)?;
            // The classes that have names mean nothing to an adapter.
            let classes = [parts.tx.tclass, parts.domain.tclass];
            if let Some(class) = classes.into_iter().find(|it| it & FI_TC_DSCP != 0) {
                settings.suggest_dscp(class as u8);
            }
            Ok(Description { domain, parts, endpoint_type, caps, settings })
        }
    }

    /// By [`Side`](crate::completion::router::Side).
    pub fn defaults(&self) -> [u64; 2] {
        [self.parts.tx.op_flags, self.parts.rx.op_flags]
    }

    /// Takes an address, and opens this many bases at it.
    pub fn open(&self, count: usize) -> Result<Vec<Arc<Base>>> {
        let (mut first, request) = self.bind()?;
        let others = first.open_contexts(count, CompletionRouter::default).map_err(refused_address)?;
        let mut bases = vec![self.wrap(first, request)];
        bases.extend(others.into_iter().map(|runtime| self.wrap(runtime, None)));
        Ok(bases)
    }

    /// Also gives the request that a connected endpoint is opened to accept.
    fn bind(&self) -> Result<(Runtime, Option<Request>)> {
        let Description { domain, parts, settings, .. } = self;
        // SAFETY: the caller of `read` has promised that the `fi_info` is valid, and so its address.
        let (address, mut extras) = unsafe {
            (source_address(&parts.info, domain.format)?, source_extras(&parts.info, domain.format))
        };
        let Binding { mut address, everywhere, others, .. } =
            Binding::new(address.unwrap_or(domain.address), domain.address);
        extras.is_to_be_private |= parts.info.src_addr.is_null() && domain.is_private;
        let has_fallback = extras.has_other_networks;
        let others = match domain.format {
            Format::Text => OtherNetworks::Never,
            _ if has_fallback => OtherNetworks::Any,
            _ => others,
        };
        let (connectable, handle) = (self.endpoint_type == FI_EP_MSG, parts.info.handle);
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
        let mut runtime = bind_runtime(binding, role, settings)?;
        // Stock would take a name with a fallback for another peer's, and only a setting can make us do without that.
        if domain.fabric.provider.has_stock_wire()
            && settings.stock_peers.unwrap_or(connectable || !has_fallback)
        {
            runtime.take_stock_peers();
        }
        Ok((runtime, request))
    }

    fn wrap(&self, mut runtime: Runtime, request: Option<Request>) -> Arc<Base> {
        let &Description { domain, endpoint_type, caps, .. } = self;
        let order = self.parts.tx.msg_order;
        runtime.capabilities = caps;
        if endpoint_type == FI_EP_RDM && domain.fabric.provider.is_retried_at_once() {
            runtime.pace_refusals();
        }
        runtime.allow_injects(self.parts.tx.inject_size);
        if limits::orders_after_reads(&self.parts) {
            runtime.order_after_reads();
        }
        if order & (FI_ORDER_RAS | FI_ORDER_WAS) == 0 {
            runtime.let_rma_pass_sends();
        }
        if endpoint_type == FI_EP_DGRAM {
            runtime.send_datagrams();
        }
        runtime.reporter().takes_deferred_work = caps & FI_TRIGGER != 0;
        let mut state = State::new(runtime, caps);
        (state.connectable, state.request) = (endpoint_type == FI_EP_MSG, request);
        // An event queue is no part of the domain, so a thread that reads one is outside its serialisation.
        let locking = if state.connectable { Locking::Always } else { domain.locking };
        let core = Core::new(state, locking);
        let _shown = self.settings.top.then(|| core.clone().show()).flatten();
        let (subject, standby) = Default::default();
        Arc::new(Base { core, domain: domain.share(), endpoint_type, caps, subject, standby, _shown })
    }
}
