//! What happens when memory, mappings and contexts end.

use nearwire_ipc::{After, Copier, Counts, ImportOptions, Side};
use nearwire_testbed::app::Allocator;

use crate::rig::{MIB, Rig, pattern};

pub fn a_reused_address_gives_the_new_bytes(rig: &mut Rig) {
    let peer = rig.peer();
    for allocator in rig.exportable() {
        let mut seed = 0;
        // The last allocation covers the two before it.
        for lens in [&[4 * MIB][..], &[4 * MIB], &[2 * MIB, 2 * MIB], &[6 * MIB]] {
            let mut addresses = Vec::new();
            for &len in lens {
                seed += 1;
                let address = peer.filled(allocator, seed, len);
                let import = peer.import(rig, address, len);
                assert!(rig.download(import.address(), len) == pattern(seed, len), "{allocator}");
                addresses.push(address);
            }
            addresses.into_iter().for_each(|address| peer.free(address));
        }
        rig.tend(2.0);
        assert_eq!(rig.gpus.counts().imports, 0, "{allocator}");
    }
}

pub fn a_mapping_that_is_needed_again_earns_a_longer_lease(rig: &mut Rig) {
    let peer = rig.peer();
    for allocator in rig.exportable() {
        let address = peer.filled(allocator, 1, MIB);
        let is_open_after = |rig: &mut Rig, seconds| {
            let import = peer.import(rig, address, MIB);
            assert_eq!(rig.download(import.address(), 100), pattern(1, 100), "{allocator}");
            drop(import);
            rig.tend(seconds);
            rig.gpus.counts().imports > 0
        };
        let open =
            [0.4, 0.4, 0.4, 5.0, 5.0, 9.0, 50.0, 55.0, 61.0].map(|it| is_open_after(rig, it));
        assert_eq!(open, [true, true, true, false, true, true, false, true, false], "{allocator}");
    }
}

pub fn a_busy_pool_lets_go_of_an_allocation_that_lies_idle(rig: &mut Rig) {
    if !rig.app.supports(Allocator::ExportablePool) {
        return assert!(rig.app.alloc(Allocator::ExportablePool, 1).is_err());
    }
    let peer = rig.peer();
    let [idle, busy] = [1, 2].map(|seed| peer.filled(Allocator::ExportablePool, seed, 4 * MIB));
    // The pool never pauses, so it earns no longer lease.
    for round in 1..5 {
        peer.import(rig, idle, MIB);
        for _ in 0..12 {
            let import = peer.import(rig, busy, MIB);
            rig.tend(0.1);
            assert_eq!(rig.download(import.address(), 100), pattern(2, 100));
        }
        let Counts { opens, imports, .. } = rig.gpus.counts();
        assert_eq!((opens, imports), (1 + round * (13 + 1), 1), "the pool was opened once more");
    }
}

pub fn freed_memory_returns_once_its_lease_has_ended(rig: &mut Rig) {
    const LEN: u64 = 64 * MIB;
    let peer = rig.peer();
    rig.filled(Allocator::Device, 0, 1);
    for allocator in rig.exportable() {
        let address = peer.filled(allocator, 1, LEN);
        let import = peer.import(rig, address, LEN);
        assert_eq!(rig.download(import.address(), 100), pattern(1, 100));
        drop(import);
        let allocated = peer.free_memory();
        peer.free(address);
        rig.tend(1.0);
        // A pool hands memory back to the device when it sees fit.
        if allocator != Allocator::ExportablePool {
            assert!(peer.free_memory() >= allocated + LEN / 2, "{allocator}");
        }
        assert_eq!(rig.gpus.counts().imports, 0, "{allocator}");
    }
}

pub fn the_cache_is_bounded_but_never_closes_what_is_in_use(rig: &mut Rig) {
    let peer = rig.peer();
    let addresses =
        Vec::from_iter((0..8).map(|seed| peer.filled(Allocator::Device, seed, 2 * MIB)));
    let by_entries = ImportOptions { max_entries: 3, ..ImportOptions::default() };
    let by_bytes = ImportOptions { max_bytes: 6 * MIB, ..ImportOptions::default() };
    for options in [by_entries, by_bytes] {
        let closes = rig.gpus.counts().closes;
        let import = |address: &u64| {
            peer.import_with(rig, &peer.export(*address, 2 * MIB), &options).unwrap()
        };
        let held: Vec<_> = addresses.iter().map(import).collect();
        rig.gpus.close_retired();
        for (seed, import) in (0..).zip(held) {
            assert_eq!(rig.download(import.address(), 100), pattern(seed, 100));
        }
        assert_eq!(rig.gpus.counts().closes, closes);
        rig.gpus.close_retired();
        assert_eq!(rig.gpus.counts().imports, 3);
        rig.forget(None);
    }
}

pub fn without_the_cache_the_last_user_closes(rig: &mut Rig) {
    let peer = rig.peer();
    let options = ImportOptions { cache: false, ..ImportOptions::default() };
    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    for allocator in rig.exportable() {
        let handle = peer.export(peer.filled(allocator, 1, MIB), MIB);
        let mut open = Vec::new();
        for _ in 0..20 {
            let [first, second] =
                [(); 2].map(|()| peer.import_with(rig, &handle, &options).unwrap());
            drop(first);
            assert_eq!(rig.download(second.address(), 100), pattern(1, 100), "{allocator}");
            drop(second);
            assert_eq!(rig.gpus.counts().imports, 0, "{allocator}");
            open.push(descriptors());
        }
        assert!(open[19] <= open[1], "{allocator} leaks descriptors: {open:?}");
    }
}

pub fn everything_survives_a_reset(rig: &mut Rig) {
    let peer = rig.peer();
    let remote = peer.filled(Allocator::Device, 1, MIB);
    let mut leftovers = Vec::new();
    for _ in 0..2 {
        let local = rig.filled(Allocator::Device, 2, MIB);
        assert!(!rig.wait_until_ready(&local, After::BlockingCopies));
        let import = peer.import(rig, remote, MIB);
        rig.copy(&[(Side::of(&local, 0), Side::Device(import.address()), 1000)]);
        assert_eq!(rig.download(local.address(), 1000), pattern(1, 1000));
        rig.gpus.export(&local).unwrap();
        leftovers.push((import, rig.gpus.alloc(rig.place(), MIB).unwrap()));
        // SAFETY: no other thread uses the GPU, and none of its memory is used again.
        unsafe { rig.app.reset() }.unwrap();
        rig.tend(1.0);
        assert_eq!(rig.gpus.counts().exports, 0);
    }
    // These may have the addresses of what is dropped next.
    let fresh = [3, 3].map(|seed| rig.filled(Allocator::Device, seed, MIB));
    drop(leftovers);
    rig.copier = Copier::new(rig.gpus.clone());
    rig.forget(None);
    assert_eq!(rig.gpus.counts().imports, 0);
    assert!(fresh.iter().all(|buffer| rig.download(buffer.address(), MIB) == pattern(3, MIB)));
    // SAFETY: as above. The copier is dropped with its context gone.
    unsafe { rig.app.reset() }.unwrap();
}
