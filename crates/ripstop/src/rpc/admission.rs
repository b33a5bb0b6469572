//! Which calls may run, and the queue of those that may not yet.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::arguments::Arguments;
use super::task::Interruption;
use super::wire::WINDOW;
use super::{Ending, Metadata};
use crate::{Address, Error, Result};

/// How much a server takes on at once, on each of its endpoints.
///
/// A call's bytes are its arguments and its bulk data, and then its reply until that has left. A call that
/// is over a byte limit by itself runs alone, but one with no loan and up to 4 KiB of arguments waits for no other's
/// loan. Calls without room wait, and clients take turns.
///
/// ```
/// # use ripstop::rpc::{Limits, Server};
/// let server = Server::new(()).limits(Limits { bytes: 64 << 20, ..Limits::default() });
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Calls in flight, 4,096 by default.
    pub calls: usize,
    /// One client's calls in flight, 256 by default.
    pub calls_per_client: usize,
    /// Bytes in flight, 1 GiB by default.
    pub bytes: usize,
    /// One client's bytes in flight, 256 MiB by default.
    pub bytes_per_client: usize,
    /// Calls that wait, at up to 4 KiB each and their metadata; 16,384 by default. Beyond that, clients are told
    /// to ask again later, which they do by themselves until their deadlines.
    pub queue: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Limits {
            calls: 4096,
            calls_per_client: 256,
            bytes: 1 << 30,
            bytes_per_client: 256 << 20,
            queue: 16_384,
        }
    }
}

impl Limits {
    pub(super) fn check(&self) -> Result<()> {
        let usable = self.calls.min(self.calls_per_client) > 0;
        usable.then_some(()).ok_or(Error::Invalid("a server's limits must let at least one call run"))
    }
}

pub(super) struct Request {
    pub ticket: Ticket,
    pub metadata: Metadata,
    pub arguments: Arguments,
}

/// A call, for as long as it counts against the limits.
#[derive(Clone, Copy)]
pub(super) struct Ticket {
    pub client: Address,
    pub number: u64,
    /// Its place among the server's methods, or the one after them.
    pub method: usize,
    pub deadline: Instant,
    pub bytes: usize,
    pub weight: Weight,
}

/// What a ticket's bytes are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Weight {
    /// Arguments that fit the request. The limit on calls bounds those, so loans do not hold them up.
    Light,
    /// Longer ones, or a loan.
    Heavy,
    Reply,
}

#[derive(Clone, Copy, Default)]
struct Load {
    calls: usize,
    /// Wide enough for any sum of what clients claim.
    bytes: u128,
    /// Those of them that are not of heavy calls.
    light_bytes: u128,
}

impl Load {
    fn of(ticket: &Ticket) -> Load {
        let bytes = ticket.bytes as u128;
        Load { calls: 1, bytes, light_bytes: if ticket.weight == Weight::Heavy { 0 } else { bytes } }
    }

    fn has_room(self, ticket: &Ticket, calls_max: usize, bytes_max: usize) -> bool {
        let held = if ticket.weight == Weight::Light { self.light_bytes } else { self.bytes };
        // A large call runs alone among its like, or a stream of light ones would keep it waiting for ever.
        let is_first =
            ticket.weight == Weight::Heavy && self.bytes == self.light_bytes && held <= bytes_max as u128;
        self.calls == 0
            || (self.calls < calls_max && (is_first || held + ticket.bytes as u128 <= bytes_max as u128))
    }

    fn change(&mut self, by: Load, change: fn(u128, u128) -> u128) {
        self.calls = change(self.calls as u128, by.calls as u128) as usize;
        (self.bytes, self.light_bytes) =
            (change(self.bytes, by.bytes), change(self.light_bytes, by.light_bytes));
    }
}

#[derive(Default)]
struct Account {
    load: Load,
    running: FxHashMap<u64, Arc<Interruption>>,
    waiting: VecDeque<Request>,
}

pub(super) struct Admission {
    limits: Limits,
    load: Load,
    /// Of the clients with anything in flight or waiting.
    accounts: FxHashMap<Address, Account>,
    /// The clients with calls waiting, each once.
    turns: VecDeque<Address>,
    waiting: usize,
}

impl Admission {
    pub fn new(limits: Limits) -> Self {
        Admission {
            limits,
            load: Load::default(),
            accounts: FxHashMap::default(),
            turns: VecDeque::new(),
            waiting: 0,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.accounts.is_empty()
    }

    fn load_of(&self, client: Address) -> Load {
        self.accounts.get(&client).map_or_else(Load::default, |account| account.load)
    }

    fn server_has_room(&self, ticket: &Ticket) -> bool {
        self.load.has_room(ticket, self.limits.calls, self.limits.bytes)
    }

    fn client_has_room(&self, ticket: &Ticket) -> bool {
        self.load_of(ticket.client).has_room(
            ticket,
            self.limits.calls_per_client,
            self.limits.bytes_per_client,
        )
    }

    /// Whether a new call has room, and would pass nobody who waits for the same room.
    pub fn may_start(&self, ticket: &Ticket) -> bool {
        let is_passed = |client: &Address| {
            let first = &self.accounts[client].waiting[0].ticket;
            (ticket.weight, first.weight) != (Weight::Light, Weight::Heavy)
                && (*client == ticket.client || self.client_has_room(first))
        };
        self.is_idle()
            || (self.server_has_room(ticket)
                && self.client_has_room(ticket)
                && !self.turns.iter().any(is_passed))
    }

    /// Whether a client takes its replies. One that only sends is not even told that it is refused.
    pub fn may_refuse(&self, client: Address) -> bool {
        self.load_of(client).calls < self.limits.calls_per_client.saturating_add(WINDOW)
    }

    /// Returns `false` if the queue is full.
    pub fn enqueue(&mut self, request: Request) -> bool {
        let client = request.ticket.client;
        let own = self.accounts.get(&client).map_or(0, |account| account.waiting.len());
        if self.waiting >= self.limits.queue || own >= WINDOW {
            return false;
        }
        self.turns.extend((own == 0).then_some(client));
        self.accounts.entry(client).or_default().waiting.push_back(request);
        self.waiting += 1;
        true
    }

    /// The next waiting call that has room. One that lacks only the server's holds up the others, so that
    /// small calls cannot starve a large one.
    pub fn dequeue(&mut self) -> Option<Request> {
        let first = |client| &self.accounts[client].waiting[0].ticket;
        let turn = self.turns.iter().position(|client| self.client_has_room(first(client)))?;
        if !self.server_has_room(first(&self.turns[turn])) {
            return None;
        }
        let client = self.turns.remove(turn)?;
        let waiting = &mut self.accounts.get_mut(&client)?.waiting;
        let request = waiting.pop_front();
        self.turns.extend((!waiting.is_empty()).then_some(client));
        self.waiting -= 1;
        self.close_if_unused(client);
        request
    }

    /// Counts a call that could not be answered at once.
    pub fn charge(&mut self, ticket: &Ticket, interruption: Arc<Interruption>) {
        let account = self.accounts.entry(ticket.client).or_default();
        account.running.insert(ticket.number, interruption);
        for load in [&mut account.load, &mut self.load] {
            load.change(Load::of(ticket), u128::saturating_add);
        }
    }

    pub fn release(&mut self, ticket: &Ticket) {
        let account = self.accounts.get_mut(&ticket.client).expect("it has been charged");
        account.running.remove(&ticket.number);
        for load in [&mut account.load, &mut self.load] {
            load.change(Load::of(ticket), u128::strict_sub);
        }
        self.close_if_unused(ticket.client);
    }

    /// Ends one of a client's calls, or all of them. Those that were waiting are `skipped`.
    pub fn cancel(
        &mut self,
        client: Address,
        number: Option<u64>,
        ending: Ending,
        mut skipped: impl FnMut(&Ticket),
    ) {
        let Some(account) = self.accounts.get_mut(&client) else { return };
        match number {
            Some(number) => account.running.get(&number).into_iter().for_each(|task| task.raise(ending)),
            None => account.running.values().for_each(|task| task.raise(ending)),
        }
        let before = account.waiting.len();
        account.waiting.retain(|Request { ticket, .. }| {
            let stays = number.is_some_and(|number| number != ticket.number);
            if !stays {
                skipped(ticket);
            }
            stays
        });
        self.waiting -= before - account.waiting.len();
        if before > 0 && account.waiting.is_empty() {
            self.turns.retain(|&other| other != client);
        }
        self.close_if_unused(client);
    }

    fn close_if_unused(&mut self, client: Address) {
        if self
            .accounts
            .get(&client)
            .is_some_and(|account| account.load.calls == 0 && account.waiting.is_empty())
        {
            self.accounts.remove(&client);
        }
    }
}
