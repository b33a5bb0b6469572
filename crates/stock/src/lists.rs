//! The engine's reads and writes of several segments. One with more than a frame can name leaves as two frames, with
//! nothing between them.

use ripstop_engine::Lane;
use ripstop_engine::translation::Verb;
use ripstop_memory::Span;

use crate::driver::Streams;
use crate::translator::{Awaited, Translator};
use crate::wire::{Head, SEGMENTS_MAX, Segments, total};

const _: () = assert!(ripstop_engine::limits::SEGMENTS_MAX <= 2 * SEGMENTS_MAX);

impl Translator {
    pub(crate) fn start_listed(
        &mut self,
        streams: &mut impl Streams,
        (verb, len, confirm): (Verb, usize, bool),
        payload: Span<'_>,
    ) -> bool {
        if self.cut.is_some() || self.leaving.is_some() {
            return false;
        }
        let half = |start: usize| -> Segments {
            std::array::from_fn(|index| self.segments.get(start + index).copied())
        };
        let (first, second) = (half(0), Some(half(SEGMENTS_MAX)).filter(|second| second[0].is_some()));
        let head = |segments, is_last: bool| match verb {
            Verb::Write { data } => {
                Head::Write { segments, data: data.filter(|_| is_last), confirm: confirm && is_last }
            }
            Verb::Read => Head::Read { segments },
            Verb::Atomic { .. } => unreachable!("an atomic is not translated"),
        };
        let (first_head, second_head) =
            (head(first, second.is_none()), second.map(|second| head(second, true)));
        let left = if verb == Verb::Read { 0 } else { len - payload.len() };
        let (mut bytes, mut rest, mut serial) =
            (first_head.encode(self.serial).as_ref().to_vec(), payload, self.serial);
        if let (Some(second_head), 0) = (second_head, left) {
            payload.take(first_head.payload_len()).append_to(&mut bytes);
            (rest, serial) = (payload.skip(first_head.payload_len()), serial.wrapping_add(1));
            bytes.extend_from_slice(second_head.encode(serial).as_ref());
        }
        if !streams.write(self.path, &bytes, rest) {
            return false;
        }
        (self.serial, self.leaving) = (serial.wrapping_add(1), (left > 0).then_some((Lane::Request, left)));
        self.second_head = second_head.filter(|_| left > 0).map(Box::new);
        match verb {
            Verb::Read => [Some(first), second]
                .iter()
                .flatten()
                .for_each(|half| self.await_answer(Some(Awaited::Response { len: total(half), whole: len }))),
            _ => self.await_answer(confirm.then_some(Awaited::Ack)),
        }
        true
    }

    /// How much of the payload that is leaving its frame still takes, or `None` if a second frame cannot begin now.
    pub(crate) fn room_in_frame(&mut self, streams: &mut impl Streams) -> Option<usize> {
        let (_, left) = self.leaving?;
        let Some(second) = &self.second_head else { return Some(left) };
        if left > second.payload_len() {
            return Some(left - second.payload_len());
        }
        streams.write(self.path, second.encode(self.serial).as_ref(), Span::EMPTY).then(|| {
            (self.serial, self.second_head) = (self.serial.wrapping_add(1), None);
            left
        })
    }
}
