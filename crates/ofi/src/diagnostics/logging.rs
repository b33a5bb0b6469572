//! The log, on standard error or in the caller's own. Errors are always shown, since they are the user's to fix; the rest waits
//! for `FI_LOG_LEVEL`.

use std::ffi::c_int;
use std::hash::{BuildHasher, Hash};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use log::{Level, LevelFilter, Log, Metadata, Record};
use ripstop_abi::*;
use ripstop_runtime::{Global, Settings, with_stack, write_stderr};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::call::{self, Error, Result, text};
use crate::diagnostics::sink::Sink;
use crate::diagnostics::variadic::Arguments;

/// Each place in the code may log this many lines in a period.
const BURST: u32 = 5;
const PERIOD: Duration = Duration::from_secs(10);

struct Logger(Global<FxHashMap<u64, Site>>);

struct Site {
    since: Instant,
    lines: u32,
    /// The hash of the last line, which is not repeated within the period.
    last: u64,
    withheld: u64,
}

static LOGGER: Logger = Logger(Global::new(FxHashMap::with_hasher(FxBuildHasher)));

/// What `FI_LOG_LEVEL` says.
static LEVEL: Global<LevelFilter> = Global::new(LevelFilter::Error);

impl Logger {
    /// How many lines were withheld before this one, or `None` if this one is too.
    fn admit(&self, place: impl Hash, line: &str) -> Option<u64> {
        let (now, line) = (Instant::now(), FxBuildHasher.hash_one(line));
        let mut sites = self.0.lock();
        let site = sites.entry(FxBuildHasher.hash_one(place)).or_insert(Site {
            since: now,
            lines: 0,
            last: 0,
            withheld: 0,
        });
        if now - site.since > PERIOD {
            (site.since, site.lines, site.last) = (now, 0, 0);
        }
        if site.lines == BURST || site.last == line {
            site.withheld += 1;
            return None;
        }
        (site.lines, site.last) = (site.lines + 1, line);
        Some(std::mem::take(&mut site.withheld))
    }
}

impl Log for Logger {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        with_stack(|| self.write(record));
    }

    fn flush(&self) {}
}

impl Logger {
    fn write(&self, record: &Record<'_>) {
        let (level, sink) = (record.level(), Sink::current());
        let sink = sink.filter(|sink| sink.wants(level).unwrap_or(level <= *LEVEL.lock()));
        if sink.is_none() && level > *LEVEL.lock() {
            return;
        }
        let line = record.args().to_string();
        let line = match (level > Level::Warn)
            .then_some(0)
            .or_else(|| self.admit((record.file(), record.line()), &line))
        {
            None => return,
            Some(0) => line,
            Some(withheld) => format!("{line} (and {withheld} like it)"),
        };
        if !sink.is_some_and(|sink| sink.write(record, &line)) {
            emit(level, &line);
        }
    }
}

fn emit(level: Level, line: &str) {
    let line = format!("ripstop[{}] {}: {line}\n", std::process::id(), level.as_str().to_ascii_lowercase());
    write_stderr(line.as_bytes());
}

/// Starts the log, or takes up a change of its level or its sink.
pub fn start() {
    let _ = log::set_logger(&LOGGER);
    log::set_max_level(if Sink::current().is_some() { LevelFilter::Debug } else { *LEVEL.lock() });
}

/// Reads the settings and starts the log. A bad setting is logged, and is `number` to the caller.
pub fn settings(number: c_int) -> Result<Settings> {
    let settings = Settings::from_env();
    *LEVEL.lock() = settings.as_ref().map_or(LevelFilter::Error, |settings| settings.log_level);
    start();
    settings.iter().for_each(warn_once);
    settings.map_err(|error| {
        log::error!("{error}");
        Error(number)
    })
}

/// A doubtful setting is the user's to fix, so it is shown at any level.
fn warn_once(settings: &Settings) {
    static WARNED: AtomicBool = AtomicBool::new(false);
    if settings.warnings.is_empty() || WARNED.swap(true, Relaxed) {
        return;
    }
    let record = Record::builder().level(Level::Warn).build();
    for line in settings.warnings.iter().map(ToString::to_string) {
        if !Sink::current().is_some_and(|sink| sink.write(&record, &line)) {
            emit(Level::Warn, &line);
        }
    }
}

fn level(number: u32) -> Level {
    match number {
        FI_LOG_WARN => Level::Warn,
        FI_LOG_TRACE | FI_LOG_INFO => Level::Info,
        _ => Level::Debug,
    }
}

pub extern "C" fn fi_log_enabled(_: *const fi_provider, number: u32, _subsystem: u32) -> c_int {
    call::or(0, || {
        if log::max_level() == LevelFilter::Off {
            let _ = settings(FI_EINVAL);
        }
        Sink::current()
            .and_then(|sink| sink.wants(level(number)))
            .unwrap_or(level(number) <= *LEVEL.lock())
            .into()
    })
}

pub unsafe extern "C" fn fi_log_ready(
    provider: *const fi_provider,
    number: u32,
    subsystem: u32,
    next: *mut u64,
) -> c_int {
    const INTERVAL_MS: u64 = 2000;
    let now = std::time::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_millis() as u64);
    // SAFETY: `next` is null or the caller's word for the time.
    match unsafe { next.as_mut() } {
        Some(next) if fi_log_enabled(provider, number, subsystem) != 0 && now >= *next => {
            *next = now + INTERVAL_MS;
            1
        }
        _ => 0,
    }
}

/// `fi_log(provider, level, subsystem, function, line, format, ...)`.
pub unsafe extern "C" fn fi_log(arguments: &Arguments) {
    // SAFETY: `fi_log`'s prototype gives the arguments these types.
    call::or((), || unsafe {
        let [provider, number, _, function, at, _] = arguments.named();
        let name = (provider as *const fi_provider).as_ref().and_then(|provider| text(provider.name));
        let (function, message) = (text(function as _).unwrap_or_default(), arguments.format(5));
        let line =
            format!("{}: {function}():{} {}", name.unwrap_or_default(), at as c_int, message.trim_end());
        let record =
            Record::builder().level(level(number as u32)).target(&function).line(Some(at as u32)).build();
        if !Sink::current().is_some_and(|sink| sink.write(&record, message.trim_end())) {
            emit(record.level(), &line);
        }
    });
}
