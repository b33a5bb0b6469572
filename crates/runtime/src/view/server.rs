//! Answering requests, and passing them on.
//!
//! A request about this process is answered by the thread that sleeps on its socket. Any other gets a thread for as long
//! as it takes, since it waits for other processes.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::Instant;

use ripstop_link::Contact;
use ripstop_link::handshake::{Admission, Identity, Terms};
use ripstop_os::inspection::InspectionServer;
use ripstop_os::process::{Fd, spawn};
use ripstop_transport::greeter;
use rustc_hash::FxHashSet;

use super::channel::Channel;
use super::client::ask_neighbours;
use super::protocol::{Answer, PATIENCE, Reply, Report, Request, Scope, TARGETS_MAX, Trouble, VIA_MAX};
use super::subjects;

/// Enough for two surveys at once. Beyond it a request is dropped, and its client finds another way.
const THREADS_MAX: usize = 192;
static THREADS: AtomicUsize = AtomicUsize::new(0);

fn soon() -> Instant {
    Instant::now() + PATIENCE
}

fn in_a_thread(work: impl FnOnce() + Send + 'static) {
    struct Place;
    impl Drop for Place {
        fn drop(&mut self) {
            THREADS.fetch_sub(1, Relaxed);
        }
    }
    let (others, place) = (THREADS.fetch_add(1, Relaxed), Place);
    if others < THREADS_MAX {
        let _ = spawn("ripstop-top", move || (work(), drop(place)).0);
    }
}

/// For a client of the process's own socket.
pub(super) fn answer_neighbour(socket: Fd) {
    let mut client = Channel::new(socket, None);
    match client.receive_request::<Request>(soon()) {
        Ok(request)
            if request.via.is_empty() && request.targets.is_empty() && request.scope != Scope::Host =>
        {
            drop(tell(&mut client, &request))
        }
        Ok(request) => in_a_thread(move || drop(serve(client, request))),
        Err(_) => drop(client.send(&(None::<SocketAddr>, Answer::Failed(Trouble::OtherVersion)), soon())),
    }
}

/// For a peer that has dialled an endpoint, and proved that it may look in.
pub(crate) fn answer_peer(socket: Fd, admission: Box<Admission>, me: Identity) {
    let answer = move || {
        ripstop_os::sys::ask_for_short_slices();
        greeter::send(&socket, &admission.session.welcome(me, &Terms::default()), &[])?;
        let mut client = Channel::new(socket, admission.session.ciphers());
        // The clients of one service hold its name, and are still not one job.
        match client.receive_request::<(u32, Request)>(soon())? {
            (user, request) if user == rustix::process::geteuid().as_raw() => serve(client, request),
            _ => Ok(()),
        }
    };
    in_a_thread(move || drop(answer()));
}

fn serve(mut client: Channel, mut request: Request) -> io::Result<()> {
    if request.via.len() > VIA_MAX || request.targets.len() > TARGETS_MAX {
        return Ok(());
    } else if request.via.is_empty() && request.targets.is_empty() {
        return tell(&mut client, &request);
    }
    let contacts = subjects::contacts();
    let find = |address: SocketAddr| {
        let is_it = |it: &&Contact| (it.address.ip(), it.address.port()) == (address.ip(), address.port());
        contacts.iter().filter(is_it).find(|it| it.may_be_asked()).cloned()
    };
    if !request.via.is_empty() {
        let next = find(request.via.remove(0)).and_then(|next| pass_on(&next, &request).ok());
        let Some(mut next) = next else { return Ok(()) };
        loop {
            client.send(&next.receive_reply(Instant::now() + 3 * PATIENCE)?, soon())?;
        }
    }
    let (sender, replies) = mpsc::sync_channel::<Reply>(TARGETS_MAX);
    for (target, contact) in request.targets.iter().filter_map(|&target| Some((target, find(target)?))) {
        let (sender, request) = (sender.clone(), Request::new(request.scope, &request.familiar));
        in_a_thread(move || {
            let take = |answer| sender.send((Some(target), answer)).is_ok();
            take(ask(&contact, &request, take).map_or_else(Answer::Failed, |()| Answer::Done));
        });
    }
    drop((sender, contacts));
    replies.into_iter().try_for_each(|reply| client.send(&reply, soon()))
}

fn pass_on(contact: &Contact, request: &Request) -> Result<Channel, Trouble> {
    let mut channel = Channel::dial(contact, soon())?;
    channel.send(&(rustix::process::geteuid().as_raw(), request), soon())?;
    Ok(channel)
}

/// `take` returns whether more is wanted.
fn ask(contact: &Contact, request: &Request, take: impl Fn(Answer) -> bool) -> Result<(), Trouble> {
    let (mut channel, mut answer) = (pass_on(contact, request)?, Answer::Reached);
    while !matches!(answer, Answer::Done) && take(answer) {
        // The target in its turn waits for its neighbours.
        (_, answer) = channel.receive_reply(Instant::now() + 2 * PATIENCE)?;
    }
    Ok(())
}

fn tell(client: &mut Channel, request: &Request) -> io::Result<()> {
    let mut say = |answer: Answer| client.send(&(None::<SocketAddr>, answer), soon());
    let Some(own) = subjects::report(request) else { return Ok(()) };
    let (token, user) = (own.process.token, own.process.user);
    let hosts: Vec<_> = own.endpoints.iter().flatten().map(|view| view.address.ip()).collect();
    let familiar = [&request.familiar[..], &[own.contacts.digest]].concat();
    say(Answer::Reports(vec![own]))?;
    if request.scope == Scope::Host {
        let known: FxHashSet<SocketAddr> = subjects::contacts().iter().map(|it| it.address).collect();
        let is_known = |report: &Report| {
            let by_port =
                report.ports.iter().flat_map(|&port| hosts.iter().map(move |&ip| (ip, port).into()));
            report
                .endpoints
                .iter()
                .flatten()
                .map(|view| view.address)
                .chain(by_port)
                .any(|it| known.contains(&it))
        };
        let mut neighbours = InspectionServer::all()?;
        neighbours.retain(|server| server.user == user && server.token != token);
        let mut outcome = Ok(());
        ask_neighbours(&neighbours, &Request::new(Scope::Process, &familiar), |mut reports| {
            reports.retain(is_known);
            if outcome.is_ok() && !reports.is_empty() {
                outcome = say(Answer::Reports(reports));
            }
        });
        outcome?;
    }
    say(Answer::Done)
}
