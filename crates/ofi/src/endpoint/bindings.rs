//! Binding an endpoint to other objects, joining them when it is enabled, and leaving them when it closes.

use std::sync::Arc;

use ripstop_abi::*;
use ripstop_runtime::{Progress, lock};

use crate::call::{Error, Result, check_flags, complain, invalid};
use crate::calls::cm;
use crate::completion::members::Members;
use crate::completion::router::{COUNTED, Side};
use crate::endpoint::base::Base;
use crate::endpoint::peers::PeerCache;
use crate::endpoint::shared_receives::SharedReceives;
use crate::endpoint::shared_transmits::SharedTransmits;
use crate::endpoint::standby::Standby;
use crate::endpoint::{Core, State};
use crate::objects::av::Av;
use crate::objects::counter::Counter;
use crate::objects::cq::Cq;
use crate::objects::domain::Domain;
use crate::objects::eq::{Eq, Subject};
use crate::objects::{Object, Shared, class_of};

/// What an endpoint is bound to, held apart from its lock: a queue's list is locked before its members.
struct Bindings {
    av: Option<Shared<Av>>,
    cqs: [Option<Shared<Cq>>; 2],
    counters: [Option<Shared<Counter>>; 6],
    /// Only of a connected endpoint, since no other has events.
    eq: Option<Shared<Eq>>,
    shared_receives: Option<Shared<SharedReceives>>,
}

impl Bindings {
    fn of(state: &mut State) -> Self {
        let router = state.runtime.reporter();
        Bindings {
            cqs: router.cqs().clone(),
            counters: router.counters.clone(),
            av: state.av.clone(),
            eq: state.eq.clone().filter(|_| state.connectable),
            shared_receives: state.shared_receives.clone(),
        }
    }

    fn pollers<'a>(&'a self, domain: &'a Domain) -> impl Iterator<Item = &'a Members> {
        let queues = self.cqs.iter().flatten().map(|cq| &cq.members);
        let counters = self.counters.iter().flatten().map(|counter| &counter.members);
        queues
            .chain(counters)
            .chain(self.eq.iter().map(|eq| &eq.members))
            .chain(domain.progress.iter().map(|thread| thread.members()))
    }
}

impl Base {
    /// # Safety
    /// `other` is null or an open object.
    pub(super) unsafe fn bind(&self, other: *mut fid, flags: u64) -> Result {
        let late = self.core.with(|state| {
            // SAFETY: the object is open, and is taken for the class that it says it is.
            unsafe {
                match class_of(other)? {
                    FI_CLASS_CQ => self.bind_cq(state, Object::of(other), flags),
                    FI_CLASS_CNTR => self.bind_counter(state, Object::of(other), flags),
                    FI_CLASS_AV => self.bind_av(state, Object::of(other)),
                    FI_CLASS_STX_CTX => self.domain.check_own(&Object::<SharedTransmits>::of(other).domain),
                    _ if state.is_enabled() => {
                        Err(complain(FI_EOPBADSTATE, "that must be bound before fi_enable"))
                    }
                    FI_CLASS_SRX_CTX => self.bind_shared_receives(state, Object::of(other)),
                    _ => Object::<Eq>::checked(other).map(|eq| state.eq = Some(eq.share())),
                }
            }?;
            state.route();
            Ok(state.is_enabled().then(|| Bindings::of(state)))
        })?;
        late.map_or(Ok(()), |bindings| bindings.pollers(&self.domain).try_for_each(|it| it.add(&self.core)))
    }

    fn bind_av(&self, state: &mut State, av: &Object<Av>) -> Result {
        self.domain.check_own(&av.domain)?;
        match &state.av {
            // Each context of a pair may be given it.
            Some(own) if own.fid() == av.fid() => return Ok(()),
            Some(_) => return Err(invalid("the endpoint has an address vector already")),
            None if state.is_enabled() => {
                return Err(complain(FI_EOPBADSTATE, "the endpoint is enabled already"));
            }
            None => state.av = Some(av.share()),
        }
        state.peers = PeerCache::new(av.context_bits);
        state.runtime.reporter().names = state.av.clone();
        state.runtime.reporter().sources = state.av.clone().filter(|_| self.caps & FI_SOURCE != 0);
        state.runtime.reporter().reports_strangers = self.caps & FI_SOURCE_ERR != 0;
        Ok(())
    }

    fn bind_shared_receives(&self, state: &mut State, shared: &Object<SharedReceives>) -> Result {
        self.domain.check_own(&shared.domain)?;
        if state.shared_receives.is_some() {
            return Err(invalid("the endpoint has a shared receive context already"));
        }
        state.shared_receives = Some(shared.share());
        Ok(())
    }

    fn bind_cq(&self, state: &mut State, cq: &Object<Cq>, flags: u64) -> Result {
        self.domain.check_own(&cq.domain)?;
        check_flags(flags, FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION)?;
        let sides = [(FI_TRANSMIT, Side::Transmit), (FI_RECV, Side::Receive)].into_iter();
        let sides: Vec<Side> = sides.filter(|(flag, _)| flags & flag != 0).map(|(_, side)| side).collect();
        if sides.is_empty()
            || sides.iter().any(|&side| state.runtime.reporter().cqs()[side as usize].is_some())
        {
            return Err(invalid("a queue is bound for FI_TRANSMIT, FI_RECV or both, and each of them once"));
        }
        if !state.runtime.reporter().reserve_every_queue() {
            return Err(Error(FI_ENOMEM));
        }
        for side in sides {
            state.runtime.reporter().bind(side, Some(cq.share()));
            state.sides[side as usize].implied =
                if flags & FI_SELECTIVE_COMPLETION == 0 { FI_COMPLETION } else { 0 };
        }
        Ok(())
    }

    fn bind_counter(&self, state: &mut State, counter: &Object<Counter>, flags: u64) -> Result {
        self.domain.check_own(&counter.domain)?;
        check_flags(flags, COUNTED.iter().sum())?;
        if flags & (FI_REMOTE_READ | FI_REMOTE_WRITE) != 0 && state.runtime.is_reached_by_adapters() {
            let problem =
                "peers' adapters reach the endpoint's regions already, and their accesses cannot be counted";
            return Err(complain(FI_EOPBADSTATE, problem));
        }
        let counters = &mut state.runtime.reporter().counters;
        let chosen = || (0..COUNTED.len()).filter(|&index| flags & COUNTED[index] != 0);
        if chosen().any(|index| counters[index].is_some()) {
            return Err(invalid("the endpoint has a counter for that already"));
        }
        chosen().for_each(|index| counters[index] = Some(counter.share()));
        Ok(())
    }

    pub(super) fn enable(&self, subject: Subject, needs_queue: bool) -> Result {
        let Some(bindings) = self.core.with(|state| self.check_bindings(state, subject, needs_queue))? else {
            return Ok(());
        };
        let settings = &self.domain.settings;
        // Vendors' libraries have crashed when one thread polled an endpoint while another closed its neighbour.
        let stands_by = self.domain.progress.is_none()
            && settings.progress == Progress::Standby
            && settings.bridge_provider.is_none();
        if stands_by && self.standby.get().is_none() {
            Standby::new(&self.core)?.into_iter().for_each(|standby| drop(self.standby.set(standby)));
        }
        bindings.av.iter().for_each(|av| lock(&av.endpoints).push(self.core.clone()));
        if self.caps & (FI_REMOTE_READ | FI_REMOTE_WRITE) != 0 {
            lock(&self.domain.exposure).add_endpoint(&self.core)?;
        }
        self.core.visit(State::enable);
        bindings.shared_receives.iter().for_each(|shared| lock(&shared.endpoints).push(self.core.clone()));
        bindings.pollers(&self.domain).try_for_each(|members| members.add(&self.core))
    }

    /// `None` if it is enabled already.
    fn check_bindings(
        &self,
        state: &mut State,
        subject: Subject,
        needs_queue: bool,
    ) -> Result<Option<Bindings>> {
        if state.is_enabled() {
            return Ok(None);
        }
        let router = state.runtime.reporter();
        if needs_queue
            && router.cqs().iter().all(Option::is_none)
            && router.counters.iter().all(Option::is_none)
        {
            return Err(complain(FI_ENOCQ, "fi_enable: bind a completion queue first"));
        }
        if router.cqs().iter().flatten().any(|cq| cq.is_clogged()) {
            return Err(complain(FI_EAGAIN, "fi_enable: the completion queue is full"));
        }
        if state.connectable {
            state.eq = state.eq.take().or_else(|| lock(&self.domain.eq).clone());
            let eq =
                state.eq.clone().ok_or_else(|| complain(FI_ENOEQ, "fi_enable: bind an event queue first"))?;
            state.runtime.observe(cm::observer(eq, *self.subject.get_or_init(|| subject)));
        } else if state.av.is_none() {
            return Err(complain(FI_ENOAV, "fi_enable: bind an address vector first"));
        }
        Ok(Some(Bindings::of(state)))
    }

    /// Discards the operations of one side, and lets go of its queue and counters.
    pub(super) fn close_side(&self, side: Side) {
        let mut change = None;
        self.core.visit(|state| {
            let before = Bindings::of(state);
            state.runtime.reporter().unbind(side);
            state.route();
            match side {
                Side::Transmit => state.runtime.abort_transmits(),
                Side::Receive => state.runtime.abort_receives(),
            }
            change = Some((before, Bindings::of(state)));
        });
        let Some((before, after)) = change else { return };
        let stays =
            |members: &&Members| after.pollers(&self.domain).any(|other| std::ptr::eq(*members, other));
        before.pollers(&self.domain).filter(|members| !stays(members)).for_each(|it| it.remove(&self.core));
    }
}

impl Drop for Base {
    fn drop(&mut self) {
        // From here on no other thread finds it, so it may take its time to close.
        let Some(mut state) = self.core.take() else { return };
        let bindings = Bindings::of(&mut state);
        let others = |list: &mut Vec<Arc<Core>>| list.retain(|core| !Arc::ptr_eq(core, &self.core));
        bindings.pollers(&self.domain).for_each(|members| members.remove(&self.core));
        bindings.av.iter().for_each(|av| others(&mut lock(&av.endpoints)));
        lock(&self.domain.exposure).remove_endpoint(&self.core);
        bindings.eq.iter().zip(self.subject.get()).for_each(|(eq, &subject)| eq.forget(subject));
        if let Some(shared) = &bindings.shared_receives {
            others(&mut lock(&shared.endpoints));
            // They are the context's, so closing this endpoint does not discard them.
            state.runtime.cancel_receives();
        }
        for cq in bindings.cqs.iter().flatten() {
            cq.adopt(state.runtime.reporter().entries_for(cq));
        }
    }
}
