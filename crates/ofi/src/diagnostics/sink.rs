//! `fi_open`, through which a caller has our log sent to its own.

use std::ffi::{CString, c_char, c_int};

use log::{Level, Record};
use ripstop_abi::*;
use ripstop_runtime::Global;

use crate::call::{Error, Result, check_flags, int, invalid, non_null, read, text, unsupported};
use crate::diagnostics::logging;
use crate::objects::handles::refuse;
use crate::objects::{Class, Object, class_of};
use crate::plugin;

/// The caller's functions. It may leave any of them to us.
#[derive(Clone, Copy)]
pub struct Sink(fi_ops_log);

static SINK: Global<Option<Sink>> = Global::new(None);

impl Sink {
    pub fn current() -> Option<Sink> {
        *SINK.lock()
    }

    /// `None` if the caller leaves that to `FI_LOG_LEVEL`.
    pub fn wants(self, level: Level) -> Option<bool> {
        // SAFETY: the program's log functions may be called until it closes the object.
        self.0
            .enabled
            .map(|enabled| unsafe { enabled(plugin::provider(), number(level), FI_LOG_CORE, 0) } != 0)
    }

    /// Returns `false` if the caller leaves the writing to us.
    pub fn write(self, record: &Record<'_>, line: &str) -> bool {
        let Some(log) = self.0.log else { return false };
        let [place, line] =
            [record.target().into(), format!("{line}\n")].map(|text| CString::new(text).unwrap_or_default());
        let (level, at) = (number(record.level()), record.line().unwrap_or(0) as c_int);
        // SAFETY: the program's log function may be called until it closes the object, and both strings outlive
        // the call.
        unsafe { log(plugin::provider(), level, FI_LOG_CORE, place.as_ptr(), at, line.as_ptr()) };
        true
    }
}

fn number(level: Level) -> u32 {
    match level {
        Level::Error | Level::Warn => FI_LOG_WARN,
        Level::Info => FI_LOG_INFO,
        Level::Debug | Level::Trace => FI_LOG_DEBUG,
    }
}

/// What `fi_open` gives, for the caller to bind its sink to.
struct Importer;

impl Class for Importer {
    type Header = fid;
    const CLASS: usize = FI_CLASS_LOG;

    unsafe fn bind(_: &Object<Self>, other: *mut fid, flags: u64) -> Result {
        check_flags(flags, 0)?;
        // SAFETY: `other` is open, and one of this class is a `fid_logging`, whose table is ours to set.
        unsafe {
            if class_of(other)? != FI_CLASS_LOG {
                return Err(invalid("only a fid_logging can take the log"));
            }
            let (ops, mut sink) = (read((*other.cast::<fid_logging>()).ops)?, SINK.lock());
            if sink.is_some() {
                return Err(Error(FI_EALREADY));
            }
            (*other).ops = &IMPORTED;
            *sink = Some(Sink(ops));
        }
        logging::start();
        Ok(())
    }
}

static IMPORTED: fi_ops = fi_ops {
    size: size_of::<fi_ops>(),
    close,
    bind: refuse::<*mut fid, u64>,
    control: refuse::<c_int, Opaque>,
    ops_open: unsupported,
    tostr: unsupported,
    ops_set: unsupported,
};

extern "C" fn close(_: *mut fid) -> c_int {
    *SINK.lock() = None;
    logging::start();
    0
}

/// We cache no registrations, so there is no `mr_cache` to open.
pub unsafe extern "C" fn fi_open(
    _version: u32,
    name: *const c_char,
    _attr: Opaque,
    _attr_len: usize,
    flags: u64,
    out: *mut *mut fid,
    context: Opaque,
) -> c_int {
    // SAFETY: `name` is null or a C string, and `out` is null or a place for the object.
    int(|| unsafe {
        match text(non_null(name)?).is_some_and(|name| name.eq_ignore_ascii_case("logging")) {
            true => check_flags(flags, 0).and_then(|()| Object::open(out, context, |fid| fid, Importer)),
            false => Err(Error(FI_ENOSYS)),
        }
    })
}
