//! A call's arguments on their way to its handler.

use std::ops::Range;

use futures_util::future::BoxFuture;

use super::Call;
use super::server::Handler;
use super::wire::Refusal;
use crate::buffer::Memory;
use crate::reactor::{Reactor, arguments_tags};
use crate::{Address, Endpoint, Error, Operation, Result};

pub(super) enum Arguments {
    /// The request ends with them, from `start` on.
    InRequest { request: Vec<u8>, start: usize },
    /// The client of the call with this number keeps them until it is asked. Its message ends with them.
    WithClient { number: u64, place: Range<usize> },
}

impl Arguments {
    /// Yields the encoded reply, which is empty if the client has gone.
    #[inline]
    pub fn pass_to<S: Send + Sync + 'static>(
        self,
        handler: &Handler<S>,
        call: Call<S>,
    ) -> BoxFuture<'static, Vec<u8>> {
        match self {
            Arguments::InRequest { request, start } => handler(call, request, start),
            Arguments::WithClient { number, place } => {
                let handler = handler.clone();
                Box::pin(async move {
                    match fetch(call.endpoint(), call.client, number, place.end).await {
                        Ok(message) if message.len() == place.end => {
                            handler(call, message, place.start).await
                        }
                        Err(Error::Lost(..) | Error::Unreachable(_) | Error::Cancelled(_)) => Vec::new(),
                        _ => Refusal::BadArguments.encode(),
                    }
                })
            }
        }
    }
}

/// Two urgent messages do what a read would, without waiting behind the server's own reads and writes.
async fn fetch(endpoint: &Endpoint, client: Address, number: u64, len: usize) -> Result<Vec<u8>> {
    let (reactor, [prompt, answer]) = (endpoint.reactor(), arguments_tags(number));
    // Declared first, so that it is dropped after the receive.
    let mut unanswered = Unanswered(Some(reactor));
    let receive = Operation::start(
        reactor,
        Memory::Vec(Vec::new()),
        |mut ended| ended.result.map(|()| std::mem::take(ended.memory.vec())),
        |state, id| state.buffers.receive(id, Some(client), answer.into(), Some(len)),
    );
    endpoint.send_own(client, prompt, "").await?;
    let message = receive.await?;
    unanswered.0 = None;
    Ok(message)
}

/// Has the endpoint drop arguments that come when their call has ended.
struct Unanswered<'a>(Option<&'a Reactor>);

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        self.0.into_iter().for_each(|reactor| reactor.lock().expect_stray_replies());
    }
}
