//! The limits that take too much memory to reach through the C API, set low.

mod support;

use ripstop_engine::*;
use ripstop_memory::{Gather, Scatter, Span};
use support::{Endings, Frames, address};

/// Has a new peer send empty messages until neither side has more to say, and returns its link.
fn visit(server: &mut Engine<Endings>, port: u16, count: u64, level: Level) -> LinkId {
    let mut client = Engine::new(Endings::default(), 0);
    let (inward, outward) = (server.accept(address(port), false), client.accept(address(0), false));
    let (peer, mut frames) = (client.hold_peer(address(0)), Frames::default());
    for _ in 0..count {
        let label = Label { tag: Some(port.into()), data: None };
        client
            .send(&mut frames, peer, label, &Gather::EMPTY, Options { level, ..Options::default() })
            .unwrap();
    }
    while !frames.0.is_empty() {
        frames.0.drain(..).for_each(|it| server.handle_frame(inward, &it, Span::EMPTY).unwrap());
        while server.transmit(&mut frames) {}
        frames.0.drain(..).for_each(|it| client.handle_frame(outward, &it, Span::EMPTY).unwrap());
        while client.transmit(&mut frames) {}
    }
    inward
}

fn has_message_from(server: &mut Engine<Endings>, port: u16) -> bool {
    server.has_waiting(Selector { tag: Some(port.into()), ..Selector::default() })
}

#[test]
fn beyond_their_limit_the_longest_departed_lose_all_their_messages_and_the_living_none() {
    let cost = 100 * limits::MESSAGE_OVERHEAD;
    let limits = Limits { departed_bytes: 4 * cost, ..Limits::new(1 << 20) };
    let mut server = Engine::with_limits(Endings::default(), limits);
    visit(&mut server, 1, 100, Level::Sent);
    for port in 2..=6 {
        assert_eq!(server.stalls(), []);
        let link = visit(&mut server, port, 100, Level::Sent);
        server.handle_ending(link, Ending::Goodbye);
    }
    assert_eq!((server.stalls(), server.usage().departed), (vec![Limit::Departed], 3 * cost));
    let kept: Vec<u16> = (1..=6).filter(|&port| has_message_from(&mut server, port)).collect();
    assert_eq!(kept, [1, 4, 5, 6]);
}

#[test]
fn one_peer_can_announce_two_million_messages() {
    let mut server = Engine::new(Endings::default(), 1 << 20);
    visit(&mut server, 1, limits::TRANSMITS_MAX as u64, Level::Matched);
    assert!(server.usage().messages >= 2_000_000);
}

#[test]
fn a_peer_at_the_limit_of_announcements_is_a_stall_until_one_is_received() {
    let limits = Limits { announcements: 1000, ..Limits::new(1 << 20) };
    let mut server = Engine::with_limits(Endings::default(), limits);
    visit(&mut server, 1, 600, Level::Matched);
    assert_eq!((server.usage().messages, server.stalls()), (500, vec![Limit::Announcements]));
    visit(&mut server, 2, 100, Level::Matched);
    assert_eq!(server.usage().messages, 600);

    server
        .receive(Selector { tag: Some(1), ..Selector::default() }, Scatter::EMPTY, Options::default())
        .unwrap();
    assert_eq!((server.reporter().0.len(), server.stalls()), (1, vec![]));
}
