//! Letting in the connections that stock peers dial.

use std::net::{IpAddr, SocketAddr};

use ripstop_engine::{LinkId, Reporter};
use ripstop_link::handshake::{Bytes, Refusal};
use ripstop_link::{Config, Health, Origin, PathId};
use zerocopy::{FromBytes, IntoBytes};

use crate::connections::{Connections, Context, State};
use crate::driver::Sockets;
use crate::greeting::{self, Card, Greeting, Kind, Misfit, rejection};

/// What becomes of a link to a peer that dials.
enum Verdict {
    /// It stays, and the dial is rejected.
    Keep,
    /// It is a dial of ours, which the peer's takes the place of.
    Reuse(LinkId),
    Gone,
}

impl Connections {
    /// Stock writes its request in one piece, and itself waits for no more of one than has come.
    pub(crate) fn on_arrival<R: Reporter>(
        &mut self,
        cx: &mut Context<'_, R, impl Sockets>,
        path: PathId,
        ip: IpAddr,
        mut bytes: Bytes,
    ) {
        let mut rest = vec![0; greeting::length(&bytes).saturating_sub(bytes.len())];
        let len = cx.driver.read_dial(path, &mut rest);
        bytes.extend_from_slice(&rest[..len]);
        let request = match Greeting::parse(&bytes) {
            Ok(request) if request.kind == Kind::Request => request,
            Err(Misfit::Ours) => return reject(cx, path, &[]),
            Err(Misfit::OtherByteOrder) => {
                return turn_away(
                    cx,
                    path,
                    ip,
                    format_args!("stock libfabric's tcp in the other byte order"),
                );
            }
            _ => return cx.links.refuse(cx.driver, path, Origin::Remote(ip), Refusal::Stranger),
        };
        let card = Card::read_from_bytes(request.data).ok();
        if card.is_none() && !cx.is_connected() {
            let speaks = request.other_speaker();
            return turn_away(
                cx,
                path,
                ip,
                format_args!("{speaks}, and only tcp's own FI_EP_RDM is understood"),
            );
        } else if !self.is_enabled() || cx.links.config().is_private {
            let bar = match (cx.links.config(), self.is_enabled()) {
                (Config { key: Some(_), .. }, _) => "has no keys, and this endpoint has one",
                (Config { encrypts: true, .. }, _) => "cannot encrypt, and this endpoint does",
                (Config { is_private: true, .. }, true) => {
                    "cannot reach a private endpoint; set RIPSTOP_PUBLIC=1 here"
                }
                (Config { is_private: true, .. }, false) => {
                    "is taken only under the provider name tcp, with RIPSTOP_PUBLIC=1"
                }
                _ => "is taken only under the provider name tcp, with RIPSTOP_STOCK_PEERS=1 if need be",
            };
            return turn_away(cx, path, ip, format_args!("stock libfabric's tcp, which {bar}"));
        }
        // A dialer sends nothing before it has an answer, so nothing is lost with one that has gone.
        let source = cx.driver.source(path).filter(|_| !cx.driver.has_hung_up(path));
        match (source, card) {
            (None, _) => cx.abort(path),
            _ if cx.links.is_closed() => reject(cx, path, request.data),
            (Some(mut peer), Some(card)) if !cx.is_connected() => {
                peer.set_port(card.port.get());
                self.admit(cx, path, peer, card);
            }
            (Some(peer), _) => {
                cx.driver.request(path, peer, request.data.into());
                cx.links.release_path(path);
            }
        }
    }

    fn admit<R: Reporter>(
        &mut self,
        cx: &mut Context<'_, R, impl Sockets>,
        path: PathId,
        peer: SocketAddr,
        card: Card,
    ) {
        // The peer may have accepted a dial of ours, and sent something there.
        if let Some(id) = self.link_to(cx, peer).filter(|&id| self.open(id).is_none()) {
            self.hear_acceptor(cx, id);
        }
        let verdict = match self.link_to(cx, peer) {
            _ if peer == cx.me() => Verdict::Keep,
            Some(id) => self.judge(cx, id, card),
            // Stock's word for its address cannot be checked, so it displaces no link that still works.
            None if cx.links.holds_address(cx.engine, cx.driver, peer) => Verdict::Keep,
            None => cx.links.give_way(cx.engine, cx.driver, peer).map_or(Verdict::Gone, Verdict::Reuse),
        };
        let id = match verdict {
            Verdict::Keep => return reject(cx, path, card.as_bytes()),
            Verdict::Reuse(id) => id,
            Verdict::Gone => cx.engine.accept(peer, false),
        };
        if card.is_firewalled() {
            cx.engine.note_firewall(peer);
        }
        let answer = card.answer(cx.process());
        welcome(cx, path, peer, answer.as_bytes());
        self.establish(cx, (id, path, peer), (card.process.get(), answer.has_rendezvous()), Vec::new());
    }

    /// Stock has one connection for each peer. If both have dialled, that of the higher address is kept.
    fn judge<R: Reporter>(
        &mut self,
        cx: &mut Context<'_, R, impl Sockets>,
        id: LinkId,
        card: Card,
    ) -> Verdict {
        let connection = &self.table[&id];
        match &connection.state {
            State::Dialling(dial) => {
                let has_left = dial.path.is_some_and(|path| cx.driver.health(path) != Health::Connecting);
                if has_left && connection.peer < cx.me() {
                    return Verdict::Keep;
                }
                self.remove(cx, id);
                Verdict::Reuse(id)
            }
            State::Open(open) => {
                let is_over =
                    open.process != card.process.get() || cx.driver.has_hung_up(open.translator.path);
                // A peer that is rejected dials again for as long as it has something to send.
                if is_over && self.retire(cx, id) { Verdict::Gone } else { Verdict::Keep }
            }
        }
    }

    /// Takes a request that a passive endpoint has had, with the note in the links' configuration.
    pub fn accept<R: Reporter>(
        &mut self,
        cx: &mut Context<'_, R, impl Sockets>,
        path: PathId,
        peer: SocketAddr,
    ) {
        let note = cx.links.config().note.clone().unwrap_or_default();
        welcome(cx, path, peer, &note);
        let id = cx.engine.accept(peer, false);
        self.establish(cx, (id, path, peer), (0, false), Vec::new());
    }
}

fn welcome<R>(cx: &mut Context<'_, R, impl Sockets>, path: PathId, peer: SocketAddr, data: &[u8]) {
    cx.driver.greet(path, &Greeting { kind: Kind::Accept, data }.to_bytes());
    cx.driver.adopt(path, peer);
}

fn reject<R>(cx: &mut Context<'_, R, impl Sockets>, path: PathId, data: &[u8]) {
    cx.driver.greet(path, &rejection(data));
    cx.close(path);
}

fn turn_away<R>(
    cx: &mut Context<'_, R, impl Sockets>,
    path: PathId,
    ip: IpAddr,
    speaks: std::fmt::Arguments<'_>,
) {
    cx.links.log_stranger(cx.driver, format_args!("refused {ip}: it speaks {speaks}"));
    reject(cx, path, &[]);
}
