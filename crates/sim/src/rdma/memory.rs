//! Which memory an adapter may touch, and the checks that it touches no other.

use std::ops::Range;

use ripstop_engine::Target;
use ripstop_memory::SpanMut;
use ripstop_transport::verbs::Access;

use super::objects::{Mr, Place};
use super::wire::Fabric;
use crate::arena::{Arena, POISON};

impl Fabric {
    /// Part of our end of a read or a write.
    pub(super) fn local<'a>(&self, place: &'a Place, part: Range<usize>, arena: &Arena) -> SpanMut<'a> {
        match place {
            Place::Buffer(buffer) => buffer.span().skip(part.start).take(part.len()),
            Place::Lent { mr, address } => {
                let mr = self.mrs.get(mr).expect("a registration ended under a transfer");
                assert!(!mr.is_stale, "a transfer used pages that had been replaced");
                arena.live(address + part.start..address + part.end)
            }
        }
    }

    /// Where an access by this queue pair's peer starts in memory, if all of it is allowed.
    pub(super) fn permit(&self, number: u32, target: Target, len: usize, writes: bool) -> Option<usize> {
        let qp = self.qps.get(&number).filter(|qp| qp.permits[usize::from(writes)])?;
        let mut bindings = self.windows.values().filter_map(|window| window.binding.as_ref());
        let (mr, range, first) = match bindings.find(|binding| binding.key == target.key) {
            Some(it) => {
                (it.qp == number && writes).then(|| (&self.mrs[&it.mr], &it.range, it.range.start as u64))?
            }
            None => {
                let mr = self.mrs.get(&target.key).filter(|mr| mr.host == qp.host)?;
                let own = (mr.range.start as u64, [false, mr.access == Access::RemoteWrite]);
                let (first, permits) = mr.region.unwrap_or(own);
                permits[usize::from(writes)].then_some((mr, &mr.range, first))?
            }
        };
        let offset = target.address.checked_sub(first)? as usize;
        assert!(!mr.is_stale, "a peer reached pages that had been replaced");
        (offset.checked_add(len)? <= range.len()).then_some(range.start + offset)
    }

    /// A write has landed whole in a region, whose program then changes it, as one that waits for a flag would. So it
    /// must not land again. Timed runs use their memory over and over.
    pub(super) fn consume(&mut self, address: usize, arena: &Arena) {
        self.count("write of a region by an adapter");
        if !self.manner.is_timed {
            arena.live(address..address + 1).copy_from([POISON].as_slice().into());
            self.consumed.push(address);
        }
    }

    /// No peer may so much as have a key to memory that has been given back.
    pub(super) fn check_memory(&self, arena: &Arena) {
        let bound = self.windows.values().filter_map(|window| Some(&window.binding.as_ref()?.range));
        let open = self.mrs.values().filter(|mr| mr.access == Access::RemoteWrite || mr.region.is_some());
        bound.chain(open.map(|mr| &mr.range)).for_each(|range| _ = arena.live(range.clone()));
        assert!(self.consumed.iter().all(|&address| arena.byte(address) == POISON), "a write landed twice");
    }

    /// The process has new pages at these addresses, as after `free` and `malloc`.
    pub fn replace_pages(&mut self, host: usize, range: Range<usize>) {
        let overlaps =
            |mr: &&mut Mr| mr.host == host && mr.range.start < range.end && range.start < mr.range.end;
        self.mrs.values_mut().filter(overlaps).for_each(|mr| mr.is_stale = true);
        self.nics[host].changes.push(range);
    }

    /// Once a host has no link, and has polled.
    pub fn check_freed(&self, host: usize, arena: &Arena) {
        assert!(self.qps.values().all(|qp| qp.host != host), "a queue pair was left behind");
        assert!(self.windows.values().all(|window| window.host != host), "a window was left behind");
        assert!(
            self.mrs.values().all(|mr| mr.host != host || mr.region.is_some() || !arena.has(mr.range.start)),
            "memory was left pinned"
        );
        assert!(
            self.srqs.values().all(|srq| srq.host != host || srq.taken == 0),
            "receive buffers were lost"
        );
    }
}
