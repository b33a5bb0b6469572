//! The transmit and receive contexts that we offer.

use ripstop_abi::*;

use super::alloc::Parts;
use super::limits::{OBJECTS, limits};
use super::offer::Mismatch;

pub fn grant(offer: &mut Parts, hints: &Parts) -> Result<(), Mismatch> {
    limits! { offer, hints:
        ep.tx_ctx_cnt = 1,
        ep.rx_ctx_cnt = if hints.ep.rx_ctx_cnt == FI_SHARED_CONTEXT { FI_SHARED_CONTEXT } else { 1 },
        domain.tx_ctx_cnt = OBJECTS,
        domain.rx_ctx_cnt = OBJECTS,
        domain.max_ep_tx_ctx = 1,
        domain.max_ep_rx_ctx = 1,
        domain.max_ep_stx_ctx = 0,
        domain.max_ep_srx_ctx = OBJECTS,
    }
    Ok(())
}
