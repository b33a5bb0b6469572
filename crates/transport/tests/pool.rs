//! A pool chunk belongs to its reader until that has read it or gone.

use ripstop_memory::{Span, SpanMut};
use ripstop_transport::greeter::{self, Greeter};
use ripstop_transport::handshake::Refusal;
use ripstop_transport::shm::{self, LocalSegment, Path};
use ripstop_transport::{Closed, Header, Receiver, tcp};

struct Payloads(Vec<Vec<u8>>);

impl Receiver for Payloads {
    fn frame(&mut self, _: &Header, payload: Span<'_>) -> Result<(), Closed> {
        self.0.push(payload.to_vec());
        Ok(())
    }

    fn chunk(&mut self, _: u8, _: impl FnOnce(SpanMut<'_>) -> usize) -> Result<(), Closed> {
        unreachable!()
    }
}

#[test]
fn a_closed_link_leaves_its_chunks_to_a_live_reader() {
    let port = tcp::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = tcp::local_address(&port).unwrap();
    let (listener, mut segment) = (shm::listen(address).unwrap(), LocalSegment::new().unwrap());
    let readers = [1, 2].map(|byte| {
        let socket = shm::connect(address).unwrap().unwrap();
        let mut writer = Path::dial(socket, &segment, &Refusal::Path.to_bytes(&Default::default())).unwrap();
        let (socket, mut greeter) = (greeter::accept(&listener).unwrap().unwrap(), Greeter::default());
        greeter.receive(&socket).unwrap();
        assert!(writer.send(&mut segment, &[0; 4], [byte; 4000].as_slice().into()));
        writer.close(&mut segment);
        (byte, Path::accept(socket, &greeter.descriptors).unwrap())
    });
    assert!(segment.awaits_readers());
    for (byte, mut reader) in readers {
        let mut payloads = Payloads(Vec::new());
        assert_eq!(reader.check_socket(), Err(Closed::Lost));
        reader.poll(&mut payloads, false).unwrap();
        assert!(payloads.0 == [[byte; 4000]]);
    }
    assert!(!segment.awaits_readers());
}
