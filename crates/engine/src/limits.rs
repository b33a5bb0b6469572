//! Every bound that the engine keeps, and the reason for its size.

/// The longest payload of a single frame. Anything longer is a stream.
pub const FRAME_PAYLOAD_MAX: usize = 4096;

/// The longest message or RMA transfer: lengths have 40 bits on the wire.
pub const TRANSFER_MAX: usize = (1 << 40) - 1;

/// Unfinished sends, RMA and atomics per endpoint.
pub const TRANSMITS_MAX: usize = 1 << 18;

/// Unfinished receives per endpoint. They are counted apart, so that sends cannot crowd them out.
pub const RECEIVES_MAX: usize = 1 << 18;

/// The default for the bytes of unexpected messages that an endpoint will hold.
pub const RECEIVE_BUDGET_DEFAULT: usize = 64 << 20;

/// What an eager message costs beyond its payload: about the size of its entry in the inbox.
pub const MESSAGE_OVERHEAD: usize = 192;

/// The credit that a link starts with, before either side has heard from the other.
pub const BYTES_INITIAL: usize = 16 << 10;

/// The credit that a busy link settles at: enough to fill a socket's buffers.
pub(crate) const BYTES_STEADY: usize = 8 << 20;

/// Announced messages that an endpoint will hold. One peer may have half of them.
pub(crate) const ANNOUNCEMENTS_BUDGET: usize = 1 << 18;
pub(crate) const ANNOUNCEMENTS_INITIAL: usize = 64;
pub(crate) const ANNOUNCEMENTS_STEADY: usize = 4096;

/// What a peer's unanswered requests may make us hold. Each costs [`ANSWER_OVERHEAD`] and the bytes
/// of a reply that fits one frame; longer replies are read from the region as they leave.
pub(crate) const ANSWER_WINDOW: usize = 128 << 10;
pub(crate) const ANSWER_OVERHEAD: usize = 64;

/// How many frames or chunks one link may write before the next link has its turn.
pub(crate) const STEPS_PER_TURN: usize = 256;

// An inject of any allowed size must be able to leave on a new link.
const _: () = assert!(FRAME_PAYLOAD_MAX + MESSAGE_OVERHEAD <= BYTES_INITIAL);
const _: () = assert!(FRAME_PAYLOAD_MAX + ANSWER_OVERHEAD <= ANSWER_WINDOW);
