//! The program in `tests/differential`, on ripstop and on libfabric 2.6's `tcp`, with the results compared.

mod known;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use self::known::{Cause, KNOWN, Known};
use crate::mpi::stock;
use crate::support::{HEADERS, LIBRARY, artifact, command, have, run, source};

const SEEDS: Range<u64> = 0..48;
/// The value of a result that only the other library has.
const ABSENT: &str = "absent";

fn program() -> PathBuf {
    artifact("differential", |out| {
        let files = fs::read_dir(source("differential")).unwrap().map(|entry| entry.unwrap().path());
        let mut compiler = command("cc");
        compiler.args(["-O1", "-g", "-Wall", "-Wextra", "-Werror"]);
        compiler.args(files.filter(|file| file.extension().is_some_and(|extension| extension == "c")));
        run(compiler.arg(&*LIBRARY).arg("-o").arg(out)).success();
    })
}

struct Trace {
    /// By step, topic, and how many results of that step had the topic before.
    results: BTreeMap<(u32, String, usize), String>,
    steps: Vec<String>,
}

impl Trace {
    fn of(program: &Path, seed: u64, library: &Path, transport: &str) -> Trace {
        let mut command = command(program);
        command.arg(seed.to_string()).env("LD_PRELOAD", library).env("RIPSTOP_TRANSPORTS", transport);
        let outcome = run(command.env("FI_PROVIDER", "tcp").env("RIPSTOP_SUMMARY", "1"));
        assert_eq!(outcome.code, Some(0), "seed {seed} on {library:?} {transport}: {}", outcome.stderr);
        assert_eq!(outcome.summary(transport)[0] > 0, library == *LIBRARY, "{}", outcome.stderr);
        let mut trace = Trace { results: BTreeMap::new(), steps: Vec::new() };
        for line in outcome.stdout.lines() {
            let [step, topic, value] = line.split('\t').collect::<Vec<_>>()[..] else {
                trace.steps.push(line.into());
                continue;
            };
            let mut key = (step.parse().unwrap(), topic.to_owned(), 0);
            while trace.results.contains_key(&key) {
                key.2 += 1;
            }
            trace.results.insert(key, value.into());
        }
        trace
    }
}

/// A pattern may begin or end with `*`.
fn fits(pattern: &str, text: &str) -> bool {
    match (pattern.strip_prefix('*'), pattern.strip_suffix('*')) {
        (Some(end), _) => text.ends_with(end),
        (_, Some(start)) => text.starts_with(start),
        _ => text == pattern,
    }
}

/// Describes each difference that is not known, and adds the topics of those that are to `seen`.
fn compare(stock: &Trace, ours: &Trace, seen: &mut BTreeSet<&'static str>) -> Vec<String> {
    assert_eq!(stock.steps.len(), ours.steps.len());
    let (mut refused, mut unknown) = (BTreeSet::new(), Vec::new());
    for key @ (step, topic, _) in stock.results.keys().chain(ours.results.keys()).collect::<BTreeSet<_>>() {
        let [theirs, own] = [stock, ours].map(|trace| trace.results.get(key).map_or(ABSENT, String::as_str));
        if theirs == own {
            continue;
        }
        let explains = |it: &&Known| fits(it.topic, topic) && fits(it.stock, theirs) && fits(it.ours, own);
        let Some(known) = KNOWN.iter().find(explains) else {
            let text = format!("{}: {topic} is {own}, and on stock {theirs}", ours.steps[*step as usize - 1]);
            unknown.push((*step, [theirs, own].contains(&ABSENT), text));
            continue;
        };
        seen.insert(known.topic);
        if topic.ends_with(": fi_getinfo") {
            refused.insert(*step);
        }
    }
    // Where only one library made an offer, only that one could describe it.
    unknown.retain(|(step, one_sided, _)| !(*one_sided && refused.contains(step)));
    unknown.into_iter().map(|(.., text)| text).collect()
}

#[test]
fn the_same_calls_have_the_same_results_as_on_stock() {
    if !have(&["cc", HEADERS, stock().to_str().unwrap()]) {
        return;
    }
    let seeds = std::env::var("RIPSTOP_TEST_SEEDS").map_or(SEEDS, |range| {
        let (first, end) = range.split_once("..").expect("RIPSTOP_TEST_SEEDS is a range, such as 0..500");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let (program, mut seen, mut differences) = (program(), BTreeSet::new(), Vec::new());
    for seed in seeds.clone() {
        let control = Trace::of(&program, seed, &stock(), "tcp");
        for transport in ["shm", "tcp"] {
            let unknown = compare(&control, &Trace::of(&program, seed, &LIBRARY, transport), &mut seen);
            differences
                .extend(unknown.iter().take(5).map(|text| format!("seed {seed} on {transport} {text}")));
        }
    }
    assert!(differences.is_empty(), "\n{}", differences.join("\n"));
    for Known { topic, cause, reason, .. } in KNOWN {
        let stale = seeds == SEEDS && *cause == Cause::NotBuilt && !seen.contains(topic);
        assert!(!stale, "{topic} no longer differs, so take it off the list: {reason}");
    }
}
