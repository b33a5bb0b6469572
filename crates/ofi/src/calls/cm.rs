//! `fi_cm`: an endpoint's name, and its connection.

use std::ffi::c_int;
use std::net::SocketAddr;

use ripstop_abi::*;
use ripstop_engine::Ending;
use ripstop_runtime::{Binding, Event, Observer};

use crate::address::{Format, fallback};
use crate::call::{
    Error, Result, array, check_flags, complain, copy_out, int, invalid, non_null, unsupported,
};
use crate::endpoint::{Core, Endpoint, State, refused_address};
use crate::objects::eq::{self, Eq, Subject};
use crate::objects::{Object, Shared};

pub static OPS: fi_ops_cm = fi_ops_cm {
    size: size_of::<fi_ops_cm>(),
    setname,
    getname,
    getpeer,
    connect,
    listen: cannot_listen,
    accept,
    reject: cannot_reject,
    shutdown,
    join: unsupported,
};

extern "C" fn cannot_listen(_: *mut fid_pep) -> c_int {
    -FI_ENOSYS
}

extern "C" fn cannot_reject(_: *mut fid_pep, _: *mut fid, _: In, _: usize) -> c_int {
    -FI_ENOSYS
}

pub extern "C" fn cannot_connect(_: Ep, _: In, _: In, _: usize) -> c_int {
    -FI_ENOSYS
}

pub extern "C" fn cannot_shut_down(_: Ep, _: u64) -> c_int {
    -FI_ENOSYS
}

pub extern "C" fn not_connectable<A, B>(_: Ep, _: A, _: B) -> c_int {
    -FI_ENOSYS
}

/// Turns a connection's news into events.
pub(crate) fn observer(eq: Shared<Eq>, subject: Subject) -> Observer {
    let mut was_open = false;
    Box::new(move |event| {
        let news = |kind, note| eq::Event::Connection { subject, kind, request: None, note };
        let failure = |error, note| eq::Event::Failure { subject, error, note };
        eq.push(match event {
            Event::Request(_) => unreachable!("only a passive endpoint gets requests"),
            Event::Linked { note, .. } => news(FI_CONNECTED, note),
            Event::Ended { note, .. } if was_open => news(FI_SHUTDOWN, note),
            Event::Ended { ending: Ending::Refused, note, .. } => failure(FI_ECONNREFUSED, note),
            Event::Ended { ending: Ending::Unreachable, note, .. } => failure(FI_EHOSTUNREACH, note),
            Event::Ended { ending: Ending::Lost, note, .. } => failure(FI_ECONNRESET, note),
            Event::Ended { ending: Ending::Goodbye, note, .. } => failure(FI_ECANCELED, note),
        });
        was_open = true;
    })
}

/// `interface` in place of a wildcard.
pub(crate) fn on_interface(address: SocketAddr, interface: SocketAddr) -> SocketAddr {
    Binding::new(address, interface).address
}

/// # Safety
/// `name` is null or has `len` bytes.
pub(crate) unsafe fn read_name(format: Format, name: In, len: usize) -> Result<SocketAddr> {
    // SAFETY: our caller promises that `name` is null or has `len` bytes.
    format
        .decode(unsafe { array(name.cast(), len) }?)
        .ok_or_else(|| invalid("not an address in the domain's format"))
}

/// # Safety
/// As [`copy_out`].
pub(crate) unsafe fn write_name(format: Format, address: SocketAddr, out: Out, len: *mut usize) -> Result {
    // SAFETY: our caller promises that `out` has room for as many bytes as `len` says.
    unsafe { copy_out(&format.encode(address), out, len) }?.then_some(()).ok_or(Error(FI_ETOOSMALL))
}

pub(crate) fn rename(core: &Core, address: SocketAddr) -> Result {
    core.with(|state| match state.is_enabled() {
        true => Err(complain(FI_EOPBADSTATE, "fi_setname: the endpoint is already in use")),
        false => state.runtime.rebind(address).map_err(refused_address),
    })
}

unsafe extern "C" fn setname(ep: *mut fid, name: Out, len: usize) -> c_int {
    // SAFETY: the call came through the table of an open endpoint, and `name` has `len` bytes.
    int(|| unsafe {
        let Endpoint { core, domain, .. } = &**Object::<Endpoint>::of(ep);
        rename(core, read_name(domain.format, name, len)?)
    })
}

unsafe extern "C" fn getname(ep: *mut fid, out: Out, len: *mut usize) -> c_int {
    // SAFETY: the call came through the table of an open endpoint, and `out` has the room that `len` says.
    int(|| unsafe {
        let Endpoint { core, domain, .. } = &**Object::<Endpoint>::of(ep);
        let (address, other) = core.with(|state| Ok((state.runtime.address(), state.runtime.fallback())))?;
        let name =
            fallback::add(domain.format, domain.format.encode(on_interface(address, domain.address)), other);
        copy_out(&name, out, len)?.then_some(()).ok_or(Error(FI_ETOOSMALL))
    })
}

unsafe extern "C" fn getpeer(ep: Ep, out: Out, len: *mut usize) -> c_int {
    // SAFETY: the call came through the table of an open endpoint, and `out` has the room that `len` says.
    int(|| unsafe {
        let Endpoint { core, domain, .. } = &**Object::<Endpoint>::of(ep);
        let address = core.with(|state| state.runtime.partner_address().ok_or(Error(FI_ENOTCONN)))?;
        write_name(domain.format, address, out, len)
    })
}

/// Enables a connected endpoint, if it is not yet, and then has `work` use it.
unsafe fn with_connectable(ep: Ep, work: impl FnOnce(&Endpoint, &mut State) -> Result) -> Result {
    // SAFETY: the call came through the table of an open endpoint.
    let endpoint = unsafe { Object::<Endpoint>::of(ep) };
    if endpoint.endpoint_type != FI_EP_MSG {
        return Err(complain(FI_ENOSYS, "only an endpoint of the type FI_EP_MSG has a connection"));
    }
    Endpoint::enable(endpoint)?;
    endpoint.core.with(|state| work(endpoint, state))
}

unsafe extern "C" fn connect(ep: Ep, name: In, note: In, len: usize) -> c_int {
    // SAFETY: the call came through the table of an open endpoint, with a name in its domain's format and a note
    // of `len` bytes.
    int(|| unsafe {
        with_connectable(ep, |Endpoint { domain, .. }, state| {
            let bytes = domain.format.bytes_at(non_null(name)?.cast(), domain.address);
            let address = read_name(domain.format, bytes.as_ptr().cast(), bytes.len())?;
            Ok(state.runtime.connect(on_interface(address, domain.address), array(note.cast(), len)?)?)
        })
    })
}

unsafe extern "C" fn accept(ep: Ep, note: In, len: usize) -> c_int {
    // SAFETY: the call came through the table of an open endpoint, with a note of `len` bytes.
    int(|| unsafe {
        with_connectable(ep, |_, state| {
            let note = array(note.cast(), len)?;
            if len > ripstop_runtime::NOTE_MAX {
                return Err(invalid("the connection data is too long"));
            }
            let unasked = || complain(FI_EOPBADSTATE, "fi_accept: the endpoint was not opened for a request");
            let request = state.request.take().ok_or_else(unasked)?;
            Ok(state.runtime.accept(request, note)?)
        })
    })
}

unsafe extern "C" fn shutdown(ep: Ep, flags: u64) -> c_int {
    // SAFETY: the call came through the table of an open endpoint.
    int(|| unsafe {
        check_flags(flags, 0)?;
        with_connectable(ep, |_, state| {
            state.request = None;
            state.runtime.shut_down();
            Ok(())
        })
    })
}
