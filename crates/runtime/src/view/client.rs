//! Asking the processes of this host, and through them those of others.

use std::cell::LazyCell;
use std::time::Instant;

use ripstop_os::inspection::InspectionServer;
use rustix::event::{PollFd, PollFlags};

use super::channel::{Channel, wait};
use super::process::{Proc, listeners};
use super::protocol::{Answer, PATIENCE, Reply, Report, Request, Trouble};

fn send(server: &InspectionServer, request: &Request, deadline: Instant) -> Result<Channel, Trouble> {
    let mut channel = Channel::new(server.connect()?, None);
    // Another version may have answered and hung up already. Reading tells.
    let _ = channel.send(request, deadline);
    Ok(channel)
}

/// Asks all at once about themselves, and gives `take` the reports as they come. Those that have just ended give none.
pub fn ask_neighbours(servers: &[InspectionServer], request: &Request, mut take: impl FnMut(Vec<Report>)) {
    let listeners = LazyCell::new(listeners);
    let instead = |server: InspectionServer, trouble: Trouble| {
        if matches!(trouble, Trouble::Gone | Trouble::Refused) {
            return Vec::new();
        }
        let (proc, (endpoints, contacts)) = (Proc::of(server.pid), Default::default());
        let (process, ports) = (proc.describe(server), proc.ports(&listeners));
        vec![Report { process, trouble: Some(trouble), endpoints, contacts, ports }]
    };
    let mut asked = Vec::new();
    for &server in servers {
        let is_stopped = Proc::of(server.pid).is_stopped();
        match if is_stopped {
            Err(Trouble::Stopped)
        } else {
            send(&server, request, Instant::now() + PATIENCE)
        } {
            Ok(channel) => asked.push((server, channel)),
            Err(trouble) => take(instead(server, trouble)),
        }
    }
    let deadline = Instant::now() + PATIENCE;
    let read = |(server, mut channel): (InspectionServer, Channel)| match channel.receive_reply(deadline) {
        Ok((_, Answer::Reports(reports))) => reports,
        Ok(_) => instead(server, Trouble::OtherVersion),
        Err(error) => instead(server, error.into()),
    };
    while !asked.is_empty() {
        let mut sockets: Vec<_> =
            asked.iter().map(|(_, channel)| PollFd::new(channel, PollFlags::IN)).collect();
        let is_over = wait(&mut sockets, deadline).is_err();
        let mut ready =
            sockets.iter().map(|it| is_over || !it.revents().is_empty()).collect::<Vec<_>>().into_iter();
        take(asked.extract_if(.., |_| ready.next() == Some(true)).flat_map(read).collect());
    }
}

/// Has a local process pass a request on, and gives `take` each reply. A target that gets none could not be asked.
pub fn ask_through(server: &InspectionServer, request: &Request, mut take: impl FnMut(Reply)) {
    let Ok(mut channel) = send(server, request, Instant::now() + PATIENCE) else { return };
    while let Ok(reply) = channel.receive_reply(Instant::now() + 3 * PATIENCE) {
        take(reply);
    }
}
