//! `ripstop doctor` and `ripstop info`: each fault that is staged must be named, with its remedy.

use std::fs;
use std::io::Write;
use std::net::TcpListener;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use serde_json::Value;

use crate::mpi::conda;
use crate::support::{RIPSTOP, command, have, ripstop, run};
use crate::top::Hung;

/// With no MPI to try.
fn doctor() -> Command {
    let mut doctor = ripstop();
    doctor.arg("doctor").env("PATH", "/nonexistent");
    doctor
}

/// Each as `verdict check: detail; remedy`. The exit status must agree with them.
pub fn findings(doctor: &mut Command) -> Vec<String> {
    let outcome = run(doctor.arg("--json"));
    let findings: Vec<Value> = serde_json::from_str(&outcome.stdout).unwrap();
    assert_eq!(
        outcome.code,
        Some(findings.iter().any(|it| it["verdict"] == "problem").into()),
        "{outcome:?}"
    );
    let line = |finding: &Value| {
        let [verdict, check, detail, remedy] =
            ["verdict", "check", "detail", "remedy"].map(|name| finding[name].as_str().unwrap_or_default());
        assert_eq!(verdict == "ok", remedy.is_empty());
        format!("{verdict} {check}: {detail}; {remedy}")
    };
    findings.iter().map(line).collect()
}

#[track_caller]
pub fn expect(findings: &[String], start: &str, part: &str) {
    assert!(
        findings.iter().any(|it| it.starts_with(start) && it.contains(part)),
        "{start}, {part}: {findings:#?}"
    );
}

#[test]
fn a_healthy_host_carries_traffic_on_each_transport() {
    let found = findings(&mut doctor());
    for start in
        ["ok library", "warning interface", "ok ports", "ok traffic: shm", "ok traffic: tcp", "ok mpi"]
    {
        expect(&found, start, "");
    }
    assert!(run(&mut doctor()).success().stdout.contains("remedy: for a job on several hosts"));
}

#[test]
fn faults_of_the_host_are_named() {
    let cases = [
        ("RIPSTOP_PEER_TIMEOUT", "soon", "problem settings", "correct RIPSTOP_PEER_TIMEOUT"),
        ("RIPSTOP_TRANSPORT", "tcp", "warning settings", "RIPSTOP_TRANSPORT is set"),
        ("FI_LOG_LEVEL", "loud", "warning settings", "correct FI_LOG_LEVEL"),
        ("FI_PROVIDER", "psm2", "problem library", "unset FI_PROVIDER"),
        ("FI_TCP_IFACE", "eth99", "problem interface", "no such interface"),
        ("RIPSTOP_ADVERTISE", "224.0.0.1", "problem settings", "correct RIPSTOP_ADVERTISE"),
        ("FI_TCP_IFACE", "lo,eht1", "warning interface", "has no eht1"),
        ("RIPSTOP_VERBS_DEVICE", "none0", "problem verbs", "names no usable port"),
    ];
    for (name, value, start, part) in cases {
        expect(&findings(doctor().env(name, value)), start, part);
    }

    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let range = ["FI_TCP_PORT_LOW_RANGE", "FI_TCP_PORT_HIGH_RANGE"].map(|name| (name, &port));
    expect(&findings(doctor().envs(range)), "problem ports: 0 free", "widen");

    let mut limited = command("/bin/sh");
    limited.args(["-c", "ulimit -n 200; PATH=/nonexistent exec \"$@\"", "-", RIPSTOP, "doctor"]);
    expect(&findings(&mut limited), "warning descriptors: 200 at a time", "hard limit");

    let bridge = [("RIPSTOP_BRIDGE", "psm2"), ("RIPSTOP_BRIDGE_LIBRARY", "/dev/null")];
    expect(&findings(doctor().envs(bridge)), "problem traffic: the trial of bridge failed", "/dev/null");
}

#[test]
fn each_mpi_on_the_path_is_run() {
    let [open, mpich] = ["openmpi5", "mpich5"].map(|name| conda(name).join("bin").display().to_string());
    if !have(&[&open, &mpich, "/usr/bin/mpiexec.openmpi"]) {
        return;
    }
    let found = findings(doctor().env("PATH", format!("{open}:{mpich}:/usr/bin")));
    for directory in [&open, &mpich, "/usr/bin"] {
        expect(&found, &format!("ok mpi: {directory}/mpiexec"), "ran two ranks on ripstop");
    }
    let elsewhere =
        [("OMPI_MCA_pml", "ob1"), ("OMPI_MCA_btl", "self,vader"), ("PATH", &format!("{open}:/usr/bin"))];
    expect(&findings(doctor().envs(elsewhere)), "problem mpi", "runs without ripstop: OMPI_MCA_pml=ob1");
    // It starts and opens an endpoint, so only a message shows that it goes another way.
    let local = [("MPIR_CVAR_NUM_CLIQUES", "1"), ("PATH", &mpich)];
    expect(&findings(doctor().envs(local)), "problem mpi", "sent its messages another way");
}

#[test]
fn a_launcher_that_hangs_is_given_up() {
    let prefix = tempfile::tempdir().unwrap();
    let [bin, lib] = ["bin", "lib"].map(|name| prefix.path().join(name));
    fs::create_dir(&bin).and_then(|()| fs::create_dir(&lib)).unwrap();
    symlink("/dev/null", lib.join("libmpi.so.12")).unwrap();
    // A shell writes it, since a file that a sibling's fork holds open for writing cannot be executed.
    let script = "#!/bin/sh\nexec /bin/sleep 400\n";
    fs::write(bin.join("hydra_pmi_proxy"), "").unwrap();
    run(command("sh").args(["-c", "printf %s \"$0\" >mpiexec", script]).current_dir(&bin)).success();
    fs::set_permissions(bin.join("mpiexec"), fs::Permissions::from_mode(0o755)).unwrap();
    let found = findings(doctor().args(["--timeout", "3"]).env("PATH", &bin));
    expect(&found, "problem mpi", "did not end within 3s");
}

#[test]
fn a_running_endpoint_answers_and_is_not_disturbed() {
    let Some(hung) = Hung::start("blocks", &[]) else { return };
    for path in ["shm", "tcp"] {
        let found =
            findings(doctor().args([&hung.addresses[1], "--timeout", "300"]).env("RIPSTOP_TRANSPORTS", path));
        expect(&found, "ok endpoint", &format!("answered over {path}"));
    }
    let receiver = &hung.look()["endpoints"][1];
    assert!(receiver["failed_links"] == 0 && receiver["unreceived"]["count"] == 2, "{receiver:#}");

    let directory = tempfile::tempdir().unwrap();
    let key = directory.path().join("key");
    run(ripstop().arg("key").arg(&key)).success();
    let found =
        findings(doctor().args([&hung.addresses[1], "--timeout", "300"]).env("RIPSTOP_KEY_FILE", key));
    expect(&found, "problem endpoint", "set RIPSTOP_KEY_FILE here as the job has it");
}

#[test]
fn an_address_that_does_not_answer_is_explained() {
    let Some(hung) = Hung::start("computes", &[("RIPSTOP_PROGRESS", "manual")]) else { return };
    expect(
        &findings(doctor().args([&hung.addresses[0], "--timeout", "1"])),
        "problem endpoint",
        "is not polling",
    );

    let stranger = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = stranger.local_addr().unwrap();
    let server = std::thread::spawn(move || {
        let mut stream = stranger.accept().unwrap().0;
        stream.write_all(&[b'?'; 200]).map(|()| stream)
    });
    let found = findings(doctor().args([&address.to_string(), "--timeout", "300"]));
    expect(&found, "problem endpoint", "does not speak ripstop's protocol");
    // The accepted stream keeps the port, at which nobody listens now.
    let _held = server.join().unwrap().unwrap();
    let found = findings(doctor().args([&address.to_string(), "--timeout", "300"]));
    expect(&found, "problem endpoint", "check that the program is running");
    assert_eq!(run(doctor().arg("nowhere")).code, Some(2));
}

#[test]
fn info_names_the_hint_that_rules_us_out() {
    let refused = [
        ("caps=FI_TAGGED,FI_HMEM", "caps asks for [FI_HMEM]"),
        ("tx_attr.inject_size=0x10000", "tx_attr->inject_size asks for 65536, and we offer 16384"),
        ("fabric_attr->prov_name=psm2", "prov_name asks for psm2"),
        ("tx_attr.comp_order=FI_ORDER_DATA", "comp_order asks for [FI_ORDER_DATA]"),
    ];
    for (hint, reason) in refused {
        let outcome = run(ripstop().args(["info", "ep_attr.type=FI_EP_RDM", hint]));
        assert!(outcome.code == Some(1) && outcome.stderr.lines().count() == 1, "{outcome:?}");
        assert!(outcome.stderr.contains(reason), "{outcome:?}");
    }
    for bad in ["caps", "caps=FI_MAGIC", "colour=1", "tx_attr.size=-1", "ep_attr.type=0x100000003"] {
        assert_eq!(run(ripstop().args(["info", bad])).code, Some(2), "{bad}");
    }
}

#[test]
fn info_gives_a_script_the_offers_and_the_settings() {
    let mut info = ripstop();
    info.args(["info", "--json", "fabric_attr.prov_name=ripstop", "ep_attr.type=fi_ep_dgram"]);
    let info: Value = serde_json::from_str(&run(info.env("OMPI_MCA_pml", "cm")).success().stdout).unwrap();
    assert!(info["offers"][0]["endpoint_type"] == "FI_EP_DGRAM" && info["offers"][1].is_null(), "{info:#}");
    let has = |list: &str, name, value, from| {
        info[list]
            .as_array()
            .unwrap()
            .contains(&serde_json::json!({"name": name, "value": value, "from": from}))
    };
    assert!(has("settings", "FI_TCP_IFACE", "lo", "environment"));
    assert!(has("settings", "RIPSTOP_TRANSPORTS", "shm,tcp", "default, on this host"));
    assert!(has("mpi_variables", "OMPI_MCA_pml", "cm", "environment"));
    assert!(has("mpi_variables", "OMPI_MCA_mtl", "ofi", "ripstop run"));
}
