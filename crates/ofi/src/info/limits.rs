//! The sizes and counts that we offer.

use ripstop_abi::*;
use ripstop_engine::limits::{
    FRAME_PAYLOAD_MAX, INJECT_MAX, RECEIVES_MAX, SEGMENTS_MAX, TRANSFER_MAX, TRANSMITS_MAX,
};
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

/// Whether an endpoint that is opened with `info` must let nothing overtake a long read.
pub fn orders_after_reads(info: &Parts) -> bool {
    info.tx.msg_order & FI_ORDER_SAR != 0 || info.ep.max_order_war_size > FRAME_PAYLOAD_MAX
}

pub fn grant(offer: &mut Parts, hints: &Parts) -> Result<(), Mismatch> {
    let message_max = message_max(offer.ep.r#type);
    // Programs ask for `SIZE_MAX` to mean the most there is, and are told how much that is.
    let mut hints = *hints;
    if message_max == TRANSFER_MAX {
        hints.ep.max_msg_size = hints.ep.max_msg_size.min(message_max);
    }
    limits! { offer, hints:
        // MPICH injects all that fits, so more than a frame is only for those who ask.
        tx.inject_size = hints.tx.inject_size.clamp(FRAME_PAYLOAD_MAX, INJECT_MAX.min(message_max)),
        tx.size = hints.tx.size.clamp(QUEUE_SIZE, TRANSMITS_MAX),
        tx.iov_limit = IOV_LIMIT,
        tx.rma_iov_limit = SEGMENTS_MAX,
        rx.size = hints.rx.size.clamp(QUEUE_SIZE, RECEIVES_MAX),
        rx.iov_limit = IOV_LIMIT,
        // That of the provider `sockets` is 2.
        ep.protocol_version = hints.ep.protocol_version.clamp(1, 2),
        ep.max_msg_size = message_max,
        ep.max_order_raw_size = hints.ep.max_order_raw_size.max(TRANSFER_MAX),
        // A longer read is taken from the region as it leaves, so a later write must then wait for it.
        ep.max_order_war_size = hints.ep.max_order_war_size.max(FRAME_PAYLOAD_MAX),
        ep.max_order_waw_size = hints.ep.max_order_waw_size.max(TRANSFER_MAX),
        domain.cq_data_size = 8,
        domain.cq_cnt = hints.domain.cq_cnt.max(OBJECTS),
        domain.ep_cnt = hints.domain.ep_cnt.max(OBJECTS),
        domain.cntr_cnt = hints.domain.cntr_cnt.max(OBJECTS),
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
