//! A C program on `libfabric.so.1` as the peer.

use std::path::Path;

use ripstop::{Access, Op, RegionHandle, Tags, Transport};

use crate::support::{MIB, builder, built, command, have, run, succeed};

fn counting(step: usize) -> Vec<u8> {
    (0..MIB).map(|index| (index * step % 251) as u8).collect()
}

#[test]
fn exchanges_messages_and_memory_with_rust() {
    if !have("cc") || !have("/usr/include/rdma/fabric.h") {
        return;
    }
    let (built, directory) = (built(), tempfile::tempdir().unwrap());
    let mut cargo = command(env!("CARGO"));
    cargo.args(["build", "--package", "ripstop-ofi", "--target-dir"]).arg(built.parent().unwrap());
    succeed(cargo.args(built.ends_with("release").then_some("--release")));
    let (library, program) = (directory.path().join("libfabric.so.1"), directory.path().join("peer"));
    std::fs::copy(built.join("libfabric.so"), &library).unwrap();
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/c/peer.c");
    succeed(command("cc").args(["-Wall", "-Wextra", "-Werror", "-o"]).args([&program, &source, &library]));

    for transport in [Transport::Shm, Transport::Tcp] {
        let endpoint = builder(transport).public().bind().unwrap();
        let ours = endpoint.expose(counting(1), Access::ReadWrite);
        let mut peer = command(&program);
        peer.env("LD_LIBRARY_PATH", directory.path());
        peer.args(
            [std::net::SocketAddr::from(endpoint.address()).port().into(), ours.handle().key]
                .map(|n| n.to_string()),
        );
        run(async {
            let exchange = async {
                let hello = endpoint.receive(Tags::ANY).await.unwrap();
                assert_eq!(hello.tag, 1);
                let key = u64::from_le_bytes(hello.body.try_into().unwrap());
                let (peer, theirs) =
                    (endpoint.peer(hello.source), RegionHandle { address: hello.source, key, len: MIB });
                assert!(peer.receive(2).await.unwrap().body == counting(2));
                assert!(ours.revoke() == counting(3));

                let theirs = endpoint.remote(theirs);
                assert!(theirs.read(0..MIB, Vec::new()).await.unwrap() == counting(4));
                theirs.write(0..MIB, counting(5)).await.unwrap();
                assert_eq!(theirs.fetch_and_op(1, Op::Sum, 0u8).await, Ok(5));
                peer.send(3, counting(6)).await.unwrap();
            };
            let program = async { tokio::task::spawn_blocking(move || succeed(&mut peer)).await.unwrap() };
            assert_eq!(tokio::join!(exchange, program).1, "ok\n");
        });
    }
}
