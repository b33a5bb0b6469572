//! Sending and receiving packets on the vendor's endpoint.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{io, mem, ptr};

use ripstop_abi::*;
use ripstop_memory::SpanMut;
use ripstop_os::process::{Global, is_shortage};
use rustc_hash::FxHashMap;

use super::library::{NULL, Object, Opened, Provider, call, check};
use crate::packet::{Arrival, Buffer, Carrier, Registration, Token, Work, token_of};

static KEYS: AtomicU64 = AtomicU64::new(0);

/// Endpoints that may not be closed wait here for their next owner, with all that the vendor holds.
static PARKED: Global<Vec<(Opened, Operations)>> = Global::new(Vec::new());

const NAME_MAX: usize = 192;
const POLL_MAX: usize = 32;

/// What the vendor is given as an operation's context.
#[repr(C)]
struct Operation {
    /// The vendor's own, under `FI_CONTEXT2`.
    scratch: std::cell::UnsafeCell<[usize; 8]>,
    buffer: Buffer,
    /// Of a send.
    token: Option<Token>,
}

/// By the address of their contexts.
type Operations = FxHashMap<usize, Box<Operation>>;

pub struct Vendor {
    /// Declared first, so that the endpoint closes while the buffers that it holds are still there.
    opened: Opened,
    name: String,
    peers: FxHashMap<Token, fi_addr_t>,
    /// The peers of closed links, while the vendor still has sends to them.
    closed: FxHashMap<Token, fi_addr_t>,
    /// What the vendor holds. A dead peer's sends may stay here for good.
    operations: Operations,
    sends: usize,
    /// The receives of an earlier owner, which stand in for as many of ours.
    inherited: usize,
    /// Receive buffers that it has no room for now.
    unposted: VecDeque<Buffer>,
    pending: Vec<Arrival>,
    work: Arc<Work>,
}

fn is_passing(result: isize) -> bool {
    result == -FI_EAGAIN as isize || is_shortage(&io::Error::from_raw_os_error(-result as i32))
}

impl Vendor {
    pub fn open(library: &Path, provider: &str, address: IpAddr, work: Arc<Work>) -> io::Result<Self> {
        let loaded = Provider::get(library, provider, address)?;
        let parked =
            PARKED.lock().extract_if(.., |(opened, _)| Arc::ptr_eq(&opened.provider, &loaded)).next();
        let (opened, operations) = match parked {
            Some(parked) => parked,
            None => (loaded.open_endpoint()?, Operations::default()),
        };
        let sends = operations.values().filter(|operation| operation.token.is_some()).count();
        let (peers, closed, unposted, pending) = Default::default();
        Ok(Vendor {
            opened,
            name: format!("the bridge over {provider}"),
            peers,
            closed,
            inherited: operations.len() - sends,
            operations,
            sends,
            unposted,
            pending,
            work,
        })
    }

    /// Starts a receive, or with a peer a send. Returns whether the vendor took it.
    fn post(&mut self, buffer: &Buffer, len: usize, peer: Option<(Token, fi_addr_t)>) -> bool {
        let token = peer.map(|(token, _)| token);
        let operation = Box::new(Operation { scratch: Default::default(), buffer: buffer.clone(), token });
        let (ep, context) = (self.opened.ep.cast::<fid_ep>(), operation.scratch.get().cast());
        let (start, descriptor) =
            (buffer.span().as_ptr().cast(), ptr::with_exposed_provenance_mut(buffer.key()));
        // SAFETY: the endpoint is open, and the operation keeps its buffer until it ends or that closes.
        let result = unsafe {
            match peer {
                Some((_, to)) => call!(ep, msg.send(ep, start, len, descriptor, to, context)),
                None => call!(ep, msg.recv(ep, start, len, descriptor, FI_ADDR_UNSPEC, context)),
            }
        };
        if result == 0 {
            self.operations.insert(context.addr(), operation);
            self.sends += usize::from(peer.is_some());
        } else if let Some(token) = token.filter(|_| !is_passing(result)) {
            let reason = check("fi_send", result).err().map(|error| error.to_string());
            self.pending.push(Arrival::failure(token, reason.unwrap_or_default()));
        }
        result == 0
    }

    fn post_receives(&mut self) {
        while self.operations.len() - self.sends < self.opened.receives_max
            && let Some(buffer) = self.unposted.pop_front()
        {
            if !self.post(&buffer, buffer.span().len(), None) {
                return self.unposted.push_front(buffer);
            }
        }
    }

    fn end(&mut self, context: Opaque, outcome: Result<usize, i32>) {
        let Some(operation) = self.operations.remove(&context.addr()) else { return };
        let Operation { buffer, token, .. } = *operation;
        if let Some(token) = token {
            self.sends -= 1;
            self.forget_if_idle(token);
        }
        match (token, outcome) {
            (Some(_), Ok(_)) => {}
            (Some(token), Err(error)) => {
                let reason = check("a send", -error as isize).err().map(|error| error.to_string());
                self.pending.push(Arrival::failure(token, reason.unwrap_or_default()));
            }
            (None, _) => {
                match outcome.ok().and_then(|len| Some((token_of(buffer.span().as_span().take(len))?, len))) {
                    Some((token, len)) => self.pending.push(Arrival { token, packet: Ok((buffer, len)) }),
                    None => self.unposted.push_back(buffer),
                }
            }
        }
    }

    /// Providers differ in whether they count insertions, and in what they do to a removed peer's sends.
    fn forget_if_idle(&mut self, token: Token) {
        if self.closed.contains_key(&token)
            && (self.sends == 0 || self.operations.values().all(|operation| operation.token != Some(token)))
            && let Some(mut peer) = self.closed.remove(&token)
            && !self.opened.provider.never_lets_go
            && self.peers.values().chain(self.closed.values()).all(|&other| other != peer)
        {
            let av = self.opened.av.cast::<fid_av>();
            // SAFETY: the vector is open, and the address is in it.
            unsafe { call!(av, ops.remove(av, &mut peer, 1, 0)) };
        }
    }

    fn collect(&mut self) {
        let cq = self.opened.cq.cast::<fid_cq>();
        // SAFETY: the queue is open, and the entries are of its format.
        unsafe {
            let mut entries = [mem::MaybeUninit::<fi_cq_msg_entry>::uninit(); POLL_MAX];
            loop {
                let count = call!(cq, ops.read(cq, entries.as_mut_ptr().cast(), POLL_MAX));
                for entry in entries[..count.max(0) as usize].iter().map(|entry| entry.assume_init_ref()) {
                    self.end(entry.op_context, Ok(entry.len));
                }
                let mut failure: fi_cq_err_entry = mem::zeroed();
                if count == -FI_EAVAIL as isize && call!(cq, ops.readerr(cq, &mut failure, 0)) == 1 {
                    self.end(failure.op_context, Err(failure.err.abs()));
                } else if count < POLL_MAX as isize {
                    return self.post_receives();
                }
            }
        }
    }
}

impl Drop for Vendor {
    fn drop(&mut self) {
        if self.opened.provider.is_inherited() {
            return;
        }
        if self.opened.provider.never_lets_go {
            PARKED.lock().push((self.opened.clone(), mem::take(&mut self.operations)));
        } else {
            // Some providers keep an address for as long as their domain lives, unless it is removed.
            self.peers.keys().copied().collect::<Vec<_>>().into_iter().for_each(|token| self.close(token));
        }
    }
}

impl Carrier for Vendor {
    fn name(&self) -> &str {
        &self.name
    }

    fn open(&mut self, _: Token) -> io::Result<Vec<u8>> {
        let (ep, mut name, mut len) = (self.opened.ep.cast::<fid_ep>(), [0; NAME_MAX], NAME_MAX);
        // SAFETY: the buffer is as long as it is said to be.
        check("fi_getname", unsafe { call!(ep, cm.getname(ep.cast(), name.as_mut_ptr().cast(), &mut len)) })?;
        Ok(name[..len.min(NAME_MAX)].into())
    }

    fn connect(&mut self, token: Token, theirs: &[u8]) -> io::Result<()> {
        let (av, mut name, mut peer) = (self.opened.av.cast::<fid_av>(), [0; 2 * NAME_MAX], FI_ADDR_NOTAVAIL);
        name.iter_mut().zip(theirs).take(NAME_MAX).for_each(|(byte, given)| *byte = *given);
        // SAFETY: the buffer is longer than any address, and ends with a zero.
        let inserted = unsafe { call!(av, ops.insert(av, name.as_ptr().cast(), 1, &mut peer, 0, NULL)) };
        check("fi_av_insert", if inserted == 0 { -FI_EINVAL as isize } else { inserted })?;
        self.peers.insert(token, peer);
        Ok(())
    }

    fn close(&mut self, token: Token) {
        self.closed.extend(self.peers.remove_entry(&token));
        self.forget_if_idle(token);
    }

    fn register(&mut self, memory: SpanMut<'_>) -> io::Result<Registration> {
        let (Opened { ep, domain, .. }, mr_mode) = (&self.opened, self.opened.provider.mr_mode);
        if mr_mode & FI_MR_LOCAL == 0 {
            return Ok(Registration { key: 0, _hold: Box::new(()) });
        }
        let (raw, start, key) =
            (domain.cast::<fid_domain>(), memory.as_ptr().cast(), KEYS.fetch_add(1, Relaxed));
        // SAFETY: the domain is open, and the memory outlives its registration.
        unsafe {
            let register = |out| {
                call!(raw, mr.reg(raw.cast(), start, memory.len(), FI_SEND | FI_RECV, 0, key, 0, out, NULL))
            };
            let mr = Object::open("fi_mr_reg (see ulimit -l)", &[domain], register)?;
            if mr_mode & FI_MR_ENDPOINT != 0 {
                check("fi_mr_bind", call!(mr.raw, ops.bind(mr.raw, ep.raw, 0)))?;
                check("fi_mr_enable", call!(mr.raw, ops.control(mr.raw, FI_ENABLE, NULL)))?;
            }
            Ok(Registration { key: (*mr.cast::<fid_mr>()).mem_desc.expose_provenance(), _hold: Box::new(mr) })
        }
    }

    fn add_receives(&mut self, buffers: Vec<Buffer>) -> io::Result<()> {
        let spared = self.inherited.min(buffers.len());
        self.inherited -= spared;
        self.unposted.extend(buffers.into_iter().skip(spared));
        self.post_receives();
        Ok(())
    }

    fn repost(&mut self, _: Token, buffer: Buffer) {
        self.unposted.push_back(buffer);
        self.post_receives();
    }

    /// Whatever it does not take is relayed, so sends that a dead peer leaves in its queue starve nobody.
    fn send(&mut self, token: Token, packets: &[(Buffer, usize)]) -> usize {
        let Some(&peer) = self.peers.get(&token) else { return 0 };
        let room = self.opened.sends_max.saturating_sub(self.sends);
        let taken = packets
            .iter()
            .take(room)
            .take_while(|(buffer, len)| self.post(buffer, *len, Some((token, peer))))
            .count();
        self.work.requests.add(taken);
        taken
    }

    fn connects_in_send(&self) -> bool {
        self.opened.provider.never_lets_go
    }

    fn poll(&mut self, arrivals: &mut Vec<Arrival>) -> bool {
        self.collect();
        arrivals.append(&mut self.pending);
        false
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        // SAFETY: the queue keeps it open.
        self.opened.descriptor.map(|fd| unsafe { BorrowedFd::borrow_raw(fd) }).into_iter().collect()
    }

    fn arm(&mut self) -> bool {
        self.collect();
        let Opened { provider, cq, descriptor, .. } = &self.opened;
        let (fabric, mut cq) = (provider.fabric.cast::<fid_fabric>(), cq.raw);
        // SAFETY: both are open.
        let busy = descriptor.is_some()
            && unsafe { call!(fabric, ops.trywait(fabric, &mut cq, 1)) } == -FI_EAGAIN as isize;
        // Some providers clear the descriptor without looking at what their own thread has queued.
        self.collect();
        !busy && self.pending.is_empty()
    }
}
