//! An engine driven by its transports.
//!
//! An [`Endpoint`] binds an address, picks the best path to each peer, and makes progress when asked.
//! It has no lock and no thread of its own: whoever owns it decides how it is shared. A [`Waiter`] sleeps
//! until any of several endpoints has work.

#![forbid(unsafe_code)]

mod connected;
mod contexts;
mod endpoint;
pub mod hang_watcher;
mod injects;
pub mod interfaces;
mod native;
mod network;
pub mod pace;
mod parking;
mod poller_thread;
mod posts;
pub mod settings;
mod shared;
pub mod shared_log;
mod standby;
mod summary;
pub mod usage;
pub mod view;
mod wait;
mod watchdog;

pub use endpoint::{BindError, Endpoint};
pub use native::Totals;
pub use network::{Binding, Event, Observer, OtherNetworks, Request, open_registrar};
pub use parking::Parking;
pub use ripstop_engine::NameSecret;
pub use ripstop_link::Role;
pub use ripstop_link::handshake::{JobKey, NOTE_MAX};
pub use ripstop_os::process::layout::Layout;
pub use ripstop_os::process::probe::is_accessible;
pub use ripstop_os::process::{
    AtExit, Birth, Global, InChild, at_exit, at_fork, exit_began, lock, lock_or_give_up, random, spawn,
    with_stack, write_stderr,
};
pub use ripstop_os::sys::{PAGE_MIN, ask_for_short_slices, is_readable, pass_on_no_descriptors};
pub use ripstop_transport::SHORT_PAYLOAD_MAX;
pub use ripstop_transport::verbs::{Port, Unusable, choose as choose_verbs_port, ports as verbs_ports};
pub use settings::{Progress, Settings};
pub use summary::DirectBytes;
pub use wait::{Unmet, Waiter};
pub use watchdog::{Alarm, Alarms, Watchdog};

const _: () = assert!(ripstop_engine::limits::FRAME_PAYLOAD_MAX <= ripstop_transport::PAYLOAD_MAX);
const _: () = assert!(ripstop_link::EARLY_MAX <= ripstop_transport::shm::EARLY_MAX);
