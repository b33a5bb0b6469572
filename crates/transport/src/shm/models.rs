//! loom models of the ring and the doorbell, on the real code.

use std::io::stdin;
use std::sync::Arc;

use loom::thread;
use ripstop_memory::Span;

use super::bell::Bell;
use super::mapping::Mapping;
use super::ring::{Attention, Consumer, Pair, Producer, SLOTS};
use crate::record::{Kind, PAYLOAD_MAX, Prefix};

fn ring() -> (Producer, Consumer) {
    let pair = Pair::new(stdin(), 0).unwrap();
    (Producer::new(&pair, 0), Consumer::new(&pair, 0))
}

fn bell() -> Arc<Bell> {
    Arc::new(Bell(Mapping::new(stdin(), 0).unwrap()))
}

fn write(producer: &mut Producer, len: usize, word: u64) -> bool {
    if len == 0 && producer.try_write(&[word; 4], Span::EMPTY).is_some() {
        return true;
    }
    let prefix = Prefix::new(Kind::Frame, len);
    let room = producer.reserve(prefix.size() / 64);
    if room {
        producer.write(prefix, &[word; 4], Span::EMPTY, 0);
    }
    room
}

/// Leaves room for nothing, with the next record due at the ring's last slot.
fn fill(producer: &mut Producer) {
    let mut word = 0;
    while write(producer, if word < 2 { PAYLOAD_MAX } else { 0 }, word) {
        word += 1;
    }
    assert_eq!(producer.produced(), SLOTS as u64 - 1);
}

#[test]
fn a_record_is_whole_when_it_is_seen() {
    loom::model(|| {
        let (mut producer, mut consumer) = ring();
        let writer = thread::spawn(move || assert!(write(&mut producer, 8, 7)));
        assert!(consumer.next_short().is_none_or(|(header, _)| header == [7; 4]));
        writer.join().unwrap();
    });
}

#[test]
fn a_sleeper_sees_the_record_or_is_woken() {
    loom::model(|| {
        let ((mut producer, consumer), bell) = (ring(), bell());
        consumer.watch(false);
        let their_bell = bell.clone();
        let writer = thread::spawn(move || {
            write(&mut producer, 8, 7);
            matches!(producer.attention(), Attention::Doorbell(bit) if their_bell.ring(bit))
        });
        consumer.look_away(5);
        let sleeps = !consumer.is_ready() && bell.fall_asleep();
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
        let (mut producer, mut consumer) = ring();
        fill(&mut producer);
        let reader = thread::spawn(move || {
            assert!(consumer.next().unwrap().is_some_and(|record| record.header == [0; 4]));
            consumer.commit();
            consumer.look_away(0);
            consumer.take_wish()
        });
        // These two wrap round, and the second lands in the slot that is being read.
        let wrote = write(&mut producer, 0, 98) && write(&mut producer, 0, 99);
        let sleeps = !wrote && producer.want_room();
        assert!(reader.join().unwrap() || !sleeps);
    });
}
