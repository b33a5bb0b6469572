//! Lines of job scripts under `ripstop run`. Each must work, and either use ripstop or say once that it does not.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::mpi::conda;
use crate::support::{LIBRARY, Outcome, RIPSTOP, command, have, run, source};

/// What each rank of `launch/job.c` sends.
const SENT: u64 = 1 << 20;

/// A working and home directory, with `launch/job.c` built in it as `app`.
struct Shell {
    directory: TempDir,
    compiler: String,
    launcher: String,
}

impl Shell {
    fn plain() -> Self {
        let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        Shell { directory, compiler: "cc".into(), launcher: String::new() }
    }

    fn with(mpi: &str) -> Option<Self> {
        let [compiler, launcher] = ["mpicc", "mpiexec"].map(|tool| match mpi {
            "openmpi4" => format!("{tool}.openmpi"),
            _ => conda(mpi).join("bin").join(tool).display().to_string(),
        });
        have(&["cc", &compiler, &launcher]).then(|| {
            let options =
                if mpi == "mpich5" { "" } else { "--allow-run-as-root --oversubscribe --bind-to none" };
            let shell = Shell {
                compiler: format!("{compiler} -Wl,-rpath,{}", conda(mpi).join("lib").display()),
                launcher: format!("{launcher} {options}"),
                ..Shell::plain()
            };
            shell.run("$CC -o app $SOURCE");
            shell
        })
    }

    fn command(&self, line: &str) -> Command {
        // Through a pipe, so as to wait for the warning that comes after a program's end.
        let mut shell = command("bash");
        shell.args(["-o", "pipefail", "-c", &format!("{{ {{ {line}\n}} 2>&1 >&3 | cat >&2; }} 3>&1")]);
        shell.current_dir(&self.directory).env("HOME", self.directory.path()).env_remove("XDG_CACHE_HOME");
        shell.envs([("RIPSTOP", RIPSTOP), ("CC", &self.compiler), ("MPIEXEC", &self.launcher)]);
        shell.env("SOURCE", source("launch/job.c")).envs([("OMPI_CC", "cc"), ("MPICH_CC", "cc")]);
        shell.envs([("RIPSTOP_SUMMARY", "1"), ("OMPI_MCA_btl_tcp_if_include", "lo"), ("UCX_TLS", "self,sm")]);
        shell
    }

    #[track_caller]
    fn run(&self, line: &str) -> Outcome {
        let outcome = run(&mut self.command(line));
        assert_eq!(outcome.code, Some(0), "{line}: {outcome:?}");
        outcome
    }

    fn write(&self, name: &str, text: &str) {
        let path = self.directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
    }

    #[track_caller]
    fn uses_ripstop(&self, line: &str) {
        let outcome = self.run(line);
        let is_quiet = !outcome.stderr.contains("ripstop: warning");
        let carried = outcome.summary("shm")[2] >= 2 * SENT;
        assert!(outcome.stdout.contains("2 ranks agree") && carried && is_quiet, "{line}: {outcome:?}");
    }

    #[track_caller]
    fn steps_aside(&self, line: &str, reason: &str) {
        let outcome = self.run(line);
        let said: Vec<_> = outcome.stderr.lines().filter(|line| line.contains("ripstop: ")).collect();
        let said_why = matches!(said[..], [only] if only.contains("without") && only.contains(reason));
        assert!(outcome.stdout.contains("2 ranks agree") && said_why, "{line}: {outcome:?}");
    }
}

fn open_mpis() -> impl Iterator<Item = Shell> {
    ["openmpi4", "openmpi5"].into_iter().filter_map(Shell::with)
}

#[test]
fn programs_are_found_as_the_launcher_finds_them() {
    for shell in open_mpis() {
        shell.write("bin/script", "exec ./app \"$@\"\n");
        shell.run("cp app bin/other; chmod +x bin/script");
        for program in ["app $'\\xff'", "--path bin other", "-wdir bin other", "bin/script"] {
            shell.uses_ripstop(&format!("$RIPSTOP run $MPIEXEC -n 2 {program}"));
        }
        shell.uses_ripstop("$MPIEXEC -n 2 $RIPSTOP run app");
        let named = shell.run("$RIPSTOP run $MPIEXEC -n 1 cat /proc/self/cmdline").stdout;
        assert_eq!(named, "cat\0/proc/self/cmdline\0");
        assert_eq!(run(&mut shell.command("$RIPSTOP run $MPIEXEC -n 1 sh -c 'exit 7'")).code, Some(7));
        // A shell does not look in the working directory.
        assert_eq!(run(&mut shell.command("$RIPSTOP run app")).code, Some(127));
    }
}

#[test]
fn a_part_of_open_mpis_choice_is_completed() {
    for shell in open_mpis() {
        for options in [
            "--mca btl ^openib",
            "--mca btl self,vader --mca osc rdma",
            "--mca pml ob1 --mca btl self,ofi",
            "--mca mtl_ofi_provider_include 'tcp;ofi_rxm'",
            "-x FI_PROVIDER=sockets",
            "sh -c 'OMPI_MCA_pml=ob1 exec $0'",
            "sh -c 'OMPI_MCA_mtl=^ofi exec $0'",
        ] {
            shell.uses_ripstop(&format!("$RIPSTOP run $MPIEXEC -n 2 {options} ./app"));
        }
    }
}

#[test]
fn open_mpi_is_left_to_another_choice_in_any_spelling() {
    for shell in open_mpis() {
        shell.write("tuned", "-x UNUSED=1\n--mca pml ob1\n");
        for (line, reason) in [
            ("OMPI_MCA_pml=ob1 $RIPSTOP run $MPIEXEC -n 2 ./app", "pml=ob1"),
            ("$RIPSTOP run $MPIEXEC -mca mtl ^ofi -n 1 ./app : -n 1 ./app", "mtl=^ofi"),
            ("$RIPSTOP run $MPIEXEC -x FI_PROVIDER=efa -n 2 ./app", "FI_PROVIDER=efa"),
            ("$RIPSTOP run $MPIEXEC --gmca mtl_ofi_provider_include psm3 -n 2 ./app", "include=psm3"),
            ("$RIPSTOP run $MPIEXEC -n 2 env A=b FI_PROVIDER=efa ./app", "FI_PROVIDER=efa"),
            ("$RIPSTOP run sh -c '$MPIEXEC --mca pml ob1 -n 2 ./app'", "pml=ob1"),
            ("$RIPSTOP run $MPIEXEC --tune tuned -n 2 ./app", "pml=ob1"),
            ("$MPIEXEC --mca pml ob1 -n 2 $RIPSTOP run ./app", "pml=ob1"),
        ] {
            shell.steps_aside(line, reason);
        }
        // Open MPI 5 ranks such a file below the environment, and leaves no trace of it for us to find.
        let hidden = shell.run("$RIPSTOP run sh -c '$MPIEXEC --tune tuned -n 2 ./app'");
        assert!(hidden.stdout.contains("2 ranks agree"), "{hidden:?}");
        shell.write(".openmpi/mca-params.conf", "# mtl = ofi\n/* Slow here:\npml = cm */\n  pml\t= ob1  \n");
        shell.steps_aside("$RIPSTOP run $MPIEXEC -n 2 ./app", "pml=ob1");
        shell.uses_ripstop("$RIPSTOP run $MPIEXEC --mca pml cm -n 2 ./app");
    }
}

#[test]
fn ranks_survive_a_death_under_ulfm() {
    if let Some(shell) = Shell::with("openmpi5") {
        // By itself, Open MPI 5 can wait for ever for the dead rank in the barrier of `MPI_Finalize`.
        let options = "--with-ft ulfm --mca async_mpi_finalize 1";
        shell.steps_aside(&format!("$RIPSTOP run $MPIEXEC {options} -n 3 ./app survive"), "ULFM");
    }
}

#[test]
fn mpich_is_completed_or_left_to_its_choice() {
    let Some(shell) = Shell::with("mpich5") else { return };
    let apart = "$RIPSTOP run $MPIEXEC -genv MPIR_CVAR_NUM_CLIQUES 2 -n 2";
    shell.uses_ripstop(&format!("OMPI_MCA_pml=ucx I_MPI_OFI_PROVIDER=mlx {apart} ./app"));
    shell.uses_ripstop(&format!("{apart} -env LD_PRELOAD libm.so.6 ./app"));
    shell.steps_aside("$RIPSTOP run $MPIEXEC -genv MPICH_CH4_NETMOD ucx -n 2 ./app", "NETMOD=ucx");
    shell.steps_aside("$RIPSTOP run $MPIEXEC -genv FI_PROVIDER=psm3 -n 2 ./app", "FI_PROVIDER=psm3");
}

#[test]
fn the_summary_says_when_nothing_went_through() {
    let Some(shell) = Shell::with("mpich5") else { return };
    let said = |line| shell.run(line).stderr.matches("ripstop: nothing went through").count();
    assert_eq!(said("$RIPSTOP run $MPIEXEC -n 2 ./app"), 2);
    assert_eq!(said("RIPSTOP_TRANSPORTS=shm $RIPSTOP run $MPIEXEC -n 2 ./app"), 0);
    assert_eq!(said("RIPSTOP_SUMMARY=0 $RIPSTOP run $MPIEXEC -n 2 ./app"), 0);
}

#[test]
fn an_mpi_without_libfabric_is_not_told_to_use_it() {
    let shell = Shell::plain();
    shell.write("bin/mpiexec.hydra", "#!/bin/sh\necho \"netmod=$MPIR_CVAR_CH4_NETMOD\"\n");
    if have(&["cc", "ldd"]) {
        shell.run(
            "chmod +x bin/*; mkdir lib; cc -shared -xc /dev/null -Wl,--no-as-needed -lc -o lib/libmpi.so.12",
        );
        let outcome = shell.run("$RIPSTOP run bin/mpiexec.hydra");
        assert!(
            outcome.stdout == "netmod=\n" && outcome.stderr.contains("built without libfabric"),
            "{outcome:?}"
        );
    }
}

#[test]
fn a_users_own_agent_still_starts_the_ranks() {
    for shell in open_mpis() {
        shell.write("agent", "#!/bin/sh\necho by agent\nexec \"$@\"\n");
        let agents = "OMPI_MCA_orte_fork_agent=$PWD/agent PRTE_MCA_odls_base_exec_agent=$PWD/agent";
        let line =
            format!("chmod +x agent; {agents} $RIPSTOP run $MPIEXEC -x LD_PRELOAD=libm.so.6 -n 2 ./app");
        let outcome = shell.run(&line);
        assert!(
            outcome.stdout.matches("by agent").count() == 2 && outcome.summary("shm")[2] > SENT,
            "{outcome:?}"
        );
    }
}

#[test]
fn a_rank_may_preload_libraries_of_its_own() {
    for shell in open_mpis() {
        shell.uses_ripstop("$RIPSTOP run $MPIEXEC -n 1 env LD_PRELOAD=libm.so.6 ./app : -n 1 ./app");
    }
    // Unlike conda-forge's builds, Debian's looks for libfabric on the library path.
    if let Some(shell) = Shell::with("openmpi4") {
        shell.uses_ripstop("$RIPSTOP run $MPIEXEC -n 2 sh -c 'LD_PRELOAD=libm.so.6 exec ./app'");
    }
}

#[test]
fn a_rank_goes_on_without_the_interface_that_it_was_told_to_use() {
    if let Some(shell) = Shell::with("openmpi5").filter(|_| have(&["root", "ip"])) {
        let job = "ip link set lo up; FI_TCP_IFACE=ib7 $RIPSTOP run $MPIEXEC -n 2 ./app";
        let outcome = shell.run(&format!("unshare --net sh -c '{job}'"));
        let said = outcome.stderr.matches("FI_TCP_IFACE=ib7: no such interface").count();
        assert!(said == 2 && outcome.summary("shm")[2] >= 2 * SENT, "{outcome:?}");
    }
}

#[test]
fn paths_that_lists_cannot_hold_are_worked_round() {
    let Some(shell) = Shell::with("openmpi5") else { return };
    shell.run("mkdir 'my bin'; ln $RIPSTOP 'my bin/ripstop'");
    shell.uses_ripstop(
        "XDG_CACHE_HOME=\"$PWD/a b:c\" 'my bin/ripstop' run $MPIEXEC -x LD_PRELOAD=libm.so.6 -n 2 app",
    );
}

#[test]
fn sanitized_programs_run_and_still_find_their_own_faults() {
    let Some(shell) = Shell::with("openmpi5") else { return };
    shell.write(
        "overrun.c",
        "#include <stdlib.h>\nint main(int n, char **v) { return ((char *)malloc(1))[n]; }\n",
    );
    shell.run("$CC -fsanitize=address -o app $SOURCE && cc -w -fsanitize=address -o overrun overrun.c");
    shell.uses_ripstop("ASAN_OPTIONS=detect_leaks=0 $RIPSTOP run $MPIEXEC -n 2 ./app");
    assert!(run(&mut shell.command("$RIPSTOP run ./overrun")).stderr.contains("heap-buffer-overflow"));
}

#[test]
fn a_plug_in_can_bring_a_newer_libgcc() {
    let shell = Shell::plain();
    shell.write("versions", "GCC_99.0.0 { global: novelty; };");
    shell.write("gcc.c", "void novelty(void) {}");
    shell.write("plug-in.c", "void novelty(void); void plug_in(void) { novelty(); }");
    shell.write(
        "host.c",
        "#include <dlfcn.h>\nint main(void) { return !dlopen(\"./plug-in.so\", RTLD_NOW); }",
    );
    if have(&["cc"]) {
        shell.run(
            "cc -shared -fPIC gcc.c -Wl,-soname,libgcc_s.so.1,--version-script=versions -o libgcc_s.so.1 &&
             cc -shared -fPIC plug-in.c ./libgcc_s.so.1 -Wl,-rpath,$PWD -o plug-in.so && cc host.c -ldl -o host &&
             $RIPSTOP run ./host",
        );
    }
}

#[test]
fn the_librarys_unwinder_asks_for_no_newer_glibc() {
    if have(&["nm"]) {
        let symbols = run(command("nm").arg("-D").arg(&*LIBRARY)).success().stdout;
        assert!(!symbols.contains("_dl_find_object") && !symbols.contains("_Unwind_"), "{symbols}");
    }
}

#[test]
fn a_launchers_host_need_not_have_the_ranks_interface() {
    if let Some(shell) = Shell::with("mpich5") {
        let line = "FI_TCP_IFACE=ib7 $RIPSTOP run $MPIEXEC -genv FI_TCP_IFACE lo -genv MPIR_CVAR_NOLOCAL 1";
        shell.uses_ripstop(&format!("{line} -n 2 ./app"));
    }
}

/// This namespace and one more, with a default route over one network and another name for the second network on
/// each. It prints the bytes that this side sent over the first and over the second.
const TWO_NETWORKS: &str = r#"set -e
mount -t tmpfs tmpfs /run
ip netns add far
ip link add slow type veth peer name slow netns far
ip link add fast0 type veth peer name "$FAR_NAME" netns far
raise() { ip $1 address add "$3/24" dev "$2"; ip $1 link set "$2" up; ip $1 link set lo up; }
raise '' slow 198.18.0.1; raise '-n far' slow 198.18.0.2
raise '' fast0 198.18.1.1; raise '-n far' "$FAR_NAME" 198.18.1.2
ip route add default via 198.18.0.2; ip -n far route add default via 198.18.0.1
while { ip link; ip -n far link; } | grep -E 'slow|fast' | grep -qv 'state UP'; do sleep 0.1; done
unset FI_TCP_IFACE OMPI_MCA_btl_tcp_if_include
eval "$JOB"
for name in slow fast0; do sed -n "s/^ *$name://p" /proc/net/dev | awk '{ print $9 }'; done
"#;

/// Stands in for ssh.
const REMOTE_SHELL: &str = r#"#!/bin/sh
while [ "$1" != 198.18.0.2 ]; do shift; done; shift
exec env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME="$HOME" ip netns exec far unshare --uts sh -c "hostname far; $*"
"#;

#[track_caller]
fn keeps_to_the_second_network(shell: &Shell, far_name: &str, job: &str) {
    shell.write("hosts", TWO_NETWORKS);
    shell.write("remote", REMOTE_SHELL);
    let mut staged = shell.command("chmod +x remote; unshare --net --mount bash hosts");
    let outcome = run(staged.env("JOB", job).env("FAR_NAME", far_name)).success();
    let sent: Vec<u64> = outcome.stdout.lines().filter_map(|line| line.parse().ok()).collect();
    let carried = outcome.stdout.contains("2 ranks agree") && outcome.summary("tcp")[2] >= 2 * SENT;
    assert!(carried && sent[0] < SENT / 4 && sent[1] > SENT, "{job}: {outcome:?}");
}

#[test]
fn traffic_stays_on_the_network_that_the_mpi_was_given() {
    if !have(&["root", "ip"]) {
        return;
    }
    for (mpi, agent) in [("openmpi4", "--mca plm_rsh_agent"), ("openmpi5", "--prtemca plm_ssh_agent")] {
        let Some(shell) = Shell::with(mpi) else { continue };
        let job = format!("$RIPSTOP run $MPIEXEC {agent} $PWD/remote --host 198.18.0.1,198.18.0.2 -n 2");
        for job in [
            format!("OMPI_MCA_btl_tcp_if_include=198.18.1.0/24 {job} ./app"),
            format!("{job} --mca btl_tcp_if_exclude lo,slow ./app"),
            format!(
                "mkdir .openmpi; echo 'btl_tcp_if_include = fast0,fast1' >.openmpi/mca-params.conf; {job} ./app"
            ),
        ] {
            keeps_to_the_second_network(&shell, "fast1", &job);
        }
    }
    if let Some(shell) = Shell::with("mpich5") {
        let hosts = "-launcher rsh -launcher-exec $PWD/remote -hosts 198.18.0.1,198.18.0.2";
        let job =
            format!("OMPI_MCA_btl_tcp_if_include=lo $RIPSTOP run $MPIEXEC {hosts} -iface fast0 -n 2 ./app");
        keeps_to_the_second_network(&shell, "fast0", &job);
    }
}
