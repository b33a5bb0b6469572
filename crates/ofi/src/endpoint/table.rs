//! Declaring a table of posts, each of which only rearranges its arguments for a shared function.

use ripstop_abi::Opaque;

use crate::call::invalid;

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
                    // SAFETY: the contract, which the shared function has too.
                    unsafe { $body }
                }
                slot
            },)*
            $($other: $value,)*
        };
    };
}
pub(super) use calls;

/// # Safety
/// `message` is null or valid.
#[inline(always)]
pub unsafe fn with_message<T>(message: *const T, post: impl FnOnce(&T) -> isize) -> isize {
    // SAFETY: as the caller promises.
    unsafe { message.as_ref() }.map_or_else(|| -invalid("the message is NULL").0 as isize, post)
}
