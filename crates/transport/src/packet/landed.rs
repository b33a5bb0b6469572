//! Bytes that the peer's adapter has put in their place, and that count once the peer commits them.

use ripstop_memory::SpanMut;

use crate::{Closed, Receiver};

pub struct Landed {
    pub lane: u8,
    pub address: usize,
    pub len: usize,
}

impl Landed {
    /// Passes them to the receiver as its lane's next chunk.
    pub fn deliver(self, receiver: &mut impl Receiver) -> Result<(), Closed> {
        let (end, mut len) = (self.address + self.len, self.len);
        while len > 0 {
            receiver.chunk(self.lane, |place| {
                let place = place.take(len);
                // The place changes when the bytes are no longer wanted, and then they are dropped. But a
                // faulty peer may have begun another transfer, which must not get what its buffer held before.
                if place.as_ptr().addr() != end - len {
                    clear(place);
                }
                len -= place.len();
                place.len()
            })?;
        }
        Ok(())
    }
}

fn clear(mut place: SpanMut<'_>) {
    static ZEROS: [u8; 1024] = [0; _];
    while !place.is_empty() {
        place = place.skip(place.copy_from(ZEROS.as_slice().into()));
    }
}

#[cfg(test)]
mod tests {
    use ripstop_memory::Span;

    use super::*;
    use crate::Header;

    const LANE: u8 = 2;
    const LEN: usize = 5000;
    const OLD: u8 = 0xee;

    struct Receive {
        buffer: Vec<u8>,
        landed: usize,
    }

    impl Receive {
        fn new() -> Self {
            Receive { buffer: vec![OLD; 3 * LEN], landed: 0 }
        }

        fn land(&mut self) -> Landed {
            self.buffer[..LEN].fill(1);
            Landed { lane: LANE, address: self.buffer.as_ptr().addr(), len: LEN }
        }
    }

    impl Receiver for Receive {
        fn frame(&mut self, _: &Header, _: Span<'_>) -> Result<(), Closed> {
            Ok(())
        }

        fn chunk(&mut self, _: u8, fill: impl FnOnce(SpanMut<'_>) -> usize) -> Result<(), Closed> {
            self.landed += fill(SpanMut::from(&mut self.buffer[self.landed..]));
            Ok(())
        }
    }

    #[test]
    fn a_commit_counts_the_bytes_in_its_place_and_no_more() {
        let mut receive = Receive::new();
        assert!(receive.land().deliver(&mut receive).is_ok());
        assert_eq!(receive.buffer[..receive.landed], [1; LEN]);
    }

    #[test]
    fn a_commit_into_another_buffer_counts_no_byte_that_was_there_before() {
        let (mut first, mut second) = (Receive::new(), Receive::new());
        assert!(first.land().deliver(&mut second).is_ok());
        assert_eq!((second.landed, second.buffer.iter().position(|&byte| byte == OLD)), (LEN, Some(LEN)));
    }
}
