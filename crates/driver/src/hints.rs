//! Hints for `fi_getinfo`, written as `FIELD=VALUE`.

use std::ffi::CString;
use std::str::FromStr;

use ripstop_abi::*;

/// One field of the hints, and a value that fits it.
#[derive(Clone)]
pub struct Hint {
    field: &'static Field,
    number: u64,
    text: CString,
}

struct Field {
    name: &'static str,
    /// The constants that a number may be made of. A text has `None`.
    names: Option<&'static [Names]>,
    /// It is given hints that have all their attributes.
    set: unsafe fn(*mut fi_info, &Hint),
}

macro_rules! fields {
    (numbers: $($own:ident $own_names:tt),*; $($part:ident { $($field:ident $names:tt),* })*;
     texts: $($text_part:ident . $text:ident),*) => {
        &[
            $(Field {
                name: stringify!($own),
                names: Some(&$own_names),
                // SAFETY: as `Field` says.
                set: |info, hint| unsafe { (*info).$own = hint.number as _ },
            },)*
            $($(Field {
                name: concat!(stringify!($part), ".", stringify!($field)),
                names: Some(&$names),
                // SAFETY: as `Field` says.
                set: |info, hint| unsafe { (*(*info).$part).$field = hint.number as _ },
            },)*)*
            $(Field {
                name: concat!(stringify!($text_part), ".", stringify!($text)),
                names: None,
                // SAFETY: as `Field` says. The name is null or from `malloc`, and is freed with the hints.
                set: |info, hint| unsafe {
                    let name = &mut (*(*info).$text_part).$text;
                    libc::free(std::mem::replace(name, libc::strdup(hint.text.as_ptr())).cast());
                },
            },)*
        ]
    };
}

const FIELDS: &[Field] = fields! {
    numbers: caps [CAPABILITIES], mode [MODES], addr_format [ADDRESS_FORMATS];
    tx_attr {
        caps [CAPABILITIES], op_flags [OPERATION_FLAGS], msg_order [ORDERS], comp_order [ORDERS], inject_size [],
        size [], iov_limit [], rma_iov_limit []
    }
    rx_attr {
        caps [CAPABILITIES], op_flags [OPERATION_FLAGS, CAPABILITIES], msg_order [ORDERS], comp_order [ORDERS],
        size [], iov_limit []
    }
    ep_attr {
        r#type [ENDPOINT_TYPES], protocol [PROTOCOLS], max_msg_size [], max_order_raw_size [],
        max_order_war_size [], max_order_waw_size [], mem_tag_format [], tx_ctx_cnt [MARKERS], rx_ctx_cnt [MARKERS]
    }
    domain_attr {
        caps [CAPABILITIES], threading [THREADING_MODELS], control_progress [PROGRESS_MODELS],
        data_progress [PROGRESS_MODELS], resource_mgmt [RESOURCE_MODELS], av_type [AV_TYPES], mr_mode [MR_MODES],
        cq_data_size [], cq_cnt [], ep_cnt [], cntr_cnt [], mr_cnt [], mr_iov_limit [], max_ep_tx_ctx [],
        max_ep_rx_ctx [], max_ep_stx_ctx [], max_ep_srx_ctx []
    };
    texts: domain_attr.name, fabric_attr.name, fabric_attr.prov_name
};

impl Field {
    fn name(&self) -> String {
        self.name.replace("r#", "")
    }
}

/// A constant's name, or a decimal or hexadecimal number.
fn term(text: &str, tables: &[Names]) -> Result<u64, String> {
    let known = || tables.iter().flat_map(|names| names.iter());
    let number =
        text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16));
    number.ok().or_else(|| Some(known().find(|entry| entry.0.eq_ignore_ascii_case(text))?.1)).ok_or_else(
        || {
            let names: String = known().map(|entry| format!(", {}", entry.0)).collect();
            format!("\"{text}\" is not one of: a number{names}")
        },
    )
}

impl FromStr for Hint {
    type Err = String;

    /// Bits are joined by `,` or `|`.
    fn from_str(text: &str) -> Result<Self, String> {
        let (name, value) =
            text.split_once('=').ok_or("expected FIELD=VALUE, such as caps=FI_TAGGED,FI_RMA")?;
        let field = FIELDS.iter().find(|field| field.name() == name.replace("->", ".")).ok_or_else(|| {
            let names: Vec<String> = FIELDS.iter().map(Field::name).collect();
            format!("no such field; there are: {}", names.join(", "))
        })?;
        let terms =
            |tables| value.split([',', '|']).try_fold(0, |all, it| Ok(all | term(it.trim(), tables)?));
        let number = field.names.map_or(Ok::<u64, String>(0), terms)?;
        // Every field that is narrower than 64 bits takes constants, and those all fit in 32.
        let is_narrow = |names: &[Names]| !names.is_empty() && !names.iter().any(|it| WIDE.contains(it));
        if field.names.is_some_and(is_narrow) && number > u32::MAX.into() {
            return Err("the field has only 32 bits".into());
        }
        Ok(Hint { field, number, text: CString::new(value).map_err(|error| error.to_string())? })
    }
}

/// The constants of the fields that have 64 bits.
const WIDE: [Names; 5] = [CAPABILITIES, MODES, OPERATION_FLAGS, ORDERS, MARKERS];

impl Hint {
    /// # Safety
    /// `info` came from `fi_dupinfo`.
    pub(crate) unsafe fn apply(&self, info: *mut fi_info) {
        // SAFETY: `fi_dupinfo` allocates every attribute.
        unsafe { (self.field.set)(info, self) }
    }
}
