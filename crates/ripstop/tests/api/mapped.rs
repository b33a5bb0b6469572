//! Regions of pages, files and others' memory, and what local peers may do to them by themselves.

use std::fs::File;
use std::io::{Read, Write};
use std::ptr::NonNull;
use std::sync::Arc;

use futures_util::future::{join, join_all};
use ripstop::Transport::{Shm, Tcp};
use ripstop::{
    Access, Blocks, Denial, Endpoint, Error, Job, Layout, LockKind, Mapping, MappingMut, Op, Outcome, Pages,
    RegionHandle, Transport, Window,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::{
    Child, MIB, MOMENT, builder, endpoints, listen, on_both_transports, pages_of, pattern, play, run, say,
    until,
};

on_both_transports!(files_are_read_and_written_in_place, foreign_memory_is_held_until_the_last_use);

/// Exposes a region of ones as each line says, and says its key. It keeps them all.
#[test]
#[ignore = "a child process of other tests"]
fn exposer() {
    play(async |endpoint| {
        loop {
            let ones = vec![1; MIB];
            let key = match listen().as_str() {
                "vector" => Box::leak(Box::new(endpoint.expose(ones, Access::ReadWrite))).handle().key,
                rights => {
                    let access = [Access::Read, Access::Write, Access::ReadWrite];
                    let access = access.into_iter().find(|access| format!("{access:?}") == rights).unwrap();
                    Box::leak(Box::new(endpoint.expose(pages_of(&ones), access))).handle().key
                }
            };
            say(key);
        }
    });
}

fn ask_for(child: &mut Child, what: &str) -> RegionHandle {
    child.tell(what);
    RegionHandle { address: child.address, key: child.hear().parse().unwrap(), len: MIB }
}

/// The rights and the length of each mapping here of a file that the child has for its pages.
fn mappings_of(files: &[u64]) -> Vec<(String, usize)> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let fields = maps
        .lines()
        .filter(|line| line.contains("ripstop-pages"))
        .map(|line| line.split(' ').collect::<Vec<_>>());
    let describe = |fields: Vec<&str>| {
        let [start, end] =
            [0, 1].map(|at| usize::from_str_radix(fields[0].split('-').nth(at).unwrap(), 16).unwrap());
        (fields[1].to_owned(), end - start)
    };
    let mut found: Vec<_> =
        fields.filter(|fields| files.contains(&fields[4].parse().unwrap())).map(describe).collect();
    found.sort();
    found
}

fn files_of(child: &Child) -> Vec<u64> {
    use std::os::unix::fs::MetadataExt;
    let paths =
        std::fs::read_dir(format!("/proc/{}/fd", child.id())).unwrap().map(|entry| entry.unwrap().path());
    let pages = paths
        .filter(|path| path.read_link().is_ok_and(|link| link.to_string_lossy().contains("ripstop-pages")));
    pages.map(|path| path.metadata().unwrap().ino()).collect()
}

#[test]
fn a_stopped_owner_is_read_and_written_from_the_first_access() {
    run(async {
        let ([endpoint], mut child) = (endpoints(Shm), Child::start("mapped::exposer", Shm));
        let remote = endpoint.remote(ask_for(&mut child, "ReadWrite"));
        child.stop();
        let _unanswered = endpoint.peer(child.address).send(1, "");
        remote.write(Layout::strided(0, 1, 2, 2), "ab").await.unwrap();
        remote.accumulate(Layout::strided(4, 2, 4, 2), Op::Max, &[0u16, 0x202]).await.unwrap();
        assert_eq!(remote.fetch_and_op(16, Op::Replace, 40u64).await, Ok(0x0101_0101_0101_0101));
        assert_eq!(remote.fetch_and_op(16, Op::Sum, 2u32).await, Ok(40));
        assert_eq!(remote.compare_and_swap(16, 41u64, 0).await, Ok(42));
        assert_eq!(remote.compare_and_swap(16, 42u8, 9).await, Ok(42));
        let expected = *b"a\x01b\x01\x01\x01\x01\x01\x02\x02\x01\x01\x01\x01\x01\x01\x09\0";
        assert_eq!(remote.read(0..18, vec![5]).await.unwrap(), expected);
        let ours = endpoint.expose(vec![0; 18], Access::Read);
        remote.read_blocks(&ours, &Blocks::new([(0, 0, 18)]).unwrap()).await.unwrap();
        assert_eq!(ours.revoke(), expected);

        // The owner's own lock guards what no instruction can do.
        let slow =
            [remote.accumulate(33..41, Op::Sum, &[1u64]), remote.accumulate(48..64, Op::Sum, &[1u128])];
        remote.read(0..1, Vec::new()).timeout(MOMENT).await.expect_err("it must follow them");
        child.resume();
        assert_eq!(join_all(slow).await, [Ok(()), Ok(())]);
        assert_eq!(remote.read(Layout::strided(33, 1, 15, 2), Vec::new()).await.unwrap(), [2, 2]);
    });
}

#[test]
fn a_direct_access_does_not_overtake_one_that_the_owner_must_serve() {
    run(async {
        let ([endpoint], mut child) = (endpoints(Shm), Child::start("mapped::exposer", Shm));
        let [data, flag] = ["vector", "ReadWrite"].map(|what| endpoint.remote(ask_for(&mut child, what)));
        data.read(0..1, Vec::new()).await.unwrap();
        flag.read(0..1, Vec::new()).await.unwrap();
        child.stop();
        drop(data.write(0..4, "data"));
        let mut raised = flag.write(0..4, "flag");
        tokio::time::timeout(MOMENT, &mut raised).await.expect_err("the dropped write may yet land");
        child.resume();
        raised.await.unwrap();
        child.stop();
        assert_eq!(flag.read(0..4, Vec::new()).await.unwrap(), b"flag");
    });
}

#[test]
fn a_peer_maps_only_what_it_was_given_and_lets_go_of_a_dead_owners_memory() {
    run(async {
        let ([endpoint], mut child) = (endpoints(Shm), Child::start("mapped::exposer", Shm));
        let handles = ["Read", "Write", "ReadWrite", "ReadWrite"].map(|rights| ask_for(&mut child, rights));
        let [readable, writable, both, _] =
            handles.map(|handle| endpoint.remote(RegionHandle { len: 2 * MIB, ..handle }));
        let denial = |denial| Error::Denied(denial, Outcome::NeverLeft);
        assert_eq!(readable.write(0..1, "x").await.unwrap_err().error, denial(Denial::Forbidden));
        assert_eq!(readable.fetch_and_op(0, Op::Sum, 1u8).await, Err(denial(Denial::Forbidden)));
        assert_eq!(writable.read(0..1, Vec::new()).await.unwrap_err().error, denial(Denial::Forbidden));
        writable.write(0..1, "x").await.unwrap();
        assert_eq!(both.read(MIB..MIB + 1, Vec::new()).await.unwrap_err().error, denial(Denial::OutOfBounds));
        let files = files_of(&child);
        assert_eq!(mappings_of(&files), [("r--s".into(), MIB), ("rw-s".into(), MIB)]);

        // Neither a wrong job key nor an address without its secret gets round the endpoint.
        let outsider = builder(Shm).key(&[1; 16]).bind().unwrap().remote(handles[3]);
        let bare = RegionHandle { address: std::net::SocketAddr::from(child.address).into(), ..handles[3] };
        for remote in [outsider, builder(Shm).bind().unwrap().remote(bare)] {
            assert_eq!(
                remote.read(0..1, Vec::new()).await.unwrap_err().error,
                Error::Unreachable(child.address)
            );
        }

        child.kill();
        let error = both.write(0..1, "x").await.unwrap_err().error;
        assert!(matches!(error, Error::Lost(..) | Error::Unreachable(_)), "{error}");
        until(|| mappings_of(&files).is_empty()).await;
        drop(readable);
    });
}

#[test]
fn a_stale_handle_does_not_keep_a_successors_pages_from_being_mapped() {
    run(async {
        let ([endpoint], mut child) = (endpoints(Shm), Child::start("mapped::exposer", Shm));
        let stale = ask_for(&mut child, "Read");
        child.kill();
        child = Child::start_at("mapped::exposer", Shm, child.address);
        endpoint.remote(stale).read(0..1, Vec::new()).await.unwrap_err();
        endpoint.remote(ask_for(&mut child, "Read")).read(0..5, Vec::new()).await.unwrap();
        assert_eq!(endpoint.stats().bytes_direct, 5);
    });
}

/// A large process's sockets close long after it has died.
#[test]
fn a_dead_owner_is_not_written_to_although_its_link_is_still_up() {
    use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
    run(async {
        let ([endpoint], mut child) = (endpoints(Shm), Child::start("mapped::exposer", Shm));
        let [served, direct] = ["vector", "ReadWrite"].map(|what| endpoint.remote(ask_for(&mut child, what)));
        for remote in [&served, &direct] {
            remote.write(0..1, "x").await.unwrap();
        }
        let process = pidfd_open(Pid::from_raw(child.id() as i32).unwrap(), PidfdFlags::empty()).unwrap();
        let sockets: Vec<_> =
            (3..100).flat_map(|fd| pidfd_getfd(&process, fd, PidfdGetfdFlags::empty())).collect();
        child.kill();
        let write = direct.write(0..1, "y");
        drop(sockets);
        write.await.unwrap_err();
    });
}

#[test]
fn a_flush_reports_puts_that_a_dropped_window_may_have_missed() {
    run(async {
        let endpoints = endpoints::<2>(Shm);
        let addresses = endpoints.each_ref().map(Endpoint::address);
        let open = async |endpoint| {
            Window::new(&Job::from_addresses(endpoint, addresses.into()).unwrap(), &[0u8]).await.unwrap()
        };
        let mut windows = join_all(endpoints.clone().map(open)).await;
        let theirs = windows.pop();
        let mut lock = windows[0].lock(1, LockKind::Shared).await.unwrap();
        for value in 0..3 {
            lock.put(1, 0..1, &[value]).await.unwrap();
        }
        drop(theirs);
        assert_eq!(lock.flush().await, Err(Error::Denied(Denial::Revoked, Outcome::Unknown)));
    });
}

#[test]
fn revoking_keeps_the_contents_and_the_address_and_shuts_peers_out() {
    run(async {
        let ([owner, other], mut model) = (endpoints(Shm), vec![0; 9 * MIB + 5]);
        let mut pages = Pages::aligned(model.len(), 4 * MIB).unwrap();
        let start = pages.as_ptr();
        assert!(start.addr().is_multiple_of(4 * MIB));
        // There are holes between these, and the last reaches the end.
        for (round, (offset, len)) in
            [(5000, 3 * MIB), (5 * MIB, 1), (9 * MIB - 5, 10)].into_iter().enumerate()
        {
            let region = owner.expose(pages, Access::ReadWrite);
            let (remote, data) = (other.remote(region.handle()), pattern(round as u64, len));
            model[offset..][..len].copy_from_slice(&data);
            remote.write(offset..offset + len, data).await.unwrap();
            pages = region.revoke();
            assert_eq!(
                remote.write(0..1, "x").await.unwrap_err().error,
                Error::Denied(Denial::Revoked, Outcome::NeverLeft)
            );
            assert!(pages.as_ptr() == start && *pages == model);
        }
        assert_eq!(other.stats().bytes_direct, 3 * MIB as u64 + 11);
    });
}

#[test]
fn closing_either_endpoint_ends_direct_access() {
    run(async {
        let [owner, closing, staying] = endpoints(Shm);
        let region = owner.expose(Pages::new(8).unwrap(), Access::ReadWrite);
        let [first, second] = [&closing, &staying].map(|endpoint| endpoint.remote(region.handle()));
        assert_eq!(first.fetch_and_op(0, Op::Sum, 1u8).await, Ok(0));
        closing.close();
        assert_eq!(first.fetch_and_op(0, Op::Sum, 1u8).await, Err(Error::Cancelled(Outcome::NeverLeft)));
        assert_eq!(second.fetch_and_op(0, Op::Sum, 1u8).await, Ok(1));
        owner.close();
        assert!(second.fetch_and_op(0, Op::Sum, 1u8).await.is_err());
        assert_eq!(region.revoke()[0], 2);
    });
}

#[test]
fn direct_and_served_updates_are_atomic_together() {
    const EACH: u64 = 20_000;
    let owner = Endpoint::bind(ripstop::Address::LOOPBACK).unwrap();
    let region = owner.expose(Pages::new(16).unwrap(), Access::ReadWrite);
    std::thread::scope(|scope| {
        for transport in [Shm, Shm, Tcp] {
            let remote = builder(transport).bind().unwrap().remote(region.handle());
            let update = move |_| {
                [remote.accumulate(0..8, Op::Sum, &[1u64]), remote.accumulate(8..16, Op::Sum, &[1f64])]
            };
            scope.spawn(move || (0..EACH).flat_map(update).for_each(|update| update.wait().unwrap()));
        }
    });
    assert_eq!(*region.revoke(), [(3 * EACH).to_le_bytes(), ((3 * EACH) as f64).to_le_bytes()].concat());
}

#[test]
fn a_task_that_spins_on_a_window_lets_its_thread_run_the_other_rank() {
    let endpoints = endpoints::<2>(Shm);
    let addresses = endpoints.each_ref().map(Endpoint::address);
    run(join_all(endpoints.map(async |endpoint| {
        let job = Job::from_addresses(endpoint, addresses.into()).unwrap();
        let mut window = Window::new(&job, &[0u64]).await.unwrap();
        let lock = window.lock_all().await.unwrap();
        for turn in (job.rank() as u64..20).step_by(2) {
            let mut tries = 0..1_000_000;
            while lock.compare_and_swap(0, 0, turn, turn + 1).await.unwrap() != turn {
                tries.next().expect("the other rank never ran");
            }
        }
        lock.unlock().await.unwrap();
        window.free().await.unwrap();
    })));
}

#[test]
fn a_task_that_spins_on_a_region_lets_its_thread_run_others() {
    let [owner, other] = endpoints(Shm);
    let region = owner.expose(Pages::new(1).unwrap(), Access::ReadWrite);
    let (remote, ours) = (other.remote(region.handle()), other.expose(vec![0], Access::Read));
    for (is_list, value) in [(false, 1), (true, 2)] {
        let spin = async {
            let (mut seen, mut tries) = (vec![0], 0..100_000);
            while seen != [value] {
                tries.next().expect("the other task never ran");
                if is_list {
                    remote.read_blocks(&ours, &Blocks::new([(0, 0, 1)]).unwrap()).await.unwrap();
                    ours.copy_out(0, &mut seen).unwrap();
                } else {
                    seen = remote.read(0..1, seen).await.unwrap();
                }
            }
        };
        run(join(spin, async { region.copy_in(0, &[value]).unwrap() }));
    }
}

#[test]
#[ignore = "a child process of other tests"]
fn window_owner() {
    play(async |endpoint| {
        let addresses = vec![endpoint.address(), listen().parse().unwrap()];
        let job = Job::from_addresses(endpoint, addresses).unwrap();
        let window = Window::new(&job, &[1u64, 2]).await.unwrap();
        say(format_args!("{:?}", window.free().await));
    });
}

#[test]
fn a_stopped_ranks_window_is_locked_and_updated() {
    run(async {
        let ([endpoint], mut child) = (endpoints(Shm), Child::start("mapped::window_owner", Shm));
        child.tell(endpoint.address());
        let job = Job::from_addresses(endpoint.clone(), vec![child.address, endpoint.address()]).unwrap();
        let mut window = Window::new(&job, &[0u64]).await.unwrap();
        child.stop();
        for kind in [LockKind::Exclusive, LockKind::Shared] {
            let lock = window.lock(0, kind).await.unwrap();
            let old = lock.fetch_and_op(0, 0, Op::Sum, 10).await.unwrap();
            lock.put(0, 1..2, &[old + lock.get(0, 1..2).await.unwrap()[0]]).await.unwrap();
            assert!(matches!(
                lock.fetch_and_op(0, 2, Op::Sum, 1).await,
                Err(Error::Denied(Denial::OutOfBounds, _))
            ));
            lock.unlock().await.unwrap();
        }
        child.resume();
        window.free().await.unwrap();
        assert_eq!(child.hear(), "Ok([21, 14])");
    });
}

/// Does something while the process may have next to nothing of these.
fn deprived<T>(resources: &[Resource], work: impl FnOnce() -> T) -> T {
    let limits: Vec<_> = resources.iter().map(|&resource| (resource, getrlimit(resource))).collect();
    limits
        .iter()
        .for_each(|&(resource, limit)| setrlimit(resource, Rlimit { current: Some(1), ..limit }).unwrap());
    let output = work();
    limits.into_iter().for_each(|(resource, limit)| setrlimit(resource, limit).unwrap());
    output
}

/// Has a peer write to a region, revokes it while deprived as its parent says, and says what came back.
#[test]
#[ignore = "a child process of other tests"]
fn deprived_owner() {
    play(async |owner| {
        let ([other], region) = (endpoints(Shm), owner.expose(Pages::new(MIB).unwrap(), Access::ReadWrite));
        let (remote, resource) =
            (other.remote(region.handle()), if listen() == "data" { Resource::Data } else { Resource::As });
        remote.write(MIB - 4..MIB, "kept").await.unwrap();
        // The endpoints' threads could not allocate meanwhile, so they must have no work.
        other.peer(owner.address()).send(1, "").await.unwrap();
        tokio::time::sleep(10 * MOMENT).await;
        let pages = deprived(&[Resource::Nofile, resource], || region.revoke());
        assert!(matches!(remote.write(MIB - 4..MIB, "late").await.unwrap_err().error, Error::Denied(..)));
        let ending = String::from_utf8_lossy(&pages[pages.len().saturating_sub(4)..]).into_owned();
        let again = owner.expose(pages, Access::ReadWrite).revoke();
        say(format_args!("{} bytes, ending with '{ending}'", again.len()));
    });
}

#[test]
fn revoking_needs_no_descriptor_nor_private_memory_and_never_panics() {
    for (resource, expected) in
        [("data", "1048576 bytes, ending with 'kept'"), ("addresses", "0 bytes, ending with ''")]
    {
        let mut child = Child::start("mapped::deprived_owner", Shm);
        child.tell(resource);
        assert_eq!(child.hear(), expected);
    }
}

/// Makes its first access with no descriptor to spare, and says whether a later one is direct.
#[test]
#[ignore = "a child process of other tests"]
fn deprived_peer() {
    play(async |endpoint| {
        let (address, key) = (listen().parse().unwrap(), listen().parse().unwrap());
        let remote = endpoint.remote(RegionHandle { address, key, len: 1 });
        if listen() == "linked" {
            endpoint.peer(address).send(1, "").await.unwrap();
        }
        deprived(&[Resource::Nofile], || remote.read(0..1, Vec::new())).await.unwrap();
        assert_eq!(endpoint.stats().bytes_direct, 0);
        for _ in 0..10 {
            remote.read(0..1, Vec::new()).await.unwrap();
        }
        say(endpoint.stats().bytes_direct > 0);
    });
}

#[test]
fn a_region_is_mapped_although_the_first_access_lacked_descriptors() {
    let [owner] = endpoints(Shm);
    let region = owner.expose(Pages::new(1).unwrap(), Access::Read);
    for stage in ["unlinked", "linked"] {
        let mut child = Child::start("mapped::deprived_peer", Shm);
        child.tell(format_args!("{}\n{}\n{stage}", owner.address(), region.handle().key));
        assert_eq!(child.hear(), "true", "{stage}");
    }
}

#[test]
#[ignore = "a child process of other tests"]
fn few_descriptors() {
    play(async |endpoint| {
        setrlimit(Resource::Nofile, Rlimit { current: Some(100), maximum: Some(100) }).unwrap();
        let regions: Vec<_> =
            (0..200).map(|number| endpoint.expose(pages_of(&[number]), Access::Read)).collect();
        let files: Vec<_> = (0..40).map(|_| File::open("/dev/null").unwrap()).collect();
        regions.iter().for_each(|region| say(region.handle().key));
        std::mem::forget((regions, files));
    });
}

#[test]
fn pages_leave_most_descriptors_to_the_program() {
    run(async {
        let ([endpoint], mut child) = (endpoints(Shm), Child::start("mapped::few_descriptors", Shm));
        for number in 0..200 {
            let handle = RegionHandle { address: child.address, key: child.hear().parse().unwrap(), len: 1 };
            assert_eq!(endpoint.remote(handle).read(0..1, Vec::new()).await.unwrap(), [number]);
        }
        assert_eq!(endpoint.stats().bytes_direct, 25);
    });
}

#[test]
fn impossible_allocations_are_errors() {
    assert!(matches!(Pages::aligned(1, 3000), Err(Error::Invalid(_))));
    for impossible in [Pages::new(usize::MAX), Pages::new(1 << 60), Pages::aligned(1, 1 << 62)] {
        assert!(impossible.unwrap_err().to_string().starts_with("cannot allocate"));
    }
    assert!(Pages::huge(1 << 50).unwrap_err().to_string().contains("vm.nr_hugepages"));
    assert!(Pages::new(0).unwrap().is_empty());
}

async fn files_are_read_and_written_in_place(transport: Transport) {
    let ([owner, other], bytes) = (endpoints(transport), pattern(0, 3 * MIB + 1));
    let (mut source, mut copy) = (tempfile::NamedTempFile::new().unwrap(), tempfile::tempfile().unwrap());
    assert!(Mapping::new(source.as_file()).unwrap().is_empty());
    source.write_all(&bytes).unwrap();
    let read_only = File::open(source.path()).unwrap();
    assert!(MappingMut::new(&read_only).unwrap_err().to_string().contains("both reading and writing"));
    assert!(Mapping::new(&File::open("/dev/zero").unwrap()).is_err());

    copy.set_len(bytes.len() as u64).unwrap();
    let theirs = owner.expose(MappingMut::new(&copy).unwrap(), Access::Write);
    let ours = other.expose_read_only(Mapping::new(&read_only).unwrap());
    other
        .remote(theirs.handle())
        .write_blocks(&ours, &Blocks::new([(0, 0, bytes.len())]).unwrap())
        .await
        .unwrap();
    theirs.revoke().flush().unwrap();
    let mut written = Vec::new();
    copy.read_to_end(&mut written).unwrap();
    assert!(written == bytes);

    let _send = other.peer(owner.address()).send(1, ours.revoke());
    assert!(owner.receive(1).await.unwrap().body == bytes);
}

#[allow(unsafe_code)]
async fn foreign_memory_is_held_until_the_last_use(transport: Transport) {
    let ([owner, other], token, mut words) = (endpoints(transport), Arc::new(()), vec![0u64; 2]);
    let start = NonNull::new(words.as_mut_ptr()).unwrap();
    // SAFETY: the holder owns the words, and no reference to them is made.
    let memory = unsafe { MappingMut::from_raw(start.cast(), 16, (words, token.clone())) };
    let region = owner.expose(memory, Access::ReadWrite);
    other.remote(region.handle()).accumulate(8..16, Op::Sum, &[42u64]).await.unwrap();
    assert_eq!(region.as_ptr(), start.as_ptr().cast());
    // SAFETY: the region holds the words, and no transfer is under way.
    assert_eq!(unsafe { start.add(1).read() }, 42);
    assert_eq!(Arc::strong_count(&token), 2);
    drop(region);
    assert_eq!(Arc::strong_count(&token), 1);
}
