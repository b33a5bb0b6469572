//! A peer that writes anything to a stream, in records or not.

use std::time::Duration;

use arbitrary::{Arbitrary, Unstructured};
use ripstop_engine::Header;
use ripstop_transport::tcp::{Path, Patience, Staging};

use crate::victim::{LEN_MAX, Post, Victim};

pub const STEPS_MAX: usize = 64;
pub static FILLER: [u8; LEN_MAX] = [0xee; LEN_MAX];

/// A word of a header, drawn so that it often means something to the victim.
#[derive(Arbitrary)]
enum Word {
    Small(u8),
    Overheard { age: u8, index: u8 },
    Any(u64),
}

#[derive(Arbitrary)]
enum Length {
    Small(u8),
    Medium(u16),
    Overheard { age: u8 },
    Any(u64),
}

/// A frame that is near enough to a true one to get past the first checks.
#[derive(Arbitrary)]
pub struct Forgery {
    kind: u8,
    flags: u16,
    len: Length,
    words: [Word; 3],
    /// How many times the length its payload is, if that fits.
    bodies: u8,
}

impl Forgery {
    pub fn forge(&self, victim: &Victim) -> (Header, &'static [u8]) {
        let len = match self.len {
            Length::Small(len) => len.into(),
            Length::Medium(len) => u64::from(len) % LEN_MAX as u64,
            Length::Overheard { age } => victim.overheard(age)[0] >> 24,
            Length::Any(len) => len >> 24,
        };
        let [a, b, c] = self.words.each_ref().map(|word| match *word {
            Word::Small(word) => u64::from(word % 4),
            Word::Overheard { age, index } => victim.overheard(age)[usize::from(index % 4)],
            Word::Any(word) => word,
        });
        let payload = len as usize * usize::from(self.bodies % 3);
        let first = u64::from(self.kind % 25) | u64::from(self.flags & 0x1fff) << 8 | len << 24;
        ([first, a, b, c], &FILLER[..if payload <= LEN_MAX { payload } else { 0 }])
    }
}

#[derive(Arbitrary)]
enum Step<'a> {
    Post(Post),
    Frame(Forgery),
    Chunk { lane: u8, len: u16 },
    Noise(&'a [u8]),
}

/// The record decoder and the engine behind it must keep every promise, or end the link.
pub fn stream(input: &[u8]) {
    let patience = Patience { timeout: Duration::from_secs(30), idle: Duration::from_secs(30) };
    let (ours, theirs) = crate::socket_pair();
    let [mut attacker, mut link] =
        [ours, theirs].map(|socket| Path::accept(socket, ([127, 0, 0, 1], 1).into(), patience));
    let (mut victim, mut staging) = (Victim::new(), Staging::default());
    for step in Unstructured::new(input).arbitrary_iter().into_iter().flatten().flatten().take(STEPS_MAX) {
        match step {
            Step::Post(post) => victim.post(post),
            Step::Frame(forgery) => {
                let (header, payload) = forgery.forge(&victim);
                attacker.send(&header, payload.into());
            }
            Step::Chunk { lane, len } => {
                _ = attacker.push(lane % 4, FILLER[..usize::from(len) % LEN_MAX].into())
            }
            Step::Noise(bytes) => _ = rustix::io::write(&attacker, bytes),
        }
        attacker.flush();
        if link.poll(&mut staging, &mut victim).is_err() {
            break;
        }
        victim.transmit();
    }
    victim.finish();
}
