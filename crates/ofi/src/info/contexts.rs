//! The transmit and receive contexts that we offer.

use ripstop_abi::*;

use super::alloc::Parts;
use super::limits::{OBJECTS, limits};
use super::may_be_mpich;
use super::offer::Mismatch;
use super::providers::Provider;

/// The most contexts on each side of a scalable endpoint.
const CONTEXTS_MAX: usize = 256;

/// A connection is between two endpoints, so it has only one context.
pub fn most(endpoint_type: u32) -> usize {
    if endpoint_type == FI_EP_MSG { 1 } else { CONTEXTS_MAX }
}

pub fn grant(offer: &mut Parts, hints: &Parts) -> Result<(), Mismatch> {
    let most = most(offer.ep.r#type);
    let count = |asked: usize| if asked == FI_SHARED_CONTEXT { asked } else { asked.clamp(1, most) };
    limits! { offer, hints:
        ep.tx_ctx_cnt = count(hints.ep.tx_ctx_cnt),
        ep.rx_ctx_cnt = count(hints.ep.rx_ctx_cnt),
        domain.tx_ctx_cnt = hints.domain.tx_ctx_cnt.max(OBJECTS),
        domain.rx_ctx_cnt = hints.domain.rx_ctx_cnt.max(OBJECTS),
        domain.max_ep_tx_ctx = most,
        domain.max_ep_rx_ctx = most,
        domain.max_ep_stx_ctx = OBJECTS,
        domain.max_ep_srx_ctx = hints.domain.max_ep_srx_ctx.max(OBJECTS),
        domain.max_xpu_ctx_cnt = 0,
    }
    Ok(())
}

/// Programs take whatever contexts they are offered. Under a name whose provider has none they would then differ from
/// their stock peers, and MPICH would open an endpoint for each window.
pub fn withhold_unasked(offer: &mut Parts, hints: &Parts, provider: &Provider) {
    let Parts { ep, domain, info, .. } = hints;
    let counts = [ep.tx_ctx_cnt, ep.rx_ctx_cnt, domain.max_ep_tx_ctx, domain.max_ep_rx_ctx];
    let asks_for_many = counts.iter().any(|count| (2..FI_SHARED_CONTEXT).contains(count));
    if !(provider.has_contexts() || asks_for_many || info.caps & FI_NAMED_RX_CTX != 0) {
        (offer.domain.max_ep_tx_ctx, offer.domain.max_ep_rx_ctx) = (1, 1);
    }
    let asks_to_share = ep.tx_ctx_cnt == FI_SHARED_CONTEXT || domain.max_ep_stx_ctx > 0;
    if !asks_to_share && (!provider.has_contexts() || may_be_mpich(hints)) {
        offer.domain.max_ep_stx_ctx = 0;
    }
}
