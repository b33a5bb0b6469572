//! A few hundred seeds, as a user would play them.

use std::process::Command;

fn play(seeds: &str) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_ripstop-sim")).args(["--seeds", seeds]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_promises_hold_and_the_seeds_reach_every_ending() {
    let tally = play("0..2000");
    for operation in ["send", "receive", "read", "write", "atomic"] {
        for ending in ["succeeded", "Cancelled", "Reset", "Refused", "Unreachable", "discarded"] {
            assert!(
                tally.contains(&format!(" {operation} {ending}\n")),
                "no {operation} {ending} in\n{tally}"
            );
        }
    }
    let rarer = [
        "receive Truncated",
        "receive Removed",
        "receive succeeded after a late cancel",
        "shared receive succeeded",
        "shared receive Cancelled",
        "inject succeeded",
        "write Denied(Interrupted)",
        "send BadBuffer",
        "receive BadBuffer",
        "read BadBuffer",
        "write BadBuffer",
        "read Denied(BadMemory)",
        "write Denied(BadMemory)",
        "path after a link's first",
        "link Silent",
        "message lost, with both ends told",
    ];
    assert!(rarer.iter().all(|ending| tally.contains(ending)), "{tally}");
}

#[test]
fn a_seed_replays_exactly() {
    assert_eq!(play("1000..1020"), play("1000..1020"));
}

/// In these a peer closes, and then resumes a link whose last chunks it can send only as voids.
#[test]
fn a_receive_fails_when_a_closing_peer_cannot_send_its_message_again() {
    for seeds in ["57045..57046", "57368..57369"] {
        assert!(play(seeds).contains(" receive Reset\n"));
    }
}
