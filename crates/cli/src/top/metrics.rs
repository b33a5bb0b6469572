//! A survey in Prometheus's text format.

use ripstop_runtime::view::View;

use super::job::Job;
use super::survey::Process;
use super::units::word;

/// The samples of one endpoint, each with a label of its own or none.
type Samples = Vec<(Option<(&'static str, String)>, f64)>;

fn one(value: f64) -> Samples {
    vec![(None, value)]
}

/// A name that ends in `_total` is a counter's, and any other a gauge's.
type Metric = (&'static str, &'static str, fn(&View) -> Samples);

const METRICS: [Metric; 13] = [
    ("sent_bytes_total", "Payload that has been sent, by path", |view| {
        view.traffic.iter().map(|it| (Some(("path", it.path.clone())), it.sent as f64)).collect()
    }),
    ("received_bytes_total", "Payload that has been received, by path", |view| {
        view.traffic.iter().map(|it| (Some(("path", it.path.clone())), it.received as f64)).collect()
    }),
    ("failed_operations_total", "Operations that failed because of a peer or the network", |view| {
        one(view.failed_operations as f64)
    }),
    ("failed_links_total", "Links that died, and dials that failed", |view| one(view.failed_links as f64)),
    ("resumptions_total", "Times that a link got a path back after losing all", |view| {
        one(view.resumptions as f64)
    }),
    ("stalls", "Limits that hold something back", |view| one(view.stalls.len() as f64)),
    ("stalled", "1 for each of those limits", |view| {
        view.stalls.iter().map(|limit| (Some(("limit", word(limit))), 1.0)).collect()
    }),
    ("receive_budget_bytes", "RIPSTOP_RECEIVE_BUDGET", |view| one(view.budget as f64)),
    ("receive_budget_lent_bytes", "The part of it that peers hold or may use", |view| {
        one(view.budget_lent as f64)
    }),
    ("waiting_operations", "Unfinished operations", |view| one(view.waiting.count as f64)),
    ("unreceived_messages", "Messages that no receive has taken", |view| one(view.unreceived.count as f64)),
    ("still_seconds", "Time since anything was posted or any payload moved", |view| one(view.still)),
    ("unpolled_seconds", "Time since the program last made progress", |view| one(view.unpolled)),
];

fn heading(name: &str, help: &str) -> [String; 2] {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    [format!("# HELP ripstop_{name} {help}."), format!("# TYPE ripstop_{name} {kind}")]
}

fn sample(
    name: &str,
    process: &Process,
    more: impl IntoIterator<Item = (&'static str, String)>,
    value: f64,
) -> String {
    let about = &process.about;
    let own =
        [("host", about.host.clone()), ("pid", about.pid.to_string()), ("program", about.program.clone())];
    let job = process.variable("SLURM_JOB_ID").map(|id| ("slurm_job", id.into()));
    let labels =
        own.into_iter().chain(about.rank.map(|rank| ("rank", rank.to_string()))).chain(job).chain(more);
    let labels = labels
        .map(|(label, text)| format!("{label}=\"{}\"", text.replace('\\', r"\\").replace('"', r#"\""#)));
    format!("ripstop_{name}{{{}}} {value}", labels.collect::<Vec<_>>().join(","))
}

pub fn lines(processes: &[Process]) -> Vec<String> {
    let mut lines = Vec::from(heading("answers", "Whether the process has described all its endpoints"));
    lines.extend(
        processes.iter().map(|it| sample("answers", it, [], f64::from(u8::from(it.problem.is_none())))),
    );
    for (name, help, samples) in METRICS {
        lines.extend(heading(name, help));
        for (process, view) in
            processes.iter().flat_map(|process| process.views().map(move |view| (process, view)))
        {
            let place = [
                Some(("endpoint", view.address.to_string())),
                view.partner.map(|it| ("partner", it.to_string())),
            ];
            for (label, value) in samples(view) {
                lines.push(sample(name, process, place.clone().into_iter().chain([label]).flatten(), value));
            }
        }
    }
    lines
}

pub fn lines_of_job(job: &Job) -> Vec<String> {
    let heading = heading("missing_ranks", "Ranks of the job that have ended, or could not be asked");
    [lines(&job.processes), heading.into(), vec![format!("ripstop_missing_ranks {}", job.missing())]].concat()
}
