//! Variables as people write them.

use ripstop_runtime::settings::parse_bytes;

use crate::support::{LIBRARY, Outcome, command, have, ripstop, run};

fn fi_info(variables: &[(&str, &str)]) -> Outcome {
    let mut fi_info = command("fi_info");
    run(fi_info.args(["-t", "FI_EP_RDM"]).env("LD_PRELOAD", &*LIBRARY).envs(variables.iter().copied()))
}

/// In the order that they are listed. Those that depend on the host's devices are left out.
fn providers(outcome: &Outcome) -> String {
    let names = outcome.stdout.lines().filter_map(|line| line.strip_prefix("provider: "));
    let mut names: Vec<_> = names.filter(|name| !name.starts_with("verbs")).collect();
    names.dedup();
    names.join(" ")
}

#[test]
fn a_doubtful_value_of_libfabrics_is_one_warning() {
    if !have(&["fi_info"]) {
        return;
    }
    for (name, value, meaning) in [
        ("FI_LOG_LEVEL", "1", "is taken as warn"),
        ("FI_LOG_LEVEL", "error", "is taken as warn"),
        ("FI_TCP_PORT_LOW_RANGE", "70000", "any port may be used"),
        ("FI_TCP_PORT_LOW_RANGE", "5000-6000", "is taken as 5000"),
        ("FI_TCP_PORT_HIGH_RANGE", "70000", "is taken as 65535"),
        ("FI_PROVIDER", "^psm3,^tcp", "one ^ covers the whole list"),
    ] {
        let outcome = fi_info(&[(name, value)]).success();
        assert!(providers(&outcome).starts_with("ripstop tcp "), "{outcome:?}");
        let [line] = outcome.stderr.lines().collect::<Vec<_>>()[..] else { panic!("{outcome:?}") };
        assert!(line.contains(&format!("warn: {name}={value}: ")) && line.contains(meaning), "{line}");
        run(ripstop().args(["run", "--", "true"]).env(name, value)).success();
    }
}

#[test]
fn a_provider_is_found_in_any_spelling() {
    if !have(&["fi_info"]) {
        return;
    }
    let rxm = [
        "tcp;ofi_rxm",
        "TCP;OFI_RXM",
        "ofi_rxm;tcp",
        "tcp;rxm",
        "tcp; ofi-rxm",
        "ofi+tcp_rxm",
        "'tcp;ofi_rxm'\r",
    ];
    let others = [
        ("sockets", "sockets"),
        ("ofi+sockets", "sockets"),
        ("psm2, shm,", "shm"),
        ("net", "net net;ofi_rxm"),
        ("udp", "udp;ofi_rxd"),
        ("tcp;^ofi_rxm", "tcp"),
        ("^ofi_rxm,ofi_rxd,net", "ripstop tcp shm sockets"),
    ];
    for (value, listed) in rxm.map(|value| (value, "tcp;ofi_rxm")).into_iter().chain(others) {
        let outcome = fi_info(&[("FI_PROVIDER", value)]).success();
        assert_eq!((providers(&outcome).as_str(), outcome.stderr.as_str()), (listed, ""), "{value}");
    }
}

#[test]
fn an_aliass_interface_concerns_only_that_alias() {
    if !have(&["fi_info"]) {
        return;
    }
    let absent = ("FI_SOCKETS_IFACE", "eth99");
    let listed = providers(&fi_info(&[absent, ("FI_TCP_IFACE", "loopback")]).success());
    assert!(listed.starts_with("ripstop tcp ") && !listed.contains("sockets"), "{listed}");
    let outcome = fi_info(&[absent, ("FI_PROVIDER", "sockets")]);
    assert!(outcome.stderr.contains("FI_SOCKETS_IFACE=eth99: no such interface"), "{outcome:?}");
}

#[test]
fn sizes_take_fractions_and_any_spelling_of_a_unit() {
    for (text, bytes) in [
        ("1.5G", 1_610_612_736),
        ("64MiB", 64 << 20),
        ("64 mb", 64 << 20),
        (" 64Mi\r", 64 << 20),
        (".25t", 256 << 30),
        ("1_048_576 bytes", 1 << 20),
        ("1e6", 1_000_000),
    ] {
        assert_eq!(parse_bytes(text), Some(bytes), "{text}");
        run(ripstop().arg("info").env("RIPSTOP_RECEIVE_BUDGET", text)).success();
    }
    for text in ["1,5G", "65536.5", "-64M", "M", "inf", "64 megs", "6 4M", "1e99G"] {
        assert_eq!(parse_bytes(text), None, "{text}");
    }
}

#[test]
fn switches_and_lists_take_any_spelling() {
    for (summary, transports, prints) in
        [("TRUE", "SHM tcp", true), ("\"Yes\"\r", "shm+tcp;", true), (" off ", "all", false)]
    {
        let mut bench = ripstop();
        bench.args(["bench", "latency", "--time", "1"]);
        let outcome =
            run(bench.env("RIPSTOP_SUMMARY", summary).env("RIPSTOP_TRANSPORTS", transports)).success();
        assert_eq!(["shm", "tcp"].map(|path| outcome.summary(path)[0] > 0), [prints; 2], "{outcome:?}");
    }
}

#[test]
fn an_advertised_address_takes_any_spelling_of_one_that_can_be_dialled() {
    for text in ["192.0.2.7", " 192.0.2.7 : 7000\r", "'2001:DB8::7'", "[2001:db8::7]", "[2001:db8::7]:7000"] {
        run(ripstop().arg("info").env("RIPSTOP_ADVERTISE", text)).success();
    }
    for text in ["0.0.0.0", "gateway", "192.0.2.7:70000", "192.0.2.0/24"] {
        let outcome = run(ripstop().arg("info").env("RIPSTOP_ADVERTISE", text));
        assert!(outcome.stderr.contains("is not an IP address that peers could dial"), "{outcome:?}");
    }
}

#[test]
fn an_adapters_numbers_take_decimal_or_hexadecimal_unless_that_is_ambiguous() {
    let info = |name, text| run(ripstop().arg("info").env(format!("RIPSTOP_VERBS_{name}"), text));
    for (name, text) in [
        ("TRAFFIC_CLASS", " 106\r"),
        ("TRAFFIC_CLASS", "0x6A"),
        ("SERVICE_LEVEL", "'15'"),
        ("PARTITION", "0XFFFF"),
    ] {
        info(name, text).success();
    }
    for (name, text, expected) in [
        ("TRAFFIC_CLASS", "256", "from 0 to 255"),
        ("SERVICE_LEVEL", "16", "from 0 to 15"),
        ("PARTITION", "8001", "after 0x"),
        ("PARTITION", "0x8000", "after 0x"),
    ] {
        let outcome = info(name, text);
        assert!(outcome.code != Some(0) && outcome.stderr.contains(expected), "{outcome:?}");
    }
}
