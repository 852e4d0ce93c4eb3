//! Imports from another GPU.

use nearwire_testbed::sim::{Call, PeerAccess};

use super::*;

#[test]
fn gpus_are_matched_by_uuid_and_proved_once() {
    let exporter = start(SimDriver::builder().visible(&[0, 1]));
    let importer = start(SimDriver::builder().visible(&[1, 0]));
    let source = exporter.filled(Allocator::Device, 7, 100);
    importer.import(&exporter, &source, importer.gpus.place(1).unwrap()).unwrap();
    assert_eq!(importer.sim.live().allocations, 0, "it is the same GPU");

    let mut copier = Copier::new(importer.gpus.clone());
    for allocator in [Allocator::Device, Allocator::ExportablePool, Allocator::Vmm] {
        let (source, sink) =
            (exporter.filled(allocator, 7, 100), importer.filled(allocator, 0, 100));
        let place = sink.place().unwrap();
        assert_eq!(place.gpu(), SimDriver::gpu_id(1));
        let import = importer.import(&exporter, &source, place).unwrap();
        push(&mut copier, place, device(sink.address()), device(import.address()), 100, 1);
        finish(&mut copier, 1).unwrap();
        assert!(importer.holds(sink.address(), 7, 100), "{allocator}");
    }
    assert_eq!(importer.sim.calls(Call::OpenLegacy), 3, "two buffers and one pattern");
}

#[test]
fn a_pair_that_does_not_work_is_refused_for_good() {
    let both = || SimDriver::builder().visible(&[1, 0]);
    for (builder, cause) in [
        (both().peer_access(PeerAccess::Absent), "no peer access"),
        (both().peer_access(PeerAccess::Broken), "pattern was lost"),
    ] {
        let (exporter, importer) = (start(SimDriver::builder()), start(builder));
        let place = importer.gpus.place(0).unwrap();
        for byte in [1, 2] {
            let source = exporter.filled(Allocator::Device, byte, 100);
            let refusal = importer.import(&exporter, &source, place).unwrap_err();
            assert!(
                refusal.extent() == Extent::Pair && refusal.to_string().contains(cause),
                "{refusal}"
            );
        }
        assert!(importer.sim.calls(Call::Copy) <= 7, "the pair was tried twice");
        importer.gpus.close_imports();
        assert_eq!(importer.sim.live().opens, 0);
    }
}

#[test]
fn a_slow_proof_condemns_nothing() {
    let exporter = start(SimDriver::builder());
    let importer = start(SimDriver::builder().visible(&[1]).peer_access(PeerAccess::Hangs));
    let (source, place) =
        (exporter.filled(Allocator::Device, 7, 100), importer.gpus.place(0).unwrap());
    for _ in 0..2 {
        let refusal = importer.import(&exporter, &source, place).unwrap_err();
        assert!(refusal.extent() == Extent::Moment, "{refusal}");
    }
    importer.sim.set_peer_access(PeerAccess::Works);
    let import = (0..20).find_map(|_| importer.import(&exporter, &source, place).ok());
    assert!(importer.holds(import.unwrap().address(), 7, 100));
}

#[test]
fn only_a_lasting_failure_to_open_is_about_the_pair() {
    for (code, lasting) in [(801, true), (201, true), (2, false), (1, false), (17, false)] {
        let [exporter, importer] = two();
        importer.sim.fail_once(Call::OpenLegacy, code);
        let source = exporter.filled(Allocator::Device, 1, 100);
        let refusal =
            importer.import(&exporter, &source, importer.gpus.place(0).unwrap()).unwrap_err();
        assert_eq!((refusal.code(), refusal.extent() == Extent::Pair), (Some(code), lasting));
    }
}
