//! The library, a device, and its registrations and windows.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::{io, mem};

use ripstop_abi::verbs::*;
use ripstop_memory::Span;
use ripstop_os::process::{Birth, Global, lock};
use rustix::process::{Resource, geteuid, getrlimit};

macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
            /// Older libraries lack these two.
            ibv_reg_mr_iova2: Option<unsafe extern "C" fn(*mut ibv_pd, *const u8, usize, u64, u32) -> *mut ibv_mr>,
            ibv_is_fork_initialized: Option<unsafe extern "C" fn() -> c_int>,
        }

        impl Functions {
            fn load() -> Result<Self, libloading::Error> {
                // SAFETY: the library has these functions with these types, and is never unloaded.
                unsafe {
                    let library = Box::leak(Box::new(libloading::Library::new("libibverbs.so.1")?));
                    Ok(Functions {
                        $($name: *library.get(stringify!($name))?,)*
                        ibv_reg_mr_iova2: library.get("ibv_reg_mr_iova2").ok().map(|it| *it),
                        ibv_is_fork_initialized: library.get("ibv_is_fork_initialized").ok().map(|it| *it),
                    })
                }
            }
        }
    };
}

functions! {
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list(*mut *mut ibv_device) -> ();
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
    ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    ibv_ack_async_event(*mut ibv_async_event) -> ();
    ibv_event_type_str(c_int) -> *const c_char;
    ibv_wc_status_str(c_int) -> *const c_char;
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr(*mut ibv_pd, *const u8, usize, u32) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_resize_cq(*mut ibv_cq, c_int) -> c_int;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(*mut ibv_cq, u32) -> ();
    ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    ibv_destroy_srq(*mut ibv_srq) -> c_int;
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_query_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int, *mut ibv_qp_init_attr) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
}

#[inline(always)]
pub fn check(call: &str, result: c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(failure(call, result)) }
}

#[cold]
fn failure(call: &str, result: c_int) -> io::Error {
    io::Error::other(format!("{call}: {}", io::Error::from_raw_os_error(result.abs())))
}

/// An object of the library's, which is destroyed before whatever its owner declares after it.
pub struct Owned<T> {
    pub raw: *mut T,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    birth: Birth,
}

// SAFETY: libibverbs lets any thread use any object at any time.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: libibverbs lets calls on one object overlap.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// # Safety
    /// `raw` is null or a new object, which `destroy` ends.
    pub unsafe fn new(
        call: &str,
        raw: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        match raw.is_null() {
            true => Err(io::Error::other(format!("{call}: {}", io::Error::last_os_error()))),
            false => Ok(Owned { raw, destroy, birth: Birth::here() }),
        }
    }

    pub fn is_inherited(&self) -> bool {
        self.birth.is_inherited()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // A forked child shares its parent's objects in the kernel.
        if !self.birth.is_inherited() {
            // SAFETY: it is live, and whatever was made from it holds its owner.
            unsafe { (self.destroy)(self.raw) };
        }
    }
}

type Advise = unsafe extern "C" fn(*mut ibv_pd, c_int, u32, *mut ibv_sge, u32) -> c_int;

/// The call that prefetches pages, if reliable connections can read and write memory that is paged on demand.
fn on_demand_paging(context: &Owned<ibv_context>) -> Option<Advise> {
    // SAFETY: an extended context follows as many bytes of its `verbs_context` as the word before it says. The query
    // writes no more than it is given room for.
    unsafe {
        let has_all = (*context.raw).abi_compat == usize::MAX
            && *context.raw.cast::<usize>().sub(1) >= size_of::<verbs_context>() + size_of::<ibv_context>();
        let calls = has_all.then(|| &*context.raw.cast::<verbs_context>().sub(1))?;
        let mut limits: ibv_device_attr_ex = mem::zeroed();
        let outcome =
            calls.query_device_ex?(context.raw, std::ptr::null(), &mut limits, size_of_val(&limits));
        let ibv_odp_caps { general_caps, per_transport_caps: [reliable, ..] } = limits.odp_caps;
        let wanted = IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_WRITE;
        let has_paging = general_caps as u32 & IBV_ODP_SUPPORT != 0 && reliable & wanted == wanted;
        calls.advise_mr.filter(|_| outcome == 0 && has_paging)
    }
}

/// An open device and its protection domain, which all the process's endpoints share.
pub struct Device {
    pub pd: Owned<ibv_pd>,
    pub context: Owned<ibv_context>,
    pub verbs: &'static Functions,
    pub ops: ibv_context_ops,
    pub limits: ibv_device_attr,
    name: String,
    failed: AtomicBool,
    /// The kernel gives a forked child copies of registered pages, so the parent keeps its own.
    pub survives_fork: bool,
    /// Only if it has on-demand paging.
    advise: Option<Advise>,
    /// The bytes that the process may pin, and those that its regions have.
    pub lockable: usize,
    pub region_bytes: AtomicUsize,
    /// The addresses of the queue pairs that have taken their last buffer from a shared queue.
    pub drained: Mutex<Vec<usize>>,
}

impl Device {
    pub fn open(name: &str) -> io::Result<Arc<Device>> {
        static OPEN: Global<Vec<Weak<Device>>> = Global::new(Vec::new());
        let mut open = OPEN.lock();
        open.retain(|device| {
            device.upgrade().is_some_and(|it| !it.pd.birth.is_inherited() && !it.has_failed())
        });
        if let Some(device) = open.iter().filter_map(Weak::upgrade).find(|device| device.name == name) {
            return Ok(device);
        }
        let device = Arc::new(Device::open_anew(name)?);
        open.push(Arc::downgrade(&device));
        Ok(device)
    }

    fn open_anew(name: &str) -> io::Result<Device> {
        static FUNCTIONS: OnceLock<Result<Functions, String>> = OnceLock::new();
        let verbs =
            FUNCTIONS.get_or_init(|| Functions::load().map_err(|_| "cannot load libibverbs.so.1".into()));
        let verbs = verbs.as_ref().map_err(|problem| io::Error::other(problem.clone()))?;
        // SAFETY: the list has `count` devices until it is freed, and each later call is on a live object.
        unsafe {
            let mut count = 0;
            let list = (verbs.ibv_get_device_list)(&mut count);
            let mut devices =
                (0..if list.is_null() { 0 } else { count as usize }).map(|index| *list.add(index));
            let found =
                devices.find(|&device| CStr::from_ptr((*device).name.as_ptr()).to_bytes() == name.as_bytes());
            let context = found
                .map(|it| Owned::new("ibv_open_device", (verbs.ibv_open_device)(it), verbs.ibv_close_device));
            if !list.is_null() {
                (verbs.ibv_free_device_list)(list);
            }
            let context =
                context.ok_or_else(|| io::Error::other(format!("libibverbs has no driver for {name}")))??;
            let mut limits = mem::zeroed();
            check("ibv_query_device", (verbs.ibv_query_device)(context.raw, &mut limits))?;
            rustix::io::ioctl_fionbio(BorrowedFd::borrow_raw((*context.raw).async_fd), true)?;
            let pd = Owned::new("ibv_alloc_pd", (verbs.ibv_alloc_pd)(context.raw), verbs.ibv_dealloc_pd)?;
            Ok(Device {
                pd,
                ops: (*context.raw).ops,
                advise: on_demand_paging(&context),
                lockable: (getrlimit(Resource::Memlock).current.filter(|_| !geteuid().is_root()))
                    .map_or(usize::MAX, |bytes| bytes as usize),
                region_bytes: 0.into(),
                context,
                verbs,
                limits,
                name: name.into(),
                failed: false.into(),
                survives_fork: verbs.ibv_is_fork_initialized.is_some_and(|ask| ask() == IBV_FORK_UNNEEDED),
                drained: Mutex::default(),
            })
        }
    }

    pub fn pages_on_demand(&self) -> bool {
        self.advise.is_some()
    }

    /// Returns once the adapter has the segment's pages.
    pub fn prefetch(&self, mut segment: ibv_sge, advice: c_int) -> io::Result<()> {
        let advise = self.advise.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the domain is live, and the kernel checks the segment against its registration.
        check("ibv_advise_mr", unsafe {
            advise(self.pd.raw, advice, IBV_ADVISE_MR_FLAG_FLUSH, &mut segment, 1)
        })
    }

    pub fn port(&self, number: u8) -> io::Result<ibv_port_attr> {
        // SAFETY: the context is live, and the structure is all integers.
        unsafe {
            let mut attributes = mem::zeroed();
            check("ibv_query_port", (self.verbs.ibv_query_port)(self.context.raw, number, &mut attributes))?;
            Ok(attributes)
        }
    }

    /// Where a partition is in a port's table of so many. The top bit of a key only tells of full membership.
    pub fn partition_index(&self, port: u8, table_len: u16, partition: u16) -> Option<u16> {
        let key = |index: u16| {
            let mut key = 0;
            // SAFETY: the context is live, and the call writes one key.
            let found =
                unsafe { (self.verbs.ibv_query_pkey)(self.context.raw, port, index.into(), &mut key) };
            (found == 0).then_some((u16::from_be(key), index))
        };
        let keys = (0..table_len).filter_map(key).filter(|(key, _)| (key ^ partition) << 1 == 0);
        keys.max().map(|(_, index)| index)
    }

    /// Readable when it has an event.
    pub fn events(&self) -> BorrowedFd<'_> {
        // SAFETY: the context keeps it open.
        unsafe { BorrowedFd::borrow_raw((*self.context.raw).async_fd) }
    }

    /// The failure of a queue pair or a port shows in the next send, so those are only logged.
    pub fn take_events(&self) {
        // SAFETY: the context is live, and each event is acknowledged.
        unsafe {
            let mut event = mem::zeroed();
            while (self.verbs.ibv_get_async_event)(self.context.raw, &mut event) == 0 {
                let fatal =
                    matches!(event.event_type, IBV_EVENT_DEVICE_FATAL | IBV_EVENT_CQ_ERR | IBV_EVENT_SRQ_ERR);
                self.failed.fetch_or(fatal, Relaxed);
                // Destroying the queue pair waits for the acknowledgement, and then takes it off the list.
                if event.event_type == IBV_EVENT_QP_LAST_WQE_REACHED {
                    lock(&self.drained).push(event.element.addr());
                }
                let serious = fatal || event.event_type == IBV_EVENT_PORT_ERR;
                let what =
                    CStr::from_ptr((self.verbs.ibv_event_type_str)(event.event_type)).to_string_lossy();
                log::log!(
                    if serious { log::Level::Error } else { log::Level::Debug },
                    "{}: {what}",
                    self.name
                );
                (self.verbs.ibv_ack_async_event)(&mut event);
            }
        }
    }

    /// Nothing that was made on it can be trusted any more.
    pub fn has_failed(&self) -> bool {
        self.failed.load(Relaxed)
    }

    pub fn describe(&self, status: c_int) -> String {
        // SAFETY: it takes any number, and returns a constant string.
        unsafe { CStr::from_ptr((self.verbs.ibv_wc_status_str)(status)) }.to_string_lossy().into()
    }
}

/// Memory that the device can reach. Dropping it ends that, for the peers' adapters too.
pub struct Mr {
    pub mr: Owned<ibv_mr>,
    _device: Arc<Device>,
}

impl Mr {
    /// Peers reach it at `address`, or else at its own.
    pub fn new(device: &Arc<Device>, memory: Span<'_>, access: u32, address: Option<u64>) -> io::Result<Mr> {
        let verbs = device.verbs;
        // SAFETY: registering touches no byte. The kernel checks the range, and keeps its pages meanwhile.
        let mr = unsafe {
            let (pd, start, len) = (device.pd.raw, memory.as_ptr(), memory.len());
            let raw = match (verbs.ibv_reg_mr_iova2, address) {
                (Some(register), _) => {
                    register(pd, start, len, address.unwrap_or(start.addr() as u64), access)
                }
                (None, None) => (verbs.ibv_reg_mr)(pd, start, len, access & !IBV_ACCESS_RELAXED_ORDERING),
                (None, Some(_)) => return Err(io::Error::other("libibverbs is too old")),
            };
            Owned::new("cannot register memory (see ulimit -l)", raw, verbs.ibv_dereg_mr)
        }?;
        Ok(Mr { mr, _device: device.clone() })
    }

    /// The local key and the remote one.
    pub fn keys(&self) -> (u32, u32) {
        // SAFETY: it is live.
        unsafe { ((*self.mr.raw).lkey, (*self.mr.raw).rkey) }
    }
}

/// A memory window of type 2.
pub struct Mw {
    pub mw: Owned<ibv_mw>,
    _device: Arc<Device>,
}

impl Mw {
    pub fn new(device: &Arc<Device>) -> io::Result<Mw> {
        let (alloc, dealloc) =
            device.ops.alloc_mw.zip(device.ops.dealloc_mw).ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the domain is live.
        let mw = unsafe { Owned::new("ibv_alloc_mw", alloc(device.pd.raw, IBV_MW_TYPE_2), dealloc) }?;
        Ok(Mw { mw, _device: device.clone() })
    }

    /// Its lowest byte is ours to choose, and changes with each binding.
    pub fn key(&self) -> u32 {
        // SAFETY: it is live.
        unsafe { (*self.mw.raw).rkey }
    }

    /// After a bind has been posted. The driver names the window by this in the next.
    pub fn set_key(&mut self, key: u32) {
        // SAFETY: it is live, and only ours.
        unsafe { (*self.mw.raw).rkey = key }
    }
}
