//! What `ripstop top` is told of an endpoint, and how it asks.

pub(crate) mod history;

use std::io;
use std::net::SocketAddr;
use std::time::Instant;

pub use ripstop_engine::Item;
use ripstop_engine::Reporter;
pub use ripstop_os::inspection::{InspectionServer, Shown};
use serde::{Deserialize, Serialize};

use crate::{Endpoint, Role, lock};

/// The most sends, receives and messages that a view lists, since the endpoint stands still meanwhile.
pub const LISTED_MAX: usize = 1000;

/// An endpoint at one moment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct View {
    /// Where peers reach it.
    pub address: SocketAddr,
    /// The one peer of a connected endpoint, whose address others may share.
    pub partner: Option<SocketAddr>,
    /// Whoever reaches its port is let in.
    pub open_to_all: bool,
    /// Its paths over TCP are.
    pub encrypted: bool,
    /// Seconds since it was opened.
    pub uptime: f64,
    /// Seconds since it last made progress.
    pub unpolled: f64,
    /// A thread then went to sleep on it, and it has had no reason to wake that thread.
    pub asleep: bool,
    /// Each path that it has used.
    pub traffic: Vec<Traffic>,
    /// Its links, and its dials.
    pub links: Vec<Link>,
    /// The bytes of the receive budget that peers hold or may use.
    pub budget_lent: usize,
    /// `RIPSTOP_RECEIVE_BUDGET`.
    pub budget: usize,
    /// The limits that hold it or its peers back, each with its remedy.
    pub stalls: Vec<String>,
    /// Operations that failed because of a peer or the network.
    pub failed_operations: u64,
    /// Why the last did.
    pub last_failure: Option<String>,
    /// Links that died, and dials that failed.
    pub failed_links: u64,
    /// The peer of the last.
    pub last_failed_peer: Option<SocketAddr>,
    /// Receives in a context that it shares with other endpoints. They are not among `waiting`.
    pub shared_receives: usize,
    /// Its unfinished operations.
    pub waiting: Listing,
    /// The messages that no receive has taken.
    pub unreceived: Listing,
}

/// Payload bytes on one path.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Traffic {
    pub path: String,
    pub sent: u64,
    pub received: u64,
}

/// One link to a peer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Link {
    /// Its address.
    pub peer: SocketAddr,
    /// A name from `RIPSTOP_TRANSPORTS`, unless a dial is between attempts.
    pub path: Option<String>,
    /// How far it has come.
    pub state: LinkState,
    /// The bytes that may be sent before the peer grants more.
    pub credit: Option<usize>,
}

/// How far a link has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LinkState {
    /// The peer's host has not answered.
    Dialling,
    /// The peer's host has answered, and its process has not.
    Greeting,
    /// The handshake is done.
    Open,
    /// Its path has broken or fallen silent, and it is looking for another.
    Resuming,
}

/// The oldest of some items.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Listing {
    pub count: usize,
    pub oldest: Vec<Aged>,
}

/// An item, and bounds on the seconds that it has waited.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Aged {
    pub item: Item,
    pub at_least: f64,
    pub at_most: f64,
}

impl<R: Reporter> Endpoint<R> {
    /// Describes it. This makes no progress, and uses no descriptor.
    pub fn view(&mut self) -> View {
        self.network.paths.history.mark(self.engine.sequence());
        let (engine, history) = (&self.engine, &self.network.paths.history);
        let (usage, failures) = (engine.usage(), engine.failures());
        let (count, messages) = engine.unreceived(LISTED_MAX);
        let operations = engine.waiting(LISTED_MAX);
        let (config, stays_local) = (self.network.links.config(), self.network.paths.settings.stays_local);
        View {
            address: self.address(),
            partner: self.partner_address(),
            open_to_all: !(config.is_private
                || config.key.is_some()
                || stays_local
                || config.role == Role::Connected),
            encrypted: config.encrypts,
            uptime: history.uptime(),
            unpolled: history.unpolled(),
            asleep: !self.sleepers.is_empty(),
            traffic: self.network.traffic(),
            links: self.network.view_links(engine),
            budget_lent: usage.lent,
            budget: self.network.receive_budget(),
            stalls: engine.stalls().iter().map(ToString::to_string).collect(),
            failed_operations: failures.count,
            last_failure: failures.last.map(|cause| cause.to_string()),
            failed_links: history.failed_links,
            last_failed_peer: history.last_failed_peer,
            shared_receives: self.share.as_ref().map_or(0, |share| lock(&share.pool).waiting()),
            waiting: Listing { count: usage.operations, oldest: history.age(operations, |it| it.posts) },
            unreceived: Listing { count, oldest: history.age(messages, |it| it.arrivals) },
        }
    }
}

/// Shows an endpoint to `ripstop top` until the result is dropped, unless the process can have no thread for it.
///
/// `view` runs on that thread, where it must use no descriptor. It gives `None` if it cannot have the
/// endpoint to itself by the deadline.
pub fn show(view: impl Fn(Instant) -> Option<View> + Send + 'static) -> Option<Shown> {
    let describe = move |deadline| serde_json::to_string(&view(deadline)).unwrap_or_default() + "\n";
    Shown::new(Box::new(move |deadline| describe(deadline).into_bytes()))
        .inspect_err(|error| log::warn!("`ripstop top` will not see this process: {error}"))
        .ok()
}

/// Asks a process about its endpoints. `None` is one that has failed, or stayed in the middle of a call.
pub fn inspect(server: &InspectionServer) -> io::Result<Vec<Option<View>>> {
    let text = server.inspect()?;
    Ok(serde_json::Deserializer::from_slice(&text).into_iter().collect::<Result<_, _>>()?)
}
