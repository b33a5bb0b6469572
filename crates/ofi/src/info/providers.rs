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

pub const PROVIDERS: &[Provider] = &[
    Provider { name: "ripstop", protocol: PROTOCOL, format: Format::Socket, endpoint_types: EVERY_TYPE },
    Provider {
        name: "tcp",
        protocol: FI_PROTO_XNET,
        format: Format::Socket,
        endpoint_types: &[FI_EP_RDM, FI_EP_MSG],
    },
    Provider {
        name: "tcp;ofi_rxm",
        protocol: FI_PROTO_RXM,
        format: Format::Socket,
        endpoint_types: &[FI_EP_RDM],
    },
    Provider { name: "shm", protocol: FI_PROTO_SHM, format: Format::Text, endpoint_types: &[FI_EP_RDM] },
    Provider {
        name: "verbs",
        protocol: FI_PROTO_RDMA_CM_IB_RC,
        format: Format::Socket,
        endpoint_types: &[FI_EP_MSG],
    },
    Provider {
        name: "verbs;ofi_rxm",
        protocol: FI_PROTO_RXM,
        format: Format::Socket,
        endpoint_types: &[FI_EP_RDM],
    },
];

impl Provider {
    pub fn named(name: &str) -> Option<&'static Provider> {
        PROVIDERS.iter().find(|provider| provider.name.eq_ignore_ascii_case(name))
    }

    /// It is listed only where there is a device, and its domains are named after those.
    pub fn needs_device(&self) -> bool {
        self.has_layer("verbs")
    }

    fn has_layer(&self, layer: &str) -> bool {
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
        let listed =
            |list: &str| list.split(',').any(|name| !name.trim().is_empty() && self.answers_to(name));
        filter.strip_prefix('^').map_or_else(|| listed(filter), |excluded| !listed(excluded))
    }
}

/// Those that this host has.
pub fn present() -> impl Iterator<Item = &'static Provider> {
    let has_device = !ripstop_runtime::verbs_ports().is_empty();
    PROVIDERS.iter().filter(move |provider| has_device || !provider.needs_device())
}

pub fn names() -> String {
    present().map(|provider| provider.name).collect::<Vec<_>>().join(", ")
}
