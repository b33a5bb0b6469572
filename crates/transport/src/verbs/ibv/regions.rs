//! Registering regions for peers' adapters to reach.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ripstop_abi::verbs::*;
use ripstop_engine::{Pinned, Registrar, SHIFT_BITS, Target};
use ripstop_memory::SpanMut;
use ripstop_os::process::random;

use super::device::{Device, Mr};

/// Regions may have this share of the limit on locked memory. Links need some for their packets.
const LOCKABLE_SHARE: usize = 2;

pub struct Regions(pub Arc<Device>);

/// Counts against that share for as long as it lives.
struct Charge(Arc<Device>, usize);

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.region_bytes.fetch_sub(self.1, Relaxed);
    }
}

impl Registrar for Regions {
    fn device(&self) -> u64 {
        Arc::as_ptr(&self.0).addr() as u64
    }

    fn register(
        &self,
        memory: SpanMut<'_>,
        [read, write]: [bool; 2],
        address: Option<u64>,
    ) -> Option<Pinned> {
        let (device, start, len) = (&self.0, memory.as_ptr().addr() as u64, memory.len());
        let address = address.unwrap_or_else(|| start + (u64::from_ne_bytes(random()) & SHIFT_BITS));
        // An adapter translates whole pages.
        let is_aligned = (address ^ start).is_multiple_of(rustix::param::page_size() as u64);
        if !is_aligned || !device.survives_fork || device.context.is_inherited() {
            return None;
        }
        let (before, charge) = (device.region_bytes.fetch_add(len, Relaxed), Charge(device.clone(), len));
        // There is no relaxed ordering here: a program may watch for one write to know that another has landed.
        let remote = u32::from(read) * IBV_ACCESS_REMOTE_READ + u32::from(write) * IBV_ACCESS_REMOTE_WRITE;
        let register = |access| Mr::new(device, memory.as_span(), access, Some(address));
        let mr = if before + len > device.lockable / LOCKABLE_SHARE {
            Err(std::io::Error::other("regions have half of ulimit -l"))
        } else {
            // Pages that are pinned only for reading may be left behind by the program's next write.
            register(remote | IBV_ACCESS_LOCAL_WRITE)
                .or_else(|error| if write { Err(error) } else { register(remote) })
        };
        let mr = mr
            .inspect_err(|error| log::warn!("a region of {len} bytes is served by its process: {error}"))
            .ok()?;
        Some(Pinned { start: Target { address, key: mr.keys().1 }, hold: Box::new((mr, charge)) })
    }
}
