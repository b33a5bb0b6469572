//! The fabric objects, and their handles. To C an object is its public header; to us it is an `Arc`, of which the caller owns one count.
//! Children and bindings hold more, and that is what makes an object too busy to close.

pub mod av;
pub mod counter;
pub mod cq;
pub mod domain;
pub mod eq;
pub mod exposure;
pub mod fabric;
pub mod handles;
pub mod mr;
pub mod sets;

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::ops::Deref;
use std::sync::Arc;

use ripstop_abi::*;
use ripstop_runtime::Birth;

use crate::call::{Error, Result, int, invalid, non_null, unsupported};
use crate::heap;

/// The body of a fabric object.
pub trait Class: Sized + Send + Sync + 'static {
    /// The C structure, which starts with a `fid`.
    type Header: Copy;
    const CLASS: usize;
    const OPS: &'static fi_ops = &fi_ops {
        size: size_of::<fi_ops>(),
        close: close::<Self>,
        bind: bind::<Self>,
        control: control::<Self>,
        ops_open: unsupported,
        tostr: unsupported,
        ops_set: unsupported,
    };

    /// Closes a forked child's copy. Threads that the child lacks may hold its locks, so it is not dropped.
    fn close_inherited(this: Shared<Self>) {
        std::mem::forget(this);
    }

    /// The last step before it is dropped, and the last chance to refuse that.
    fn close(_this: &Object<Self>) -> Result {
        Ok(())
    }

    /// # Safety
    /// `other` is null or an open object.
    unsafe fn bind(_this: &Object<Self>, _other: *mut fid, _flags: u64) -> Result {
        Err(Error(FI_ENOSYS))
    }

    /// # Safety
    /// `argument` is null, or of the type that the command names.
    unsafe fn control(_this: &Object<Self>, _command: c_int, _argument: Opaque) -> Result {
        Err(Error(FI_ENOSYS))
    }
}

#[repr(C)]
pub struct Object<T: Class> {
    /// The caller may change its context.
    header: UnsafeCell<T::Header>,
    body: T,
    birth: Birth,
}

// SAFETY: the header's pointers are to constant tables, or are the caller's and never followed.
unsafe impl<T: Class> Send for Object<T> {}
// SAFETY: the header's pointers are never followed by us, and we do not write it once it is shared.
unsafe impl<T: Class> Sync for Object<T> {}

pub type Shared<T> = Arc<Object<T>>;

impl<T: Class> Deref for Object<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.body
    }
}

impl<T: Class> Object<T> {
    /// Makes an object and gives it to the caller.
    ///
    /// # Safety
    /// `out` is null or valid for writing.
    pub unsafe fn open(
        out: *mut *mut T::Header,
        context: Opaque,
        header: impl FnOnce(fid) -> T::Header,
        body: T,
    ) -> Result {
        let out = non_null(out)?;
        // `Arc::new` aborts if it fails, which it cannot while the reserve is there.
        if !heap::has_reserve() {
            return Err(Error(FI_ENOMEM));
        }
        let header = UnsafeCell::new(header(fid { fclass: T::CLASS, context, ops: T::OPS }));
        // SAFETY: it is not null, so it is valid.
        unsafe {
            out.write(
                Arc::into_raw(Arc::new(Object { header, body, birth: Birth::here() })).cast_mut().cast(),
            )
        };
        Ok(())
    }

    /// For the object that a call was made through, whose table is proof of its class.
    ///
    /// # Safety
    /// The pointer is to an open object of this class.
    #[inline(always)]
    pub unsafe fn of<'a, H>(pointer: *mut H) -> &'a Self {
        // SAFETY: the header is the object's first field.
        unsafe { &*pointer.cast() }
    }

    /// For an object that was passed as an argument.
    ///
    /// # Safety
    /// The pointer is null or to an open object.
    pub unsafe fn checked<'a>(pointer: *mut fid) -> Result<&'a Self> {
        // SAFETY: every object starts with a `fid`, which says what the rest is.
        unsafe {
            match class_of(pointer)? == T::CLASS {
                true => Ok(Self::of(pointer)),
                false => Err(invalid("an object is not of the class that the call needs")),
            }
        }
    }

    /// What C calls it.
    pub fn fid(&self) -> *mut fid {
        std::ptr::from_ref(self).cast_mut().cast()
    }

    /// Keeps the object busy for as long as the result lives.
    pub fn share(&self) -> Shared<T> {
        let pointer = std::ptr::from_ref(self);
        // SAFETY: objects are only ever made in an `Arc`, by `open`.
        unsafe {
            Arc::increment_strong_count(pointer);
            Arc::from_raw(pointer)
        }
    }
}

/// # Safety
/// The pointer is null or to an open object.
pub unsafe fn class_of(pointer: *mut fid) -> Result<usize> {
    // SAFETY: it is not null, so it starts with a `fid`.
    Ok(unsafe { (*non_null(pointer)?).fclass })
}

unsafe extern "C" fn close<T: Class>(pointer: *mut fid) -> c_int {
    int(|| {
        // SAFETY: `open` made this pointer from an `Arc`. This is the caller's count, which it keeps if the object
        // is busy.
        let object = unsafe { Arc::from_raw(pointer.cast::<Object<T>>()) };
        if object.birth.is_inherited() {
            T::close_inherited(object);
            return Ok(());
        }
        let closed = if Arc::strong_count(&object) > 1 { Err(Error(FI_EBUSY)) } else { T::close(&object) };
        closed.inspect_err(|_| std::mem::forget(object))
    })
}

unsafe extern "C" fn bind<T: Class>(pointer: *mut fid, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: the call came through the table of an open object of this class, with another that is open.
    int(|| unsafe { T::bind(Object::of(pointer), other, flags) })
}

unsafe extern "C" fn control<T: Class>(pointer: *mut fid, command: c_int, argument: Opaque) -> c_int {
    // SAFETY: the call came through the table of an open object of this class, with the argument that its command
    // takes.
    int(|| unsafe { T::control(Object::of(pointer), command, argument) })
}
