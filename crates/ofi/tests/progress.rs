//! No call from C can make the library panic, so the progress thread is tested from within, on endpoints
//! whose reporter does.

#![allow(unsafe_code, dead_code)]

#[path = "../src/call.rs"]
mod call;
#[path = "../src/guarded.rs"]
mod guarded;
#[path = "../src/completion"]
mod completion {
    pub mod members;
    pub mod progress;
    pub mod rotation;
}

use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use completion::progress;
use endpoint::{Core, State, Teller};
use guarded::{Guarded, Locking};
use ripstop_engine::{Label, Options, Selector};
use ripstop_memory::{Gather, Scatter};
use ripstop_runtime::{Endpoint, Role, Settings};

/// As much of the library's own module as the thread uses.
mod endpoint {
    use std::sync::mpsc::Sender;

    use ripstop_engine::{Completion, Kind, Peers, Reporter};
    use ripstop_runtime::{Endpoint, Waiter};

    use crate::call::Result;
    use crate::guarded::Guarded;

    /// Tells of each receive, and then panics if it is faulty.
    pub struct Teller {
        pub received: Sender<()>,
        pub is_faulty: bool,
    }

    impl Reporter for Teller {
        fn report(&mut self, completion: &Completion, _: &Peers) {
            if completion.kind == Kind::Receive {
                self.received.send(()).unwrap();
                assert!(!self.is_faulty, "a bug");
            }
        }
    }

    pub struct State {
        pub runtime: Endpoint<Teller>,
        pub polled: bool,
    }

    // SAFETY: these endpoints are lent no memory.
    unsafe impl Send for State {}

    impl State {
        pub fn poll(&mut self, reader: Option<&Waiter>) -> bool {
            self.runtime.progress(reader)
        }
    }

    pub struct Core(pub Guarded<State>);

    impl Core {
        pub fn if_open(&self, work: impl FnOnce(&mut State)) -> Result {
            self.0.with(|state| {
                work(state);
                Ok(())
            })
        }

        pub fn visit(&self, work: impl FnOnce(&mut State)) {
            self.if_open(work).unwrap();
        }

        pub fn is_closed(&self) -> bool {
            false
        }
    }
}

fn open(is_faulty: bool) -> (Arc<Core>, Receiver<()>) {
    let ((received, news), address) = (channel(), std::net::SocketAddr::from(([127, 0, 0, 1], 0)));
    let teller = Teller { received, is_faulty };
    let runtime = Endpoint::bind(address, Role::Unconnected, &Settings::default(), teller).unwrap();
    (Arc::new(Core(Guarded::new(State { runtime, polled: false }, Locking::Always))), news)
}

/// Only the thread can deliver it.
fn send_to_itself((core, news): &(Arc<Core>, Receiver<()>)) {
    core.visit(|State { runtime, .. }| {
        let itself = runtime.hold_peer(runtime.address());
        let any = Selector { source: None, tag: None, ignore: 0 };
        runtime.receive(any, Scatter::EMPTY, Options::default()).unwrap();
        runtime.send(itself, Label::default(), &Gather::EMPTY, Options::default()).unwrap();
    });
    news.recv_timeout(Duration::from_secs(60)).expect("the thread makes progress");
}

#[test]
fn a_panic_in_one_endpoint_leaves_the_others_their_progress() {
    let thread = progress::ProgressThread::start().unwrap();
    let endpoints = [true, false, true, false].map(open);
    endpoints.iter().for_each(|(core, _)| thread.members().add(core).unwrap());
    endpoints.iter().for_each(send_to_itself);
    for (index, (core, _)) in endpoints.iter().enumerate() {
        assert_eq!(core.if_open(|_| {}).is_ok(), index % 2 == 1);
    }
}
