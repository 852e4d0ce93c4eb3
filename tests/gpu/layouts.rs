//! Random pairs of layouts, kinds and rungs. `LAYOUT_CASES` sets how many each sweep has.
#![allow(unsafe_code, reason = "hands raw pointers to the library")]

use std::collections::HashSet;

use nearwire::link::{Access, Event, Key};
use nearwire::sim::{Call, SimDriver};
use nearwire::{ErrorKind, Layout, RawBuffer, Rung, Why, from, to};

use crate::buf::{Buf, Mem};
use crate::put_get::{hear, next, tell, transfer};
use crate::rig::{Gpu, KIB, MIB, Rig, Settings, simulate};
use crate::rules::{LOW_LIMITS, Rules};
use crate::support::pattern;
use crate::views::{Dice, ROOM, View};

/// A buffer of each kind for sources, and one for targets. Host memory comes up most often.
fn buffers(rig: &Rig) -> [Vec<Buf>; 2] {
    let kinds =
        Mem::ALL.into_iter().chain([Mem::Device, Mem::Host, Mem::Host, Mem::Heap, Mem::Heap]);
    [(); 2].map(|()| kinds.clone().map(|mem| rig.alloc(mem, ROOM)).collect())
}

/// A source and a target, and the seed of their bytes.
fn cases(bufs: &[Vec<Buf>; 2], sweep: u64) -> impl Iterator<Item = (u64, [(&Buf, View); 2])> {
    let count = std::env::var("LAYOUT_CASES").map_or(300, |it| it.parse().unwrap());
    (sweep << 32..).take(count).map(|seed| {
        let dice = &mut Dice::new(seed);
        let len = dice.pick(&[7, 200, 3000, 12 * KIB, 48 * KIB, 96 * KIB, 96 * KIB, 700 * KIB]);
        let mut end = |end: usize| {
            (&bufs[end][dice.below(bufs[end].len())], View::random(dice, len, end == 0))
        };
        (seed, [end(0), end(1)])
    })
}

/// Rank 0 sends to the last rank, which may be itself. Returns the rungs that were taken.
fn sweep_messages(
    rig: &Rig,
    bufs: &[Vec<Buf>; 2],
    settings: Settings,
    sweep: u64,
) -> HashSet<Rung> {
    let (mut endpoint, rules) = (rig.open(settings), Rules::new(rig, settings));
    let (last, mut rungs) = (rig.size - 1, HashSet::new());
    for (seed, [(source, out), (target, into)]) in cases(bufs, sweep) {
        let sides = [out.side(source.mem), into.side(target.mem)];
        let wanted = rules.message_between(sides, out.len, into.len);
        let case = format!("{seed:#x}: {sides:?}, {:?} to {:?}", out.layout, into.layout);
        // Every other receive is posted before its message is sent.
        let (mut send, mut receive) = (None, None);
        for sends in [seed % 2 == 0, seed % 2 == 1] {
            if sends && rig.rank == 0 {
                out.fill(source, seed);
                send = Some(endpoint.isend(out.raw(source), to(last)));
            } else if !sends && rig.rank == last {
                into.blank(target);
                receive = Some(endpoint.irecv(into.raw(target), from(0)));
            }
            endpoint.barrier().unwrap();
        }
        if let Some(mut receive) = receive {
            let result = endpoint.wait(&mut receive);
            let kind = result.as_ref().err().map(|why| why.kind());
            assert_eq!(
                kind,
                (into.len < out.len).then_some(ErrorKind::Truncated),
                "{result:?} {case}"
            );
            let status = result.unwrap_or_else(|why| why.status().unwrap());
            assert_eq!((status.len(), status.rung()), (out.len, wanted), "{case}");
            into.check(target, 0, &out.message(seed));
        }
        if let Some(mut send) = send {
            assert_eq!(endpoint.wait(&mut send).unwrap().rung(), wanted, "{case}");
        }
        rungs.insert(wanted);
    }
    endpoint.barrier().unwrap();
    rungs
}

/// Rank 0 exposes one end, and the last rank puts or gets what fits from a random offset.
fn sweep_puts_and_gets(rig: &Rig, bufs: &[Vec<Buf>; 2], settings: Settings, sweep: u64) {
    let (mut link, rules) =
        (rig.together(settings).open_link().unwrap(), Rules::new(rig, settings));
    let (owns, actor) = (rig.rank == 0, rig.size - 1);
    for (seed, ends) in cases(bufs, sweep) {
        let ([(source, out), (target, into)], put) = (&ends, seed % 2 == 1);
        let ((far, theirs), (near, ours)) = (&ends[usize::from(put)], &ends[usize::from(!put)]);
        let offset = Dice::new(!seed).pick(&[0, 1, 16, theirs.len / 3]).min(theirs.len - 1);
        let len = ours.len.min(theirs.len - offset);
        let (sends, receives) = if put { (actor, 0) } else { (0, actor) };
        (rig.rank == sends).then(|| out.fill(source, seed));
        (rig.rank == receives).then(|| into.blank(target));
        let access = if put { Access::ReadWrite } else { Access::Read };
        let exposure = owns.then(|| link.expose(theirs.raw(far), access, 9).unwrap());
        exposure.iter().for_each(|it| tell(&mut link, actor, &it.key().to_bytes()));
        if rig.rank == actor {
            let key = Key::from_bytes(&hear(&mut link)).unwrap();
            let rung =
                transfer(&mut link, &key, offset, ours.raw(near).slice(0..len).unwrap(), put);
            let sides = [out.side(source.mem), into.side(target.mem)];
            assert_eq!(rung, rules.transfer_between(sides, len), "{seed:#x}: {sides:?}");
            tell(&mut link, 0, &[]);
        }
        if let Some(exposure) = exposure {
            hear(&mut link);
            link.withdraw(exposure).unwrap();
            assert!(matches!(next(&mut link), Event::Withdrawn { context: 9, .. }));
        }
        if rig.rank == receives {
            let (read, written) = if put { (0, offset) } else { (offset, 0) };
            into.check(target, written, &out.message(seed)[read..read + len]);
        }
    }
    rig.meet();
}

fn with_rungs(rungs: &str) -> Vec<(&str, &str)> {
    [&LOW_LIMITS[..], &[("rungs", rungs)]].concat()
}

fn random_messages_between_processes(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let bufs = buffers(rig);
        let mut rungs = sweep_messages(rig, &bufs, &[], 1);
        rungs.extend(sweep_messages(rig, &bufs, &with_rungs("all"), 2));
        sweep_messages(rig, &bufs, &with_rungs("-gpu-ipc,-shared-heap,-inline"), 3);
        for rung in [Rung::Inline, Rung::SharedHeap, Rung::GpuIpc, Rung::GpuBounce, Rung::Staged] {
            assert!(rungs.contains(&rung), "no case took {rung}");
        }
    });
}

fn random_puts_and_gets(gpu: Gpu) {
    gpu.ranks(2, |rig| sweep_puts_and_gets(rig, &buffers(rig), &with_rungs("all"), 4));
}

fn random_layouts_within_one_process(gpu: Gpu) {
    gpu.ranks(1, |rig| {
        let bufs = buffers(rig);
        assert!(sweep_messages(rig, &bufs, &with_rungs("all"), 5).contains(&Rung::Local));
        sweep_puts_and_gets(rig, &bufs, &with_rungs("all"), 6);
    });
}

/// A process that has said "ready" loads no kernel.
fn with_no_kernel_2d_copies_serve(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        rig.app.gpus().expect_spinning();
        let mut endpoint = rig.open(&[]);
        let faces = || {
            let reversed = View::grid(8, &[50], &[-24]);
            [
                View::grid(8, &[50], &[64]),
                View::grid(4, &[10, 10], &[4, -80]),
                reversed,
                View::grid(400, &[], &[]),
            ]
        };
        for (source, target) in Mem::pairs() {
            let buf = rig.ends(source, target, 4 * KIB);
            for (seed, (out, into)) in (0..).zip(faces().iter().zip(faces().iter().cycle().skip(1)))
            {
                pass(rig, &mut endpoint, &buf, [out, into], seed);
            }
        }
        assert!(rig.sim.as_ref().is_none_or(|sim| sim.calls(Call::Launch) == 0));
    });
}

/// Sends a checked message from rank 0 to rank 1.
fn pass(
    rig: &Rig,
    endpoint: &mut nearwire::Endpoint,
    buf: &Buf,
    [out, into]: [&View; 2],
    seed: u64,
) -> nearwire::Status {
    if rig.rank == 0 {
        out.fill(buf, seed);
        return endpoint.send(&out.raw(buf), to(1)).unwrap();
    }
    into.blank(buf);
    let status = endpoint.recv(&mut into.raw(buf), from(0)).unwrap();
    into.check(buf, 0, &out.message(seed));
    status
}

fn long_rows_take_one_copy_and_short_ones_say_why_not(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let (mut endpoint, rules) = (rig.open(&[]), Rules::new(rig, &[]));
        let buf = rig.alloc(Mem::Host, 6 * MIB);
        // More rows than one system call takes.
        let rows =
            [View::grid(16 * KIB, &[300], &[17 << 10]), View::grid(24 * KIB, &[200], &[-25 << 10])];
        let wanted = rules.transfer(Mem::Host, Mem::Host, MIB);
        assert_eq!(pass(rig, &mut endpoint, &buf, [&rows[0], &rows[1]], 1).rung(), wanted);
        let column = View::grid(8, &[64 * KIB], &[64]);
        let status = pass(rig, &mut endpoint, &buf, [&column; 2], 2);
        assert!(
            status.passed_over().any(|it| it == (Rung::KernelCopy, Why::Scattered)),
            "{status:?}"
        );
    });
}

fn a_long_list_on_a_gpu_is_too_scattered_and_not_refused(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let (mut endpoint, buf) = (rig.open(&[]), rig.ends(Mem::Device, Mem::Managed, 4 * KIB));
        let pieces: Vec<_> = (0..17).map(|index| (64 * index, 8)).collect();
        let (list, whole) = (View::list(&pieces), View::grid(17 * 8, &[], &[]));
        let status = pass(rig, &mut endpoint, &buf, [&list, &whole], 1);
        assert!(status.passed_over().any(|it| it == (Rung::GpuIpc, Why::Scattered)), "{status:?}");
    });
}

fn a_list_may_mix_allocations_and_kinds(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let mut endpoint = rig.open(&LOW_LIMITS);
        let kinds = [Mem::Host, Mem::Device, Mem::Pinned, Mem::Pool, Mem::Managed, Mem::Device];
        for (seed, (len, other)) in
            (0..).zip([10, 9 * KIB].into_iter().flat_map(|len| Mem::ALL.map(|mem| (len, mem))))
        {
            let (bufs, whole) = (kinds.map(|mem| rig.alloc(mem, len)), rig.alloc(other, 6 * len));
            let layout =
                Layout::pieces(bufs.iter().map(|it| (it.all().address as isize, len))).unwrap();
            // SAFETY: the buffers and the layout outlive the operations.
            let mut list = unsafe { RawBuffer::with_layout(std::ptr::null(), &layout) };
            let bytes = pattern(seed, 6 * len);
            if rig.rank == 0 {
                bufs.iter().zip(bytes.chunks(len)).for_each(|(buf, bytes)| buf.all().write(bytes));
                endpoint.send(&list, to(1)).unwrap();
                bufs.iter().for_each(|buf| buf.all().blank());
                endpoint.recv(&mut list, from(1)).unwrap();
                bufs.iter()
                    .zip(bytes.chunks(len))
                    .for_each(|(buf, bytes)| buf.all().check_bytes(bytes));
            } else {
                whole.all().blank();
                endpoint.recv(&mut whole.all().raw(), from(0)).unwrap();
                whole.all().check(seed);
                endpoint.send(&whole.all().raw(), to(0)).unwrap();
            }
        }
    });
}

on_both_drivers!(
    random_messages_between_processes,
    random_puts_and_gets,
    random_layouts_within_one_process,
    with_no_kernel_2d_copies_serve,
    long_rows_take_one_copy_and_short_ones_say_why_not,
    a_long_list_on_a_gpu_is_too_scattered_and_not_refused,
    a_list_may_mix_allocations_and_kinds,
);

#[test]
fn random_messages_under_mps() {
    simulate(
        2,
        |_| SimDriver::builder().mps(),
        |rig| _ = sweep_messages(rig, &buffers(rig), &with_rungs("all"), 7),
    );
}

#[test]
fn a_face_takes_one_launch_and_a_launch_that_fails_costs_nothing_else() {
    Gpu::Simulated.ranks(2, |rig| {
        let (mut endpoint, buf) = (rig.open(&[]), rig.alloc(Mem::Device, MIB));
        let faces = [View::grid(4, &[9, 9], &[62 * 62 * 4, 62 * 4]), View::grid(36, &[9], &[-248])];
        let count = |call| {
            rig.gather(&rig.sim().calls(call).to_string())
                .iter()
                .map(|it| it.parse::<u64>().unwrap())
                .sum::<u64>()
        };
        for (seed, calls) in [(1, [1, 0]), (2, [2, 0])] {
            assert_eq!(
                pass(rig, &mut endpoint, &buf, [&faces[0], &faces[1]], seed).rung(),
                Rung::GpuIpc
            );
            assert_eq!([count(Call::Launch), count(Call::CopyRows)], calls);
        }
        for (seed, call) in [(3, Call::Launch), (4, Call::CopyRows)] {
            rig.sim().fail_always(call, 1);
            assert_eq!(
                pass(rig, &mut endpoint, &buf, [&faces[0], &faces[1]], seed).rung(),
                Rung::GpuIpc
            );
        }
    });
}
