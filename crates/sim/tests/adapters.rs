//! The verbs path on modelled adapters.

use std::process::Command;

fn play(arguments: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_ripstop-sim")).args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_promises_hold_and_the_seeds_reach_the_adapters() {
    let tally = play(&["--adapters", "--seeds", "0..600"]);
    let reached = [
        "packet by an adapter",
        "write by an adapter",
        "write to a key that had ended",
        "read of a region by an adapter",
        "write of a region by an adapter",
        "access that an adapter refused",
        "prefetch",
        "path that avoided its adapter",
    ];
    assert!(reached.iter().all(|what| tally.contains(what)), "{tally}");
}

#[test]
fn a_seed_replays_exactly() {
    let arguments = ["--adapters", "--seeds", "1000..1020"];
    assert_eq!(play(&arguments), play(&arguments));
}

/// The clock is the model's, so these do not depend on the machine. The model fails a transfer through a
/// registration whose pages have been replaced.
#[test]
fn long_transfers_fill_the_modelled_wire() {
    let table = play(&["--adapter-speeds"]);
    let figure = |adapter: &str, case: &str| -> f64 {
        let column = table.split_whitespace().position(|name| name == case).unwrap();
        let row = table.lines().find_map(|row| row.strip_prefix(&format!("{adapter}  "))).unwrap();
        row.split_whitespace()
            .filter(|word| *word != "trips")
            .nth(column - 1)
            .unwrap()
            .trim_end_matches('%')
            .parse()
            .unwrap()
    };
    let reach = |adapters: &[&str], cases: &[(&str, f64)]| {
        for (adapter, (case, least)) in
            adapters.iter().flat_map(|it| cases.iter().map(move |case| (it, case)))
        {
            assert!(figure(adapter, case) >= *least, "{adapter} {case} in\n{table}");
        }
    };
    let long = [("send-1m", 95.0), ("served-r1m", 95.0), ("send-8m", 85.0)];
    reach(&["mlx5", "irdma", "hns", "rxe"], &[&long[..], &[("send-64k", 80.0)]].concat());
    // By paging on demand.
    reach(&["mlx5, no notices"], &long);
    // The region's owner does not run for these.
    reach(&["mlx5", "bnxt_re", "erdma"], &[("read-1m", 95.0), ("write-1m", 95.0)]);
    for adapter in ["mlx5", "bnxt_re", "erdma", "mlx5, no notices"] {
        assert!(
            figure(adapter, "fresh-8m") >= 50.0 && figure(adapter, "read-8") < 1.5,
            "{adapter} in\n{table}"
        );
    }
}

/// In this one a closing endpoint relays a message to a control socket that has been reset.
#[test]
fn a_closing_endpoint_waits_for_what_a_failed_socket_has_refused() {
    assert!(play(&["--adapters", "--seeds", "65584..65585"]).contains("path after a link's first"));
}

/// In this one a read waits for room on a link that takes one frame at a time, and its key is unknown there.
#[test]
fn a_waiting_request_asks_for_its_key_once() {
    assert!(play(&["--adapters", "--seeds", "78338..78339"]).contains("packet by an adapter"));
}

/// In this one a program is away twice, while it is dialling only on a network that is down.
#[test]
fn a_peer_is_not_given_up_for_time_in_which_its_other_network_was_not_asked() {
    assert!(play(&["--adapters", "--seeds", "12350..12351"]).contains("path after a link's first"));
}
