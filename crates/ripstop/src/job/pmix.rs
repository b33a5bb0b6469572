//! PMIx, through the launcher's own `libpmix`, which is loaded only when it is needed.
//!
//! The layouts and numbers below are the PMIx standard's.

use std::ffi::{CStr, CString, c_char, c_int};
use std::path::Path;
use std::ptr::{null, null_mut};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

const LIBRARY: &str = "libpmix.so.2";
const KEY: &CStr = c"ripstop.address";
const JOB_SIZE: &CStr = c"pmix.job.size";
const COLLECT_DATA: &[u8] = b"pmix.collect";
const SCOPE_GLOBAL: u8 = 3;
const EVERY_RANK: u32 = u32::MAX - 1;
const BOOL: u16 = 1;
const STRING: u16 = 3;
const UINT32: u16 = 14;

#[repr(C)]
#[derive(Clone, Copy)]
struct Process {
    namespace: [u8; 256],
    rank: u32,
}

/// The union is three words, of which our types use the first.
#[repr(C)]
struct Value {
    kind: u16,
    data: [usize; 3],
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

struct Pmix {
    init: unsafe extern "C" fn(*mut Process, *const Info, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *const Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Process, usize, *const Info, usize) -> c_int,
    get: unsafe extern "C" fn(*const Process, *const c_char, *const Info, usize, *mut *mut Value) -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}

pub(super) fn exchange(own: &str) -> Result<Vec<String>, String> {
    let pmix = Pmix::load().map_err(|error| {
        let detail = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
        format!("{detail}; put the directory of the launcher's {LIBRARY} in LD_LIBRARY_PATH")
    })?;
    let own = CString::new(own).map_err(|error| error.to_string())?;
    let own = Value { kind: STRING, data: [own.as_ptr().expose_provenance(), 0, 0] };
    let mut collect = Info { key: [0; 512], flags: 0, value: Value { kind: BOOL, data: [1, 0, 0] } };
    collect.key[..COLLECT_DATA.len()].copy_from_slice(COLLECT_DATA);
    let mut process = Process { namespace: [0; 256], rank: 0 };
    // SAFETY: every pointer is to a live value of the standard's layout, and the library copies what it keeps.
    unsafe {
        pmix.check("PMIx_Init", (pmix.init)(&mut process, null(), 0))?;
        pmix.check("PMIx_Put", (pmix.put)(SCOPE_GLOBAL, KEY.as_ptr(), &own))?;
        pmix.check("PMIx_Commit", (pmix.commit)())?;
        pmix.check("PMIx_Fence", (pmix.fence)(null(), 0, &collect, 1))?;
    }
    let size = pmix.get(Process { rank: EVERY_RANK, ..process }, JOB_SIZE, UINT32)? as u32;
    let addresses =
        (0..size).map(|rank| pmix.address(Process { rank, ..process })).collect::<Result<_, _>>()?;
    // SAFETY: both calls take null arrays. The fence keeps a rank from leaving while another still asks for its
    // address.
    unsafe {
        pmix.check("PMIx_Fence", (pmix.fence)(null(), 0, null(), 0))?;
        pmix.check("PMIx_Finalize", (pmix.finalize)(null(), 0))?;
    }
    Ok(addresses)
}

impl Pmix {
    /// Open MPI 5 says where its own libraries are. Otherwise the system's search finds it.
    fn load() -> Result<Pmix, libloading::Error> {
        let beside = std::env::var_os("OMPI_LIBDIR_LOC").map(|directory| Path::new(&directory).join(LIBRARY));
        let path = beside.filter(|path| path.exists()).unwrap_or(LIBRARY.into());
        // SAFETY: any PMIx has these functions with these types. Its plug-ins need its symbols to be global,
        // and it is never unloaded, since it may have left threads and exit handlers.
        unsafe {
            let library = Box::leak(Box::new(Library::open(Some(&path), RTLD_NOW | RTLD_GLOBAL)?));
            Ok(Pmix {
                init: *library.get("PMIx_Init")?,
                put: *library.get("PMIx_Put")?,
                commit: *library.get("PMIx_Commit")?,
                fence: *library.get("PMIx_Fence")?,
                get: *library.get("PMIx_Get")?,
                finalize: *library.get("PMIx_Finalize")?,
                error_string: *library.get("PMIx_Error_string")?,
            })
        }
    }

    fn check(&self, call: &str, status: c_int) -> Result<(), String> {
        // SAFETY: it takes any number, and returns a static C string.
        let name = || unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy();
        if status == 0 { Ok(()) } else { Err(format!("{call} failed with {}", name())) }
    }

    /// The first word of a value, which must be of this kind.
    fn get(&self, process: Process, key: &CStr, kind: u16) -> Result<usize, String> {
        let mut found = null_mut();
        // SAFETY: on success the library has allocated a value with `malloc`, and it is ours to free.
        let value = unsafe {
            self.check("PMIx_Get", (self.get)(&process, key.as_ptr(), null(), 0, &mut found))?;
            let value = found.as_ref().filter(|value| value.kind == kind).map(|value| match kind {
                UINT32 => (&raw const value.data).cast::<u32>().read() as usize,
                _ => value.data[0],
            });
            libc::free(found.cast());
            value
        };
        value.filter(|&word| word != 0).ok_or_else(|| format!("{key:?} has a value of the wrong type"))
    }

    fn address(&self, process: Process) -> Result<String, String> {
        let text = std::ptr::with_exposed_provenance_mut::<c_char>(self.get(process, KEY, STRING)?);
        // SAFETY: a string value points to a C string from `malloc`, which is ours to free.
        unsafe {
            let address = CStr::from_ptr(text).to_string_lossy().into_owned();
            libc::free(text.cast());
            Ok(address)
        }
    }
}
