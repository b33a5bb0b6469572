//! What we offer, and how hints narrow it. Everything here works in every combination.

use ripstop_abi::*;

use super::alloc::Parts;
use super::places::Place;
use super::providers::Provider;
use super::table::*;
use super::{contexts, limits};
use crate::address::Format;
use crate::diagnostics::tostr::{bits, name};

/// Given when no capability is asked for. MPICH asks for all of these back, so they cost nothing.
const DEFAULT_CAPS: u64 = MESSAGES | ONE_SIDED | FI_DIRECTED_RECV | FI_FENCE | FI_RMA_EVENT;
const TX_CAPS: u64 =
    MESSAGES | ONE_SIDED | FI_SEND | FI_READ | FI_WRITE | FI_FENCE | FI_TRIGGER | FI_NAMED_RX_CTX;
const AV_CAPS: u64 = FI_AV_USER_ID | FI_SHARED_AV;
const RX_CAPS: u64 =
    !(FI_SEND | FI_READ | FI_WRITE | FI_FENCE | FI_NAMED_RX_CTX | REACH | FI_REMOTE_CQ_DATA | AV_CAPS);

pub const TX_FLAGS: u64 = FI_COMPLETION
    | FI_INJECT
    | FI_INJECT_COMPLETE
    | FI_TRANSMIT_COMPLETE
    | FI_DELIVERY_COMPLETE
    | FI_MATCH_COMPLETE;
pub const RX_FLAGS: u64 = FI_COMPLETION | FI_MULTI_RECV;

/// Each of the 64 bits is a field of its own.
pub const TAG_FORMAT: u64 = 0xaaaa_aaaa_aaaa_aaaa;

/// Requests to one peer are taken in posting order, whatever their kinds.
const KEPT_ORDERS: u64 = 0xff << 32 | 0x1ff;

/// Why nothing is offered, in words that name the hint.
pub type Mismatch = String;

fn subset(hint: &str, asked: u64, offered: u64, names: &[Names]) -> Result<(), Mismatch> {
    match asked & !offered {
        0 => Ok(()),
        lacking => Err(format!(
            "{hint} asks for [{}], and we offer [{}]",
            bits(lacking, names),
            bits(offered, names)
        )),
    }
}

fn one_of(hint: &str, asked: u32, offered: &[u32], names: Names) -> Result<u32, Mismatch> {
    match asked {
        0 => Ok(offered[0]),
        _ if offered.contains(&asked) => Ok(asked),
        _ => {
            let offered: Vec<String> = offered.iter().map(|&value| name(value, names)).collect();
            Err(format!("{hint} asks for {}, and we offer {}", name(asked, names), offered.join(", ")))
        }
    }
}

fn capabilities(hints: &Parts, offering: &Offering) -> Result<u64, Mismatch> {
    let shares_receives = hints.ep.rx_ctx_cnt == FI_SHARED_CONTEXT;
    let offered = offering.caps & !if shares_receives { NEEDS_OWN_RECEIVES } else { 0 };
    for (hint, asked, offered) in [
        ("caps", hints.info.caps, offered),
        ("tx_attr->caps", hints.tx.caps, offered),
        ("rx_attr->caps", hints.rx.caps, offered),
        ("domain_attr->caps", hints.domain.caps, offered & (REACH | FI_DIRECTED_RECV | AV_CAPS)),
    ] {
        subset(hint, asked, offered, &[CAPABILITIES])?;
    }
    let mut caps = hints.info.caps | hints.tx.caps | hints.rx.caps;
    if caps & (MESSAGES | ONE_SIDED) == 0 {
        // A receive's source counts only for a caller that expects it to.
        caps |= if caps == 0 { DEFAULT_CAPS } else { MESSAGES | ONE_SIDED };
    }
    for (kinds, sides) in [(MESSAGES, MESSAGE_SIDES), (ONE_SIDED, ONE_SIDED_SIDES)] {
        if caps & kinds != 0 && hints.info.caps & sides == 0 {
            caps |= sides;
        }
    }
    let implied = |cap, by| if caps & by == by { cap } else { 0 };
    Ok(offered
        & (caps | REACH | implied(FI_MULTI_RECV, FI_MSG | FI_RECV) | implied(FI_SOURCE, FI_SOURCE_ERR)))
}

/// The rows of the table for a type, or for any.
fn offerings(endpoint_type: u32) -> Result<impl Iterator<Item = &'static Offering>, Mismatch> {
    let types: Vec<u32> = OFFERINGS.iter().map(|offering| offering.endpoint_type).collect();
    one_of("ep_attr->type", endpoint_type, &types, ENDPOINT_TYPES)?;
    Ok(OFFERINGS.iter().filter(move |it| [FI_EP_UNSPEC, it.endpoint_type].contains(&endpoint_type)))
}

/// We need no mode, so we ask for none but those of [`keep_mr_modes`] and [`choose_keys`]: some programs offer modes that they do not then follow.
fn mr_mode(asked: i32, api_version: u32) -> i32 {
    match asked {
        FI_MR_BASIC | FI_MR_SCALABLE => asked,
        _ if api_version < version(1, 5) => FI_MR_SCALABLE,
        _ if asked & FI_MR_BASIC != 0 => FI_MR_BASIC,
        _ => 0,
    }
}

/// A program that is written for `verbs` follows the modes that let an adapter reach its regions. Others cannot be
/// trusted to: Open MPI 5 offers `FI_MR_ALLOCATED`, and keeps a region open while `brk` replaces its pages.
pub fn keep_mr_modes(offer: &mut Parts, hints: &Parts, provider: &Provider) {
    if !provider.needs_device() {
        return;
    }
    if offer.domain.mr_mode == 0 {
        offer.domain.mr_mode = hints.domain.mr_mode & (FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR);
    }
    // An adapter's read or write can pass a message that the target has yet to take.
    if offer.domain.mr_mode & (FI_MR_BASIC | FI_MR_ALLOCATED) != 0 {
        let unasked = (FI_ORDER_RAS | FI_ORDER_WAS) & !(hints.tx.msg_order | hints.rx.msg_order);
        offer.tx.msg_order &= !unasked;
        offer.rx.msg_order &= !unasked;
    }
}

/// Only their keys keep strangers out of a public endpoint's regions, so we choose those if the program lets us. A
/// client that names such a server gets the same mode, since programs take their peers' mode to be their own.
///
/// A program that asks for `FI_RMA_EVENT` keeps its keys. libfabric's own use of that offers the mode and does not follow it.
pub fn choose_keys(offer: &mut Parts, hints: &Parts, provider: &Provider, place: &Place) {
    let [own, theirs] = place.secrets.map(|secret| secret.is_some());
    let meets_strangers = !(place.is_private || own) || (place.destination.is_some() && !theirs);
    let follows_mode = hints.info.caps & FI_RMA_EVENT == 0;
    if meets_strangers && follows_mode && provider.format == Format::Socket && offer.domain.mr_mode == 0 {
        offer.domain.mr_mode = hints.domain.mr_mode & FI_MR_PROV_KEY;
    }
}

/// All that does not depend on the provider's name or the interface.
pub fn negotiate(hints: &Parts, api_version: u32, force_auto_progress: bool) -> Result<Vec<Parts>, Mismatch> {
    let outcomes: Vec<_> = offerings(hints.ep.r#type)?
        .map(|offering| offer(hints, offering, api_version, force_auto_progress))
        .collect();
    let offers: Vec<Parts> = outcomes.iter().flatten().copied().collect();
    outcomes.into_iter().find_map(Result::err).filter(|_| offers.is_empty()).map_or(Ok(offers), Err)
}

fn offer(
    hints: &Parts,
    offering: &Offering,
    api_version: u32,
    force_auto_progress: bool,
) -> Result<Parts, Mismatch> {
    let mut offer = Parts::zeroed();
    let caps = capabilities(hints, offering)?;
    offer.info.caps = caps;
    offer.info.handle = hints.info.handle;
    offer.fabric.api_version = api_version;
    offer.ep.r#type = offering.endpoint_type;

    let flags = &[CAPABILITIES, OPERATION_FLAGS];
    subset("tx_attr->op_flags", hints.tx.op_flags, TX_FLAGS | caps & FI_TRIGGER, flags)?;
    let own_receives =
        if hints.ep.rx_ctx_cnt == FI_SHARED_CONTEXT { 0 } else { RX_FLAGS | caps & FI_TRIGGER };
    subset("rx_attr->op_flags", hints.rx.op_flags, FI_COMPLETION | own_receives, flags)?;
    subset("tx_attr->msg_order", hints.tx.msg_order, KEPT_ORDERS, &[ORDERS])?;
    subset("rx_attr->msg_order", hints.rx.msg_order, KEPT_ORDERS, &[ORDERS])?;
    subset("tx_attr->comp_order", hints.tx.comp_order, 0, &[ORDERS])?;
    subset("rx_attr->comp_order", hints.rx.comp_order, 0, &[ORDERS])?;
    // Holding a send behind a long read costs a round trip, so that is only for those who ask.
    let orders = KEPT_ORDERS & !FI_ORDER_SAR | hints.tx.msg_order | hints.rx.msg_order;
    (offer.tx.caps, offer.tx.op_flags, offer.tx.msg_order) = (caps & TX_CAPS, hints.tx.op_flags, orders);
    (offer.rx.caps, offer.rx.op_flags, offer.rx.msg_order) = (caps & RX_CAPS, hints.rx.op_flags, orders);

    limits::grant(&mut offer, hints)?;
    contexts::grant(&mut offer, hints)?;
    offer.ep.mem_tag_format = if hints.ep.mem_tag_format == 0 { TAG_FORMAT } else { hints.ep.mem_tag_format };

    let dscp = |class: u32| if class & FI_TC_DSCP != 0 { class } else { 0 };
    (offer.tx.tclass, offer.domain.tclass) = (dscp(hints.tx.tclass), dscp(hints.domain.tclass));

    let (asked, domain) = (&hints.domain, &mut offer.domain);
    let threading =
        [FI_THREAD_SAFE, FI_THREAD_FID, FI_THREAD_DOMAIN, FI_THREAD_COMPLETION, FI_THREAD_ENDPOINT];
    let mut control = [FI_PROGRESS_AUTO, FI_PROGRESS_MANUAL, FI_PROGRESS_CONTROL_UNIFIED];
    // Only connections have control operations that outlast their calls, and doing those takes a thread.
    control.swap(0, usize::from(offering.endpoint_type == FI_EP_MSG && !force_auto_progress));
    let mut progress = [FI_PROGRESS_MANUAL, FI_PROGRESS_AUTO, FI_PROGRESS_CONTROL_UNIFIED];
    progress.swap(0, force_auto_progress.into());
    domain.threading = one_of("domain_attr->threading", asked.threading, &threading, THREADING_MODELS)?;
    domain.control_progress =
        one_of("domain_attr->control_progress", asked.control_progress, &control, PROGRESS_MODELS)?;
    domain.data_progress = one_of("domain_attr->progress", asked.data_progress, &progress, PROGRESS_MODELS)?;
    domain.resource_mgmt = one_of(
        "domain_attr->resource_mgmt",
        asked.resource_mgmt,
        &[FI_RM_ENABLED, FI_RM_DISABLED],
        RESOURCE_MODELS,
    )?;
    domain.av_type =
        one_of("domain_attr->av_type", asked.av_type, &[FI_AV_UNSPEC, FI_AV_TABLE, FI_AV_MAP], AV_TYPES)?;
    domain.mr_mode = mr_mode(asked.mr_mode, api_version);
    domain.mr_key_size = 8;
    domain.caps = REACH | asked.caps | caps & AV_CAPS;

    if asked.auth_key_size == FI_AV_AUTH_KEY {
        return Err(
            "domain_attr->auth_key_size asks for FI_AV_AUTH_KEY, and we offer one key per endpoint".into()
        );
    }
    (domain.auth_key, domain.auth_key_size) = (asked.auth_key, asked.auth_key_size);
    (offer.ep.auth_key, offer.ep.auth_key_size) = (hints.ep.auth_key, hints.ep.auth_key_size);
    Ok(offer)
}

/// The type and capabilities of an endpoint that is opened with `info`, which the caller may have changed.
pub fn for_endpoint(info: &Parts) -> Result<(u32, u64), Mismatch> {
    let offering = offerings(info.ep.r#type)?.next().expect("the type is in the table");
    // `fi_getinfo` fills in the contexts' capabilities, so they may be wider than what the caller left.
    let mut narrowed = *info;
    (narrowed.tx.caps, narrowed.rx.caps) = (0, 0);
    // It also adds `FI_MULTI_RECV` unasked, and the caller may choose to share receives only now.
    narrowed.info.caps &= !FI_MULTI_RECV;
    Ok((offering.endpoint_type, capabilities(if info.info.caps == 0 { info } else { &narrowed }, offering)?))
}
