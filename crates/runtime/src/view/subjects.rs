//! The endpoints of this process that are shown.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::time::{Duration, Instant};

use ripstop_link::Contact;
use ripstop_os::inspection::InspectionServer;
use ripstop_os::process::{Birth, Global};
use rustc_hash::FxBuildHasher;

use super::process::Proc;
use super::protocol::{Contacts, PATIENCE, Report, Request, Scope};
use super::{Subject, server};

/// Lends an endpoint to its second argument, unless it cannot have that to itself by the deadline.
type Lender = Box<dyn Fn(Instant, &mut dyn FnMut(&mut dyn Subject)) + Send>;

/// An answer that names the endpoints which could not be had must still come in time.
const BORROW_PATIENCE: Duration = PATIENCE.saturating_sub(Duration::from_millis(200));

/// The lock is held during an inspection, so no child inherits one under way.
static SUBJECTS: Global<Subjects> = Global::new(Subjects { entries: BTreeMap::new(), next: 0, server: None });

struct Subjects {
    entries: BTreeMap<u64, (Birth, Lender)>,
    next: u64,
    /// With the process that its thread was started in.
    server: Option<(Birth, InspectionServer)>,
}

/// An endpoint's place among those that are shown. Dropping it waits for an inspection under way.
pub struct Shown(u64);

/// Shows an endpoint to `ripstop top` until the result is dropped, unless the process can have no thread for it.
///
/// `lend` runs on another thread, where it must use no descriptor. It lends the endpoint to its second argument, unless
/// it cannot have the endpoint to itself by the deadline.
pub fn show(lend: impl Fn(Instant, &mut dyn FnMut(&mut dyn Subject)) + Send + 'static) -> Option<Shown> {
    let mut subjects = SUBJECTS.lock();
    if subjects.server.is_none_or(|(birth, _)| birth.is_inherited()) {
        let server = InspectionServer::start(server::answer_neighbour)
            .inspect_err(|error| log::warn!("`ripstop top` will not see this process: {error}"));
        subjects.server = Some((Birth::here(), server.ok()?));
    }
    let id = subjects.next;
    subjects.next += 1;
    subjects.entries.insert(id, (Birth::here(), Box::new(lend)));
    Some(Shown(id))
}

impl Drop for Shown {
    fn drop(&mut self) {
        let entry = SUBJECTS.lock().entries.remove(&self.0);
        // With the lock released, since it may own anything.
        drop(entry);
    }
}

/// Gives `None` for each endpoint that could not be had.
fn visit<T>(mut look: impl FnMut(&mut dyn Subject) -> T) -> Vec<Option<T>> {
    let deadline = Instant::now() + BORROW_PATIENCE;
    let subjects = SUBJECTS.lock();
    let lenders = subjects.entries.values().filter(|(birth, _)| !birth.is_inherited());
    let visit_one = |(_, lend): &(Birth, Lender)| {
        let mut seen = None;
        lend(deadline, &mut |subject| seen = Some(look(subject)));
        seen
    };
    lenders.map(visit_one).collect()
}

pub(super) fn contacts() -> Vec<Contact> {
    visit(|subject| subject.contacts()).into_iter().flatten().flatten().collect()
}

/// There is none if the process has never shown an endpoint.
pub(super) fn report(request: &Request) -> Option<Report> {
    let (_, server) = SUBJECTS.lock().server.filter(|(birth, _)| !birth.is_inherited())?;
    let (is_brief, mut known) = (request.scope != Scope::Detail, BTreeMap::new());
    let endpoints = visit(|subject| {
        for contact in if is_brief { subject.contacts() } else { Vec::new() } {
            *known.entry(contact.address).or_default() |= contact.may_be_asked();
        }
        subject.view(is_brief)
    });
    let list: Vec<(_, bool)> = known.into_iter().collect();
    let digest = FxBuildHasher.hash_one(&list);
    let contacts = Contacts { digest, list: (!request.familiar.contains(&digest)).then_some(list) };
    Some(Report {
        process: Proc::own().describe(server),
        trouble: None,
        endpoints,
        contacts,
        ports: Vec::new(),
    })
}
