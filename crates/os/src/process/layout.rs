//! Whether a range of addresses is all mapped, and with which protection. No page is touched.

use std::fs;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::Fd;

const LISTING: &str = "/proc/self/maps";
/// From this length on, a range is worth reading the whole listing for.
const LISTED_MIN: usize = 64 << 20;

/// The kernel's `PROCMAP_QUERY`, from `linux/fs.h`. Its argument is a few words.
mod query {
    pub type Words = [u64; 13];
    pub const REQUEST: rustix::ioctl::Opcode = rustix::ioctl::opcode::read_write::<Words>(b'f', 17);
    pub const READABLE: u64 = 1;
    pub const WRITABLE: u64 = 2;
    pub const END: usize = 4;
}

/// This process's mappings. From its first use it holds a descriptor, if the kernel answers queries on that.
#[derive(Default)]
pub struct Layout {
    listing: Option<Fd>,
    lacks_queries: bool,
}

impl Layout {
    /// Whether the range is mapped for reading, and for writing too if it `writes`. Before Linux 6.11 the protection
    /// of a range under 64 MiB is taken on trust.
    pub fn covers(&mut self, range: Range<usize>, writes: bool) -> bool {
        range.is_empty()
            || self.query(range.clone(), writes).unwrap_or_else(|| {
                is_mapped(range.clone()) && (range.len() < LISTED_MIN || is_listed(range, writes))
            })
    }

    fn query(&mut self, range: Range<usize>, writes: bool) -> Option<bool> {
        if self.listing.is_none() && !self.lacks_queries {
            let flags = OFlags::RDONLY | OFlags::CLOEXEC;
            self.listing = Fd::open(|| rustix::fs::open(LISTING, flags, Mode::empty())).ok();
        }
        let (file, mut next) = (self.listing.as_ref()?.as_fd().as_raw_fd(), range.start);
        while next < range.end {
            let wanted = query::READABLE | if writes { query::WRITABLE } else { 0 };
            let mut words = query::Words::default();
            words[..3].copy_from_slice(&[size_of::<query::Words>() as u64, wanted, next as u64]);
            // SAFETY: the request names the argument's size, and with no buffers in it the kernel writes nothing else.
            if unsafe { libc::ioctl(file, query::REQUEST as _, words.as_mut_ptr()) } != 0 {
                if Errno::from_io_error(&std::io::Error::last_os_error()) == Some(Errno::NOENT) {
                    return Some(false);
                }
                // The kernel is too old, or this is a forked child, whose copy of the descriptor is inert.
                *self = Layout { listing: None, lacks_queries: true };
                return None;
            }
            next = words[query::END] as usize;
        }
        Some(true)
    }
}

fn is_mapped(range: Range<usize>) -> bool {
    let start = range.start - range.start % rustix::param::page_size();
    // A length that rounds up to nothing would succeed.
    // SAFETY: with this flag the call only walks the mappings.
    range.end <= isize::MAX as usize
        && unsafe { libc::msync(start as _, range.end - start, libc::MS_ASYNC) == 0 }
}

fn is_listed(range: Range<usize>, writes: bool) -> bool {
    let is_in_the_way = |line: &str| {
        let (addresses, protection) = line.split_once(' ')?;
        let (start, end) = addresses.split_once('-')?;
        let [start, end] = [start, end].map(|address| usize::from_str_radix(address, 16).ok());
        Some(
            start? < range.end
                && range.start < end?
                && !protection.starts_with(if writes { "rw" } else { "r" }),
        )
    };
    fs::read(LISTING).is_ok_and(|listing| {
        String::from_utf8_lossy(&listing).lines().all(|line| is_in_the_way(line) == Some(false))
    })
}
