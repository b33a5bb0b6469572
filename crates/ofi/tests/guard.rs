//! No call from C can make the library panic, so the guard against that is tested from within.

#![allow(unsafe_code, dead_code)]

#[path = "../src/call.rs"]
mod call;
#[path = "../src/guarded.rs"]
mod guarded;

use guarded::{Guarded, Locking};
use ripstop_abi::FI_EOTHER;

#[test]
fn a_panic_is_an_error_and_its_object_can_only_be_closed() {
    for locking in [Locking::Ours, Locking::Callers] {
        let state = Guarded::new(7usize, locking);
        let read = || call::int(|| state.with(|value| Ok(*value)));
        assert_eq!(read(), 7);
        assert_eq!(call::int(|| state.with::<()>(|_| panic!("a bug"))), -FI_EOTHER);
        assert_eq!(read(), -FI_EOTHER);
        assert_eq!(state.salvage(), 7);
    }
}
