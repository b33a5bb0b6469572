//! The command as it is installed and used: where its library comes from, and what `ripstop run` passes on.

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{LIBRARY, RIPSTOP, command, have, ripstop, run, start};

/// Through a pipe, which ends only when the process that would warn has gone too.
fn status_and_errors(command: &mut Command) -> (Option<i32>, String) {
    let output = command.output().unwrap();
    (output.status.code(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn run_warns_once_of_a_program_that_did_not_use_ripstop() {
    let (code, errors) =
        status_and_errors(ripstop().args(["run", "--", RIPSTOP, "run", "sh", "-c", "exit 3"]));
    assert!(code == Some(3) && errors.lines().count() == 1, "{errors}");
    assert!(errors.contains("ended without using ripstop on this host: it never called"), "{errors}");

    let (code, errors) = status_and_errors(ripstop().args(["run", RIPSTOP, "info"]));
    assert!(code == Some(0) && errors.contains("opened no endpoint"), "{errors}");

    let used = status_and_errors(ripstop().args(["run", RIPSTOP, "doctor"]).env("PATH", "/nonexistent"));
    assert_eq!(used, (Some(0), String::new()));

    let (code, errors) = status_and_errors(ripstop().args(["run", "/nonexistent"]));
    assert!(code == Some(127) && errors.lines().count() == 1, "{errors}");
}

#[test]
fn the_program_gets_the_pid_the_signals_and_no_children() {
    let script = "trap 'echo caught' USR1; read children </proc/$$/task/$$/children; echo $$ $children; read _; read _";
    let mut program = ripstop();
    program
        .args(["run", "sh", "-c", script])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    let mut program = program.spawn().unwrap();
    let (_input, mut output) = (program.stdin.take(), BufReader::new(program.stdout.take().unwrap()));
    let mut line = || output.by_ref().lines().next().unwrap().unwrap();
    assert_eq!(line(), program.id().to_string());
    let stat = format!("/proc/{}/stat", program.id());
    crate::top::until(|| fs::read_to_string(&stat).unwrap().contains(") S "));
    kill_process(Pid::from_child(&program), Signal::USR1).unwrap();
    assert_eq!(line(), "caught");
    kill_process(Pid::from_child(&program), Signal::TERM).unwrap();
    assert_eq!(program.wait().unwrap().signal(), Some(Signal::TERM.as_raw()));
}

#[test]
fn run_raises_the_soft_limit_on_descriptors() {
    let script = "ulimit -Sn 100; ulimit -Hn 900; exec \"$0\" run sh -c 'ulimit -Sn'";
    assert_eq!(run(command("sh").args(["-c", script, RIPSTOP])).success().stdout, "900\n");
}

#[test]
fn a_packaged_library_is_used_only_if_it_is_this_build() {
    let prefix = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let [exe, library, cache] =
        ["bin/ripstop", "lib/ripstop/libfabric.so.1", "cache"].map(|it| prefix.path().join(it));
    [&exe, &library].iter().for_each(|file| fs::create_dir_all(file.parent().unwrap()).unwrap());
    fs::hard_link(RIPSTOP, &exe).and_then(|()| fs::copy(&*LIBRARY, &library)).unwrap();
    let lib = || run(command(&exe).arg("lib").env("XDG_CACHE_HOME", &cache)).success().stdout;
    assert!(Path::new(lib().trim()) == library && !cache.exists());
    fs::write(&library, "another version").unwrap();
    assert!(Path::new(lib().trim()).starts_with(&cache));
}

#[test]
fn sixty_four_ranks_of_an_ordinary_user_share_one_file_without_a_home() {
    if !have(&["root", "setpriv", "flock"]) {
        return;
    }
    let root = tempfile::tempdir_in("/tmp").unwrap();
    fs::set_permissions(&root, fs::Permissions::from_mode(0o755)).unwrap();
    let exe = root.path().join("ripstop");
    run(command("cp").arg(RIPSTOP).arg(&exe)).success();
    // The first is root's, so the user can only read it.
    for home in [root.path(), Path::new("/nonexistent")] {
        let scratch = tempfile::tempdir_in(&root).unwrap();
        fs::set_permissions(&scratch, fs::Permissions::from_mode(0o1777)).unwrap();
        let gate = fs::File::open(&scratch).unwrap();
        gate.lock().unwrap();
        let rank = |_| {
            let mut rank = command("setpriv");
            rank.args(["--reuid", "65534", "--regid", "65534", "--clear-groups", "flock", "--shared"]);
            rank.arg(scratch.path()).arg(&exe).args(["run", "grep", "-m1", "libfabric", "/proc/self/maps"]);
            start(rank.env_remove("XDG_CACHE_HOME").env("HOME", home).env("TMPDIR", scratch.path()))
        };
        let ranks: Vec<_> = (0..64).map(rank).collect();
        gate.unlock().unwrap();
        // A mapping's line ends with its file's inode and path.
        let file = |maps: String| maps.split_whitespace().skip(4).collect::<Vec<_>>().join(" ");
        let files: BTreeSet<String> =
            ranks.into_iter().map(|rank| file(rank.wait().success().stdout)).collect();
        let path = Path::new(files.first().unwrap().split_once(' ').unwrap().1);
        assert!(files.len() == 1 && path.starts_with(&scratch), "{files:?}");
        assert!(
            fs::metadata(path).unwrap().uid() == 65534
                && fs::read_dir(path.parent().unwrap()).unwrap().count() == 1
        );
    }
}

#[test]
fn the_man_page_and_the_completions_cover_the_public_commands() {
    let page = run(ripstop().arg("man")).success().stdout;
    assert!(
        ["ripstop doctor", "\\-\\-once", "RIPSTOP_PEER_TIMEOUT"].iter().all(|part| page.contains(part)),
        "{page}"
    );
    let script = "source <(\"$0\" completions bash); COMP_WORDS=(ripstop ''); COMP_CWORD=1; _ripstop ripstop '' ripstop
        echo ${COMPREPLY[@]}";
    let offered = run(command("bash").args(["-c", script, RIPSTOP])).success().stdout;
    assert!(
        offered.contains("doctor top")
            && !offered.contains("usage-listener")
            && !page.contains("usage-listener"),
        "{offered}"
    );
}
