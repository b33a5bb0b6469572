//! What tags mean to the MPIs, to Mercury and to the Rust API.
//!
//! A layout is believed only if the process has that library loaded, has no setting that moves its fields, and has no
//! item that the layout could not have made. Anything else is shown raw.

use std::fmt;

use ripstop_abi::FI_DIRECTED_RECV;
use ripstop_runtime::view::{Awaited, Item, ItemKind, View};

use super::survey::Process;
use super::units::word;

/// An item in its program's own terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reading {
    pub call: Call,
    pub tag: Tag,
    /// The MPI's own number for it. That of `MPI_COMM_WORLD` is 0, as is that of anything but an MPI.
    pub communicator: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Call {
    /// It is what libfabric calls it.
    Plain(ItemKind),
    /// The sender's wait for it to be matched.
    SynchronousSend,
    /// A step of a collective, which has no name if it is nonblocking.
    Collective(Option<&'static str>),
    /// The wait for an RPC's reply.
    Rpc,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tag {
    None,
    Any,
    Number(u64),
    Raw { tag: u64, ignore: u64 },
}

/// Where an MPI has its fields.
struct Layout {
    library: &'static str,
    tag_bits: u32,
    /// The first bit, and how many.
    context: (u32, u32),
    /// The source's bits, if that is not in the completion's data.
    source: u64,
    acknowledgement: u64,
    /// What a receive always ignores, and what it also ignores for `MPI_ANY_TAG`.
    protocol: u64,
    any_tag: u64,
}

const OPEN_MPI: Layout = Layout {
    library: "libmpi.so.40",
    tag_bits: 32,
    context: (34, 30),
    source: 0,
    acknowledgement: 1 << 33,
    protocol: 1 << 32,
    any_tag: 0x7fff_ffff,
};
/// From 4.2.
const MPICH: Layout = Layout {
    library: "libmpi.so.12",
    tag_bits: 31,
    context: (31, 20),
    source: 0,
    acknowledgement: 1 << 51,
    protocol: 0b11 << 54,
    any_tag: 0x7fff_ffff,
};
const INTEL_MPI: Layout = Layout {
    library: "libmpi.so.12",
    tag_bits: 20,
    context: (20, 20),
    source: 0xf_ffff << 40,
    acknowledgement: 1 << 60,
    protocol: 0b11 << 61,
    any_tag: 0xf_ffff,
};

/// Each with its tag in Open MPI, and in MPICH and its kin.
const COLLECTIVES: [(&str, i32, u64); 17] = [
    ("MPI_Allgather", -10, 7),
    ("MPI_Allgatherv", -11, 8),
    ("MPI_Allreduce", -12, 14),
    ("MPI_Alltoall", -13, 9),
    ("MPI_Alltoallv", -14, 10),
    ("MPI_Alltoallw", -15, 25),
    ("MPI_Barrier", -16, 1),
    ("MPI_Bcast", -17, 2),
    ("MPI_Exscan", -18, 24),
    ("MPI_Gather", -19, 3),
    ("MPI_Gatherv", -20, 4),
    ("MPI_Reduce", -21, 11),
    ("MPI_Reduce_scatter", -22, 17),
    ("MPI_Reduce_scatter_block", -23, 28),
    ("MPI_Scan", -24, 20),
    ("MPI_Scatter", -25, 5),
    ("MPI_Scatterv", -26, 6),
];

/// The Rust API's own tags have this bit, a protocol in the three below it, and a number in the rest.
const RUST_OWN: u64 = 1 << 63;
const RUST_NUMBER: u64 = u64::MAX >> 4;

/// How one endpoint's items are read.
#[derive(Clone, Copy)]
pub struct Terms(Dialect);

#[derive(Clone, Copy)]
enum Dialect {
    Mpi(&'static Layout),
    Mercury,
    Rust,
    Raw,
}

fn has_library(process: &Process, name: &str) -> bool {
    process.about.libraries.iter().any(|library| library.starts_with(name))
}

pub fn is_mpi(process: &Process) -> bool {
    has_library(process, "libmpi")
}

/// Whether its MPI has a path of its own to the ranks of its host.
pub fn hides_local_traffic(process: &Process) -> bool {
    let is_on = |value: &str| ["1", "on", "yes", "true"].iter().any(|on| value.eq_ignore_ascii_case(on));
    let is_all_ours = process.about.variables.iter().any(|(name, value)| match name.as_str() {
        "I_MPI_FABRICS" => value.eq_ignore_ascii_case("ofi"),
        name => name.ends_with("LOCAL") && is_on(value),
    });
    has_library(process, MPICH.library) && !is_all_ours
}

fn is_posted(item: &Item) -> bool {
    matches!(item.kind, ItemKind::Receive | ItemKind::MultiReceive | ItemKind::Peek)
}

impl Terms {
    pub fn of(process: &Process, view: &View) -> Self {
        let items =
            || [&view.waiting, &view.unreceived].into_iter().flat_map(|it| &it.oldest).map(|aged| &aged.item);
        let tagged = || items().chain(&view.peek).filter_map(|item| Some((item, item.tag?)));
        let moves_fields = |name: &String| name.ends_with("_BITS") || name.ends_with("_ENABLE_DATA");
        let is_usual = |layout: &Layout| match layout.library == OPEN_MPI.library {
            // Its other layouts have the same masks, but have the source in the tag and so do without this.
            true => view.capabilities & FI_DIRECTED_RECV != 0 || tagged().next().is_none(),
            false => !process.about.variables.keys().any(moves_fields),
        };
        let is_it = |layout: &&Layout| {
            has_library(process, layout.library)
                && is_usual(layout)
                && tagged().all(|(item, tag)| layout.fits(item, tag))
        };
        let is_mercurys =
            |(item, tag): (&Item, u64)| tag >> 33 == 0 && [0, u32::MAX.into()].contains(&item.ignore);
        Terms(match [&OPEN_MPI, &MPICH, &INTEL_MPI].into_iter().find(is_it) {
            _ if view.capabilities == 0 => Dialect::Rust,
            Some(layout) => Dialect::Mpi(layout),
            None if has_library(process, "libna.so") && tagged().all(is_mercurys) => Dialect::Mercury,
            None => Dialect::Raw,
        })
    }

    pub fn is_mpi(self) -> bool {
        matches!(self.0, Dialect::Mpi(_))
    }

    /// Gives `None` for a receive that the library keeps posted for its own ends.
    pub fn read(self, item: &Item) -> Option<Reading> {
        let plain = |tag| Some(Reading { call: Call::Plain(item.kind), tag, communicator: 0 });
        let untagged = |call| Some(Reading { call, tag: Tag::None, communicator: 0 });
        match (self.0, item.tag) {
            (Dialect::Mpi(_) | Dialect::Mercury, None) if is_posted(item) => None,
            (_, None) => plain(Tag::None),
            (Dialect::Mpi(layout), Some(tag)) => Some(layout.read(item, tag)),
            (Dialect::Mercury, Some(_)) if is_posted(item) => {
                untagged(Call::Rpc).filter(|_| item.ignore == 0)
            }
            (Dialect::Rust, Some(tag @ RUST_OWN..)) => match (tag >> 60 & 0b111, tag & RUST_NUMBER) {
                (0, 0 | RUST_NUMBER) => None,
                (0, _) => untagged(Call::Collective(None)),
                (2, _) if is_posted(item) && item.ignore == 0 => untagged(Call::Rpc),
                _ => plain(Tag::None).filter(|_| !is_posted(item)),
            },
            (Dialect::Mercury | Dialect::Rust, Some(tag)) if item.ignore == 0 => plain(Tag::Number(tag)),
            (Dialect::Rust, Some(_)) if item.ignore == !RUST_OWN => plain(Tag::Any),
            (_, Some(_)) if item.ignore == u64::MAX => plain(Tag::Any),
            (_, Some(tag)) => plain(Tag::Raw { tag, ignore: item.ignore }),
        }
    }
}

fn bits(count: u32) -> u64 {
    (1 << count) - 1
}

impl Layout {
    /// Whether this MPI could have made the item.
    fn fits(&self, item: &Item, tag: u64) -> bool {
        let fields = bits(self.tag_bits) | bits(self.context.1) << self.context.0 | self.source;
        let is_usual = match item.data {
            _ if tag & self.acknowledgement != 0 => item.ignore == 0,
            // A receive that has matched is described by its message.
            _ if is_posted(item) && item.awaits != Awaited::Rest => {
                let any_source = if item.peer.is_none() { self.source } else { 0 };
                [0, self.any_tag].map(|any_tag| self.protocol | any_source | any_tag).contains(&item.ignore)
            }
            data => data.is_some() == (self.source == 0),
        };
        is_usual && tag & !(fields | self.acknowledgement | self.protocol) == 0
    }

    fn read(&self, item: &Item, all: u64) -> Reading {
        let (tag, context) = (all & bits(self.tag_bits), all >> self.context.0 & bits(self.context.1));
        let is_open_mpi = self.library == OPEN_MPI.library;
        // MPICH's low bits tell a communicator's collectives, and its parts by host.
        let (communicator, is_collective) =
            if is_open_mpi { (context, (tag as i32) < 0) } else { (context >> 4, context & 1 != 0) };
        let name = COLLECTIVES.iter().find(|it| if is_open_mpi { it.1 == tag as i32 } else { it.2 == tag });
        let call = match all & self.acknowledgement != 0 && is_posted(item) {
            _ if is_collective => Call::Collective(name.map(|it| it.0)),
            true if item.bytes == Some(0) => Call::SynchronousSend,
            // MPICH's own rendezvous.
            true => Call::Plain(ItemKind::Send),
            false => Call::Plain(item.kind),
        };
        let tag = match () {
            () if is_collective => Tag::None,
            () if item.ignore & self.any_tag != 0 => Tag::Any,
            () => Tag::Number(tag),
        };
        Reading { call, tag, communicator }
    }
}

impl Call {
    /// Whether a message would end it.
    pub fn receives(self) -> bool {
        matches!(self, Call::Plain(ItemKind::Receive | ItemKind::MultiReceive | ItemKind::Peek))
    }

    pub fn is_collective(self) -> bool {
        matches!(self, Call::Collective(_))
    }
}

impl Tag {
    /// Whether a receive with this takes a message with that.
    pub fn takes(self, message: Tag) -> bool {
        match (self, message) {
            (Tag::Any, message) => message != Tag::None,
            (Tag::Raw { tag, ignore }, Tag::Raw { tag: theirs, .. }) => (tag ^ theirs) & !ignore == 0,
            _ => self == message,
        }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&match *self {
            Call::Plain(ItemKind::Peek) => "probe".into(),
            Call::Plain(kind) => word(kind),
            Call::SynchronousSend => "synchronous send".into(),
            Call::Collective(name) => name.unwrap_or("collective").into(),
            Call::Rpc => "call".into(),
        })
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Tag::None => write!(out, "-"),
            Tag::Any => write!(out, "any"),
            Tag::Number(number) => write!(out, "{number}"),
            Tag::Raw { tag, ignore: 0 } => write!(out, "{tag:#x}"),
            Tag::Raw { tag, ignore } => write!(out, "{tag:#x} ignoring {ignore:#x}"),
        }
    }
}
