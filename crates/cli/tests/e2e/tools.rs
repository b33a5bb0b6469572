//! libfabric's own tools, on our library.

use std::net::TcpListener;
use std::process::Command;
use std::time::Duration;

use crate::support::{LIBRARY, command, have, run, start};

fn preloaded(program: &str) -> Command {
    let mut command = command(program);
    command.env("LD_PRELOAD", &*LIBRARY);
    command
}

#[test]
fn fi_info_lists_us() {
    if !have(&["fi_info"]) {
        return;
    }
    let printed = |arguments: &[&str]| run(preloaded("fi_info").args(arguments)).success().stdout;
    assert!(printed(&[]).starts_with("provider: ripstop\n    fabric: 127.0.0.0/8\n    domain: lo\n"));
    assert!(printed(&["-l"]).contains("\nshm:\n"));
    assert!(printed(&["-v", "-p", "tcp", "-t", "FI_EP_RDM"]).contains("        protocol: FI_PROTO_XNET\n"));
    assert!(printed(&["-e"]).contains("# RIPSTOP_TRANSPORTS: String"));
    assert!(printed(&["--version"]).contains("ripstop"));
}

#[test]
fn the_library_says_why_it_offers_nothing() {
    if !have(&["fi_info"]) {
        return;
    }
    let cases = [
        ("RIPSTOP_TRANSPORTS", "pigeon", "RIPSTOP_TRANSPORTS=pigeon: unknown transport"),
        ("FI_TCP_IFACE", "eth99", "FI_TCP_IFACE=eth99: no such interface"),
        ("FI_PROVIDER", "psm2", "FI_PROVIDER=psm2: "),
        ("FI_LOG_LEVEL", "warn", "caps asks for [FI_HMEM], and we offer [FI_MSG, "),
    ];
    for (name, value, reason) in cases {
        let outcome = run(preloaded("fi_info").args(["-c", "FI_HMEM"]).env(name, value));
        let ours: Vec<_> = outcome.stderr.lines().filter(|line| line.starts_with("ripstop")).collect();
        assert!(
            outcome.code.is_some_and(|code| code != 0) && ours.len() == 1 && ours[0].contains(reason),
            "{outcome:?}"
        );
    }
}

#[test]
fn fi_pingpong_checks_its_data() {
    if !have(&["fi_pingpong"]) {
        return;
    }
    for (transport, mode) in [("shm", "msg"), ("shm", "tagged"), ("tcp", "msg"), ("tcp", "tagged")] {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let side = |arguments: &[&str]| {
            let mut command = preloaded("fi_pingpong");
            command.args(["-e", "rdm", "-c", "-m", mode]).args(arguments);
            start(command.env("RIPSTOP_TRANSPORTS", transport).env("RIPSTOP_SUMMARY", "1"))
        };
        let server = side(&["-B", &port.to_string()]);
        let listening = format!(":{port:04X} 00000000:0000 0A");
        let table = format!("/proc/{}/net/tcp", server.id());
        while !std::fs::read_to_string(&table).expect("the server is running").contains(&listening) {
            std::thread::sleep(Duration::from_millis(5));
        }
        for outcome in
            [side(&["-P", &port.to_string(), "127.0.0.1"]), server].map(|side| side.wait().success())
        {
            assert!(outcome.summary(transport)[2] > 10 << 20, "{outcome:?}");
        }
    }
}
