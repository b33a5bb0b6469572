//! A peer whose accesses name any segments at all.

use arbitrary::Arbitrary;
use ripstop_engine::limits::{FRAME_PAYLOAD_MAX, SEGMENTS_MAX};
use ripstop_engine::translation::{Frame, Verb, encode_segments};
use ripstop_engine::{Header, Remote, Segment};
use ripstop_memory::{Atomic, Datatype, Operator};

use crate::stream::FILLER;

/// A list and its request, which agree in length unless it `lies`.
#[derive(Arbitrary)]
pub struct Access {
    count: u8,
    /// Each one's key, address and length, and how far those two are shifted down.
    segments: [(u8, u16, u16, u8); SEGMENTS_MAX + 1],
    verb: u8,
    atomic: (u8, u8, bool),
    lies: u8,
}

impl Access {
    pub fn forge(&self) -> [(Header, Vec<u8>); 2] {
        let (operator, datatype, fetch) = self.atomic;
        let datatype = Datatype::ALL[usize::from(datatype / 2) % Datatype::ALL.len()];
        let atomic = Atomic::new(Operator::ALL[usize::from(operator / 2) % Operator::ALL.len()], datatype);
        let (verb, unit, bodies) = match (self.verb % 3, atomic) {
            (0, Some(atomic)) => {
                (Verb::Atomic { atomic, fetch, data: None }, datatype.size(), atomic.operator().inputs())
            }
            (1, _) => (Verb::Read, 1, 0),
            _ => (Verb::Write { data: None }, 1, 1),
        };
        let segments = self.segments.iter().take(usize::from(self.count / 2) % (SEGMENTS_MAX + 2));
        let segments = segments.map(|&(key, address, len, shift)| {
            let [address, len] = [address, len].map(|number| number >> (4 + shift % 13).min(15));
            let key = [1, 3, 3, 1, 2, 3, 0][usize::from(key % 7)];
            Segment { remote: Remote { key, address: address.into() }, len: usize::from(len) / unit * unit }
        });
        let len = segments.clone().map(|it| it.len).sum::<usize>() + usize::from(self.lies == u8::MAX);
        let mut list = Vec::new();
        encode_segments(segments, &mut list);
        let body = &FILLER[..Some(len * bodies).filter(|&len| len <= FRAME_PAYLOAD_MAX).unwrap_or(0)];
        [(Frame::Segments.encode(), list), (Frame::Listed { verb, len, confirm: true }.encode(), body.into())]
    }
}
