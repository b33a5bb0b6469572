use ripstop::{Endpoint, Peer};

fn write_during_a_send(peer: &Peer, mut buffer: Vec<u8>) {
    let _send = peer.send(1, buffer);
    buffer[0] = 1;
}

fn free_during_a_receive(endpoint: &Endpoint, buffer: Vec<u8>) {
    std::mem::forget(endpoint.receive_into(1, buffer));
    drop(buffer);
}

fn lend_what_is_borrowed(peer: &Peer) {
    let buffer = vec![0u8; 8];
    std::mem::forget(peer.send(1, buffer.as_slice()));
}

fn main() {}
