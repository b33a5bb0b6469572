//! loom models of the ring, the doorbell and offers, on the real code. `scripts/loom --weaken` shows that they can fail.

use std::io::stdin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicBool;
use loom::thread;
use ripstop_memory::Span;

use super::bell::Bell;
use super::mapping::{Mapping, fence};
use super::ring::{Attention, Consumer, Pair, Producer, SLOTS};
use super::single_copy::State;
use crate::record::{Kind, PAYLOAD_MAX, Prefix};

/// Stands for bytes that are plainly copied. loom fails a model in which a write is not ordered with every other use.
#[derive(Clone)]
struct Payload(Arc<UnsafeCell<()>>);

impl Payload {
    #[allow(clippy::arc_with_non_send_sync)]
    fn new() -> Self {
        Payload(Arc::new(UnsafeCell::new(())))
    }

    fn read(&self) {
        self.0.with(|_| ());
    }

    fn write(&self) {
        self.0.with_mut(|_| ());
    }
}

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
        assert!(consumer.next_frame().is_none_or(|(header, _)| header == [7; 4]));
        writer.join().unwrap();
    });
}

#[test]
fn a_long_or_pooled_payload_is_whole_when_its_record_is_seen() {
    loom::model(|| {
        let ((mut producer, mut consumer), payload) = (ring(), Payload::new());
        let theirs = payload.clone();
        let writer = thread::spawn(move || {
            theirs.write();
            assert!(write(&mut producer, 100, 7));
        });
        if let Some(record) = consumer.next().unwrap() {
            assert_eq!(record.header, [7; 4]);
            payload.read();
        }
        writer.join().unwrap();
    });
}

#[test]
fn slots_and_chunks_are_used_again_only_after_they_have_been_read() {
    loom::model(|| {
        let ((mut producer, mut consumer), payload) = (ring(), Payload::new());
        write(&mut producer, 100, 7);
        let theirs = payload.clone();
        let reader = thread::spawn(move || {
            assert!(consumer.next().unwrap().is_some());
            theirs.read();
            consumer.commit();
        });
        if producer.refresh() == producer.produced() {
            payload.write();
        }
        reader.join().unwrap();
    });
}

#[test]
fn an_old_payload_never_passes_for_a_record() {
    loom::model(|| {
        let pair = Pair::new(stdin(), 0).unwrap();
        let (mut producer, mut consumer) = (Producer::new(&pair, 0), Consumer::new(&pair, 0));
        let mut pass = |producer: &mut Producer, len| {
            assert!(write(producer, len, 0) && consumer.next().unwrap().is_some());
            consumer.commit();
        };
        // The second slot gets a payload that looks like an empty frame of the next lap. Four lines precede the slots.
        pass(&mut producer, PAYLOAD_MAX);
        pair.word(5 * 8).store(Prefix::new(Kind::Frame, 0).encode() | 2, Relaxed);
        pass(&mut producer, PAYLOAD_MAX);
        let rest = SLOTS - producer.produced() as usize;
        pass(&mut producer, 64 * (rest - 1));
        assert_eq!(producer.produced(), SLOTS as u64);

        let writer = thread::spawn(move || assert!(write(&mut producer, 0, 7)));
        assert!(consumer.next_frame().is_none() || !consumer.is_ready());
        writer.join().unwrap();
    });
}

#[test]
fn a_sleeper_sees_the_record_or_is_woken() {
    loom::model(|| {
        let ((mut producer, consumer), bell) = (ring(), bell());
        // As an endpoint that has never slept asks to. There is no second look here.
        consumer.watch(true);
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
fn the_record_is_there_when_the_bell_is_heard() {
    loom::model(|| {
        let ((mut producer, consumer), bell) = (ring(), bell());
        // Another link of its group has rung, so the summary brings no news of this one.
        bell.ring(1);
        let theirs = bell.clone();
        let writer = thread::spawn(move || {
            write(&mut producer, 8, 7);
            theirs.ring(2);
        });
        bell.take(|bit| assert!(bit == 1 || consumer.is_ready()));
        writer.join().unwrap();
    });
}

/// Or else a group could be cleared before its bit is set, and the bit be left with no summary. loom never reorders two
/// swaps, so this looks at an earlier write instead, while the first group is being listed.
#[test]
fn the_summary_is_seen_only_after_all_that_came_before_it() {
    loom::model(|| {
        let ((mut producer, consumer), bell) = (ring(), bell());
        bell.ring(1);
        let theirs = bell.clone();
        let writer = thread::spawn(move || {
            write(&mut producer, 8, 7);
            theirs.ring(64);
        });
        let mut was_ready = None;
        bell.take(|bit| assert!(*was_ready.get_or_insert_with(|| consumer.is_ready()) || bit == 1));
        writer.join().unwrap();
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

#[test]
fn all_that_a_peer_did_is_seen_with_its_close() {
    loom::model(|| {
        let ((mut our_producer, mut their_consumer), (mut their_producer, our_consumer)) = (ring(), ring());
        write(&mut our_producer, 8, 7);
        let peer = thread::spawn(move || {
            assert!(their_consumer.next_frame().is_some());
            write(&mut their_producer, 8, 8);
            their_producer.say_goodbye();
            their_consumer.close();
        });
        if our_producer.has_closed() {
            assert!(our_consumer.is_ready() && our_consumer.heard_goodbye());
            assert_eq!(our_producer.refresh(), our_producer.produced());
        }
        peer.join().unwrap();
    });
}

#[test]
fn all_that_a_peer_wrote_is_seen_with_its_goodbye() {
    loom::model(|| {
        let (mut producer, consumer) = ring();
        let peer = thread::spawn(move || {
            write(&mut producer, 8, 7);
            producer.say_goodbye();
        });
        assert!(!consumer.heard_goodbye() || consumer.is_ready());
        peer.join().unwrap();
    });
}

#[test]
fn an_offered_buffer_is_read_only_between_its_offer_and_its_end() {
    loom::model(|| {
        let ((producer, consumer), buffer) = (ring(), Payload::new());
        let theirs = buffer.clone();
        let reader = thread::spawn(move || {
            let (line, claim) = (consumer.offer_line(), State::Claimed { thread: 1 });
            if line.change(State::Open, claim) {
                assert_eq!((line.len(), line.proof()), (3, 9));
                theirs.read();
                assert!(line.change(claim, State::Read { len: 3 }));
            }
        });
        let line = producer.offer_line();
        buffer.write();
        line.open(b"abc"[..].into(), 9);
        thread::yield_now();
        if matches!(line.state(), State::Read { .. }) || line.change(State::Open, State::Withdrawn) {
            buffer.write();
        }
        reader.join().unwrap();
    });
}

#[test]
fn a_reader_that_was_seen_outside_its_call_finds_the_offer_empty() {
    loom::model(|| {
        let (producer, consumer) = ring();
        producer.offer_line().open(b"abc"[..].into(), 9);
        // What `/proc` says of the reader. The kernel fences when it lets a thread run.
        let is_running = Arc::new(AtomicBool::new(false));
        let theirs = is_running.clone();
        let reader = thread::spawn(move || {
            theirs.store(true, Relaxed);
            fence(SeqCst);
            consumer.offer_line().len()
        });
        producer.offer_line().empty();
        let is_waited_for = is_running.load(Relaxed);
        assert!(reader.join().unwrap() == 0 || is_waited_for);
    });
}
