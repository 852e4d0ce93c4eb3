//! Opening another process's memory.

use nearwire_ipc::{Extent, Handle, Hold, ImportOptions, Side};
use nearwire_testbed::app::Allocator;

use crate::rig::{MIB, Rig, pattern};

pub fn an_interior_range_is_pulled_and_pushed(rig: &mut Rig) {
    const LEN: u64 = 70_001;
    let peer = rig.peer();
    rig.filled(Allocator::Device, 0, 1);
    rig.copier.warm_up();
    for allocator in rig.exportable() {
        let third = peer.filled(allocator, 1, 4 * LEN) + 2 * LEN;
        let (import, kernels) = (peer.import(rig, third, LEN), rig.copier.routes().kernel);
        let (remote, opens) = (Side::Device(import.address()), rig.gpus.counts().opens);
        let [sink, source] = [2, 3].map(|seed| rig.filled(Allocator::Device, seed, LEN));
        rig.copy(&[(Side::of(&sink, 0), remote, LEN)]);
        assert!(rig.read(&sink) == pattern(1, 3 * LEN)[2 * LEN as usize..], "{allocator}");
        rig.copy(&[(remote, Side::of(&source, 0), LEN)]);
        assert!(peer.holds(third, 3, LEN), "{allocator}");
        assert_eq!(
            rig.copier.routes().kernel - kernels,
            if rig.is_cuda() { 2 } else { 0 },
            "{allocator}"
        );

        assert_eq!(peer.import(rig, third - LEN, 1).address(), import.address() - LEN);
        assert_eq!(rig.gpus.counts().opens, opens, "{allocator} was opened twice");
        if allocator == Allocator::Device {
            assert!(peer.export_bytes(third, LEN).len() <= 136);
        }
    }
    rig.forget(None);
    assert_eq!((rig.gpus.counts().imports, rig.gpus.counts().imported_bytes), (0, 0));
}

pub fn a_range_may_span_many_pieces(rig: &mut Rig) {
    if !rig.app.supports(Allocator::Vmm) {
        // HIP's pieces cannot be exported.
        let pieces = rig.app.alloc_pieces(4 * MIB, 2 * MIB);
        assert_eq!(pieces.is_ok(), rig.app.supports(Allocator::VmmPrivate));
        let whole = pieces.map(|start| rig.gpus.classify(start, 4 * MIB).unwrap());
        return assert!(whole.and_then(|whole| rig.gpus.export(&whole)).is_err());
    }
    let peer = rig.peer();
    let (base, whole) = (peer.filled_pieces(2 * MIB, 1, 22 * MIB), pattern(1, 22 * MIB));
    let sink =
        rig.gpus.classify(rig.app.alloc_pieces(22 * MIB, 2 * MIB).unwrap(), 22 * MIB).unwrap();
    rig.copier.warm_up();
    for (offset, len) in
        [(2 * MIB - 16, 33), (3 * MIB, 3 * MIB), (MIB + 1, 20 * MIB), (21 * MIB, MIB)]
    {
        let import = peer.import(rig, base + offset, len);
        rig.copy(&[(Side::of(&sink, offset), Side::Device(import.address()), len)]);
        assert!(
            rig.download(sink.address() + offset, len) == whole[offset as usize..][..len as usize]
        );
    }
    assert_eq!(rig.copier.routes().kernel, 3, "the kernel crosses pieces");
    peer.free(base);
    rig.forget(Some(base));
    assert_eq!(rig.gpus.counts().imports, 0);
}

pub fn small_neighbours_are_opened_and_closed_apart(rig: &mut Rig) {
    let peer = rig.peer();
    for allocator in rig.exportable() {
        let addresses = [0, 1, 2].map(|seed| peer.filled(allocator, seed, 1000));
        for (seed, address) in (0..).zip(addresses) {
            let import = peer.import(rig, address, 1000);
            assert_eq!(rig.download(import.address(), 1000), pattern(seed, 1000), "{allocator}");
        }
        peer.free(addresses[0]);
        rig.forget(Some(addresses[0]));
        let import = peer.import(rig, addresses[2], 1000);
        assert_eq!(rig.download(import.address(), 1000), pattern(2, 1000), "{allocator}");
    }
}

pub fn a_handle_that_lies_is_refused(rig: &mut Rig) {
    let peer = rig.peer();
    let options = ImportOptions { cache: false, ..ImportOptions::default() };
    for allocator in rig.exportable() {
        let mut bytes = peer.export_bytes(peer.filled(allocator, 1, 2 * MIB), 2 * MIB);
        // The lengths of the allocation and of the range.
        for at in [33, 49] {
            bytes[at..at + 8].copy_from_slice(&(64 * MIB).to_le_bytes());
        }
        if allocator == Allocator::Vmm {
            // That of its one piece, in pages and seven bits at a time.
            bytes.splice(bytes.len() - 2.., [0x80, 0x80, 1]);
        }
        let refusal =
            peer.import_with(rig, &Handle::decode(&bytes).unwrap(), &options).unwrap_err();
        assert!(!refusal.is_sticky() && refusal.extent() != Extent::Pair, "{allocator}: {refusal}");
        assert_eq!(rig.gpus.counts().imports, 0, "{allocator}");
    }
    let mut bytes = peer.export_bytes(peer.filled(Allocator::Device, 1, MIB), MIB);
    bytes[57..].fill(0);
    let refusal = peer.import_with(rig, &Handle::decode(&bytes).unwrap(), &options).unwrap_err();
    assert!(refusal.call().is_some_and(|call| call.ends_with("IpcOpenMemHandle")), "{refusal}");
}

pub fn descriptors_are_served_only_while_an_operation_holds_the_buffer(rig: &mut Rig) {
    assert!(rig.gpus.descriptor(12_345).is_err());
    let peer = rig.peer();
    for allocator in
        rig.exportable().into_iter().filter(|allocator| *allocator != Allocator::Device)
    {
        let address = peer.filled(allocator, 1, MIB);
        let handle = peer.export(address, MIB);
        peer.let_go();
        let refusal = peer.import_with(rig, &handle, &ImportOptions::default()).unwrap_err();
        assert!(refusal.to_string().contains(Hold::MISSING), "{allocator}: {refusal}");
    }
    assert_eq!(rig.gpus.counts().opens, 0);
}
