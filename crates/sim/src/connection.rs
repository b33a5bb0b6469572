//! A modelled connection, as Linux treats one: what its kernels hold, and what resets and hang-ups do to that.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use fastrand::Rng;
use ripstop_engine::Header;
use ripstop_link::Closed;
use ripstop_link::handshake::Ciphers;

/// What a record costs a queue beyond its payload.
const RECORD_OVERHEAD: usize = 64;
const KEEPALIVE: Duration = Duration::from_secs(20);

pub enum Record {
    Greeting(Vec<u8>),
    Frame(Header, Vec<u8>),
    Chunk(u8, Vec<u8>),
    Goodbye,
    HangUp,
}

impl Record {
    pub fn cost(&self) -> usize {
        match self {
            Record::Greeting(_) => 0,
            Record::Frame(_, bytes) | Record::Chunk(_, bytes) => RECORD_OVERHEAD + bytes.len(),
            Record::Goodbye | Record::HangUp => RECORD_OVERHEAD,
        }
    }
}

#[derive(Default)]
pub struct Queue {
    pub records: VecDeque<Record>,
    pub bytes: usize,
}

impl Queue {
    pub fn push(&mut self, record: Record) {
        self.bytes += record.cost();
        self.records.push_back(record);
    }

    pub fn pop(&mut self) -> Option<Record> {
        self.records.pop_front().inspect(|record| self.bytes -= record.cost())
    }

    pub fn pop_frame(&mut self) -> Option<(Header, Vec<u8>)> {
        match self.pop()? {
            Record::Frame(header, payload) => return Some((header, payload)),
            other => self.put_back(other),
        }
        None
    }

    pub fn put_back(&mut self, record: Record) {
        self.bytes += record.cost();
        self.records.push_front(record);
    }
}

#[derive(Default)]
pub struct End {
    /// What it has written and the other kernel has not taken, and how many of those records are owed.
    pub sending: Queue,
    pub owed: usize,
    /// What its own kernel has taken, which can be read even after a failure.
    pub arrived: Queue,
    pub failed: Option<Closed>,
    /// How reading ended, if that was by a record.
    pub ended: Option<Closed>,
    /// Its process has let go of it.
    pub closed: bool,
    /// It has turned a record down, and its link has not heard since.
    pub wants_room: bool,
    pub ciphers: Option<Ciphers>,
}

impl End {
    pub fn fail(&mut self, closed: Closed) {
        self.failed.get_or_insert(closed);
        self.sending = Queue::default();
    }

    fn is_gone(&self) -> bool {
        self.failed.is_some() || self.closed
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Progress {
    Connecting,
    Refused,
    Connected,
}

pub struct Connection {
    /// The dialer's and the acceptor's.
    pub hosts: [usize; 2],
    pub ends: [End; 2],
    /// `None` is shared memory.
    pub network: Option<usize>,
    pub is_probe: bool,
    pub progress: Progress,
    /// When a packet last could have passed, and when one last did.
    pub heard: Instant,
    pub active: Instant,
}

impl Connection {
    /// Moves some of what each kernel has to send, which may stop at any byte. Returns whether anything moved.
    pub fn carry(&mut self, now: Instant, capacity: usize, random: &mut Rng) -> bool {
        let (mut moved, probes) = (false, now - self.active >= KEEPALIVE);
        let [first, second] = &mut self.ends;
        for flipped in [false, true] {
            let (from, to) = if flipped { (&mut *second, &mut *first) } else { (&mut *first, &mut *second) };
            let speaks = !from.sending.records.is_empty()
                || (probes && !from.is_gone() && to.sending.records.is_empty());
            if to.is_gone() && speaks {
                from.fail(Closed::Reset);
                moved = true;
            }
            for _ in 0..random.usize(1..12) {
                let Some(mut record) = from.sending.pop() else { break };
                if to.arrived.bytes >= capacity {
                    from.sending.put_back(record);
                    break;
                }
                match &mut record {
                    Record::Chunk(lane, bytes) if bytes.len() > 1 && random.u8(..4) == 0 => {
                        from.sending
                            .put_back(Record::Chunk(*lane, bytes.split_off(random.usize(1..bytes.len()))));
                    }
                    _ => from.owed = from.owed.saturating_sub(1),
                }
                to.arrived.push(record);
                moved = true;
            }
        }
        if moved || probes {
            self.active = now;
        }
        moved
    }

    /// Records are not really enciphered, so this checks that each end could read what the other writes next.
    pub fn encrypt(&mut self, side: usize, ciphers: Ciphers) {
        if let Some(theirs) = self.ends[1 - side].ciphers.clone() {
            let ours = ciphers.clone();
            for (mut writer, mut reader) in [(ours.outbound, theirs.inbound), (theirs.outbound, ours.inbound)]
            {
                assert!(reader.open(&[], &mut [], writer.seal(&[], &mut [])), "the two ends' ciphers differ");
            }
        }
        self.ends[side].ciphers = Some(ciphers);
    }

    /// One end resets it. If the network is down, the other does not hear of that.
    pub fn abort(&mut self, side: usize, heard: bool) {
        self.ends[side].fail(Closed::Failed);
        if heard {
            self.ends[1 - side].fail(Closed::Reset);
        }
    }

    /// Closing with bytes unread resets it.
    pub fn close(&mut self, side: usize, heard: bool) {
        let end = &mut self.ends[side];
        let has_unread = end.arrived.records.iter().any(|record| !matches!(record, Record::HangUp));
        (end.closed, end.arrived) = (true, Queue::default());
        match self.network {
            None => self.ends[1 - side].arrived.push(Record::HangUp),
            Some(_) if end.failed.is_some() => {}
            Some(_) if has_unread => self.abort(side, heard),
            Some(_) => end.sending.push(Record::HangUp),
        }
    }
}
