//! `fi_cm`: an endpoint's name, and its connection.

use std::ffi::c_int;
use std::net::SocketAddr;

use ripstop_abi::*;
use ripstop_engine::Ending;
use ripstop_runtime::{Binding, Event, NameSecret, Observer};

use crate::address::{Extras, Format};
use crate::call::{
    Error, Result, array, check_flags, complain, copy_out, int, invalid, non_null, read, unsupported,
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
pub(crate) unsafe fn read_name(
    format: Format,
    name: In,
    len: usize,
) -> Result<(SocketAddr, Option<NameSecret>)> {
    // SAFETY: our caller promises that `name` is null or has `len` bytes.
    let name = unsafe { array(name.cast(), len) }?;
    let address = format.decode(name).ok_or_else(|| invalid("not an address in the domain's format"))?;
    Ok((address, Extras::of(format, name).secret))
}

/// # Safety
/// As [`copy_out`].
unsafe fn write_whole(name: &[u8], out: Out, len: *mut usize) -> Result {
    // SAFETY: our caller promises that `out` has room for as many bytes as `len` says.
    unsafe { copy_out(name, out, len) }?.then_some(()).ok_or(Error(FI_ETOOSMALL))
}

/// `fi_getname`, for an endpoint that calls itself by `interface` if it listens on all.
///
/// # Safety
/// As [`copy_out`].
pub(crate) unsafe fn write_name(
    core: &Core,
    format: Format,
    interface: SocketAddr,
    out: Out,
    len: *mut usize,
) -> Result {
    // SAFETY: our caller promises that `len` is null or valid.
    let room = unsafe { read(len) }?;
    let name = core.with(|State { runtime, has_given_secret, .. }| {
        let address = on_interface(runtime.address(), interface);
        let extras = Extras { fallback: runtime.fallback(), secret: runtime.secret(), ..Extras::default() };
        let (plain, whole) = extras.forms(format, address);
        if !(plain.len()..whole.len()).contains(&room) {
            *has_given_secret |= room >= whole.len();
            return Ok(whole);
        }
        // The program counts on a socket address, and its peers will have no more than that.
        if !*has_given_secret && runtime.set_secret(None).is_ok() {
            log::warn!(
                "{address} is now public, since fi_getname was given {room} bytes and its name has {}",
                whole.len()
            );
        }
        Ok(plain)
    })?;
    // SAFETY: our caller promises that `out` has room for as many bytes as `len` says.
    unsafe { write_whole(&name, out, len) }
}

/// A name that has a port makes the endpoint as private as that name is.
pub(crate) fn rename(core: &Core, (address, secret): (SocketAddr, Option<NameSecret>)) -> Result {
    core.with(|state| {
        if state.is_enabled() {
            return Err(complain(FI_EOPBADSTATE, "fi_setname: the endpoint is already in use"));
        }
        let (before, runtime) = (state.runtime.secret(), &mut state.runtime);
        runtime.set_secret(if address.port() == 0 { before } else { secret }).map_err(refused_address)?;
        runtime
            .rebind(address)
            .or_else(|error| runtime.set_secret(before).and(Err(error)))
            .map_err(refused_address)
    })
}

unsafe extern "C" fn setname(ep: *mut fid, name: Out, len: usize) -> c_int {
    // SAFETY: the call came through the table of an open endpoint, and `name` has `len` bytes.
    int(|| unsafe {
        let endpoint = Object::<Endpoint>::of(ep);
        let [core] = endpoint.namesakes()[..] else {
            return Err(complain(
                FI_ENOSYS,
                "an endpoint with several contexts takes its name from its fi_info",
            ));
        };
        rename(core, read_name(endpoint.domain.format, name, len)?)
    })
}

unsafe extern "C" fn getname(ep: *mut fid, out: Out, len: *mut usize) -> c_int {
    // SAFETY: the call came through the table of an open endpoint, and `out` has the room that `len` says.
    int(|| unsafe {
        let endpoint = Object::<Endpoint>::of(ep);
        let (cores, domain) = (endpoint.namesakes(), &endpoint.domain);
        let written = write_name(cores[0], domain.format, domain.address, out, len);
        // That may have made it public.
        if cores.len() > 1 && cores[0].with(|state| Ok(state.runtime.secret().is_none()))? {
            cores[1..].iter().for_each(|core| core.visit(|state| _ = state.runtime.set_secret(None)));
        }
        written
    })
}

unsafe extern "C" fn getpeer(ep: Ep, out: Out, len: *mut usize) -> c_int {
    // SAFETY: the call came through the table of an open endpoint, and `out` has the room that `len` says.
    int(|| unsafe {
        let endpoint = Object::<Endpoint>::of(ep);
        let address =
            endpoint.core.with(|state| state.runtime.partner_address().ok_or(Error(FI_ENOTCONN)))?;
        write_whole(&endpoint.domain.format.encode(address), out, len)
    })
}

/// Enables a connected endpoint, if it is not yet, and then has `work` use it.
unsafe fn with_connectable(ep: Ep, work: impl FnOnce(&Endpoint, &mut State) -> Result) -> Result {
    // SAFETY: the call came through the table of an open endpoint.
    let endpoint = unsafe { Object::<Endpoint>::of(ep) };
    if endpoint.endpoint_type != FI_EP_MSG {
        return Err(complain(FI_ENOSYS, "only an endpoint of the type FI_EP_MSG has a connection"));
    }
    endpoint.enable()?;
    endpoint.core.with(|state| work(endpoint, state))
}

unsafe extern "C" fn connect(ep: Ep, name: In, note: In, len: usize) -> c_int {
    // SAFETY: the call came through the table of an open endpoint, with a name in its domain's format and a note
    // of `len` bytes.
    int(|| unsafe {
        with_connectable(ep, |endpoint, state| {
            let domain = &endpoint.domain;
            let bytes = domain.format.bytes_at(non_null(name)?.cast(), domain.address);
            let (address, secret) = read_name(domain.format, bytes.as_ptr().cast(), bytes.len())?;
            Ok(state.runtime.connect(
                on_interface(address, domain.address),
                secret,
                array(note.cast(), len)?,
            )?)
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
