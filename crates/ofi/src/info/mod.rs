//! `fi_getinfo`: an entry for each provider name and interface that the hints allow.

pub mod alloc;
pub mod contexts;
mod hardware;
pub mod limits;
pub mod nic;
pub mod offer;
mod places;
pub mod providers;
pub mod table;

use std::ffi::{CString, c_char, c_int};
use std::ptr;

use ripstop_abi::*;
use ripstop_runtime::interfaces::{self, Interface};
use ripstop_runtime::usage::{self, Use};
use ripstop_runtime::{Port, Progress, Settings};

use self::alloc::{Layout, Parts};
use self::hardware::Hardware;
use self::nic::Nic;
use self::offer::{Mismatch, TAG_FORMAT};
use self::places::{Arguments, Ends, Place};
use self::providers::{PROVIDERS, Provider};
use crate::address::{Extras, Format, names};
use crate::call::{Error, Result, complain, int, non_null, text, write};
use crate::diagnostics::logging;
use crate::diagnostics::tostr;

pub const API_VERSION: u32 = version(2, 7);

pub const PROVIDER_VERSION: u32 = {
    let (Ok(major), Ok(minor)) = (
        u32::from_str_radix(env!("CARGO_PKG_VERSION_MAJOR"), 10),
        u32::from_str_radix(env!("CARGO_PKG_VERSION_MINOR"), 10),
    ) else {
        panic!("cargo's versions are numbers")
    };
    version(major, minor)
};

pub unsafe extern "C" fn fi_getinfo<const MINOR: u32>(
    api_version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    out: *mut *mut fi_info,
) -> c_int {
    let hints = (hints, Layout::of(MINOR));
    // SAFETY: the strings and hints are null or valid, and the symbol's version tells how much of the hints there
    // is.
    int(|| unsafe { list(Host::Ourselves, api_version, (node, service, flags), hints, out) })
}

/// Whose `fi_getinfo` the program called.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Host {
    Ourselves,
    /// It has chosen us by name and fills that in, and the aliases' names are its own providers'.
    Another,
}

/// # Safety
/// The strings and hints are null or valid, the hints have at least that layout, and `out` may be written.
pub unsafe fn list(
    host: Host,
    api_version: u32,
    (node, service, flags): (*const c_char, *const c_char, u64),
    (hints, layout): (*const fi_info, Layout),
    out: *mut *mut fi_info,
) -> Result {
    let settings = logging::settings(FI_ENODATA);
    usage::report(Use::Asked);
    // SAFETY: our caller promises that the strings and hints are null or valid, and that `out` is null or may be
    // written.
    unsafe {
        write(non_null(out)?, ptr::null_mut())?;
        if api_version > API_VERSION {
            return Err(complain(FI_ENOSYS, "the program asks for a newer API than 2.7"));
        }
        let (settings, mut hints) = (settings?, Parts::read(hints, layout));
        let providers = match host {
            Host::Ourselves => allowed_providers(&settings, &hints)?,
            Host::Another => {
                hints.fabric.prov_name = ptr::null_mut();
                vec![&PROVIDERS[0]]
            }
        };
        let candidates = candidates(&settings, providers, text(hints.fabric.prov_name).as_deref())?;
        let entries = if flags & FI_PROV_ATTR_ONLY != 0 {
            candidates.iter().map(|it| allocate(Parts::zeroed(), it.provider, None)).collect()
        } else {
            let (node, service) = (text(node), text(service));
            let arguments = Arguments { node: node.as_deref(), service: service.as_deref(), flags };
            let frees_nic = match host {
                Host::Ourselves => layout.has_nic(),
                Host::Another => api_version >= version(1, 7),
            };
            let found = offer::negotiate(&hints, api_version, settings.progress == Progress::Auto).and_then(
                |offers| entries(&hints, &offers, candidates, arguments, frees_nic && !may_be_mpich(&hints)),
            );
            found.map_err(offers_nothing)?
        };
        let first = entries.into_iter().rev().fold(ptr::null_mut(), |next, entry: *mut fi_info| {
            if host == Host::Another {
                libc::free(std::mem::take(&mut (*(*entry).fabric_attr).prov_name).cast());
            }
            (*entry).next = next;
            entry
        });
        write(out, first)
    }
}

/// MPICH is given no `nic`. With PCI addresses it disregards our order, may open an endpoint on each device, and
/// crashes at one that hwloc has not found. It asks for a tag format of its own, however it is linked or launched.
fn may_be_mpich(hints: &Parts) -> bool {
    !matches!(hints.ep.mem_tag_format, 0 | TAG_FORMAT)
}

fn allowed_providers(settings: &Settings, hints: &Parts) -> Result<Vec<&'static Provider>> {
    let filter = settings.providers.as_deref().unwrap_or("^");
    let mut allowed: Vec<_> = providers::present().filter(|provider| provider.passes(filter)).collect();
    if allowed.is_empty() {
        log::error!("FI_PROVIDER={filter}: leaves none of this library's providers: {}", providers::names());
        return Err(Error(FI_ENODATA));
    }
    // libfabric's rxm cannot report the delivery of an atomic, so callers that need it pass over that name,
    // and would be left with nothing.
    let needs_delivery = hints.info.caps & FI_ATOMIC != 0 && hints.tx.op_flags & FI_DELIVERY_COMPLETE != 0;
    if needs_delivery && allowed.iter().all(|provider| provider.has_layer("ofi_rxm")) {
        allowed.push(&PROVIDERS[0]);
    }
    Ok(allowed)
}

/// A provider, with its own settings and the interfaces that those allow.
struct Candidate {
    provider: &'static Provider,
    settings: Settings,
    usable: Vec<Interface>,
}

/// An alias whose own variable names an absent interface is left out, unless no other is wanted.
fn candidates(
    settings: &Settings,
    mut providers: Vec<&'static Provider>,
    hint: Option<&str>,
) -> Result<Vec<Candidate>> {
    if let Some(name) = hint {
        let hint = ("fabric_attr->prov_name", &name as _);
        narrow(&mut providers, hint, |it| it.answers_to(name), |it| it.name.into())
            .map_err(offers_nothing)?;
    }
    let mut candidates: Vec<Candidate> = Vec::new();
    for provider in providers {
        let settings = settings.for_provider(provider.name);
        let usable = match candidates.first() {
            None => usable_interfaces(&settings)?,
            Some(first) if first.settings.network.interface == settings.network.interface => {
                first.usable.clone()
            }
            Some(_) => {
                interfaces::usable(&settings).inspect_err(|error| log::warn!("{error}")).unwrap_or_default()
            }
        };
        candidates.extend((!usable.is_empty()).then_some(Candidate { provider, settings, usable }));
    }
    Ok(candidates)
}

fn offers_nothing(mismatch: Mismatch) -> Error {
    complain(FI_ENODATA, format_args!("fi_getinfo offers nothing: {mismatch}"))
}

pub fn usable_interfaces(settings: &Settings) -> Result<Vec<Interface>> {
    interfaces::usable(settings).map_err(|error| {
        log::error!("{error}");
        Error(FI_ENODATA)
    })
}

/// Keeps the candidates that suit a hint, or says what they offered instead.
fn narrow<T>(
    candidates: &mut Vec<T>,
    (hint, asked): (&str, &dyn std::fmt::Display),
    suits: impl Fn(&T) -> bool,
    offers: impl Fn(&T) -> String,
) -> std::result::Result<(), Mismatch> {
    if !candidates.iter().any(&suits) {
        let mut offered: Vec<String> = candidates.iter().map(offers).collect();
        offered.sort();
        offered.dedup();
        return Err(format!("{hint} asks for {asked}, and we offer {}", offered.join(", ")));
    }
    candidates.retain(suits);
    Ok(())
}

/// The names of an entry's fabric and domain.
fn names(provider: &Provider, place: &Place) -> (String, String) {
    match provider.format {
        Format::Text => (provider.name.into(), provider.name.into()),
        Format::Socket => {
            let device = place.port.as_ref().map(|port| &port.device).filter(|_| provider.needs_device());
            (interfaces::network(&place.interface), device.unwrap_or(&place.interface.name).clone())
        }
    }
}

/// # Safety
/// The pointers in `hints` and `offer` are valid.
unsafe fn entries(
    hints: &Parts,
    offers: &[Parts],
    mut candidates: Vec<Candidate>,
    arguments: Arguments<'_>,
    with_nic: bool,
) -> std::result::Result<Vec<*mut fi_info>, Mismatch> {
    // SAFETY: our caller promises that the hints' strings and addresses are null or valid.
    let [fabric, domain] = [hints.fabric.name, hints.domain.name].map(|name| unsafe { text(name) });
    if let asked @ 1.. = hints.ep.protocol {
        let name = |protocol| tostr::protocol(protocol);
        narrow(
            &mut candidates,
            ("ep_attr->protocol", &name(asked)),
            |it| offers.iter().any(|offer| it.provider.speaks(offer.ep.r#type, asked)),
            |it| name(it.provider.protocol),
        )?;
    }
    if let asked @ 1.. = hints.info.addr_format {
        let name = |format| tostr::name(format, ADDRESS_FORMATS);
        narrow(
            &mut candidates,
            ("addr_format", &name(asked)),
            |it| Some(it.provider.format) == Format::of(asked),
            |it| name(it.provider.format.number(it.usable[0].address)),
        )?;
    }
    let type_name = |&endpoint_type: &u32| tostr::name(endpoint_type, ENDPOINT_TYPES);
    narrow(
        &mut candidates,
        ("ep_attr->type", &type_name(&offers[0].ep.r#type)),
        |it| offers.iter().any(|offer| it.provider.endpoint_types.contains(&offer.ep.r#type)),
        |it| it.provider.endpoint_types.iter().map(type_name).collect::<Vec<_>>().join(", "),
    )?;
    if let Some(name) = arguments.node.filter(|node| names::is_shm_uri(node)) {
        let has_names = |it: &Candidate| it.provider.format == Format::Text;
        narrow(&mut candidates, ("the node", &name), has_names, |it| it.provider.name.into())?;
    }
    let only_text = candidates.iter().all(|it| it.provider.format == Format::Text);
    let format = if only_text { Format::Text } else { Format::Socket };
    // SAFETY: our caller promises that the hints' strings and addresses are null or valid.
    let ends = unsafe { Ends::new(arguments, format, (&hints.info, fabric.is_some() || domain.is_some())) }?;
    let (mut pairs, mut mismatch) = (Vec::new(), None);
    for alike in candidates.chunk_by(|a, b| a.settings.network.interface == b.settings.network.interface) {
        let found = ends.places(&alike[0].settings, &alike[0].usable, hints.info.addr_format);
        let places = found.map_err(|problem| mismatch.get_or_insert(problem)).unwrap_or_default();
        for &Candidate { provider, ref settings, .. } in alike {
            // A provider that is not named after its interface is listed once.
            let listed = if provider.format == Format::Text { 1 } else { places.len() };
            // A program that asks for socket addresses takes them apart, as Mercury does, and may have stock peers.
            let is_plain = provider.has_stock_wire() && (ends.are_taken_apart || settings.public);
            let own =
                |place: &Place| Place { fallback: place.fallback.filter(|_| !is_plain), ..place.clone() };
            pairs.extend(places.iter().take(listed).map(|place| (provider, own(place))));
        }
    }
    if let Some(mismatch) = mismatch.filter(|_| pairs.is_empty()) {
        return Err(mismatch);
    }
    if (hints.info.caps | hints.domain.caps) & FI_REMOTE_COMM != 0 {
        narrow(&mut pairs, ("caps", &"FI_REMOTE_COMM"), |it| it.1.remote, |it| it.1.interface.name.clone())?;
    }
    let usable = |(provider, place): &(&Provider, Place)| place.port.is_some() || !provider.needs_device();
    narrow(&mut pairs, ("fabric_attr->prov_name", &"verbs"), usable, |_| "no device at that address".into())?;
    if let Some(name) = fabric {
        let own = |(provider, place): &(&Provider, Place)| names(provider, place).0;
        narrow(&mut pairs, ("fabric_attr->name", &name), |pair| own(pair) == name, own)?;
    }
    if let Some(name) = domain {
        let own = |(provider, place): &(&Provider, Place)| names(provider, place).1;
        narrow(&mut pairs, ("domain_attr->name", &name), |pair| own(pair) == name, own)?;
    }
    let (mut entries, mut nics) = (Vec::new(), Nics::default());
    for of_one_provider in pairs.chunk_by(|a, b| ptr::eq(a.0, b.0)) {
        for offer in
            offers.iter().filter(|offer| of_one_provider[0].0.speaks(offer.ep.r#type, hints.ep.protocol))
        {
            let mut offer = *offer;
            offer.ep.protocol = hints.ep.protocol;
            if hints.domain.data_progress == 0 && of_one_provider[0].0.progresses_unasked() {
                offer.domain.data_progress = FI_PROGRESS_AUTO;
            }
            contexts::withhold_unasked(&mut offer, hints, of_one_provider[0].0);
            offer::keep_mr_modes(&mut offer, hints, of_one_provider[0].0);
            for (provider, place) in of_one_provider {
                let mut offer = offer;
                offer::choose_keys(&mut offer, hints, provider, place);
                offer.info.nic = if with_nic { nics.of(place) } else { ptr::null_mut() };
                // SAFETY: an offer points only to what is ours, or to the hints' keys, which our caller answers
                // for.
                entries.push(unsafe { allocate(offer, provider, Some(place)) });
            }
        }
    }
    Ok(entries)
}

/// Entries are many and devices few, so each device is looked up once.
#[derive(Default)]
struct Nics(Vec<(Device, Nic)>);

#[derive(PartialEq)]
enum Device {
    Verbs(Port),
    Interface(String),
}

impl Nics {
    fn of(&mut self, place: &Place) -> *mut fid_nic {
        let device =
            place.port.clone().map_or_else(|| Device::Interface(place.interface.name.clone()), Device::Verbs);
        if let Some((_, nic)) = self.0.iter().find(|(known, _)| *known == device) {
            return nic.as_ptr();
        }
        let hardware =
            place.port.as_ref().map_or_else(|| Hardware::of_interface(&place.interface), Hardware::of_port);
        self.0.push_mut((device, Nic::new(&hardware))).1.as_ptr()
    }
}

/// # Safety
/// The keys and the `nic` that `entry` points to are valid.
unsafe fn allocate(mut entry: Parts, provider: &Provider, place: Option<&Place>) -> *mut fi_info {
    let string = |text: String| CString::new(text).expect("names have no zero bytes");
    let name = string(provider.name.into());
    (entry.fabric.prov_name, entry.fabric.prov_version) = (name.as_ptr().cast_mut(), PROVIDER_VERSION);
    if entry.ep.protocol == FI_PROTO_UNSPEC {
        entry.ep.protocol = provider.protocol_for(entry.ep.r#type);
    }
    let Some(place) = place else {
        // SAFETY: the name lives until this returns.
        return unsafe { entry.allocate() };
    };
    let (fabric, domain) = names(provider, place);
    let (fabric, domain) = (string(fabric), string(domain));
    (entry.fabric.name, entry.domain.name) = (fabric.as_ptr().cast_mut(), domain.as_ptr().cast_mut());
    entry.info.addr_format = provider.format.number(place.source.ip());
    // The aliases that stand for one device, or for one host, stay on one interface.
    let everywhere = place.wildcard && !provider.needs_device() && provider.format == Format::Socket;
    let wildcard = (interfaces::wildcard_like(place.source.ip()), place.source.port()).into();
    let source = provider.format.encode(if everywhere { wildcard } else { place.source });
    let Place { fallback, is_private: is_to_be_private, secrets: [own, theirs], .. } = *place;
    let extras = Extras { fallback, secret: own, has_other_networks: fallback.is_some(), is_to_be_private };
    let mut source = extras.add_to(provider.format, source);
    (entry.info.src_addr, entry.info.src_addrlen) = (source.as_mut_ptr().cast(), source.len());
    let mut destination = place
        .destination
        .map(|address| Extras { secret: theirs, ..Extras::default() }.forms(provider.format, address).1);
    if let Some(bytes) = &mut destination {
        (entry.info.dest_addr, entry.info.dest_addrlen) = (bytes.as_mut_ptr().cast(), bytes.len());
    }
    if !place.remote {
        entry.info.caps &= !FI_REMOTE_COMM;
        entry.domain.caps &= !FI_REMOTE_COMM;
    }
    // SAFETY: the names and addresses live until this returns.
    unsafe { entry.allocate() }
}
