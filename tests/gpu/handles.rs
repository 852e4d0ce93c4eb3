//! What a handle names, and how often it is made and opened.

use std::task::Poll;

use nearwire::sim::{Call, SimDriver};
use nearwire::{Rung, from, to};
use nearwire_ipc::{Handle, ImportOptions};

use crate::buf::Mem;
use crate::rig::{Gpu, KIB, MIB, Rig, eventually, recv, send, simulate};
use crate::support::{assert_pattern, pattern};

fn a_slice_inside_an_allocation_is_the_one_that_arrives(gpu: Gpu) {
    const SLICE: usize = 70_001;
    gpu.ranks(2, |rig| {
        let mut endpoint = rig.open(&[]);
        for mem in Mem::EXPORTABLE {
            let buf = rig.alloc(mem, 4 * SLICE);
            (0..4).for_each(|at| buf.part(at * SLICE, SLICE).fill(at as u64));
            let status = rig.pass(&mut endpoint, buf.part([2 * SLICE, 5][rig.rank], SLICE), 9);
            assert_eq!(status.rung(), Rung::GpuIpc);
            assert_pattern(&buf.part(3 * SLICE, SLICE).read(), 3);
        }
    });
}

fn a_range_may_span_any_of_many_vmm_pieces(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let mut endpoint = rig.open(&[]);
        for (source, target) in [(Mem::Pieces, Mem::Pool), (Mem::Pool, Mem::Pieces)] {
            let buf = rig.ends(source, target, 19 * MIB);
            let ranges =
                [(0, 20), (0, 21), (19, 2), (20, 2 * MIB), (MIB, 4 * MIB), (7, 18 * MIB), (0, 21)];
            for (seed, (offset, len)) in (0..).zip(ranges) {
                let status = rig.pass(&mut endpoint, buf.part(offset, len), seed);
                assert_eq!(status.rung(), Rung::GpuIpc, "{source:?}, {len} at {offset}");
            }
        }
    });
}

fn no_handle_is_opened_for_a_message_that_does_not_use_it(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let mut endpoint = rig.open(&[]);
        for mem in Mem::EXPORTABLE {
            for (source, target) in [(mem, Mem::Host), (Mem::Host, mem)] {
                let buf = rig.ends(source, target, MIB);
                assert_eq!(rig.pass(&mut endpoint, buf.all(), 1).rung(), Rung::Staged);
                assert_eq!(rig.imports(), 0);
            }
        }
    });
}

fn endpoints_of_one_process_share_an_import(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let buf = rig.ends(Mem::Device, Mem::Pool, MIB);
        let [mut first, mut second] = [(); 2].map(|()| rig.open(&[]));
        for (seed, endpoint) in (0..).zip([&mut first, &mut second]) {
            assert_eq!(rig.pass(endpoint, buf.all(), seed).rung(), Rung::GpuIpc);
            assert_eq!(rig.imports(), rig.rank);
        }
        rig.meet();
        drop(first);
        let mut third = rig.open(&[]);
        for (seed, endpoint) in (2..).zip([&mut second, &mut third]) {
            assert_eq!(rig.pass(endpoint, buf.all(), seed).rung(), Rung::GpuIpc);
        }
    });
}

fn a_mapping_that_the_application_opened_stays_open(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let (gpus, buf) = (rig.app.gpus(), rig.ends(Mem::Device, Mem::Pool, 4 * MIB));
        let mut endpoint = rig.open(&[]);
        let own = (rig.rank == 1).then(|| {
            let (handle, place) = (Handle::decode(&rig.take("handle")), gpus.place(0).unwrap());
            let options = ImportOptions::default();
            match gpus.import(1, &handle.unwrap(), place, &options, &mut |_| Poll::Pending) {
                Poll::Ready(import) => import.unwrap(),
                Poll::Pending => panic!("a legacy handle needs no descriptor"),
            }
        });
        if rig.rank == 0 {
            let mut bytes = [0; Handle::MAX_BYTES];
            let buffer = gpus.classify(buf.all().address, 4 * MIB as u64).unwrap();
            let len = gpus.export(&buffer).unwrap().0.encode(&mut bytes);
            rig.post("handle", &bytes[..len]);
        }
        assert_eq!(rig.pass(&mut endpoint, buf.all(), 1).rung(), Rung::GpuIpc);
        drop(endpoint);
        eventually("the library closed its own", || rig.imports() == rig.rank);
        own.iter().for_each(|it| assert!(gpus.classify_device(it.address(), MIB as u64).is_ok()));
        rig.meet();
    });
}

/// Rank 0 sends one buffer to both others at once, many times.
fn fan_out(rig: &Rig) {
    let (mut endpoint, buf) = (rig.open(&[]), rig.ends(Mem::Device, Mem::Pool, 64 * KIB));
    for seed in 0..20 {
        if rig.rank != 0 {
            assert_eq!(recv(&mut endpoint, 0, buf.all(), seed).rung(), Rung::GpuIpc);
            continue;
        }
        buf.all().fill(seed);
        for mut request in [1, 2].map(|peer| endpoint.isend(buf.all().raw(), to(peer).tag(seed))) {
            assert_eq!(endpoint.wait(&mut request).unwrap().rung(), Rung::GpuIpc);
        }
    }
    let counts = match &rig.sim {
        Some(sim) => [Call::ExportLegacy, Call::OpenLegacy].map(|call| sim.calls(call)),
        None => [rig.app.gpus().counts().exports, rig.app.gpus().counts().opens],
    };
    assert_eq!(counts, if rig.rank == 0 { [1, 0] } else { [0, 1] });
    rig.meet();
}

fn an_allocation_is_exported_once_for_all_peers(gpu: Gpu) {
    gpu.ranks(3, fan_out);
}

#[test]
fn a_rocm_allocation_is_exported_once_for_all_peers() {
    simulate(3, |_| SimDriver::builder().rocm(), fan_out);
}

fn the_default_pool_goes_by_ipc_once_it_is_made_exportable(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let (mut endpoint, before) = (rig.open(&[]), rig.alloc(Mem::Pool, 9000));
        assert_eq!(rig.pass(&mut endpoint, before.all(), 1).rung(), Rung::Staged);
        if rig.rank == 0 {
            (0..2).for_each(|_| endpoint.make_pool_exportable(0).unwrap());
            assert!(endpoint.make_pool_exportable(99).unwrap_err().to_string().contains("99"));
        }
        let after = rig.alloc(Mem::Pool, 9000);
        assert_eq!(rig.pass(&mut endpoint, after.all(), 2).rung(), Rung::GpuIpc);
        let back = [recv, send][rig.rank](&mut endpoint, rig.other(), after.all(), 3);
        assert_eq!(back.rung(), Rung::GpuIpc);
        assert_eq!(rig.pass(&mut endpoint, before.all(), 4).rung(), Rung::Staged);
    });
}

fn the_librarys_device_memory_goes_by_ipc(gpu: Gpu) {
    const LEN: usize = 100_003;
    gpu.ranks(2, |rig| {
        let mut endpoint = rig.open(&[]);
        if rig.rank == 1 {
            endpoint.send(&pattern(5, LEN), to(0)).unwrap();
            let pool = rig.alloc(Mem::Pool, LEN);
            assert_eq!(recv(&mut endpoint, 0, pool.all(), 5).rung(), Rung::GpuIpc);
            eventually("the dropped buffer was closed", || rig.imports() == 0);
        } else {
            let mut memory = endpoint.alloc_device(0, LEN).unwrap();
            assert_eq!(memory.len(), LEN);
            endpoint.recv(&mut memory, from(1)).unwrap();
            assert_eq!(endpoint.send(&memory, to(1).tag(5)).unwrap().rung(), Rung::GpuIpc);
            assert!(endpoint.alloc_device(0, 0).unwrap().is_empty());
            assert!(endpoint.alloc_device(99, 1).unwrap_err().to_string().contains("99"));
        }
        rig.meet();
    });
}

on_both_drivers!(
    a_slice_inside_an_allocation_is_the_one_that_arrives,
    a_range_may_span_any_of_many_vmm_pieces,
    no_handle_is_opened_for_a_message_that_does_not_use_it,
    endpoints_of_one_process_share_an_import,
    a_mapping_that_the_application_opened_stays_open,
    an_allocation_is_exported_once_for_all_peers,
    the_default_pool_goes_by_ipc_once_it_is_made_exportable,
    the_librarys_device_memory_goes_by_ipc,
);
