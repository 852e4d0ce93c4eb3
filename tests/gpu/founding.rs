//! The five ways in which production MPI stacks have failed on GPU buffers.
#![allow(unsafe_code, reason = "writes managed memory from the host")]

use nearwire::sim::{Call, Live, SimDriver};
use nearwire::{Endpoint, Rung, Status, Why, from, to};

use crate::buf::{Mem, Part};
use crate::rig::{Gpu, KIB, MIB, Rig, simulate};
use crate::rules::Rules;
use crate::support::{Cast, pattern};

/// Sends to one rank while receiving from another, and returns both statuses.
fn shift(endpoint: &mut Endpoint, out: (Part, usize), into: (Part, usize)) -> [Status; 2] {
    into.0.blank();
    let mut receive = endpoint.irecv(into.0.raw(), from(into.1));
    [endpoint.send(&out.0.raw(), to(out.1)).unwrap(), endpoint.wait(&mut receive).unwrap()]
}

fn neighbours(rig: &Rig) -> (usize, usize) {
    ((rig.rank + 1) % rig.size, (rig.rank + rig.size - 1) % rig.size)
}

fn managed_buffers_are_swapped_without_a_legacy_handle(gpu: Gpu) {
    gpu.ranks(4, |rig| {
        let (mut endpoint, rules) = (rig.open(&[]), Rules::new(rig, &[]));
        let (right, left) = neighbours(rig);
        let [outs, intos] = [(); 2].map(|()| rig.alloc(Mem::Managed, MIB));
        for (len, by_kernel) in [8, 4000, MIB].into_iter().flat_map(|n| [(n, false), (n, true)]) {
            let (out, into) = (outs.part(0, len), intos.part(0, len));
            let bytes = |rank: usize| pattern((rank + len) as u64 * 2 + u64::from(by_kernel), len);
            // SAFETY: the CPU may write managed memory, and nothing else is using it.
            unsafe { (out.address as *mut u8).copy_from(bytes(rig.rank).as_ptr(), len) };
            let mut wanted = bytes(left);
            if by_kernel {
                rig.app.touch(out.address).unwrap();
                wanted[0] = wanted[0].wrapping_add(1);
            }
            let statuses = shift(&mut endpoint, (out, right), (into, left));
            assert_eq!(statuses.map(|it| it.rung()), [rules.message(outs.mem, intos.mem, len); 2]);
            into.check_bytes(&wanted);
        }
        assert_eq!(endpoint.counters().unwrap().refusals().len(), 0);
        if let Some(sim) = &rig.sim {
            // The only handle is that of the library's own bounce buffer.
            assert_eq!(sim.calls(Call::ExportLegacy), sim.live().allocations as u64);
        }
    });
}

fn a_message_over_the_ipc_limit_is_staged(gpu: Gpu) {
    gpu.cast(Cast::new(2).env("NEARWIRE_GPU_IPC_LIMIT", "1000"), |rank| {
        let rig = gpu.rig(rank);
        let (mut endpoint, buf) = (rig.open(&[]), rig.alloc(Mem::Device, 4000));
        for len in [4000, 944, 945, 1000, 1001] {
            let status = rig.pass(&mut endpoint, buf.part(0, len), len as u64);
            assert_eq!(status.rung(), if len <= 1000 { Rung::GpuIpc } else { Rung::Staged });
            let too_large = status.passed_over().any(|it| it == (Rung::GpuIpc, Why::TooLarge));
            assert_eq!(too_large, len > 1000);
        }
    });
}

fn device_buffers_need_no_flags(gpu: Gpu) {
    const WINDOW: usize = 64;
    gpu.ranks(2, |rig| {
        let (mut endpoint, buf) = (rig.open(&[]), rig.alloc(Mem::Device, WINDOW * (4 * MIB + 128)));
        for len in (0..=22).map(|power| 1 << power) {
            let parts: Vec<_> = (0..WINDOW).map(|at| buf.part(at * (len + 128), len)).collect();
            let seeds = (len * WINDOW) as u64..;
            for (seed, part) in seeds.clone().zip(&parts) {
                if rig.rank == 0 { part.fill(seed) } else { part.blank() }
            }
            let start = |part: &Part| match rig.rank {
                0 => endpoint.isend(part.raw(), to(1)),
                _ => endpoint.irecv(part.raw(), from(0)),
            };
            for mut request in parts.iter().map(start).collect::<Vec<_>>() {
                assert_eq!(endpoint.wait(&mut request).unwrap().rung(), Rung::GpuIpc);
            }
            if rig.rank == 1 {
                seeds.zip(&parts).for_each(|(seed, part)| part.check(seed));
            }
        }
    });
}

fn pool_buffers_pass_among_forty_ranks(gpu: Gpu) {
    const LEN: usize = 9000 * size_of::<f64>();
    gpu.ranks_alone(40, |rig| {
        let [out, into] = [(); 2].map(|()| rig.alloc(Mem::Pool, LEN));
        let rung = Rules::new(rig, &[]).message(Mem::Pool, Mem::Pool, LEN);
        let mut endpoint = rig.open(&[]);
        for distance in [1, 39, 7] {
            let (right, left) = ((rig.rank + distance) % 40, (rig.rank + 40 - distance) % 40);
            out.all().fill((rig.rank * 40 + right) as u64);
            for status in shift(&mut endpoint, (out.all(), right), (into.all(), left)) {
                assert_eq!(status.rung(), rung);
                assert!(status.passed_over().any(|it| it == (Rung::GpuIpc, Why::NotExportable)));
            }
            into.all().check((left * 40 + rig.rank) as u64);
        }
        let counters = endpoint.counters().unwrap();
        let refusal = counters.refusals().iter().find(|it| it.rung() == Rung::GpuIpc).unwrap();
        assert!(refusal.cause().to_string().contains("pool"), "{refusal}");
        endpoint.barrier().unwrap();
    });
}

#[test]
fn slices_of_a_pool_buffer_pass_among_four_gpus() {
    const INTS: usize = 307_000;
    simulate(
        4,
        |_| SimDriver::builder().gpus(4),
        |rig| {
            rig.app.select(rig.rank as u32).unwrap();
            let (mut endpoint, rules) = (rig.open(&[]), Rules::new(rig, &[]));
            let (buf, (right, left)) = (rig.alloc(Mem::Pool, 4 * INTS), neighbours(rig));
            let len = INTS - 128;
            for (at, (there, back)) in [(right, left), (left, right)].into_iter().enumerate() {
                let (out, into) = (buf.part(at * INTS, len), buf.part((at + 2) * INTS, len));
                out.fill((rig.rank * 2 + at) as u64);
                let rungs = shift(&mut endpoint, (out, there), (into, back)).map(|it| it.rung());
                assert_eq!(rungs, [rules.message(Mem::Pool, Mem::Pool, len); 2]);
                into.check((back * 2 + at) as u64);
            }
        },
    );
}

#[test]
fn rocm_buffers_move_silently_and_exit_is_clean_in_either_order() {
    for first in [0, 1] {
        let logs = Cast::new(2).run(|rank| {
            let rig = Rig::simulated(rank, SimDriver::builder().rocm());
            let (mut endpoint, buf) = (rig.open(&[]), rig.alloc(Mem::Device, 10_616_832));
            let stream = (0..32).map(|at| buf.part(at * KIB, MIB));
            for (seed, part) in (0..).zip([buf.all(); 2].into_iter().chain(stream)) {
                let status = rig.pass(&mut endpoint, part, seed);
                assert_eq!(status.rung(), Rung::GpuIpc);
                assert!(status.passed_over().any(|it| it == (Rung::KernelCopy, Why::GpuMemory)));
            }
            assert_eq!(endpoint.counters().unwrap().refused(), 0);
            rig.meet();
            if rig.rank != first {
                assert!(endpoint.recv(&mut [0_u8], from(first)).is_err());
            }
            drop((buf, endpoint));
            let sim = rig.sim.clone().unwrap();
            drop(rig);
            assert_eq!(sim.live(), Live::default());
        });
        logs.into_iter().for_each(|logs| assert_eq!(logs, ["", ""]));
    }
}

on_both_drivers!(
    managed_buffers_are_swapped_without_a_legacy_handle,
    a_message_over_the_ipc_limit_is_staged,
    device_buffers_need_no_flags,
    pool_buffers_pass_among_forty_ranks,
);
