//! What `ripstop top` is told of an endpoint, and how it asks.

mod channel;
mod client;
pub(crate) mod history;
pub(crate) mod process;
mod protocol;
pub(crate) mod server;
mod stillness;
mod subjects;

use std::net::SocketAddr;

use ripstop_engine::Reporter;
pub use ripstop_engine::limits::Limit;
pub use ripstop_engine::{Awaited, Item, ItemKind};
use ripstop_link::Contact;
pub use ripstop_os::inspection::InspectionServer;
use serde::{Deserialize, Serialize, Serializer};

pub use self::client::{ask_neighbours, ask_through};
pub use self::process::Process;
pub use self::protocol::{
    Answer, Contacts, PATIENCE, Reply, Report, Request, Scope, TARGETS_MAX, Trouble, VIA_MAX,
};
pub use self::subjects::{Shown, show};
use crate::{Endpoint, Role, lock};

/// The most sends, receives and messages that a view lists, since the endpoint stands still meanwhile.
const LISTED_MAX: usize = 1000;
/// The same for a brief view, of which a large job has thousands.
const BRIEFLY_LISTED_MAX: usize = 100;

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
    /// libfabric's, as its program asked for them. An endpoint of the Rust API has none.
    pub capabilities: u64,
    /// Seconds since it was opened.
    pub uptime: f64,
    /// Seconds since it last made progress.
    pub unpolled: f64,
    /// Seconds, at least, since anything was posted or any payload moved.
    pub still: f64,
    /// Meanwhile its program has been computing between polls.
    pub working: bool,
    /// It has been polled by another thread than the program's main one.
    pub threaded: bool,
    /// A thread then went to sleep on it, and it has had no reason to wake that thread.
    pub asleep: bool,
    /// Each path that it has used.
    pub traffic: Vec<Traffic>,
    /// Its links, and its dials.
    pub links: Vec<Link>,
    /// How many times a link has got a path back after losing all.
    pub resumptions: u64,
    /// The bytes of the receive budget that peers hold or may use.
    pub budget_lent: usize,
    /// `RIPSTOP_RECEIVE_BUDGET`.
    pub budget: usize,
    /// The limits that hold it or its peers back.
    #[serde(serialize_with = "serialize_limits")]
    pub stalls: Vec<Limit>,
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
    /// What its program keeps peeking for.
    pub peek: Option<Item>,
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

/// `ripstop top --json` gives each limit with its remedy.
fn serialize_limits<S: Serializer>(limits: &[Limit], out: S) -> Result<S::Ok, S::Error> {
    if out.is_human_readable() {
        out.collect_seq(limits.iter().map(Limit::to_string))
    } else {
        limits.serialize(out)
    }
}

/// An endpoint, for those who look in. Looking makes no progress, and uses no descriptor.
pub trait Subject {
    /// Describes it. A brief view has shorter lists, and only the links that are not open.
    fn view(&mut self, is_brief: bool) -> View;

    /// The peers that it knows of.
    fn contacts(&mut self) -> Vec<Contact>;
}

impl<R: Reporter> Subject for Endpoint<R> {
    fn contacts(&mut self) -> Vec<Contact> {
        self.network.links.contacts(&mut self.engine)
    }

    fn view(&mut self, is_brief: bool) -> View {
        self.network.paths.history.mark(self.engine.sequence(), self.network.paths.summary.total());
        let most = if is_brief { BRIEFLY_LISTED_MAX } else { LISTED_MAX };
        let mut links = self.network.view_links(&self.engine);
        links.retain(|link| !is_brief || link.state != LinkState::Open);
        let (engine, history) = (&self.engine, &self.network.paths.history);
        let (usage, failures) = (engine.usage(), engine.failures());
        let (count, messages) = engine.unreceived(most);
        let operations = engine.waiting(most);
        let (config, stays_local) = (self.network.links.config(), self.network.paths.settings.stays_local);
        View {
            address: self.address(),
            partner: self.partner_address(),
            open_to_all: !(config.is_private
                || config.key.is_some()
                || stays_local
                || config.role == Role::Connected),
            encrypted: config.encrypts,
            capabilities: self.capabilities,
            uptime: history.uptime(),
            unpolled: history.unpolled(),
            still: history.still(),
            working: history.stillness.is_working(),
            threaded: history.stillness.is_on_another_thread(),
            asleep: !self.sleepers.is_empty(),
            traffic: self.network.traffic(),
            links,
            resumptions: self.network.links.resumptions(),
            budget_lent: usage.lent,
            budget: self.network.receive_budget(),
            stalls: engine.stalls(),
            failed_operations: failures.count,
            last_failure: failures.last.map(|cause| cause.to_string()),
            failed_links: history.failed_links,
            last_failed_peer: history.last_failed_peer,
            shared_receives: self.share.as_ref().map_or(0, |share| lock(&share.pool).waiting()),
            waiting: Listing { count: usage.operations, oldest: history.age(operations, |it| it.posts) },
            peek: history.peek().map(|selector| engine.peek_item(selector)),
            unreceived: Listing { count, oldest: history.age(messages, |it| it.arrivals) },
        }
    }
}
