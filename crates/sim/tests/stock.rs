//! The wire of stock libfabric in the simulator, which itself checks every ending and every byte.

use std::process::Command;

#[test]
fn the_promises_hold_and_the_seeds_reach_every_cut() {
    let output = Command::new(env!("CARGO_BIN_EXE_ripstop-sim"))
        .args(["--stock", "--seeds", "0..200"])
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let tally = String::from_utf8(output.stdout).unwrap();
    for ending in
        ["cut TakenBack", "cut Denied(UnknownKey)", "Receive Truncated", "Read Cancelled", "Write Reset"]
    {
        assert!(tally.contains(ending), "no {ending} in\n{tally}");
    }
}
