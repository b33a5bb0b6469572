//! Every known difference from libfabric 2.6's `tcp`, with its reason.

#[derive(PartialEq, Eq)]
pub enum Cause {
    /// Stock contradicts the man pages, or fills a field with what was left there.
    StockFault,
    /// The man pages allow both.
    Choice,
    /// Stock takes it, and ripstop refuses it.
    NotBuilt,
}

/// The first three are patterns.
pub struct Known {
    pub topic: &'static str,
    pub stock: &'static str,
    pub ours: &'static str,
    pub cause: Cause,
    pub reason: &'static str,
}

macro_rules! known {
    ($($cause:ident { $($topic:literal, $stock:literal => $ours:literal: $reason:literal;)* })*) => {
        &[$($(Known { topic: $topic, stock: $stock, ours: $ours, cause: Cause::$cause, reason: $reason },)*)*]
    };
}

pub const KNOWN: &[Known] = known! {
    StockFault {
        "truncated receive: len", "0" => "*": "it does not say how much arrived";
        "truncated receive: olen", "0" => "*": "it does not say how much was lost";
        "cancelled receive: tag", "*" => "*": "it reads the header of an earlier message";
        "cancelled receive: data", "*" => "0": "the same";
        "cancelled receive: flags", "*" => "FI_MSG FI_RECV": "the same";
        "cancelled receive: flags", "*" => "FI_TAGGED FI_RECV": "the same";
        "cancelled multi-receive: flags", "*" => "FI_MSG FI_RECV FI_MULTI_RECV": "the same";
        "cancelled multi-receive: tag", "*" => "absent": "the same";
        "cancelled multi-receive: data", "*" => "0": "the same";
        "discard: buf", "offset *" => "NULL": "it gives a buffer of its own, already freed";
        "accepted: length", "*" => "16": "the acceptor's event has data that nobody sent to it";
        "accepted: data", "*" => "cbf29ce484222325": "the acceptor's event has data that nobody sent to it";
        "receive that declines a default completion: entries", "1" => "0":
            "a call's own flags should replace the endpoint's defaults";
        "FI_REMOTE_READ: count", "0" => "*": "it never counts a peer's reads";
        "FI_REMOTE_WRITE: count", "*" => "*": "it counts a peer's writes only if they carry data";
        "peek: source", "-1" => "*": "it names no source for a peek";
        "offer: primary transmit caps", "*" => "*": "its contexts have capabilities that its endpoint lacks";
        "offer: primary receive caps", "*" => "*": "its contexts have capabilities that its endpoint lacks";
    }
    Choice {
        "*: fi_getinfo", "FI_ENODATA" => "0": "we meet more hints";
        "alias: code", "FI_ENOSYS" => "0": "we have aliases";
        "scalable endpoint: code", "FI_ENOSYS" => "0": "we have scalable endpoints";
        "queue with FI_WAIT_YIELD: code", "FI_EINVAL" => "0": "we have this wait object";
        "counter with FI_WAIT_YIELD: code", "FI_EINVAL" => "0": "we have this wait object";
        "queue with FI_WAIT_MUTEX_COND: code", "FI_EINVAL" => "FI_ENOSYS": "neither has it";
        "receive: buf", "offset 0" => "NULL": "fi_cq(3) defines it only for a multi-receive buffer";
        "FI_RECV: errors with cancels", "*" => "*": "every operation that we end in an error counts as one";
        "FI_RECV: count with discards", "*" => "*": "we count no discard, and it counts some";
        "domain_attr->data_progress of FI_PROGRESS_UNSPEC: given", "0x1" => "0x2":
            "we start a thread only for a program that asks for automatic progress";
        "domain_attr->control_progress of *", "0x1" => "0x2": "we give what was asked for";
        "domain_attr->resource_mgmt of *", "0x2" => "0x1": "we give what was asked for";
        "ep_attr->mem_tag_format of *", "0xaaaaaaaaaaaaaaaa" => "*": "we give what was asked for";
        "ep_attr->mem_tag_format of *", "0" => "*": "our connected endpoints have tags too";
        "domain_attr->mr_mode of FI_MR_UNSPEC: given", "0x1" => "0x2":
            "before version 1.5 a program that names no mode takes either, and we need none";
        "ep_attr->max_msg_size of 1ull << 40, SIZE_MAX: met", "1" => "0":
            "we take the hint, and answer with our true limit, which is just below 1 TiB";
        "offer: fabric", "127.0.0.1/32" => "127.0.0.0/8": "we name loopback's network as we do any other";
    }
    NotBuilt {
        "tx_attr->op_flags of FI_COMMIT_COMPLETE: fi_getinfo", "0" => "FI_ENODATA": "persistent memory";
        "region with FI_RMA_PMEM: code", "0" => "FI_EBADFLAGS": "persistent memory";
    }
};
