//! libfabric's own tools, on our library.

use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use crate::support::{LIBRARY, command, have, ripstop, run, start};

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

/// Plays both sides of `fi_pingpong`, which checks its data, and makes sure that ours carried it.
fn ping_pong(program: impl Fn() -> Command, transport: &str, arguments: &[&str]) {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let side = |own: &[&str]| {
        let mut command = program();
        command.args(["-c", "-I", "20"]).args(arguments).args(own);
        start(command.env("RIPSTOP_TRANSPORTS", transport).env("RIPSTOP_SUMMARY", "1"))
    };
    let server = side(&["-B", &port.to_string()]);
    let listening = format!(":{port:04X} 00000000:0000 0A");
    let table = format!("/proc/{}/net/tcp", server.id());
    while !std::fs::read_to_string(&table).expect("the server is running").contains(&listening) {
        std::thread::sleep(Duration::from_millis(5));
    }
    let least = if arguments.contains(&"dgram") { 100 << 10 } else { 10 << 20 };
    for outcome in [side(&["-P", &port.to_string(), "127.0.0.1"]), server].map(|side| side.wait().success()) {
        assert!(outcome.summary(transport)[2] > least, "{outcome:?}");
    }
}

#[test]
fn fi_pingpong_checks_its_data() {
    if !have(&["fi_pingpong"]) {
        return;
    }
    for transport in ["shm", "tcp"] {
        for (endpoint, mode) in [("rdm", "msg"), ("rdm", "tagged"), ("msg", "msg"), ("dgram", "msg")] {
            ping_pong(|| preloaded("fi_pingpong"), transport, &["-e", endpoint, "-m", mode]);
        }
    }
}

#[test]
fn another_libfabric_loads_us_as_a_provider() {
    let newest = crate::mpi::stock();
    if !have(&["fi_pingpong", newest.to_str().unwrap()]) {
        return;
    }
    let provider = PathBuf::from(run(ripstop().args(["lib", "--provider"])).success().stdout.trim());
    assert!(provider.ends_with("libripstop-fi.so"));
    // The system's own comes first.
    for host in ["", newest.to_str().unwrap()] {
        let hosted = |program: &str| {
            let mut command = command(program);
            command.env("LD_PRELOAD", host).env("FI_PROVIDER_PATH", provider.parent().unwrap());
            command
        };
        let listed = run(hosted("fi_info").arg("-l")).success().stdout;
        assert!(listed.contains("ripstop:\n") && listed.contains("udp:\n"), "{listed}");
        let offered = run(hosted("fi_info").args(["-p", "ripstop"])).success().stdout;
        assert!(
            offered
                .lines()
                .filter(|line| line.starts_with("provider"))
                .all(|line| line == "provider: ripstop")
        );
        for (transport, endpoint) in [("shm", "rdm"), ("tcp", "msg")] {
            ping_pong(|| hosted("fi_pingpong"), transport, &["-p", "ripstop", "-e", endpoint]);
        }
    }
}
