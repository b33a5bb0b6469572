//! Dials that only look in on a peer, for `ripstop top --job`.
//!
//! They make no link, so looking changes nothing that a program can see. The handshake is always keyed and encrypts,
//! so one endpoint can inspect another only if it has that one's name, has given its own, or shares a job key.

use std::net::{IpAddr, SocketAddr};

use ripstop_engine::{Destination, Engine, NameSecret, PeerAddress, Reporter};
use rustc_hash::FxHashMap;

use crate::config::Config;
use crate::handshake::{Dialer, Identity, Introduction, Keys, Purpose, Terms};
use crate::links::Links;

/// A peer that an endpoint knows of, and all that it takes to inspect that peer.
#[derive(Clone)]
pub struct Contact {
    /// Where the peer listens.
    pub address: SocketAddr,
    /// Its address on a second network.
    pub fallback: Option<IpAddr>,
    me: Identity,
    keys: Keys,
    by_own_name: bool,
}

impl Contact {
    /// Whether there is anything to prove to it. A public endpoint with no key answers nobody.
    pub fn may_be_asked(&self) -> bool {
        self.keys.theirs.is_some() || self.keys.job.is_some()
    }

    /// Starts the handshake.
    pub fn dialer(&self, random: [u8; 32]) -> Dialer {
        let (purpose, to) = (Purpose::Inspect { by_own_name: self.by_own_name }, Some(self.address));
        let terms = Terms { purpose, to, by_other_network: true, ..Terms::default() };
        Dialer::new(self.me, self.keys.clone(), random, terms)
    }
}

impl Links {
    /// The peers whose names the program has, and those that have dialled us.
    pub fn contacts<R: Reporter>(&self, engine: &mut Engine<R>) -> Vec<Contact> {
        let config = &self.common.config;
        let contact = |Destination { address, fallback, secret }, by_own_name| {
            let PeerAddress { socket: address, .. } = address;
            let keys = Keys { theirs: secret, job: config.key.clone(), encrypts: true, ..Keys::default() };
            (address, Contact { address, fallback, me: config.me, keys, by_own_name })
        };
        let linked = self.table.iter().map(|link| {
            let destination = Destination { secret: link.name_secret, ..link.peer.socket.into() };
            contact(destination, !link.dialled && link.name_secret.is_some())
        });
        let named = engine.reporter().names().into_iter().map(|name| contact(name, false));
        linked.chain(named).collect::<FxHashMap<_, _>>().into_values().collect()
    }
}

/// What an inspector must prove. `theirs` is the secret in the name that we know it by.
pub(crate) fn keys(config: &Config, hello: &Introduction, theirs: Option<NameSecret>) -> Keys {
    let keys = Keys { encrypts: true, ..config.keys(None, false) };
    match hello.terms.purpose {
        Purpose::Inspect { by_own_name: true } => Keys { own: theirs, is_private: true, ..keys },
        _ => keys,
    }
}
