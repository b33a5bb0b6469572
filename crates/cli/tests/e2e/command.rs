//! The `ripstop` command.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::support::{LIBRARY, RIPSTOP, command, ripstop, run, start};

#[test]
fn bench_prints_a_figure_for_each_transport() {
    let outcome = run(ripstop().args(["bench", "--time", "20"]).env("RIPSTOP_SUMMARY", "1")).success();
    let rows: Vec<String> =
        outcome.stdout.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    for path in ["shm", "tcp"] {
        for (title, unit) in [("latency 8 B", "µs"), ("stream 8 B", "M/s"), ("stream 1 MiB", "GB/s")] {
            let title = format!("{path} {title} ");
            assert!(rows.iter().any(|row| row.starts_with(&title) && row.ends_with(unit)), "{rows:?}");
        }
        let [lines, peers, sent, received] = outcome.summary(path);
        assert!(lines == peers && sent == received && sent > 8 << 20, "{outcome:?}");
    }
}

#[test]
fn bench_sweeps_against_another_library_on_another_host() {
    let directory = tempfile::tempdir().unwrap();
    let plot = directory.path().join("plot.svg");
    let mut listener = ripstop();
    listener.args(["bench", "--listen", "127.0.0.1:0", "--against"]).arg(&*LIBRARY);
    let listener = start(&mut listener);
    let address = listener.first_line().rsplit(' ').next().unwrap().to_owned();
    let mut command = ripstop();
    command.args(["bench", "posted", "unexpected", "burst", "--sweep=4..8", "--time", "10", "--json"]);
    command.args(["--connect", &address, "--against"]).arg(&*LIBRARY).arg("--plot").arg(&plot);
    let figures: Vec<serde_json::Value> = serde_json::from_str(&run(&mut command).success().stdout).unwrap();
    listener.wait().success();
    assert_eq!(
        figures.iter().map(|figure| figure["size"].as_u64().unwrap()).collect::<Vec<_>>(),
        [4, 6, 8].repeat(3)
    );
    let positive = |value: &serde_json::Value| value.as_f64().is_some_and(|value| value > 0.0);
    assert!(
        figures.iter().all(|it| it["transport"] == "tcp"
            && positive(&it["speed_up"])
            && positive(&it["ripstop"]["p99"]))
    );
    assert!(std::fs::read_to_string(plot).unwrap().contains("against, tcp"));
}

#[test]
fn info_lists_providers_and_settings() {
    let outcome = run(ripstop().arg("info").env("RIPSTOP_PEER_TIMEOUT", "7")).success();
    let rows: Vec<String> =
        outcome.stdout.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    for row in
        ["ripstop FI_EP_RDM lo 127.0.0.1", "RIPSTOP_PEER_TIMEOUT 7 environment", "RIPSTOP_SUMMARY 0 default"]
    {
        assert!(rows.iter().any(|printed| printed == row), "{row} is not in {rows:#?}");
    }
}

#[test]
fn a_bad_setting_is_one_line_that_names_it() {
    let bad = [
        ("RIPSTOP_TRANSPORTS", "shm,pigeon"),
        ("RIPSTOP_TRANSPORTS", ","),
        ("RIPSTOP_SUMMARY", "maybe"),
        ("RIPSTOP_PEER_TIMEOUT", "-1"),
        ("RIPSTOP_PEER_TIMEOUT", "nan"),
        ("RIPSTOP_RECEIVE_BUDGET", "99999999999G"),
        ("RIPSTOP_PROGRESS", "fast"),
        ("RIPSTOP_KEY_FILE", "/no/such/file"),
        ("FI_TCP_IFACE", "eth99"),
        ("RIPSTOP_RECEIVE_BUDGET", "1,5G"),
    ];
    for (name, value) in bad {
        for arguments in [&["info"][..], &["bench"], &["run", "--", "true"]] {
            let outcome = run(ripstop().args(arguments).env(name, value));
            assert!(outcome.code == Some(1) && outcome.stderr.lines().count() == 1, "{outcome:?}");
            assert!(outcome.stderr.starts_with(&format!("ripstop: {name}={value}: ")), "{outcome:?}");
        }
    }
}

#[test]
fn bad_arguments_are_usage_errors() {
    for arguments in
        [&[][..], &["fly"], &["run"], &["run", "--"], &["lib", "extra"], &["bench", "--time", "0"]]
    {
        let outcome = run(ripstop().args(arguments));
        assert!(outcome.code == Some(2) && outcome.stderr.contains("help"), "{outcome:?}");
    }
}

#[test]
fn run_leaves_intel_mpi_its_own_choice_of_fabrics_unless_the_library_is_needed() {
    let fabrics = |options: &[&str], name: &str, value: &str| {
        let mut command = ripstop();
        command.arg("run").args(options).args(["sh", "-c", "echo $I_MPI_FABRICS"]).env(name, value);
        run(&mut command).success().stdout
    };
    assert_eq!(fabrics(&[], "RIPSTOP_SUMMARY", " Off"), "\n");
    assert_eq!(fabrics(&[], "RIPSTOP_SUMMARY", "1"), "shm:ofi\n");
    assert_eq!(fabrics(&["--hang-report=9"], "RIPSTOP_SUMMARY", "0"), "shm:ofi\n");
    assert_eq!(fabrics(&[], "RIPSTOP_TRANSPORTS", "shm"), "ofi\n");
    assert_eq!(fabrics(&[], "I_MPI_FABRICS", "ofi"), "ofi\n");
}

#[test]
fn run_says_once_why_intel_mpi_did_not_use_the_library() {
    let directory = tempfile::tempdir().unwrap();
    let launcher = directory.path().join("mpiexec");
    fs::write(directory.path().join("hydra_bstrap_proxy"), "").unwrap();
    run(command("cp").arg("/bin/sh").arg(&launcher)).success();
    let outside = run(ripstop().arg("run").arg(&launcher).args(["-c", "true"]));
    let ranks = "for rank in 0 1; do PMI_RANK=$rank $0 run true; done; true";
    let inside = run(command(&launcher).args(["-c", ranks, RIPSTOP]));
    for outcome in [outside, inside] {
        let lines: Vec<_> = outcome.stderr.lines().collect();
        assert!(matches!(lines[..], [line] if line.contains("Intel MPI keeps to its own")), "{outcome:?}");
    }
}

#[test]
fn run_passes_on_the_status_and_keeps_the_users_variables() {
    let script = "echo $LD_PRELOAD $OMPI_MCA_pml $OMPI_MCA_mtl/$MPIR_CVAR_NOLOCAL; exit 3";
    let mut nested = ripstop();
    nested
        .args(["run", RIPSTOP, "run", "--", "sh", "-c", script])
        .env("LD_PRELOAD", "libm.so.6")
        .env("OMPI_MCA_pml", "cm");
    let outcome = run(&mut nested);
    assert_eq!(
        (outcome.code, outcome.stdout),
        (Some(3), format!("libm.so.6:{} cm ofi/\n", LIBRARY.display()))
    );
    assert!(run(nested.env("RIPSTOP_TRANSPORTS", "tcp")).stdout.ends_with(" ofi/1\n"));

    let missing = run(ripstop().args(["run", "--", "no-such-program"]));
    assert!(
        missing.code == Some(127) && missing.stderr.contains("cannot run no-such-program"),
        "{missing:?}"
    );
}

#[test]
fn the_executable_alone_produces_its_library() {
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (copy, cache) = (directory.path().join("ripstop"), directory.path().join("cache"));
    fs::hard_link(RIPSTOP, &copy).unwrap();
    let together: Vec<_> =
        (0..8).map(|_| start(command(&copy).arg("lib").env("XDG_CACHE_HOME", &cache))).collect();
    for outcome in together.into_iter().map(|running| running.wait().success()) {
        let path = Path::new(outcome.stdout.trim());
        assert!(path.starts_with(&cache) && path.ends_with("libfabric.so.1"), "{outcome:?}");
        assert!(fs::read(path).unwrap() == fs::read(&*LIBRARY).unwrap());
    }
    let homeless = run(command(&copy)
        .arg("lib")
        .env_remove("XDG_CACHE_HOME")
        .env("HOME", "/no/such/home")
        .env("TMPDIR", &cache));
    assert!(Path::new(homeless.success().stdout.trim()).starts_with(&cache));
}

#[test]
fn a_key_is_private_and_never_overwritten() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("job.key");
    run(ripstop().arg("key").arg(&file)).success();
    let key = fs::read(&file).unwrap();
    assert!(run(ripstop().arg("key").arg(&file)).code == Some(1) && fs::read(&file).unwrap() == key);
    run(ripstop().args(["bench", "--time", "1"]).env("RIPSTOP_KEY_FILE", &file)).success();

    for (mode, is_taken) in [(0o640, true), (0o440, true), (0o660, false), (0o604, false), (0o602, false)] {
        fs::set_permissions(&file, fs::Permissions::from_mode(mode)).unwrap();
        let outcome = run(ripstop().arg("info").env("RIPSTOP_KEY_FILE", &file));
        assert_eq!(
            (outcome.code == Some(0), outcome.stderr.contains("chmod 600")),
            (is_taken, !is_taken),
            "{mode:o}"
        );
    }
    assert!(
        run(ripstop().arg("info").env("RIPSTOP_OLD_KEY_FILE", &file))
            .stderr
            .contains("needs RIPSTOP_KEY_FILE")
    );
}
