//! Flow control: a sender spends credit on each message, and the receiver grants it again once the
//! message is consumed. So what a receiver holds never exceeds what it has lent.

use std::ops::{Index, IndexMut};

use crate::engine::Violation;
use crate::limits::{
    ANNOUNCEMENTS_INITIAL, ANNOUNCEMENTS_STEADY, BYTES_INITIAL, BYTES_STEADY, Limits, MESSAGE_OVERHEAD,
};

/// What credit is counted in. Announcements are apart so that full buffers cannot block them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum CreditKind {
    Bytes,
    Announcements,
}

impl CreditKind {
    pub(crate) const ALL: [CreditKind; 2] = [CreditKind::Bytes, CreditKind::Announcements];

    fn initial(self) -> usize {
        [BYTES_INITIAL, ANNOUNCEMENTS_INITIAL][self as usize]
    }

    fn steady(self) -> usize {
        [BYTES_STEADY, ANNOUNCEMENTS_STEADY][self as usize]
    }

    /// The memory that so much credit may come to take, with the slack of the tables that grow by doubling.
    fn memory(self, credit: usize) -> usize {
        2 * credit * [1, MESSAGE_OVERHEAD][self as usize]
    }
}

/// One `T` for each kind of credit.
pub(crate) struct Each<T>([T; 2]);

impl<T> Each<T> {
    pub(crate) fn new(make: impl FnMut(CreditKind) -> T) -> Self {
        Each(CreditKind::ALL.map(make))
    }

    #[inline]
    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter()
    }
}

impl<T> Index<CreditKind> for Each<T> {
    type Output = T;

    #[inline]
    fn index(&self, kind: CreditKind) -> &T {
        &self.0[kind as usize]
    }
}

impl<T> IndexMut<CreditKind> for Each<T> {
    #[inline]
    fn index_mut(&mut self, kind: CreditKind) -> &mut T {
        &mut self.0[kind as usize]
    }
}

/// The sender's side of a link's credit.
pub struct SendCredit {
    /// What it may spend.
    pub available: usize,
    /// We have run short, and the peer has not granted anything since.
    pub asked: bool,
    /// What we lacked, until the peer has been told.
    pub unsent_ask: Option<usize>,
    /// The peer has nothing to grant until its program receives something.
    pub refused: bool,
    /// The peer has granted something, so the traffic is more than a new link's credit covers.
    pub topped_up: bool,
}

impl SendCredit {
    /// That of a new link.
    pub fn new(kind: CreditKind) -> Self {
        SendCredit {
            available: kind.initial(),
            asked: false,
            unsent_ask: None,
            refused: false,
            topped_up: false,
        }
    }

    /// Has the peer told that we lack credit, unless it knows.
    pub(crate) fn ask(&mut self, amount: usize) {
        if !std::mem::replace(&mut self.asked, true) {
            self.unsent_ask = Some(amount);
        }
    }

    /// Whether we can pay. If not, we ask.
    #[inline]
    pub fn afford(&mut self, amount: usize) -> bool {
        if self.available < amount {
            self.ask(amount);
        }
        self.available >= amount
    }

    /// Takes a [`Frame::Grant`](crate::translation::Frame::Grant).
    pub fn on_grant(&mut self, amount: usize) {
        self.refused = amount == 0;
        if amount > 0 {
            (self.available, self.topped_up) = (self.available.saturating_add(amount), true);
            (self.asked, self.unsent_ask) = (false, None);
        }
    }
}

/// The receiver's side. The window is `unspent + held + freed`.
pub(crate) struct ReceiveCredit {
    window: usize,
    /// With the sender, or on its way in either direction.
    unspent: usize,
    /// Ours to grant.
    freed: usize,
    /// What the sender ran short of, until it is granted something.
    shortage: usize,
    /// The sender waits to hear whether it gets anything.
    unanswered: bool,
    /// With this much freed, the sender must be told something. It follows from the fields above.
    news_at: usize,
}

impl ReceiveCredit {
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
        self.has_news()
    }

    /// How much may arrive and be gone again with no grant falling due.
    #[inline(always)]
    pub(crate) fn quiet_allowance(&self) -> usize {
        self.news_at.saturating_sub(self.freed + 1).min(self.unspent)
    }

    /// Counts messages that have arrived and are gone again.
    #[inline(always)]
    pub(crate) fn pass(&mut self, cost: usize) {
        self.unspent -= cost;
        self.freed += cost;
    }

    /// Whether the sender must be told something: a grant, or that none is to be had.
    #[inline(always)]
    pub(crate) fn has_news(&self) -> bool {
        self.freed >= self.news_at
    }

    /// Whether a grant is half way to being due, and so worth sending along with something else.
    pub(crate) fn is_half_due(&self) -> bool {
        self.freed > self.news_at / 2
    }

    fn set_state(&mut self, window: usize, shortage: usize, unanswered: bool) {
        (self.window, self.shortage, self.unanswered) = (window, shortage, unanswered);
        self.news_at = match (unanswered, shortage) {
            (true, _) => 0,
            (false, 1..) => 1,
            (false, 0) => window / 4,
        };
    }

    fn set_window(&mut self, window: usize) {
        self.set_state(window, self.shortage, self.unanswered);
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
        self.set_state(self.window, 0, false);
    }

    /// The sender has been told that there is nothing to grant.
    pub(crate) fn refused(&mut self) {
        self.set_state(self.window, self.shortage, false);
    }
}

/// An endpoint's budget, shared out among its links.
///
/// Every link has the initial window outside the budget, and what departed peers have left is outside it
/// too. So neither a crowd nor its leavings can keep a busy link's window from growing.
pub(crate) struct CreditBudget {
    kind: CreditKind,
    budget: usize,
    /// What all windows have beyond the initial one.
    lent: usize,
    /// Held by messages whose link is gone.
    orphaned: usize,
    receive_credit: usize,
    /// A window did not grow for lack of memory, since this was last taken.
    pub lacked_memory: bool,
}

impl CreditBudget {
    pub(crate) fn new(kind: CreditKind, limits: &Limits) -> Self {
        let budget = [limits.receive_budget, limits.announcements][kind as usize];
        CreditBudget { kind, budget, lent: 0, orphaned: 0, receive_credit: 0, lacked_memory: false }
    }

    pub(crate) fn lent(&self) -> usize {
        self.lent
    }

    pub(crate) fn orphaned(&self) -> usize {
        self.orphaned
    }

    pub(crate) fn open(&mut self) -> ReceiveCredit {
        let window = self.kind.initial();
        self.receive_credit += 1;
        ReceiveCredit {
            window,
            unspent: window,
            freed: 0,
            shortage: 0,
            unanswered: false,
            news_at: window / 4,
        }
    }

    pub(crate) fn close(&mut self, credit: &ReceiveCredit) {
        self.lent -= credit.window - self.kind.initial();
        self.orphaned += credit.window - credit.unspent - credit.freed;
        self.receive_credit -= 1;
    }

    pub(crate) fn free_orphan(&mut self, cost: usize) {
        self.orphaned -= cost;
    }

    /// The sender could not pay `amount`, and waits for an answer.
    pub(crate) fn relieve(&mut self, credit: &mut ReceiveCredit, amount: usize) {
        credit.set_state(credit.window, amount.max(1), true);
        self.reconsider(credit);
    }

    /// Doubles the window of a sender that is waiting, if the budget allows.
    pub(crate) fn reconsider(&mut self, credit: &mut ReceiveCredit) {
        self.grow(credit, 2 * credit.window.max(credit.shortage), self.budget / 2);
    }

    /// Before a grant: a window in use grows to a fair share, and one beyond its due shrinks.
    /// Returns whether the budget got anything back.
    pub(crate) fn review(&mut self, credit: &mut ReceiveCredit) -> bool {
        let fair = (self.budget / 2 / self.receive_credit).clamp(self.kind.initial(), self.kind.steady());
        self.grow(credit, 4 * credit.window, fair);
        let tight = self.lent > self.budget / 4 * 3;
        let due = if tight { fair } else { self.kind.steady() };
        let excess = match credit.shortage {
            0 => credit.window.saturating_sub(due).min(credit.freed),
            _ => 0,
        };
        credit.set_window(credit.window - excess);
        credit.freed -= excess;
        self.lent -= excess;
        excess > 0
    }

    fn grow(&mut self, credit: &mut ReceiveCredit, wanted: usize, most: usize) {
        let spare = self.budget.saturating_sub(self.lent) / 2;
        let growth = wanted.min(most).saturating_sub(credit.window).min(spare);
        // Credit is a promise to hold messages, so a process near its limit holds its peers back instead.
        if growth > 0 && !can_allocate(self.kind.memory(growth)) {
            self.lacked_memory = true;
            return;
        }
        credit.set_window(credit.window + growth);
        credit.freed += growth;
        self.lent += growth;
    }
}

fn can_allocate(bytes: usize) -> bool {
    let mut trial = Vec::<u8>::new();
    let allocated = trial.try_reserve_exact(bytes).is_ok();
    // Otherwise the compiler may drop the allocation, and take it to succeed.
    std::hint::black_box(&trial);
    allocated
}
