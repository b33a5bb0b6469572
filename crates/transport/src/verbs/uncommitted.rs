//! The reader's record of an RDMA read, whose bytes count only when the lender commits them.

use ripstop_memory::SpanMut;

use crate::{Closed, Receiver};

pub struct Uncommitted {
    lane: u8,
    /// The address that was read into.
    start: usize,
    len: usize,
}

impl Uncommitted {
    pub fn new(lane: u8, place: SpanMut<'_>) -> Self {
        Uncommitted { lane, start: place.as_ptr().addr(), len: place.len() }
    }

    /// Counts the bytes of the `last` read, if that is what the peer's commit names.
    pub fn commit(
        last: &mut Option<Self>,
        lane: u8,
        mut len: usize,
        receiver: &mut impl Receiver,
    ) -> Result<(), Closed> {
        let read = last.take().filter(|read| (read.lane, read.len) == (lane, len));
        let end = read.ok_or(Closed::Broken("a commit of bytes that were not read"))?.start + len;
        while len > 0 {
            receiver.chunk(lane, |place| {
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

        fn read(&mut self) -> Option<Uncommitted> {
            self.buffer[..LEN].fill(1);
            Some(Uncommitted::new(LANE, SpanMut::from(&mut self.buffer[..LEN])))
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
    fn a_commit_counts_only_the_read_before_it_and_only_once() {
        let mut receive = Receive::new();
        for (mut last, lane, len) in
            [(None, LANE, LEN), (receive.read(), LANE, LEN + 1), (receive.read(), LANE - 1, LEN)]
        {
            assert!(Uncommitted::commit(&mut last, lane, len, &mut receive).is_err());
            assert_eq!(receive.landed, 0);
        }
        let mut last = receive.read();
        assert!(Uncommitted::commit(&mut last, LANE, LEN, &mut receive).is_ok());
        assert!(Uncommitted::commit(&mut last, LANE, LEN, &mut receive).is_err());
        assert_eq!(receive.buffer[..receive.landed], [1; LEN]);
    }

    #[test]
    fn a_commit_into_another_buffer_counts_no_byte_that_was_there_before() {
        let (mut first, mut second) = (Receive::new(), Receive::new());
        assert!(Uncommitted::commit(&mut first.read(), LANE, LEN, &mut second).is_ok());
        assert_eq!((second.landed, second.buffer.iter().position(|&byte| byte == OLD)), (LEN, Some(LEN)));
    }
}
