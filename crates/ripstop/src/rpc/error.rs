//! How calls fail.

use super::{METADATA_MAX, SIZE_MAX};
use crate::{Failed, Outcome};

/// Why a call has no reply.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The server could not be reached or was lost, the deadline passed, or the endpoint closed.
    #[error(transparent)]
    Link(#[from] crate::Error),
    /// The server has no handler for the method.
    #[error("the server has no method \"{0}\"")]
    UnknownMethod(&'static str),
    /// The arguments could not be serialised, or were not what the server's method takes.
    #[error("the arguments of \"{0}\" are not what the server takes; check that both sides define it alike")]
    BadArguments(&'static str),
    /// The arguments serialise to this many bytes, which is over [`SIZE_MAX`].
    #[error("{0} bytes of arguments are over the limit of {SIZE_MAX}; lend them as bulk data")]
    TooLarge(usize),
    /// The server is shutting down, and takes no new calls.
    #[error("the server is shutting down")]
    ShuttingDown,
    /// The handler, or a middleware, panicked. The server goes on.
    #[error("the handler of \"{0}\" panicked")]
    Panicked(&'static str),
    /// The handler ran, but its reply was too large, or not what the client's method returns.
    #[error(
        "the reply of \"{0}\" is too large, or not what the client expects; check that both sides define it alike"
    )]
    BadReply(&'static str),
    /// A middleware of the server refused the call, for this reason.
    #[error("the server refused the call: {0}")]
    Refused(String),
    /// The client's metadata takes this many bytes, which is over [`METADATA_MAX`].
    #[error("{0} bytes of metadata are over the limit of {METADATA_MAX}; pass long values as arguments")]
    MetadataTooLarge(usize),
}

impl Error {
    /// [`Outcome::NeverLeft`] if the handler has not run and will not, so that the call is safe to repeat.
    pub fn outcome(&self) -> Outcome {
        match self {
            Error::Link(error) => error.outcome(),
            Error::Panicked(_) | Error::BadReply(_) => Outcome::Unknown,
            Error::UnknownMethod(_)
            | Error::BadArguments(_)
            | Error::TooLarge(_)
            | Error::ShuttingDown
            | Error::Refused(_)
            | Error::MetadataTooLarge(_) => Outcome::NeverLeft,
        }
    }
}

impl<B> From<Failed<B, Error>> for Error {
    fn from(failed: Failed<B, Error>) -> Error {
        failed.error
    }
}
