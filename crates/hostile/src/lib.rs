//! Peers that break every rule, for the fuzzer and for seeded tests.
//!
//! Each function plays one attack, steered by its input, and panics if the victim breaks a promise.

#![forbid(unsafe_code)]

mod handshake;
mod link;
mod lists;
mod ring;
mod stock;
mod stream;
mod victim;

use std::net::SocketAddr;

use ripstop_link::handshake::Identity;
use ripstop_os::process::Fd;
use ripstop_transport::{greeter, shm, tcp};

pub use handshake::handshake;
pub use link::link;
pub use ring::ring;
pub use stock::stock;
pub use stream::stream;

fn identity(port: u16) -> Identity {
    Identity { address: ([127, 0, 0, 1], port).into(), context: 0, incarnation: port.into() }
}

/// The two ends of a new connection.
fn socket_pair() -> (Fd, Fd) {
    thread_local! {
        static LISTENER: (SocketAddr, [Fd; 2]) = {
            let port = tcp::bind(([127, 0, 0, 1], 0).into()).expect("a free port");
            let address = tcp::local_address(&port).expect("it is bound");
            (address, [shm::listen(address).expect("the name is ours"), port])
        };
    }
    LISTENER.with(|(address, [listener, _])| {
        let dialled = shm::connect(*address).ok().flatten().expect("we listen");
        (dialled, greeter::accept(listener).ok().flatten().expect("we have dialled"))
    })
}
