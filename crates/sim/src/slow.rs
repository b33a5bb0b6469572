//! Scripted cases: slow hosts and firewalls, which no seed draws, and races that few seeds meet.

use std::time::Duration;

use ripstop_engine::limits::RECEIVE_BUDGET_DEFAULT;
use ripstop_engine::{Gap, Kind, Label, Limits, Options, Selector};
use ripstop_link::{Closed, Reason};
use ripstop_memory::{Gather, Scatter};

use crate::arena::Arena;
use crate::network::{Log, Network, Shape, Wall, address};

const CLIENT: usize = 0;
const SERVER: usize = 1;
const OTHER: usize = 2;
const BOTH: [usize; 2] = [CLIENT, SERVER];
const STEP: Duration = Duration::from_millis(50);

struct Script {
    network: Network,
    arena: Arena,
}

impl Script {
    fn new(shape: Shape) -> Self {
        let mut script = Script { network: Network::new(3, shape, 0), arena: Arena::new() };
        (0..3).for_each(|host| script.start(host));
        script.network.pass(STEP);
        script
    }

    /// The client has dialled, and its message has arrived.
    fn linked(shape: Shape, prepare: impl FnOnce(&mut Network)) -> Self {
        let mut script = Script::new(shape);
        prepare(&mut script.network);
        script.send(CLIENT, SERVER);
        script.run(&BOTH, 2);
        assert_eq!(script.received(SERVER), 1);
        script
    }

    /// The client's first dial has left with a message, and has been reset before the server read it.
    fn exposed() -> Self {
        let mut script = Script::new(Shape::default());
        script.send(CLIENT, SERVER);
        script.network.wait(STEP);
        script.reset();
        script
    }

    fn start(&mut self, host: usize) {
        self.network.start(host, Limits::new(RECEIVE_BUDGET_DEFAULT));
        self.network.with(host, &self.arena, |engine, _| {
            for _ in 0..4 {
                engine.receive(Selector::default(), Scatter::EMPTY, Options::default()).unwrap();
            }
        });
    }

    fn send(&mut self, host: usize, to: usize) {
        self.network.with(host, &self.arena, |engine, port| {
            let peer = engine.hold_peer(address(to));
            engine.send(port, peer, Label::default(), &Gather::EMPTY, Options::default()).unwrap();
        });
    }

    fn connect(&mut self, host: usize, to: usize) {
        self.network.with(host, &self.arena, |engine, port| {
            let peer = engine.hold_peer(address(to));
            engine.connect(port, peer);
        });
    }

    /// Every connection is reset, and what it held is lost.
    fn reset(&mut self) {
        for end in self.network.connections.iter_mut().flat_map(|connection| &mut connection.ends) {
            end.arrived = Default::default();
            end.fail(Closed::Reset);
        }
    }

    fn step(&mut self, hosts: &[usize]) {
        hosts.iter().for_each(|&host| _ = self.network.poll(host, &self.arena));
        self.network.wait(STEP);
    }

    /// Only these hosts' programs run.
    fn run(&mut self, hosts: &[usize], seconds: u64) {
        let end = self.network.now + Duration::from_secs(seconds);
        while self.network.now < end {
            self.step(hosts);
        }
    }

    fn outage(&mut self, seconds: u64) {
        self.network.cuts.extend((0..self.network.shape.networks).map(|network| (CLIENT, network)));
        self.run(&BOTH, seconds);
        self.network.cuts.clear();
    }

    /// Whatever either end writes is read most of a second later.
    fn run_late(&mut self, seconds: u64) {
        for host in BOTH.into_iter().cycle().take(seconds as usize) {
            (0..4).for_each(|_| self.step(&[host]));
            self.network.wait(Duration::from_secs(1) - 4 * STEP);
        }
    }

    /// The server takes a link from `OTHER` and ends it, with nothing to show that its welcome was read.
    fn drop_another(&mut self) {
        self.connect(OTHER, SERVER);
        (0..4).for_each(|_| self.step(&[OTHER, SERVER]));
        self.drop_link(OTHER);
        (0..4).for_each(|_| self.step(&[SERVER, OTHER]));
    }

    fn drop_link(&mut self, peer: usize) {
        self.network.with(SERVER, &self.arena, |engine, port| {
            let id = engine.peers().links(address(peer))[0];
            port.links.cancel(engine, &mut port.paths, id);
        });
    }

    fn log(&mut self, host: usize) -> &Log {
        self.network.hosts[host].engine.as_mut().unwrap().reporter()
    }

    fn received(&mut self, host: usize) -> usize {
        let completions = &self.log(host).completions;
        completions.iter().filter(|(it, _)| it.kind == Kind::Receive && it.failure.is_none()).count()
    }

    /// Why links between the client and the server have been lost.
    fn losses(&self) -> Vec<Reason> {
        let endings = self.network.endings.iter().filter(|(hosts, _)| !hosts.contains(&OTHER));
        endings.map(|(_, reason)| reason.clone()).filter(|reason| *reason != Reason::Goodbye).collect()
    }

    fn assert_link_works(&mut self, seconds: u64) {
        let before = self.received(CLIENT);
        self.send(SERVER, CLIENT);
        self.run(&BOTH, seconds);
        assert_eq!((self.losses(), self.received(CLIENT)), (vec![], before + 1));
    }
}

fn declare_firewall(network: &mut Network) {
    network.walls.insert(CLIENT, Wall::AllPorts);
    network.hosts[CLIENT].links.as_mut().unwrap().config_mut().firewalled = true;
}

#[test]
fn a_link_resumes_between_hosts_that_take_many_seconds_to_answer_a_dial() {
    for lag in [3500, 9000, 25_000] {
        let mut script = Script::linked(Shape::default(), |_| {});
        script.network.lag = Duration::from_millis(lag);
        script.reset();
        script.assert_link_works(120);
    }
}

#[test]
fn a_link_outlasts_minutes_in_which_our_own_kernel_passes_no_packet_in_time() {
    let mut script = Script::linked(Shape::default(), |_| {});
    script.network.lag = Duration::from_secs(100);
    script.reset();
    script.run(&BOTH, 300);
    script.network.lag = Duration::ZERO;
    script.assert_link_works(10);
}

#[test]
fn a_first_dial_gets_through_to_a_host_that_takes_many_seconds_to_answer() {
    let mut script = Script::new(Shape::default());
    script.network.lag = Duration::from_secs(9);
    script.assert_link_works(120);
}

#[test]
fn a_link_resumes_after_a_reset_and_a_short_outage() {
    let mut script = Script::linked(Shape::default(), |_| {});
    script.reset();
    script.outage(20);
    script.assert_link_works(10);
}

/// It is stopped for longer than the peer timeout.
fn outwait_a_full_queue(mut script: Script) {
    script.reset();
    script.network.hosts[CLIENT].overflowing = true;
    script.run(&[SERVER], 1000);
    script.network.hosts[CLIENT].overflowing = false;
    script.assert_link_works(10);
}

#[test]
fn a_full_queue_is_waited_for_if_a_crossed_dial_has_reached_it() {
    for order in [[CLIENT, SERVER], [SERVER, CLIENT]] {
        let mut script = Script::new(Shape::default());
        script.send(CLIENT, SERVER);
        script.send(SERVER, CLIENT);
        script.run(&order, 2);
        outwait_a_full_queue(script);
    }
}

#[test]
fn a_full_queue_is_waited_for_if_an_inquiry_has_reached_it() {
    outwait_a_full_queue(Script::linked(Shape { private: false, ..Shape::default() }, |_| {}));
}

#[test]
fn a_peer_behind_a_firewall_may_dial_back_while_we_are_away() {
    for steps in [54, 1200] {
        let mut script = Script::linked(Shape::default(), declare_firewall);
        script.reset();
        script.run(&[SERVER], 1);
        (0..steps).for_each(|_| script.step(&[CLIENT]));
        script.assert_link_works(10);
    }
}

#[test]
fn a_dead_peer_behind_a_firewall_is_noticed() {
    let cases = [
        (declare_firewall as fn(&mut Network), 4),
        (|network| _ = network.walls.insert(CLIENT, Wall::OwnPort), 4),
        (|network| _ = network.walls.insert(CLIENT, Wall::AllPorts), 40),
    ];
    for (prepare, seconds) in cases {
        let mut script = Script::linked(Shape::default(), prepare);
        script.reset();
        script.network.stop(CLIENT);
        script.run(&[SERVER], seconds);
        assert_eq!(script.losses(), [Reason::Undiallable], "after {seconds} s");
        assert!(script.network.hosts[SERVER].paths.is_empty());
    }
}

#[test]
fn late_greetings_are_enough_from_the_first_holder_of_a_name() {
    let mut script = Script::exposed();
    script.network.hosts[SERVER].links.as_mut().unwrap().set_first_holder(true);
    script.run_late(10);
    assert_eq!((script.losses(), script.received(SERVER)), (vec![], 1));
}

#[test]
fn late_greetings_from_any_other_are_waited_out() {
    let mut script = Script::exposed();
    script.run_late(100);
    script.assert_link_works(10);
    assert_eq!(script.received(SERVER), 1);
}

#[test]
fn late_greetings_are_not_waited_for_beyond_the_peer_timeout() {
    let mut script = Script::exposed();
    script.run_late(620);
    assert_eq!((script.losses().first(), script.received(SERVER)), (Some(&Reason::Uncertain), 0));
}

#[test]
fn the_end_of_another_peers_link_raises_no_doubt() {
    let mut script = Script::exposed();
    script.drop_another();
    script.assert_link_works(10);
    assert_eq!(script.received(SERVER), 1);
}

#[test]
fn first_frames_are_not_sent_again_to_a_successor() {
    let mut script = Script::exposed();
    script.network.stop(SERVER);
    script.run(&[], 1);
    script.start(SERVER);
    script.run(&BOTH, 1);
    assert_eq!((script.losses().first(), script.received(SERVER)), (Some(&Reason::Uncertain), 0));
}

#[test]
fn first_frames_are_not_sent_again_to_a_peer_that_has_forgotten_them() {
    let mut script = Script::new(Shape::default());
    script.network.hosts[SERVER].links.as_mut().unwrap().set_first_holder(true);
    script.send(CLIENT, SERVER);
    script.run(&[SERVER], 1);
    script.drop_link(CLIENT);
    script.reset();
    (0..300).for_each(|_| script.drop_another());
    script.run(&BOTH, 1);
    assert_eq!((script.losses().first(), script.received(SERVER)), (Some(&Reason::Uncertain), 1));
}

#[test]
fn a_doubted_welcome_still_ends_a_silence() {
    let mut script = Script::new(Shape { timeout: Duration::from_secs(20), ..Shape::default() });
    script.send(CLIENT, SERVER);
    script.network.wait(STEP);
    script.reset();
    script.outage(6);
    // It all passes between two of the client's looks, either of which would see the dial answered.
    for host in [CLIENT, SERVER, SERVER, SERVER, CLIENT] {
        script.step(&[host]);
    }
    script.outage(17);
    script.assert_link_works(10);
}

#[test]
fn a_first_dial_is_not_given_up_for_time_in_which_its_peer_was_not_asked() {
    let mut script = Script::exposed();
    script.step(&[CLIENT]);
    script.run(&[], 599);
    script.outage(10);
    script.assert_link_works(10);
}

#[test]
fn a_link_is_not_given_up_for_time_in_which_its_other_network_was_not_asked() {
    let mut script = Script::linked(Shape { networks: 2, ..Shape::default() }, |_| {});
    script.network.cuts.insert((CLIENT, 0));
    script.send(CLIENT, SERVER);
    script.run(&[], 599);
    script.outage(10);
    script.assert_link_works(10);
}

#[test]
fn either_of_two_crossed_dials_tells_of_a_gap() {
    let mut script = Script::linked(Shape { timeout: Duration::from_secs(20), ..Shape::default() }, |_| {});
    script.network.cuts.insert((CLIENT, 0));
    script.send(CLIENT, SERVER);
    script.outage(40);
    // The client begins its dial afresh once it has welcomed the server's, and the server hears that dial first.
    script.network.hosts[SERVER].overflowing = true;
    script.send(CLIENT, SERVER);
    script.connect(SERVER, CLIENT);
    script.run(&[CLIENT], 5);
    script.network.hosts[SERVER].overflowing = false;
    script.run(&[CLIENT], 1);
    let before = script.log(SERVER).completions.len();
    script.run(&BOTH, 1);
    assert_eq!(script.received(SERVER), 2);
    assert_eq!(script.log(SERVER).gaps.first(), Some(&(Gap::Received, CLIENT, before)));
}

#[test]
fn a_first_dial_is_read_before_the_peers_replaces_it() {
    // The seed decides which path the client reads first.
    for seed in 0..8 {
        let mut script = Script::new(Shape { networks: 2, ..Shape::default() });
        script.network.random.seed(seed);
        script.send(CLIENT, SERVER);
        script.run(&[], 1);
        script.network.cuts.insert((CLIENT, 0));
        script.step(&[SERVER]);
        script.send(SERVER, CLIENT);
        script.run(&[SERVER], 3);
        script.step(&[CLIENT]);
        script.step(&[SERVER]);
        script.network.cuts.clear();
        script.run(&[], 1);
        script.network.stop(SERVER);
        script.run(&[CLIENT], 1);
        assert_eq!(script.received(CLIENT), 1);
    }
}

#[test]
fn an_outage_does_not_make_a_true_address_seem_false() {
    let mut script = Script::new(Shape { private: false, ..Shape::default() });
    script.send(CLIENT, SERVER);
    script.step(&[CLIENT]);
    script.run(&[SERVER], 1);
    script.outage(60);
    script.assert_link_works(10);
    assert_eq!(script.received(SERVER), 1);
}
