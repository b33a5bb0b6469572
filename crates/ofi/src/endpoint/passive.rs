//! Passive endpoints, which turn dials into connection requests.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use ripstop_abi::*;
use ripstop_runtime::{Event, NOTE_MAX, Role};

use crate::call::{Error, Result, array, check_flags, complain, int, invalid, non_null, read, unsupported};
use crate::calls::cm;
use crate::calls::options;
use crate::endpoint::base::bind_runtime;
use crate::endpoint::{Core, State};
use crate::guarded::Locking;
use crate::info::alloc::{Layout, OwnedInfo, Parts};
use crate::objects::domain::{interface_address, keyed_settings, source_address, source_extras};
use crate::objects::eq::{self, Eq, Subject};
use crate::objects::fabric::Fabric;
use crate::objects::handles::{self, Offered};
use crate::objects::{Class, Object, Shared};

/// Undecided requests, until `FI_BACKLOG` says otherwise. More dials wait in the kernel.
const BACKLOG_DEFAULT: usize = 1024;

pub struct Passive {
    core: Arc<Core>,
    fabric: Shared<Fabric>,
    info: Arc<OwnedInfo>,
    /// What it calls itself if it listens on every interface.
    interface: SocketAddr,
    eq: OnceLock<(Shared<Eq>, Subject)>,
    backlog: AtomicUsize,
}

impl Class for Passive {
    type Header = fid_pep;
    const CLASS: usize = FI_CLASS_PEP;

    unsafe fn bind(this: &Object<Self>, other: *mut fid, flags: u64) -> Result {
        check_flags(flags, 0)?;
        // SAFETY: `fi_bind`'s caller passes an open object.
        let eq = unsafe { Object::<Eq>::checked(other) }?;
        this.eq.set((eq.share(), Subject::of(this))).map_err(|_| invalid("it has an event queue already"))
    }

    unsafe fn control(this: &Object<Self>, command: c_int, argument: Opaque) -> Result {
        if command != FI_BACKLOG {
            return Err(Error(FI_ENOSYS));
        }
        // SAFETY: this command passes an `int`.
        let backlog =
            usize::try_from(unsafe { read(argument.cast::<c_int>()) }?).ok().filter(|&most| most > 0);
        let backlog = backlog.ok_or_else(|| invalid("a backlog is at least 1"))?;
        this.backlog.store(backlog, Relaxed);
        this.core.with(|state| if state.is_enabled() { Ok(state.runtime.listen(backlog)?) } else { Ok(()) })
    }
}

impl Drop for Passive {
    fn drop(&mut self) {
        handles::remove_passive(&self.core);
        drop(self.core.take());
        if let Some((eq, subject)) = self.eq.get() {
            eq.members.remove(&self.core);
            eq.forget(*subject);
        }
    }
}

static OPS: fi_ops_ep = fi_ops_ep { cancel, getopt, setopt, ..options::OPS };

static CM: fi_ops_cm = fi_ops_cm {
    size: size_of::<fi_ops_cm>(),
    setname,
    getname,
    getpeer: cm::not_connectable::<Out, *mut usize>,
    connect: cm::cannot_connect,
    listen,
    accept: cm::not_connectable::<In, usize>,
    reject,
    shutdown: cm::cannot_shut_down,
    join: unsupported,
};

pub unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_pep,
    context: Opaque,
) -> c_int {
    // SAFETY: the call came through the table of an open fabric, `info` is from `fi_getinfo` or `fi_dupinfo`, and
    // `out` may be written.
    int(|| unsafe {
        let fabric = Object::<Fabric>::of(fabric);
        let mut parts = Parts::read(non_null(info)?, Layout::at_least(fabric.api_version));
        if !matches!(parts.ep.r#type, FI_EP_UNSPEC | FI_EP_MSG) {
            return Err(invalid("a passive endpoint is of the type FI_EP_MSG"));
        }
        parts.ep.r#type = FI_EP_MSG;
        let format = fabric.provider.format;
        let settings = keyed_settings(&fabric.settings, parts.domain.auth_key, parts.domain.auth_key_size)?;
        let settings = keyed_settings(&settings, parts.ep.auth_key, parts.ep.auth_key_size)?;
        let interface = interface_address(&parts, format, &settings)?;
        let address = source_address(&parts.info, format)?.unwrap_or(interface);
        let mut state = State::new(
            bind_runtime(source_extras(&parts.info, format).guard(address.into()), Role::Passive, &settings)?,
            0,
        );
        if fabric.provider.has_stock_wire() && settings.stock_peers != Some(false) {
            state.runtime.take_stock_peers();
        }
        let core = Core::new(state, Locking::Always);
        let passive = Passive {
            core: core.clone(),
            fabric: fabric.share(),
            info: Arc::new(OwnedInfo::copy_of(parts)),
            interface,
            eq: OnceLock::new(),
            backlog: BACKLOG_DEFAULT.into(),
        };
        Object::open(out, context, |fid| fid_pep { fid, ops: &OPS, cm: &CM }, passive)?;
        handles::add_passive(out.read().cast(), core);
        Ok(())
    })
}

unsafe extern "C" fn setname(pep: *mut fid, name: Out, len: usize) -> c_int {
    // SAFETY: the call came through the table of an open passive endpoint, and `name` has `len` bytes.
    int(|| unsafe {
        let passive = Object::<Passive>::of(pep);
        cm::rename(&passive.core, cm::read_name(passive.fabric.provider.format, name, len)?)
    })
}

unsafe extern "C" fn getname(pep: *mut fid, out: Out, len: *mut usize) -> c_int {
    // SAFETY: the call came through the table of an open passive endpoint, and `out` has the room that `len` says.
    int(|| unsafe {
        let passive = Object::<Passive>::of(pep);
        cm::write_name(&passive.core, passive.fabric.provider.format, passive.interface, out, len)
    })
}

unsafe extern "C" fn listen(pep: *mut fid_pep) -> c_int {
    int(|| {
        // SAFETY: the call came through the table of an open passive endpoint.
        let passive = unsafe { Object::<Passive>::of(pep) };
        let unbound = || complain(FI_ENOEQ, "fi_listen: bind an event queue first");
        let (eq, subject) = passive.eq.get().cloned().ok_or_else(unbound)?;
        let (queue, info, format) = (eq.clone(), passive.info.clone(), passive.fabric.provider.format);
        passive.core.with(|state| {
            let local = cm::on_interface(state.runtime.address(), passive.interface);
            state.runtime.observe(Box::new(move |event| {
                let Event::Request(request) = event else { return };
                let note = request.note().to_vec();
                let request = Some(Offered::new(&info, format, local, request));
                queue.push(eq::Event::Connection { subject, kind: FI_CONNREQ, request, note });
            }));
            state.runtime.listen(passive.backlog.load(Relaxed))?;
            state.enable();
            Ok(())
        })?;
        eq.members.add(&passive.core)
    })
}

unsafe extern "C" fn reject(_: *mut fid_pep, handle: *mut fid, note: In, len: usize) -> c_int {
    int(|| {
        if len > NOTE_MAX {
            return Err(invalid("the connection data is too long"));
        }
        // SAFETY: the note is null or has `len` bytes.
        let note = unsafe { array(note.cast(), len) }?;
        handles::take_request(handle).map(|request| request.reject(note))
    })
}

extern "C" fn cancel(_: *mut fid, _: Opaque) -> isize {
    unsupported()
}

unsafe extern "C" fn getopt(_: *mut fid, level: c_int, option: c_int, out: Out, len: *mut usize) -> c_int {
    // SAFETY: `out` has the room that `len` says.
    int(|| unsafe { options::write_size(options::limit(level, option, FI_EP_MSG)?, out, len) })
}

extern "C" fn setopt(_: *mut fid, _: c_int, _: c_int, _: In, _: usize) -> c_int {
    -FI_ENOPROTOOPT
}
