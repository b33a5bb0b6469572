//! The crate as its users see it: on tokio, over both transports, with real processes to kill and stop.

mod blocks;
mod c_peer;
mod chaos;
mod endings;
mod examples;
mod groups;
mod jobs;
mod mapped;
mod memory;
mod messages;
mod names;
mod polling;
mod privacy;
mod rpc;
mod rpc_counters;
mod rpc_faults;
mod rpc_middleware;
mod support;

#[test]
fn misuse_does_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/misuse/*.rs");
}
