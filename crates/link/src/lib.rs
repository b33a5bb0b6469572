//! The links of one endpoint, between its engine and its paths.
//!
//! A **link** is the whole conversation with one incarnation of one peer. A **path** is one ring pair, socket or
//! queue pair that carries it. A link numbers what it sends and keeps it until it is acknowledged, so it can drop
//! any path at any moment and send again on another. Resuming, failing over and striping are that one mechanism.
//! Shared memory cannot break while both ends live, so it is not numbered.
//!
//! Nothing here does I/O or reads a clock. Paths and the time come from a [`Driver`], which is the runtime or
//! the simulator.

#![forbid(unsafe_code)]

mod accept;
mod backoff;
mod claims;
mod config;
mod context;
mod control;
mod dial;
mod dial_failure;
mod driver;
mod foreign;
mod gaps;
pub mod handshake;
mod inbound;
mod inspection;
mod intruders;
mod link;
mod links;
mod outbound;
mod probe;
mod receive;
mod routes;
mod send;
mod spares;
mod stripe;
mod watch;

pub use backoff::backoff;
pub use config::{Config, EARLY_MAX, NETWORKS_MAX, RETRY, Role, Sizes, TICK};
pub use driver::{Closed, Driver, Fault, Health, Notice, Origin, PathId, Receiver, Route, deliver_chunk};
pub use foreign::Handover;
pub use inspection::Contact;
pub use link::{Reason, Stage};
pub use links::Links;
pub use receive::Inlet;
