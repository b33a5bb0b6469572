//! Operations on their way out: accepting them, and writing them in order.

pub(crate) mod injects;
pub(crate) mod post;
pub(crate) mod requests;
mod urgent;
