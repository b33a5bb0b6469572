//! Lists and direct accesses are revoked, cancelled, stopped and killed at seeded moments, and no byte lands after an ending.
//!
//! Memory that has been given back is filled with poison, which must still be there once the peer has done all that it can.

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;
use ripstop::{
    Access, Blocks, Endpoint, Error, Notice, Op, Outcome, Pages, RegionHandle, Transport, Writable,
};

use crate::support::{Child, MIB, endpoints, listen, on_both_transports, pages_of, play, say};

on_both_transports!(a_revoked_region_is_out_of_every_peers_reach, an_ended_list_touches_nothing);

const LEN: usize = 16 * MIB;
const BLOCK: usize = 16 << 10;
const POISON: u8 = 0xdd;
/// What the peer writes, and what is read from it.
const DATA: u8 = 0x11;
const SEEDS: u64 = 40;

fn scattered(rng: &mut Rng) -> Blocks {
    let mut starts: Vec<_> = (0..LEN).step_by(BLOCK).collect();
    rng.shuffle(&mut starts);
    Blocks::new(starts.into_iter().map(|start| (start, start, BLOCK))).unwrap()
}

fn is_all(bytes: &[u8], value: u8) -> bool {
    bytes.chunks(BLOCK).all(|block| *block == [value; BLOCK][..block.len()])
}

fn pause(rng: &mut Rng) {
    std::thread::sleep(Duration::from_micros(rng.u64(..1 << rng.clone().u32(..13))));
}

/// For each handle and way that it is told, it accesses the region until that fails. Two of the ways count
/// in the region, so it then says how many accesses succeeded, and whether one more may have.
#[test]
#[ignore = "a child process of other tests"]
fn accessor() {
    play(async |endpoint| {
        let (ours, blocks) =
            (endpoint.expose(vec![DATA; LEN], Access::Read), scattered(&mut Rng::with_seed(0)));
        let landing = endpoint.expose(vec![0; LEN], Access::Read);
        loop {
            let (handle, way): (RegionHandle, u8) = serde_json::from_str(&listen()).unwrap();
            let (remote, mut added) = (endpoint.remote(handle), 0u64);
            remote.read(0..1, Vec::new()).await.unwrap();
            say("begun");
            let error = loop {
                let outcome = match way {
                    0 => remote.write_blocks(&ours, &blocks).await,
                    1 => {
                        let next = (added + 1).to_le_bytes().repeat(MIB / 8);
                        remote.write(0..MIB, next).await.map(|_| added += 1).map_err(Error::from)
                    }
                    2 => remote.fetch_and_op(0, Op::Sum, 1u64).await.map(|_| added += 1),
                    _ => remote.read_blocks(&landing, &blocks).await,
                };
                if let Err(error) = outcome {
                    break error;
                }
            };
            let mut read = vec![0; LEN];
            landing.copy_out(0, &mut read).unwrap();
            assert!(!read.contains(&POISON), "it read the region after its revocation");
            assert!(matches!(error, Error::Denied(ripstop::Denial::Revoked, _)), "{error}");
            say(format_args!("{added} {}", error.outcome() == Outcome::Unknown));
        }
    });
}

async fn a_revoked_region_is_out_of_every_peers_reach(transport: Transport) {
    let ([owner], mut child) = (endpoints(transport), Child::start("endings::accessor", transport));
    // The same addresses serve every seed, so a peer that could still reach them would be caught later too.
    let mut pages = Pages::new(LEN).unwrap();
    for seed in 0..SEEDS {
        let (mut rng, way) = (Rng::with_seed(seed), seed % 4);
        pages.fill(0);
        let region = owner.expose(pages, Access::ReadWrite);
        child.tell(serde_json::to_string(&(region.handle(), way)).unwrap());
        assert_eq!(child.hear(), "begun");
        pause(&mut rng);
        let fate = ["running", "stopped", "stopped", "stopped", "killed"][rng.usize(..5)];
        match fate {
            "stopped" => child.stop(),
            "killed" => child.kill(),
            _ => {}
        }
        pages = region.revoke();
        let counted = &pages[..[0, MIB, 8, 0][way as usize]];
        let sums: BTreeSet<_> = counted.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect();
        pages.fill(POISON);
        if fate == "killed" {
            child = Child::start("endings::accessor", transport);
        } else {
            child.resume();
            let report = child.hear();
            let (added, maybe_more) = report.split_once(' ').unwrap();
            let least: u64 = added.parse().unwrap();
            let is_right = |sum| (least..=least + u64::from(maybe_more == "true")).contains(sum);
            assert!(
                sums.iter().all(is_right),
                "seed {seed}: the region has {sums:?}, and the peer says {report}"
            );
        }
        assert!(
            is_all(&pages, POISON),
            "seed {seed}: a byte landed after the revocation, from a peer that was {fate}"
        );
    }
}

/// For each line it exposes a fresh region of a vector or of pages, or revokes that and says whether it has poison in it.
#[test]
#[ignore = "a child process of other tests"]
fn owner() {
    async fn serve<B: Writable + std::ops::DerefMut<Target = [u8]>>(endpoint: &Endpoint, memory: B) {
        let region = endpoint.expose(memory, Access::ReadWrite);
        say(region.handle().key);
        listen();
        let mut memory = region.revoke();
        let has_poison = memory.contains(&POISON);
        memory.fill(0xff);
        say(has_poison);
    }
    play(async |endpoint| {
        loop {
            match listen().as_str() {
                "pages" => serve(&endpoint, pages_of(&vec![DATA; LEN])).await,
                _ => serve(&endpoint, vec![DATA; LEN]).await,
            }
        }
    });
}

async fn an_ended_list_touches_nothing(transport: Transport) {
    let ([endpoint], mut child) = (endpoints(transport), Child::start("endings::owner", transport));
    let (counter, mut noticed, mut cut_short) = (endpoint.counter(), 0, 0);
    for seed in 0..SEEDS {
        let mut rng = Rng::with_seed(seed);
        child.tell(if rng.bool() { "pages" } else { "vector" });
        let remote = endpoint.remote(RegionHandle {
            address: child.address,
            key: child.hear().parse().unwrap(),
            len: LEN,
        });
        let (ours, reads, blocks) =
            (endpoint.expose(vec![0; LEN], Access::Read), rng.bool(), scattered(&mut rng));
        let list = match (reads, Notice::count(counter.handle())) {
            (true, notice) => remote.read_blocks_then(&ours, &blocks, notice),
            (false, notice) => remote.write_blocks_then(&ours, &blocks, notice),
        };
        pause(&mut rng);
        let (is_stopped, mut is_revoked, mut is_dead) = (rng.bool(), false, false);
        if is_stopped {
            child.stop();
        }
        let outcome = match rng.u32(..4) {
            0 => list.cancel(),
            1 => list.timeout(Duration::from_micros(rng.u64(..3000))).await,
            2 => {
                child.kill();
                is_dead = true;
                list.await
            }
            _ => {
                child.resume();
                child.tell("revoke");
                is_revoked = true;
                list.await
            }
        };
        let mut bytes = vec![0; LEN];
        ours.copy_out(0, &mut bytes).unwrap();
        assert!(
            !reads || outcome.is_err() || is_all(&bytes, DATA),
            "seed {seed}: a read succeeded with wrong bytes"
        );
        assert!(!bytes.contains(&0xff), "seed {seed}: a region was read after its revocation");
        ours.copy_in(0, &vec![POISON; LEN]).unwrap();

        if is_dead {
            child = Child::start("endings::owner", transport);
        } else {
            child.resume();
            // This follows all that the list had sent.
            let _ = remote.fetch_and_op(1, Op::Sum, 0u64).await;
            if !is_revoked {
                child.tell("revoke");
            }
            assert_eq!(child.hear(), "false", "seed {seed}: a write read its source after its ending");
        }
        assert!(is_all(&ours.revoke(), POISON), "seed {seed}: a byte landed after {outcome:?}");

        // A notice that had left may have been cancelled too late, but only after every block.
        let count = endpoint.remote(counter.handle());
        count.accumulate(0..8, Op::Sum, &[0u64]).await.unwrap();
        let was_noticed = counter.value() > std::mem::replace(&mut noticed, counter.value());
        assert!(outcome.is_err() || was_noticed, "seed {seed}: no notice");
        assert!(!reads || !was_noticed || is_all(&bytes, DATA), "seed {seed}: a notice without its blocks");
        cut_short += u32::from(outcome.is_err());
    }
    assert!(cut_short > 0, "no list was ended early");
}
