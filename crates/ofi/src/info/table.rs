//! The capabilities of each type of endpoint. `fi_getinfo` offers from this table, and a test is generated
//! from it that opens and uses every combination.

use ripstop_abi::*;

pub struct Offering {
    pub endpoint_type: u32,
    pub caps: u64,
}

pub const MESSAGES: u64 = FI_MSG | FI_TAGGED;
pub const ONE_SIDED: u64 = FI_RMA | FI_ATOMIC;
pub const MESSAGE_SIDES: u64 = FI_SEND | FI_RECV;
pub const ONE_SIDED_SIDES: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
pub const REACH: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;

const BASIC: u64 = MESSAGES | MESSAGE_SIDES | REACH | FI_MULTI_RECV | FI_REMOTE_CQ_DATA | FI_TRIGGER;
const RELIABLE: u64 = ONE_SIDED | ONE_SIDED_SIDES | FI_FENCE | FI_RMA_EVENT;
const ADDRESSED: u64 =
    FI_DIRECTED_RECV | FI_SOURCE | FI_SOURCE_ERR | FI_AV_USER_ID | FI_SHARED_AV | FI_NAMED_RX_CTX;

/// In the order that they are listed.
pub const OFFERINGS: &[Offering] = &[
    Offering { endpoint_type: FI_EP_RDM, caps: BASIC | RELIABLE | ADDRESSED },
    Offering { endpoint_type: FI_EP_MSG, caps: BASIC | RELIABLE },
    Offering { endpoint_type: FI_EP_DGRAM, caps: BASIC | RELIABLE | ADDRESSED },
];

/// What an endpoint with a shared receive context lacks.
pub const NEEDS_OWN_RECEIVES: u64 = FI_DIRECTED_RECV | FI_MULTI_RECV;
