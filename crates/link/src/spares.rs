//! Long buffers that are kept while any link is in use, since faulting in a new one costs more than filling it.

const KEPT_MAX: usize = 4 << 20;
/// Bounds the search for one that fits.
const COUNT_MAX: usize = 128;
/// The allocator has shorter ones at hand.
const LEN_MIN: usize = 4 << 10;

#[derive(Default)]
pub(crate) struct Spares {
    buffers: Vec<Vec<u8>>,
    bytes: usize,
}

impl Spares {
    /// A buffer with room for `len` bytes, and whatever it held before. `None` means that memory has run out.
    pub(crate) fn take(&mut self, len: usize) -> Option<Vec<u8>> {
        let fits = |buffer: &Vec<u8>| (len..=2 * len).contains(&buffer.capacity());
        if let Some(index) = self.buffers.iter().rposition(fits) {
            self.bytes -= self.buffers[index].capacity();
            return Some(self.buffers.remove(index));
        }
        let mut buffer = Vec::new();
        buffer.try_reserve_exact(len).ok().map(|()| buffer)
    }

    pub(crate) fn give(&mut self, buffer: Vec<u8>) {
        if buffer.capacity() < LEN_MIN || self.buffers.try_reserve(1).is_err() {
            return;
        }
        self.bytes += buffer.capacity();
        self.buffers.push(buffer);
        while self.bytes > KEPT_MAX || self.buffers.len() > COUNT_MAX {
            self.bytes -= self.buffers.remove(0).capacity();
        }
    }
}
