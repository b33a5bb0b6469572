//! Completion queues, the shared receive queue, and queue pairs.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::{io, mem, ptr};

use ripstop_abi::verbs::*;
use ripstop_memory::{Span, SpanMut};
use slab::Slab;
use smallvec::SmallVec;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::device::{Device, Mr, Owned, check};
use super::discovery::Port;
use crate::packet::Buffer;

/// A heading and a record of two lines, which is what current adapters take inline cheaply.
const INLINE_WANTED: u32 = 160;

pub struct Cq {
    cq: Owned<ibv_cq>,
    channel: Option<Owned<ibv_comp_channel>>,
    pub device: Arc<Device>,
}

impl Cq {
    pub fn new(device: &Arc<Device>, entries: usize, with_channel: bool) -> io::Result<Arc<Cq>> {
        let (verbs, context) = (device.verbs, device.context.raw);
        // SAFETY: the context is live, and the channel outlives the queue.
        unsafe {
            let make = || {
                Owned::new(
                    "ibv_create_comp_channel",
                    (verbs.ibv_create_comp_channel)(context),
                    verbs.ibv_destroy_comp_channel,
                )
            };
            let channel = with_channel.then(make).transpose()?;
            let raw_channel = channel.as_ref().map_or(ptr::null_mut(), |channel| channel.raw);
            let raw = (verbs.ibv_create_cq)(context, entries as c_int, ptr::null_mut(), raw_channel, 0);
            let cq = Cq {
                cq: Owned::new("ibv_create_cq", raw, verbs.ibv_destroy_cq)?,
                channel,
                device: device.clone(),
            };
            cq.descriptor().map_or(Ok(()), |fd| rustix::io::ioctl_fionbio(fd, true))?;
            Ok(Arc::new(cq))
        }
    }

    pub fn resize(&self, entries: usize) -> io::Result<()> {
        // SAFETY: it is live.
        check("ibv_resize_cq", unsafe { (self.device.verbs.ibv_resize_cq)(self.cq.raw, entries as c_int) })
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the channel keeps it open.
        self.channel.as_ref().map(|channel| unsafe { BorrowedFd::borrow_raw((*channel.raw).fd) })
    }

    /// Gives `each` up to `N` completions, and returns how many.
    pub fn poll<const N: usize>(&self, mut each: impl FnMut(&ibv_wc)) -> usize {
        let mut entries = [mem::MaybeUninit::<ibv_wc>::uninit(); N];
        // SAFETY: it fills at most `N` entries, and says how many.
        unsafe {
            let count = self
                .device
                .ops
                .poll_cq
                .map_or(0, |poll| poll(self.cq.raw, N as c_int, entries.as_mut_ptr().cast()));
            entries[..count.max(0) as usize].iter().map(|entry| each(entry.assume_init_ref())).count()
        }
    }

    /// Has the next completion make the descriptor readable.
    pub fn arm(&self) -> bool {
        // SAFETY: it is live.
        self.device.ops.req_notify_cq.is_some_and(|notify| unsafe { notify(self.cq.raw, 0) } == 0)
    }

    pub fn clear_descriptor(&self) {
        let (verbs, mut cq, mut context) = (self.device.verbs, ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live, and serves only this queue.
        unsafe {
            while self
                .channel
                .as_ref()
                .is_some_and(|it| (verbs.ibv_get_cq_event)(it.raw, &mut cq, &mut context) == 0)
            {
                (verbs.ibv_ack_cq_events)(cq, 1);
            }
        }
    }
}

/// It owns the buffers that are posted to it, each under the number that its completion will give.
pub struct Srq {
    srq: Owned<ibv_srq>,
    posted: Slab<Buffer>,
    device: Arc<Device>,
}

impl Srq {
    pub fn new(device: &Arc<Device>, capacity: usize) -> io::Result<Srq> {
        let attr = ibv_srq_attr { max_wr: capacity as u32, max_sge: 1, srq_limit: 0 };
        let mut wanted = ibv_srq_init_attr { srq_context: ptr::null_mut(), attr };
        let verbs = device.verbs;
        // SAFETY: the domain is live.
        let srq = unsafe {
            Owned::new(
                "ibv_create_srq",
                (verbs.ibv_create_srq)(device.pd.raw, &mut wanted),
                verbs.ibv_destroy_srq,
            )
        }?;
        Ok(Srq { srq, posted: Slab::new(), device: device.clone() })
    }

    pub fn post(&mut self, buffer: Buffer) -> io::Result<()> {
        let mut segment = segment(buffer.span().as_span(), buffer.key() as u32);
        let number = self.posted.insert(buffer);
        let mut request =
            ibv_recv_wr { wr_id: number as u64, next: ptr::null_mut(), sg_list: &mut segment, num_sge: 1 };
        let post = self.device.ops.post_srq_recv.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the buffer is kept until its completion, or until the queue is gone.
        check("ibv_post_srq_recv", unsafe { post(self.srq.raw, &mut request, &mut ptr::null_mut()) })
    }

    pub fn take(&mut self, number: u64) -> Option<Buffer> {
        self.posted.try_remove(number as usize)
    }
}

fn segment(bytes: Span<'_>, lkey: u32) -> ibv_sge {
    ibv_sge { addr: bytes.as_ptr().addr() as u64, length: bytes.len() as u32, lkey }
}

/// How to reach a port, as it goes in an offer.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Location {
    pub gid: [u8; 16],
    pub lid: u16,
    pub mtu: u8,
    pub infiniband: u8,
}

/// The way from one of our ports to a peer's.
#[derive(Clone)]
pub struct Route {
    pub port: Port,
    pub to: Location,
}

/// What a queue pair is for.
#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    Packets {
        srq: &'a Srq,
        depth: u32,
    },
    /// The peer reads through it.
    Lending,
    Reading,
}

pub struct Qp {
    qp: Owned<ibv_qp>,
    cq: Arc<Cq>,
    inline_max: usize,
    /// The adapter waits 4.096 µs times two to this power for each of its seven tries.
    patience: u8,
}

impl Qp {
    /// One for packets must be dropped before its receive queue.
    pub fn new(cq: &Arc<Cq>, port: &Port, purpose: Purpose<'_>) -> io::Result<Qp> {
        let (srq, depth, inline, access, patience) = match purpose {
            // Half a minute in all, so that a congested network is no sooner given up than a silent one.
            Purpose::Packets { srq, depth } => (srq.srq.raw, depth, INLINE_WANTED, 0, 20),
            Purpose::Lending => (ptr::null_mut(), 2, 0, IBV_ACCESS_REMOTE_READ, 14),
            // Its endpoint does nothing else while a read is open, so a silent host gets half a second.
            Purpose::Reading => (ptr::null_mut(), 2, 0, 0, 14),
        };
        let verbs = cq.device.verbs;
        // SAFETY: the domain and the queues are live, and zero is a valid value of every attribute.
        unsafe {
            let create = |max_inline_data| {
                let max_recv_wr = srq.is_null().into();
                let cap = ibv_qp_cap {
                    max_send_wr: depth,
                    max_recv_wr,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data,
                };
                let mut attr = ibv_qp_init_attr {
                    send_cq: cq.cq.raw,
                    recv_cq: cq.cq.raw,
                    srq,
                    cap,
                    qp_type: IBV_QPT_RC,
                    ..mem::zeroed()
                };
                let qp = Owned::new(
                    "ibv_create_qp",
                    (verbs.ibv_create_qp)(cq.device.pd.raw, &mut attr),
                    verbs.ibv_destroy_qp,
                );
                qp.map(|qp| Qp {
                    qp,
                    cq: cq.clone(),
                    inline_max: attr.cap.max_inline_data.min(max_inline_data) as usize,
                    patience,
                })
            };
            // The only way to learn what a device takes inline is to ask for it.
            let qp = create(inline).or_else(|_| create(inline.min(96))).or_else(|_| create(0))?;
            let attr = ibv_qp_attr {
                qp_state: IBV_QPS_INIT,
                port_num: port.number,
                qp_access_flags: access,
                ..mem::zeroed()
            };
            qp.modify(attr, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS).map(|()| qp)
        }
    }

    fn modify(&self, mut attr: ibv_qp_attr, mask: c_int) -> io::Result<()> {
        // SAFETY: it is live.
        check("ibv_modify_qp", unsafe {
            (self.cq.device.verbs.ibv_modify_qp)(self.qp.raw, &mut attr, mask | IBV_QP_STATE)
        })
    }

    pub fn number(&self) -> u32 {
        // SAFETY: it is live.
        unsafe { (*self.qp.raw).qp_num }
    }

    pub fn connect(&self, Route { port, to }: &Route, their_number: u32) -> io::Result<()> {
        // SAFETY: zero is a valid value of every attribute.
        let mut attr: ibv_qp_attr = unsafe { mem::zeroed() };
        let same_subnet = port.infiniband && port.gid.octets()[..8] == to.gid[..8];
        let path = &mut attr.ah_attr;
        (path.port_num, path.dlid, path.is_global) = (port.number, to.lid, (!same_subnet).into());
        (path.grh.dgid, path.grh.sgid_index, path.grh.hop_limit) =
            (zerocopy::transmute!(to.gid), port.gid_index, 64);
        (attr.qp_state, attr.path_mtu, attr.dest_qp_num) = (IBV_QPS_RTR, to.mtu.into(), their_number);
        (attr.max_dest_rd_atomic, attr.max_rd_atomic, attr.min_rnr_timer) = (1, 1, 12);
        let peer = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        self.modify(attr, peer | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)?;
        // Seven retries would mean for ever.
        (attr.qp_state, attr.timeout, attr.retry_cnt, attr.rnr_retry) = (IBV_QPS_RTS, self.patience, 6, 6);
        self.modify(
            attr,
            IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
        )
    }

    /// # Safety
    /// The memory that the requests name may be used by the adapter until each is done.
    unsafe fn post(&self, first: *mut ibv_send_wr) -> io::Result<()> {
        let post = self.cq.device.ops.post_send.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the queue pair is live, and our caller keeps the requests' memory until each is done.
        check("ibv_post_send", unsafe { post(self.qp.raw, first, &mut ptr::null_mut()) })
    }

    /// Posts packets in one call. `label` gives each one's id, and whether it is signalled.
    pub fn send(
        &self,
        packets: &[(Buffer, usize)],
        mut label: impl FnMut() -> (u64, bool),
    ) -> io::Result<()> {
        let mut work: SmallVec<[(ibv_send_wr, ibv_sge); 4]> = SmallVec::with_capacity(packets.len());
        for (buffer, len) in packets {
            let (wr_id, signalled) = label();
            let send_flags = u32::from(signalled) * IBV_SEND_SIGNALED
                + u32::from(*len <= self.inline_max) * IBV_SEND_INLINE;
            // SAFETY: zero is a valid value of every field.
            let request = ibv_send_wr {
                wr_id,
                num_sge: 1,
                opcode: IBV_WR_SEND,
                send_flags,
                ..unsafe { mem::zeroed() }
            };
            work.push((request, segment(buffer.span().as_span().take(*len), buffer.key() as u32)));
        }
        let first = work.iter_mut().rev().fold(ptr::null_mut(), |next, (request, segment)| {
            (request.next, request.sg_list) = (next, segment);
            ptr::from_mut(request)
        });
        // SAFETY: the adapter only reads the buffers, whose registration it checks each time.
        unsafe { self.post(first) }
    }

    /// Reads the peer's memory into `place`, on a queue pair that has nothing else open. If that fails, or
    /// `give_up` says so, the queue pair is destroyed, which ends the adapter's part in the read.
    pub fn read(
        self,
        (place, mr): (SpanMut<'_>, &Mr),
        (address, key): (u64, u32),
        mut give_up: impl FnMut() -> bool,
    ) -> io::Result<Qp> {
        let mut local = segment(place.as_span(), mr.keys().0);
        // SAFETY: zero is a valid value of every field.
        let mut request = ibv_send_wr { send_flags: IBV_SEND_SIGNALED, ..unsafe { mem::zeroed() } };
        (request.opcode, request.sg_list, request.num_sge) = (IBV_WR_RDMA_READ, &mut local, 1);
        (request.wr.remote_addr, request.wr.rkey) = (address, key);
        // A read that was given up may have left its completion.
        while self.cq.poll::<1>(|_| {}) > 0 {}
        // SAFETY: this returns only when the request is done or the queue pair is gone.
        unsafe { self.post(&mut request) }?;
        let mut status = None;
        while self.cq.poll::<1>(|completion| status = Some(completion.status)) == 0 && !give_up() {}
        match status {
            Some(IBV_WC_SUCCESS) => Ok(self),
            Some(status) => Err(io::Error::other(self.cq.device.describe(status))),
            None => Err(io::ErrorKind::TimedOut.into()),
        }
    }
}
