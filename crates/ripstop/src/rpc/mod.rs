//! Typed calls between endpoints, with bulk data.
//!
//! A call runs **at most once** and always ends: in its reply, or in an [`Error`] that says whether the handler
//! may have run. Its deadline travels with it, and dropping it drops the handler.
//!
//! ```
//! use ripstop::rpc::{Client, Method, Server};
//! use ripstop::{Address, Endpoint};
//!
//! const GREET: Method<String, String> = Method::new("greet");
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let (here, there) = (Endpoint::bind(Address::LOOPBACK)?, Endpoint::bind(Address::LOOPBACK)?);
//! let server = Server::new(()).handle(GREET, async |_call, name| format!("Hello, {name}"));
//! tokio::spawn(server.serve(&there));
//!
//! let client = Client::new(&here, there.address());
//! assert_eq!(client.call(GREET, &"Ada".into()).await?, "Hello, Ada");
//! # Ok(()) }
//! ```

mod admission;
mod arguments;
mod client;
mod counters;
mod error;
mod exchange;
mod handler;
mod metadata;
mod middleware;
mod server;
mod serving;
mod task;
mod window;
mod wire;

use std::fmt;
use std::marker::PhantomData;

use serde::{Deserialize, Serialize};

pub use self::admission::Limits;
pub use self::client::Client;
pub use self::counters::{Counters, Ending};
pub use self::error::Error;
pub use self::handler::Call;
pub(crate) use self::handler::{Guarded, bounded_by_caller};
pub use self::metadata::{METADATA_MAX, Metadata};
pub use self::middleware::{Next, Reply};
pub use self::server::Server;
pub(crate) use self::wire::{decode, encode, parse_cancellation};
use crate::RegionHandle;
use crate::message::name_hash;

/// The most bytes that a call's arguments, or its reply, may serialise to.
///
/// Arguments over 4 KiB stay with the client until the server has room for the call, and a long reply stays
/// with the server until the client pulls it. Use [`Bytes`](bytes::Bytes) for byte strings, which serde copies
/// whole, or better a [`Bulk`].
pub const SIZE_MAX: usize = 256 << 20;

/// A method that takes an `A` and replies with an `R`. A method that can fail replies with a `Result`.
///
/// Values travel in [postcard]'s format, which has no field names: to change a type, add a method.
pub struct Method<A, R> {
    name: &'static str,
    id: u64,
    types: PhantomData<fn(A) -> R>,
}

impl<A, R> Method<A, R> {
    /// Its id on the wire is the 64-bit FNV-1a hash of its name, and so is the same in every build.
    pub const fn new(name: &'static str) -> Self {
        Method { name, id: name_hash(name), types: PhantomData }
    }
}

impl<A, R> Clone for Method<A, R> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<A, R> Copy for Method<A, R> {}

impl<A, R> fmt::Debug for Method<A, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Method").field(&self.name).finish()
    }
}

/// Memory that a client has lent for one call, by [`Client::call_with`]. It goes in the arguments, and the
/// handler reaches it through [`Call::pull`] and [`Call::push`]. It may be passed on to other servers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bulk(RegionHandle);

impl Bulk {
    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.0.len == 0
    }
}
