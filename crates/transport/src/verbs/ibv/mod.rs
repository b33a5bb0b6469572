//! A real adapter, through libibverbs, which is loaded on first use.

mod device;
mod queues;
mod regions;

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use ripstop_abi::verbs::*;
use ripstop_engine::{Registrar, Target};
use ripstop_memory::{Span, SpanMut};
use ripstop_os::process::fork_count;
use ripstop_os::process::mappings::Mappings;

use self::device::{Device, Mr, Mw};
use self::queues::{Channel, Cq, Qp, Srq, attributes, request, segment};
use self::regions::Regions;
use super::discovery::Port;
use super::hca::{Access, Completion, Features, Hca, Local, Location, Opcode, Purpose};
use crate::packet::Buffer;

/// The adapter waits 4.096 µs times two to this power, about a second, for each of its tries.
const PATIENCE: u8 = 18;
/// Seven would mean for ever.
const RETRIES: u8 = 6;
/// Enough reads under way to hide a round trip, and what most adapters allow.
const READS_MAX: i32 = 16;

/// How a site's network is to treat our packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Quality {
    /// RoCE's byte of DSCP and ECN, by which a lossless class is chosen.
    pub traffic_class: u8,
    /// From 0 to 15.
    pub service_level: u8,
    /// The key of a partition, if not the first in the port's table.
    pub partition: Option<u16>,
}

/// See the module.
pub struct Ibv {
    channel: Arc<Channel>,
    regions: Regions,
    port: Port,
    location: Location,
    features: Features,
    quality: Quality,
    partition_index: u16,
    /// Made for the first long transfer, if the system allows it.
    mappings: Option<Option<Mappings>>,
}

/// What registers regions with a port's device, for all the endpoints that use it.
pub fn open_registrar(port: &Port) -> io::Result<Arc<dyn Registrar>> {
    Ok(Arc::new(Regions(Device::open(&port.device)?)))
}

impl Ibv {
    /// Opens the port's device, unless the process has already.
    pub fn open(port: Port, quality: Quality) -> io::Result<Self> {
        let device = Device::open(&port.device)?;
        let (limits, state) = (&device.limits, device.port(port.number)?);
        let problem =
            |what: &str| io::Error::other(format!("port {} of {} {what}", port.number, port.device));
        if state.state != IBV_PORT_ACTIVE {
            return Err(problem("is down"));
        }
        let partition_index = match quality.partition {
            None => 0,
            Some(key) => (device.partition_index(port.number, state.pkey_tbl_len, key)).ok_or_else(|| {
                problem(&format!("is not in partition {key:#06x} (RIPSTOP_VERBS_PARTITION)"))
            })?,
        };
        let features = Features {
            shared_receives: if limits.max_srq > 0 { limits.max_srq_wr as usize } else { 0 },
            completions: limits.max_cqe as usize,
            windows: limits.device_cap_flags & IBV_DEVICE_MEM_WINDOW_TYPE_2B != 0,
            reads: limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom).clamp(0, READS_MAX) as u8,
            on_demand: device.pages_on_demand(),
            survives_fork: device.survives_fork,
            message_max: state.max_msg_sz as usize,
            lockable: device.lockable,
        };
        let (gid, mtu, infiniband) = (port.gid.octets(), state.active_mtu as u8, port.infiniband.into());
        let regions = Regions(device.clone());
        let (channel, location) =
            (Arc::new(Channel::new(device)?), Location { gid, lid: state.lid, mtu, infiniband });
        Ok(Ibv { channel, regions, port, location, features, quality, partition_index, mappings: None })
    }

    fn device(&self) -> &Arc<Device> {
        &self.channel.device
    }

    /// Nothing here reads a byte before a completion says that it has come, so their order does not matter.
    fn flags(&self, access: Access) -> u32 {
        IBV_ACCESS_RELAXED_ORDERING
            | match access {
                Access::Read => 0,
                Access::Write => {
                    IBV_ACCESS_LOCAL_WRITE | (u32::from(self.features.windows) * IBV_ACCESS_MW_BIND)
                }
                Access::RemoteWrite => IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE,
            }
    }
}

impl Hca for Ibv {
    type Cq = Arc<Cq>;
    type Srq = Arc<Srq>;
    type Qp = Qp;
    type Mr = Mr;
    type Mw = Mw;

    fn features(&self) -> Features {
        self.features
    }

    fn location(&self) -> Location {
        self.location
    }

    fn now(&self) -> Instant {
        Instant::now()
    }

    fn create_cq(&self, entries: usize) -> io::Result<Arc<Cq>> {
        Cq::new(&self.channel, entries).map(Arc::new)
    }

    fn resize_cq(&self, cq: &Arc<Cq>, entries: usize) -> io::Result<()> {
        cq.resize(entries)
    }

    #[inline(always)]
    fn poll_cq(&self, cq: &Arc<Cq>, mut each: impl FnMut(Completion)) {
        cq.poll(
            #[inline(always)]
            |it| {
                let outcome =
                    if it.status == IBV_WC_SUCCESS { Ok(it.byte_len as usize) } else { Err(it.status) };
                each(Completion { id: it.wr_id, qp: it.qp_num, outcome })
            },
        );
    }

    fn arm_cq(&self, cq: &Arc<Cq>) -> bool {
        cq.arm()
    }

    fn create_srq(&self, capacity: usize) -> io::Result<Arc<Srq>> {
        Srq::new(self.device(), capacity).map(Arc::new)
    }

    #[inline(always)]
    fn post_srq_receive(&self, srq: &Arc<Srq>, id: u64, buffer: &Buffer) -> io::Result<()> {
        srq.post(id, buffer)
    }

    fn create_qp(&self, cq: &Arc<Cq>, purpose: Purpose<'_, Self>, depth: usize) -> io::Result<Qp> {
        let depth = depth as u32;
        let (qp, qp_access_flags) = match purpose {
            Purpose::Packets(srq) => (Qp::new(cq, srq, [depth; 2], true)?, 0),
            Purpose::Writing => (Qp::new(cq, None, [depth, 1], false)?, 0),
            Purpose::Landing => (Qp::new(cq, None, [depth, 1], false)?, IBV_ACCESS_REMOTE_WRITE),
            Purpose::Initiator => (Qp::new(cq, None, [depth, 1], true)?, 0),
            Purpose::Target => {
                (Qp::new(cq, None, [depth, 1], false)?, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)
            }
        };
        let (port_num, pkey_index) = (self.port.number, self.partition_index);
        let attr = ibv_qp_attr { port_num, pkey_index, qp_access_flags, ..attributes(IBV_QPS_INIT) };
        qp.modify(attr, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS).map(|()| qp)
    }

    fn number(qp: &Qp) -> u32 {
        qp.number()
    }

    fn connect(&self, qp: &Qp, to: Location, their_number: u32, reads: u8) -> io::Result<()> {
        let (port, mut attr) = (&self.port, attributes(IBV_QPS_RTR));
        let same_subnet = port.infiniband && port.gid.octets()[..8] == to.gid[..8];
        let path = &mut attr.ah_attr;
        (path.port_num, path.dlid, path.is_global) = (port.number, to.lid, (!same_subnet).into());
        (path.grh.dgid, path.grh.sgid_index, path.grh.hop_limit) =
            (zerocopy::transmute!(to.gid), port.gid_index, 64);
        (path.sl, path.grh.traffic_class) = (self.quality.service_level, self.quality.traffic_class);
        (attr.path_mtu, attr.dest_qp_num) = (to.mtu.into(), their_number);
        (attr.max_dest_rd_atomic, attr.max_rd_atomic, attr.min_rnr_timer) = (reads, reads, 12);
        let peer = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        qp.modify(attr, peer | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)?;
        (attr.qp_state, attr.timeout, attr.retry_cnt, attr.rnr_retry) =
            (IBV_QPS_RTS, PATIENCE, RETRIES, RETRIES);
        qp.modify(
            attr,
            IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
        )
    }

    fn fail(&self, qp: &Qp) {
        // If even this fails, so has the device.
        let _ = qp.modify(attributes(IBV_QPS_ERR), 0);
    }

    fn is_drained(&self, qp: &Qp) -> bool {
        qp.is_drained()
    }

    fn next_packet(&self, qp: &Qp) -> Option<u32> {
        qp.next_packet()
    }

    fn post_receive(&self, qp: &Qp, id: u64, buffer: &Buffer) -> io::Result<()> {
        qp.post_receive(id, buffer)
    }

    #[inline(always)]
    fn post_sends(
        &self,
        qp: &Qp,
        packets: &[(Buffer, usize)],
        label: impl FnMut() -> (u64, bool),
    ) -> io::Result<()> {
        qp.send(packets, label)
    }

    fn post_rdma(
        &self,
        qp: &Qp,
        id: u64,
        opcode: Opcode,
        local: Local<'_, Self>,
        target: Target,
    ) -> io::Result<()> {
        let mut local = match local {
            Local::Lent(bytes, mr) => segment(bytes, mr.keys().0),
            Local::Buffer(buffer, len) => segment(buffer.span().as_span().take(len), buffer.key() as u32),
        };
        let mut work = match opcode {
            Opcode::Read => request(IBV_WR_RDMA_READ, id, IBV_SEND_SIGNALED),
            Opcode::Write => {
                request(IBV_WR_RDMA_WRITE, id, IBV_SEND_SIGNALED | qp.inline_flag(local.length as usize))
            }
        };
        (work.sg_list, work.num_sge, work.wr.remote_addr, work.wr.rkey) =
            (&mut local, 1, target.address, target.key);
        // SAFETY: it points only to `local`.
        unsafe { qp.post(&mut work) }
    }

    fn post_bind(&self, qp: &Qp, mw: &mut Mw, (place, mr): (SpanMut<'_>, &Mr)) -> io::Result<u32> {
        let rkey = mw.key() & !0xff | mw.key().wrapping_add(1) & 0xff;
        let (addr, length) = (place.as_ptr().addr() as u64, place.len() as u64);
        let bind_info =
            ibv_mw_bind_info { mr: mr.mr.raw, addr, length, mw_access_flags: IBV_ACCESS_REMOTE_WRITE };
        let bind_mw = wr_bind_mw { mw: mw.mw.raw, rkey, bind_info };
        // SAFETY: it points only to the window and the registration, which are borrowed.
        unsafe { qp.post(&mut ibv_send_wr { bind_mw, ..request(IBV_WR_BIND_MW, 0, IBV_SEND_SIGNALED) }) }?;
        mw.set_key(rkey);
        Ok(rkey)
    }

    fn post_invalidate(&self, qp: &Qp, mw: &Mw) -> io::Result<()> {
        // SAFETY: it has no pointers.
        unsafe {
            qp.post(&mut ibv_send_wr {
                invalidate_rkey: mw.key(),
                ..request(IBV_WR_LOCAL_INV, 0, IBV_SEND_SIGNALED)
            })
        }
    }

    fn register(&self, memory: Span<'_>, access: Access) -> io::Result<Mr> {
        Mr::new(self.device(), memory, self.flags(access), None)
    }

    fn register_on_demand(&self, memory: Span<'_>) -> io::Result<Mr> {
        Mr::new(self.device(), memory, self.flags(Access::Write) | IBV_ACCESS_ON_DEMAND, None)
    }

    fn prefetch(&self, mr: &Mr, bytes: Span<'_>, access: Access) -> io::Result<()> {
        let advice = if access == Access::Read {
            IBV_ADVISE_MR_ADVICE_PREFETCH
        } else {
            IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE
        };
        self.device().prefetch(segment(bytes, mr.keys().0), advice)
    }

    fn registrar(&self) -> &dyn Registrar {
        &self.regions
    }

    fn keys(mr: &Mr) -> (u32, u32) {
        mr.keys()
    }

    fn create_mw(&self) -> io::Result<Mw> {
        Mw::new(self.device())
    }

    fn watch(&mut self, range: Option<Range<usize>>, changed: impl FnMut(Range<usize>)) -> bool {
        match (self.mappings.get_or_insert_with(Mappings::new), range) {
            (Some(mappings), Some(range)) => return mappings.watch(range, changed),
            (Some(mappings), None) => mappings.catch_up(changed),
            (None, _) => {}
        }
        false
    }

    fn forks(&self) -> u32 {
        if self.device().survives_fork { 0 } else { fork_count() }
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.channel.descriptor(), self.device().events()]
    }

    fn on_ready(&self) {
        self.channel.clear();
        self.device().take_events();
    }

    fn has_failed(&self) -> bool {
        self.device().has_failed()
    }

    fn describe(&self, status: i32) -> String {
        self.device().describe(status)
    }
}
