//! Flow control: a sender spends credit on each message, and the receiver grants it again once the
//! message is consumed. So what a receiver holds never exceeds what it has lent.

use std::ops::{Index, IndexMut};

use crate::engine::Violation;
use crate::limits::{
    ANNOUNCEMENTS_BUDGET, ANNOUNCEMENTS_INITIAL, ANNOUNCEMENTS_STEADY, BYTES_INITIAL, BYTES_STEADY,
};

/// What credit is counted in. Announcements are apart so that full buffers cannot block them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Currency {
    Bytes,
    Announcements,
}

impl Currency {
    pub(crate) const ALL: [Currency; 2] = [Currency::Bytes, Currency::Announcements];

    fn initial(self) -> usize {
        [BYTES_INITIAL, ANNOUNCEMENTS_INITIAL][self as usize]
    }

    fn steady(self) -> usize {
        [BYTES_STEADY, ANNOUNCEMENTS_STEADY][self as usize]
    }
}

/// One `T` for each currency.
pub(crate) struct Each<T>([T; 2]);

impl<T> Each<T> {
    pub(crate) fn new(make: impl FnMut(Currency) -> T) -> Self {
        Each(Currency::ALL.map(make))
    }
}

impl<T> Index<Currency> for Each<T> {
    type Output = T;

    #[inline]
    fn index(&self, currency: Currency) -> &T {
        &self.0[currency as usize]
    }
}

impl<T> IndexMut<Currency> for Each<T> {
    #[inline]
    fn index_mut(&mut self, currency: Currency) -> &mut T {
        &mut self.0[currency as usize]
    }
}

/// The sender's side of a link's credit.
pub(crate) struct Purse {
    pub credit: usize,
    /// The peer has been told that we ran short, and has not granted anything since.
    pub asked: bool,
    /// The peer has granted something, so the traffic is more than a new link's credit covers.
    pub topped_up: bool,
}

impl Purse {
    pub(crate) fn new(currency: Currency) -> Self {
        Purse { credit: currency.initial(), asked: false, topped_up: false }
    }
}

/// The receiver's side. The window is `unspent + held + freed`.
pub(crate) struct Account {
    window: usize,
    /// With the sender, or on its way in either direction.
    unspent: usize,
    /// Ours to grant.
    freed: usize,
    /// What the sender ran short of, until it is granted something.
    shortage: usize,
}

impl Account {
    /// A message has arrived.
    #[inline]
    pub(crate) fn charge(&mut self, cost: usize) -> Result<(), Violation> {
        self.unspent = self.unspent.checked_sub(cost).ok_or(Violation("a message without credit"))?;
        Ok(())
    }

    /// A message is gone. Returns whether a grant is due.
    #[inline]
    pub(crate) fn free(&mut self, cost: usize) -> bool {
        self.freed += cost;
        self.is_due()
    }

    /// Whether a message may arrive and be gone again with no grant falling due.
    #[inline(always)]
    pub(crate) fn is_quiet_after(&self, cost: usize) -> bool {
        cost <= self.unspent && self.shortage == 0 && self.freed + cost < self.window / 4
    }

    /// Such a message has.
    #[inline(always)]
    pub(crate) fn pass(&mut self, cost: usize) {
        self.unspent -= cost;
        self.freed += cost;
    }

    #[inline]
    pub(crate) fn is_due(&self) -> bool {
        self.freed > 0 && (self.shortage > 0 || self.freed >= self.window / 4)
    }

    /// Whether any message holds credit of this account.
    pub(crate) fn is_in_use(&self) -> bool {
        self.window > self.unspent + self.freed
    }

    /// The sender is waiting, and there is nothing to grant.
    pub(crate) fn is_hungry(&self) -> bool {
        self.shortage > 0 && self.freed == 0
    }

    /// What a grant would be for.
    pub(crate) fn grantable(&self) -> usize {
        self.freed
    }

    /// The grant has left.
    pub(crate) fn granted(&mut self) {
        self.unspent += std::mem::take(&mut self.freed);
        self.shortage = 0;
    }
}

/// An endpoint's budget, shared out among its links.
///
/// Every link gets the initial window, even beyond the budget; only growth must fit in it.
pub(crate) struct Bank {
    currency: Currency,
    budget: usize,
    /// All windows, and `orphaned`.
    lent: usize,
    /// Held by messages whose link is gone.
    orphaned: usize,
    accounts: usize,
}

impl Bank {
    pub(crate) fn new(currency: Currency, bytes: usize) -> Self {
        let budget = [bytes, ANNOUNCEMENTS_BUDGET][currency as usize];
        Bank { currency, budget, lent: 0, orphaned: 0, accounts: 0 }
    }

    pub(crate) fn lent(&self) -> usize {
        self.lent
    }

    pub(crate) fn is_full_of_orphans(&self) -> bool {
        self.orphaned > self.budget
    }

    pub(crate) fn open(&mut self) -> Account {
        let window = self.currency.initial();
        self.lent += window;
        self.accounts += 1;
        Account { window, unspent: window, freed: 0, shortage: 0 }
    }

    pub(crate) fn close(&mut self, account: &Account) {
        self.lent -= account.unspent + account.freed;
        self.orphaned += account.window - account.unspent - account.freed;
        self.accounts -= 1;
    }

    pub(crate) fn free_orphan(&mut self, cost: usize) {
        self.lent -= cost;
        self.orphaned -= cost;
    }

    /// The sender could not pay `amount`: doubles its window, if the budget allows.
    pub(crate) fn relieve(&mut self, account: &mut Account, amount: usize) {
        account.shortage = amount.max(1);
        self.grow(account, 2 * account.window.max(amount), self.budget / 2);
    }

    /// Tries again for a sender that is still waiting.
    pub(crate) fn reconsider(&mut self, account: &mut Account) {
        self.relieve(account, account.shortage);
    }

    /// Before a grant: a window in use grows to a fair share, and one beyond its due shrinks.
    /// Returns whether the budget got anything back.
    pub(crate) fn review(&mut self, account: &mut Account) -> bool {
        let fair = (self.budget / 2 / self.accounts).clamp(self.currency.initial(), self.currency.steady());
        self.grow(account, 4 * account.window, fair);
        let tight = self.lent > self.budget / 4 * 3;
        let due = if tight { fair } else { self.currency.steady() };
        let excess = match account.shortage {
            0 => account.window.saturating_sub(due).min(account.freed),
            _ => 0,
        };
        account.window -= excess;
        account.freed -= excess;
        self.lent -= excess;
        excess > 0
    }

    fn grow(&mut self, account: &mut Account, wanted: usize, most: usize) {
        let spare = self.budget.saturating_sub(self.lent) / 2;
        let growth = wanted.min(most).saturating_sub(account.window).min(spare);
        account.window += growth;
        account.freed += growth;
        self.lent += growth;
    }
}
