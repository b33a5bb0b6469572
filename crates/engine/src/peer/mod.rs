//! Peers, the links to them, and each link's credit.

pub(crate) mod closing;
pub(crate) mod credit;
pub(crate) mod destination;
pub(crate) mod lifecycle;
pub(crate) mod link;
pub(crate) mod peers;
