//! What `ripstop top` asks, and what it is told.
//!
//! A client sends one [`Request`], and reads [`Reply`]s until the other side hangs up. A request for other hosts is
//! passed from member to member, since a name's secret never leaves the process that has it. The client chooses the way.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::View;
use super::process::Process;

/// How long a process has to answer. One that is in the middle of a call may first have to wait for a core.
pub const PATIENCE: Duration = Duration::from_millis(1700);
/// The most members that a request passes through, and that the last of them asks.
pub const VIA_MAX: usize = 32;
#[allow(missing_docs)]
pub const TARGETS_MAX: usize = 16;

/// One question.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    /// The members to pass it through, in order. Each must be a contact of the one before.
    pub via: Vec<SocketAddr>,
    /// The contacts that the last of those asks, all at once. With none it answers by itself.
    pub targets: Vec<SocketAddr>,
    /// What each tells.
    pub scope: Scope,
    /// The digests of [`Contacts`] that need not be listed again.
    pub familiar: Vec<u64>,
}

/// How much a process tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    /// Its endpoints, in full.
    Detail,
    /// Its contacts, and its endpoints with shorter lists and without the links that work.
    Process,
    /// The same, of itself and of its contacts on its own host.
    Host,
}

/// One part of the answer, and the target that it comes from.
pub type Reply = (Option<SocketAddr>, Answer);

/// What a target has to say.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Answer {
    /// It has taken the request.
    Reached,
    /// Of some processes.
    Reports(Vec<Report>),
    /// It has told all.
    Done,
    /// It will tell no more.
    Failed(Trouble),
}

/// What is known of one process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    /// What the system says of it.
    pub process: Process,
    /// Why it has said nothing itself.
    pub trouble: Option<Trouble>,
    /// `None` is one that has failed, or stayed in the middle of a call.
    pub endpoints: Vec<Option<View>>,
    /// Those of all its endpoints.
    pub contacts: Contacts,
    /// If it has said nothing: the ports that it listens on.
    pub ports: Vec<u16>,
}

/// The addresses that a process knows. All the ranks of a job often know the same.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Contacts {
    /// Stands for the list.
    pub digest: u64,
    /// Each address, and whether it may be asked. There is none if the digest was familiar.
    pub list: Option<Vec<(SocketAddr, bool)>>,
}

/// Why a process has said nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Trouble {
    /// Its host does not answer.
    Unreachable,
    /// By a signal or a debugger.
    Stopped,
    /// Its host answers, and it does not.
    Mute,
    /// Nothing listens at its address.
    Gone,
    /// It is another user's or another job's, or is hidden.
    Refused,
    /// Of ripstop.
    OtherVersion,
    /// No member that knows it could pass the request on.
    NotAsked,
}

impl From<io::Error> for Trouble {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::TimedOut | ErrorKind::WouldBlock => Trouble::Mute,
            ErrorKind::InvalidData => Trouble::OtherVersion,
            ErrorKind::ConnectionRefused => Trouble::Gone,
            _ if ripstop_os::process::is_shortage(&error) => Trouble::NotAsked,
            _ => Trouble::Refused,
        }
    }
}

impl Request {
    /// For the process that it is sent to.
    pub fn new(scope: Scope, familiar: &[u64]) -> Self {
        Request { via: Vec::new(), targets: Vec::new(), scope, familiar: familiar.into() }
    }
}
