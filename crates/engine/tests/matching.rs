//! Matching against a model of two plain lists.

#[allow(dead_code)]
mod support;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ripstop_engine::*;
use ripstop_memory::{Gather, Scatter, Span};
use support::Frames;

/// Each ending's context, and the number of the message that it found.
#[derive(Default)]
struct Endings(Vec<(u64, Option<u64>)>);

impl Reporter for Endings {
    fn report(&mut self, completion: &Completion, _: &Peers) {
        self.0.push((completion.context, completion.data));
    }
}

#[derive(Clone, Copy, Debug)]
struct Wish {
    source: Option<usize>,
    tag: Option<u64>,
    ignore: u64,
}

impl Wish {
    fn takes(&self, source: usize, tag: Option<u64>) -> bool {
        let masked = |tag: Option<u64>| tag.map(|tag| tag & !self.ignore);
        self.source.is_none_or(|wanted| wanted == source) && masked(self.tag) == masked(tag)
    }
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Arrive(usize, Option<u64>),
    Receive(Wish),
    Peek(Wish, bool),
    Cancel(usize),
}

fn step() -> impl Strategy<Value = Step> {
    let tag = || prop::option::weighted(0.9, 0..8u64);
    let wish = || {
        (prop::option::of(0..3usize), tag(), prop_oneof![Just(0), 0..8u64, Just(u64::MAX)])
            .prop_map(|(source, tag, ignore)| Wish { source, tag, ignore: tag.map_or(0, |_| ignore) })
    };
    prop_oneof![
        5 => (0..3usize, tag()).prop_map(|(source, tag)| Step::Arrive(source, tag)),
        5 => wish().prop_map(Step::Receive),
        1 => (wish(), any::<bool>()).prop_map(|(wish, discard)| Step::Peek(wish, discard)),
        1 => (0..8usize).prop_map(Step::Cancel),
    ]
}

/// Rounds of receives that are nearly all of one class, each followed by most of its messages in any order.
fn rounds() -> impl Strategy<Value = Vec<Step>> {
    let ignore = prop_oneof![40 => Just(0), 1 => Just(1)];
    let round = prop::collection::vec((0..3usize, 0..12u64, ignore), 1..40).prop_flat_map(|posts| {
        let wish = |&(source, tag, ignore)| Wish { source: Some(source), tag: Some(tag), ignore };
        let receives: Vec<_> = posts.iter().map(wish).map(Step::Receive).collect();
        let arrivals: Vec<_> =
            posts.iter().map(|&(source, tag, _)| Step::Arrive(source, Some(tag))).collect();
        let most = prop::sample::subsequence(arrivals, posts.len() * 3 / 4..=posts.len()).prop_shuffle();
        let other = prop::option::weighted(0.2, (step(), any::<prop::sample::Index>()));
        (most, other).prop_map(move |(mut arrivals, other)| {
            if let Some((step, place)) = other {
                arrivals.insert(place.index(arrivals.len() + 1), step);
            }
            [receives.clone(), arrivals].concat()
        })
    });
    prop::collection::vec(round, 1..8).prop_map(|rounds| rounds.concat())
}

fn play(steps: Vec<Step>) {
    let address = |port: usize| support::address(1 + port as u16);
    let mut engine = Engine::new(Endings::default(), 1 << 20);
    let links = [0, 1, 2].map(|source| engine.accept(address(source), false));
    let peers = [0, 1, 2].map(|source| engine.hold_peer(address(source)));
    let selector =
        |Wish { source, tag, ignore }| Selector { source: source.map(|source| peers[source]), tag, ignore };
    let mut posted: Vec<(u64, Wish)> = Vec::new();
    let mut waiting: Vec<(u64, usize, Option<u64>)> = Vec::new();

    for (number, step) in (0..).zip(steps) {
        let options = Options { context: number, ..Options::default() };
        let oldest = |wish: Wish| waiting.iter().position(|&(_, source, tag)| wish.takes(source, tag));
        let expected = match step {
            Step::Arrive(source, tag) => {
                let (mut sender, mut frames) = (Engine::new(Endings::default(), 0), Frames::default());
                sender.accept(address(9), false);
                let (peer, label) = (sender.hold_peer(address(9)), Label { tag, data: Some(number) });
                sender.send(&mut frames, peer, label, &Gather::EMPTY, options).unwrap();
                engine.handle_frame(links[source], &frames.0[0], Span::EMPTY).unwrap();
                let taker = posted.iter().position(|(_, wish)| wish.takes(source, tag));
                waiting.extend(taker.is_none().then_some((number, source, tag)));
                taker.map(|index| (posted.remove(index).0, Some(number)))
            }
            Step::Receive(wish) => {
                engine.receive(selector(wish), Scatter::EMPTY, options).unwrap();
                let found = oldest(wish);
                posted.extend(found.is_none().then_some((number, wish)));
                found.map(|index| (number, Some(waiting.remove(index).0)))
            }
            Step::Peek(wish, discard) => {
                engine
                    .peek(selector(wish), if discard { Peek::Discard } else { Peek::Look }, options)
                    .unwrap();
                let found =
                    oldest(wish).map(|index| if discard { waiting.remove(index) } else { waiting[index] });
                Some((number, found.map(|message| message.0)))
            }
            Step::Cancel(index) => (index < posted.len()).then(|| {
                let (context, _) = posted.remove(index);
                assert!(engine.cancel(context));
                (context, None)
            }),
        };
        engine.transmit(&mut Frames::default());
        assert_eq!(std::mem::take(&mut engine.reporter().0), Vec::from_iter(expected));
        assert_eq!((engine.usage().operations, engine.usage().messages), (posted.len(), waiting.len()));
        assert_eq!(engine.waiting(usize::MAX).len(), posted.len());
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn the_oldest_that_fits_is_taken(steps in prop::collection::vec(step(), 0..300)) {
        play(steps);
    }

    #[test]
    fn the_oldest_that_fits_is_taken_from_the_middle_of_a_burst(steps in rounds()) {
        play(steps);
    }
}
