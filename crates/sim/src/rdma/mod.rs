//! Modelled RDMA adapters, under the real verbs path.
//!
//! The model is as strict as the specification, and panics where real hardware would overflow a queue, refuse a
//! verb or move the wrong pages. It reads and writes memory only as each packet passes, in any order within a write.

mod hca;
mod memory;
mod objects;
mod packets;
pub mod speed;
mod wire;

use ripstop_transport::verbs::Features;

pub use self::packets::Packets;
pub use self::wire::{Manner, SharedFabric};

/// Nanoseconds of a processor's time.
mod cost {
    pub const POST: u64 = 100;
    pub const POLL: u64 = 50;
    pub const COMPLETION: u64 = 100;
    /// Making a queue pair, connecting it or destroying it. Each is a command to the firmware.
    pub const QUEUE_PAIR: u64 = 200_000;
    pub const WINDOW: u64 = 20_000;
    /// From posting a bind or an invalidation until its completion.
    pub const BIND: u64 = 1000;
    /// Asking the kernel whether any pages have changed.
    pub const WATCH: u64 = 300;

    /// That includes ending it.
    pub fn registration(len: usize) -> u64 {
        10_000 + ((60_000 * len as u64) >> 20)
    }

    /// Of pages that the adapter has already. New ones cost what they do in a registration.
    pub fn prefetch(len: usize) -> u64 {
        3000 + ((10_000 * len as u64) >> 20)
    }

    /// Into a packet or out of one, at 12 GB/s.
    pub fn copy(len: usize) -> u64 {
        len as u64 / 12
    }
}

/// How a family of adapters differs from the others, as far as their drivers show.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    pub name: &'static str,
    features: Features,
    resizes: bool,
    /// It says when a failed queue pair has taken its last buffer from a shared queue.
    says_drained: bool,
    /// A queue pair's completions vanish with it.
    drops_completions: bool,
}

const MLX5: Profile = Profile {
    name: "mlx5",
    features: Features {
        shared_receives: 32_767,
        completions: 4_194_303,
        windows: true,
        reads: 16,
        on_demand: true,
        survives_fork: true,
        message_max: 1 << 30,
        lockable: usize::MAX,
    },
    resizes: true,
    says_drained: true,
    drops_completions: true,
};

const PINS: Features = Features { on_demand: false, ..MLX5.features };
const NO_SRQ: Features = Features { shared_receives: 0, ..PINS };

pub const PROFILES: [Profile; 6] = [
    MLX5,
    Profile { name: "irdma", features: NO_SRQ, ..MLX5 },
    Profile { name: "hns", features: PINS, resizes: false, ..MLX5 },
    Profile { name: "bnxt_re", features: Features { windows: false, ..PINS }, ..MLX5 },
    Profile { name: "erdma", features: Features { windows: false, ..NO_SRQ }, resizes: false, ..MLX5 },
    Profile {
        name: "rxe",
        features: Features { completions: 32_767, message_max: 8 << 20, ..PINS },
        says_drained: false,
        drops_completions: false,
        ..MLX5
    },
];
