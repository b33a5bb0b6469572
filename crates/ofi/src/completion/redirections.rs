//! Deferred work that is under way. It ends at a counter of its own, so it is posted with a token for its context.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::call::Result;
use crate::completion::router::Side;
use crate::completion::tally::Tally;

/// The high bits of every token, which no address has.
const TOKEN_MARK: u64 = 0xdefe << 48;

#[derive(Clone)]
pub struct Redirection {
    /// The caller's own.
    pub context: u64,
    pub side: Side,
    pub counter: Option<Arc<Tally>>,
    /// The endpoint's queue and counter hear of a success too.
    pub is_reported: bool,
}

#[derive(Default)]
pub struct Redirections {
    by_token: FxHashMap<u64, Redirection>,
    issued: u64,
}

impl Redirections {
    /// Gives the token.
    pub fn add(&mut self, redirection: Redirection) -> Result<u64> {
        self.by_token.try_reserve(1)?;
        self.issued += 1;
        self.by_token.insert(TOKEN_MARK + self.issued, redirection);
        Ok(TOKEN_MARK + self.issued)
    }

    #[inline]
    pub fn take(&mut self, token: u64) -> Option<Redirection> {
        if self.by_token.is_empty() { None } else { self.by_token.remove(&token) }
    }

    /// The operations of this side are being discarded, and must not be counted.
    pub fn forget(&mut self, side: Side) {
        self.by_token.retain(|_, it| it.side != side);
    }

    /// Of the oldest with this context.
    pub fn token_of(&self, context: u64) -> Option<u64> {
        self.by_token.iter().filter(|(_, it)| it.context == context).map(|(&token, _)| token).min()
    }
}
