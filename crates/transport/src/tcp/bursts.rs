//! Whether a post is written at once, or waits to share a system call with those that follow.
//!
//! `_exit` and `exec` run no handler, so they lose whatever waits. A program therefore earns coalescing by
//! showing that it streams and then polls, and loses it when it stops streaming.

/// This many posts since the last poll always leave at once.
const PROMPT_POSTS: u32 = 2;
/// Coalescing ends after this many short bursts in a row. A stream may have a few between its windows.
const SHORT_BURSTS_MAX: u8 = 8;

#[derive(Default)]
pub(super) struct Bursts {
    /// Since the last poll.
    posts: u32,
    /// How many more short bursts end the coalescing.
    coalescing: u8,
}

impl Bursts {
    /// Counts a post, and returns whether it is to leave now.
    #[inline]
    pub(super) fn post_is_prompt(&mut self) -> bool {
        self.posts = self.posts.saturating_add(1);
        self.posts <= PROMPT_POSTS || self.coalescing == 0
    }

    /// Whether the next post will wait.
    #[inline]
    pub(super) fn is_coalescing(&self) -> bool {
        self.posts >= PROMPT_POSTS && self.coalescing > 0
    }

    #[inline]
    pub(super) fn polled(&mut self) {
        match std::mem::take(&mut self.posts) {
            0 => {}
            1..=PROMPT_POSTS => self.coalescing = self.coalescing.saturating_sub(1),
            _ => self.coalescing = SHORT_BURSTS_MAX,
        }
    }
}
