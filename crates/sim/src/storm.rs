//! A storage cluster's worst minute: every client dials at once, and a tenth of them die on the way.
//!
//! A client exposes a block and sends a request; the server reads the block, checks it, and replies.

use std::collections::VecDeque;
use std::time::Duration;

use fastrand::Rng;
use ripstop_engine::limits::RECEIVE_BUDGET_DEFAULT;
use ripstop_engine::{Engine, Kind, Label, Limits, Options, Region, Remote, Selector, Usage};
use ripstop_memory::{Gather, Scatter, SpanMut};

use crate::arena::{Arena, PATTERN_MAX, pattern};
use crate::network::{Log, Network, Shape, address};
use crate::port::Port;

const SERVERS: usize = 16;
const CLIENTS: usize = 2240;
const BLOCKS_EACH: usize = 4;
const BLOCK: usize = PATTERN_MAX;
const BUFFERS_EACH: usize = 8;
/// Clients share this many different blocks, so that the simulator's memory is the engines'.
const CONTENTS: usize = 32;

struct Server {
    /// Each buffer, and the client whose block is coming into it.
    buffers: Vec<(SpanMut<'static>, Option<usize>)>,
    requests: VecDeque<usize>,
    replies_open: usize,
}

fn listen(engine: &mut Engine<Log>) {
    engine.receive(Selector::default(), Scatter::EMPTY, Options::default()).expect("room for a receive");
}

fn send(engine: &mut Engine<Log>, port: &mut Port<'_>, to: usize) {
    let peer = engine.hold_peer(address(to));
    engine.send(port, peer, Label::default(), &Gather::EMPTY, Options::default()).expect("room for a send");
    engine.release_peer(peer);
}

impl Server {
    /// Returns how many blocks it has stored.
    fn serve(&mut self, engine: &mut Engine<Log>, port: &mut Port<'_>, dead: &[bool]) -> usize {
        let mut stored = 0;
        for (completion, source) in std::mem::take(&mut engine.reporter().completions) {
            match completion.kind {
                Kind::Receive => {
                    self.requests.push_back(source.expect("a request has a sender"));
                    listen(engine);
                }
                Kind::Read => {
                    let (buffer, client) = &mut self.buffers[completion.context as usize];
                    let client = client.take().expect("a read ends once");
                    if completion.failure.is_some() {
                        assert!(dead[client], "a read from a live client failed: {completion:?}");
                        continue;
                    }
                    assert!(
                        buffer.as_span().to_vec() == pattern((client % CONTENTS) as u64, BLOCK),
                        "a wrong block"
                    );
                    send(engine, port, client);
                    (stored, self.replies_open) = (stored + 1, self.replies_open + 1);
                }
                _ => self.replies_open -= 1,
            }
        }
        for (context, (buffer, client)) in
            (0..).zip(&mut self.buffers).filter(|(_, (_, client))| client.is_none())
        {
            *client = self.requests.pop_front();
            let Some(peer) = client.map(|client| engine.hold_peer(address(client))) else { break };
            let (remote, options) =
                (Remote { key: 0, address: 0 }, Options { context, ..Options::default() });
            engine.read(port, peer, remote, &(*buffer).into(), options).expect("room for a read");
            engine.release_peer(peer);
        }
        stored
    }
}

pub fn play(seed: u64) -> String {
    let (mut random, mut arena) = (Rng::with_seed(seed), Arena::new());
    let hosts = SERVERS + CLIENTS;
    let mut network = Network::new(hosts, Shape::default(), seed);
    let contents: Vec<_> = (0..CONTENTS as u64).map(|number| arena.holding(pattern(number, BLOCK))).collect();
    let mut servers = Vec::new();
    for host in 0..hosts {
        network.start(host, Limits::new(RECEIVE_BUDGET_DEFAULT));
        if host < SERVERS {
            let buffers = (0..BUFFERS_EACH).map(|_| (arena.fresh(BLOCK), None)).collect();
            servers.push(Server { buffers, requests: VecDeque::new(), replies_open: 0 });
        }
        network.with(host, &arena, |engine, port| {
            listen(engine);
            if host >= SERVERS {
                engine.expose(0, Region::new(contents[host % CONTENTS], 0, true, false));
                send(engine, port, host % SERVERS);
            }
        });
    }

    // Half of the doomed die while their first dial waits, and the others later.
    let mut death = |host: usize| {
        (host >= SERVERS && host.is_multiple_of(10))
            .then(|| random.usize(..if host.is_multiple_of(20) { 100 } else { 400 }))
    };
    let deaths: Vec<Option<usize>> = (0..hosts).map(&mut death).collect();
    let (mut dead, mut written, mut stored, mut most_lent) = (vec![false; hosts], vec![0; hosts], 0, 0);
    for round in 0.. {
        network.pass(Duration::from_millis(1));
        let mut moved = round < 400;
        for host in 0..hosts {
            if deaths[host] == Some(round) {
                network.stop(host);
                dead[host] = true;
            }
            if network.hosts[host].engine.is_none() {
                continue;
            }
            moved |= network.poll(host, &arena);
            network.with(host, &arena, |engine, port| {
                moved |= !engine.reporter().completions.is_empty();
                most_lent = engine.usage().lent.max(most_lent);
                if let Some(server) = servers.get_mut(host) {
                    return stored += server.serve(engine, port, &dead);
                }
                for (completion, _) in std::mem::take(&mut engine.reporter().completions) {
                    assert!(
                        completion.failure.is_none(),
                        "a live client saw another's failure: {completion:?}"
                    );
                    written[host] += usize::from(completion.kind == Kind::Receive);
                    if completion.kind == Kind::Receive && written[host] < BLOCKS_EACH {
                        listen(engine);
                        send(engine, port, (host + written[host]) % SERVERS);
                    }
                }
            });
            if written[host] == BLOCKS_EACH
                && network.with(host, &arena, |_, port| port.links.say_goodbye(&mut port.paths)) == 0
            {
                network.stop(host);
            }
        }
        match network.hosts.iter().filter_map(|host| host.alarm).min() {
            _ if moved => {}
            Some(alarm) => network.pass(alarm.saturating_duration_since(network.now)),
            None => break,
        }
    }

    assert!(
        (SERVERS..hosts).all(|host| dead[host] || written[host] == BLOCKS_EACH),
        "a survivor was not served"
    );
    assert!(most_lent <= RECEIVE_BUDGET_DEFAULT, "over budget");
    for (server, host) in servers.iter().zip(&network.hosts) {
        let usage = host.engine.as_ref().map(Engine::usage);
        assert!(
            server.replies_open == 0 && usage == Some(Usage { operations: 1, ..Usage::default() }),
            "{usage:?} was left"
        );
    }
    let died = dead.iter().filter(|&&dead| dead).count();
    format!("{stored} blocks stored; {died} of {CLIENTS} clients died, and all others were served")
}
