//! Taking a library's log for a while, through `fi_open`.

use std::cell::RefCell;
use std::ffi::{c_char, c_int};
use std::ptr;

use ripstop_abi::*;

use crate::Result;
use crate::library::{API_VERSION, Library, text};

thread_local! {
    static HEARD: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

static OPS: fi_ops_log =
    fi_ops_log { size: size_of::<fi_ops_log>(), enabled: Some(enabled), ready: None, log: Some(log) };

extern "C" fn enabled(_: *const fi_provider, level: u32, _: u32, _: u64) -> c_int {
    (level == FI_LOG_WARN).into()
}

unsafe extern "C" fn log(
    _: *const fi_provider,
    _: u32,
    _: u32,
    _: *const c_char,
    _: c_int,
    line: *const c_char,
) {
    // SAFETY: the library passes a C string.
    let line = unsafe { text(line) };
    HEARD.with_borrow_mut(|heard| heard.push(line.trim_end().into()));
}

type Open = unsafe extern "C" fn(u32, *const c_char, Opaque, usize, u64, *mut *mut fid, Opaque) -> c_int;

impl Library {
    /// Does `work`, and returns the warnings that the library gave on this thread meanwhile.
    pub fn overhear<T>(&self, work: impl FnOnce() -> T) -> Result<(T, Vec<String>)> {
        let null = ptr::null_mut();
        // It is leaked, since the library keeps it if `work` panics.
        let own =
            fid_logging { fid: fid { fclass: FI_CLASS_LOG, context: null, ops: ptr::null() }, ops: &OPS };
        let own: *mut fid = Box::into_raw(Box::new(own)).cast();
        let mut importer: *mut fid = ptr::null_mut();
        // SAFETY: these are the calls of `fi_import_log`, and each object is closed once.
        unsafe {
            let open: Open = *self.file.get("fi_open")?;
            self.check(
                "fi_open",
                open(API_VERSION, c"logging".as_ptr(), null, 0, 0, &mut importer, null) as isize,
            )?;
            let bound = ((*(*importer).ops).bind)(importer, own, 0);
            ((*(*importer).ops).close)(importer);
            self.check("fi_bind", bound as isize)?;
            let outcome = work();
            ((*(*own).ops).close)(own);
            Ok((outcome, HEARD.take()))
        }
    }
}
