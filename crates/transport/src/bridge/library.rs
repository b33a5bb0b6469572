//! Loading the vendor's libfabric apart from ours, and opening its objects.

use std::ffi::{CString, c_char, c_int};
use std::net::IpAddr;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::{io, mem, ptr};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use ripstop_abi::*;
use ripstop_os::process::{Birth, Global, with_signals_blocked};

use crate::packet::PACKET_MAX;

/// How many endpoints get a descriptor to sleep on. A vendor's may all lead to one file, and
/// the kernel allows few chains of pollers to that.
const SLEEPERS_MAX: usize = 8;

/// The most sends, or receives, that a vendor is given. psm2 says that it takes `usize::MAX` of each.
const OPERATIONS_MAX: usize = 1 << 16;

pub const NULL: Opaque = ptr::null_mut();

/// Calls a function in one of an object's tables.
macro_rules! call {
    ($object:expr, $table:ident . $slot:ident ($($argument:expr),*)) => {
        ((*(*$object).$table).$slot)($($argument),*) as isize
    };
}
pub(super) use call;

/// An open object, which keeps open those that it was made from.
pub struct Object {
    pub raw: *mut fid,
    birth: Birth,
    _parents: Vec<Arc<Object>>,
}

// SAFETY: the domain is opened as `FI_THREAD_SAFE`.
unsafe impl Send for Object {}
// SAFETY: the domain is opened as `FI_THREAD_SAFE`, so calls may overlap.
unsafe impl Sync for Object {}

impl Object {
    /// # Safety
    /// `open` makes an object when it returns 0.
    pub unsafe fn open<T>(
        name: &str,
        parents: &[&Arc<Object>],
        open: impl FnOnce(*mut *mut T) -> isize,
    ) -> io::Result<Arc<Object>> {
        let mut raw = ptr::null_mut();
        check(name, open(&mut raw))?;
        Ok(Arc::new(Object {
            raw: raw.cast(),
            birth: Birth::here(),
            _parents: parents.iter().copied().cloned().collect(),
        }))
    }

    pub fn cast<T>(&self) -> *mut T {
        self.raw.cast()
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // A forked child's copy must not speak for its parent.
        if !self.birth.is_inherited() {
            // SAFETY: it is open, and nothing that was made from it is.
            unsafe { call!(self.raw, ops.close(self.raw)) };
        }
    }
}

pub fn check(name: &str, result: isize) -> io::Result<()> {
    match -result as c_int {
        ..=0 => Ok(()),
        number @ ..FI_EOTHER => {
            Err(io::Error::other(format!("{name}: {}", io::Error::from_raw_os_error(number))))
        }
        number => Err(io::Error::other(format!("{name}: libfabric's error {number}"))),
    }
}

/// A fabric, which the process's endpoints share since finding it takes milliseconds.
pub struct Provider {
    pub fabric: Arc<Object>,
    /// Endpoints that will be closed have a domain each. libfabric's `tcp` leaves a closed endpoint's half-made
    /// connections in its domain, where they crash whoever polls it next.
    shared_domain: Option<Arc<Object>>,
    pub mr_mode: c_int,
    /// See [`is_psm`].
    pub never_lets_go: bool,
    info: Info,
}

/// A list from the library, and its way to free one.
struct Info(*mut fi_info, unsafe extern "C" fn(*mut fi_info));

// SAFETY: it is only read.
unsafe impl Send for Info {}
// SAFETY: it is only read.
unsafe impl Sync for Info {}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: the list is the library's, and nothing refers to it any more.
        unsafe { (self.1)(self.0) };
    }
}

/// An enabled endpoint, and what it was made from.
#[derive(Clone)]
pub struct Opened {
    pub ep: Arc<Object>,
    pub cq: Arc<Object>,
    pub av: Arc<Object>,
    pub domain: Arc<Object>,
    pub provider: Arc<Provider>,
    pub sends_max: usize,
    pub receives_max: usize,
    pub descriptor: Option<RawFd>,
}

/// Some libraries take signals as they load or open, and start threads. The program's handlers stay its own.
fn quietly<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: each disposition is only read, and put back as it was.
    unsafe {
        let before: Vec<_> = (1..libc::SIGRTMIN() - 2)
            .map(|signal| {
                let mut action: libc::sigaction = mem::zeroed();
                libc::sigaction(signal, ptr::null(), &mut action);
                (signal, action)
            })
            .collect();
        let outcome = with_signals_blocked(work);
        for (signal, action) in before {
            let mut now: libc::sigaction = mem::zeroed();
            if libc::sigaction(signal, ptr::null(), &mut now) == 0 && now.sa_sigaction != action.sa_sigaction
            {
                libc::sigaction(signal, &action, ptr::null_mut());
            }
        }
        outcome
    }
}

impl Provider {
    pub fn get(path: &Path, name: &str, address: IpAddr) -> io::Result<Arc<Provider>> {
        type Key = (PathBuf, String, IpAddr);
        static OPEN: Global<Vec<(Key, Weak<Provider>)>> = Global::new(Vec::new());
        let (mut open, key) = (OPEN.lock(), (path.into(), name.into(), address));
        open.retain(|(_, provider)| provider.upgrade().is_some_and(|it| !it.is_inherited()));
        if let Some(provider) = open.iter().find(|(known, _)| *known == key).and_then(|(_, it)| it.upgrade())
        {
            return Ok(provider);
        }
        let provider = Arc::new(quietly(|| load(path, name, address))?);
        open.push((key, Arc::downgrade(&provider)));
        Ok(provider)
    }

    /// It belongs to the process that this one was forked from.
    pub fn is_inherited(&self) -> bool {
        self.fabric.birth.is_inherited()
    }

    pub fn open_endpoint(self: Arc<Self>) -> io::Result<Opened> {
        quietly(|| open_endpoint(self))
    }
}

/// These wait inside a call for the peer to answer a connection, the removal of its address, or a close, and
/// abort if a connection gets no answer. So they get a thread to answer with, and nothing of theirs is closed.
fn is_psm(provider: &str) -> bool {
    provider.starts_with("psm")
}

fn load(path: &Path, provider: &str, address: IpAddr) -> io::Result<Provider> {
    type OpenFabric = unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, Opaque) -> c_int;
    type GetInfo = unsafe extern "C" fn(
        u32,
        *const c_char,
        *const c_char,
        u64,
        *const fi_info,
        *mut *mut fi_info,
    ) -> c_int;
    let unloadable = |error: libloading::Error| {
        io::Error::other(format!(
            "RIPSTOP_BRIDGE_LIBRARY: {}",
            std::error::Error::source(&error).unwrap_or(&error)
        ))
    };
    // SAFETY: the user vouches that it is a libfabric, which has these functions with these types. It binds
    // its own symbols rather than ours, and is never unloaded. The hints and the list are its own.
    unsafe {
        let library =
            Library::open(Some(path), RTLD_NOW | RTLD_LOCAL | libc::RTLD_DEEPBIND).map_err(unloadable)?;
        let library = mem::ManuallyDrop::new(library);
        if library.get::<Opaque>("fi_prov_ini").is_ok() {
            return Err(io::Error::other(
                "RIPSTOP_BRIDGE_LIBRARY is ripstop or a provider, not another libfabric",
            ));
        }
        let getinfo: GetInfo = *library.get("fi_getinfo").map_err(unloadable)?;
        let dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info =
            *library.get("fi_dupinfo").map_err(unloadable)?;
        let freeinfo: unsafe extern "C" fn(*mut fi_info) = *library.get("fi_freeinfo").map_err(unloadable)?;
        let open_fabric: OpenFabric = *library.get("fi_fabric").map_err(unloadable)?;

        let name = CString::new(provider)?;
        let hints = dupinfo(ptr::null()).as_mut().ok_or(io::ErrorKind::OutOfMemory)?;
        (hints.caps, hints.mode) = (FI_MSG, FI_CONTEXT | FI_CONTEXT2 | FI_ASYNC_IOV | FI_RX_CQ_DATA);
        ((*hints.ep_attr).r#type, (*hints.ep_attr).max_msg_size) = (FI_EP_RDM, PACKET_MAX);
        (*hints.domain_attr).mr_mode =
            FI_MR_LOCAL | FI_MR_ALLOCATED | FI_MR_VIRT_ADDR | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
        (*hints.domain_attr).threading = FI_THREAD_SAFE;
        if is_psm(provider) {
            (*hints.domain_attr).data_progress = FI_PROGRESS_AUTO;
        }
        (*hints.domain_attr).resource_mgmt = FI_RM_ENABLED;
        (*hints.fabric_attr).prov_name = name.as_ptr().cast_mut();
        let (node, mut list) = (CString::new(address.to_string())?, ptr::null_mut());
        // A network that has IP addresses should use the endpoint's.
        let found = [(node.as_ptr(), FI_SOURCE), (ptr::null(), 0)]
            .into_iter()
            .any(|(node, flags)| getinfo(version(1, 9), node, ptr::null(), flags, hints, &mut list) == 0);
        (*hints.fabric_attr).prov_name = ptr::null_mut();
        freeinfo(hints);
        if !found {
            return Err(io::Error::other(format!(
                "{} offers no provider {provider}; is FI_PROVIDER set?",
                path.display()
            )));
        }
        let info = Info(list, freeinfo);
        let fabric =
            Object::open("fi_fabric", &[], |out| open_fabric((*list).fabric_attr, out, NULL) as isize)?;
        Ok(Provider {
            shared_domain: is_psm(provider).then(|| open_domain(&fabric, &info)).transpose()?,
            fabric,
            mr_mode: (*(*list).domain_attr).mr_mode,
            never_lets_go: is_psm(provider),
            info,
        })
    }
}

fn open_domain(fabric: &Arc<Object>, info: &Info) -> io::Result<Arc<Object>> {
    let raw = fabric.cast::<fid_fabric>();
    // SAFETY: the fabric is open, and was made from this list.
    unsafe { Object::open("fi_domain", &[fabric], |out| call!(raw, ops.domain(raw, info.0, out, NULL))) }
}

fn open_endpoint(provider: Arc<Provider>) -> io::Result<Opened> {
    let own_domain = || open_domain(&provider.fabric, &provider.info);
    let (domain, info) = (provider.shared_domain.clone().map_or_else(own_domain, Ok)?, provider.info.0);
    let raw = domain.cast::<fid_domain>();
    // SAFETY: these are the calls of `fi_setup(7)`, each on an open object.
    unsafe {
        let av = Object::open("fi_av_open", &[&domain], |out| {
            call!(raw, ops.av_open(raw, &mut mem::zeroed(), out, NULL))
        })?;
        let [sends_max, receives_max] =
            [(*(*info).tx_attr).size, (*(*info).rx_attr).size].map(|size| size.min(OPERATIONS_MAX));
        let open_cq = |wait_obj| {
            let mut attr = fi_cq_attr {
                size: sends_max + receives_max,
                format: FI_CQ_FORMAT_MSG,
                wait_obj,
                ..mem::zeroed()
            };
            Object::open("fi_cq_open", &[&domain], |out| call!(raw, ops.cq_open(raw, &mut attr, out, NULL)))
        };
        let may_sleep = Arc::strong_count(&provider) <= SLEEPERS_MAX;
        let cq = may_sleep
            .then(|| open_cq(FI_WAIT_FD).ok())
            .flatten()
            .map_or_else(|| open_cq(FI_WAIT_NONE), Ok)?;
        let ep =
            Object::open("fi_endpoint", &[&av, &cq], |out| call!(raw, ops.endpoint(raw, info, out, NULL)))?;
        check("fi_ep_bind", call!(ep.raw, ops.bind(ep.raw, av.raw, 0)))?;
        check("fi_ep_bind", call!(ep.raw, ops.bind(ep.raw, cq.raw, FI_TRANSMIT | FI_RECV)))?;
        check("fi_enable", call!(ep.raw, ops.control(ep.raw, FI_ENABLE, NULL)))?;
        let mut fd: RawFd = -1;
        let waitable =
            may_sleep && call!(cq.raw, ops.control(cq.raw, FI_GETWAIT, (&raw mut fd).cast())) == 0 && fd >= 0;
        Ok(Opened {
            ep,
            cq,
            av,
            domain,
            provider,
            sends_max,
            receives_max,
            descriptor: waitable.then_some(fd),
        })
    }
}
