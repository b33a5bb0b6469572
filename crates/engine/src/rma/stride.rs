//! How much of a probed region a stream gives its transport at once.
//!
//! A probe holds only for the call that made it, so whatever the transport leaves is probed again. The stride therefore
//! follows what the transport takes.

#[derive(Clone, Copy)]
pub(crate) struct Stride(u32);

impl Stride {
    const MIN: Stride = Stride(16 << 10);
    pub(crate) const MAX: Stride = Stride(512 << 10);

    pub(crate) fn bytes(self) -> usize {
        self.0 as usize
    }

    pub(crate) fn note_taken(&mut self, taken: usize) {
        let next = match taken {
            0 => return,
            _ if taken >= self.bytes() => 2 * self.0,
            _ => taken as u32,
        };
        self.0 = next.clamp(Stride::MIN.0, Stride::MAX.0);
    }
}

impl Default for Stride {
    fn default() -> Self {
        Stride::MIN
    }
}
