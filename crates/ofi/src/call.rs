//! What every call from C shares: errors, the guard against panics, and checked use of pointers.

use std::borrow::Cow;
use std::collections::TryReserveError;
use std::ffi::{CStr, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::time::Duration;
use std::{io, ptr, slice};

use ripstop_abi::*;
use ripstop_engine::PostError;
use ripstop_runtime::with_stack;

/// A positive `FI_E*` number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Error(pub c_int);

pub type Result<T = ()> = std::result::Result<T, Error>;

/// An error whose number alone would not say what to fix.
#[cold]
pub fn complain(number: c_int, problem: impl std::fmt::Display) -> Error {
    log::warn!("{problem}");
    Error(number)
}

#[cold]
pub fn invalid(problem: &str) -> Error {
    complain(FI_EINVAL, problem)
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let by_kind = if error.kind() == io::ErrorKind::AddrInUse { libc::EADDRINUSE } else { FI_EINVAL };
        Error(error.raw_os_error().unwrap_or(by_kind))
    }
}

impl From<TryReserveError> for Error {
    fn from(_: TryReserveError) -> Self {
        Error(FI_ENOMEM)
    }
}

impl From<PostError> for Error {
    #[inline]
    fn from(error: PostError) -> Self {
        match error {
            PostError::Full => Error(FI_EAGAIN),
            PostError::NoMemory => Error(FI_ENOMEM),
            PostError::TooLong => complain(FI_EMSGSIZE, error),
            PostError::Firewalled => complain(FI_EFIREWALLADDR, error),
            PostError::Invalid(problem) => invalid(problem),
        }
    }
}

/// What a successful call returns to C.
pub trait Success {
    fn number(self) -> isize;
}

impl Success for () {
    fn number(self) -> isize {
        0
    }
}

impl Success for usize {
    fn number(self) -> isize {
        self as isize
    }
}

/// What C gets for it.
#[inline(always)]
pub fn number<T: Success>(outcome: Result<T>) -> isize {
    match outcome {
        Ok(value) => value.number(),
        Err(Error(number)) => -number as isize,
    }
}

/// Runs the body of a call that returns `ssize_t`.
#[inline(always)]
pub fn ssize<T: Success>(body: impl FnOnce() -> Result<T>) -> isize {
    number(or(Err(Error(FI_EOTHER)), body))
}

/// The same for a post or a poll, which stays on its caller's stack. See [`quick_or`].
#[inline(always)]
pub fn quick_ssize<T: Success>(body: impl FnOnce() -> Result<T>) -> isize {
    quick_number(
        #[inline(always)]
        || number(body()),
    )
}

/// The same for a body that has the [`number`] already.
#[inline(always)]
pub fn quick_number(body: impl FnOnce() -> isize) -> isize {
    quick_or(-FI_EOTHER as isize, body)
}

/// Runs the body of a call that returns `int`.
#[inline(always)]
pub fn int<T: Success>(body: impl FnOnce() -> Result<T>) -> c_int {
    ssize(body) as c_int
}

/// Runs the body of any call, with as much stack as it needs.
#[inline(always)]
pub fn or<T>(on_panic: T, body: impl FnOnce() -> T) -> T {
    quick_or(on_panic, || with_stack(body))
}

/// Only stops a panic, which is a bug of ours and must not unwind into C. The caller may have just 4 KiB of
/// stack to spare, so the deep branches of `body` must ask for more themselves, with [`with_stack`].
#[inline(always)]
pub fn quick_or<T>(on_panic: T, body: impl FnOnce() -> T) -> T {
    // Frames are so much larger on POWER that a post would not fit.
    #[cfg(target_arch = "powerpc64")]
    let body = || with_stack(body);
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(on_panic)
}

/// Fills a slot that is not built.
pub extern "C" fn unsupported() -> isize {
    -FI_ENOSYS as isize
}

/// Stands for any table of which nothing is built.
pub fn unsupported_table<T>() -> *const T {
    #[repr(C)]
    struct Table(usize, [Untyped; 15]);
    static TABLE: Table = Table(size_of::<Table>(), [unsupported; 15]);
    const { assert!(size_of::<T>() <= size_of::<Table>()) };
    (&raw const TABLE).cast()
}

pub fn check_flags(flags: u64, allowed: u64) -> Result {
    match flags & !allowed {
        0 => Ok(()),
        unknown => {
            Err(complain(FI_EBADFLAGS, format_args!("this call does not take the flags {unknown:#x}")))
        }
    }
}

/// A negative time means for ever.
pub fn timeout(milliseconds: c_int) -> Option<Duration> {
    milliseconds.try_into().ok().map(Duration::from_millis)
}

#[inline]
pub fn non_null<T>(pointer: *const T) -> Result<*mut T> {
    if pointer.is_null() { Err(invalid("a required pointer is NULL")) } else { Ok(pointer.cast_mut()) }
}

/// # Safety
/// The pointer is null or valid for reading.
#[inline]
pub unsafe fn read<T: Copy>(pointer: *const T) -> Result<T> {
    // SAFETY: it is not null, so it is valid.
    Ok(unsafe { non_null(pointer)?.read_unaligned() })
}

/// # Safety
/// The pointer is null or valid for writing.
pub unsafe fn write<T>(pointer: *mut T, value: T) -> Result {
    // SAFETY: it is not null, so it is valid.
    non_null(pointer).map(|pointer| unsafe { pointer.write_unaligned(value) })
}

/// Reads a structure of which the caller has only the first `len` bytes; the rest is zero.
///
/// # Safety
/// The pointer is null or valid for that many bytes, and zero is a valid value of every field.
pub unsafe fn read_prefix<T: Copy>(pointer: *const T, len: usize) -> T {
    // SAFETY: no more is copied than both sides have.
    unsafe {
        let mut value: T = std::mem::zeroed();
        if !pointer.is_null() {
            ptr::copy_nonoverlapping(pointer.cast::<u8>(), (&raw mut value).cast(), len.min(size_of::<T>()));
        }
        value
    }
}

/// # Safety
/// The pointer is null or valid for `count` elements for as long as the slice is used.
#[inline]
pub unsafe fn array<'a, T>(pointer: *const T, count: usize) -> Result<&'a [T]> {
    // SAFETY: it is not null, so it is valid.
    if count == 0 { Ok(&[]) } else { Ok(unsafe { slice::from_raw_parts(non_null(pointer)?, count) }) }
}

/// # Safety
/// The pointer is null or a C string, for as long as the text is used.
pub unsafe fn text<'a>(pointer: *const c_char) -> Option<Cow<'a, str>> {
    // SAFETY: it is not null, so it is a C string.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy())
}

/// Copies as much of `text` as fits, with a terminator.
///
/// # Safety
/// The buffer is null or has `len` bytes.
pub unsafe fn copy_text(text: &[u8], buffer: *mut c_char, len: usize) {
    if let (false, Some(room)) = (buffer.is_null(), len.checked_sub(1)) {
        let copied = text.len().min(room);
        // SAFETY: `copied` is less than `len`.
        unsafe {
            ptr::copy_nonoverlapping(text.as_ptr(), buffer.cast(), copied);
            buffer.add(copied).write(0);
        }
    }
}

/// Copies as much of `bytes` as `*len` allows, sets `*len` to their whole length, and says if all fitted.
///
/// # Safety
/// `len` is null or valid, and the buffer is null or has `*len` bytes.
pub unsafe fn copy_out(bytes: &[u8], buffer: Out, len: *mut usize) -> Result<bool> {
    // SAFETY: no more is copied than the buffer has.
    unsafe {
        let copied = read(len)?.min(bytes.len());
        if copied > 0 {
            ptr::copy_nonoverlapping(bytes.as_ptr(), non_null(buffer)?.cast(), copied);
        }
        write(len, bytes.len())?;
        Ok(copied == bytes.len())
    }
}

/// Holds an error entry's data for a caller that gave no buffer, until the next entry is read.
#[derive(Default)]
pub struct ErrorData(Mutex<Vec<u8>>);

impl ErrorData {
    /// Returns `err_data` and `err_data_size`. `lent` is those fields as the caller set them.
    ///
    /// # Safety
    /// A lent buffer is null or as long as it is said to be.
    pub unsafe fn give(&self, bytes: &[u8], lent: Option<(Out, usize)>) -> (Out, usize) {
        if let Some((buffer, room)) = lent.filter(|&(buffer, room)| room > 0 && !buffer.is_null()) {
            let len = room.min(bytes.len());
            // SAFETY: our caller promises that the buffer has room for `len` bytes.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), buffer.cast(), len) };
            return (buffer, len);
        }
        let mut held = ripstop_runtime::lock(&self.0);
        *held = bytes.to_vec();
        (if held.is_empty() { ptr::null_mut() } else { held.as_mut_ptr().cast() }, held.len())
    }
}
