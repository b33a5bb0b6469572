//! Completion queues, the shared receive queue, and queue pairs.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::{io, mem, ptr};

use ripstop_abi::verbs::*;
use ripstop_memory::Span;
use ripstop_os::process::lock;
use smallvec::SmallVec;

use super::device::{Device, Owned, check};
use crate::packet::Buffer;

/// A heading and a record of two lines, which is what current adapters take inline cheaply.
const INLINE_WANTED: u32 = 160;
const POLL_MAX: usize = 32;

/// Becomes readable with a completion in any of its queues that has been armed.
pub struct Channel {
    channel: Owned<ibv_comp_channel>,
    pub device: Arc<Device>,
}

impl Channel {
    pub fn new(device: Arc<Device>) -> io::Result<Self> {
        let verbs = device.verbs;
        // SAFETY: the context is live.
        let channel = unsafe {
            let raw = (verbs.ibv_create_comp_channel)(device.context.raw);
            Owned::new("ibv_create_comp_channel", raw, verbs.ibv_destroy_comp_channel)
        }?;
        let channel = Channel { channel, device };
        rustix::io::ioctl_fionbio(channel.descriptor(), true)?;
        Ok(channel)
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps it open.
        unsafe { BorrowedFd::borrow_raw((*self.channel.raw).fd) }
    }

    pub fn clear(&self) {
        let (verbs, mut cq, mut context) = (self.device.verbs, ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live, and a queue is not destroyed while it has an event to acknowledge.
        unsafe {
            while (verbs.ibv_get_cq_event)(self.channel.raw, &mut cq, &mut context) == 0 {
                (verbs.ibv_ack_cq_events)(cq, 1);
            }
        }
    }
}

pub struct Cq {
    cq: Owned<ibv_cq>,
    channel: Arc<Channel>,
}

impl Cq {
    pub fn new(channel: &Arc<Channel>, entries: usize) -> io::Result<Cq> {
        let Device { verbs, context, .. } = &*channel.device;
        // SAFETY: the context is live, and the channel outlives the queue.
        let cq = unsafe {
            let raw =
                (verbs.ibv_create_cq)(context.raw, entries as c_int, ptr::null_mut(), channel.channel.raw, 0);
            Owned::new("ibv_create_cq", raw, verbs.ibv_destroy_cq)
        }?;
        Ok(Cq { cq, channel: channel.clone() })
    }

    fn device(&self) -> &Device {
        &self.channel.device
    }

    pub fn resize(&self, entries: usize) -> io::Result<()> {
        // SAFETY: it is live.
        check("ibv_resize_cq", unsafe { (self.device().verbs.ibv_resize_cq)(self.cq.raw, entries as c_int) })
    }

    #[inline(always)]
    pub fn poll(&self, mut each: impl FnMut(&ibv_wc)) {
        let Some(poll) = self.device().ops.poll_cq else { return };
        let (mut entries, mut count) = ([mem::MaybeUninit::<ibv_wc>::uninit(); POLL_MAX], POLL_MAX);
        while count == POLL_MAX {
            // SAFETY: it fills at most so many entries, and says how many.
            unsafe {
                count = poll(self.cq.raw, POLL_MAX as c_int, entries.as_mut_ptr().cast()).max(0) as usize;
                for entry in &entries[..count] {
                    each(entry.assume_init_ref());
                }
            }
        }
    }

    pub fn arm(&self) -> bool {
        // SAFETY: it is live.
        self.device().ops.req_notify_cq.is_some_and(|notify| unsafe { notify(self.cq.raw, 0) } == 0)
    }
}

pub struct Srq {
    srq: Owned<ibv_srq>,
    device: Arc<Device>,
}

impl Srq {
    pub fn new(device: &Arc<Device>, capacity: usize) -> io::Result<Srq> {
        let attr = ibv_srq_attr { max_wr: capacity as u32, max_sge: 1, srq_limit: 0 };
        let (verbs, mut wanted) = (device.verbs, ibv_srq_init_attr { srq_context: ptr::null_mut(), attr });
        // SAFETY: the domain is live.
        let srq = unsafe {
            Owned::new(
                "ibv_create_srq",
                (verbs.ibv_create_srq)(device.pd.raw, &mut wanted),
                verbs.ibv_destroy_srq,
            )
        }?;
        Ok(Srq { srq, device: device.clone() })
    }

    #[inline(always)]
    pub fn post(&self, id: u64, buffer: &Buffer) -> io::Result<()> {
        post_receive(self.device.ops.post_srq_recv, &self.srq, id, buffer)
    }
}

type PostReceive<T> = unsafe extern "C" fn(*mut T, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int;

#[inline(always)]
fn post_receive<T>(
    post: Option<PostReceive<T>>,
    queue: &Owned<T>,
    wr_id: u64,
    buffer: &Buffer,
) -> io::Result<()> {
    let mut segment = segment(buffer.span().as_span(), buffer.key() as u32);
    let mut request = ibv_recv_wr { wr_id, next: ptr::null_mut(), sg_list: &mut segment, num_sge: 1 };
    let post = post.ok_or(io::ErrorKind::Unsupported)?;
    // SAFETY: the queue is live, and the adapter checks the buffer's registration, which ends before its pages do.
    check("ibv_post_recv", unsafe { post(queue.raw, &mut request, &mut ptr::null_mut()) })
}

pub fn segment(bytes: Span<'_>, lkey: u32) -> ibv_sge {
    ibv_sge { addr: bytes.as_ptr().addr() as u64, length: bytes.len() as u32, lkey }
}

pub fn request(opcode: u32, wr_id: u64, send_flags: u32) -> ibv_send_wr {
    // SAFETY: zero is a valid value of every field.
    ibv_send_wr { opcode, wr_id, send_flags, ..unsafe { mem::zeroed() } }
}

pub fn attributes(qp_state: c_int) -> ibv_qp_attr {
    // SAFETY: zero is a valid value of every attribute.
    ibv_qp_attr { qp_state, ..unsafe { mem::zeroed() } }
}

pub struct Qp {
    /// It is taken only to be dropped.
    qp: Option<Owned<ibv_qp>>,
    inline_max: usize,
    cq: Arc<Cq>,
    _srq: Option<Arc<Srq>>,
}

impl Qp {
    /// It has a queue of so many `receives` of its own, unless it shares one.
    pub fn new(
        cq: &Arc<Cq>,
        srq: Option<&Arc<Srq>>,
        [sends, receives]: [u32; 2],
        inline: bool,
    ) -> io::Result<Qp> {
        let Device { verbs, pd, .. } = cq.device();
        let create = |max_inline_data| {
            let max_recv_wr = if srq.is_some() { 0 } else { receives };
            let mut attr = ibv_qp_init_attr {
                qp_context: ptr::null_mut(),
                send_cq: cq.cq.raw,
                recv_cq: cq.cq.raw,
                srq: srq.map_or(ptr::null_mut(), |srq| srq.srq.raw),
                cap: ibv_qp_cap {
                    max_send_wr: sends,
                    max_recv_wr,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data,
                },
                qp_type: IBV_QPT_RC,
                sq_sig_all: 0,
            };
            // SAFETY: the domain is live, and the queue pair keeps its queues.
            let qp = unsafe {
                Owned::new("ibv_create_qp", (verbs.ibv_create_qp)(pd.raw, &mut attr), verbs.ibv_destroy_qp)
            }?;
            let inline_max = attr.cap.max_inline_data.min(max_inline_data) as usize;
            Ok(Qp { qp: Some(qp), inline_max, cq: cq.clone(), _srq: srq.cloned() })
        };
        // The only way to learn what a device takes inline is to ask for it.
        let wanted = [INLINE_WANTED, 96].into_iter().filter(|_| inline);
        wanted.map(create).find(io::Result::is_ok).unwrap_or_else(|| create(0))
    }

    fn owned(&self) -> &Owned<ibv_qp> {
        self.qp.as_ref().expect("it has not been dropped")
    }

    pub fn modify(&self, mut attr: ibv_qp_attr, mask: c_int) -> io::Result<()> {
        let modify = self.cq.device().verbs.ibv_modify_qp;
        // SAFETY: it is live.
        check("ibv_modify_qp", unsafe { modify(self.owned().raw, &mut attr, mask | IBV_QP_STATE) })
    }

    pub fn number(&self) -> u32 {
        // SAFETY: it is live.
        unsafe { (*self.owned().raw).qp_num }
    }

    pub fn next_packet(&self) -> Option<u32> {
        let (query, mut attr) = (self.cq.device().verbs.ibv_query_qp, attributes(0));
        // SAFETY: it is live, and zero is a valid value of every attribute.
        let outcome = unsafe { query(self.owned().raw, &mut attr, IBV_QP_RQ_PSN, &mut mem::zeroed()) };
        (outcome == 0).then_some(attr.rq_psn)
    }

    /// The flag for a send or a write of this length.
    pub fn inline_flag(&self, len: usize) -> u32 {
        u32::from(len <= self.inline_max) * IBV_SEND_INLINE
    }

    pub fn is_drained(&self) -> bool {
        lock(&self.cq.device().drained).contains(&self.owned().raw.addr())
    }

    pub fn post_receive(&self, id: u64, buffer: &Buffer) -> io::Result<()> {
        post_receive(self.cq.device().ops.post_recv, self.owned(), id, buffer)
    }

    /// # Safety
    /// The request's pointers, and those of the requests that it leads to, must be null or live.
    #[inline(always)]
    pub unsafe fn post(&self, first: *mut ibv_send_wr) -> io::Result<()> {
        let post = self.cq.device().ops.post_send.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the queue pair is live, and our caller answers for the requests.
        check("ibv_post_send", unsafe { post(self.owned().raw, first, &mut ptr::null_mut()) })
    }

    #[inline(always)]
    fn describe(
        &self,
        (buffer, len): &(Buffer, usize),
        (id, signalled): (u64, bool),
    ) -> (ibv_send_wr, ibv_sge) {
        let flags = u32::from(signalled) * IBV_SEND_SIGNALED + self.inline_flag(*len);
        (request(IBV_WR_SEND, id, flags), segment(buffer.span().as_span().take(*len), buffer.key() as u32))
    }

    #[inline(always)]
    pub fn send(
        &self,
        packets: &[(Buffer, usize)],
        mut label: impl FnMut() -> (u64, bool),
    ) -> io::Result<()> {
        let [only] = packets else { return self.send_chain(packets, label) };
        let (mut request, mut segment) = self.describe(only, label());
        (request.sg_list, request.num_sge) = (&mut segment, 1);
        // SAFETY: it points only to `segment`, and that to a buffer that is borrowed.
        unsafe { self.post(&mut request) }
    }

    #[inline(never)]
    fn send_chain(
        &self,
        packets: &[(Buffer, usize)],
        mut label: impl FnMut() -> (u64, bool),
    ) -> io::Result<()> {
        let mut work: SmallVec<[_; 4]> =
            packets.iter().map(|packet| self.describe(packet, label())).collect();
        let first = work.iter_mut().rev().fold(ptr::null_mut(), |next, (request, segment)| {
            (request.next, request.sg_list, request.num_sge) = (next, segment, 1);
            ptr::from_mut(request)
        });
        // SAFETY: the requests point only into `work`, and to buffers that are borrowed.
        unsafe { self.post(first) }
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        let Some(qp) = self.qp.take().filter(|qp| !qp.is_inherited()) else { return };
        let address = qp.raw.addr();
        drop(qp);
        lock(&self.cq.device().drained).retain(|&other| other != address);
    }
}
