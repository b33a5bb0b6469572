//! How much one call writes.

mod support;

use ripstop_engine::*;
use ripstop_memory::Span;
use support::{Endings, Frames, address};

const MIB: usize = 1 << 20;

#[test]
fn a_turn_of_a_long_write_is_bounded_by_its_bytes() {
    static BODY: [u8; 64 * MIB] = [0; 64 * MIB];
    let (mut engine, mut sink) = (Engine::new(Endings::default(), 0), Frames::default());
    engine.accept(address(1), false);
    let (peer, remote) = (engine.hold_peer(address(1)), Remote { key: 1, address: 0 });
    engine.write(&mut sink, peer, remote, &Span::from(&BODY[..]).into(), None, Options::default()).unwrap();
    let mut turns = vec![std::mem::take(&mut sink.1)];
    while engine.transmit(&mut sink) {
        turns.push(std::mem::take(&mut sink.1));
    }
    assert_eq!(turns.iter().sum::<usize>(), BODY.len());
    assert!(turns.iter().all(|&bytes| bytes <= 5 * MIB), "{turns:?}");
}
