//! The names that ripstop answers to. An alias is for clients with a closed list of names: it sets what
//! they check, and is otherwise the same engine, taking the same paths.

use ripstop_abi::*;

use crate::address::Format;

pub struct Provider {
    pub name: &'static str,
    pub protocol: u32,
    pub format: Format,
    pub endpoint_types: &'static [u32],
}

/// In the range that libfabric leaves to providers.
pub const PROTOCOL: u32 = 1 << 31 | 0x7270;

const EVERY_TYPE: &[u32] = &[FI_EP_RDM, FI_EP_MSG, FI_EP_DGRAM];

const RDM: &[u32] = &[FI_EP_RDM];

const fn over_ip(name: &'static str, protocol: u32, endpoint_types: &'static [u32]) -> Provider {
    Provider { name, protocol, format: Format::Socket, endpoint_types }
}

pub const PROVIDERS: &[Provider] = &[
    over_ip("ripstop", PROTOCOL, EVERY_TYPE),
    over_ip("tcp", FI_PROTO_XNET, &[FI_EP_RDM, FI_EP_MSG]),
    over_ip("tcp;ofi_rxm", FI_PROTO_RXM, RDM),
    Provider { name: "shm", protocol: FI_PROTO_SHM, format: Format::Text, endpoint_types: RDM },
    over_ip("verbs", FI_PROTO_RDMA_CM_IB_RC, &[FI_EP_MSG]),
    over_ip("verbs;ofi_rxm", FI_PROTO_RXM, RDM),
    over_ip("sockets", FI_PROTO_SOCK_TCP, EVERY_TYPE),
    over_ip("net", FI_PROTO_XNET, &[FI_EP_RDM, FI_EP_MSG]),
    over_ip("net;ofi_rxm", FI_PROTO_RXM, RDM),
    over_ip("udp;ofi_rxd", FI_PROTO_RXD, RDM),
];

impl Provider {
    pub fn named(name: &str) -> Option<&'static Provider> {
        PROVIDERS.iter().find(|provider| provider.name.eq_ignore_ascii_case(name))
    }

    /// libfabric's `tcp` gives its connected endpoints a protocol of their own.
    pub fn protocol_for(&self, endpoint_type: u32) -> u32 {
        match (self.protocol, endpoint_type) {
            (FI_PROTO_XNET, FI_EP_MSG) => FI_PROTO_SOCK_TCP,
            (protocol, _) => protocol,
        }
    }

    /// Whether it has such endpoints, and they meet a hint for the protocol.
    pub fn speaks(&self, endpoint_type: u32, hint: u32) -> bool {
        self.endpoint_types.contains(&endpoint_type)
            && [FI_PROTO_UNSPEC, self.protocol, self.protocol_for(endpoint_type)].contains(&hint)
    }

    /// It is listed only where there is a device, and its domains are named after those.
    pub fn needs_device(&self) -> bool {
        self.has_layer("verbs")
    }

    /// Whether a region is pinned for adapters to reach, if its domain says that its pages stay. The programs of the
    /// other names have never had to keep to that.
    pub fn pins_regions(&self) -> bool {
        self.needs_device() || self.name == "ripstop"
    }

    /// Whether libfabric's provider of this name has the wire that stock peers speak.
    pub fn has_stock_wire(&self) -> bool {
        self.protocol == FI_PROTO_XNET
    }

    /// libfabric's provider of this name never fails a post to an address that refuses. Its programs, DAOS among
    /// them, thus retry a failure with no pause.
    pub fn is_retried_at_once(&self) -> bool {
        self.name != "ripstop"
    }

    /// Programs written for it count on automatic progress without asking.
    pub fn progresses_unasked(&self) -> bool {
        self.name == "sockets"
    }

    /// Whether it offers scalable endpoints and shared transmit contexts unasked.
    pub fn has_contexts(&self) -> bool {
        ["ripstop", "sockets"].contains(&self.name)
    }

    pub fn has_layer(&self, layer: &str) -> bool {
        self.name.split(';').any(|own| own.eq_ignore_ascii_case(layer))
    }

    /// Whether a `prov_name` hint means this one: all of its layers that are named, and none after a `^`.
    pub fn answers_to(&self, hint: &str) -> bool {
        hint.split(';').map(str::trim).filter(|layer| !layer.is_empty()).all(|layer| {
            match layer.strip_prefix('^') {
                Some(excluded) => !self.has_layer(excluded),
                None => self.has_layer(layer),
            }
        })
    }

    /// Whether `FI_PROVIDER` lets it be listed.
    pub fn passes(&self, filter: &str) -> bool {
        let listed = |list: &str| {
            let mut names = list.split(',').map(respell);
            names.any(|name| !name.is_empty() && !name.starts_with('^') && self.answers_to(&name))
        };
        filter.strip_prefix('^').map_or_else(|| listed(filter), |excluded| !listed(excluded))
    }
}

/// Our spelling of a name in `FI_PROVIDER`, which may be Mercury's `ofi+tcp_rxm`, or `tcp;rxm`.
fn respell(name: &str) -> String {
    let name = name.trim().to_ascii_lowercase();
    let layers = name.split([';', '+', '_', '-']).map(str::trim).filter_map(|layer| match layer {
        "" | "ofi" => None,
        "^ofi" => Some("^"),
        "rxm" => Some("ofi_rxm"),
        "rxd" => Some("ofi_rxd"),
        _ => Some(layer),
    });
    layers.collect::<Vec<_>>().join(";").replace("^;", "^")
}

/// Those that this host has.
pub fn present() -> impl Iterator<Item = &'static Provider> {
    let has_device = !ripstop_runtime::verbs_ports().is_empty();
    PROVIDERS.iter().filter(move |provider| has_device || !provider.needs_device())
}

pub fn names() -> String {
    present().map(|provider| provider.name).collect::<Vec<_>>().join(", ")
}
