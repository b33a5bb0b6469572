//! Each attack on seeded random input. The fuzzer goes much deeper; what it finds is added here.

fn play(attack: fn(&[u8]), seeds: u64) {
    for seed in 0..seeds {
        let mut random = fastrand::Rng::with_seed(seed);
        // An odd byte makes a sequence go on.
        let input: Vec<u8> = (0..1024).map(|_| random.u8(..) | u8::from(random.u8(..) > 40)).collect();
        assert!(std::panic::catch_unwind(|| attack(&input)).is_ok(), "seed {seed}");
    }
}

#[test]
fn altered_greetings() {
    play(ripstop_hostile::handshake, 2000);
}

/// Bytes that are mostly zeros alter little, so handshakes get as far as their welcomes.
#[test]
fn greetings_out_of_turn_and_between_strangers() {
    for seed in 0..4000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let input: Vec<u8> = (0..64).map(|_| u8::from(random.u8(..5) < 2)).collect();
        assert!(std::panic::catch_unwind(|| ripstop_hostile::handshake(&input)).is_ok(), "seed {seed}");
    }
}

#[test]
fn forged_frames() {
    play(ripstop_hostile::stream, 4000);
}

#[test]
fn scribbled_rings() {
    play(ripstop_hostile::ring, 1000);
}

#[test]
fn false_numbers() {
    play(ripstop_hostile::link, 20_000);
}

#[test]
fn forged_stock_frames() {
    play(ripstop_hostile::stock, 20_000);
}
