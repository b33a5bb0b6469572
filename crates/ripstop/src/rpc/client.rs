//! Making calls.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use futures_util::future::{Either, select};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::exchange::{Exchange, Outgoing};
use super::window::{Place, Window};
use super::wire::{Extras, Header, REQUEST_MAX, Refusal, decode, encode};
use super::{Bulk, Error, Metadata, Method, SIZE_MAX, bounded_by_caller};
use crate::timer::{Sleep, after};
use crate::{Access, Address, Buffer, BufferMut, Endpoint, Failed, Outcome, Region};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// A call that found the server's queue full asks again after this long, and then twice as long each time.
const PAUSE_MIN: Duration = Duration::from_millis(1);
const PAUSE_MAX: Duration = Duration::from_millis(64);

/// Calls one server. Clones are cheap, and any number of calls may be under way: 1,024 at the server, and
/// the rest waiting here.
///
/// Every call has a deadline, 30 s by default. One that a handler makes also ends by the handler's own.
#[derive(Clone, Debug)]
pub struct Client {
    endpoint: Endpoint,
    server: Address,
    timeout: Duration,
    deadline: Option<Instant>,
    metadata: Metadata,
    link: Arc<Link>,
}

/// What clones share.
#[derive(Debug, Default)]
struct Link {
    window: Window,
    warm: AtomicBool,
}

impl Client {
    /// A client of the server at this address. Nothing is dialled until the first call.
    pub fn new(endpoint: &Endpoint, server: Address) -> Client {
        let (endpoint, metadata, link) = (endpoint.clone(), Metadata::default(), Arc::default());
        Client { endpoint, server, timeout: DEFAULT_TIMEOUT, deadline: None, metadata, link }
    }

    /// The server's address.
    pub fn server(&self) -> Address {
        self.server
    }

    /// A clone that gives each call this long.
    pub fn with_timeout(&self, timeout: Duration) -> Client {
        Client { timeout, deadline: None, ..self.clone() }
    }

    /// A clone whose calls all end by this time.
    pub fn with_deadline(&self, deadline: Instant) -> Client {
        Client { deadline: Some(deadline), ..self.clone() }
    }

    /// A clone whose calls also carry these keys and values, for handlers and middleware to
    /// [read](super::Call::metadata). A key that it has already gets the new value.
    ///
    /// With more than [`METADATA_MAX`](super::METADATA_MAX) bytes in all, its calls fail with
    /// [`Error::MetadataTooLarge`].
    pub fn with_metadata(
        &self,
        pairs: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
    ) -> Client {
        Client { metadata: self.metadata.with(pairs), ..self.clone() }
    }

    /// Calls a method.
    ///
    /// **If it is dropped**, or times out, the server is told, and drops the handler if that has not finished.
    pub async fn call<A: Serialize, R: DeserializeOwned>(
        &self,
        method: Method<A, R>,
        arguments: &A,
    ) -> Result<R, Error> {
        self.call_lending(method, arguments, 0).await
    }

    /// Calls a method, and lends the server `memory` until the call ends, however it ends. `arguments` is
    /// given the handle to pass.
    ///
    /// ```
    /// # use ripstop::rpc::{Bulk, Call, Client, Method, Server};
    /// # use ripstop::{Access, Address, Endpoint};
    /// const FILL: Method<(Bulk, u8), bool> = Method::new("fill");
    ///
    /// async fn fill(call: Call<()>, (bulk, byte): (Bulk, u8)) -> bool {
    ///     call.push(&bulk, 2..4, vec![byte; 2]).await.is_ok()
    /// }
    ///
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let (here, there) = (Endpoint::bind(Address::LOOPBACK)?, Endpoint::bind(Address::LOOPBACK)?);
    /// # tokio::spawn(Server::new(()).handle(FILL, fill).serve(&there));
    /// # let client = Client::new(&here, there.address());
    /// let (pushed, memory) = client.call_with(FILL, vec![0; 5], Access::Write, |bulk| (bulk, 7)).await?;
    /// assert_eq!((pushed, memory), (true, vec![0, 0, 7, 7, 0]));
    /// # Ok(()) }
    /// ```
    pub async fn call_with<A: Serialize, R: DeserializeOwned, B: BufferMut>(
        &self,
        method: Method<A, R>,
        memory: B,
        access: Access,
        arguments: impl FnOnce(Bulk) -> A,
    ) -> Result<(R, B), Failed<B, Error>> {
        self.lend(method, self.endpoint.expose(memory, access), arguments).await
    }

    /// The same, for memory that the server only reads, such as [`Bytes`](bytes::Bytes).
    pub async fn call_with_read_only<A: Serialize, R: DeserializeOwned, B: Buffer>(
        &self,
        method: Method<A, R>,
        memory: B,
        arguments: impl FnOnce(Bulk) -> A,
    ) -> Result<(R, B), Failed<B, Error>> {
        self.lend(method, self.endpoint.expose_read_only(memory), arguments).await
    }

    async fn lend<A: Serialize, R: DeserializeOwned, B: Buffer>(
        &self,
        method: Method<A, R>,
        region: Region<B>,
        arguments: impl FnOnce(Bulk) -> A,
    ) -> Result<(R, B), Failed<B, Error>> {
        let bulk = Bulk(region.handle());
        match self.call_lending(method, &arguments(bulk), bulk.len()).await {
            Ok(reply) => Ok((reply, region.revoke())),
            Err(error) => Err(Failed { error, buffer: region.revoke() }),
        }
    }

    async fn call_lending<A: Serialize, R: DeserializeOwned>(
        &self,
        method: Method<A, R>,
        arguments: &A,
        lent: usize,
    ) -> Result<R, Error> {
        let mut now = Instant::now();
        let deadline = bounded_by_caller(self.deadline.unwrap_or_else(|| after(now, self.timeout)));
        let _place = match self.link.window.try_take() {
            Some(place) => place,
            None => {
                let place = Box::pin(self.wait_for_place(deadline)).await?;
                now = Instant::now();
                place
            }
        };
        let mut pause = PAUSE_MIN;
        while let Some(left) = deadline.checked_duration_since(now).filter(|left| !left.is_zero()) {
            let header = Header {
                method: method.id.to_le_bytes(),
                milliseconds: left.as_millis() as u64 + 1,
                lent,
                extras: None,
            };
            let request = self.pack(header, method.name, arguments)?;
            let reply =
                match Exchange::new(self.endpoint.reactor(), self.server, &self.link.warm, request, deadline)
                    .await
                {
                    Ok(reply) => reply,
                    Err(crate::Error::TooLong { .. }) => return Err(Error::BadReply(method.name)),
                    Err(error) => return Err(error.into()),
                };
            return match decode(&reply).unwrap_or(Err(Refusal::BadReply)) {
                Ok(reply) => Ok(reply),
                Err(Refusal::Busy) => {
                    Sleep::until(self.endpoint.reactor(), deadline.min(Instant::now() + pause)).await;
                    (now, pause) = (Instant::now(), PAUSE_MAX.min(2 * pause));
                    continue;
                }
                Err(Refusal::ShuttingDown) => Err(Error::ShuttingDown),
                Err(Refusal::UnknownMethod) => Err(Error::UnknownMethod(method.name)),
                Err(Refusal::BadArguments) => Err(Error::BadArguments(method.name)),
                Err(Refusal::Panicked) => Err(Error::Panicked(method.name)),
                Err(Refusal::BadReply) => Err(Error::BadReply(method.name)),
                Err(Refusal::ByMiddleware(reason)) => Err(Error::Refused(reason)),
            };
        }
        Err(crate::Error::TimedOut(Outcome::NeverLeft).into())
    }

    async fn wait_for_place(&self, deadline: Instant) -> crate::Result<Place<'_>> {
        match select(pin!(self.link.window.take()), Sleep::until(self.endpoint.reactor(), deadline)).await {
            Either::Left((place, _)) => Ok(place),
            Either::Right(_) if Instant::now() < deadline => Err(crate::error::CLOSED),
            Either::Right(_) => Err(crate::Error::TimedOut(Outcome::NeverLeft)),
        }
    }

    fn pack<'a>(
        &'a self,
        mut header: Header<'a>,
        name: &'static str,
        arguments: &impl Serialize,
    ) -> Result<Outgoing, Error> {
        self.metadata.check()?;
        let metadata = self.metadata.as_bytes();
        header.extras = (!metadata.is_empty()).then_some(Extras { metadata, elsewhere: None });
        let start = |header: &Header| encode(header, Vec::with_capacity(64)).expect("numbers can be encoded");
        let request = start(&header);
        let header_len = request.len();
        let request = encode(arguments, request).ok_or(Error::BadArguments(name))?;
        if request.len() <= REQUEST_MAX {
            return Ok(Outgoing { request, arguments: None });
        } else if request.len() - header_len > SIZE_MAX {
            return Err(Error::TooLarge(request.len() - header_len));
        }
        header.extras = Some(Extras { metadata, elsewhere: Some(header_len..request.len()) });
        Ok(Outgoing { request: start(&header), arguments: Some(request) })
    }
}
