//! `ripstop top`, on a program that hangs in each of the ways that programs do.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use ripstop_runtime::view::{Answer, InspectionServer, Request, Scope, Trouble, ask_through};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::{
    HEADERS, LIBRARY, RIPSTOP, Running, artifact, command, have, ripstop, run, source, start,
};

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    artifact("hung", |out| {
        let mut compiler = command("cc");
        compiler.args(["-O1", "-Wall", "-Wextra", "-Werror"]).arg(source("top/hung.c"));
        run(compiler.arg(&*LIBRARY).arg("-o").arg(out)).success();
    })
});

/// `tests/top/hung.c`, once it is stuck.
pub struct Hung {
    running: Running,
    pid: String,
    pub addresses: [String; 2],
}

impl Hung {
    pub fn start(manner: &str, settings: &[(&str, &str)]) -> Option<Hung> {
        have(&["cc", HEADERS]).then(|| {
            let running =
                start(ripstop().arg("run").arg(&*PROGRAM).arg(manner).envs(settings.iter().copied()));
            let words: Vec<String> = running.first_line().split(' ').map(Into::into).collect();
            Hung {
                running,
                pid: words[0].clone(),
                addresses: [1, 2].map(|at| format!("127.0.0.1:{}", words[at])),
            }
        })
    }

    fn top(&self) -> Command {
        let mut top = ripstop();
        top.args(["top", "--pid", &self.pid]);
        top
    }

    pub fn look(&self) -> Value {
        serde_json::from_str::<Value>(&run(self.top().arg("--json")).success().stdout).unwrap()[0].take()
    }
}

/// Waits for something that is sure to come. The limit only turns a hang into a failure.
pub fn until(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(300));
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn items(listing: &Value) -> Value {
    let fields = |aged: &Value| {
        json!(["kind", "peer", "tag", "ignore", "data", "bytes", "awaits"].map(|name| &aged["item"][name]))
    };
    listing["oldest"].as_array().unwrap().iter().map(fields).collect()
}

#[test]
fn it_tells_what_a_hung_job_waits_for_however_it_waits() {
    let cases =
        [("spins", "shm"), ("blocks", "tcp"), ("computes", "shm"), ("locked", "tcp"), ("forks", "shm")];
    for (manner, path) in cases {
        let before = Instant::now();
        let Some(hung) = Hung::start(manner, &[("RIPSTOP_TRANSPORTS", path), ("PMI_RANK", "5")]) else {
            return;
        };
        let (stuck, [first, second]) = (Instant::now(), &hung.addresses);
        std::thread::sleep(Duration::from_millis(200));
        let (least, process, most) =
            (stuck.elapsed().as_secs_f64(), hung.look(), before.elapsed().as_secs_f64());
        assert!(process["rank"] == 5 && process["problem"].is_null(), "{process:#}");
        let [sender, receiver] = &process["endpoints"].as_array().unwrap()[..] else { panic!("{process:#}") };
        let waiting = json!([
            ["receive", second, 0x2a, 0xff00, null, 100, "a matching message"],
            ["send", second, 7, 0, null, 1 << 20, "a matching receive"],
        ]);
        let unreceived = json!([
            ["announcement", first, 7, 0, null, 1 << 20, "a matching receive"],
            ["message", first, 9, 0, 77, 5, "a matching receive"],
        ]);
        assert_eq!(
            [items(&sender["waiting"]), items(&receiver["unreceived"])],
            [waiting, unreceived],
            "{manner}"
        );
        assert!(sender["unreceived"]["count"] == 0 && receiver["waiting"]["count"] == 0, "{process:#}");
        assert!(sender["failed_operations"] == 1 && sender["failed_links"] == 1, "{process:#}");
        assert!(sender["links"][0]["path"] == path && sender["links"][0]["state"] == "open", "{process:#}");
        assert_eq!(receiver["traffic"], json!([{"path": path, "sent": 0, "received": 5}]));
        // The clock that it reads may be a tick behind.
        let seconds = |name| sender["waiting"]["oldest"][0][name].as_f64().unwrap();
        assert!(0.2 < seconds("at_least") && seconds("at_least") < most + 0.02, "{process:#}");
        assert!(least < seconds("at_most") && seconds("at_most") < most + 0.02, "{process:#}");
        assert!(manner != "computes" || sender["unpolled"].as_f64().unwrap() > least, "{process:#}");
    }
}

#[test]
fn rma_and_a_lack_of_credit_are_told_apart_in_a_bounded_list() {
    let Some(hung) = Hung::start("floods", &[("RIPSTOP_PROGRESS", "manual")]) else { return };
    let (waiting, peer) = (&hung.look()["endpoints"][0]["waiting"], &hung.addresses[1]);
    let listed = items(waiting);
    assert_eq!(listed[2], json!(["read", peer, null, 0, null, 10, "the peer's answer"]));
    assert!(listed[3][0] == "write" && listed[3][6] == "the peer's answer", "{}", listed[3]);
    assert_eq!(listed[1000], json!(["send", peer, 3, 0, null, 1 << 20, "credit from the peer"]));
    assert!(waiting["count"] == 2004 && listed[1001].is_null());
}

#[test]
fn a_program_whose_peers_are_served_for_it_has_still_not_polled() {
    let Some(hung) = Hung::start("computes", &[]) else { return };
    let left = Instant::now();
    std::thread::sleep(Duration::from_millis(200));
    run(ripstop().args(["doctor", &hung.addresses[0]])).success();
    let (least, process) = (left.elapsed().as_secs_f64(), hung.look());
    assert!(process["endpoints"][0]["unpolled"].as_f64().unwrap() > least - 0.02, "{process:#}");
}

#[test]
fn a_stall_at_a_limit_is_shown_and_logged_once() {
    let Some(hung) = Hung::start("stalls", &[("RIPSTOP_RECEIVE_BUDGET", "1M")]) else { return };
    until(|| hung.running.errors().contains("RIPSTOP_RECEIVE_BUDGET"));
    let shown = run(hung.top().arg("--once")).success().stdout;
    assert!(shown.contains("at a limit: a peer's unreceived messages fill its share"), "{shown}");
    assert_eq!(hung.running.errors().matches("raise the budget").count(), 1);
}

#[test]
fn looking_does_not_disturb_a_busy_job() {
    let Some(hung) = Hung::start("works", &[]) else { return };
    let looks: Vec<Running> = (0..32).map(|_| start(hung.top().arg("--json"))).collect();
    let rates = looks.into_iter().map(|look| {
        let processes: Value = serde_json::from_str(&look.wait().success().stdout).unwrap();
        processes[0]["endpoints"][0]["send_rate"].as_f64().unwrap_or(0.0)
    });
    assert!(rates.sum::<f64>() > 0.0);
    // It exits at the first message that is wrong.
    assert_eq!(hung.look()["program"], "hung");
}

#[test]
fn the_text_names_peers_and_says_when_a_process_is_stopped() {
    let Some(hung) = Hung::start("starves", &[]) else { return };
    let text =
        || run(hung.top().arg("--once")).success().stdout.split_whitespace().collect::<Vec<_>>().join(" ");
    let line = format!("send {} (pid {}) 0x7 - 1 MiB a matching receive", hung.addresses[1], hung.pid);
    assert!(text().contains(&line), "{}", text());
    kill_process(Pid::from_raw(hung.running.id() as i32).unwrap(), Signal::STOP).unwrap();
    until(|| std::fs::read_to_string(format!("/proc/{}/stat", hung.pid)).unwrap().contains(") T "));
    assert!(text().contains("it is stopped"), "{}", text());
}

#[test]
fn a_process_can_stay_hidden() {
    let settings = [("RIPSTOP_TOP", "0"), ("RIPSTOP_TRANSPORTS", "shm"), ("RIPSTOP_PROGRESS", "manual")];
    let Some(hung) = Hung::start("computes", &settings) else { return };
    assert!(run(&mut hung.top()).stderr.contains("is not one of this user's"));
    assert_eq!(std::fs::read_dir(format!("/proc/{}/task", hung.pid)).unwrap().count(), 1);
}

#[test]
fn another_user_is_told_nothing() {
    let Some(hung) = Hung::start("computes", &[]).filter(|_| have(&["root", "setpriv", "socat"])) else {
        return;
    };
    hung.look();
    let table = std::fs::read_to_string("/proc/net/unix").unwrap();
    let name =
        table.split(['@', '\n']).find(|name| name.starts_with(&format!("ripstop-top/0/{}/", hung.pid)));
    // Whoever may ask is at least told that this is no request. A client that shuts down its
    // side is taken to have left, and unread bytes would reset the connection.
    let read_as = |user| {
        let ask = format!(
            "printf banana | setpriv --reuid {user} socat -t 60 - ABSTRACT-CONNECT:{},shut-none",
            name.unwrap()
        );
        run(command("sh").args(["-c", &ask])).stdout
    };
    assert!(!read_as("0").is_empty() && read_as("65534").is_empty());
}

#[test]
fn root_sees_any_users_job_and_is_shown_no_escapes() {
    if !have(&["cc", HEADERS, "root", "setpriv"]) {
        return;
    }
    let directory = tempfile::tempdir().unwrap();
    let program = directory.path().join("a\x1b[2J\"b\\");
    run(command("cp").arg(&*PROGRAM).arg(&program)).success();
    run(command("install").arg(&*LIBRARY).arg(directory.path())).success();
    run(command("chmod").arg("755").arg(directory.path())).success();
    let mut job = command("setpriv");
    let job = start(
        job.args(["--reuid", "65534"]).arg(program).arg("spins").env("LD_LIBRARY_PATH", directory.path()),
    );
    let pid = job.first_line().split(' ').next().unwrap().to_owned();
    let top = |options: &[&str]| run(ripstop().args(["top", "--pid", &pid]).args(options)).success().stdout;
    assert!(
        top(&[]).contains("0x2a ignoring 0xff00")
            && top(&["--job"]).starts_with("a?[2J\"b\\: 1 process on 1 host\n")
    );
    assert!(top(&["--metrics"]).contains(r#",program="a?[2J\"b\\","#), "{}", top(&["--metrics"]));
}

#[test]
fn the_counters_are_given_in_the_format_of_prometheus() {
    let Some(hung) = Hung::start("computes", &[("RIPSTOP_TRANSPORTS", "tcp"), ("PMI_RANK", "5")]) else {
        return;
    };
    let shown = run(hung.top().arg("--metrics")).success().stdout;
    let value = |name: &str, endpoint: usize, more: &str| {
        let end = format!(
            r#",pid="{}",program="hung",rank="5",endpoint="{}"{more}}} "#,
            hung.pid, hung.addresses[endpoint]
        );
        shown
            .lines()
            .filter(|line| line.starts_with(&format!("ripstop_{name}{{")))
            .find_map(|line| Some(line.split_once(&end)?.1))
    };
    assert_eq!(value("received_bytes_total", 1, r#",path="tcp""#), Some("5"), "{shown}");
    assert_eq!(
        [value("failed_links_total", 0, ""), value("resumptions_total", 0, "")],
        [Some("1"), Some("0")]
    );
    assert_eq!(value("receive_budget_bytes", 0, ""), Some("67108864"));
    assert!(
        shown.contains("# TYPE ripstop_sent_bytes_total counter\n")
            && shown.contains("# TYPE ripstop_stalls gauge\n")
    );
}

#[test]
fn of_several_jobs_one_is_chosen_by_a_pid_or_by_slurms_id() {
    let ids =
        [4_000_000_000 + std::process::id(), 4_100_000_000 + std::process::id()].map(|id| id.to_string());
    let [Some(first), Some(second)] =
        ids.each_ref().map(|id| Hung::start("computes", &[("SLURM_JOB_ID", id)]))
    else {
        return;
    };
    let top = |options: &[&str]| run(ripstop().args(["top", "--job"]).args(options));
    let listed = top(&[]);
    let lists = |hung: &Hung, id| {
        listed.stderr.lines().any(|line| line.starts_with(&format!("{} ", hung.pid)) && line.contains(id))
    };
    assert!(listed.code == Some(1) && lists(&first, &ids[0]) && lists(&second, &ids[1]), "{listed:?}");
    for choice in [&[&*ids[1]][..], &[&second.pid], &["--pid", &second.pid]] {
        assert!(
            top(choice).success().stdout.starts_with(&format!("hung (Slurm job {}): 1 process on", ids[1]))
        );
    }
    assert!(top(&["3999999999"]).stderr.contains("that is not among the jobs"));
}

#[test]
fn only_those_who_have_an_endpoints_name_are_answered() {
    let builder = || ripstop::Endpoint::builder().address(ripstop::Address::LOOPBACK);
    let [asker, member, stranger, unknown] = [(); 4].map(|()| builder().bind().unwrap());
    let public = builder().public().bind().unwrap();
    let secret = member.address().to_string().split_once('/').unwrap().1.to_owned();
    let guess = |endpoint: &ripstop::Endpoint| format!("{:?}/{secret}", endpoint.address()).parse().unwrap();
    let names = vec![asker.address(), member.address(), guess(&stranger), guess(&public)];
    let _job = ripstop::Job::from_addresses(asker, names).unwrap();

    let servers =
        || InspectionServer::all().unwrap().into_iter().find(|server| server.pid == std::process::id());
    until(|| servers().is_some());
    let targets =
        [&member, &stranger, &public, &unknown].map(|endpoint| SocketAddr::from(endpoint.address()));
    let request = Request { targets: targets.into(), ..Request::new(Scope::Process, &[]) };
    until(|| {
        let mut last = [const { None }; 4];
        ask_through(&servers().unwrap(), &request, |(target, answer)| {
            let index = targets.iter().position(|&it| Some(it) == target).unwrap();
            assert!(index == 0 || matches!(answer, Answer::Failed(_)), "{index}: {answer:?}");
            last[index] = Some(answer);
        });
        const REFUSED: Trouble = Trouble::Refused;
        matches!(
            last,
            [Some(Answer::Done), Some(Answer::Failed(REFUSED)), Some(Answer::Failed(REFUSED)), None]
        )
    });
}

#[test]
fn the_live_view_follows_the_keys() {
    let Some(hung) = Hung::start("blocks", &[]).filter(|_| have(&["tmux"])) else { return };
    let directory = tempfile::tempdir().unwrap();
    let tmux = |arguments: &[&str]| {
        run(command("tmux")
            .args(["-f", "/dev/null", "-S"])
            .arg(directory.path().join("socket"))
            .args(arguments))
    };
    let top = ["timeout", "--foreground", "400", RIPSTOP, "top", "--pid", &hung.pid];
    tmux(&[&["new-session", "-d", "-x", "120", "-y", "30"], &top[..]].concat()).success();
    let shows = |text| tmux(&["capture-pane", "-p"]).success().stdout.contains(text);
    until(|| shows("0x2a ignoring 0xff00") && shows("went to sleep"));
    tmux(&["send-keys", "Down"]).success();
    until(|| shows("announcement"));
    tmux(&["send-keys", "q"]).success();
    until(|| tmux(&["has-session"]).code != Some(0));
}

#[test]
fn it_sees_an_endpoint_of_the_rust_api() {
    let endpoint = ripstop::Endpoint::bind(ripstop::Address::LOOPBACK).unwrap();
    ripstop::block_on(endpoint.peer(endpoint.address()).send(9, "hello")).unwrap();
    until(|| {
        let shown =
            run(ripstop().args(["top", "--json", "--pid", &std::process::id().to_string()])).success();
        let view = serde_json::from_str::<Value>(&shown.stdout).unwrap()[0]["endpoints"][0].take();
        assert_eq!(view["address"], format!("{:?}", endpoint.address()));
        assert_eq!([&view["open_to_all"], &view["encrypted"]], [false; 2]);
        assert!(!shown.stdout.contains(endpoint.address().to_string().split_once('/').unwrap().1));
        view["unreceived"]["oldest"][0]["item"]["tag"] == 9
    });
}
