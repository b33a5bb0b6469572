//! An endpoint's share of a device: its queues, and a queue pair for each link.

use std::io;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use ripstop_abi::verbs::{IBV_ACCESS_LOCAL_WRITE, IBV_PORT_ACTIVE, IBV_WC_SUCCESS};
use ripstop_memory::SpanMut;
use rustc_hash::FxHashMap;
use zerocopy::{FromBytes, IntoBytes};

use super::Bulk;
use super::device::{Device, Mr};
use super::discovery::{Choice, Port, choose};
use super::queues::{Cq, Location, Purpose, Qp, Route, Srq};
use crate::packet::{Arrival, Buffer, Carrier, Registration, Token, WINDOW_MAX, Work};

/// Four buffers for each of 3,800 links, and those that busy links share.
const RECEIVES_MAX: usize = 16 << 10;
/// One send in this many is signalled, which frees the places of those before it.
const SIGNAL_EVERY: u64 = 16;
/// A window, the sends that no signal has freed yet, and room for signals that are slow to come.
const SEND_DEPTH: u64 = 2 * WINDOW_MAX;
/// In a work request's id: it is a send, and the rest is how many its queue pair had posted with it.
const SEND: u64 = 1 << 63;
const POLL_MAX: usize = 32;

struct Channel {
    qp: Qp,
    posted: u64,
    done: u64,
}

pub struct Adapter {
    /// Declared first, since a queue pair must end before the receive queue does.
    channels: FxHashMap<Token, Channel>,
    tokens: FxHashMap<u32, Token>,
    srq: Srq,
    cq: Arc<Cq>,
    reads: Arc<Cq>,
    port: Port,
    location: Location,
    message_max: usize,
    receives: usize,
    receives_max: usize,
    cq_entries: usize,
    /// Noticed outside a poll.
    pending: Vec<Arrival>,
    work: Arc<Work>,
}

impl Adapter {
    pub fn open(address: IpAddr, named: Option<&Choice>, work: Arc<Work>) -> io::Result<Self> {
        let port = choose(address, named)?;
        let device = Device::open(&port.device)?;
        let (limits, state) = (&device.limits, device.port(port.number)?);
        if state.state != IBV_PORT_ACTIVE || limits.max_srq == 0 || (limits.max_qp_wr as u64) < SEND_DEPTH {
            return Err(io::Error::other(format!(
                "{} is down, or lacks the queues that we need",
                port.device
            )));
        }
        let receives_max = RECEIVES_MAX.min(limits.max_srq_wr as usize).min(limits.max_cqe as usize / 2);
        let cq_entries = (8 * SEND_DEPTH as usize).min(limits.max_cqe as usize);
        let (gid, mtu, infiniband) = (port.gid.octets(), state.active_mtu as u8, port.infiniband.into());
        Ok(Adapter {
            channels: FxHashMap::default(),
            tokens: FxHashMap::default(),
            srq: Srq::new(&device, receives_max)?,
            cq: Cq::new(&device, cq_entries, true)?,
            reads: Cq::new(&device, 8, false)?,
            location: Location { gid, lid: state.lid, mtu, infiniband },
            port,
            message_max: state.max_msg_sz as usize,
            receives: 0,
            receives_max,
            cq_entries,
            pending: Vec::new(),
            work,
        })
    }

    /// The queue holds a completion for every receive, and for every send that a failure could flush.
    fn fit_cq(&mut self) -> io::Result<()> {
        let unsignalled = self.channels.len() * SEND_DEPTH as usize;
        let most = self.cq.device.limits.max_cqe as usize;
        let needed = (self.receives + unsignalled).min(most);
        if needed > self.cq_entries {
            let entries = needed.next_power_of_two().min(most);
            self.cq.resize(entries)?;
            self.cq_entries = entries;
        }
        Ok(())
    }

    fn collect(&mut self) {
        let Adapter { channels, tokens, srq, cq, pending, .. } = self;
        let mut reposts = Vec::new();
        while POLL_MAX
            == cq.poll::<POLL_MAX>(|completion| {
                let buffer = (completion.wr_id & SEND == 0).then(|| srq.take(completion.wr_id)).flatten();
                let Some(&token) = tokens.get(&completion.qp_num) else { return reposts.extend(buffer) };
                match buffer {
                    _ if completion.status != IBV_WC_SUCCESS => {
                        reposts.extend(buffer);
                        pending.push(Arrival { token, packet: Err(cq.device.describe(completion.status)) });
                    }
                    Some(buffer) => {
                        pending.push(Arrival { token, packet: Ok((buffer, completion.byte_len as usize)) })
                    }
                    None => channels
                        .get_mut(&token)
                        .into_iter()
                        .for_each(|it| it.done = (completion.wr_id & !SEND).min(it.posted)),
                }
            })
        {}
        reposts.into_iter().for_each(|buffer| self.repost(buffer));
    }
}

impl Carrier for Adapter {
    fn name(&self) -> &str {
        "verbs"
    }

    fn open(&mut self, token: Token) -> io::Result<Vec<u8>> {
        if self.cq.device.has_failed() {
            return Err(io::Error::other("the device has failed"));
        }
        let qp =
            Qp::new(&self.cq, &self.port, Purpose::Packets { srq: &self.srq, depth: SEND_DEPTH as u32 })?;
        let offer = [self.location.as_bytes(), qp.number().as_bytes()].concat();
        self.tokens.insert(qp.number(), token);
        self.channels.insert(token, Channel { qp, posted: 0, done: 0 });
        self.fit_cq().inspect_err(|_| self.close(token)).map(|()| offer)
    }

    fn connect(&mut self, token: Token, theirs: &[u8]) -> io::Result<Option<Bulk>> {
        let parsed = Location::read_from_prefix(theirs)
            .ok()
            .and_then(|(to, rest)| Some((to, u32::read_from_bytes(rest).ok()?)));
        let (mut to, number) = parsed.ok_or_else(|| io::Error::other("its offer is malformed"))?;
        if to.infiniband != self.location.infiniband {
            return Err(io::Error::other("one end has InfiniBand and the other RoCE"));
        }
        to.mtu = to.mtu.min(self.location.mtu);
        let route = Route { port: self.port.clone(), to };
        self.channels[&token].qp.connect(&route, number)?;
        Ok(Some(Bulk::new(self.reads.clone(), route, self.message_max, self.work.clone())))
    }

    fn close(&mut self, token: Token) {
        // A driver may drop a destroyed queue pair's completions, and with them our count of its buffers.
        self.collect();
        if let Some(channel) = self.channels.remove(&token) {
            self.tokens.remove(&channel.qp.number());
        }
    }

    fn register(&mut self, memory: SpanMut<'_>) -> io::Result<Registration> {
        let mr = Mr::new(&self.cq.device, memory.as_span(), IBV_ACCESS_LOCAL_WRITE)?;
        Ok(Registration { key: mr.keys().0 as usize, _hold: Box::new(mr) })
    }

    fn add_receives(&mut self, buffers: Vec<Buffer>) -> io::Result<()> {
        if self.receives + buffers.len() > self.receives_max {
            return Err(io::Error::other("the device's receive queue is full"));
        }
        self.receives += buffers.len();
        self.fit_cq()?;
        buffers.into_iter().try_for_each(|buffer| self.srq.post(buffer))
    }

    fn repost(&mut self, buffer: Buffer) {
        // It has just left the queue, so this fails only with the device, which an event tells of.
        let _ = self.srq.post(buffer);
    }

    fn send(&mut self, token: Token, packets: &[(Buffer, usize)]) -> usize {
        let Some(Channel { qp, posted, done }) = self.channels.get_mut(&token) else { return 0 };
        let packets = &packets[..packets.len().min((SEND_DEPTH - (*posted - *done)) as usize)];
        let label = || {
            *posted += 1;
            (SEND | *posted, posted.is_multiple_of(SIGNAL_EVERY))
        };
        if let Some(Err(error)) = (!packets.is_empty()).then(|| qp.send(packets, label)) {
            self.pending.push(Arrival { token, packet: Err(error.to_string()) });
        }
        self.work.requests.add(packets.len());
        packets.len()
    }

    fn poll(&mut self, arrivals: &mut Vec<Arrival>) {
        self.collect();
        arrivals.append(&mut self.pending);
        if self.cq.device.has_failed() {
            let failure = |(_, token)| Arrival { token, packet: Err("the device has failed".into()) };
            arrivals.extend(self.tokens.drain().map(failure));
        }
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.cq.descriptor().into_iter().chain([self.cq.device.events()]).collect()
    }

    fn arm(&mut self) -> bool {
        let armed = self.cq.arm();
        self.collect();
        armed && self.pending.is_empty()
    }

    fn on_ready(&mut self) {
        self.cq.clear_descriptor();
        self.cq.device.take_events();
    }
}
