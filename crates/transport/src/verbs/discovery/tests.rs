//! No machine that tests run on has these devices, so the kernel's listing is made up.

use std::fs;
use std::io::ErrorKind;

use super::*;

/// On the management network, which no device has.
const ELSEWHERE: &str = "192.168.0.1";

/// Two sockets of two nodes, each of which has four processors.
struct Tree {
    sys: tempfile::TempDir,
    interfaces: Vec<Interface>,
}

impl Tree {
    fn new() -> Tree {
        let tree = Tree { sys: tempfile::tempdir().unwrap(), interfaces: Vec::new() };
        for (node, distances) in
            ["10 12 32 32", "12 10 32 32", "32 32 10 12", "32 32 12 10"].iter().enumerate()
        {
            let cpus = format!("{}-{},{}", 3 * node, 3 * node + 2, 12 + node);
            tree.write(&format!("devices/system/node/node{node}/cpulist"), &cpus);
            tree.write(&format!("devices/system/node/node{node}/distance"), distances);
        }
        tree.write("devices/system/node/cpu", "");
        tree
    }

    fn write(&self, path: &str, text: &str) {
        let path = self.sys.path().join(path);
        fs::create_dir_all(path.parent().unwrap())
            .and_then(|()| fs::write(path, format!("{text}\n")))
            .unwrap();
    }

    fn set(&mut self, device: &str, file: &str, text: &str) -> &mut Self {
        self.write(&format!("class/infiniband/{device}/{file}"), text);
        self
    }

    fn device(&mut self, device: &str, node: u8, layer: &str) -> &mut Self {
        self.set(device, "node_type", "1: CA").set(device, "device/numa_node", &node.to_string());
        self.set(device, "ports/1/link_layer", layer).set(device, "ports/1/state", "4: ACTIVE");
        self.set(device, "ports/1/rate", "100 Gb/sec (4X EDR)")
    }

    fn gid(&mut self, device: &str, index: usize, gid: &str, kind: &str) -> &mut Self {
        self.set(device, &format!("ports/1/gids/{index}"), gid);
        self.set(device, &format!("ports/1/gid_attrs/types/{index}"), kind);
        self.set(device, &format!("ports/1/gid_attrs/ndevs/{index}"), &format!("if_{device}"))
    }

    fn interface(&mut self, device: &str, address: &str) -> &mut Self {
        let (name, address) = (format!("if_{device}"), address.parse::<IpAddr>().unwrap());
        self.write(&format!("class/net/{name}/device/infiniband/{device}"), "");
        self.write(&format!("class/net/{name}/dev_port"), "0");
        let prefix_len = if address.is_ipv4() { 24 } else { 64 };
        self.interfaces.push(Interface {
            name,
            address,
            scope: 0,
            prefix_len,
            running: true,
            point_to_point: false,
        });
        self
    }

    fn infiniband(&mut self, device: &str, node: u8, prefix: &str) -> &mut Self {
        self.device(device, node, "InfiniBand").gid(device, 0, &format!("{prefix}::1"), "IB/RoCE v1");
        self.interface(device, "fe80::1")
    }

    /// As mlx5 lists them: each address for both versions, and a link-local one first.
    fn roce(&mut self, device: &str, node: u8, addresses: &[&str]) -> &mut Self {
        self.device(device, node, "Ethernet");
        for (at, address) in ["fe80::1"].iter().chain(addresses).enumerate() {
            let gid = if address.contains('.') { format!("::ffff:{address}") } else { address.to_string() };
            self.gid(device, 2 * at, &gid, "IB/RoCE v1").gid(device, 2 * at + 1, &gid, "RoCE v2");
            self.interface(device, address);
        }
        self
    }

    fn choose(&self, address: &str, named: &str, cpus: &[usize], local_rank: usize) -> io::Result<String> {
        let named = (!named.is_empty()).then(|| named.parse().unwrap());
        let ask = || (self.interfaces.clone(), Process { cpus: cpus.into(), local_rank });
        let port = choose_under(self.sys.path(), address.parse().unwrap(), named.as_ref(), ask)?;
        Ok(format!("{}:{}", port.device, port.gid_index))
    }

    fn at(&self, address: &str, named: &str) -> String {
        self.choose(address, named, &[0], 0).unwrap()
    }

    /// For a rank on each node.
    fn by_node(&self, named: &str) -> [String; 4] {
        [1, 13, 8, 15].map(|cpu| self.choose(ELSEWHERE, named, &[cpu], 0).unwrap())
    }

    #[track_caller]
    fn refuses(&self, named: &str, reason: &str, remedy: &str) {
        let error = self.choose(ELSEWHERE, named, &[0], 0).unwrap_err();
        assert!(error.kind() != ErrorKind::NotFound && error.to_string().contains(reason), "{error:?}");
        let unusable = error.downcast::<Unusable>().unwrap();
        assert!(unusable.remedy.contains(remedy), "{unusable:?}");
    }
}

#[test]
fn the_port_follows_the_address() {
    let mut tree = Tree::new();
    tree.infiniband("a", 0, "fe80").set("a", "ports/1/state", "1: DOWN");
    tree.infiniband("b", 0, "fe80").infiniband("c", 0, "fe80").interface("c", "10.9.0.1");
    tree.roce("d", 0, &["10.0.0.1"]).roce("e", 3, &["10.0.0.2"]);
    assert_eq!(tree.at("10.0.0.1", ""), "d:3");
    assert_eq!(tree.at("10.0.0.2", ""), "e:3");
    assert_eq!(tree.at("10.9.0.1", ""), "c:0");
    assert_eq!(tree.at(ELSEWHERE, ""), "b:0");
    assert_eq!(tree.at("127.0.0.1", "d"), "d:3");
    assert_eq!(tree.at("10.0.0.1", "d:1:1"), "d:1");
}

#[test]
fn roce_serves_an_endpoint_on_another_network() {
    let mut tree = Tree::new();
    tree.roce("a", 0, &["169.254.0.1", "127.0.0.2"]).roce("b", 0, &["fd00::1"]);
    assert_eq!(tree.at(ELSEWHERE, ""), "b:3");
    tree.roce("c", 3, &["fd00::2", "10.0.0.1"]);
    assert_eq!(tree.at(ELSEWHERE, ""), "c:5");
    // A container also sees the GIDs of its neighbours.
    tree.gid("c", 3, "::ffff:9.0.0.1", "RoCE v2");
    assert_eq!(tree.at(ELSEWHERE, ""), "c:5");
}

#[test]
fn nothing_is_expected_without_a_device_or_on_loopback() {
    let mut tree = Tree::new();
    assert_eq!(tree.choose(ELSEWHERE, "", &[0], 0).unwrap_err().kind(), ErrorKind::NotFound);
    tree.roce("a", 0, &["10.0.0.1"]).infiniband("b", 0, "fe80");
    assert_eq!(tree.choose("127.0.0.1", "", &[0], 0).unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn a_rank_takes_the_nearest_port_of_a_fabric_and_then_the_fastest() {
    let mut tree = Tree::new();
    tree.roce("a", 0, &["10.0.0.1"]).roce("b", 3, &["10.0.0.2"]);
    assert_eq!(tree.by_node(""), ["a:3", "a:3", "b:3", "b:3"]);
    tree.roce("c", 3, &["10.0.0.3"]).set("c", "ports/1/rate", "200 Gb/sec (4X HDR)");
    assert_eq!(tree.by_node(""), ["a:3", "a:3", "c:3", "c:3"]);
    assert_eq!(tree.choose(ELSEWHERE, "", &Vec::from_iter(0..16), 0).unwrap(), "c:3");
}

#[test]
fn every_rank_takes_the_same_one_of_separate_fabrics() {
    let mut tree = Tree::new();
    tree.roce("a", 0, &["10.0.1.1"]).roce("b", 3, &["10.0.0.1"]);
    assert_eq!(tree.by_node(""), ["b:3"; 4]);
    tree.set("b", "ports/1/rate", "2.5 Gb/sec (1X SDR)");
    assert_eq!(tree.by_node(""), ["a:3"; 4]);
    tree.infiniband("c", 0, "fec0:0:0:2").infiniband("d", 3, "fec0:0:0:1");
    assert_eq!(tree.by_node(""), ["d:0"; 4]);
    tree.infiniband("e", 0, "fec0:0:0:1");
    assert_eq!(tree.by_node(""), ["e:0", "e:0", "d:0", "d:0"]);
}

#[test]
fn the_default_prefix_does_not_show_that_ports_share_a_fabric() {
    let mut tree = Tree::new();
    tree.infiniband("a", 0, "fe80").infiniband("b", 3, "fe80");
    assert_eq!(tree.by_node(""), ["a:0"; 4]);
    assert_eq!(tree.by_node("a,b,absent"), ["a:0", "a:0", "b:0", "b:0"]);
    tree.interface("a", "10.0.0.1").interface("b", "10.0.1.1");
    assert_eq!(tree.by_node(""), ["a:0"; 4]);
    tree.interface("b", "10.0.0.2");
    assert_eq!(tree.by_node(""), ["a:0", "a:0", "b:0", "b:0"]);
}

#[test]
fn ranks_share_out_equal_ports_however_they_are_placed() {
    let mut tree = Tree::new();
    tree.roce("a", 0, &["10.0.0.1", "10.0.0.9"]).roce("b", 0, &["10.0.0.2"]);
    tree.roce("c", 2, &["10.0.0.3"]).roce("d", 2, &["10.0.0.4"]).roce("other", 0, &["10.0.1.1"]);
    let placements: [fn(usize) -> Vec<usize>; 3] =
        [|rank| vec![rank % 2 * 6], |rank| vec![rank / 4 * 6], |_| Vec::from_iter(0..16)];
    for cpus in placements {
        let mut taken =
            Vec::from_iter((0..8).map(|rank| tree.choose(ELSEWHERE, "", &cpus(rank), rank).unwrap()));
        taken.sort();
        assert_eq!(taken, ["a:3", "a:3", "b:3", "b:3", "c:3", "c:3", "d:3", "d:3"]);
    }
}

#[test]
fn each_device_that_cannot_be_used_is_explained() {
    let mut tree = Tree::new();
    tree.infiniband("down", 0, "fe80").set("down", "ports/1/state", "1: DOWN");
    tree.infiniband("alone", 0, "fe80").set("alone", "ports/1/state", "2: INIT");
    tree.roce("off", 0, &["10.0.0.1"]).set("off", "ports/1/state", "1: DOWN");
    tree.device("old", 0, "Ethernet").gid("old", 0, "::ffff:10.0.0.2", "IB/RoCE v1");
    tree.roce("bare", 0, &[]).device("empty", 0, "Ethernet").gid("empty", 0, "fe80::", "");
    tree.roce("warp", 0, &["10.0.0.3"]).set("warp", "node_type", "4: RNIC");
    tree.device("efa", 0, "Unknown").set("efa", "node_type", "7: unspecified");
    for (reason, remedy) in [
        ("down:1 is not active (its state is DOWN)", "switch"),
        ("alone:1 is not active (its state is INIT)", "subnet manager"),
        ("off:1 is not active", "interface up"),
        ("old:1 has only RoCE v1", "RoCE v2"),
        ("bare:1 has no IP address", "give if_bare an IP address"),
        ("empty:1 has no IP address", "give if_empty an IP address"),
        ("warp is an iWARP device", "RIPSTOP_BRIDGE"),
        ("efa is an EFA", "RIPSTOP_BRIDGE"),
    ] {
        tree.refuses("", reason, remedy);
    }
    tree.refuses("alone", "RIPSTOP_VERBS_DEVICE names no usable port: alone:1 is not", "subnet manager");
}

#[test]
fn a_name_works_as_people_type_it_or_its_fault_is_named() {
    let mut tree = Tree::new();
    tree.refuses("mlx5_0", "this host has no RDMA device", "unset");
    tree.roce("mlx5_0", 0, &["10.0.0.1"]).roce("mlx5_1", 0, &["10.0.0.2"]);
    for named in ["MLX5_1", " mlx5_1 : 1 : 3\r", "mlx5_1/1", "mlx5_1:", "mlx5_1::3", "mlx5_1:1,"] {
        assert_eq!(tree.at("10.0.0.1", named), "mlx5_1:3", "{named}");
    }
    assert_eq!(
        tree.gid("mlx5_1", 200, "::ffff:10.0.0.7", "RoCE v2").at(ELSEWHERE, "mlx5_1:1:200"),
        "mlx5_1:200"
    );
    tree.refuses("mlx5", "there is no device mlx5 (there are mlx5_0:1, mlx5_1:1)", "one of mlx5_0:1");
    tree.refuses("mlx5_1:0", "mlx5_1 has no port 0", "mlx5_1:1");
    tree.refuses("if_mlx5_1", "is a network interface, whose device is mlx5_1", "mlx5_1:1");
    tree.refuses("mlx5_1:1:2", "GID 2 of mlx5_1:1 is for RoCE v1", "mlx5_1:1:3 (10.0.0.2)");
    tree.refuses("mlx5_1:1:9", "GID 9 of mlx5_1:1 is empty", "mlx5_1:1:3");
    for bad in [",", ":1", "mlx5_0:one", "mlx5_0:1:3:4", "mlx5_0:256", "^mlx5_0"] {
        assert!(bad.parse::<Choice>().is_err(), "{bad}");
    }
}
