//! C's variadic calls, which stable Rust cannot define. A stub saves the argument registers, and this
//! module makes a `va_list` of them. It is all particular to the processor.

use std::ffi::{c_char, c_int, c_void};

use crate::call::text;

unsafe extern "C" {
    fn vsnprintf(buffer: *mut c_char, len: usize, format: *const c_char, list: *mut c_void) -> c_int;
}

const INTEGER_REGISTERS: usize = if cfg!(target_arch = "x86_64") { 6 } else { 8 };

/// What the stub saved.
#[repr(C)]
pub struct Arguments {
    integers: [usize; INTEGER_REGISTERS],
    #[cfg(not(target_arch = "powerpc64"))]
    vectors: [[u64; 2]; 8],
    #[cfg(not(target_arch = "powerpc64"))]
    stack: *const c_void,
}

/// The instructions of a function that passes an [`Arguments`] to `{target}`.
#[cfg(target_arch = "x86_64")]
macro_rules! variadic_stub {
    () => {
        "sub rsp, 184
         mov [rsp], rdi; mov [rsp + 8], rsi; mov [rsp + 16], rdx
         mov [rsp + 24], rcx; mov [rsp + 32], r8; mov [rsp + 40], r9
         movaps [rsp + 48], xmm0; movaps [rsp + 64], xmm1; movaps [rsp + 80], xmm2; movaps [rsp + 96], xmm3
         movaps [rsp + 112], xmm4; movaps [rsp + 128], xmm5; movaps [rsp + 144], xmm6; movaps [rsp + 160], xmm7
         lea rax, [rsp + 192]; mov [rsp + 176], rax
         mov rdi, rsp; call {target}
         add rsp, 184; ret"
    };
}

#[cfg(target_arch = "aarch64")]
macro_rules! variadic_stub {
    () => {
        "sub sp, sp, 224
         stp x0, x1, [sp]; stp x2, x3, [sp, 16]; stp x4, x5, [sp, 32]; stp x6, x7, [sp, 48]
         stp q0, q1, [sp, 64]; stp q2, q3, [sp, 96]; stp q4, q5, [sp, 128]; stp q6, q7, [sp, 160]
         add x9, sp, 224; stp x9, x30, [sp, 192]
         mov x0, sp; bl {target}
         ldr x30, [sp, 200]; add sp, sp, 224; ret"
    };
}

/// The caller has left room for these registers just below its other arguments, and passes floats in them too.
#[cfg(target_arch = "powerpc64")]
macro_rules! variadic_stub {
    () => {
        "std 3, 32(1); std 4, 40(1); std 5, 48(1); std 6, 56(1)
         std 7, 64(1); std 8, 72(1); std 9, 80(1); std 10, 88(1)
         addi 3, 1, 32; b {target}"
    };
}

pub(crate) use variadic_stub;

impl Arguments {
    /// The first arguments, if they are all integers or pointers.
    pub fn named<const N: usize>(&self) -> [usize; N] {
        std::array::from_fn(|index| self.integers[index])
    }

    /// Lends a `va_list` that starts after `named` integer arguments, as it is passed to a function.
    #[cfg(target_arch = "powerpc64")]
    fn with_list(&self, named: usize, call: impl FnOnce(*mut c_void)) {
        call(self.integers.as_ptr().wrapping_add(named).cast_mut().cast());
    }

    #[cfg(not(target_arch = "powerpc64"))]
    fn with_list(&self, named: usize, call: impl FnOnce(*mut c_void)) {
        let (stack, integers, vectors) =
            (self.stack as usize, self.integers.as_ptr_range(), self.vectors.as_ptr_range());
        let offsets = |integer: i32, vector: i32| integer as u32 as usize | (vector as u32 as usize) << 32;
        let mut list = if cfg!(target_arch = "x86_64") {
            [offsets(8 * named as i32, 48), stack, integers.start as usize, 0]
        } else {
            [stack, integers.end as usize, vectors.end as usize, offsets(8 * named as i32 - 64, -128)]
        };
        call(list.as_mut_ptr().cast());
    }

    /// Formats as `printf` would.
    ///
    /// # Safety
    /// The argument at `index` is the last named one: null, or a format that agrees with those after it.
    pub unsafe fn format(&self, index: usize) -> String {
        let mut buffer = [0; 1024];
        let format = self.integers[index] as *const c_char;
        // SAFETY: the list describes the caller's arguments, and the output is bounded and terminated.
        unsafe {
            if !format.is_null() {
                self.with_list(index + 1, |list| {
                    _ = vsnprintf(buffer.as_mut_ptr(), buffer.len(), format, list)
                });
            }
            text(buffer.as_ptr()).unwrap_or_default().into_owned()
        }
    }
}
