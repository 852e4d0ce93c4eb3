//! Imports from another GPU.

use nearwire_ipc::sim::{Call, PeerAccess};

use super::*;

#[test]
fn gpus_are_matched_by_uuid_and_proved_once() {
    let exporter = start(SimDriver::builder().visible(&[0, 1]));
    let importer = start(SimDriver::builder().visible(&[1, 0]));
    let source = exporter.filled(Allocator::Device, 7, 100);
    importer.import(&exporter, &source, importer.gpus.place(1).unwrap()).unwrap();
    assert_eq!(importer.sim.calls(Call::CanReach), 0, "it is the same GPU");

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
    assert_eq!(importer.sim.calls(Call::CanReach), 1);
}

#[test]
fn a_pair_that_does_not_work_is_refused_for_good() {
    let both = || SimDriver::builder().visible(&[1, 0]);
    for (builder, cause) in [
        (both().peer_access(PeerAccess::Absent), "no peer access"),
        (both().peer_access(PeerAccess::Broken), "pattern was lost"),
        (both().peer_access(PeerAccess::Hangs), "did not finish in time"),
        (SimDriver::builder().visible(&[1]), "cannot see"),
    ] {
        let (exporter, importer) = (start(SimDriver::builder()), start(builder));
        let place = importer.gpus.place(0).unwrap();
        let calls = [1, 2].map(|byte| {
            let source = exporter.filled(Allocator::Device, byte, 100);
            let refusal = importer.import(&exporter, &source, place).unwrap_err();
            assert!(refusal.is_about_pair() && refusal.to_string().contains(cause), "{refusal}");
            importer.sim.total_calls()
        });
        assert_eq!((calls[0], importer.sim.live().opens), (calls[1], 0));
    }
}

#[test]
fn only_a_lasting_failure_to_open_is_about_the_pair() {
    for (code, lasting) in [(801, true), (201, true), (2, false), (1, false)] {
        let [exporter, importer] = two();
        importer.sim.fail_once(Call::OpenLegacy, code);
        let source = exporter.filled(Allocator::Device, 1, 100);
        let refusal =
            importer.import(&exporter, &source, importer.gpus.place(0).unwrap()).unwrap_err();
        assert_eq!((refusal.code(), refusal.is_about_pair()), (Some(code), lasting));
    }
}
