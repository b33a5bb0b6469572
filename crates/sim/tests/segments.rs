//! The seeds that have accesses and regions of several segments, and long injects.

use std::process::Command;

#[test]
fn the_promises_hold_on_links_on_adapters_and_toward_stock_peers() {
    for arguments in [
        "--seeds 1000000..1001000",
        "--adapters --seeds 1000000..1000300",
        "--stock --seeds 1000000..1000200",
    ] {
        let output =
            Command::new(env!("CARGO_BIN_EXE_ripstop-sim")).args(arguments.split(' ')).output().unwrap();
        assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
    }
}
