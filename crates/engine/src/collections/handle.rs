//! Names for the entries of tables: a slot, and a version that tells its occupants apart.

use slotmap::KeyData;

/// A name that is one word, with the slot in its lower half. A live entry's version is odd, and the
/// default names nothing.
pub(crate) trait Handle: Copy + Eq + Default {
    fn to_word(self) -> u64;

    fn from_word(word: u64) -> Self;

    #[inline(always)]
    fn slot(self) -> usize {
        self.to_word() as u32 as usize
    }
}

/// The lowest bit of the version.
pub(crate) const ODD: u64 = 1 << 32;

impl<K: slotmap::Key> Handle for K {
    #[inline(always)]
    fn to_word(self) -> u64 {
        self.data().as_ffi()
    }

    #[inline(always)]
    fn from_word(word: u64) -> Self {
        KeyData::from_ffi(word).into()
    }
}

/// Declares handles that live in one register, where a slot map's keys take two.
macro_rules! handles {
    ($($name:ident),*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub(crate) struct $name(u64);

        impl Default for $name {
            #[inline(always)]
            fn default() -> Self {
                $name(u64::MAX)
            }
        }

        impl $crate::collections::handle::Handle for $name {
            #[inline(always)]
            fn to_word(self) -> u64 {
                self.0
            }

            #[inline(always)]
            fn from_word(word: u64) -> Self {
                $name(word)
            }
        }
    )*};
}
pub(crate) use handles;
