//! A peer that lies about numbers: what it has received, where its records belong, and what it has given back.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use arbitrary::{Arbitrary, Unstructured};
use ripstop_engine::{Destination, Engine, Header, LinkId, NameSecret, Position, Reporter, Unreadable};
use ripstop_link::handshake::{Bytes, Ciphers, Introduction};
use ripstop_link::{
    Closed, Config, Driver, Fault, Health, Links, Notice, Origin, PathId, Receiver, Role, Route, Sizes,
    deliver_chunk,
};
use ripstop_memory::Span;

use crate::lists::Access;
use crate::stream::{FILLER, Forgery, STEPS_MAX};
use crate::victim::{LEN_MAX, Ledger, Overheard, Post, Victim};

const SECRET: NameSecret = NameSecret([1; 16]);

#[derive(Arbitrary)]
enum Number {
    Small(u8),
    Medium(u16),
    Any(u64),
}

#[derive(Arbitrary)]
enum Step {
    Post(Post),
    Frame(Forgery),
    Access(Access),
    Chunk { lane: u8, len: u16 },
    Control { kind: u8, numbers: [Number; 2] },
}

/// A numbered link and the engine behind it must keep every promise, or end the link.
pub fn link(input: &[u8]) {
    let mut victim = Victim::numbered();
    for step in Unstructured::new(input).arbitrary_iter().into_iter().flatten().flatten().take(STEPS_MAX) {
        match step {
            Step::Post(post) => victim.post(post),
            Step::Frame(forgery) => {
                let (header, payload) = forgery.forge(&victim);
                victim.receive(|inlet| inlet.frame(&header, payload.into()));
            }
            Step::Access(access) => {
                for (header, payload) in access.forge() {
                    victim.receive(|inlet| inlet.frame(&header, payload.as_slice().into()));
                }
            }
            Step::Chunk { lane, len } => {
                victim.receive(|inlet| {
                    deliver_chunk(inlet, lane % 4, FILLER[..usize::from(len) % LEN_MAX].into())
                });
            }
            Step::Control { kind, numbers } => {
                let [first, second] = numbers.map(|number| match number {
                    Number::Small(number) => number.into(),
                    Number::Medium(number) => number.into(),
                    Number::Any(number) => number,
                });
                victim.receive(|inlet| {
                    inlet.frame(&[u64::from(kind % 6) << 8 | 0xff, first, second, 0], Span::EMPTY)
                });
            }
        }
        victim.transmit();
    }
    victim.finish();
}

/// Stripes are what lets a peer's records come early.
pub fn links(port: u16) -> Links {
    let config = Config {
        me: crate::identity(port),
        others: Vec::new(),
        stripes: true,
        role: Role::Unconnected,
        note: None,
        key: None,
        secret: Some(SECRET),
        is_private: true,
        encrypts: false,
        timeout: Duration::from_secs(600),
        local: false,
        remote: true,
        firewalled: false,
        sends_early: true,
        datagrams: false,
        sizes: Sizes { window: 32 << 10, copied: 1000, ..Sizes::default() },
    };
    Links::new(config, Instant::now())
}

/// Has an honest dial from this port accepted.
pub fn accept<R: Reporter>(
    port: u16,
    ours: &mut Links,
    engine: &mut Engine<R>,
    paths: &mut Overheard,
) -> LinkId {
    let peer = crate::identity(port).address;
    let us = ours.config().me.address;
    links(port).dial(
        paths,
        Engine::new(Ledger::default(), 64 << 10).accept(us, false),
        Destination { secret: Some(SECRET), ..us.into() },
    );
    let path = ours.new_path();
    ours.on_arrival(engine, paths, path, Origin::Remote(peer.ip()));
    engine.peers().links(peer)[0]
}

/// Paths that take what there is room for, and on which no dial is ever answered.
impl Driver for Overheard {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn wake_at(&mut self, _: Instant) {}

    fn random(&mut self) -> [u8; 32] {
        self.draws += 1;
        [self.draws as u8; 32]
    }

    fn notify(&mut self, _: Notice) {}

    fn may_dial(&mut self, _: IpAddr) -> bool {
        false
    }

    fn open(&mut self, _: PathId, _: Route, hello: impl FnOnce(Option<Bytes>) -> Bytes) -> Result<(), Fault> {
        self.hello = Some(hello(None));
        Ok(())
    }

    fn greeting(&mut self, _: PathId) -> Result<Option<Bytes>, Fault> {
        Ok(self.hello.take())
    }

    fn greet(&mut self, _: PathId, _: &[u8]) {}

    fn is_same_user(&mut self, _: PathId) -> bool {
        false
    }

    fn set_aside(&mut self, _: PathId) {}

    fn encrypt(&mut self, _: PathId, _: Ciphers) {}

    fn accept(
        &mut self,
        _: PathId,
        _: &Introduction,
        _: impl FnOnce(Option<Bytes>) -> Bytes,
    ) -> Result<(), Fault> {
        Ok(())
    }

    fn welcomed(&mut self, _: PathId, _: &Introduction) -> Result<(), Fault> {
        Ok(())
    }

    fn start(&mut self, _: PathId, _: LinkId, _: SocketAddr) {}

    fn send(&mut self, _: PathId, header: &Header, payload: Span<'_>) -> bool {
        assert!(payload.len() <= ripstop_transport::PAYLOAD_MAX, "a frame that no path would take");
        self.take_frame(header)
    }

    fn push(&mut self, _: PathId, _: u8, bytes: Span<'_>, _: Option<Position>) -> Result<usize, Unreadable> {
        Ok(self.take_chunk(bytes))
    }

    fn is_readable(&self, _: Span<'_>) -> bool {
        true
    }

    fn owe(&mut self, _: PathId) {}

    fn debt(&mut self, _: PathId) -> u64 {
        0
    }

    fn backlog(&mut self, _: PathId) -> u64 {
        0
    }

    fn limit_unsent(&mut self, _: PathId, _: usize) {}

    fn read(&mut self, _: PathId, _: &mut impl Receiver) -> Result<bool, Closed> {
        Ok(false)
    }

    fn health(&mut self, _: PathId) -> Health {
        Health::Idle
    }

    fn has_hung_up(&mut self, _: PathId) -> bool {
        false
    }

    fn say_goodbye(&mut self, _: PathId) {}

    fn close(&mut self, _: PathId) {}

    fn abort(&mut self, _: PathId) -> bool {
        true
    }
}
