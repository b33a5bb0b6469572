//! loom models of the ring and the doorbell, on the real code.

use std::io::stdin;
use std::sync::Arc;

use loom::thread;
use ripstop_memory::Span;

use super::bell::Bell;
use super::mapping::Mapping;
use super::ring::{Attention, Consumer, Pair, Producer, SLOTS};
use crate::record::{Kind, PAYLOAD_MAX, Prefix};

fn ring() -> (Arc<Pair>, Producer, Consumer) {
    (Arc::new(Mapping::new(stdin(), 0).unwrap()), Producer::new(0), Consumer::new(0))
}

fn bell() -> Arc<Bell> {
    Arc::new(Bell(Mapping::new(stdin(), 0).unwrap()))
}

fn write(producer: &mut Producer, pair: &Pair, len: usize, word: u64) -> bool {
    if len == 0 && producer.try_write(pair, &[word; 4], Span::EMPTY) {
        return true;
    }
    let prefix = Prefix::new(Kind::Frame, len);
    let room = producer.reserve(pair, prefix.size() / 64);
    if room {
        producer.write(pair, prefix, &[word; 4], Span::EMPTY, 0);
    }
    room
}

/// Leaves room for nothing, with the next record due at the ring's last slot.
fn fill(producer: &mut Producer, pair: &Pair) {
    let mut word = 0;
    while write(producer, pair, if word < 2 { PAYLOAD_MAX } else { 0 }, word) {
        word += 1;
    }
    assert_eq!(producer.produced(), SLOTS as u64 - 1);
}

#[test]
fn a_record_is_whole_when_it_is_seen() {
    loom::model(|| {
        let (pair, mut producer, mut consumer) = ring();
        let shared = pair.clone();
        let writer = thread::spawn(move || assert!(write(&mut producer, &shared, 8, 7)));
        assert!(consumer.next_short(&pair).is_none_or(|(header, _)| header == [7; 4]));
        writer.join().unwrap();
    });
}

#[test]
fn a_sleeper_sees_the_record_or_is_woken() {
    loom::model(|| {
        let ((pair, mut producer, consumer), bell) = (ring(), bell());
        consumer.watch(&pair, false);
        let (shared, their_bell) = (pair.clone(), bell.clone());
        let writer = thread::spawn(move || {
            write(&mut producer, &shared, 8, 7);
            matches!(producer.attention(&shared), Attention::Doorbell(bit) if their_bell.ring(bit))
        });
        consumer.look_away(&pair, 5);
        let sleeps = !consumer.is_ready(&pair) && bell.fall_asleep();
        assert!(writer.join().unwrap() || !sleeps);
    });
}

#[test]
fn no_ring_of_the_bell_is_lost() {
    loom::model(|| {
        let bell = bell();
        bell.ring(1);
        let theirs = bell.clone();
        let ringer = thread::spawn(move || theirs.ring(2));
        let mut heard = Vec::new();
        bell.take(|bit| heard.push(bit));
        let sleeps = bell.fall_asleep();
        assert!(ringer.join().unwrap() || !sleeps || heard.contains(&2));
        bell.take(|bit| heard.push(bit));
        assert_eq!(heard, [1, 2]);
    });
}

#[test]
fn a_producer_that_waits_for_room_sees_it_or_is_woken() {
    loom::model(|| {
        let (pair, mut producer, mut consumer) = ring();
        fill(&mut producer, &pair);
        let shared = pair.clone();
        let reader = thread::spawn(move || {
            assert!(consumer.next(&shared).unwrap().is_some_and(|record| record.header == [0; 4]));
            consumer.commit(&shared);
            consumer.look_away(&shared, 0);
            consumer.take_wish(&shared)
        });
        // These two wrap round, and the second lands in the slot that is being read.
        let wrote = write(&mut producer, &pair, 0, 98) && write(&mut producer, &pair, 0, 99);
        let sleeps = !wrote && producer.want_room(&pair);
        assert!(reader.join().unwrap() || !sleeps);
    });
}
