//! Memory whose owner has promised to keep it, so that it need be registered only once.
//!
//! Nothing else is cached, because nothing tells us when other memory is freed.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use ripstop_abi::verbs::{IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_MW_BIND};
use ripstop_memory::{Span, SpanMut};

use super::bulk::PINNED_MIN;
use super::device::{Device, Mr};
use crate::carried::Work;
use crate::process::lock;

/// Overlapping pins are rare, so a search looks at only this many.
const CANDIDATES: usize = 8;

/// By start, and a number that tells apart those with the same.
static PINS: Mutex<BTreeMap<(usize, u64), Pinned>> = Mutex::new(BTreeMap::new());

struct Pinned {
    memory: ripstop_memory::Scatter,
    /// Each is made by the first transfer on its device.
    registrations: Vec<Arc<Mr>>,
    unregistrable: bool,
}

/// The promise. Dropping it ends the registrations that no transfer is using.
pub struct Pin((usize, u64));

impl Pin {
    /// `None` for memory so short that it is always copied.
    pub fn new(memory: SpanMut<'static>) -> Option<Pin> {
        static PINS_MADE: AtomicU64 = AtomicU64::new(0);
        (memory.len() >= PINNED_MIN).then(|| {
            let key = (memory.as_ptr().addr(), PINS_MADE.fetch_add(1, Relaxed));
            lock(&PINS).insert(
                key,
                Pinned { memory: memory.into(), registrations: Vec::new(), unregistrable: false },
            );
            Pin(key)
        })
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let pinned = lock(&PINS).remove(&self.0);
        drop(pinned);
    }
}

/// The registration of pinned memory that holds all of `bytes`.
pub fn find(device: &Arc<Device>, bytes: Span<'_>, work: &Work) -> Option<Arc<Mr>> {
    let (start, mut pins) = (bytes.as_ptr().addr(), lock(&PINS));
    let mut nearest = pins.range_mut(..=(start, u64::MAX)).rev().take(CANDIDATES);
    let (_, pinned) = nearest
        .find(|((first, _), it)| start + bytes.len() <= first + it.memory.len() && !it.unregistrable)?;
    if let Some(known) = pinned.registrations.iter().find(|known| Arc::ptr_eq(&known.device, device)) {
        return Some(known.clone());
    }
    // The memory may be read-only.
    let register = |access| Mr::new(device, pinned.memory.at(0).as_span(), IBV_ACCESS_MW_BIND | access);
    let made = register(IBV_ACCESS_LOCAL_WRITE).or_else(|_| register(0)).ok().map(Arc::new);
    work.registrations.add(1);
    pinned.unregistrable = made.is_none();
    pinned.registrations.extend(made.clone());
    made
}
