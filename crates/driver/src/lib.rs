//! Drives any C libfabric, ours or another, through its public interface, as a C program would.

#![allow(unsafe_code)]

mod hints;
mod library;
mod link;
pub mod mpi;
mod overhear;

pub use hints::Hint;
pub use library::{Library, Offer, Wishes};
pub use link::{Buffer, Link};

/// What went wrong.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error(transparent)]
    Load(#[from] libloading::Error),
    #[error("{call}: {reason}")]
    Call { call: &'static str, reason: String },
}

/// The result of a call.
pub type Result<T = ()> = std::result::Result<T, Error>;
