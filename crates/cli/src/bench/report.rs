//! The figures, as a table or as JSON.

use std::io::{self, Write};

use serde::Serialize;

use super::cases::{Case, Task, Timing, quantile};
use super::plan::size_name;
use crate::table::{self, row};

/// From this size on, a stream's figure is its bandwidth rather than its rate.
const BULK: usize = 1 << 10;

#[derive(Serialize)]
pub struct Figure {
    pub transport: String,
    pub case: Case,
    pub size: usize,
    /// Nanoseconds for one operation: ours, and the other library's.
    pub ripstop: Timing,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub against: Option<Timing>,
    /// The median of the turns' ratios.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub speed_up: Option<f64>,
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    quantile(&mut values.collect::<Vec<_>>(), 0.5)
}

fn typical(turns: &[Timing]) -> Timing {
    let of = |field: fn(&Timing) -> f64| median(turns.iter().map(field));
    Timing { median: of(|it| it.median), p99: of(|it| it.p99), p999: of(|it| it.p999) }
}

impl Figure {
    /// `turns` has each library's timings.
    pub fn new(transport: &str, task: &Task, turns: &[Vec<Timing>]) -> Self {
        let ratios =
            |theirs: &Vec<Timing>| median(turns[0].iter().zip(theirs).map(|(a, b)| b.median / a.median));
        Figure {
            transport: transport.into(),
            case: task.case,
            size: task.size,
            ripstop: typical(&turns[0]),
            against: turns.get(1).map(|turns| typical(turns)),
            speed_up: turns.get(1).map(ratios),
        }
    }

    /// Whether many operations are in flight, so that the time of one means only a throughput.
    pub fn is_streamed(&self) -> bool {
        matches!(self.case, Case::Stream | Case::Put | Case::Posted | Case::Unexpected)
            || self.case.calls() > Some(1)
    }

    fn show(&self, nanoseconds: f64) -> String {
        match self.is_streamed() {
            false => format!("{:.2} µs  ", nanoseconds / 1e3),
            true if self.size < BULK => format!("{:.2} M/s ", 1e3 / nanoseconds),
            true => format!("{:.2} GB/s", self.size as f64 / nanoseconds),
        }
    }
}

pub fn print_table(figures: &[Figure]) -> io::Result<()> {
    let mut rows = vec![row(["PATH", "CASE", "SIZE", "MEDIAN  ", "99%  ", "99.9%  "])];
    if figures.iter().any(|figure| figure.against.is_some()) {
        rows[0].extend(row(["AGAINST  ", "SPEED-UP"]));
    }
    for figure in figures {
        let Timing { median, p99, p999 } = figure.ripstop;
        let mut cells =
            row([&figure.transport, &figure.case.to_string(), &size_name(figure.size), &figure.show(median)]);
        cells.extend(
            [p99, p999].map(|tail| if figure.is_streamed() { String::new() } else { figure.show(tail) }),
        );
        cells.extend(figure.against.map(|theirs| figure.show(theirs.median)));
        cells.extend(figure.speed_up.map(|ratio| format!("{ratio:.2}")));
        rows.push(cells);
    }
    table::print(&rows, 2)?;
    if cfg!(debug_assertions) {
        writeln!(io::stdout(), "\nThis is a debug build; use --release for real figures.")?;
    }
    Ok(())
}
