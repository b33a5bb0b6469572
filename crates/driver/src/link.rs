//! An endpoint with one peer, and the memory that its operations use.

use std::ops::Range;
use std::{mem, ptr};

use ripstop_abi::*;

use crate::library::{Library, Wishes};
use crate::{Error, Result};

const NULL: Opaque = ptr::null_mut();
const PAGE: usize = 4096;
const NAME_MAX: usize = 256;

/// The link's three areas of memory, which are equally long.
#[derive(Clone, Copy)]
pub enum Buffer {
    /// What is sent and written.
    Outgoing,
    /// Where receives and reads land.
    Incoming,
    /// What the peer reads and writes.
    Region,
}

/// An open endpoint. Each post starts one operation, and [`Link::wait`] ends them all.
pub struct Link {
    library: Library,
    /// In the order of opening.
    objects: Vec<*mut fid>,
    ep: Ep,
    cq: *mut fid_cq,
    av: *mut fid_av,
    /// It outlives the endpoint, and is reached only through raw pointers.
    memory: *mut [u8],
    len: usize,
    inject_max: usize,
    pending: usize,
    /// Our region's address and key, and the peer's.
    own: [u64; 2],
    theirs: [u64; 2],
    peer: fi_addr_t,
}

/// Calls a function in one of an object's tables.
macro_rules! call {
    ($link:expr, $object:expr, $table:ident . $slot:ident ($($argument:expr),*)) => {
        $link.library.check(concat!("fi_", stringify!($slot)), ((*(*$object).$table).$slot)($($argument),*) as isize)
    };
}

/// Starts an operation, making progress for as long as the library has no room for it.
macro_rules! post {
    ($link:ident, $table:ident . $slot:ident ($($argument:expr),*)) => {
        loop {
            // SAFETY: the endpoint is open, and the buffers are within memory that outlives it.
            match unsafe { ((*(*$link.ep).$table).$slot)($link.ep, $($argument),*) } {
                result if result == -FI_EAGAIN as isize => $link.progress()?,
                result => break $link.library.check(stringify!($slot), result).map(drop),
            }
        }
    };
}

impl Link {
    /// Opens an endpoint with buffers of `len` bytes.
    pub fn open(library: Library, wishes: Wishes<'_>, len: usize) -> Result<Self> {
        let info = library.find(wishes)?;
        if len > 1 << 40 {
            return Err(Error::Call { call: "open", reason: "the buffers are too long".into() });
        }
        let len = len.next_multiple_of(PAGE);
        let mut link = Link {
            library,
            objects: Vec::new(),
            ep: ptr::null_mut(),
            cq: ptr::null_mut(),
            av: ptr::null_mut(),
            memory: Box::into_raw(vec![0xee; 3 * len + PAGE].into_boxed_slice()),
            len,
            inject_max: 0,
            pending: 0,
            own: [0; 2],
            theirs: [0; 2],
            peer: 0,
        };
        // SAFETY: the entry is the library's own.
        unsafe { link.open_objects(info.0) }?;
        Ok(link)
    }

    unsafe fn open_objects(&mut self, info: *mut fi_info) -> Result {
        let (mut fabric, mut domain, mut mr) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
        // SAFETY: these are the calls of `fi_setup(7)`, each on an object that has just been opened.
        unsafe {
            self.library
                .check("fi_fabric", (self.library.fabric)((*info).fabric_attr, &mut fabric, NULL) as isize)?;
            self.objects.push(fabric.cast());
            call!(self, fabric, ops.domain(fabric, info, &mut domain, NULL))?;
            self.objects.push(domain.cast());
            let mut av_attr = fi_av_attr { r#type: FI_AV_TABLE, ..mem::zeroed() };
            call!(self, domain, ops.av_open(domain, &mut av_attr, &mut self.av, NULL))?;
            self.objects.push(self.av.cast());
            let mut cq_attr = fi_cq_attr { size: 4096, format: FI_CQ_FORMAT_TAGGED, ..mem::zeroed() };
            call!(self, domain, ops.cq_open(domain, &mut cq_attr, &mut self.cq, NULL))?;
            self.objects.push(self.cq.cast());
            let (region, access) =
                (self.place(Buffer::Region, 0..self.len), FI_REMOTE_READ | FI_REMOTE_WRITE);
            call!(self, domain, mr.reg(domain.cast(), region, self.len, access, 0, 1, 0, &mut mr, NULL))?;
            self.objects.push(mr.cast());
            call!(self, domain, ops.endpoint(domain, info, &mut self.ep, NULL))?;
            let ep: *mut fid = self.ep.cast();
            self.objects.push(ep);
            call!(self, ep, ops.bind(ep, self.av.cast(), 0))?;
            call!(self, ep, ops.bind(ep, self.cq.cast(), FI_TRANSMIT | FI_RECV))?;
            call!(self, ep, ops.control(ep, FI_ENABLE, NULL))?;
            let virtual_addresses = (*(*info).domain_attr).mr_mode & FI_MR_VIRT_ADDR != 0;
            self.own = [if virtual_addresses { region as u64 } else { 0 }, (*mr).key];
            self.inject_max = (*(*info).tx_attr).inject_size;
        }
        Ok(())
    }

    /// What the peer needs for [`Link::connect`].
    pub fn card(&self) -> Result<Vec<u8>> {
        let (mut name, mut len) = ([0; NAME_MAX], NAME_MAX);
        // SAFETY: the buffer is as long as it is said to be.
        unsafe { call!(self, self.ep, cm.getname(self.ep.cast(), name.as_mut_ptr().cast(), &mut len)) }?;
        Ok([self.own.map(u64::to_le_bytes).as_flattened(), &name[..len]].concat())
    }

    /// Takes the peer's card.
    pub fn connect(&mut self, card: &[u8]) -> Result {
        let failure =
            || Error::Call { call: "fi_av_insert", reason: "the peer's address was not taken".into() };
        let (region, given) =
            card.split_first_chunk::<16>().filter(|(_, name)| name.len() < NAME_MAX).ok_or_else(failure)?;
        self.theirs = [0, 1].map(|index| u64::from_le_bytes(region.as_chunks().0[index]));
        let mut name = [0; NAME_MAX];
        name[..given.len()].copy_from_slice(given);
        // SAFETY: the buffer is longer than any address, and ends with a zero.
        let inserted = unsafe {
            call!(self, self.av, ops.insert(self.av, name.as_ptr().cast(), 1, &mut self.peer, 0, NULL))
        };
        (inserted? == 1).then_some(()).ok_or_else(failure)
    }

    #[inline]
    fn place(&self, buffer: Buffer, range: Range<usize>) -> Out {
        assert!(range.start <= range.end && range.end <= self.len);
        let start = self.memory.cast::<u8>().map_addr(|address| address.next_multiple_of(PAGE));
        start.wrapping_add(buffer as usize * self.len + range.start).cast()
    }

    /// Reads `N` bytes of a buffer.
    #[inline]
    pub fn load<const N: usize>(&self, buffer: Buffer, offset: usize) -> [u8; N] {
        // SAFETY: `place` checks the range.
        unsafe { self.place(buffer, offset..offset + N).cast::<[u8; N]>().read() }
    }

    /// Writes `N` bytes of a buffer.
    #[inline]
    pub fn store<const N: usize>(&mut self, buffer: Buffer, offset: usize, bytes: [u8; N]) {
        // SAFETY: `place` checks the range.
        unsafe { self.place(buffer, offset..offset + N).cast::<[u8; N]>().write(bytes) };
    }

    /// Sends from the outgoing buffer, by inject where the library allows that, as MPI does.
    #[inline]
    pub fn send(&mut self, range: Range<usize>, tag: u64) -> Result {
        let (len, start) = (range.len(), self.place(Buffer::Outgoing, range));
        if len <= self.inject_max {
            return post!(self, tagged.inject(start, len, self.peer, tag));
        }
        self.pending += 1;
        post!(self, tagged.send(start, len, NULL, self.peer, tag, NULL))
    }

    /// Receives into the incoming buffer.
    #[inline]
    pub fn receive(&mut self, range: Range<usize>, tag: u64) -> Result {
        let (len, start) = (range.len(), self.place(Buffer::Incoming, range));
        self.pending += 1;
        post!(self, tagged.recv(start, len, NULL, FI_ADDR_UNSPEC, tag, 0, NULL))
    }

    /// Reads a range of the peer's region into the same range of the incoming buffer.
    #[inline]
    pub fn read(&mut self, range: Range<usize>) -> Result {
        let (address, len, start) =
            (self.theirs[0] + range.start as u64, range.len(), self.place(Buffer::Incoming, range));
        self.pending += 1;
        post!(self, rma.read(start, len, NULL, self.peer, address, self.theirs[1], NULL))
    }

    /// Writes a range of the outgoing buffer to the same range of the peer's region. It ends on delivery.
    #[inline]
    pub fn write(&mut self, range: Range<usize>) -> Result {
        let remote =
            fi_rma_iov { addr: self.theirs[0] + range.start as u64, len: range.len(), key: self.theirs[1] };
        let local = iovec { iov_len: range.len(), iov_base: self.place(Buffer::Outgoing, range) };
        let (msg_iov, rma_iov, desc) = (&raw const local, &raw const remote, ptr::null_mut());
        let message = fi_msg_rma {
            msg_iov,
            desc,
            iov_count: 1,
            addr: self.peer,
            rma_iov,
            rma_iov_count: 1,
            context: NULL,
            data: 0,
        };
        self.pending += 1;
        post!(self, rma.writemsg(&message, FI_COMPLETION | FI_DELIVERY_COMPLETE))
    }

    /// Adds the outgoing buffer's first word to the peer's, whose old value lands in the incoming buffer.
    #[inline]
    pub fn fetch_add(&mut self) -> Result {
        let (operand, result) = (self.place(Buffer::Outgoing, 0..8), self.place(Buffer::Incoming, 0..8));
        let [address, key] = self.theirs;
        self.pending += 1;
        post!(
            self,
            atomic
                .readwrite(operand, 1, NULL, result, NULL, self.peer, address, key, FI_UINT64, FI_SUM, NULL)
        )
    }

    /// Polls until every operation has ended.
    #[inline]
    pub fn wait(&mut self) -> Result {
        while self.pending > 0 {
            self.progress()?;
        }
        Ok(())
    }

    /// Polls once.
    #[inline]
    pub fn progress(&mut self) -> Result {
        let mut entries = [mem::MaybeUninit::<fi_cq_tagged_entry>::uninit(); 64];
        // SAFETY: the arrays are of the queue's format, and as long as they are said to be.
        unsafe {
            match ((*(*self.cq).ops).read)(self.cq, entries.as_mut_ptr().cast(), entries.len()) {
                result if result == -FI_EAGAIN as isize => {}
                result if result == -FI_EAVAIL as isize => {
                    let mut entry: fi_cq_err_entry = mem::zeroed();
                    call!(self, self.cq, ops.readerr(self.cq, &mut entry, 0))?;
                    self.library.check("an operation failed", -entry.err.abs().max(1) as isize)?;
                }
                result => self.pending -= self.library.check("fi_cq_read", result)?,
            }
        }
        Ok(())
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // SAFETY: each object is closed once, children first; after that nothing uses the memory.
        unsafe {
            if self.objects.iter().rev().all(|&object| ((*(*object).ops).close)(object) == 0) {
                drop(Box::from_raw(self.memory));
            }
        }
    }
}
