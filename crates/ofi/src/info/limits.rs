//! The sizes and counts that we offer.

use ripstop_abi::*;
use ripstop_engine::limits::{FRAME_PAYLOAD_MAX, RECEIVES_MAX, SEGMENTS_MAX, TRANSFER_MAX, TRANSMITS_MAX};
use ripstop_runtime::NOTE_MAX;

use super::alloc::Parts;
use super::offer::Mismatch;

/// Local segments in one operation or region.
pub const IOV_LIMIT: usize = 16;
/// Queues grow up to the engine's limits; callers that size their own pools by ours are told this much.
const QUEUE_SIZE: usize = 16 << 10;
/// Objects are limited only by memory and descriptors.
pub const OBJECTS: usize = 1 << 16;

/// Sets each field of the offer to our limit, unless the hint asks for more.
macro_rules! limits {
    ($offer:ident, $hints:ident: $($part:ident . $field:ident = $limit:expr),* $(,)?) => {$(
        $offer.$part.$field = $limit;
        if $hints.$part.$field > $offer.$part.$field {
            let hint = concat!(stringify!($part), "_attr->", stringify!($field));
            return Err(format!("{hint} asks for {}, and we offer {}", $hints.$part.$field, $offer.$part.$field));
        }
    )*};
}
pub(super) use limits;

pub fn message_max(endpoint_type: u32) -> usize {
    if endpoint_type == FI_EP_DGRAM { FRAME_PAYLOAD_MAX } else { TRANSFER_MAX }
}

pub fn grant(offer: &mut Parts, hints: &Parts) -> Result<(), Mismatch> {
    limits! { offer, hints:
        tx.inject_size = FRAME_PAYLOAD_MAX,
        tx.size = hints.tx.size.clamp(QUEUE_SIZE, TRANSMITS_MAX),
        tx.iov_limit = IOV_LIMIT,
        tx.rma_iov_limit = SEGMENTS_MAX,
        rx.size = hints.rx.size.clamp(QUEUE_SIZE, RECEIVES_MAX),
        rx.iov_limit = IOV_LIMIT,
        ep.protocol_version = 1,
        ep.max_msg_size = message_max(offer.ep.r#type),
        ep.max_order_raw_size = TRANSFER_MAX,
        // A longer read is taken from the region as it leaves, so a later write may show in it.
        ep.max_order_war_size = FRAME_PAYLOAD_MAX,
        ep.max_order_waw_size = TRANSFER_MAX,
        domain.cq_data_size = 8,
        domain.cq_cnt = OBJECTS,
        domain.ep_cnt = OBJECTS,
        domain.cntr_cnt = OBJECTS,
        domain.max_err_data = NOTE_MAX,
        domain.mr_iov_limit = IOV_LIMIT,
        domain.mr_cnt = u32::MAX as usize,
        domain.max_ep_auth_key = 1,
        domain.max_group_id = 0,
        domain.max_cntr_value = u64::MAX,
        domain.max_err_cntr_value = u64::MAX,
    }
    Ok(())
}
