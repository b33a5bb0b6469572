//! Every bound that the engine keeps, and the reason for its size.

/// The longest payload of a frame that every link takes. Anything longer is a stream, or a long frame.
pub const FRAME_PAYLOAD_MAX: usize = 4096;

/// The longest message that a link is [asked](crate::Sink::send_long) to take as one frame.
pub const LONG_FRAME_MAX: usize = 16 << 10;

/// The longest inject that an engine can be told to take.
pub const INJECT_MAX: usize = 16 << 10;

/// A message up to this long is sent without waiting for its receive, on every path, unless the
/// receiver's budget is used up. It covers what MPI programs expect to be buffered, and an RPC's reply.
pub const BUFFERED_MAX: usize = 128 << 10;

/// The longest message or RMA transfer: lengths have 40 bits on the wire.
pub const TRANSFER_MAX: usize = (1 << 40) - 1;

/// The most segments of its target that one read, write or atomic may name.
pub const SEGMENTS_MAX: usize = 8;

/// The unfinished sends, RMA and atomics that one peer may have, if no other has any.
pub const TRANSMITS_MAX: usize = 1 << 21;

/// Unfinished receives per endpoint. They are counted apart, so that sends cannot crowd them out.
pub const RECEIVES_MAX: usize = 1 << 21;

/// The default for the bytes of unexpected messages that an endpoint will hold.
pub const RECEIVE_BUDGET_DEFAULT: usize = 64 << 20;

/// What an eager message costs beyond its payload: about the size of its entry in the inbox.
pub const MESSAGE_OVERHEAD: usize = 192;

/// The credit that every link has, outside the budget.
pub const BYTES_INITIAL: usize = 192 << 10;

/// The credit that a busy link settles at: enough to fill a socket's buffers.
pub(crate) const BYTES_STEADY: usize = 8 << 20;

pub(crate) const ANNOUNCEMENTS_INITIAL: usize = 64;
pub(crate) const ANNOUNCEMENTS_STEADY: usize = 4096;

/// What a peer's unanswered requests may make us hold. Each costs a little, and the bytes
/// of a reply that fits one frame; longer replies are read from the region as they leave.
pub const ANSWER_WINDOW: usize = 128 << 10;
pub(crate) const ANSWER_OVERHEAD: usize = 64;

/// How many completions are made for a program that is away: far fewer than its queue holds.
pub(crate) const UNREAD_AHEAD_MAX: usize = 1 << 16;

/// How many frames or chunks one link may write before the next link has its turn.
pub(crate) const STEPS_PER_TURN: usize = 256;

/// A turn also ends once it has pushed this much after its first step, since its caller holds the endpoint meanwhile.
/// A quarter of it would cost a stream on TCP a twentieth of its rate.
pub(crate) const BYTES_PER_TURN: usize = 4 << 20;

// Credit is granted again when a quarter of it has been freed, so a buffered message must fit the rest.
const _: () = assert!(BUFFERED_MAX + MESSAGE_OVERHEAD <= BYTES_INITIAL / 4 * 3);
const _: () = assert!(FRAME_PAYLOAD_MAX + ANSWER_OVERHEAD <= ANSWER_WINDOW);

/// The most that an engine holds. Memory is taken only as it is used.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Bytes of unexpected messages, beyond each link's initial credit. One peer may have half.
    pub receive_budget: usize,
    /// The longest message that waits for credit rather than for its receive.
    pub buffered: usize,
    /// Announced messages, beyond each link's initial credit. One peer may have half.
    pub announcements: usize,
    /// Bytes of messages whose senders have left, and that no receive has taken.
    pub departed_bytes: usize,
    /// Unfinished sends, RMA and atomics.
    pub transmits: Quota,
    /// Bytes of injects that wait to leave.
    pub inject_bytes: Quota,
    /// Unfinished receives.
    pub receives: usize,
}

impl Limits {
    /// The usual limits, with this budget.
    pub fn new(receive_budget: usize) -> Self {
        Limits {
            receive_budget,
            buffered: BUFFERED_MAX,
            announcements: 2 * TRANSMITS_MAX,
            departed_bytes: receive_budget.saturating_add(1 << 30),
            transmits: Quota { total: 2 * TRANSMITS_MAX, floor: 2 * ANSWER_WINDOW / ANSWER_OVERHEAD },
            inject_bytes: Quota { total: 512 << 20, floor: 64 << 10 },
            receives: RECEIVES_MAX,
        }
    }
}

/// A limit that links share so that none can use it up: each may hold no more than is left for the
/// others. One alone gets half, a second half of the rest, and so on.
#[derive(Clone, Copy, Debug)]
pub struct Quota {
    /// What all links may hold together.
    pub total: usize,
    /// What a link may hold, whatever the others do.
    pub floor: usize,
}

impl Quota {
    /// How much more a link may take that has `held` of the `used`.
    pub(crate) fn room(self, held: usize, used: usize) -> usize {
        (self.total.saturating_sub(used + held) / 2).max(self.floor.saturating_sub(held))
    }
}

/// A limit that has been reached. Its text gives the cause and the remedy.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize, thiserror::Error,
)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Limit {
    #[error(
        "a peer has its whole share of the unfinished sends, RMA and atomics, so posts to it get \
         FI_EAGAIN; let it receive, or wait for some to end before posting more"
    )]
    Transmits,
    #[error(
        "a peer has its whole share of the queued injects, so injects to it get FI_EAGAIN; let it \
         receive, or send without FI_INJECT"
    )]
    Injects,
    #[error("the table of receives is full, so receives get FI_EAGAIN; wait for some to end, or cancel them")]
    Receives,
    #[error(
        "a peer's unreceived messages fill its share of RIPSTOP_RECEIVE_BUDGET, so its sends wait for \
         matching receives; receive them, or raise the budget"
    )]
    ReceiveBudget,
    #[error("a peer has announced all the messages that it may, so its other sends wait; receive some")]
    Announcements,
    #[error(
        "departed peers have left more unreceived messages than are kept, so the oldest are dropped; \
         receive them, or raise RIPSTOP_RECEIVE_BUDGET"
    )]
    Departed,
    #[error(
        "memory has run out, so peers are held back and operations that need more fail with FI_ENOMEM; \
         raise the process's limit, or keep fewer operations unfinished"
    )]
    Memory,
    #[error("a completion queue has all the unread entries that it may, so posts get FI_EAGAIN; read it")]
    Completions,
    #[error(
        "stock libfabric's tcp has no atomics, nor FI_MATCH_COMPLETE for tagged messages on a connection, so \
         those fail with FI_EOPNOTSUPP; run the peer on ripstop too"
    )]
    Untranslatable,
}
