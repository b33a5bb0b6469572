//! Memory that others may change, and that is therefore only ever copied.

use std::fmt;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::ptr::NonNull;

use ripstop_memory::SpanMut;
use rustix::fs::FallocateFlags;
use rustix::io::Errno;
use rustix::mm::MsyncFlags;

use super::area::Area;

/// A whole file, to be read in place: by [`Endpoint::expose_read_only`](crate::Endpoint::expose_read_only), or as the
/// body of a send or a write.
///
/// As with any mapped file, shortening it meanwhile can end the process with `SIGBUS`.
///
/// ```
/// # use ripstop::{Address, Endpoint, Mapping};
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let (owner, other) = (Endpoint::bind(Address::LOOPBACK)?, Endpoint::bind(Address::LOOPBACK)?);
/// # let directory = tempfile::tempdir()?;
/// # let path = directory.path().join("weights");
/// std::fs::write(&path, "on the disk")?;
/// let region = owner.expose_read_only(Mapping::new(&std::fs::File::open(&path)?)?);
/// assert_eq!(other.remote(region.handle()).read(7..11, Vec::new()).await?, b"disk");
/// # Ok(()) }
/// ```
pub struct Mapping(pub(crate) Box<Held>);

/// A whole file, or another library's memory, to be read and written in place by way of
/// [`Endpoint::expose`](crate::Endpoint::expose).
///
/// As with any mapped file, shortening it meanwhile can end the process with `SIGBUS`.
pub struct MappingMut(pub(crate) Box<Held>);

pub(crate) struct Held {
    start: NonNull<u8>,
    len: usize,
    holder: Holder,
}

enum Holder {
    File(Area),
    Foreign(#[expect(dead_code, reason = "it is only dropped")] Box<dyn Send>),
}

// SAFETY: the memory is a mapping, or its lender has promised that any thread may use it. The holder is `Send`.
unsafe impl Send for Held {}
// SAFETY: a foreign holder is touched only to drop it, and the memory only by copies.
unsafe impl Sync for Held {}

impl Held {
    fn of_file(file: &File, writable: bool) -> io::Result<Box<Held>> {
        let status = file.metadata()?;
        if !status.is_file() {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "only a regular file can be mapped"));
        }
        let len = status.len() as usize;
        let area = Area::map(Some(file.as_fd()), len, 1, writable).map_err(|error| match error.kind() {
            io::ErrorKind::PermissionDenied => {
                let uses = if writable { "both reading and writing" } else { "reading" };
                io::Error::new(
                    error.kind(),
                    format!("cannot map the file, which must be open for {uses}: {error}"),
                )
            }
            _ => error,
        })?;
        let start = NonNull::new(area.span().as_ptr()).expect("a mapping is never at zero");
        Ok(Box::new(Held { start, len, holder: Holder::File(area) }))
    }

    pub(crate) fn span(&self) -> SpanMut<'_> {
        // SAFETY: the holder keeps these bytes while it is borrowed, and only a `MappingMut` is copied into.
        unsafe { SpanMut::from_raw(self.start.as_ptr(), self.len) }
    }
}

impl Mapping {
    /// Maps a file that is open for reading, at its present length. The file may then be closed.
    pub fn new(file: &File) -> io::Result<Mapping> {
        Held::of_file(file, false).map(Mapping)
    }
}

impl MappingMut {
    /// Maps a file that is open for reading and writing, at its present length, which [`File::set_len`] sets. The file may
    /// then be closed.
    ///
    /// Where the file system can, it sets the space aside now, so that a full disk is an error here and not a signal later.
    pub fn new(file: &File) -> io::Result<MappingMut> {
        let held = Held::of_file(file, true)?;
        let reserve = || rustix::fs::fallocate(file, FallocateFlags::KEEP_SIZE, 0, held.len as u64);
        match (held.len > 0).then(|| rustix::io::retry_on_intr(reserve)) {
            Some(Err(error)) if error != Errno::OPNOTSUPP => Err(error.into()),
            _ => Ok(MappingMut(held)),
        }
    }

    /// Stands for memory that another library owns, such as a tensor's. `holder` is dropped, on any thread, once ripstop
    /// has done with the memory.
    ///
    /// ```
    /// # use ripstop::{Access, Address, Endpoint, MappingMut};
    /// # let endpoint = Endpoint::bind(Address::LOOPBACK)?;
    /// let mut tensor = vec![0.5f32; 1024];
    /// let (start, len) = (std::ptr::NonNull::new(tensor.as_mut_ptr()).unwrap(), size_of_val(&tensor[..]));
    /// // SAFETY: moving the vector does not move its elements, and any bits are a valid `f32`.
    /// let memory = unsafe { MappingMut::from_raw(start.cast(), len, tensor) };
    /// let region = endpoint.expose(memory, Access::ReadWrite);
    /// assert_eq!(region.handle().len, 4096);
    /// # Ok::<(), ripstop::Error>(())
    /// ```
    ///
    /// # Safety
    /// Until `holder` is dropped, the `len` bytes at `start` must be initialised host memory that any thread may read, and
    /// write with any value. No Rust reference may cover bytes that a transfer is writing, nor a mutable one those that it is
    /// reading.
    pub unsafe fn from_raw(start: NonNull<u8>, len: usize, holder: impl Send + 'static) -> MappingMut {
        MappingMut(Box::new(Held { start, len, holder: Holder::Foreign(Box::new(holder)) }))
    }

    /// Blocks until a file's changes are on its disk. [`File::sync_data`] does the same while it is exposed.
    pub fn flush(&self) -> io::Result<()> {
        match &self.0.holder {
            Holder::File(area) => area.sync(MsyncFlags::SYNC),
            Holder::Foreign(_) => Ok(()),
        }
    }
}

macro_rules! lengths {
    ($($type:ident),*) => {$(
        impl $type {
            /// Its length in bytes.
            pub fn len(&self) -> usize {
                self.0.len
            }

            /// Whether it has no bytes.
            pub fn is_empty(&self) -> bool {
                self.0.len == 0
            }
        }

        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($type)).field("len", &self.len()).finish_non_exhaustive()
            }
        }
    )*};
}
lengths!(Mapping, MappingMut);
