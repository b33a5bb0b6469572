//! The least MPI program, for any MPI and with no compiler: these two calls are alike in every ABI.

use std::ffi::{c_char, c_int};
use std::path::Path;
use std::ptr::null_mut;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};

use crate::{Error, Result};

/// Loads a file that the user vouches is an MPI, starts it and stops it.
pub fn init_and_finalize(path: &Path) -> Result {
    let check = |call, code: c_int| match code {
        0 => Ok(()),
        _ => Err(Error::Call { call, reason: format!("error {code}") }),
    };
    // SAFETY: the standard gives the functions these types, and the library is never unloaded. Open MPI's
    // plug-ins need its symbols to be global.
    unsafe {
        let library = Box::leak(Box::new(Library::open(Some(path), RTLD_LAZY | RTLD_GLOBAL)?));
        let init =
            library.get::<unsafe extern "C" fn(*mut c_int, *mut *mut *mut c_char) -> c_int>("MPI_Init")?;
        let finalize = library.get::<unsafe extern "C" fn() -> c_int>("MPI_Finalize")?;
        check("MPI_Init", init(null_mut(), null_mut()))?;
        check("MPI_Finalize", finalize())
    }
}
