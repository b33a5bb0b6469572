//! Host names in addresses. Only `localhost` is ever looked up, so that no query leaves the machine.

use futures_util::future::join_all;
use ripstop::{Address, Endpoint, Error, block_on};

use crate::support::run;

#[test]
fn a_private_endpoint_is_reached_by_its_host_name_and_secret() {
    let bind = || Endpoint::bind(Address::resolve_blocking("localhost:0").unwrap()).unwrap();
    let (here, there) = (bind(), bind());
    let named = there.address().to_string().replace("127.0.0.1", "localhost");
    assert!(named.starts_with("localhost:") && there.address().has_secret());
    run(async {
        here.peer(Address::resolve(&named).await.unwrap()).send(1, "hello").await.unwrap();
        assert_eq!(there.receive(1).await.unwrap().body, b"hello");
    });
}

#[test]
fn both_ways_take_names_and_numbers_as_they_are_typed() {
    for (text, expected) in [
        ("localhost:7000", "127.0.0.1:7000"),
        (" LocalHost:07000\r\n", "127.0.0.1:7000"),
        ("127.0.0.2:1", "127.0.0.2:1"),
        ("[::1]:1", "[::1]:1"),
    ] {
        assert_eq!(Address::resolve_blocking(text).unwrap().to_string(), expected);
        assert_eq!(block_on(Address::resolve(text)).unwrap().to_string(), expected);
    }
}

#[test]
fn more_lookups_than_threads_take_turns() {
    let lookups = (0..100).map(async |port| Address::resolve(&format!("localhost:{port}")).await.unwrap());
    for (port, address) in block_on(join_all(lookups)).into_iter().enumerate() {
        assert_eq!(address.to_string(), format!("127.0.0.1:{port}"));
    }
}

#[test]
fn malformed_text_is_told_what_it_lacks() {
    let long = format!("{}:1", "x".repeat(64));
    for (texts, hint) in [
        (&["", "localhost", "127.0.0.1", "[::1]"][..], "needs a port"),
        (&["localhost:", "localhost:65536", "localhost:+1", "localhost:http", "[::1]:x"], "from 0 to 65535"),
        (&["::1:7000"], "in brackets"),
        (&["tcp://localhost:1"], "no scheme"),
        (&["localhost:1/", "localhost:1/0123abcd"], "32 hexadecimal digits"),
        (&[":1", "local host:1", "local..host:1", "local\0host:1", "[localhost]:1", &long], "or a name"),
        (&["127.1:1", "0177.0.0.1:1", "0x7f000001:1"], "must be an IP address"),
    ] {
        for text in texts {
            let resolved = Address::resolve_blocking(text);
            assert!(
                matches!(resolved, Err(Error::Invalid(why)) if why.contains(hint)),
                "{text}: {resolved:?}"
            );
            assert_eq!(block_on(Address::resolve(text)), resolved);
        }
    }
}

#[test]
fn parsing_and_deserialising_look_nothing_up() {
    assert!("localhost:1".parse::<Address>().is_err());
    assert!(serde_json::from_str::<Address>("\"localhost:1\"").is_err());
}
