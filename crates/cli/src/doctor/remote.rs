//! Trying a running endpoint. It gets a handshake and a goodbye, and no message.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};

use ripstop_engine::{Completion, Ending, Peers, Reporter};
use ripstop_runtime::view::{LinkState, Subject};
use ripstop_runtime::{Binding, Endpoint, Event, Role, Settings, interfaces, lock};

use super::Report;

const CHECK: &str = "endpoint";

pub fn parse(text: &str) -> Result<String, &'static str> {
    match text.rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok_and(|port| port > 0) => {
            Ok(text.into())
        }
        _ => Err("expected HOST:PORT, as `ripstop top` prints it on that host"),
    }
}

/// Nothing is posted, so nothing ends.
struct NoOperations;

impl Reporter for NoOperations {
    fn report(&mut self, _: &Completion, _: &Peers) {}
}

/// The runtime says why a dial failed only in its log.
struct LastWarning(Mutex<String>);

static LAST_WARNING: LastWarning = LastWarning(Mutex::new(String::new()));

impl log::Log for LastWarning {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        *lock(&self.0) = record.args().to_string();
    }

    fn flush(&self) {}
}

pub fn check(report: &mut Report, settings: &Settings, name: &str, patience: Duration) {
    let _ = log::set_logger(&LAST_WARNING);
    log::set_max_level(log::LevelFilter::Warn);
    let addresses = match name.to_socket_addrs() {
        Ok(addresses) => addresses,
        Err(error) => {
            return report.problem(
                CHECK,
                format!("{name}: {error}"),
                "check the name, or give the IP address",
            );
        }
    };
    // An endpoint listens at only one of its host's addresses.
    let mut faults = Vec::new();
    for address in addresses {
        match greet(settings, address, patience) {
            Ok(detail) => return report.ok(CHECK, detail),
            Err(fault) => faults.push(fault),
        }
    }
    faults.into_iter().for_each(|(detail, remedy)| report.problem(CHECK, detail, remedy));
}

/// A failure is what happened, and its remedy.
fn greet(
    settings: &Settings,
    peer: SocketAddr,
    patience: Duration,
) -> Result<String, (String, &'static str)> {
    const NO_ROUTE: &str = "check the address, and the routes between the two hosts";
    let own =
        interfaces::source_for(peer.ip()).ok_or((format!("this host has no route to {peer}"), NO_ROUTE))?;
    let mut endpoint = Endpoint::bind(
        Binding::from(SocketAddr::new(own, 0)).private(),
        Role::Unconnected,
        settings,
        NoOperations,
    )
    .map_err(|error| (error.to_string(), "run `ripstop doctor` with no address, to check this host"))?;
    endpoint.take_stock_peers();
    let (sender, events) = mpsc::channel();
    endpoint.observe(Box::new(move |event| match event {
        Event::Linked { .. } => drop(sender.send(None)),
        Event::Ended { ending, .. } => drop(sender.send(Some(ending))),
        Event::Request(_) => {}
    }));
    let (start, held) = (Instant::now(), endpoint.hold_peer(peer));
    endpoint.watch(held);
    let outcome = loop {
        let moved = endpoint.progress(None);
        match events.try_recv() {
            Err(_) if start.elapsed() < patience => {
                std::thread::sleep(Duration::from_micros(if moved { 0 } else { 500 }))
            }
            outcome => break outcome,
        }
    };
    let link = endpoint.view(false).links.into_iter().next();
    let reason = std::mem::take(&mut *lock(&LAST_WARNING.0));
    match outcome {
        Ok(None) => {
            let (what, path) = match link.and_then(|link| link.path).as_deref() {
                Some("stock") => ("an endpoint of stock libfabric's tcp", String::new()),
                path => ("a ripstop endpoint", path.map(|path| format!(" over {path}")).unwrap_or_default()),
            };
            Ok(format!("{peer} is {what}, and answered{path} in {:.0?}", start.elapsed()))
        }
        Ok(Some(Ending::Unreachable)) => Err((reason, NO_ROUTE)),
        Ok(Some(_)) if reason.contains("RIPSTOP_PUBLIC") => {
            Ok(format!("{peer} is a private ripstop endpoint, and answered in {:.0?}", start.elapsed()))
        }
        Ok(Some(_)) => Err((reason.clone(), remedy_for_refusal(&reason))),
        Err(_) if link.is_some_and(|link| link.state == LinkState::Greeting) => Err((
            format!("something listens at {peer}, and has said nothing in {patience:?}"),
            "if it is ripstop, its program is stopped or is not polling: `ripstop top` on that host tells which",
        )),
        Err(_) => Err((
            format!("{peer} has not taken a connection in {patience:?}"),
            "check that the host is up; past a firewall, open the ports from FI_TCP_PORT_LOW_RANGE to _HIGH_RANGE",
        )),
    }
}

fn remedy_for_refusal(reason: &str) -> &'static str {
    let remedies = [
        ("RIPSTOP_KEY_FILE", "set RIPSTOP_KEY_FILE here as the job has it"),
        ("RIPSTOP_ENCRYPT", "set RIPSTOP_ENCRYPT here as the job has it"),
        ("RIPSTOP_TRANSPORTS", "set RIPSTOP_TRANSPORTS to share a path with the job's, or unset it"),
        ("wire version", "install the same version of ripstop on both hosts"),
        (
            "passive",
            "it is ripstop, and listens for connections; only unconnected endpoints can be tried further",
        ),
        ("ripstop", "start that program with `ripstop run`, or check the port"),
    ];
    let fallback = "check that the program is running; `ripstop top` on its host prints its address and port";
    remedies.iter().find(|(mark, _)| reason.contains(mark)).map_or(fallback, |&(_, remedy)| remedy)
}
