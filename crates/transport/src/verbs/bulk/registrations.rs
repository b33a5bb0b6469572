//! Registrations of the caller's memory, which are kept for reuse only while the kernel would tell us of new pages, or
//! else the adapter.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use ripstop_memory::Span;

use crate::packet::Work;
use crate::verbs::hca::{Access, Hca};

/// What an endpoint keeps pinned beyond its transfers.
const KEPT_MAX: usize = 256;
const KEPT_BYTES_MAX: usize = 256 << 20;
/// The process's other endpoints and libraries need to pin memory too.
const LOCKABLE_SHARE: usize = 8;

pub(in crate::verbs) struct Registrations<H: Hca> {
    /// The last to be used comes last. All have [`Access::Write`].
    kept: Vec<Kept<H>>,
    /// Memory that was too short to register for one transfer, the latest first.
    seen: VecDeque<Range<usize>>,
    /// As of when they were made.
    forks: u32,
    /// How many have been made or prefetched, so that a caller can stop after one.
    pub made: u64,
    work: Arc<Work>,
}

struct Kept<H: Hca> {
    range: Range<usize>,
    mr: Arc<H::Mr>,
    is_on_demand: bool,
}

fn overlaps(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

impl<H: Hca> Registrations<H> {
    pub(super) fn new(work: Arc<Work>) -> Self {
        Registrations { kept: Vec::new(), seen: VecDeque::new(), forks: 0, made: 0, work }
    }

    pub fn clear(&mut self) {
        self.kept.clear();
    }

    /// Lets go of pages that the program has freed.
    #[inline]
    pub fn drop_stale(&mut self, hca: &mut H) {
        if !self.kept.is_empty() {
            self.watch(hca, None);
        }
    }

    #[inline(never)]
    fn watch(&mut self, hca: &mut H, range: Option<Range<usize>>) -> bool {
        if std::mem::replace(&mut self.forks, hca.forks()) != self.forks {
            self.clear();
        }
        hca.watch(range, |changed| {
            self.kept.retain(|kept| !overlaps(&kept.range, &changed));
            self.seen.retain(|seen| !overlaps(seen, &changed));
        })
    }

    /// One that covers the bytes. `None` means that they must be copied.
    pub fn get(
        &mut self,
        hca: &mut H,
        bytes: Span<'_>,
        access: Access,
        only_if_reused: bool,
    ) -> Option<Arc<H::Mr>> {
        // A remote key must end with its transfer.
        if access < Access::RemoteWrite
            && let Some(kept) = self.reuse(hca, bytes, access, only_if_reused)
        {
            let mr = kept.mr.clone();
            self.keep(kept, KEPT_BYTES_MAX.min(hca.features().lockable / LOCKABLE_SHARE));
            return Some(mr);
        }
        if only_if_reused {
            return None;
        }
        self.count();
        let made = self.insist(hca, bytes, access);
        made.inspect_err(|error| log::warn!("copying a long transfer: {error}")).ok().map(Arc::new)
    }

    /// Takes one out of those that are kept, or makes one that can be kept.
    fn reuse(
        &mut self,
        hca: &mut H,
        bytes: Span<'_>,
        access: Access,
        only_if_reused: bool,
    ) -> Option<Kept<H>> {
        let range = bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len();
        let is_on_demand = !self.watch(hca, Some(range.clone()));
        // A prefetch takes about as long as copying a short message.
        if is_on_demand && (only_if_reused || !hca.features().on_demand) {
            return None;
        }
        let covers = |kept: &Kept<H>| kept.range.start <= range.start && range.end <= kept.range.end;
        let kept = match self.kept.iter().rposition(covers) {
            Some(index) => self.kept.remove(index),
            None if only_if_reused && !self.sight(&range) => return None,
            None => {
                self.count();
                // Pages that are pinned only for reading may be left behind by the program's next write, with no notice.
                let mr = if is_on_demand {
                    hca.register_on_demand(bytes)
                } else {
                    hca.register(bytes, Access::Write)
                };
                Kept { range, mr: Arc::new(mr.ok()?), is_on_demand }
            }
        };
        self.made += u64::from(kept.is_on_demand);
        (!kept.is_on_demand || hca.prefetch(&kept.mr, bytes, access).is_ok()).then_some(kept)
    }

    /// Registers, and if that fails tries again without those that are kept, which may have used up the limit.
    pub fn insist(&mut self, hca: &H, bytes: Span<'_>, access: Access) -> io::Result<H::Mr> {
        hca.register(bytes, access).or_else(|error| {
            if std::mem::take(&mut self.kept).is_empty() { Err(error) } else { hca.register(bytes, access) }
        })
    }

    /// Returns whether it has been seen lately, with the same pages.
    fn sight(&mut self, range: &Range<usize>) -> bool {
        let is_known = self.seen.contains(range);
        if !is_known {
            self.seen.truncate(KEPT_MAX - 1);
            self.seen.push_front(range.clone());
        }
        is_known
    }

    fn count(&mut self) {
        self.made += 1;
        self.work.registrations.add(1);
    }

    fn keep(&mut self, kept: Kept<H>, bytes_max: usize) {
        self.kept.push(kept);
        let mut bytes: usize = self.kept.iter().map(|kept| kept.range.len()).sum();
        while self.kept.len() > KEPT_MAX || bytes > bytes_max {
            bytes -= self.kept.remove(0).range.len();
        }
    }
}
