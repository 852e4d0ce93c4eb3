//! Copies within one process.

use std::thread;

use nearwire_ipc::{Buffer, Copier, Side};
use nearwire_testbed::app::Allocator;

use crate::rig::{MIB, Rig, pattern};

pub fn every_pair_of_kinds_is_copied(rig: &mut Rig) {
    const LEN: u64 = 300_001;
    let mut host = [pattern(1, LEN), vec![0; LEN as usize]];
    let [from_host, to_host] =
        host.each_mut().map(|bytes| Buffer::host(bytes.as_mut_ptr() as u64, LEN));
    let buffers = |seed| {
        rig.allocators().into_iter().map(|allocator| rig.filled(allocator, seed, LEN)).collect()
    };
    let (sources, sinks): (Vec<_>, Vec<_>) = (buffers(1), buffers(2));
    for from in sources.iter().chain([&from_host]) {
        for to in sinks.iter().chain([&to_host]) {
            for len in [0, 1, 4001, LEN] {
                let mut expected = vec![0; LEN as usize];
                match to.place() {
                    Some(_) => rig.app.write(to.address(), &expected).unwrap(),
                    None => host[1].fill(0),
                }
                rig.copy(&[(Side::of(to, 0), Side::of(from, 0), len)]);
                expected[..len as usize].copy_from_slice(&host[0][..len as usize]);
                let got = if to.place().is_some() { rig.read(to) } else { host[1].clone() };
                assert!(got == expected, "{len} bytes from {} to {}", from.kind(), to.kind());
            }
        }
    }
}

pub fn any_length_and_alignment_is_copied_exactly(rig: &mut Rig) {
    use Allocator::{Device, Pinned};
    const LEN: u64 = 40 * MIB;
    let small = (1..36).chain([255, 4096, 24_577, 32_767, 32_768, 65_537]);
    let small = small.flat_map(|len| {
        [(0, 0), (1, 1), (15, 3), (4, 8), (7, 0), (0, 2)].map(|(to, from)| (len, to, from))
    });
    let large = [(300_001, 3, 0), (MIB + 5, 13, 1), (4 * MIB, 0, 0), (4 * MIB + 1, 5, 5)];
    let (source, background) = (pattern(1, LEN), pattern(2, LEN));
    for (to, from) in [(Device, Device), (Device, Pinned), (Pinned, Device)] {
        let (to, from) = (rig.filled(to, 2, LEN), rig.filled(from, 1, LEN));
        let (mut expected, mut copies, mut slot) = (background.clone(), Vec::new(), 0);
        for (len, to_offset, from_offset) in small.clone().chain(large) {
            let (at, source_at) = (slot + to_offset, slot + from_offset);
            expected[at as usize..][..len as usize]
                .copy_from_slice(&source[source_at as usize..][..len as usize]);
            copies.push((Side::of(&to, at), Side::of(&from, source_at), len));
            slot += (len + 64).next_multiple_of(256);
        }
        rig.copy(&copies);
        let wrong = rig.read(&to).iter().zip(&expected).position(|(got, expected)| got != expected);
        assert_eq!(wrong, None, "from {} to {}", from.kind(), to.kind());
    }
}

pub fn a_window_of_small_copies_shares_calls(rig: &mut Rig) {
    const COUNT: u64 = 256;
    const LEN: u64 = 4096;
    let mut host = vec![0; (COUNT * LEN) as usize];
    let landing = Buffer::host(host.as_mut_ptr() as u64, COUNT * LEN);
    let slices = |to: &Buffer, from: &Buffer| {
        Vec::from_iter((0..COUNT).map(|at| (Side::of(to, at * LEN), Side::of(from, at * LEN), LEN)))
    };
    let on_gpu = [Allocator::Device, Allocator::Pool, Allocator::ExportablePool, Allocator::Vmm];
    for allocator in rig.allocators().into_iter().filter(|allocator| on_gpu.contains(allocator)) {
        rig.copier = Copier::new(rig.gpus.clone());
        let [first, second] = [1, 2].map(|seed| rig.filled(allocator, seed, COUNT * LEN));
        host.copy_from_slice(&pattern(3, COUNT * LEN));
        rig.copy(&slices(&first, &landing));
        rig.copy(&slices(&second, &first));
        host.fill(0);
        rig.copy(&slices(&landing, &second));
        assert!(host == pattern(3, COUNT * LEN), "{allocator}");
        if rig.is_cuda() {
            // The kernel is loaded at the 32nd copy that would suit it.
            let routes = rig.copier.routes();
            let rows = if rig.gpus.shares_by_time(rig.place()) { COUNT } else { 0 };
            assert_eq!(
                (routes.rows, routes.kernel, routes.launches),
                (rows, COUNT - 31, 4),
                "{allocator}"
            );
            assert_eq!(routes.listed + routes.plain + rows, 2 * COUNT + 31, "{allocator}");
        }
    }
}

pub fn completion_means_that_the_bytes_have_landed(rig: &mut Rig) {
    for len in [4 * MIB, 32 * MIB] {
        let [to, from] = [1, 2].map(|seed| rig.filled(Allocator::Device, seed, len));
        for round in 0..20 {
            rig.app.write(from.address() + len - 1, &[round]).unwrap();
            rig.copy(&[(Side::of(&to, 0), Side::of(&from, 0), len)]);
            rig.app.write(from.address() + len - 1, &[0xff]).unwrap();
            assert_eq!(rig.app.read_vec(to.address() + len - 1, 1).unwrap(), [round]);
        }
    }
}

pub fn a_thread_without_a_context_is_left_without(rig: &mut Rig) {
    let addresses: Vec<_> = rig
        .exportable()
        .into_iter()
        .map(|allocator| rig.filled(allocator, 1, 5000).address())
        .collect();
    let work = || {
        let before = rig.app.current_context();
        for address in addresses {
            let buffer = rig.gpus.classify(address, 5000).unwrap();
            rig.gpus.export(&buffer).unwrap();
            assert!(!rig.wait_until_ready(&buffer, nearwire_ipc::After::BlockingCopies));
            assert_eq!(rig.download(address, 5000), pattern(1, 5000));
        }
        rig.copier = Copier::new(rig.gpus.clone());
        assert_eq!((before, rig.app.current_context()), (0, 0));
    };
    thread::scope(|scope| scope.spawn(work).join().unwrap());
}

pub fn a_freed_pointer_fails_its_own_copy_only(rig: &mut Rig) {
    let [to, from, freed] = [1, 2, 3].map(|seed| rig.filled(Allocator::Device, seed, 2 * MIB));
    rig.copy(&[(Side::of(&to, 0), Side::of(&from, 0), 1)]);
    rig.app.free(freed.address()).unwrap();
    let half = |from, at| (Side::of(&to, at), Side::of(from, at), MIB);
    let outcomes = rig.try_copy(&[half(&from, 0), half(&freed, 0), half(&from, MIB)]);
    let error = outcomes[1].clone().unwrap_err();
    assert!(error.call().is_some() && !error.is_sticky(), "{error}");
    assert!(outcomes[0].is_ok() && outcomes[2].is_ok() && rig.read(&to) == pattern(2, 2 * MIB));
}
