//! A reporter and a sink that only keep what they are given.

use std::net::SocketAddr;

use ripstop_engine::*;
use ripstop_memory::Span;

#[derive(Default)]
pub struct Endings(pub Vec<Completion>);

impl Reporter for Endings {
    fn report(&mut self, completion: &Completion, _: &Peers) {
        self.0.push(*completion);
    }
}

/// The headers, and how many bytes have been pushed.
#[derive(Default)]
pub struct Frames(pub Vec<Header>, pub usize);

impl Sink for Frames {
    fn dial(&mut self, _: LinkId, _: Destination) {}

    fn send(&mut self, _: LinkId, header: &Header, _: Span<'_>) -> bool {
        self.0.push(*header);
        true
    }

    fn push(&mut self, _: LinkId, _: Lane, bytes: Span<'_>, _: Option<Loan>) -> Result<usize, Unreadable> {
        let taken = bytes.len().min(256 << 10);
        self.1 += taken;
        Ok(taken)
    }

    fn owe(&mut self, _: LinkId, _: Debt) {}

    fn eager_max(&self, _: LinkId) -> usize {
        0
    }

    fn hang_up(&mut self, _: LinkId) {}
}

pub fn address(port: u16) -> SocketAddr {
    ([127, 0, 0, 1], port).into()
}
