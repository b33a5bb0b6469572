//! The peer for each `fi_addr_t` that an endpoint has used.

use ripstop_abi::fi_addr_t;
use ripstop_engine::PeerId;

use crate::call::Result;

#[derive(Default)]
pub struct PeerCache {
    /// By index in the address vector, for context 0, which also stands for the whole peer.
    first: Vec<Option<PeerId>>,
    /// The same for the contexts from 1 on.
    others: Vec<Vec<Option<PeerId>>>,
    /// The bits of an address that name a context, which are its highest.
    context_mask: u64,
}

impl PeerCache {
    pub fn new(context_bits: u32) -> Self {
        PeerCache { context_mask: !(u64::MAX >> context_bits), ..PeerCache::default() }
    }

    /// Gives an address's index and its context.
    #[inline(always)]
    pub fn split(&self, address: fi_addr_t) -> (fi_addr_t, usize) {
        let context = (address & self.context_mask).wrapping_shr(self.context_mask.trailing_zeros());
        (address & !self.context_mask, context as usize)
    }

    #[inline(always)]
    pub fn target(&self, address: fi_addr_t) -> Option<PeerId> {
        if let Some(&peer) = self.first.get(address as usize) {
            return peer;
        }
        std::hint::cold_path();
        let (index, context) = self.split(address);
        *self.others.get(context.wrapping_sub(1))?.get(index as usize)?
    }

    /// A receive that names a peer takes the messages of all its contexts.
    #[inline(always)]
    pub fn source(&self, address: fi_addr_t) -> Option<PeerId> {
        if let Some(&peer) = self.first.get(address as usize) {
            return peer;
        }
        std::hint::cold_path();
        *self.first.get((address & !self.context_mask) as usize)?
    }

    /// Where an address's peer is to be kept.
    pub fn slot(&mut self, address: fi_addr_t) -> Result<&mut Option<PeerId>> {
        fn grown<T: Default>(list: &mut Vec<T>, index: usize) -> Result<&mut T> {
            if list.len() <= index {
                list.try_reserve(index + 1 - list.len())?;
                list.resize_with(index + 1, T::default);
            }
            Ok(&mut list[index])
        }
        match self.split(address) {
            (index, 0) => grown(&mut self.first, index as usize),
            (index, context) => grown(grown(&mut self.others, context - 1)?, index as usize),
        }
    }

    /// Gives up the peers of every context at an index.
    pub fn remove(&mut self, index: fi_addr_t) -> impl Iterator<Item = PeerId> {
        let lists = std::iter::once(&mut self.first).chain(&mut self.others);
        lists.filter_map(move |list| list.get_mut(index as usize)?.take())
    }
}
