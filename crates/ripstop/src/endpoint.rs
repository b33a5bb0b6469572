//! The async endpoint and its peers.

use std::fmt;
use std::sync::Arc;

use ripstop_runtime::view::Shown;

use crate::buffer::Memory;
use crate::buffer_table::{BufferTable, Ended};
use crate::message::check_tag;
use crate::operation::{with_buffer, with_message};
use crate::reactor::{Reactor, Slot};
use crate::{
    Access, Address, Buffer, BufferMut, Builder, Counter, Events, Failed, Message, Operation, Region,
    RegionHandle, Remote, Result, Stats, Tags, Writable,
};

/// An address, and links to any number of peers: shared memory to those on this host, and TCP to the rest.
///
/// Clones are cheap, and are the same endpoint. It closes with the last of them, [`Peer`]s and [`Region`]s
/// included. One thread serves it while no future does, and sleeps while nothing happens. A forked child
/// cannot use its parent's endpoints.
///
/// ```
/// use ripstop::{Address, Endpoint, Tags};
///
/// # #[tokio::main] async fn main() -> ripstop::Result<()> {
/// let (alice, bob) = (Endpoint::bind(Address::LOOPBACK)?, Endpoint::bind(Address::LOOPBACK)?);
/// alice.peer(bob.address()).send(7, "hello").await?;
///
/// let message = bob.receive(Tags::ANY).await?;
/// assert_eq!((message.source, message.tag, &message.body[..]), (alice.address(), 7, &b"hello"[..]));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Endpoint(Arc<Open>);

/// Futures hold only the reactor, so that a forgotten one cannot keep the endpoint open.
struct Open {
    reactor: Arc<Reactor>,
    _shown: Option<Shown>,
}

impl Drop for Open {
    fn drop(&mut self) {
        self.reactor.close();
    }
}

impl Endpoint {
    /// For the settings that [`Endpoint::bind`] leaves to the environment.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// Opens an endpoint at an [address](Builder::address).
    pub fn bind(address: impl Into<Address>) -> Result<Endpoint> {
        Endpoint::builder().address(address).bind()
    }

    pub(crate) fn start(buffers: BufferTable<Slot>, shown: bool) -> Result<Endpoint> {
        let reactor = Reactor::start(buffers)?;
        let _shown = shown.then(|| reactor.clone().show()).flatten();
        Ok(Endpoint(Arc::new(Open { reactor, _shown })))
    }

    pub(crate) fn reactor(&self) -> &Arc<Reactor> {
        &self.0.reactor
    }

    /// Where peers reach it.
    pub fn address(&self) -> Address {
        self.reactor().address
    }

    /// The peer at an address. A link is made on first use, and again after any failure.
    pub fn peer(&self, address: Address) -> Peer {
        Peer { endpoint: self.clone(), address }
    }

    /// Receives the oldest message from anybody with one of these tags, whatever its length.
    ///
    /// **Dropping it loses no message**, so it is safe in `select!`. One that it had already taken goes to
    /// the next receive that wants it, ahead of any that are waiting.
    pub fn receive(&self, tags: impl Into<Tags>) -> Operation<Result<Message>> {
        self.start_receive(None, tags.into(), Memory::Vec(Vec::new()), without_buffer)
    }

    /// The same, in place of a buffer's contents. The buffer grows if the message needs that.
    pub fn receive_into<B: BufferMut>(
        &self,
        tags: impl Into<Tags>,
        buffer: B,
    ) -> Operation<Result<Message<B>, Failed<B>>> {
        self.start_receive(None, tags.into(), buffer.lend(), with_message)
    }

    #[inline]
    fn start_receive<T>(
        &self,
        source: Option<Address>,
        tags: Tags,
        memory: Memory,
        conclude: fn(Ended) -> T,
    ) -> Operation<T> {
        Operation::start(self.reactor(), memory, conclude, |state, id| {
            check_tag(tags.tag).and_then(|()| state.receive(id, source, tags))
        })
    }

    /// Receives on one of the crate's own channels.
    pub(crate) fn receive_own(&self, source: Option<Address>, tag: u64) -> Operation<Result<Message>> {
        let post = |state: &mut crate::reactor::State, id| state.receive(id, source, tag.into());
        Operation::start(self.reactor(), Memory::Vec(Vec::new()), without_buffer, post)
    }

    /// Sends on one of the crate's own channels.
    #[inline]
    pub(crate) fn send_own(&self, to: Address, tag: u64, body: impl Buffer) -> Operation<Result<()>> {
        Operation::start(
            self.reactor(),
            body.lend(),
            |ended| ended.result,
            |state, id| state.send_own(id, to, tag),
        )
    }

    /// Lets peers reach `memory`, until the region is revoked or dropped.
    pub fn expose<B: Writable>(&self, memory: B, access: Access) -> Region<B> {
        Region::new(self, memory, access)
    }

    /// Lets peers read a buffer that need not be writable, such as [`Bytes`](bytes::Bytes) or a [`Mapping`](crate::Mapping).
    pub fn expose_read_only<B: Buffer>(&self, memory: B) -> Region<B> {
        Region::new(self, memory, Access::Read)
    }

    /// A number that peers can add to, and that can be awaited.
    pub fn counter(&self) -> Counter {
        Counter::new(self)
    }

    /// What it has done so far, and what it holds now.
    pub fn stats(&self) -> Stats {
        self.reactor().lock().buffers.stats()
    }

    /// The way into a region that a peer has exposed.
    pub fn remote(&self, handle: RegionHandle) -> Remote {
        Remote::new(self.clone(), handle)
    }

    /// What becomes of peers from now on.
    ///
    /// ```
    /// # use ripstop::{Address, Endpoint, PeerEvent};
    /// # #[tokio::main] async fn main() -> ripstop::Result<()> {
    /// let (server, client) = (Endpoint::bind(Address::LOOPBACK)?, Endpoint::bind(Address::LOOPBACK)?);
    /// let mut events = server.events();
    /// client.peer(server.address()).send(1, "goodbye").await?;
    /// client.close();
    /// assert_eq!(events.next().await, Some(PeerEvent::Closed(client.address())));
    /// # Ok(()) }
    /// ```
    pub fn events(&self) -> Events {
        Events::new(self.reactor())
    }

    /// Closes it now, for all clones. Unfinished operations end as cancelled, and regions are revoked.
    ///
    /// Like dropping the last clone, it blocks until what was reported as sent is with the peers' rings or
    /// kernels, giving up on a peer that takes nothing for the peer timeout. Drop regions of [`Pages`](crate::Pages) first, or
    /// they may be [copied](Region::revoke).
    pub fn close(&self) {
        self.reactor().close();
    }

    /// [`Endpoint::close`], on a thread of its own, so that no task is held up meanwhile. It goes on if the future is dropped.
    ///
    /// ```
    /// # use ripstop::{Address, Endpoint};
    /// # #[tokio::main] async fn main() -> ripstop::Result<()> {
    /// let (server, client) = (Endpoint::bind(Address::LOOPBACK)?, Endpoint::bind(Address::LOOPBACK)?);
    /// client.peer(server.address()).send(1, "last words").await?;
    /// client.close_async().await;
    /// assert_eq!(server.receive(1).await?.body, b"last words");
    /// # Ok(()) }
    /// ```
    pub fn close_async(&self) -> impl Future<Output = ()> + Send + use<> {
        let closed = Arc::new(async_lock::OnceCell::new());
        let close = {
            let (reactor, closed) = (self.reactor().clone(), closed.clone());
            move || _ = closed.get_or_init_blocking(|| reactor.close())
        };
        if ripstop_runtime::spawn("ripstop-close", close.clone()).is_err() {
            close();
        }
        async move { *closed.wait().await }
    }
}

fn without_buffer(ended: Ended) -> Result<Message> {
    Ok(with_message(ended)?)
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Endpoint").field(&self.address()).finish()
    }
}

/// Another endpoint, as seen from ours. It outlives links, and restarts of the process at its address.
///
/// ```
/// # use ripstop::{Address, Endpoint};
/// # #[tokio::main] async fn main() -> ripstop::Result<()> {
/// let (alice, bob) = (Endpoint::bind(Address::LOOPBACK)?, Endpoint::bind(Address::LOOPBACK)?);
/// let receive = bob.peer(alice.address()).receive(1);
/// let buffer = alice.peer(bob.address()).send(1, vec![42; 1 << 20]).await?;
/// assert_eq!(receive.await?.body, buffer);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Peer {
    endpoint: Endpoint,
    address: Address,
}

impl Peer {
    /// Its address.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Sends a message, and gives the buffer back. Messages to one peer match its receives in order.
    ///
    /// A short message ends as soon as the link has it and the peer has room for it, so it is lost if the
    /// peer dies just then. A long one, or one that the peer has no room for, waits for a receive.
    ///
    /// **If it is dropped**, the peer gets the whole message or none of it.
    #[inline]
    pub fn send<B: Buffer>(&self, tag: u64, body: B) -> Operation<Result<B, Failed<B>>> {
        Operation::start(self.endpoint.reactor(), body.lend(), with_buffer, |state, id| {
            check_tag(tag).and_then(|()| state.buffers.send(id, self.address, tag))
        })
    }

    /// Like [`Endpoint::receive`], from this peer alone. It cannot outwait the peer: it dials if there is no
    /// link, and fails if the peer is not there, dies or closes. What had wholly arrived is still received.
    pub fn receive(&self, tags: impl Into<Tags>) -> Operation<Result<Message>> {
        self.endpoint.start_receive(Some(self.address), tags.into(), Memory::Vec(Vec::new()), without_buffer)
    }

    /// The same, in place of a buffer's contents. The buffer grows if the message needs that.
    pub fn receive_into<B: BufferMut>(
        &self,
        tags: impl Into<Tags>,
        buffer: B,
    ) -> Operation<Result<Message<B>, Failed<B>>> {
        self.endpoint.start_receive(Some(self.address), tags.into(), buffer.lend(), with_message)
    }
}
