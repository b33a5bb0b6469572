//! The plan against a modelled job, on a virtual clock.

use ripstop_runtime::view::PATIENCE;

use super::*;

const HOP: Duration = Duration::from_millis(1);

struct Model {
    hosts: u32,
    per_host: u32,
    /// Ranks know only their host's, and those a power of two away, as in Open MPI.
    is_lazy: bool,
    trouble: Box<dyn Fn(u32) -> Option<Trouble>>,
}

enum Event {
    Found(SocketAddr, u32),
    Heard(SocketAddr, Answer),
    Ended(u64),
}

impl Model {
    fn address(&self, rank: u32) -> SocketAddr {
        (std::net::Ipv4Addr::from_bits(rank / self.per_host), (rank % self.per_host) as u16).into()
    }

    fn rank(&self, address: SocketAddr) -> u32 {
        let IpAddr::V4(ip) = address.ip() else { unreachable!() };
        ip.to_bits() * self.per_host + u32::from(address.port())
    }

    fn neighbours(&self, rank: u32) -> std::ops::Range<u32> {
        rank - rank % self.per_host..rank - rank % self.per_host + self.per_host
    }

    fn knows(&self, rank: u32, other: u32) -> bool {
        !self.is_lazy || (rank ^ other).is_power_of_two() || self.neighbours(rank).contains(&other)
    }

    fn describe(&self, plan: &mut Plan, source: Source, rank: u32) {
        let digest = if self.is_lazy { rank.into() } else { 0 };
        let known = (0..self.hosts * self.per_host).filter(|&other| self.knows(rank, other));
        let list =
            (!plan.familiar.contains(&digest)).then(|| known.map(|it| (self.address(it), true)).collect());
        match (self.trouble)(rank) {
            None => plan.found(source, &[self.address(rank)], Some(Contacts { digest, list })),
            Some(Trouble::Mute) => plan.found(source, &[self.address(rank)], None),
            Some(_) => {}
        }
    }

    fn survey(&self) -> (Plan, Duration) {
        let (mut plan, start, mut events) =
            (Plan::default(), Instant::now(), BTreeMap::<Duration, Vec<Event>>::new());
        for pid in self.neighbours(0) {
            self.describe(&mut plan, Source::Local(InspectionServer { pid, user: 0, token: 0 }), pid);
        }
        for now in (0..100_000).map(|step| HOP * step) {
            for event in events.remove(&now).unwrap_or_default() {
                match event {
                    Event::Found(target, rank) => self.describe(&mut plan, Source::Target(target), rank),
                    Event::Heard(target, answer) => plan.heard(target, &answer),
                    Event::Ended(number) => plan.ended(number),
                }
            }
            for (number, server, request) in plan.next_requests(start + now) {
                let relay = request.via.iter().map(|&hop| self.rank(hop)).fold(server.pid, |from, to| {
                    assert!(self.knows(from, to) && (self.trouble)(to).is_none());
                    to
                });
                let (soon, mut last) = (now + HOP * (request.via.len() as u32 + 1), now);
                assert!(request.targets.len() <= TARGETS_MAX);
                for (target, rank) in request.targets.iter().map(|&target| (target, self.rank(target))) {
                    assert!(self.knows(relay, rank));
                    let trouble = (self.trouble)(rank);
                    let time =
                        if trouble.is_some_and(|it| it != Trouble::Gone) { soon + PATIENCE } else { soon };
                    let told = self.neighbours(rank).filter(|&it| it != rank && request.scope == Scope::Host);
                    let told = [rank].into_iter().chain(told).filter(|_| trouble.is_none());
                    let end = Event::Heard(target, trouble.map_or(Answer::Done, Answer::Failed));
                    events
                        .entry(time)
                        .or_default()
                        .extend(told.map(|it| Event::Found(target, it)).chain([end]));
                    last = last.max(time);
                }
                events.entry(last).or_default().push(Event::Ended(number));
            }
            if plan.is_done() {
                return (plan, now);
            }
        }
        panic!("it never ends");
    }
}

#[test]
fn each_host_of_a_large_job_is_asked_once_in_a_shallow_tree() {
    let (plan, time) =
        Model { hosts: 4096, per_host: 4, is_lazy: false, trouble: Box::new(|_| None) }.survey();
    assert_eq!((plan.found.len(), plan.asked.len(), plan.lost().len()), (16_384, 4095, 0));
    assert!(plan.relays.iter().all(|relay| relay.via.len() <= 4 && relay.given <= 4 * TARGETS_MAX));
    assert!(time < 100 * HOP, "{time:?}");
}

#[test]
fn ranks_that_do_not_answer_are_named_and_cost_one_wait_in_all() {
    for is_lazy in [false, true] {
        let trouble = |rank| match (rank / 16, rank % 16) {
            (1 | 20 | 41, _) => Some(Trouble::Unreachable),
            (2, _) | (3.., 0) if rank % 32 == 0 || rank < 48 => Some(Trouble::Mute),
            (5, _) | (_, 7) => Some(Trouble::Gone),
            _ => None,
        };
        let model = Model { hosts: 64, per_host: 16, is_lazy, trouble: Box::new(trouble) };
        let ((plan, time), lost) =
            (model.survey(), |rank| trouble(rank).filter(|&it| it != Trouble::Mute || rank < 48));
        for rank in 0..1024 {
            assert_eq!(plan.found.contains(&model.address(rank)), lost(rank).is_none(), "{rank}");
        }
        assert!(plan.lost().into_iter().all(|(address, trouble)| lost(model.rank(address)) == Some(trouble)));
        assert!(time < Duration::from_secs(2), "{time:?}");
    }
}
