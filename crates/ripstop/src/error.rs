//! How operations fail.

use std::fmt;

use ripstop_engine::{Cause, Failure, PostError};

use crate::Address;

/// The result of most things in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a failed operation may have done at its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// No peer has seen or will see any effect of it, so it is safe to repeat.
    NeverLeft,
    /// The peer may have the whole message, or any part of a write or an update.
    Unknown,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Outcome::NeverLeft => "it never left",
            Outcome::Unknown => "its outcome is unknown",
        })
    }
}

/// Why an operation failed. Nothing is ever sent again behind the caller's back.
///
/// ```
/// # use ripstop::{Address, Endpoint, Error, Outcome};
/// # ripstop::block_on(async {
/// let endpoint = Endpoint::bind(Address::LOOPBACK)?;
/// let gone = Endpoint::bind(Address::LOOPBACK)?.address();
/// let failed = endpoint.peer(gone).send(1, "anyone?").await.unwrap_err();
/// assert_eq!(failed.error, Error::Unreachable(gone));
/// assert_eq!(failed.error.outcome(), Outcome::NeverLeft);
/// # Ok::<(), Error>(()) }).unwrap();
/// ```
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No link could be made. A later operation dials again.
    #[error(
        "cannot reach {0:?}: check that it is running, that its address is whole, and that the keys and transports agree"
    )]
    Unreachable(Address),
    /// The peer died, closed or fell silent. A later operation dials again.
    #[error("the link to {0:?} ended under the operation; {1}")]
    Lost(Address, Outcome),
    /// The peer turned down an access to its memory.
    #[error("{0}; {1}")]
    Denied(Denial, Outcome),
    /// The operation's deadline passed.
    #[error("the operation timed out; {0}")]
    TimedOut(Outcome),
    /// The caller cancelled the operation, or closed its endpoint.
    #[error("the operation was cancelled, or its endpoint closed; {0}")]
    Cancelled(Outcome),
    /// A message was longer than the receive could hold, and is gone.
    #[error("a message of {len} bytes is over the limit of {limit}; raise the limit, or send less at a time")]
    TooLong {
        /// The message's length.
        len: usize,
        /// What there was room for.
        limit: usize,
    },
    /// The endpoint has as many unfinished operations as it can hold.
    #[error("the endpoint has no room for another operation; let some finish first")]
    Full,
    /// The job has failed, and every later call on it or its windows fails the same way.
    #[error("the job has failed: rank {0} died, left, or gave up in the middle of a collective call")]
    RankLost(usize),
    /// The arguments make no sense.
    #[error("{0}")]
    Invalid(&'static str),
    /// An endpoint or a job could not be set up.
    #[error("{0}")]
    Setup(String),
}

/// What anything that starts on a closed endpoint ends with.
pub(crate) const CLOSED: Error = Error::Cancelled(Outcome::NeverLeft);

/// Why a peer turned down an access.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Denial {
    /// The region has been revoked, or never existed.
    #[error("the peer has revoked the region; ask it for a new handle")]
    Revoked,
    /// The access reaches past the end of the region.
    #[error("the access reaches past the end of the region")]
    OutOfBounds,
    /// The region's [`Access`](crate::Access) does not allow it.
    #[error("the region was not exposed for that kind of access")]
    Forbidden,
}

impl Error {
    /// What the operation may have done at its peer.
    pub fn outcome(&self) -> Outcome {
        use Error::*;
        match *self {
            Lost(_, outcome) | Denied(_, outcome) | TimedOut(outcome) | Cancelled(outcome) => outcome,
            RankLost(_) => Outcome::Unknown,
            Unreachable(_) | TooLong { .. } | Full | Invalid(_) | Setup(_) => Outcome::NeverLeft,
        }
    }

    pub(crate) fn from_failure(failure: Failure, peer: Address) -> Error {
        use ripstop_engine::Denial::*;
        let outcome = if failure.outcome_unknown { Outcome::Unknown } else { Outcome::NeverLeft };
        match failure.cause {
            Cause::Refused | Cause::Unreachable if !failure.outcome_unknown => Error::Unreachable(peer),
            Cause::Cancelled => Error::Cancelled(outcome),
            Cause::NoMemory | Cause::Denied(NoMemory) if !failure.outcome_unknown => Error::Full,
            Cause::BadBuffer => Error::Invalid("part of the buffer lies beyond the end of its mapped file"),
            Cause::Denied(OutOfBounds | BadMemory) => Error::Denied(Denial::OutOfBounds, outcome),
            Cause::Denied(Forbidden) => Error::Denied(Denial::Forbidden, outcome),
            Cause::Denied(_) => Error::Denied(Denial::Revoked, outcome),
            _ => Error::Lost(peer, outcome),
        }
    }

    pub(crate) fn from_refusal(refusal: PostError) -> Error {
        match refusal {
            PostError::Full | PostError::NoMemory => Error::Full,
            PostError::TooLong => Error::Invalid("the transfer is longer than this kind of operation allows"),
            PostError::Firewalled => {
                Error::Invalid("the peer is behind a firewall, and has no link to this endpoint")
            }
            PostError::Invalid(problem) => Error::Invalid(problem),
        }
    }

    pub(crate) fn setup(problem: impl fmt::Display) -> Error {
        Error::Setup(problem.to_string())
    }
}

/// An error, and the buffer that the operation had been lent. `?` turns it into the error.
pub struct Failed<B, E = Error> {
    /// What went wrong.
    pub error: E,
    /// The caller's again. After a failed receive or read it is empty, and keeps its capacity.
    pub buffer: B,
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Error {
        failed.error
    }
}

/// The buffer is left out, since it may be gigabytes.
impl<B, E: fmt::Debug> fmt::Debug for Failed<B, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Failed").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<B, E: fmt::Display> fmt::Display for Failed<B, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B, E: std::error::Error> std::error::Error for Failed<B, E> {}
