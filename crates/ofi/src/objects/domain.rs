//! The domain: one interface, a threading level, and the regions that its endpoints expose.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use ripstop_abi::*;
use ripstop_engine::Offloading;
use ripstop_runtime::interfaces::scope;
use ripstop_runtime::{JobKey, Progress, Settings, lock, open_registrar, random};

use crate::address::{Extras, Format};
use crate::call::{
    Error, Result, array, check_flags, complain, int, invalid, non_null, text, unsupported, write,
};
use crate::completion::progress::ProgressThread;
use crate::endpoint;
use crate::guarded::Locking;
use crate::info::alloc::{Layout, Parts};
use crate::info::usable_interfaces;
use crate::objects::av;
use crate::objects::counter;
use crate::objects::cq;
use crate::objects::eq;
use crate::objects::exposure::Exposure;
use crate::objects::fabric::Fabric;
use crate::objects::mr;
use crate::objects::sets;
use crate::objects::{Class, Object, Shared};
use crate::triggers::{Triggers, deferred};

pub struct Domain {
    /// Declared first, so that it stops before anything else goes.
    pub progress: Option<ProgressThread>,
    pub triggers: Triggers,
    /// How many error entries the program has read from its completion queues.
    pub error_entries: Arc<AtomicU64>,
    pub fabric: Shared<Fabric>,
    pub settings: Settings,
    /// For endpoints whose info names no address. Its port is 0.
    pub address: SocketAddr,
    /// Whether those are private.
    pub is_private: bool,
    pub format: Format,
    pub locking: Locking,
    pub virtual_addresses: bool,
    pub chooses_keys: bool,
    /// Its `fi_info` offers shared transmit contexts.
    pub shares_transmits: bool,
    pub exposure: Mutex<Exposure>,
    /// For connected endpoints that have none of their own.
    pub eq: Mutex<Option<Shared<eq::Eq>>>,
}

impl Class for Domain {
    type Header = fid_domain;
    const CLASS: usize = FI_CLASS_DOMAIN;

    unsafe fn bind(this: &Object<Self>, other: *mut fid, flags: u64) -> Result {
        check_flags(flags, 0)?;
        // SAFETY: `fi_bind`'s caller passes an open object.
        *lock(&this.eq) = Some(unsafe { Object::<eq::Eq>::checked(other) }?.share());
        Ok(())
    }

    unsafe fn control(this: &Object<Self>, command: c_int, argument: Opaque) -> Result {
        match command {
            // SAFETY: this command passes an `fi_mr_map_raw`, whose key has `key_size` bytes.
            FI_MAP_RAW_MR => unsafe {
                let raw = *non_null(argument.cast::<fi_mr_map_raw>())?;
                let key = array(raw.raw_key, raw.key_size)?
                    .try_into()
                    .map_err(|_| invalid("a raw key has 8 bytes"))?;
                write(raw.key, u64::from_ne_bytes(key))
            },
            FI_UNMAP_KEY => Ok(()),
            // SAFETY: these commands pass an `fi_deferred_work`, or null.
            FI_QUEUE_WORK | FI_CANCEL_WORK | FI_FLUSH_WORK => unsafe {
                deferred::control(this, command, argument.cast())
            },
            _ => Err(Error(FI_ENOSYS)),
        }
    }
}

impl Object<Domain> {
    /// See [`ProgressThread::stand_in`].
    #[inline]
    pub fn stand_in(&self) -> bool {
        self.progress.as_ref().is_some_and(ProgressThread::stand_in)
    }

    pub fn check_own(&self, other: &Object<Domain>) -> Result {
        let foreign = || complain(FI_EDOMAIN, "objects bind only to others of their own domain");
        std::ptr::eq(self, other).then_some(()).ok_or_else(foreign)
    }
}

static OPS: fi_ops_domain = fi_ops_domain {
    size: size_of::<fi_ops_domain>(),
    av_open: av::open,
    cq_open: cq::open,
    endpoint: endpoint::open,
    scalable_ep: endpoint::scalable::open,
    cntr_open: counter::open,
    poll_open: sets::open_poll_set,
    stx_ctx: endpoint::shared_transmits::open,
    srx_ctx: endpoint::shared_receives::open,
    query_atomic: crate::calls::atomic::query,
    query_collective: unsupported,
    endpoint2: endpoint::open_with_flags,
    xpu_ctx: unsupported,
};

/// The settings with this job key, if one is given.
///
/// # Safety
/// `start` is null or has `len` bytes.
pub unsafe fn keyed_settings(settings: &Settings, start: *const u8, len: usize) -> Result<Settings> {
    match len {
        0 => Ok(settings.clone()),
        FI_AV_AUTH_KEY => Err(complain(FI_ENOSYS, "keys in address vectors are not supported")),
        // SAFETY: our caller promises that the key has `len` bytes.
        _ => Ok(Settings { key: Some(JobKey::new(unsafe { array(start, len) }?)), ..settings.clone() }),
    }
}

/// # Safety
/// The source address in `info` is null or as long as it says.
pub unsafe fn source_address(info: &fi_info, format: Format) -> Result<Option<SocketAddr>> {
    if info.src_addr.is_null() {
        return Ok(None);
    }
    // SAFETY: our caller promises that the address is as long as the `fi_info` says.
    let bytes = unsafe { array(info.src_addr.cast::<u8>(), info.src_addrlen) }?;
    format.decode(bytes).map(Some).ok_or_else(|| invalid("src_addr is not an address in the domain's format"))
}

/// # Safety
/// As [`source_address`].
pub unsafe fn source_extras(info: &fi_info, format: Format) -> Extras {
    // SAFETY: our caller promises that the address is as long as the `fi_info` says.
    Extras::of(format, unsafe { array(info.src_addr.cast::<u8>(), info.src_addrlen) }.unwrap_or_default())
}

/// The address of the interface that `info` means.
pub unsafe fn interface_address(parts: &Parts, format: Format, settings: &Settings) -> Result<SocketAddr> {
    // SAFETY: an `fi_info`'s address is as long as it says, and its domain's name is null or a C string.
    let (source, name) = unsafe { (source_address(&parts.info, format)?, text(parts.domain.name)) };
    if let Some(mut source) = source.filter(|source| !source.ip().is_unspecified()) {
        source.set_port(0);
        return Ok(scope::of_own(source));
    }
    let name = name.filter(|_| format == Format::Socket);
    let suitable = usable_interfaces(settings)?.into_iter().find(|interface| {
        let wrong_family = if interface.address.is_ipv4() { FI_SOCKADDR_IN6 } else { FI_SOCKADDR_IN };
        parts.info.addr_format != wrong_family
            && source.is_none_or(|source| source.is_ipv4() == interface.address.is_ipv4())
            && name.as_ref().is_none_or(|name| *name == interface.name)
    });
    let unknown = || complain(FI_ENODEV, format_args!("no usable interface for the domain {name:?}"));
    suitable.map(|interface| interface.at(0)).ok_or_else(unknown)
}

pub unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_domain,
    context: Opaque,
) -> c_int {
    // SAFETY: it takes the same arguments, for which our caller answers.
    unsafe { open_with_flags(fabric, info, out, 0, context) }
}

pub unsafe extern "C" fn open_with_flags(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_domain,
    flags: u64,
    context: Opaque,
) -> c_int {
    // SAFETY: the call came through the table of an open fabric, `info` is from `fi_getinfo` or `fi_dupinfo`, and
    // `out` may be written.
    int(|| unsafe {
        check_flags(flags, 0)?;
        let fabric = Object::<Fabric>::of(fabric);
        let parts = Parts::read(non_null(info)?, Layout::at_least(fabric.api_version));
        let (attr, format) = (&parts.domain, fabric.provider.format);
        let settings = keyed_settings(&fabric.settings, attr.auth_key, attr.auth_key_size)?;
        let connects_alone = parts.ep.r#type == FI_EP_MSG && attr.control_progress == FI_PROGRESS_AUTO;
        let automatic =
            attr.data_progress == FI_PROGRESS_AUTO || connects_alone || settings.progress == Progress::Auto;
        let address = interface_address(&parts, format, &settings)?;
        let chooses_keys = attr.mr_mode & (FI_MR_BASIC | FI_MR_PROV_KEY) != 0;
        // An adapter holds the pages that a region has when it is registered.
        let pins = fabric.provider.pins_regions() && attr.mr_mode & (FI_MR_BASIC | FI_MR_ALLOCATED) != 0;
        let offloading = pins.then(|| {
            let registrar = (chooses_keys && parts.info.caps & FI_RMA != 0)
                .then(|| open_registrar(address.ip(), &settings))
                .flatten();
            Offloading { only_long: false, embedding: registrar.map(|it| (it, u32::from_ne_bytes(random()))) }
        });
        let domain = Domain {
            address,
            is_private: source_extras(&parts.info, format).is_to_be_private,
            progress: automatic.then(ProgressThread::start).transpose()?,
            fabric: fabric.share(),
            settings,
            format,
            locking: if automatic { Locking::Always } else { Locking::Biased },
            virtual_addresses: attr.mr_mode & (FI_MR_BASIC | FI_MR_VIRT_ADDR) != 0,
            chooses_keys,
            shares_transmits: attr.max_ep_stx_ctx > 0,
            triggers: Triggers::default(),
            error_entries: Arc::default(),
            exposure: Mutex::new(Exposure::new(offloading)),
            eq: Mutex::default(),
        };
        Object::open(out, context, |fid| fid_domain { fid, ops: &OPS, mr: &mr::OPS }, domain)
    })
}
