//! Finding out whether stock has taken the address of a ripstop peer that we are trying to resume a link to.
//!
//! Stock answers our own hello with a reset, and so does a network that a link must wait out. Only an answer in
//! stock's protocol tells the two apart.

use std::net::SocketAddr;
use std::time::Instant;

use ripstop_engine::Reporter;
use ripstop_link::PathId;
use ripstop_link::handshake::Bytes;

use crate::connections::{Connections, Context};
use crate::driver::Sockets;
use crate::greeting::Greeting;

pub(crate) struct Probe {
    peer: SocketAddr,
    answer: Bytes,
    deadline: Instant,
}

impl Connections {
    /// If it cannot be made, the link's next reset brings another.
    pub(crate) fn probe<R>(&mut self, cx: &mut Context<'_, R, impl Sockets>, peer: SocketAddr) {
        if self.probes.values().all(|probe| probe.peer != peer)
            && let Ok(path) = cx.request(peer)
        {
            let deadline = cx.driver.now() + cx.links.config().timeout;
            self.probes.insert(path, Probe { peer, answer: Vec::new(), deadline });
            cx.driver.wake_at(deadline);
        }
    }

    /// Whoever holds the address may never answer, and the link is not waited for any longer than this.
    pub(crate) fn expire_probes<R>(&mut self, cx: &mut Context<'_, R, impl Sockets>, now: Instant) {
        self.probes.retain(|&path, probe| {
            if probe.deadline > now {
                cx.driver.wake_at(probe.deadline)
            } else {
                cx.abort(path)
            }
            probe.deadline > now
        });
    }

    /// Returns whether the probe is over.
    pub(crate) fn hear_probe<R: Reporter>(
        &mut self,
        cx: &mut Context<'_, R, impl Sockets>,
        path: PathId,
    ) -> bool {
        let Some(Probe { peer, answer, .. }) = self.probes.get_mut(&path) else { return false };
        let (peer, Some(answer)) = (*peer, cx.read_answer(path, answer).transpose()) else { return false };
        self.probes.remove(&path);
        cx.abort(path);
        let is_stock = answer.is_ok_and(|answer| Greeting::parse(&answer).is_ok());
        if is_stock
            && self.link_to(cx, peer).is_none()
            && let Some(id) = cx.links.give_way(cx.engine, cx.driver, peer)
        {
            self.dial(cx, id, peer);
        }
        true
    }
}
