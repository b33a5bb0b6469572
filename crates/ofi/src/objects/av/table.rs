//! The entries of an address vector.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::net::{Ipv4Addr, SocketAddr};

use ripstop_abi::*;
use ripstop_runtime::NameSecret;
use rustc_hash::FxHashMap;

use crate::call::{Error, Result, complain};

#[derive(Clone, Copy)]
pub struct Name {
    pub address: SocketAddr,
    pub fallback: Option<Ipv4Addr>,
    pub secret: Option<NameSecret>,
    pub is_firewalled: bool,
}

#[derive(Clone, Copy)]
pub struct Entry {
    pub name: Name,
    /// How many times it has been inserted.
    pub uses: u32,
    /// What completions call it, if not by its index.
    pub user_id: Option<fi_addr_t>,
}

#[derive(Default)]
pub struct Table {
    pub entries: Vec<Entry>,
    pub indices: FxHashMap<SocketAddr, u32>,
    pub free: BinaryHeap<Reverse<u32>>,
}

impl Table {
    pub fn insert(&mut self, name: Name, user_id: Option<fi_addr_t>) -> Result<fi_addr_t> {
        self.indices.try_reserve(1)?;
        self.entries.try_reserve(1)?;
        // So that removing needs no memory.
        self.free.try_reserve(self.entries.len() + 1 - self.free.len())?;
        let index = *self.indices.entry(name.address).or_insert_with(|| {
            let entry = Entry { name, uses: 0, user_id: None };
            let Some(Reverse(index)) = self.free.pop() else {
                self.entries.push(entry);
                return self.entries.len() as u32 - 1;
            };
            self.entries[index as usize] = entry;
            index
        });
        let entry = &mut self.entries[index as usize];
        entry.name.fallback = name.fallback.or(entry.name.fallback);
        // The newest name is that of the address's present holder.
        entry.name.secret = name.secret;
        entry.name.is_firewalled |= name.is_firewalled;
        (entry.uses, entry.user_id) = (entry.uses + 1, user_id.or(entry.user_id));
        Ok(index.into())
    }

    pub fn entry(&mut self, index: fi_addr_t) -> Result<&mut Entry> {
        self.entries.get_mut(index as usize).filter(|entry| entry.uses > 0).ok_or_else(|| unknown(index))
    }

    /// Returns whether that was the address's last insertion.
    pub fn remove(&mut self, index: fi_addr_t) -> Result<bool> {
        let entry = self.entry(index)?;
        entry.uses -= 1;
        let Entry { name, uses, .. } = *entry;
        if uses == 0 {
            self.indices.remove(&name.address);
        }
        Ok(uses == 0)
    }
}

fn unknown(index: fi_addr_t) -> Error {
    complain(FI_EINVAL, format_args!("the address {index:#x} is not in the address vector"))
}
