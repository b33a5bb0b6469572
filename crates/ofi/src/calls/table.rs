//! Declaring a table of posts, each of which only rearranges its arguments for a shared function.

use ripstop_abi::Opaque;

use crate::call::{Result, invalid};

pub const NO_CONTEXT: Opaque = std::ptr::null_mut();

/// Slots after the braces are given as they are.
macro_rules! calls {
    (
        $visibility:vis static $name:ident: $table:ident = {
            $($slot:ident($($argument:ident: $type:ty),*) => $body:expr;)*
        } $($other:ident: $value:expr,)*
    ) => {
        $visibility static $name: $table = $table {
            size: size_of::<$table>(),
            $($slot: {
                unsafe extern "C" fn slot($($argument: $type),*) -> isize {
                    // SAFETY: the slot passes on its own arguments, for which its caller answers.
                    crate::call::quick_ssize(#[inline(always)] || unsafe { $body })
                }
                slot
            },)*
            $($other: $value,)*
        };
    };
}
pub(crate) use calls;

/// # Safety
/// `message` is null or valid.
#[inline(always)]
pub unsafe fn with_message<T>(message: *const T, post: impl FnOnce(&T) -> Result) -> Result {
    // SAFETY: our caller promises that the message is null or valid.
    let Some(message) = (unsafe { message.as_ref() }) else { return Err(invalid("the message is NULL")) };
    post(message)
}
