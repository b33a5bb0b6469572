//! A peer that writes anything on the wire of stock libfabric's tcp provider.

use std::collections::VecDeque;

use arbitrary::{Arbitrary, Unstructured};
use ripstop_engine::{Label, Remote, Unreadable};
use ripstop_link::PathId;
use ripstop_memory::{Span, SpanMut};
use ripstop_stock::wire::{Head, Segment};
use ripstop_stock::{Streams, Unread};

use crate::stream::{FILLER, STEPS_MAX};
use crate::victim::{LEN_MAX, Overheard, Post, Victim};

#[derive(Arbitrary, Clone, Copy)]
enum Length {
    Small(u8),
    Medium(u16),
    /// That of the victim's last buffer.
    Last,
    Huge(u32),
}

/// A frame that is near enough to a true one to get past the first checks.
#[derive(Arbitrary)]
struct Forgery {
    kind: u8,
    tag: Option<bool>,
    data: Option<u64>,
    confirm: bool,
    index: u8,
    len: Length,
    /// Each one's key, address and length.
    segments: [Option<(u8, u8, Length)>; 4],
}

#[derive(Arbitrary)]
enum Step<'a> {
    Post(Post),
    /// With as much of its payload as the filler has.
    Frame(Forgery),
    /// The same, with one byte of its head changed.
    Altered(Forgery, u8, u8),
    Noise(&'a [u8]),
}

impl Forgery {
    fn forge(&self, last: usize) -> Head {
        let length = |len| match len {
            Length::Small(len) => usize::from(len),
            Length::Medium(len) => usize::from(len) % LEN_MAX,
            Length::Last => last,
            Length::Huge(len) => (len as usize) << 8,
        };
        let &Forgery { data, confirm, .. } = self;
        let (label, len, index) =
            (Label { tag: self.tag.map(u64::from), data }, length(self.len), self.index % 3);
        let segment = |(key, address, len): (u8, u8, _)| Segment {
            remote: Remote { key: u64::from(key % 4), address: address.into() },
            len: length(len),
        };
        let segments = self.segments.map(|it| it.map(segment));
        match self.kind / 2 % 8 {
            0 => Head::Message { label, len, confirm },
            1 => Head::Write { segments, data, confirm },
            2 => Head::Read { segments },
            3 => Head::Ready { label: Label { tag: label.tag.or(Some(0)), data }, len, index, confirm },
            4 => Head::Clear { index },
            5 => Head::Data { index, len },
            6 => Head::Ack,
            _ => Head::Response { len },
        }
    }
}

/// The translator and the engine behind it must keep every promise, or end the connection.
pub fn stock(input: &[u8]) {
    let mut victim = Victim::translated();
    for step in Unstructured::new(input).arbitrary_iter().into_iter().flatten().flatten().take(STEPS_MAX) {
        let bytes = match step {
            Step::Post(post) => {
                victim.post(post);
                Vec::new()
            }
            Step::Frame(ref forgery) | Step::Altered(ref forgery, ..) => {
                let head = forgery.forge(victim.last_len());
                let mut bytes = head.encode(0).as_ref().to_vec();
                if let Step::Altered(_, place, value) = step {
                    let place = usize::from(place) % bytes.len();
                    bytes[place] = value;
                }
                bytes.extend(FILLER.iter().cycle().take(head.payload_len().min(4 * LEN_MAX)));
                bytes
            }
            Step::Noise(bytes) => bytes.into(),
        };
        if !victim.receive_bytes(&bytes) {
            break;
        }
    }
    victim.finish();
}

/// What the attacker has written, and what the victim writes.
pub struct Pipe<'a> {
    pub unread: &'a mut VecDeque<u8>,
    pub written: &'a mut Overheard,
}

impl Streams for Pipe<'_> {
    fn write(&mut self, _: PathId, _: &[u8], _: Span<'_>) -> bool {
        self.written.take_frame(&[0; 4])
    }

    fn write_some(&mut self, _: PathId, bytes: Span<'_>) -> Result<usize, Unreadable> {
        Ok(self.written.take_chunk(bytes))
    }

    fn end_stream(&mut self, _: PathId) {}

    fn read_some(&mut self, _: PathId, place: SpanMut<'_>, rest: &mut [u8]) -> Result<usize, Unread> {
        // Less than a long payload, so that the rest of one is read into its place.
        let len = self.unread.len().min(place.len() + rest.len()).min(5000);
        let bytes: Vec<u8> = self.unread.drain(..len).collect();
        let placed = place.copy_from(bytes.as_slice().into());
        rest[..len - placed].copy_from_slice(&bytes[placed..]);
        Ok(len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each of these needs a state that random bytes seldom reach.
    #[test]
    fn a_frame_out_of_turn_ends_the_connection() {
        let ready =
            Head::Ready { label: Label { tag: Some(0), data: None }, len: 50, index: 1, confirm: false };
        let receive = || Post::Receive { tag: Some(false), len: 100, directed: false };
        let send = Post::Send { tag: None, len: 8000, level: 1, fence: false };
        let cases = [
            ([Post::Room(1), send], vec![Head::Ack]),
            ([Post::Room(0), receive()], vec![ready, Head::Data { index: 1, len: 50 }]),
            ([Post::Room(9), receive()], vec![ready, Head::Data { index: 1, len: 51 }]),
            ([Post::Room(9), receive()], vec![ready, ready]),
            ([Post::Room(9), Post::Read { len: 8 }], vec![Head::Response { len: 9 }]),
            ([Post::Room(9), Post::Read { len: 8 }], vec![Head::Ack]),
        ];
        for (case, (posts, heads)) in cases.into_iter().enumerate() {
            let mut victim = Victim::translated();
            posts.into_iter().for_each(|post| victim.post(post));
            let taken = heads.iter().take_while(|head| victim.receive_bytes(head.encode(0).as_ref())).count();
            assert_eq!(taken, heads.len() - 1, "case {case}");
            victim.finish();
        }
    }
}
