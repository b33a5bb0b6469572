//! What a peer sees while an engine winds down.

mod support;

use ripstop_engine::*;
use ripstop_memory::{Gather, Span, SpanMut};
use support::{Endings, Frames, address};

#[test]
fn a_receive_fails_if_its_sender_closes_after_they_have_matched() {
    let [mut sender, mut receiver] = [(); 2].map(|()| Engine::new(Endings::default(), 0));
    let (inward, mut frames) = (receiver.accept(address(1), false), Frames::default());
    sender.accept(address(0), false);
    let (peer, body) = (sender.hold_peer(address(0)), Gather::from(Span::from(&b"body"[..])));
    let announced = Options { level: Level::Matched, ..Options::default() };
    sender.send(&mut frames, peer, Label::default(), &body, announced).unwrap();
    let buffer = SpanMut::from(vec![0; 4].leak());
    receiver.receive(Selector::default(), buffer.into(), Options::default()).unwrap();

    sender.wind_down();
    while sender.transmit(&mut frames) {}
    frames.0.iter().for_each(|header| receiver.handle_frame(inward, header, Span::EMPTY).unwrap());
    let causes: Vec<_> = receiver.reporter().0.iter().map(|it| it.failure.map(|it| it.cause)).collect();
    assert_eq!(causes, [Some(Cause::Reset)]);
}
