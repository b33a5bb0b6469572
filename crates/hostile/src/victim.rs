//! A live engine with one hostile link and one honest one, and the promises that it must keep.

use std::collections::VecDeque;
use std::net::SocketAddr;

use arbitrary::Arbitrary;
use ripstop_engine::{
    AtomicRequest, Completion, Debt, Destination, Ending, Engine, Header, Held, Kind, Label, Lane, Level,
    LinkId, Loan, Options, Peek, PeerId, Peers, Region, Remote, Reporter, Segment, Selector, Sink,
    Unreadable,
};
use ripstop_link::{Closed, Inlet, Links, PathId, Receiver};
use ripstop_memory::{Atomic, Datatype, Gather, Operator, Ranges, Span, SpanMut};
use ripstop_stock::{Staging, Translator};

use crate::stock::Pipe;

const MEMORY_LEN: usize = 1 << 20;
/// Buffers reach a little beyond two frames.
pub const LEN_MAX: usize = 9000;
const GUARD: [u8; 16] = [0x5a; 16];
const BUDGET: usize = 64 << 10;
const OPEN_REGION: u64 = 1;
const READ_ONLY_REGION: u64 = 2;
/// It has three segments, and is probed.
const SPLIT_REGION: u64 = 3;
/// The contexts of the operations with the honest peer, which never answers.
const BYSTANDERS: std::ops::Range<u64> = 0..3;

/// What the victim's own program does.
#[derive(Arbitrary)]
pub enum Post {
    Send {
        tag: Option<bool>,
        len: u16,
        level: u8,
        fence: bool,
    },
    Receive {
        tag: Option<bool>,
        len: u16,
        directed: bool,
    },
    ReceiveMany {
        len: u16,
    },
    Claim {
        tag: Option<bool>,
    },
    ReceiveClaimed {
        len: u16,
    },
    Discard {
        tag: Option<bool>,
    },
    Write {
        len: u16,
    },
    Read {
        len: u16,
    },
    Listed {
        len: u16,
        segments: u8,
        writes: bool,
        inject: bool,
    },
    FetchAdd,
    Cancel {
        age: u8,
    },
    CloseRegion,
    /// The link takes this many more frames and chunks.
    Room(u8),
}

#[derive(Default)]
pub struct Ledger {
    /// By context: each operation's buffer, until it ends.
    open: Vec<Option<SpanMut<'static>>>,
    /// Memory that must not change, and what it holds.
    frozen: Vec<(SpanMut<'static>, Vec<u8>)>,
}

impl Ledger {
    fn freeze(&mut self, memory: SpanMut<'static>) {
        self.frozen.push((memory, memory.as_span().to_vec()));
    }
}

impl Reporter for Ledger {
    fn report(&mut self, completion: &Completion, _: &Peers) {
        use Kind::*;
        if matches!(
            completion.kind,
            RemoteRead | RemoteWrite | RemoteAtomic | RemoteFetchAtomic | Peek | TaggedPeek
        ) {
            return;
        }
        assert!(!BYSTANDERS.contains(&completion.context), "another peer's operation ended");
        let slot = &mut self.open[completion.context as usize];
        let buffer = slot.expect("an operation ended twice");
        assert!(completion.len <= buffer.len(), "more was reported than the buffer holds");
        if completion.kind != Part {
            *slot = None;
            self.freeze(buffer);
        }
    }
}

/// Takes what the engine writes, and keeps the headers, which hold the handles that an attacker needs.
#[derive(Default)]
pub struct Overheard {
    headers: Vec<Header>,
    room: usize,
    pub hello: Option<Vec<u8>>,
    pub draws: usize,
}

impl Overheard {
    fn has_room(&mut self) -> bool {
        self.room.checked_sub(1).map(|room| self.room = room).is_some()
    }

    pub fn take_frame(&mut self, header: &Header) -> bool {
        let sent = self.has_room();
        self.headers.extend(sent.then_some(header));
        sent
    }

    pub fn take_chunk(&mut self, bytes: Span<'_>) -> usize {
        if self.has_room() { bytes.len().min(3000) } else { 0 }
    }
}

/// With no links, the engine writes straight to its paths, as it does on shared memory.
struct Port {
    links: Option<Links>,
    paths: Overheard,
    stock: Option<Stock>,
}

/// The hostile link, if it is to a stock peer.
struct Stock {
    link: LinkId,
    translator: Translator,
    unread: VecDeque<u8>,
}

impl Port {
    fn translated(&mut self, link: LinkId) -> Option<(&mut Translator, Pipe<'_>)> {
        let Stock { translator, unread, .. } = self.stock.as_mut().filter(|stock| stock.link == link)?;
        Some((translator, Pipe { unread, written: &mut self.paths }))
    }
}

impl Sink for Port {
    fn dial(&mut self, _: LinkId, _: Destination) {
        unreachable!("both links were accepted");
    }

    fn send(&mut self, link: LinkId, header: &Header, payload: Span<'_>) -> bool {
        if let Some((translator, mut pipe)) = self.translated(link) {
            return translator.send(&mut pipe, header, payload);
        }
        match &mut self.links {
            Some(links) => links.send(&mut self.paths, link, header, payload),
            None => self.paths.take_frame(header),
        }
    }

    fn push(
        &mut self,
        link: LinkId,
        lane: Lane,
        bytes: Span<'_>,
        loan: Option<Loan>,
    ) -> Result<usize, Unreadable> {
        if let Some((translator, mut pipe)) = self.translated(link) {
            return translator.push(&mut pipe, lane, bytes);
        }
        match &mut self.links {
            Some(links) => links.push(&mut self.paths, link, lane, bytes, loan),
            None => Ok(self.paths.take_chunk(bytes)),
        }
    }

    fn hold(&mut self, link: LinkId, send: Held) -> bool {
        self.links.as_mut().is_some_and(|links| links.hold(&mut self.paths, link, send))
    }

    fn owe(&mut self, link: LinkId, debt: Debt) {
        self.links.iter_mut().for_each(|links| links.owe(&mut self.paths, link, debt));
    }

    fn eager_max(&self, _: LinkId) -> usize {
        6000
    }

    fn hang_up(&mut self, _: LinkId) {
        unreachable!("no link is retiring");
    }
}

pub struct Victim {
    engine: Engine<Ledger>,
    sink: Port,
    attacker: PeerId,
    link: LinkId,
    spare: SpanMut<'static>,
    region: Option<SpanMut<'static>>,
    claims: Vec<u64>,
}

impl Victim {
    pub fn new() -> Self {
        Victim::with(None)
    }

    /// One whose links are real, as between hosts.
    pub fn numbered() -> Self {
        Victim::with(Some(crate::link::links(3)))
    }

    /// One whose hostile peer speaks stock libfabric's wire.
    pub fn translated() -> Self {
        let mut this = Victim::new();
        this.engine.translate(this.link, true);
        let translator = Translator::new(this.link, PathId::default(), BUDGET);
        this.sink.stock = Some(Stock { link: this.link, translator, unread: VecDeque::new() });
        this
    }

    /// Of such a one: takes what it can of these bytes and those before them. Returns whether the link goes on.
    pub fn receive_bytes(&mut self, bytes: &[u8]) -> bool {
        self.sink.stock.as_mut().expect("it is translated").unread.extend(bytes);
        loop {
            self.transmit();
            let (translator, mut pipe) = self.sink.translated(self.link).expect("it is translated");
            match translator.receive(&mut self.engine, &mut pipe, &mut Staging::default()) {
                Ok(true) => {}
                outcome => return outcome.is_ok(),
            }
        }
    }

    /// The length of the last buffer that was lent.
    pub fn last_len(&mut self) -> usize {
        self.engine.reporter().open.iter().flatten().last().map_or(0, |buffer| buffer.len())
    }

    fn with(mut links: Option<Links>) -> Self {
        thread_local! {
            static MEMORY: SpanMut<'static> = vec![0; MEMORY_LEN].leak().into();
        }
        let mut engine = Engine::new(Ledger::default(), BUDGET);
        let [hostile, honest] = [1, 2].map(|port| SocketAddr::from(([127, 0, 0, 1], port)));
        let mut paths = Overheard { room: 1000, ..Overheard::default() };
        let [link, _] = [hostile, honest].map(|address| match &mut links {
            Some(links) => crate::link::accept(address.port(), links, &mut engine, &mut paths),
            None => engine.accept(address, false),
        });
        let [attacker, bystander] = [hostile, honest].map(|address| engine.hold_peer(address));
        let sink = Port { links, paths, stock: None };
        let spare = MEMORY.with(|memory| *memory);
        let mut this = Victim { engine, sink, attacker, link, spare, region: None, claims: Vec::new() };

        let [open, read_only] = [(); 2].map(|()| this.lend(LEN_MAX));
        this.region = Some(open);
        this.engine.expose(OPEN_REGION, Region::new(open, 0, true, true));
        this.engine.expose(READ_ONLY_REGION, Region::new(read_only, 0, true, false));
        this.engine.reporter().freeze(read_only);
        let parts = [12, 5000, 4000].map(|len| this.lend(len)).into_iter();
        let ranges = Ranges::of(parts, Some(|addresses, _| addresses.len() % 7 != 3));
        this.engine.expose(SPLIT_REGION, Region::of_ranges(ranges, 0, true, true));
        this.engine.allow_injects(LEN_MAX);
        this.post_to(bystander, Post::Send { tag: None, len: 8000, level: 2, fence: false });
        this.post_to(bystander, Post::Receive { tag: None, len: 100, directed: true });
        this.post_to(bystander, Post::Read { len: 100 });
        for buffer in this.engine.reporter().open.clone().into_iter().flatten() {
            this.engine.reporter().freeze(buffer);
        }
        this
    }

    /// A header that the engine wrote, counting back from the newest.
    pub fn overheard(&self, age: u8) -> Header {
        let headers = &self.sink.paths.headers;
        headers[headers.len() - 1 - usize::from(age) % headers.len()]
    }

    fn lend(&mut self, len: usize) -> SpanMut<'static> {
        let (buffer, guard) = (self.spare.take(len), self.spare.skip(len).take(GUARD.len()));
        self.spare = self.spare.skip(len + GUARD.len());
        guard.copy_from(GUARD.as_slice().into());
        self.engine.reporter().freeze(guard);
        buffer
    }

    pub fn post(&mut self, post: Post) {
        if self.is_linked() {
            self.post_to(self.attacker, post);
            self.transmit();
        }
    }

    fn is_linked(&self) -> bool {
        self.sink.links.as_ref().is_none_or(|links| links.list().any(|(id, ..)| id == self.link))
    }

    /// Of one that is numbered: has the hostile link's path deliver something, if it still has one.
    pub fn receive(&mut self, deliver: impl FnOnce(&mut Inlet<'_, Ledger>) -> Result<(), Closed>) {
        let Port { links: Some(links), paths, .. } = &mut self.sink else { panic!("it is not numbered") };
        if let Some(path) = links.first_path(self.link) {
            links.receive(&mut self.engine, paths, path, |_, inlet| deliver(inlet).map(|()| true));
            links.release_held(&mut self.engine, paths);
        }
    }

    fn post_to(&mut self, peer: PeerId, post: Post) {
        use Post::*;
        let len = match post {
            Send { len, .. } | Receive { len, .. } | ReceiveMany { len } | ReceiveClaimed { len } => len,
            Write { len } | Read { len } | Listed { len, .. } => len,
            _ => 8,
        };
        let buffer = self.lend(usize::from(len) % LEN_MAX);
        let body = Gather::from(buffer.as_span());
        let Victim { engine, sink, claims, .. } = self;
        let newest = engine.reporter().open.len() as u64;
        let claimed = if let ReceiveClaimed { .. } = post { claims.pop() } else { None };
        let options = Options { context: claimed.unwrap_or(newest), ..Options::default() };
        engine.reporter().open.push(None);
        engine.reporter().open[options.context as usize] = Some(buffer);

        let remote = Remote { key: 0, address: 0 };
        let any = |tag: Option<bool>| Selector { tag: tag.map(u64::from), ..Selector::default() };
        let is_operation = match post {
            Send { tag, level, fence, .. } => {
                let level = [Level::Sent, Level::Delivered, Level::Matched][usize::from(level) % 3];
                let label = Label { tag: tag.map(u64::from), data: None };
                engine.send(sink, peer, label, &body, Options { level, fence, ..options }).is_ok()
            }
            Receive { tag, directed, .. } => {
                let selector = Selector { source: directed.then_some(peer), ..any(tag) };
                engine.receive(selector, buffer.into(), options).is_ok()
            }
            ReceiveMany { .. } => engine.receive_many(None, buffer, 64, options).is_ok(),
            ReceiveClaimed { .. } => engine.receive_claimed(buffer.into(), options).is_ok(),
            Write { .. } => engine.write(sink, peer, remote, &body, None, options).is_ok(),
            Read { .. } => engine.read(sink, peer, remote, &buffer.into(), options).is_ok(),
            Listed { segments, writes, inject, .. } => {
                let count = usize::from(segments % 9);
                let segments = (0..count).map(|_| Segment { remote, len: buffer.len().div_ceil(count) });
                match writes {
                    true => engine.write_segments(
                        sink,
                        peer,
                        segments,
                        &body,
                        None,
                        Options { inject, ..options },
                    ),
                    false => engine.read_segments(sink, peer, segments, &buffer.into(), options),
                }
                .is_ok()
            }
            FetchAdd => {
                let atomic = Atomic::new(Operator::Sum, Datatype::U64).expect("integers add");
                let (comparands, result) = (Gather::EMPTY, Some(buffer.into()));
                let request = AtomicRequest { atomic, operands: body, comparands, result, data: None };
                engine.atomic(sink, peer, remote, &request, options).is_ok()
            }
            other => {
                match other {
                    Claim { tag } => {
                        claims.extend(engine.peek(any(tag), Peek::Claim, options).map(|()| newest))
                    }
                    Discard { tag } => _ = engine.peek(any(tag), Peek::Discard, options),
                    Cancel { age } => {
                        _ = engine.cancel(newest.saturating_sub(age.into()).max(BYSTANDERS.end))
                    }
                    Room(room) => sink.paths.room = room.into(),
                    _ => {
                        engine.revoke(OPEN_REGION);
                        self.region.take().into_iter().for_each(|region| engine.reporter().freeze(region));
                    }
                }
                false
            }
        };
        engine.reporter().open[options.context as usize].take_if(|_| !is_operation);
    }

    pub fn transmit(&mut self) {
        self.engine.review_offloads(None);
        while self.engine.transmit(&mut self.sink) {}
        assert!(self.engine.usage().lent <= BUDGET, "more credit was lent than the budget has");
    }

    /// Ends the hostile link, after which only receives may be open, and those can be cancelled.
    pub fn finish(mut self) {
        match (self.is_linked(), &mut self.sink.links) {
            (true, Some(links)) => links.cancel(&mut self.engine, &mut self.sink.paths, self.link),
            (false, _) => {}
            (_, None) => self.engine.handle_ending(self.link, Ending::Lost),
        }
        let open = |engine: &mut Engine<Ledger>| engine.reporter().open.iter().flatten().count();
        assert_eq!(self.engine.usage().operations, open(&mut self.engine), "an operation was lost");
        assert_eq!(self.engine.usage().copied, 0, "a copy outlived its link");
        for context in BYSTANDERS.end..self.engine.reporter().open.len() as u64 {
            self.engine.cancel(context);
        }
        assert_eq!(open(&mut self.engine), BYSTANDERS.count(), "an operation never ended");
        for (memory, bytes) in &self.engine.reporter().frozen {
            assert!(memory.as_span().to_vec() == *bytes, "memory changed that the peer had no right to");
        }
    }
}

impl Receiver for Victim {
    fn frame(&mut self, header: &Header, payload: Span<'_>) -> Result<(), Closed> {
        self.engine.handle_frame(self.link, header, payload).map_err(|violation| Closed::Broken(violation.0))
    }

    fn frames<'a>(&mut self, frames: &mut impl Iterator<Item = (Header, Span<'a>)>) -> Result<(), Closed> {
        self.engine.handle_frames(self.link, frames).map_err(|violation| Closed::Broken(violation.0))
    }

    fn chunk(&mut self, lane: u8, fill: impl FnOnce(SpanMut<'_>) -> usize) -> Result<(), Closed> {
        let handled = Lane::try_from(lane).and_then(|lane| self.engine.handle_chunk(self.link, lane, fill));
        handled.map_err(|violation| Closed::Broken(violation.0))
    }
}
