//! A carrier on a provider of another libfabric, for networks that ripstop does not drive itself.
//!
//! The provider sees only untagged sends and receives on buffers of ours, and is not relied on to notice
//! a death, to cancel, or to deliver anything when it closes.

#[allow(unsafe_code)]
mod library;
#[allow(unsafe_code)]
mod vendor;

pub(crate) use vendor::Vendor;
