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

/// In these a program is away for most of the peer timeout, while a dial waits for descriptors or a network is down.
/// The simulator fails a seed whose link is given up for no reason.
#[test]
fn a_link_is_not_given_up_for_time_in_which_its_peer_was_not_asked() {
    for seeds in ["119853..119854", "151172..151173", "192051..192052"] {
        assert!(play(seeds).contains("path after a link's first"));
    }
}

/// In this one both ends dial after a gap, and the dial of the end that lost the messages is heard first.
#[test]
fn either_of_two_crossed_dials_tells_of_a_gap() {
    assert!(play("360933..360934").contains("with both ends told"));
}

/// In this one the answer to an inquiry meets an outage, after its dialer has been heard from.
#[test]
fn an_outage_does_not_make_a_true_address_seem_false() {
    play("21725..21726");
}

/// In this one a dialer turns a welcome down, and is then away until its timeout.
#[test]
fn a_welcome_that_is_doubted_still_ends_a_silence() {
    play("109875..109876");
}
