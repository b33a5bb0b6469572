//! What an endpoint shares with all its local peers: its doorbell.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use ripstop_os::process::Fd;

use super::bell::{self, Bell};
use super::mapping::{self, Mapping};
use super::pool::Budget;

/// An endpoint's own segment.
pub struct LocalSegment {
    file: Fd,
    bell: Bell,
    pub(super) budget: Budget,
    /// Whether its paths may make and read offers.
    pub(super) single_copy: bool,
}

impl LocalSegment {
    /// How many doorbell bits there are. A link's bit is its index modulo this.
    pub const BELL_BITS: usize = bell::BITS;

    /// With `single_copy`, its paths may read their peers' buffers and be read by them.
    pub fn new(single_copy: bool) -> io::Result<Self> {
        // A system that would refuse every pair must say so now.
        drop(mapping::create("ripstop-pair", super::pool::FILE_LEN)?);
        let file = mapping::create("ripstop-segment", bell::LEN)?;
        Ok(LocalSegment { bell: Bell(Mapping::new(&file, 0)?), file, budget: Budget::default(), single_copy })
    }

    /// Has its links' pools draw on the same budget as another's, before it has any link.
    pub fn share_budget_of(&mut self, other: &LocalSegment) {
        self.budget = other.budget.clone();
    }

    /// Whether any quiet link has news.
    #[inline]
    pub fn has_rung(&self) -> bool {
        self.bell.has_rung()
    }

    /// Lists the bits that have been rung, and clears them.
    pub fn take_rings(&self, rung: impl FnMut(usize)) {
        self.bell.take(rung);
    }

    /// Rings our own doorbell, to come back to a link.
    pub fn remind(&self, bit: usize) {
        self.bell.ring(bit);
    }

    /// Has quiet links wake us through their sockets. Returns `false` if one has news already.
    pub fn fall_asleep(&self) -> bool {
        self.bell.fall_asleep()
    }
}

impl AsFd for LocalSegment {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
