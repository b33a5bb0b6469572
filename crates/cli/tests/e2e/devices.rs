//! What programs and the doctor are told of a host's devices. The host is a network namespace under a made-up
//! `/sys/class`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::doctor::{expect, findings};
use crate::mpi::{MPICH_5, payload};
use crate::support::{HEADERS, LIBRARY, RIPSTOP, artifact, command, have, run, source};

/// `mgmt` has the default route, though `fast` is the first by name.
const SET_UP: &str = r#"set -e
ip link add mgmt type veth peer name fast
ip address add 198.18.0.1/24 dev mgmt
ip address add 198.18.1.1/24 dev fast
for name in lo mgmt fast; do ip link set $name up; done
ip route add default dev mgmt
until ip link show mgmt | grep -q 'state UP'; do sleep 0.05; done
mount --bind "$0" /sys/class
exec "$@""#;

struct Host(tempfile::TempDir);

impl Host {
    fn new() -> Option<Host> {
        have(&["root", "ip", "mount", "cc", HEADERS]).then(|| {
            let host = Host(tempfile::tempdir().unwrap());
            host.device("net/mgmt", "0000:e7:1f.6", "e1000e", &[("mtu", "1500"), ("speed", "1000")]);
            host.device("net/fast", "00a1:3b:02.1", "mlx5_core", &[("mtu", "4191"), ("speed", "-1")]);
            host.write("net/mgmt", &[("type", "1"), ("address", "02:00:00:00:00:01")]);
            host
        })
    }

    fn write(&self, directory: &str, files: &[(&str, &str)]) {
        for (name, text) in files {
            let path = self.0.path().join(directory).join(name);
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
        }
    }

    /// As in the kernel's tree, `name` is a link to a place under the PCI device, which is under a bridge.
    fn device(&self, name: &str, pci: &str, driver: &str, files: &[(&str, &str)]) {
        let (root, device) = (self.0.path(), format!("pci/0000:00:01.0/{pci}"));
        self.write(&device, &[("vendor", "0x15b3"), ("device", "0x101d"), ("revision", "0x02")]);
        self.write(&format!("{device}/{name}"), files);
        fs::create_dir_all(root.join(name).parent().unwrap()).unwrap();
        symlink(format!("../{device}/{name}"), root.join(name)).unwrap();
        symlink("../..", root.join(name).join("device")).unwrap();
        let link = root.join(device).join("driver");
        if !link.is_symlink() {
            symlink(Path::new("../drivers").join(driver), link).unwrap();
        }
    }

    fn add_roce(&self, state: &str) {
        self.device("infiniband/mlx5_0", "00a1:3b:02.1", "mlx5_core", &[("fw_ver", "22.39.1002")]);
        self.write(
            "infiniband/mlx5_0/ports/1",
            &[
                ("state", state),
                ("link_layer", "Ethernet"),
                ("rate", "200 Gb/sec (4X HDR)"),
                ("gids/3", "0000:0000:0000:0000:0000:ffff:c612:0101"),
                ("gid_attrs/types/3", "RoCE v2"),
                ("gid_attrs/ndevs/3", "fast"),
            ],
        );
    }

    fn command(&self) -> Command {
        let mut unshare = command("unshare");
        unshare.args(["--net", "--mount", "sh", "-c", SET_UP]).arg(self.0.path()).env_remove("FI_TCP_IFACE");
        unshare
    }

    fn doctor(&self, variables: &[&str]) -> Vec<String> {
        findings(self.command().args(["env", "PATH=/nonexistent"]).args(variables).args([RIPSTOP, "doctor"]))
    }

    /// The first entry's, on one line. `words` come before the program.
    fn nic(&self, words: &[&str]) -> String {
        let mut program = self.command();
        program.env("LD_LIBRARY_PATH", LIBRARY.parent().unwrap()).arg("env").args(words).arg(&*PROGRAM);
        one_line(&run(&mut program).success().stdout)
    }
}

fn one_line(entries: &str) -> String {
    let nic = entries.split_once("\n    nic:").unwrap_or_else(|| panic!("{entries}")).1;
    nic.split_whitespace().collect::<Vec<_>>().join(" ")
}

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    artifact("nic", |out| {
        let mut compiler = command("cc");
        compiler.args(["-g", "-Wall", "-Wextra", "-Werror"]).arg(source("devices/nic.c"));
        run(compiler.arg(&*LIBRARY).arg("-o").arg(out)).success();
    })
});

const MANAGEMENT: &str = "fi_device_attr: name: mgmt device_id: 0x101d device_version: 0x02 vendor_id: 0x15b3 \
    driver: e1000e firmware: fi_bus_attr: bus_type: FI_BUS_PCI fi_pci_attr: domain_id: 0 bus_id: 231 \
    device_id: 31 function_id: 6 fi_link_attr: address: 02:00:00:00:00:01 mtu: 1500 speed: 1000000000 \
    state: FI_LINK_UP network_type: Ethernet";

#[test]
fn the_nic_is_the_verbs_device_or_else_the_interface() {
    let Some(host) = Host::new() else { return };
    assert_eq!(host.nic(&[]), MANAGEMENT);
    host.add_roce("4: ACTIVE");
    assert_eq!(
        host.nic(&[]),
        "fi_device_attr: name: mlx5_0 device_id: 0x101d device_version: 0x02 vendor_id: 0x15b3 \
         driver: mlx5_core firmware: 22.39.1002 fi_bus_attr: bus_type: FI_BUS_PCI fi_pci_attr: domain_id: 161 \
         bus_id: 59 device_id: 2 function_id: 1 fi_link_attr: address: ::ffff:198.18.1.1 mtu: 2048 \
         speed: 200000000000 state: FI_LINK_UP network_type: Ethernet"
    );
    assert_eq!(host.nic(&["RIPSTOP_TRANSPORTS=tcp"]), MANAGEMENT);
    let loopback = host.nic(&["FI_TCP_IFACE=lo"]);
    assert!(loopback.contains("name: lo ") && loopback.contains("FI_BUS_UNKNOWN fi_link_attr"), "{loopback}");
}

#[test]
fn a_nic_is_copied_and_freed_whole() {
    if let Some(host) = Host::new().filter(|_| have(&["valgrind"])) {
        let leaks = ["--leak-check=full", "--errors-for-leak-kinds=definite,indirect"];
        host.nic(&[&["valgrind", "--error-exitcode=9"], &leaks[..]].concat());
    }
}

#[test]
fn another_libfabric_prints_our_nic() {
    let stock = crate::mpi::stock();
    let Some(host) = Host::new().filter(|_| have(&["fi_info", stock.to_str().unwrap()])) else { return };
    let providers = tempfile::tempdir().unwrap();
    symlink(&*LIBRARY, providers.path().join("libripstop-fi.so")).unwrap();
    let mut fi_info = host.command();
    fi_info
        .arg("env")
        .arg(format!("LD_PRELOAD={}", stock.display()))
        .args(["fi_info", "-v", "-p", "ripstop"]);
    let nics = one_line(&run(fi_info.env("FI_PROVIDER_PATH", providers.path())).success().stdout);
    assert!(nics.starts_with(MANAGEMENT), "{nics}");
}

#[test]
fn the_doctor_and_the_log_say_why_a_device_is_not_used() {
    let Some(host) = Host::new() else { return };
    expect(&host.doctor(&[]), "ok verbs", "no RDMA device");
    host.add_roce("1: DOWN");
    let reason = "mlx5_0:1 is not active (its state is DOWN)";
    expect(&host.doctor(&[]), &format!("warning verbs: {reason}"), "check the cable");
    expect(&host.doctor(&["RIPSTOP_VERBS_DEVICE= MLX5_0 : 1"]), "problem verbs", reason);
    let mut trial = host.command();
    trial.args([RIPSTOP, "trial", "traffic", "198.18.0.1"]).env("RIPSTOP_TRANSPORTS", "tcp,verbs");
    let log = run(&mut trial).success().stderr;
    assert!(log.contains("has only TCP") && log.contains(reason), "{log}");

    host.write("infiniband/mlx5_0", &[("ports/1/state", "4: ACTIVE")]);
    expect(&host.doctor(&[]), "ok verbs: mlx5_0:1:3 (RoCE v2, at 198.18.1.1) serves 198.18.0.1", "");
    expect(&host.doctor(&["FI_TCP_IFACE=lo"]), "warning verbs", "loopback");
}

/// Its ranks are bound, so that it would ask hwloc about the PCI devices, which hwloc does not find.
#[test]
fn mpich_takes_only_the_first_entry() {
    let Some(host) = Host::new().filter(|_| MPICH_5.is_installed()) else { return };
    let mut job = host.command();
    job.args([RIPSTOP, "run", "--"]).envs([("RIPSTOP_TRANSPORTS", "tcp"), ("FI_LOG_LEVEL", "debug")]);
    MPICH_5.launch(&mut job, 2).args(["-localhost", "127.0.0.1", "-bind-to", "hwthread"]);
    let outcome = run(job.arg(MPICH_5.program("check")).args(["all", "4"])).success();
    let [endpoints, _, sent, _] = outcome.summary("tcp");
    assert!(endpoints == 2 && sent >= payload(&outcome), "{outcome:?}");
    assert!(
        outcome.stderr.contains("link to 198.18.0.1") && !outcome.stderr.contains("198.18.1.1"),
        "{outcome:?}"
    );
}
