//! Shared transmit contexts. They exist to spare an adapter's queues, and an endpoint has none of those to spare, so
//! binding one changes nothing. Sandia OpenSHMEM binds one after `fi_enable`, and closes it before the endpoint.

use std::ffi::c_int;

use ripstop_abi::*;

use crate::call::{Error, Result, int, unsupported_table};
use crate::objects::domain::Domain;
use crate::objects::{Class, Object, Shared};

pub struct SharedTransmits {
    pub domain: Shared<Domain>,
}

impl Class for SharedTransmits {
    type Header = fid_stx;
    const CLASS: usize = FI_CLASS_STX_CTX;

    unsafe fn control(_: &Object<Self>, command: c_int, _: Opaque) -> Result {
        if command == FI_ENABLE { Ok(()) } else { Err(Error(FI_ENOSYS)) }
    }
}

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    _: *mut fi_tx_attr,
    out: *mut *mut fid_stx,
    context: Opaque,
) -> c_int {
    // SAFETY: the call came through the table of an open domain, and `out` may be written.
    int(|| unsafe {
        let domain = Object::<Domain>::of(domain);
        if !domain.shares_transmits {
            log::info!("the domain has no shared transmit contexts; ask for them by tx_ctx_cnt");
            return Err(Error(FI_ENOSYS));
        }
        let header = |fid| fid_stx { fid, ops: unsupported_table() };
        Object::open(out, context, header, SharedTransmits { domain: domain.share() })
    })
}
