//! Private and public endpoints, and encryption.

use std::net::SocketAddr;

use ripstop::{Address, Error, Transport};

use crate::support::{LARGE, builder, endpoints, on_both_transports};

on_both_transports!(
    only_the_whole_address_reaches_a_private_endpoint,
    a_successor_that_is_given_the_whole_address_is_private_too
);

fn bare(address: Address) -> Address {
    SocketAddr::from(address).into()
}

/// A link's first send ends only once it is delivered.
async fn reaches(to: Address, transport: Transport) -> bool {
    let [from] = endpoints(transport);
    match from.peer(to).send(1, "hello").await {
        Ok(_) => true,
        Err(failed) if matches!(failed.error, Error::Unreachable(_)) => false,
        Err(failed) => panic!("{failed}"),
    }
}

async fn only_the_whole_address_reaches_a_private_endpoint(transport: Transport) {
    let ([private], public) = (endpoints(transport), builder(transport).public().bind().unwrap());
    let address = private.address();
    let copies: [Address; 3] = [
        format!(" {}\r\n", address.to_string().to_uppercase()).parse().unwrap(),
        postcard::from_bytes(&postcard::to_allocvec(&address).unwrap()).unwrap(),
        serde_json::from_str(&serde_json::to_string(&address).unwrap()).unwrap(),
    ];
    for copy in copies {
        assert!(reaches(copy, transport).await);
    }
    assert!(!reaches(bare(address), transport).await);
    assert!(!public.address().has_secret() && reaches(bare(public.address()), transport).await);
}

async fn a_successor_that_is_given_the_whole_address_is_private_too(transport: Transport) {
    let address = builder(transport).bind_polling().unwrap().address();
    let successor = builder(transport).address(address).bind().unwrap();
    assert_eq!(successor.address().to_string(), address.to_string());
    assert!(!reaches(bare(address), transport).await);
    assert!(reaches(address, transport).await);
}

#[test]
fn a_secret_is_in_no_error_and_no_debug_text() {
    let address = builder(Transport::Tcp).bind_polling().unwrap().address();
    let (text, [endpoint]) = (address.to_string(), endpoints(Transport::Tcp));
    let (socket, secret) = text.split_once('/').unwrap();
    let error = endpoint.peer(address).send(1, vec![0; LARGE]).wait().unwrap_err().error;
    for shown in [error.to_string(), format!("{error:?}"), format!("{:?}", endpoint.peer(address))] {
        assert!(shown.contains(socket) && !shown.contains(secret), "{shown}");
    }
    assert!(text[..text.len() - 1].parse::<Address>().is_err());
}

#[test]
fn encryption_is_between_two_that_ask_for_it() {
    let open = || builder(Transport::Tcp).encrypt().bind().unwrap();
    let (server, client, [plain]) = (open(), open(), endpoints(Transport::Tcp));
    assert!(client.peer(plain.address()).send(1, "in the clear").wait().is_err());
    client.peer(server.address()).send(1, "sealed").wait().unwrap();
    assert_eq!(server.receive(1).wait().unwrap().body, b"sealed");

    let public = builder(Transport::Tcp).encrypt().public();
    assert!(public.bind().unwrap_err().to_string().contains("job key"));
    assert!(public.key(&[1; 16]).bind().is_ok());
}
