//! A local peer that scribbles on the rings and the doorbell while they are in use.

use arbitrary::{Arbitrary, Unstructured};
use ripstop_engine::Header;
use ripstop_link::handshake::Refusal;
use ripstop_link::{Closed, Receiver};
use ripstop_memory::{Span, SpanMut};
use ripstop_transport::greeter::Greeter;
use ripstop_transport::shm::{LocalSegment, Path, Take};
use ripstop_transport::{Count, PAYLOAD_MAX};

use crate::stream::{FILLER, Forgery, STEPS_MAX};
use crate::victim::{LEN_MAX, Post, Victim};

/// The start of the pair's file, before its pools.
const RINGS_LEN: u64 = 24 << 10;

#[derive(Arbitrary)]
enum Step<'a> {
    Post(Post),
    // The attacker.
    Frame(Forgery),
    Chunk {
        lane: u8,
        len: u16,
    },
    /// At a byte of a line near the start of either ring, where the positions are.
    ScribbleNear {
        second_ring: bool,
        line: u8,
        byte: u8,
        bytes: &'a [u8],
    },
    Scribble {
        offset: u16,
        bytes: &'a [u8],
    },
    ScribbleOnBell {
        offset: u8,
        bytes: &'a [u8],
    },
    Drain,
    // The victim's side of the link.
    Poll {
        take: u8,
    },
    Send {
        len: u16,
        times: u8,
    },
    Push {
        len: u16,
        times: u8,
    },
    Doze,
    Wake {
        loosely: bool,
    },
}

/// Reads all that it is given, so that a span outside the mapping is noticed.
struct Drain;

impl Receiver for Drain {
    fn frame(&mut self, _: &Header, payload: Span<'_>) -> Result<(), Closed> {
        assert!(payload.to_vec().len() <= PAYLOAD_MAX);
        Ok(())
    }

    fn chunk(&mut self, _: u8, fill: impl FnOnce(SpanMut<'_>) -> usize) -> Result<(), Closed> {
        fill([0; 1000].as_mut_slice().into());
        Ok(())
    }
}

/// Whatever shared memory holds, both ends stay within it, and the engine keeps its promises.
pub fn ring(input: &[u8]) {
    let (ours, theirs) = crate::socket_pair();
    let [den, segment] = [(); 2].map(|()| LocalSegment::new(true).expect("memory for a segment"));
    let mut attacker =
        Path::dial(ours, &den, &Refusal::Path.to_bytes(crate::identity(1))).expect("memory for a pair");
    let mut greeter = Greeter::default();
    greeter.receive(&theirs).expect("the greeting has been sent");
    let mut link = Path::accept(theirs, &greeter.descriptors, &segment).expect("the files are sound");
    let pair = &greeter.descriptors[0];

    let (mut victim, bytes) = (Victim::new(), Count::default());
    for step in Unstructured::new(input).arbitrary_iter().into_iter().flatten().flatten().take(STEPS_MAX) {
        match step {
            Step::Post(post) => victim.post(post),
            Step::Frame(forgery) => {
                let (header, payload) = forgery.forge(&victim);
                attacker.send(&header, payload.into());
                attacker.notify();
            }
            Step::Chunk { lane, len } => {
                attacker.push(lane % 4, FILLER[..usize::from(len) % LEN_MAX].into(), &bytes);
            }
            Step::ScribbleNear { second_ring, line, byte, bytes } => {
                let offset = u64::from(second_ring) * RINGS_LEN / 2 + u64::from(line % 16) * 64;
                let _ = rustix::io::pwrite(pair, bytes, offset + u64::from(byte % 64));
            }
            Step::Scribble { offset, bytes } => {
                _ = rustix::io::pwrite(pair, bytes, u64::from(offset) % RINGS_LEN)
            }
            Step::ScribbleOnBell { offset, bytes } => _ = rustix::io::pwrite(&segment, bytes, offset.into()),
            Step::Drain => _ = attacker.poll(&mut Drain, Take::All, &bytes),
            Step::Poll { take } => {
                let take = [Take::All, Take::One, Take::UpToOffer][usize::from(take % 3)];
                if link.check_socket().and_then(|()| link.poll(&mut victim, take, &bytes)).is_err() {
                    break;
                }
                victim.transmit();
            }
            Step::Send { len, times } => (0..times).for_each(|_| {
                link.send(&[0; 4], FILLER[..usize::from(len) % PAYLOAD_MAX].into());
                link.notify();
            }),
            Step::Push { len, times } => (0..times % 64).for_each(|_| {
                link.push(0, FILLER[..usize::from(len) % LEN_MAX].into(), &bytes);
            }),
            Step::Doze => _ = (link.look_away(1), link.want_room(), segment.fall_asleep()),
            Step::Wake { loosely } => {
                segment.take_rings(|bit| assert!(bit < LocalSegment::BELL_BITS));
                link.watch(loosely);
            }
        }
    }
    victim.finish();
}
