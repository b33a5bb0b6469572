//! Making calls.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use async_lock::{Semaphore, SemaphoreGuard};
use futures_util::future::{Either, select};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::wire::{Header, REQUEST_MAX, Refusal, WINDOW, decode, encode};
use super::{Bulk, Error, Method, SIZE_MAX, bounded_by_caller};
use crate::buffer::Memory;
use crate::endpoint::without_buffer;
use crate::message::Channel;
use crate::operation::{Sleep, after};
use crate::{Access, Address, Buffer, BufferMut, Endpoint, Failed, Operation, Outcome, Region};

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
    window: Arc<Semaphore>,
}

impl Client {
    /// A client of the server at this address. Nothing is dialled until the first call.
    pub fn new(endpoint: &Endpoint, server: Address) -> Client {
        let window = Arc::new(Semaphore::new(WINDOW));
        Client { endpoint: endpoint.clone(), server, timeout: DEFAULT_TIMEOUT, deadline: None, window }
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
        let _place = match self.window.try_acquire() {
            Some(place) => place,
            None => (self.wait_for_place(deadline).await?, now = Instant::now()).0,
        };
        let mut pause = PAUSE_MIN;
        while let Some(left) = deadline.checked_duration_since(now).filter(|left| !left.is_zero()) {
            let header = Header {
                method: method.id.to_le_bytes(),
                milliseconds: left.as_millis() as u64 + 1,
                lent,
                elsewhere: None,
            };
            let (request, _arguments) = self.pack(header, method.name, arguments)?;
            let reply = self.exchange(request, deadline, method.name).await?;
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
            };
        }
        Err(crate::Error::TimedOut(Outcome::NeverLeft).into())
    }

    async fn wait_for_place(&self, deadline: Instant) -> crate::Result<SemaphoreGuard<'_>> {
        match select(pin!(self.window.acquire()), Sleep::until(self.endpoint.reactor(), deadline)).await {
            Either::Left((place, _)) => Ok(place),
            Either::Right(_) if Instant::now() < deadline => Err(crate::error::CLOSED),
            Either::Right(_) => Err(crate::Error::TimedOut(Outcome::NeverLeft)),
        }
    }

    /// A request, and the region that holds its arguments if they do not fit in it.
    fn pack(
        &self,
        mut header: Header,
        name: &'static str,
        arguments: &impl Serialize,
    ) -> Result<(Vec<u8>, Option<Region>), Error> {
        let start = |header: &Header| encode(header, Vec::with_capacity(64)).expect("numbers can be encoded");
        let request = start(&header);
        let header_len = request.len();
        let request = encode(arguments, request).ok_or(Error::BadArguments(name))?;
        if request.len() <= REQUEST_MAX {
            return Ok((request, None));
        } else if request.len() - header_len > SIZE_MAX {
            return Err(Error::TooLarge(request.len() - header_len));
        }
        let region = self.endpoint.expose_read_only(request);
        header.elsewhere = Some((region.handle().key, header_len..region.handle().len));
        Ok((start(&header), Some(region)))
    }

    async fn exchange(
        &self,
        request: Vec<u8>,
        deadline: Instant,
        name: &'static str,
    ) -> Result<Vec<u8>, Error> {
        use crate::Error::{Cancelled, Lost, TimedOut, TooLong};
        let reactor = self.endpoint.reactor();
        let number = reactor.next_call.fetch_add(1, Relaxed);
        // It is declared first, so that it is dropped after the receive.
        let mut open = OpenCall { client: self, number: Some(number) };
        let (reply, sent) = {
            let state = &mut *reactor.lock();
            let reply =
                Operation::start_in(reactor, state, Memory::Vec(Vec::new()), without_buffer, |state, id| {
                    let limit = state.lender.message_limit();
                    state.lender.receive(
                        id,
                        Some(self.server),
                        Channel::Reply.tag(number).into(),
                        Some(limit),
                    )?;
                    state.set_deadline(id, deadline);
                    Ok(())
                });
            let sent = (!reply.ended_at_once()).then(|| {
                Operation::start_in(
                    reactor,
                    state,
                    Memory::Vec(request),
                    |ended| ended.result,
                    |state, id| state.lender.send(id, self.server, Channel::Request.tag(number)),
                )
            });
            (reply, sent)
        };
        let Some(sent) = sent else {
            open.number = None;
            return Ok(reply.await?.body);
        };
        if let Err(error) = sent.deadline(deadline).await {
            open.number.take_if(|_| error != TimedOut(Outcome::Unknown));
            return Err(error.into());
        }
        let reply = reply.await;
        open.number.take_if(|_| !matches!(reply, Err(TimedOut(_))));
        // The receive never left, but the request did.
        reply.map(|reply| reply.body).map_err(|error| match error {
            TimedOut(_) => TimedOut(Outcome::Unknown).into(),
            Cancelled(_) => Cancelled(Outcome::Unknown).into(),
            TooLong { .. } => Error::BadReply(name),
            _ => Lost(self.server, Outcome::Unknown).into(),
        })
    }
}

/// Cancels a call at the server, unless its number has been taken away.
struct OpenCall<'a> {
    client: &'a Client,
    number: Option<u64>,
}

impl Drop for OpenCall<'_> {
    fn drop(&mut self) {
        let (Some(number), Client { endpoint, server, .. }) = (self.number, self.client) else { return };
        endpoint.reactor().lock().expect_stray_replies();
        // The server has the deadline too, so this need not wait long for one that is stopped.
        endpoint.send_own(*server, Channel::Request.tag(number), "").timeout(DEFAULT_TIMEOUT).detach();
    }
}
