//! What an endpoint's links are told, and the times that they keep to.

use std::net::IpAddr;
use std::time::Duration;

use ripstop_engine::NameSecret;

use crate::handshake::{Identity, JobKey, Keys, Terms};

/// The most networks that an endpoint is on.
pub const NETWORKS_MAX: usize = 4;

/// The room that frames may take before a link is welcomed, each with its header, in whole cache lines.
pub const EARLY_MAX: usize = 187 * 64;

/// How often a link that is in use looks at its paths, and acknowledges what no reply has.
pub const TICK: Duration = Duration::from_millis(500);
/// How often a step is tried again that lacked descriptors or memory.
pub const RETRY: Duration = Duration::from_millis(10);
/// A silence this long is logged. With only one network, it is also when dialling begins.
pub(crate) const LONG_SILENCE: Duration = Duration::from_secs(10);

/// Whom an endpoint talks to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Any number of peers. It takes links from the start.
    Unconnected,
    /// Nobody. Once it listens, it turns dials into requests.
    Passive,
    /// The one peer that it connects to, or whose request it accepts. Neither end listens, so nothing resumes.
    Connected,
}

/// An endpoint's settings, as far as links need them.
#[derive(Clone, Debug)]
pub struct Config {
    /// Who we are.
    pub me: Identity,
    /// Our addresses on other networks, with the same port.
    pub others: Vec<IpAddr>,
    /// Whether to use them all at once, with peers that do too.
    pub stripes: bool,
    /// Whom we talk to.
    pub role: Role,
    /// Of a connection: for our hello or our welcome.
    pub note: Option<Vec<u8>>,
    /// What peers must prove that they hold.
    pub key: Option<JobKey>,
    /// The secret in our name.
    pub secret: Option<NameSecret>,
    /// Peers must prove that they know it.
    pub is_private: bool,
    /// Paths to other hosts are enciphered.
    pub encrypts: bool,
    /// How long a silent host is waited for.
    pub timeout: Duration,
    /// Whether a peer may be reached by shared memory.
    pub local: bool,
    /// Whether it may be reached in any other way.
    pub remote: bool,
    /// Peers cannot dial us, and are told not to try.
    pub firewalled: bool,
    /// Frames may follow a hello. If not, a dialer is still there when its hello is read.
    pub sends_early: bool,
    /// Messages may be lost without an error.
    pub datagrams: bool,
    /// The usual ones, except in the simulator.
    pub sizes: Sizes,
}

impl Config {
    /// For a link's first handshake, with the secret in the name that we know the peer by.
    pub(crate) fn keys(&self, theirs: Option<NameSecret>, local: bool) -> Keys {
        let (own, is_private, job) = (self.secret, self.is_private, self.key.clone());
        Keys { own, is_private, theirs, job, encrypts: self.encrypts && !local }
    }

    /// Whether a peer that we know by a name with this secret will check our address.
    pub(crate) fn is_stranger_to(&self, theirs: Option<NameSecret>) -> bool {
        theirs.is_none() && self.key.is_none() && !self.encrypts && self.role == Role::Unconnected
    }

    /// What every greeting of ours says.
    pub(crate) fn terms(&self) -> Terms {
        Terms {
            others: self.others.clone(),
            stripes: self.stripes,
            firewalled: self.firewalled,
            note: self.note.clone(),
            ..Terms::default()
        }
    }
}

/// Amounts of a link's records, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// The most that may be unacknowledged.
    pub window: u64,
    /// With this much to acknowledge, the next frame takes an acknowledgement along.
    pub piggyback: u64,
    /// With this much, one is sent by itself, unless frames have been going the other way.
    pub acknowledge: u64,
    /// A chunk up to this long is kept as a copy, and a longer one as a loan.
    pub copied: usize,
    /// A loan that must be copied after all is copied this much at a time.
    pub copy_step: usize,
    /// How much of a transfer is given to one network at a time.
    pub stripe: usize,
}

impl Default for Sizes {
    fn default() -> Self {
        Sizes {
            window: 16 << 20,
            piggyback: 1 << 10,
            acknowledge: 512 << 10,
            copied: 4 << 10,
            copy_step: 64 << 10,
            stripe: 128 << 10,
        }
    }
}
