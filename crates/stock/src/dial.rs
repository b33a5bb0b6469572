//! Dialling a peer that has hung up on ripstop's own hello.

use std::net::SocketAddr;
use std::time::Instant;

use ripstop_engine::{LinkId, Reporter};
use ripstop_link::handshake::Bytes;
use ripstop_link::{Fault, PathId, RETRY, Reason, TICK, backoff};
use ripstop_memory::{Span, SpanMut};
use zerocopy::{FromBytes, IntoBytes};

use crate::connections::{Connection, Connections, Context, State};
use crate::driver::{Sockets, Unread};
use crate::greeting::{self, Card, Greeting, Kind, Misfit};

pub(crate) struct Dial {
    /// There is none between a rejection and the next attempt.
    pub path: Option<PathId>,
    /// Since when the peer's host has not answered, or the peer has only rejected us.
    pub since: Instant,
    answer: Bytes,
    rejections: u32,
}

impl<R, D: Sockets> Context<'_, R, D> {
    /// Starts a connection, with our request on it.
    pub(crate) fn request(&mut self, peer: SocketAddr) -> Result<PathId, Fault> {
        let path = self.links.new_path();
        self.driver.connect(path, peer).inspect_err(|_| self.links.release_path(path))?;
        let config = self.links.config();
        let card = Card::request(self.me().port(), self.process(), config.firewalled);
        let request =
            Greeting { kind: Kind::Request, data: config.note.as_deref().unwrap_or(card.as_bytes()) };
        if !self.driver.write(path, &request.to_bytes(), Span::EMPTY) {
            self.abort(path);
            return Err(Fault::Shortage);
        }
        Ok(path)
    }

    /// The answer, once it is whole. Frames may follow it, so nothing beyond it is read.
    pub(crate) fn read_answer(&mut self, path: PathId, so_far: &mut Bytes) -> Result<Option<Bytes>, Fault> {
        while let missing @ 1.. = greeting::length(so_far) - so_far.len() {
            let mut more = vec![0; missing];
            match self.driver.read_some(path, SpanMut::EMPTY, &mut more) {
                Ok(0) => return Ok(None),
                Ok(len) => so_far.extend_from_slice(&more[..len]),
                Err(Unread::Ended(fault)) => return Err(fault),
                Err(Unread::Unwritable) => unreachable!("our own memory can be written"),
            }
        }
        Ok(Some(std::mem::take(so_far)))
    }
}

impl Connections {
    pub(crate) fn dial<R: Reporter>(
        &mut self,
        cx: &mut Context<'_, R, impl Sockets>,
        id: LinkId,
        peer: SocketAddr,
    ) {
        let dial = Dial { path: None, since: cx.driver.now(), answer: Vec::new(), rejections: 0 };
        self.table.insert(id, Box::new(Connection { peer, state: State::Dialling(dial), due: None }));
        self.attempt(cx, id);
    }

    fn dialling(&mut self, id: LinkId) -> (SocketAddr, &mut Dial) {
        match self.table.get_mut(&id).map(Box::as_mut) {
            Some(Connection { peer, state: State::Dialling(dial), .. }) => (*peer, dial),
            _ => unreachable!("it is being dialled"),
        }
    }

    pub(crate) fn attempt<R: Reporter>(&mut self, cx: &mut Context<'_, R, impl Sockets>, id: LinkId) {
        let ((peer, dial), now) = (self.dialling(id), cx.driver.now());
        match cx.request(peer) {
            Ok(path) => {
                dial.path = Some(path);
                self.owners.insert(path, id);
                self.look_at(cx.driver, id, now + TICK);
            }
            Err(Fault::Shortage) => self.look_at(cx.driver, id, now + RETRY),
            Err(fault) => self.end(cx, id, Reason::Failed(fault)),
        }
    }

    /// A dial's socket has something to say.
    pub(crate) fn hear_acceptor<R: Reporter>(&mut self, cx: &mut Context<'_, R, impl Sockets>, id: LinkId) {
        let (peer, dial) = self.dialling(id);
        let Some(path) = dial.path else { return };
        let answer = match cx.read_answer(path, &mut dial.answer) {
            Ok(Some(answer)) => answer,
            Ok(None) => return,
            Err(fault @ (Fault::Reset | Fault::HungUp)) => return self.hand_back(cx, id, fault),
            Err(fault) => return self.end(cx, id, Reason::Failed(fault)),
        };
        let answer = match Greeting::parse(&answer) {
            Ok(answer) if answer.kind != Kind::Request => answer,
            Err(Misfit::Ours) => return self.hand_back(cx, id, Fault::Reset),
            Err(Misfit::OtherByteOrder) => {
                return self.give_up(cx, id, "stock libfabric's tcp in the other byte order");
            }
            _ => return self.give_up(cx, id, "neither ripstop's protocol nor stock libfabric's tcp"),
        };
        match (answer.kind, Card::read_from_bytes(answer.data)) {
            (Kind::Accept, _) if cx.is_connected() => {
                self.establish(cx, (id, path, peer), (0, false), answer.data.into())
            }
            (_, _) if cx.is_connected() => self.end(cx, id, Reason::Rejected(answer.data.into())),
            (Kind::Accept, Ok(card)) => {
                if cx.links.config().is_private {
                    let line = format_args!(
                        "has dialled {peer}, whose stock libfabric cannot use a private name; set RIPSTOP_PUBLIC=1 here"
                    );
                    cx.links.log_stranger(cx.driver, line);
                }
                self.establish(cx, (id, path, peer), (card.process.get(), card.has_rendezvous()), Vec::new())
            }
            (_, Ok(_)) => self.retry(cx, id, path),
            (_, Err(_)) => self.give_up(cx, id, answer.other_speaker()),
        }
    }

    /// The peer is dialling us too, or has yet to notice that its last connection to us is over.
    fn retry<R: Reporter>(&mut self, cx: &mut Context<'_, R, impl Sockets>, id: LinkId, path: PathId) {
        self.owners.remove(&path);
        cx.abort(path);
        let ((_, dial), now) = (self.dialling(id), cx.driver.now());
        (dial.path, dial.rejections) = (None, dial.rejections + 1);
        if dial.rejections == 1 {
            dial.since = now;
        } else if now - dial.since >= cx.links.config().timeout {
            return self.end(cx, id, Reason::Failed(Fault::Refused));
        }
        let next = now + RETRY.max(backoff(dial.rejections));
        self.look_at(cx.driver, id, next);
    }

    /// The peer is not stock after all, so it was the network that ended our first hello.
    fn hand_back<R: Reporter>(&mut self, cx: &mut Context<'_, R, impl Sockets>, id: LinkId, fault: Fault) {
        // Another hello would be another request to the passive endpoint's program.
        if cx.is_connected() {
            return self.end(cx, id, Reason::Failed(fault));
        }
        let peer = self.remove(cx, id);
        cx.links.take_back(cx.driver, id, peer);
    }

    fn give_up<R: Reporter>(&mut self, cx: &mut Context<'_, R, impl Sockets>, id: LinkId, speaks: &str) {
        let peer = self.remove(cx, id);
        cx.links.log_stranger(cx.driver, format_args!("cannot link to {peer}: it speaks {speaks}"));
        cx.links.report_ending(cx.engine, cx.driver, (id, peer), Reason::Failed(Fault::Refused));
    }
}

impl Dial {
    /// Whether the peer has turned an attempt down, after which its answers no longer put the deadline off.
    pub(crate) fn was_rejected(&self) -> bool {
        self.rejections > 0
    }
}
