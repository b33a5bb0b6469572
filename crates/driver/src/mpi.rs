//! A small MPI program, for any MPI and with no compiler: its calls differ between ABIs only in their handles.

use std::ffi::{c_char, c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};

use crate::{Error, Result};

/// `MPI_COMM_WORLD` and `MPI_BYTE` in the ABI of MPICH and Intel MPI. Open MPI's are addresses.
const MPICH_HANDLES: [c_int; 2] = [0x4400_0000, 0x4c00_010d];

/// Loads a file that the user vouches is an MPI and, as one of two ranks, swaps `len` bytes with the other.
pub fn exchange(path: &Path, len: usize) -> Result {
    // SAFETY: the user vouches for the file, which is never unloaded. The handles are those of the ABI that its
    // symbols show. Open MPI's plug-ins need those symbols to be global.
    unsafe {
        let library = Box::leak(Box::new(Library::open(Some(path), RTLD_LAZY | RTLD_GLOBAL)?));
        let address = |name| library.get::<*mut c_void>(name).map(|symbol| symbol.into_raw());
        match address("ompi_mpi_comm_world") {
            Ok(world) => swap(library, [world, address("ompi_mpi_byte")?], len),
            Err(_) => swap(library, MPICH_HANDLES, len),
        }
    }
}

/// # Safety
/// The library is an MPI, and the handles are its `MPI_COMM_WORLD` and `MPI_BYTE`.
unsafe fn swap<H: Copy>(library: &Library, [world, byte]: [H; 2], len: usize) -> Result {
    type Init = unsafe extern "C" fn(*mut c_int, *mut *mut *mut c_char) -> c_int;
    type Rank<H> = unsafe extern "C" fn(H, *mut c_int) -> c_int;
    type Replace<H> =
        unsafe extern "C" fn(*mut u8, c_int, H, c_int, c_int, c_int, c_int, H, *mut u64) -> c_int;
    let fail = |call, reason: String| Error::Call { call, reason };
    let check = |call, code: c_int| if code == 0 { Ok(()) } else { Err(fail(call, format!("error {code}"))) };
    let pattern = |rank: c_int| (0..len).map(move |at| (at % 251) as u8 ^ rank as u8);
    let count = len.try_into().map_err(|_| fail("MPI_Sendrecv_replace", "the message is too long".into()))?;
    // SAFETY: the standard gives the functions these types. The buffer has `count` bytes, and `status` is
    // longer than that of either ABI.
    unsafe {
        check("MPI_Init", library.get::<Init>("MPI_Init")?(null_mut(), null_mut()))?;
        let (mut rank, mut status) = (0, [0; 8]);
        check("MPI_Comm_rank", library.get::<Rank<H>>("MPI_Comm_rank")?(world, &mut rank))?;
        let (other, mut buffer) = (1 - rank, pattern(rank).collect::<Vec<_>>());
        let replace = library.get::<Replace<H>>("MPI_Sendrecv_replace")?;
        let code = replace(buffer.as_mut_ptr(), count, byte, other, 0, other, 0, world, status.as_mut_ptr());
        check("MPI_Sendrecv_replace", code)?;
        if !buffer.into_iter().eq(pattern(other)) {
            return Err(fail("MPI_Sendrecv_replace", "the message was altered".into()));
        }
        check("MPI_Finalize", library.get::<unsafe extern "C" fn() -> c_int>("MPI_Finalize")?())
    }
}
