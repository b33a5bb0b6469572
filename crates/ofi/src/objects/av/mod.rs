//! Address vectors: dense indices, in insertion order, for either type. An entry is only its address;
//! endpoints look it up on first use.

mod shared;
mod table;

use std::cmp::Reverse;
use std::ffi::{c_char, c_int};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard};

use ripstop_abi::*;
use ripstop_engine::Destination;
use ripstop_runtime::interfaces::scope;
use ripstop_runtime::{NameSecret, lock};

use self::shared::Journal;
use self::table::{Entry, Name, Table};
use crate::address::{Extras, Format, names, parse_port, resolve};
use crate::call::{
    self, Error, Result, array, check_flags, complain, copy_out, copy_text, int, invalid, non_null,
};
use crate::call::{read, text, unsupported, write};
use crate::endpoint::Core;
use crate::objects::domain::Domain;
use crate::objects::{Class, Object, Shared};

pub struct Av {
    pub domain: Shared<Domain>,
    table: Mutex<Table>,
    /// If it has a name, by which other processes share it.
    journal: Option<Journal>,
    /// How many of an address's highest bits name a receive context.
    pub context_bits: u32,
    /// It was opened with `FI_AV_USER_ID`, so an entry has no identifier until it is given one.
    has_user_ids: bool,
    /// They remember what they have looked up, and must forget what is removed.
    pub endpoints: Mutex<Vec<Arc<Core>>>,
}

impl Class for Av {
    type Header = fid_av;
    const CLASS: usize = FI_CLASS_AV;
}

impl Av {
    /// With what other processes have changed.
    fn table(&self) -> MutexGuard<'_, Table> {
        let mut table = lock(&self.table);
        self.journal.iter().for_each(|journal| journal.replay(&mut table));
        table
    }

    /// An address without its receive context.
    fn index(&self, address: fi_addr_t) -> fi_addr_t {
        address & u64::MAX >> self.context_bits
    }

    pub fn name(&self, index: fi_addr_t) -> Result<Name> {
        self.table().entry(index).map(|entry| entry.name)
    }

    /// The secret in the name that an address was inserted by.
    pub fn secret_of(&self, address: SocketAddr) -> Option<NameSecret> {
        let table = self.table();
        table.entries[*table.indices.get(&address)? as usize].name.secret
    }

    pub fn names(&self) -> Vec<Destination> {
        let destination = |&Entry { name: Name { address, fallback, secret, .. }, .. }| Destination {
            address: address.into(),
            fallback: fallback.map(Into::into),
            secret,
        };
        self.table().entries.iter().filter(|entry| entry.uses > 0).map(destination).collect()
    }

    /// What a completion calls the peer at an address, if that has been inserted.
    pub fn source(&self, address: SocketAddr) -> Option<fi_addr_t> {
        let table = self.table();
        let index = *table.indices.get(&address)?;
        let unnamed = if self.has_user_ids { FI_ADDR_NOTAVAIL } else { index.into() };
        Some(table.entries[index as usize].user_id.unwrap_or(unnamed))
    }

    fn insert(&self, name: Name, user_id: Option<fi_addr_t>) -> Result<fi_addr_t> {
        let index = match &self.journal {
            Some(journal) => journal.insert(&mut self.table(), name, user_id),
            None => self.table().insert(name, user_id),
        }?;
        // Stock would not even dial a private endpoint, so no refusal would say why.
        if name.secret.is_none() && self.domain.is_private && self.domain.fabric.provider.has_stock_wire() {
            log::warn!(
                "if {} runs stock libfabric and is to be given our name, set RIPSTOP_PUBLIC=1",
                name.address
            );
        }
        // Endpoints may have looked the address up after an earlier insertion.
        if name.is_firewalled {
            lock(&self.endpoints)
                .iter()
                .for_each(|core| core.visit(|state| state.runtime.note_firewall(name.address)));
        }
        Ok(index)
    }

    fn remove(&self, index: fi_addr_t) -> Result {
        let address = self.name(index)?.address;
        let was_last = match &self.journal {
            Some(journal) => journal.remove(&mut self.table(), index),
            None => self.table().remove(index),
        }?;
        if was_last {
            lock(&self.endpoints).iter().for_each(|core| core.visit(|state| state.forget(index, address)));
        }
        // Only now, or a send to the index's next holder could go to this one. Other processes' endpoints never forget.
        if was_last && self.journal.is_none() {
            self.table().free.push(Reverse(index as u32));
        }
        Ok(())
    }

    /// Inserts those that a peer could have, and returns how many that was.
    ///
    /// # Safety
    /// `out` is null or has an element for each address, and so has `context` under `FI_SYNC_ERR`.
    unsafe fn insert_all(
        &self,
        names: impl Iterator<Item = (Option<SocketAddr>, Extras)>,
        out: *mut fi_addr_t,
        flags: u64,
        context: Opaque,
    ) -> Result<usize> {
        check_flags(flags, FI_MORE | FI_SYNC_ERR | FI_FIREWALL_ADDR | FI_AV_USER_ID)?;
        let (is_firewalled, has_ids) = (flags & FI_FIREWALL_ADDR != 0, flags & FI_AV_USER_ID != 0);
        if has_ids && self.has_user_ids {
            return Err(invalid("this address vector's identifiers are given by fi_av_set_user_id"));
        } else if has_ids {
            non_null(out)?;
        }
        let errors =
            if flags & FI_SYNC_ERR != 0 { non_null(context.cast::<c_int>())? } else { std::ptr::null_mut() };
        let mut inserted = 0;
        for (position, (address, Extras { fallback, secret, .. })) in names.enumerate() {
            let fallback = fallback.and_then(|ip| if let IpAddr::V4(ip) = ip { Some(ip) } else { None });
            let address = address.filter(|address| address.port() != 0 && !address.ip().is_unspecified());
            let address = address.map(|address| scope::of_peer(address, self.domain.address));
            let address = address.ok_or_else(|| invalid("fi_av_insert: not the name of an endpoint"));
            // SAFETY: with this flag `out` has an identifier for each address.
            let user_id = has_ids.then(|| unsafe { out.add(position).read() });
            let (index, error) = match address
                .and_then(|address| self.insert(Name { address, fallback, secret, is_firewalled }, user_id))
            {
                Ok(index) => (index, 0),
                Err(Error(error)) => (FI_ADDR_NOTAVAIL, error),
            };
            inserted += usize::from(error == 0);
            // SAFETY: our caller promises that each array is null or has an element for each address.
            unsafe {
                if !out.is_null() {
                    out.add(position).write(index);
                }
                if !errors.is_null() {
                    errors.add(position).write(error);
                }
            }
        }
        Ok(inserted)
    }

    fn resolve(&self, node: &str, port: u16) -> Option<SocketAddr> {
        if self.domain.format == Format::Text && names::is_shm_uri(node) {
            return names::address(node);
        }
        let addresses = resolve(node, None, false).inspect_err(|problem| log::warn!("{problem}")).ok()?;
        let mut address =
            addresses.into_iter().min_by_key(|address| address.is_ipv4() != self.domain.address.is_ipv4())?;
        address.set_port(if port == 0 { address.port() } else { port });
        Some(address)
    }
}

static OPS: fi_ops_av = fi_ops_av {
    size: size_of::<fi_ops_av>(),
    insert,
    insertsvc,
    insertsym,
    remove,
    lookup,
    straddr,
    av_set: unsupported,
    insert_auth_key: unsupported,
    lookup_auth_key: unsupported,
    set_user_id,
    lookup2,
};

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_av_attr,
    out: *mut *mut fid_av,
    context: Opaque,
) -> c_int {
    // SAFETY: the call came through the table of an open domain, `attr` is null or valid, and `out` may be
    // written.
    int(|| unsafe {
        let given = read(attr)?;
        if given.flags & !(FI_SYMMETRIC | FI_AV_USER_ID | FI_READ) != 0 {
            return Err(complain(FI_ENOSYS, "address vectors are synchronous"));
        }
        // The rest must hold any index.
        let context_bits = u32::try_from(given.rx_ctx_bits).ok().filter(|&bits| bits <= 32);
        let context_bits = context_bits.ok_or_else(|| invalid("rx_ctx_bits is from 0 to 32"))?;
        match given.r#type {
            FI_AV_UNSPEC => (*attr).r#type = FI_AV_TABLE,
            FI_AV_MAP | FI_AV_TABLE => {}
            _ => return Err(invalid("an unknown type of address vector")),
        }
        let journal = match (text(given.name), given.flags & FI_READ != 0) {
            (None, true) => return Err(invalid("a read-only address vector needs a name")),
            (name, is_read_only) => {
                name.map(|name| Journal::open(&name, is_read_only, given.count)).transpose()?
            }
        };
        if let Some(journal) = &journal {
            (*attr).map_addr = journal.indices().as_ptr().cast_mut().cast();
        }
        let av = Av {
            journal,
            context_bits,
            domain: Object::<Domain>::of(domain).share(),
            table: Mutex::default(),
            has_user_ids: given.flags & FI_AV_USER_ID != 0,
            endpoints: Mutex::default(),
        };
        Object::open(out, context, |fid| fid_av { fid, ops: &OPS }, av)
    })
}

unsafe extern "C" fn insert(
    av: *mut fid_av,
    start: In,
    count: usize,
    out: *mut fi_addr_t,
    flags: u64,
    context: Opaque,
) -> c_int {
    // SAFETY: the call came through the table of an open address vector, and `count` addresses lie one after
    // another.
    int(|| unsafe {
        let av = Object::<Av>::of(av);
        let format = av.domain.format;
        let mut next: *const u8 = if count > 0 { non_null(start)?.cast() } else { start.cast() };
        let addresses = (0..count).map(|position| {
            // Strings come packed, or padded as `fi_getname` gave them.
            let padding = if format == Format::Text && position > 0 { FI_NAME_MAX } else { 0 };
            next = next.add((0..padding).take_while(|&offset| next.add(offset).read() == 0).count());
            let bytes = format.bytes_at(next, av.domain.address);
            next = next.add(bytes.len());
            (format.decode(bytes), Extras::of(format, bytes))
        });
        av.insert_all(addresses, out, flags, context)
    })
}

unsafe extern "C" fn insertsvc(
    av: *mut fid_av,
    node: *const c_char,
    service: *const c_char,
    out: *mut fi_addr_t,
    flags: u64,
    context: Opaque,
) -> c_int {
    // SAFETY: one node and one service are what our own caller has passed.
    unsafe { insertsym(av, node, 1, service, 1, out, flags, context) }
}

/// The name `step` after this one: the next IP address, or the next number at the end of a host name.
fn successor(node: &str, step: usize) -> Option<String> {
    match node.parse() {
        _ if step == 0 => Some(node.into()),
        Ok(IpAddr::V4(ip)) => {
            Some(Ipv4Addr::from(ip.to_bits().checked_add(step.try_into().ok()?)?).to_string())
        }
        Ok(IpAddr::V6(ip)) => {
            Some(std::net::Ipv6Addr::from(ip.to_bits().checked_add(step as u128)?).to_string())
        }
        Err(_) => {
            let (stem, digits) = node.split_at(node.trim_end_matches(|c: char| c.is_ascii_digit()).len());
            Some(format!(
                "{stem}{:0width$}",
                digits.parse::<usize>().ok()?.checked_add(step)?,
                width = digits.len()
            ))
        }
    }
}

unsafe extern "C" fn insertsym(
    av: *mut fid_av,
    node: *const c_char,
    nodes: usize,
    service: *const c_char,
    services: usize,
    out: *mut fi_addr_t,
    flags: u64,
    context: Opaque,
) -> c_int {
    // SAFETY: the call came through the table of an open address vector, the names are null or C strings, and
    // `out` has an element for each address.
    int(|| unsafe {
        let av = Object::<Av>::of(av);
        let node = text(node).ok_or_else(|| invalid("inserting by name needs a node"))?;
        let port = text(service)
            .map_or(Ok(0), |service| parse_port(&service))
            .map_err(|problem| invalid(&problem))?;
        if successor(&node, nodes.saturating_sub(1)).is_none() || services > (1 << 16) - usize::from(port) {
            return Err(invalid("the node or the service cannot be counted that far"));
        }
        let hosts = (0..nodes).map(|step| av.resolve(&successor(&node, step)?, port));
        let with_ports = |host: Option<SocketAddr>| {
            (0..services).map(move |step| {
                let mut address = host?;
                address.set_port(address.port().checked_add(step as u16)?);
                Some(address)
            })
        };
        av.insert_all(
            hosts.flat_map(with_ports).map(|address| (address, Extras::default())),
            out,
            flags,
            context,
        )
    })
}

unsafe extern "C" fn remove(av: *mut fid_av, indices: *mut fi_addr_t, count: usize, flags: u64) -> c_int {
    int(|| {
        check_flags(flags, 0)?;
        // SAFETY: the call came through the table of an open address vector, with `count` indices.
        let (av, indices) = unsafe { (Object::<Av>::of(av), array(indices, count)?) };
        indices.iter().map(|&address| av.remove(av.index(address))).fold(Ok(()), Result::and)
    })
}

unsafe extern "C" fn set_user_id(av: *mut fid_av, index: fi_addr_t, user_id: fi_addr_t, flags: u64) -> c_int {
    int(|| {
        check_flags(flags, 0)?;
        // SAFETY: the call came through the table of an open address vector.
        let av = unsafe { Object::<Av>::of(av) };
        if !av.has_user_ids {
            return Err(invalid(
                "fi_av_set_user_id needs an address vector that was opened with FI_AV_USER_ID",
            ));
        }
        av.table().entry(index).map(|entry| entry.user_id = Some(user_id))
    })
}

unsafe extern "C" fn lookup(av: *mut fid_av, index: fi_addr_t, out: Out, len: *mut usize) -> c_int {
    // SAFETY: the call came through the table of an open address vector, and `out` has the room that `len` says.
    int(|| unsafe {
        let av = Object::<Av>::of(av);
        let (format, name) = (av.domain.format, av.name(av.index(index))?);
        let extras =
            Extras { fallback: name.fallback.map(Into::into), secret: name.secret, ..Extras::default() };
        let (plain, whole) = extras.forms(format, name.address);
        copy_out(if (plain.len()..whole.len()).contains(&read(len)?) { &plain } else { &whole }, out, len)
            .map(drop)
    })
}

unsafe extern "C" fn lookup2(
    av: *mut fid_av,
    index: fi_addr_t,
    out: Out,
    len: *mut usize,
    flags: u64,
    _device: *mut fid,
) -> c_int {
    // SAFETY: it takes the same arguments, for which our caller answers.
    if flags == 0 { unsafe { lookup(av, index, out, len) } } else { -FI_EBADFLAGS }
}

unsafe extern "C" fn straddr(
    av: *mut fid_av,
    address: In,
    buffer: *mut c_char,
    len: *mut usize,
) -> *const c_char {
    // SAFETY: the call came through the table of an open address vector, with an address in its domain's format
    // and a buffer as long as its length says.
    let print = || unsafe {
        let domain = &Object::<Av>::of(av).domain;
        let address = domain.format.decode(domain.format.bytes_at(non_null(address)?.cast(), domain.address));
        let text = domain.format.describe(address.ok_or_else(|| invalid("fi_av_straddr: not an address"))?);
        copy_text(text.as_bytes(), buffer, read(len)?);
        write(len, text.len() + 1)
    };
    if call::or(false, || print().is_ok()) { buffer } else { std::ptr::null() }
}
