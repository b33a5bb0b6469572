//! Endpoints, as a program holds them: by themselves, as aliases, or as the contexts of a scalable one.

pub mod backlog;
mod base;
mod bindings;
pub mod passive;
mod peers;
pub mod scalable;
pub mod shared_receives;
pub mod shared_transmits;
mod standby;
pub mod state;

use std::ffi::c_int;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ripstop_abi::*;

pub(crate) use self::base::refused_address;
use self::base::{Base, Description};
pub use self::state::{Core, State};
use crate::call::{Error, Result, check_flags, int, invalid, read, unsupported_table, write};
use crate::calls::{atomic, cm, message, options, rma};
use crate::completion::router::Side;
use crate::info::offer::{RX_FLAGS, TX_FLAGS};
use crate::objects::eq::Subject;
use crate::objects::{Class, Object, Shared};
use crate::triggers::tables as triggerable;

pub struct Endpoint {
    /// The base's, which posts reach with one load less.
    pub core: Arc<Core>,
    /// By [`Side`], for the calls that take no flags.
    defaults: [AtomicU64; 2],
    base: Arc<Base>,
    kind: Kind,
}

enum Kind {
    Plain,
    /// It differs from that endpoint or context only in its default flags.
    Alias(Shared<Endpoint>),
    /// The first is its own base.
    Scalable(scalable::Contexts),
    /// One side of a base of that scalable endpoint.
    Context(Shared<Endpoint>, Side),
}

impl Deref for Endpoint {
    type Target = Base;

    #[inline]
    fn deref(&self) -> &Base {
        &self.base
    }
}

impl Class for Endpoint {
    type Header = fid_ep;
    const CLASS: usize = FI_CLASS_EP;

    /// Its queues then pass over it, and can serve the child's own endpoints.
    fn close_inherited(this: Shared<Self>) {
        if matches!(this.kind, Kind::Plain | Kind::Scalable(_)) {
            this.cores().for_each(Core::mark_closed);
        }
        std::mem::forget(this);
    }

    fn close(this: &Object<Self>) -> Result {
        this.domain.triggers.forget_endpoint(this);
        match &this.kind {
            Kind::Context(scalable, side) => scalable::close_context(scalable, &this.base, *side),
            Kind::Scalable(contexts) => contexts.wind_down(),
            Kind::Plain | Kind::Alias(_) => {}
        }
        Ok(())
    }

    unsafe fn bind(this: &Object<Self>, other: *mut fid, flags: u64) -> Result {
        let flags = match this.original().kind {
            Kind::Context(_, side) => scalable::narrow_binding(side, flags),
            _ => flags,
        };
        // SAFETY: `fi_bind`'s caller passes an open object.
        this.bases().iter().try_for_each(|base| unsafe { base.bind(other, flags) })
    }

    unsafe fn control(this: &Object<Self>, command: c_int, argument: Opaque) -> Result {
        // SAFETY: each command passes the type that is read or written here.
        unsafe {
            match command {
                FI_ENABLE => this.enable(),
                FI_GETOPSFLAG => write(argument.cast(), this.defaults(side_of(read(argument.cast())?)?)),
                FI_SETOPSFLAG => this.set_defaults(read(argument.cast())?),
                FI_ALIAS => this.alias(read(argument.cast())?),
                _ => Err(Error(FI_ENOSYS)),
            }
        }
    }
}

fn side_of(flags: u64) -> Result<Side> {
    match flags & (FI_TRANSMIT | FI_RECV) {
        FI_TRANSMIT => Ok(Side::Transmit),
        FI_RECV => Ok(Side::Receive),
        _ => Err(invalid("default flags are for FI_TRANSMIT or for FI_RECV")),
    }
}

impl Endpoint {
    fn new(base: Arc<Base>, defaults: [u64; 2], kind: Kind) -> Self {
        Endpoint { core: base.core.clone(), defaults: defaults.map(AtomicU64::new), base, kind }
    }

    #[inline(always)]
    pub fn defaults(&self, side: Side) -> u64 {
        self.defaults[side as usize].load(Relaxed)
    }

    fn both_defaults(&self) -> [u64; 2] {
        [Side::Transmit, Side::Receive].map(|side| self.defaults(side))
    }

    /// `flags` also says for which side.
    fn set_defaults(&self, flags: u64) -> Result {
        let side = side_of(flags)?;
        let allowed = [TX_FLAGS, RX_FLAGS][side as usize] | self.caps & FI_TRIGGER;
        check_flags(flags, allowed | FI_TRANSMIT | FI_RECV)?;
        self.defaults[side as usize].store(flags & allowed, Relaxed);
        Ok(())
    }

    /// All those that its bindings apply to.
    fn bases(&self) -> &[Arc<Base>] {
        match &self.kind {
            Kind::Scalable(contexts) => &contexts.bases,
            _ => std::slice::from_ref(&self.base),
        }
    }

    pub fn cores(&self) -> impl Iterator<Item = &Core> {
        self.bases().iter().map(|base| &*base.core)
    }

    /// The cores that have its name, of which the first listens for it.
    pub fn namesakes(&self) -> Vec<&Core> {
        match &self.kind {
            Kind::Alias(whole) | Kind::Context(whole, _) => whole.namesakes(),
            _ => self.cores().collect(),
        }
    }

    /// Gives it to the caller.
    ///
    /// # Safety
    /// `out` is null or valid for writing.
    unsafe fn open(self, fclass: usize, out: *mut Ep, context: Opaque) -> Result {
        let (is_scalable, is_triggerable) = (fclass == FI_CLASS_SEP, self.caps & FI_TRIGGER != 0);
        fn table<T>((is_scalable, is_triggerable): (bool, bool), plain: &T, triggerable: &T) -> *const T {
            match () {
                () if is_scalable => unsupported_table(),
                () if is_triggerable => triggerable,
                () => plain,
            }
        }
        let kind = (is_scalable, is_triggerable);
        let header = |fid| fid_ep {
            fid: fid { fclass, ..fid },
            ops: if is_scalable { &scalable::OPS } else { &options::OPS },
            cm: &cm::OPS,
            msg: table(kind, &message::UNTAGGED, &triggerable::UNTAGGED),
            rma: table(kind, &rma::OPS, &triggerable::RMA),
            tagged: table(kind, &message::TAGGED, &triggerable::TAGGED),
            atomic: table(kind, &atomic::OPS, &triggerable::ATOMIC),
            collective: unsupported_table(),
        };
        // SAFETY: our caller promises that `out` is null or may be written.
        unsafe { Object::open(out, context, header, self) }
    }
}

impl Object<Endpoint> {
    /// Itself, unless it is an alias.
    pub fn original(&self) -> &Self {
        if let Kind::Alias(original) = &self.kind { original } else { self }
    }

    pub fn enable(&self) -> Result {
        let original = self.original();
        // The other side of a context may be the one with a queue, and neither a target of RMA nor deferred work needs one.
        let needs_queue = matches!(original.kind, Kind::Plain) && self.caps & FI_TRIGGER == 0;
        self.bases().iter().try_for_each(|base| base.enable(Subject::of(original), needs_queue))
    }

    /// # Safety
    /// The request's `fid` is null or valid for writing.
    unsafe fn alias(&self, request: fi_alias) -> Result {
        if let Kind::Scalable(_) = self.kind {
            return Err(invalid("a scalable endpoint takes no posts, so make an alias of a context"));
        }
        let alias =
            Endpoint::new(self.base.clone(), self.both_defaults(), Kind::Alias(self.original().share()));
        alias.set_defaults(request.flags)?;
        // SAFETY: this object is open, and our caller answers for the place of the new one.
        unsafe { alias.open((*self.fid()).fclass, request.fid.cast(), (*self.fid()).context) }
    }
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
        let description = Description::read(domain, info)?;
        let base = description.open(1)?.remove(0);
        Endpoint::new(base, description.defaults(), Kind::Plain).open(FI_CLASS_EP, out, context)
    })
}
