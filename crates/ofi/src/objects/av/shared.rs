//! Address vectors that the processes of one user and host share by a name.
//!
//! They share only a log of insertions and removals. Each replays that into a table of its own, and so all give an
//! address the same index with no lock that a dead process could keep.

use std::io::ErrorKind;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ripstop_abi::*;
use ripstop_runtime::shared_log::{RECORD_LEN, SharedLog};

use super::table::{Name, Table};
use crate::address::{Extras, Format};
use crate::call::{Error, Result, complain};

/// A record is its kind, and from [`BODY`] on a name or an index.
type Record = [u8; RECORD_LEN];
const BODY: usize = 8;
const INSERTION: u8 = 1;
const FIREWALLED_INSERTION: u8 = 2;
const REMOVAL: u8 = 3;

/// `map_addr` has at least so many, for a caller that gives no count.
const INDICES_MIN: usize = 1024;

pub struct Journal {
    log: SharedLog,
    /// How many records the table has had. It changes only under the table's lock.
    replayed: AtomicU64,
    is_read_only: bool,
    indices: Vec<fi_addr_t>,
}

fn record(kind: u8, body: &[u8]) -> Record {
    let mut record = [0; RECORD_LEN];
    record[0] = kind;
    record[BODY..][..body.len()].copy_from_slice(body);
    record
}

impl Journal {
    pub fn open(name: &str, is_read_only: bool, count: usize) -> Result<Self> {
        let log = SharedLog::open(name, !is_read_only).map_err(|error| {
            // MPICH tries this, and does without.
            let level = if error.kind() == ErrorKind::NotFound { log::Level::Info } else { log::Level::Warn };
            log::log!(level, "cannot open the address vector {name:?}: {error}");
            Error::from(error)
        })?;
        let (count, mut indices) = (count.max(log.records()? as usize).max(INDICES_MIN), Vec::new());
        indices.try_reserve_exact(count)?;
        indices.extend(0..count as fi_addr_t);
        Ok(Journal { log, replayed: 0.into(), is_read_only, indices })
    }

    /// The `fi_addr_t` of each entry in turn, which programs expect to find at `map_addr`.
    pub fn indices(&self) -> &[fi_addr_t] {
        &self.indices
    }

    /// A record that there is no memory for stays, with those behind it, for the next time.
    pub fn replay(&self, table: &mut Table) {
        let mut records = [[0; RECORD_LEN]; 16];
        while let Ok(count @ 1..) = self.log.read(self.replayed.load(Relaxed), &mut records) {
            for record in &records[..count] {
                if apply(record, table) == Err(Error(FI_ENOMEM)) {
                    return;
                }
                self.replayed.fetch_add(1, Relaxed);
            }
        }
    }

    fn change(&self, table: &mut Table, record: Record) -> Result {
        if self.is_read_only {
            return Err(complain(FI_EACCES, "the address vector was opened with FI_READ"));
        }
        self.log.append(&record)?;
        self.replay(table);
        Ok(())
    }

    /// An identifier is for this process alone.
    pub fn insert(&self, table: &mut Table, name: Name, user_id: Option<fi_addr_t>) -> Result<fi_addr_t> {
        let extras =
            Extras { fallback: name.fallback.map(Into::into), secret: name.secret, ..Extras::default() };
        let kind = if name.is_firewalled { FIREWALLED_INSERTION } else { INSERTION };
        self.change(table, record(kind, &extras.forms(Format::Socket, name.address).1))?;
        let index = fi_addr_t::from(*table.indices.get(&name.address).ok_or(Error(FI_ENOMEM))?);
        table.entry(index).map(|entry| entry.user_id = user_id.or(entry.user_id))?;
        Ok(index)
    }

    /// As [`Table::remove`].
    pub fn remove(&self, table: &mut Table, index: fi_addr_t) -> Result<bool> {
        self.change(table, record(REMOVAL, &index.to_ne_bytes()))?;
        Ok(table.entries[index as usize].uses == 0)
    }
}

fn apply(record: &Record, table: &mut Table) -> Result {
    let (kind, body) = (record[0], &record[BODY..]);
    if kind == REMOVAL {
        return table.remove(u64::from_ne_bytes(*body.first_chunk().expect("a body is longer"))).map(drop);
    }
    let (address, extras) =
        (Format::Socket.decode(body).ok_or(Error(FI_EINVAL))?, Extras::of(Format::Socket, body));
    let fallback = extras.fallback.and_then(|ip| if let IpAddr::V4(ip) = ip { Some(ip) } else { None });
    let name = Name { address, fallback, secret: extras.secret, is_firewalled: kind == FIREWALLED_INSERTION };
    table.insert(name, None).map(drop)
}
