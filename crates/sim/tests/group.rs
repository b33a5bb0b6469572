//! Groups in the simulator, which itself checks that views converge and that nobody healthy is evicted.

use std::process::Command;

fn play(members: &str, seeds: &str) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_ripstop-sim"))
        .args(["--group", members, "--seeds", seeds])
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn a_thousand_members_converge() {
    let report = play("1024", "0..1");
    assert!(
        ["partitions", "stalls", "crashes", "joins", "restarts"].iter().all(|fault| report.contains(fault)),
        "{report}"
    );
}

#[test]
fn small_groups_converge_and_replay_exactly() {
    for members in ["2", "5", "32"] {
        assert_eq!(play(members, "0..100").lines().count(), 100);
    }
    assert_eq!(play("16", "7..9"), play("16", "7..9"));
}
