//! The verbs of a modelled adapter: what each costs, and what it refuses.

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::time::Instant;

use ripstop_engine::{PACKET_NUMBERS, Pinned, Registrar, SHIFT_BITS, Target};
use ripstop_memory::{Span, SpanMut};
use ripstop_transport::packet::Buffer;
use ripstop_transport::verbs::{Access, Completion, Features, Hca, Local, Location, Opcode, Purpose};

use super::objects::{Binding, Cq, Effect, Mr, Place, Qp, Rdma, Request, Srq, Status, Window, Work};
use super::wire::{Fabric, SharedFabric};
use super::{Profile, cost};

#[derive(Clone)]
pub struct Model {
    pub fabric: SharedFabric,
    pub host: usize,
    pub profile: Profile,
    survives_fork: bool,
}

/// Any object.
pub struct Handle {
    model: Model,
    number: u32,
}

impl Drop for Handle {
    fn drop(&mut self) {
        let (mut fabric, number) = (self.model.fabric.lock(), self.number);
        let is_used = fabric.qps.values().any(|qp| qp.cq == number || qp.srq == Some(number))
            || fabric
                .windows
                .values()
                .any(|window| window.binding.as_ref().is_some_and(|it| it.mr == number));
        assert!(!is_used || std::thread::panicking(), "an object was destroyed before what uses it");
        let (qp, srq) = (fabric.qps.remove(&number), fabric.srqs.remove(&number));
        (_, _, _) = (fabric.cqs.remove(&number), fabric.mrs.remove(&number), fabric.windows.remove(&number));
        if let Some(qp) = &qp {
            fabric.spend(qp.host, cost::QUEUE_PAIR);
            let dropped = fabric.cqs.get_mut(&qp.cq).filter(|_| self.model.profile.drops_completions);
            dropped.into_iter().for_each(|cq| cq.entries.retain(|entry| entry.completion.qp != number));
        }
        // Their buffers may be the last to hold a registration, which takes the lock to end.
        drop(fabric);
        drop((qp, srq));
    }
}

fn range_of(bytes: Span<'_>) -> Range<usize> {
    bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len()
}

impl Fabric {
    fn qp(&mut self, handle: &Handle) -> &mut Qp {
        self.qps.get_mut(&handle.number).expect("a handle's object is live")
    }

    fn check_key(&self, host: usize, key: u32, bytes: Span<'_>, access: Access) {
        let mr = self.mrs.get(&key).filter(|mr| mr.host == host && mr.access >= access);
        assert!(mr.is_some_and(|mr| mr.covers(&range_of(bytes))), "a wrong local key");
    }

    fn may_refuse(&mut self) -> io::Result<()> {
        if self.random.f32() < self.manner.refusals { Err(io::ErrorKind::OutOfMemory.into()) } else { Ok(()) }
    }

    /// Takes a place in a send queue. Returns the time, unless the request has been flushed.
    fn take_place(&mut self, handle: &Handle, id: u64, cost: u64) -> Option<u64> {
        let (time, qp) = (self.spend(handle.model.host, cost), self.qp(handle));
        assert!(qp.peer.is_some(), "a post to a queue pair that is not connected");
        assert!(qp.places < qp.depth, "a send queue overflowed");
        qp.places += 1;
        if qp.has_failed {
            self.complete(handle.number, time, (id, Err(Status::Flushed)), Effect::Freed(1));
            return None;
        }
        Some(time)
    }

    fn post(&mut self, qp: &Handle, (id, is_signalled): (u64, bool), cost: u64, work: Work) {
        if let Some(time) = self.take_place(qp, id, cost) {
            self.qp(qp).unsent.push_back(Request { id, is_signalled, time, work });
            self.ring_doorbell(qp.model.host, time);
        }
    }
}

impl Model {
    pub fn new(fabric: SharedFabric, host: usize, profile: Profile) -> Self {
        let survives_fork = fabric.lock().manner.survives_fork;
        Model { fabric, host, profile, survives_fork }
    }

    fn make(&self, cost: u64, insert: impl FnOnce(&mut Fabric, u32)) -> io::Result<Handle> {
        let mut fabric = self.fabric.lock();
        let number = fabric.new_number();
        fabric.spend(self.host, cost);
        insert(&mut fabric, number);
        Ok(Handle { model: self.clone(), number })
    }

    fn add_mr(&self, mr: Mr, pinned: usize) -> io::Result<Handle> {
        self.fabric.lock().may_refuse()?;
        self.make(cost::registration(pinned), |fabric, number| _ = fabric.mrs.insert(number, mr))
    }
}

impl Registrar for Model {
    fn device(&self) -> u64 {
        self.host as u64
    }

    fn register(&self, memory: SpanMut<'_>, permits: [bool; 2], address: Option<u64>) -> Option<Pinned> {
        let address = address.unwrap_or_else(|| self.fabric.lock().random.u64(..) & SHIFT_BITS);
        let (range, region) = (range_of(memory.as_span()), Some((address, permits)));
        let mr = Mr { host: self.host, range, access: Access::Read, is_stale: false, region };
        let handle = self.survives_fork.then(|| self.add_mr(mr, memory.len()))?.ok()?;
        Some(Pinned { start: Target { address, key: handle.number }, hold: Box::new(handle) })
    }
}

impl Hca for Model {
    type Cq = Handle;
    type Srq = Handle;
    type Qp = Handle;
    type Mr = Handle;
    type Mw = Handle;

    fn features(&self) -> Features {
        Features { survives_fork: self.survives_fork, ..self.profile.features }
    }

    fn location(&self) -> Location {
        Location { mtu: (self.fabric.lock().manner.mtu / 128).ilog2() as u8, ..Location::default() }
    }

    fn now(&self) -> Instant {
        self.fabric.lock().wall
    }

    fn create_cq(&self, capacity: usize) -> io::Result<Handle> {
        assert!(capacity <= self.features().completions);
        self.make(0, |fabric, number| _ = fabric.cqs.insert(number, Cq { capacity, entries: [].into() }))
    }

    fn resize_cq(&self, cq: &Handle, capacity: usize) -> io::Result<()> {
        assert!(capacity <= self.features().completions);
        let resize = || _ = self.fabric.lock().cqs.entry(cq.number).and_modify(|cq| cq.capacity = capacity);
        self.profile.resizes.then(resize).ok_or(io::ErrorKind::Unsupported.into())
    }

    fn poll_cq(&self, cq: &Handle, each: impl FnMut(Completion)) {
        let (mut fabric, mut found) = (self.fabric.lock(), Vec::new());
        let now = if fabric.manner.is_timed { fabric.spend(self.host, cost::POLL) } else { u64::MAX };
        while let Some(entry) =
            fabric.cqs.get_mut(&cq.number).and_then(|cq| cq.entries.pop_front_if(|it| it.time <= now))
        {
            let Fabric { qps, srqs, windows, .. } = &mut *fabric;
            match (entry.effect, qps.get_mut(&entry.completion.qp)) {
                (Effect::Received, _) => {
                    srqs.values_mut().filter(|srq| srq.host == self.host).for_each(|srq| srq.taken -= 1)
                }
                (Effect::Freed(places), Some(qp)) => qp.places -= places,
                (Effect::Invalidated { window }, Some(qp)) => {
                    qp.places -= 1;
                    windows.get_mut(&window).into_iter().for_each(|window| window.binding = None);
                }
                (_, None) => {}
            }
            fabric.spend(self.host, cost::COMPLETION + cost::copy(entry.completion.outcome.unwrap_or(0)));
            found.push(entry.completion);
        }
        drop(fabric);
        found.into_iter().for_each(each);
    }

    fn arm_cq(&self, _: &Handle) -> bool {
        true
    }

    fn create_srq(&self, capacity: usize) -> io::Result<Handle> {
        assert!((1..=self.features().shared_receives).contains(&capacity));
        let srq = Srq { host: self.host, capacity, receives: [].into(), taken: 0 };
        self.make(0, |fabric, number| _ = fabric.srqs.insert(number, srq))
    }

    fn post_srq_receive(&self, srq: &Handle, id: u64, buffer: &Buffer) -> io::Result<()> {
        let mut fabric = self.fabric.lock();
        fabric.check_key(self.host, buffer.key() as u32, buffer.span().as_span(), Access::Write);
        fabric.spend(self.host, cost::POST);
        let srq = fabric.srqs.get_mut(&srq.number).expect("a handle's object is live");
        assert!(srq.receives.len() < srq.capacity, "a shared receive queue overflowed");
        srq.receives.push_back((id, buffer.clone()));
        Ok(())
    }

    fn create_qp(&self, cq: &Handle, purpose: Purpose<'_, Self>, depth: usize) -> io::Result<Handle> {
        let srq = match purpose {
            Purpose::Packets(srq) => srq.map(|srq| srq.number),
            _ => self.fabric.lock().may_refuse().map(|()| None)?,
        };
        let permits =
            [matches!(purpose, Purpose::Target), matches!(purpose, Purpose::Landing | Purpose::Target)];
        let qp = Qp { host: self.host, cq: cq.number, srq, depth, permits, ..Qp::default() };
        self.make(cost::QUEUE_PAIR, |fabric, number| _ = fabric.qps.insert(number, qp))
    }

    fn number(qp: &Handle) -> u32 {
        qp.number
    }

    fn connect(&self, qp: &Handle, _: Location, their_number: u32, reads: u8) -> io::Result<()> {
        assert!((1..=self.features().reads).contains(&reads));
        let mut fabric = self.fabric.lock();
        fabric.spend(self.host, cost::QUEUE_PAIR);
        if fabric.qp(qp).has_failed {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        assert!(fabric.qp(qp).peer.replace(their_number).is_none(), "a queue pair was connected twice");
        Ok(())
    }

    fn fail(&self, qp: &Handle) {
        self.fabric.lock().fail(qp.number);
    }

    fn is_drained(&self, qp: &Handle) -> bool {
        self.profile.says_drained && self.fabric.lock().qp(qp).is_drained
    }

    fn next_packet(&self, handle: &Handle) -> Option<u32> {
        let mut fabric = self.fabric.lock();
        assert!(fabric.qp(handle).has_failed, "a count of packets that can still change");
        Some(fabric.qp(handle).expected as u32 % PACKET_NUMBERS)
    }

    fn post_receive(&self, handle: &Handle, id: u64, buffer: &Buffer) -> io::Result<()> {
        let mut fabric = self.fabric.lock();
        fabric.check_key(self.host, buffer.key() as u32, buffer.span().as_span(), Access::Write);
        let (time, qp) = (fabric.spend(self.host, cost::POST), fabric.qp(handle));
        assert!(qp.srq.is_none() && qp.receives.len() < qp.depth, "a receive queue overflowed, or is shared");
        match qp.has_failed {
            true => fabric.complete(handle.number, time, (id, Err(Status::Flushed)), Effect::Received),
            false => qp.receives.push_back((id, buffer.clone())),
        }
        Ok(())
    }

    fn post_sends(
        &self,
        qp: &Handle,
        packets: &[(Buffer, usize)],
        mut label: impl FnMut() -> (u64, bool),
    ) -> io::Result<()> {
        let mut fabric = self.fabric.lock();
        // All were filled before the first was posted.
        fabric.spend(self.host, cost::copy(packets.iter().map(|(_, len)| len).sum()));
        for (buffer, len) in packets {
            fabric.check_key(self.host, buffer.key() as u32, buffer.span().as_span(), Access::Read);
            fabric.post(qp, label(), cost::POST, Work::Send(buffer.clone(), *len));
        }
        Ok(())
    }

    fn post_rdma(
        &self,
        qp: &Handle,
        id: u64,
        opcode: Opcode,
        local: Local<'_, Self>,
        target: Target,
    ) -> io::Result<()> {
        let mut fabric = self.fabric.lock();
        let (key, bytes, local) = match local {
            Local::Lent(bytes, mr) => {
                (mr.number, bytes, Place::Lent { mr: mr.number, address: bytes.as_ptr().addr() })
            }
            Local::Buffer(buffer, len) => {
                fabric.spend(self.host, cost::copy(len));
                (buffer.key() as u32, buffer.span().as_span().take(len), Place::Buffer(buffer.clone()))
            }
        };
        fabric.check_key(
            self.host,
            key,
            bytes,
            if opcode == Opcode::Read { Access::Write } else { Access::Read },
        );
        let (len, mtu) = (bytes.len(), fabric.manner.mtu);
        assert!(
            (1..=self.features().message_max).contains(&len),
            "a transfer of a length that it cannot move"
        );
        let mut parts: Vec<_> = (0..len).step_by(mtu).map(|at| at..len.min(at + mtu)).rev().collect();
        if fabric.manner.jitter > 0 {
            fabric.random.shuffle(&mut parts);
        }
        let rdma = Rdma { local, len, target };
        let work = if opcode == Opcode::Read { Work::Read(rdma) } else { Work::Write(rdma, parts) };
        fabric.post(qp, (id, true), cost::POST, work);
        Ok(())
    }

    fn post_bind(
        &self,
        qp: &Handle,
        mw: &mut Handle,
        (place, mr): (SpanMut<'_>, &Handle),
    ) -> io::Result<u32> {
        let mut fabric = self.fabric.lock();
        fabric.check_key(self.host, mr.number, place.as_span(), Access::Write);
        let key = fabric.new_number();
        if let Some(time) = fabric.take_place(qp, 0, cost::POST) {
            let binding = Binding { key, qp: qp.number, mr: mr.number, range: range_of(place.as_span()) };
            let window = fabric.windows.get_mut(&mw.number).expect("a handle's object is live");
            assert!(window.binding.replace(binding).is_none(), "a window was bound twice");
            fabric.complete(qp.number, time + cost::BIND, (0, Ok(0)), Effect::Freed(1));
        }
        Ok(key)
    }

    fn post_invalidate(&self, qp: &Handle, mw: &Handle) -> io::Result<()> {
        let mut fabric = self.fabric.lock();
        let binding = fabric.windows[&mw.number].binding.as_ref();
        assert!(
            binding.is_some_and(|it| it.qp == qp.number),
            "a window that is not bound to this queue pair"
        );
        if let Some(time) = fabric.take_place(qp, 0, cost::POST) {
            fabric.complete(
                qp.number,
                time + cost::BIND,
                (0, Ok(0)),
                Effect::Invalidated { window: mw.number },
            );
        }
        Ok(())
    }

    fn register(&self, memory: Span<'_>, access: Access) -> io::Result<Handle> {
        let mr = Mr { host: self.host, range: range_of(memory), access, is_stale: false, region: None };
        self.add_mr(mr, memory.len())
    }

    fn register_on_demand(&self, memory: Span<'_>) -> io::Result<Handle> {
        assert!(self.features().on_demand);
        let (range, access) = (range_of(memory), Access::Write);
        self.add_mr(Mr { host: self.host, range, access, is_stale: true, region: None }, 0)
    }

    fn prefetch(&self, mr: &Handle, bytes: Span<'_>, access: Access) -> io::Result<()> {
        let mut fabric = self.fabric.lock();
        fabric.check_key(self.host, mr.number, bytes, access);
        let mr = fabric.mrs.get_mut(&mr.number).expect("a handle's object is live");
        let cost = if std::mem::take(&mut mr.is_stale) { cost::registration } else { cost::prefetch };
        fabric.spend(self.host, cost(bytes.len()));
        fabric.count("prefetch");
        Ok(())
    }

    fn registrar(&self) -> &dyn Registrar {
        self
    }

    fn keys(mr: &Handle) -> (u32, u32) {
        (mr.number, mr.number)
    }

    fn create_mw(&self) -> io::Result<Handle> {
        assert!(self.features().windows);
        self.fabric.lock().may_refuse()?;
        let window = Window { host: self.host, binding: None };
        self.make(cost::WINDOW, |fabric, number| _ = fabric.windows.insert(number, window))
    }

    fn watch(&mut self, range: Option<Range<usize>>, changed: impl FnMut(Range<usize>)) -> bool {
        let mut fabric = self.fabric.lock();
        let (changes, notices) = (std::mem::take(&mut fabric.nics[self.host].changes), fabric.manner.notices);
        fabric.spend(self.host, if notices && range.is_some() { cost::WATCH } else { 0 });
        drop(fabric);
        changes.into_iter().filter(|_| notices).for_each(changed);
        notices
    }

    fn forks(&self) -> u32 {
        self.fabric.lock().nics[self.host].forks
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    fn on_ready(&self) {}

    fn has_failed(&self) -> bool {
        false
    }

    fn describe(&self, status: i32) -> String {
        format!("status {status}")
    }
}
