//! Collectives in which the ranks disagree, or that one rank cannot make.
#![allow(unsafe_code, reason = "hands raw pointers to the library")]

use nearwire::ErrorKind::InvalidInput;
use nearwire::{Layout, RawBuffer};
use nearwire_groups::Pattern::*;
use nearwire_groups::{
    ChannelOptions, ChannelRung, Collective, Groups, Located, Op, Type, part_ranges,
};

use crate::buf::{BLANK, Buf, Mem};
use crate::rig::{Gpu, KIB, MIB, PATIENCE, Rig};
use crate::station::each_way;
use crate::support::ranks;
use crate::team::{Team, expect};

on_both_drivers!(
    in_blocking_calls,
    in_the_names_of_types,
    on_a_channel,
    in_types_on_a_channel,
    a_target_that_is_shorter_than_its_source
);

/// The call of the odd rank or of the two others, and what the error must say.
type Quarrel = (Collective<'static>, &'static [&'static str]);
const QUARRELS: usize = 8;

/// The buffers have three times `len`, a multiple of 8.
fn quarrel(number: usize, is_odd: bool, [source, target]: &[Buf; 2], len: usize) -> Quarrel {
    let call = |pattern, given, taken| {
        Collective::raw(pattern, Some(source.part(0, given).raw()), target.part(0, taken).raw())
    };
    let (odd, more) = (usize::from(is_odd), len + 8 * usize::from(is_odd));
    let allreduce = call(Allreduce, len, len).op(Op::Sum).element(Type::U8);
    const LENGTHS: &[&str] = &[" gives ", "which expects"];
    match number {
        0 if is_odd => (Collective::barrier(), &["allreduce (sum of u8)", "barrier"]),
        0 => (allreduce, &["allreduce (sum of u8)", "barrier"]),
        1 => (allreduce.op([Op::Sum, Op::Max][odd]), &["(sum of u8)", "(max of u8)"]),
        2 => (allreduce.element([Type::U8, Type::F32][odd]), &["(sum of u8)", "(sum of f32)"]),
        3 => (call(Broadcast, len, len).root(odd), &["(root 0)", "(root 1)"]),
        4 => (call(Allreduce, more, more).op(Op::Sum).element(Type::U8), LENGTHS),
        5 => (call(Broadcast, more, more), LENGTHS),
        6 => (
            call(Allgather, len, 3 * len).parts(part_ranges::<u8>(&[len - odd, len, len])),
            LENGTHS,
        ),
        _ => {
            let given = part_ranges::<u8>(&[len, len - 8 * odd, len]);
            (call(Alltoall, 3 * len, 3 * len).source_parts(given), LENGTHS)
        }
    }
}

fn in_blocking_calls(gpu: Gpu) {
    each_way(gpu, 3, |rig| {
        let (mut team, is_odd) = (Team::new(rig.open(&[])), rig.rank == 2);
        let mixed = if is_odd { Mem::Host } else { Mem::Device };
        for (mem, len) in [(Mem::Host, 16), (Mem::Host, 136 * KIB), (Mem::Device, 16)]
            .into_iter()
            .chain([Mem::Device, mixed].map(|mem| (mem, 136 * KIB)))
        {
            let buffers = [(); 2].map(|()| rig.alloc(mem, 3 * len));
            for number in 0..QUARRELS {
                buffers[1].all().blank();
                let (call, words) = quarrel(number, is_odd, &buffers, len);
                expect(team.run(call), InvalidInput, &[words, &["rank 2"]].concat());
                buffers[1].all().check_blank();
                team.check_sum(buffers[1].part(0, len));
            }
        }
    });
}

/// Gives a call no type, a number's, or one with a name.
fn typed<'a>(call: Collective<'a>, name: &str) -> Collective<'a> {
    match Type::ALL.iter().find(|it| it.name() == name) {
        Some(number) => call.element(*number),
        None if name.is_empty() => call,
        None => call.element_name(name),
    }
}

fn in_the_names_of_types(gpu: Gpu) {
    each_way(gpu, 3, |rig| {
        let mut team = Team::new(rig.open(&[]));
        let long = "a long name ".repeat(20);
        for (mem, len) in [(Mem::Host, 16), (Mem::Host, 136 * KIB), (Mem::Device, 16)] {
            let buffer = rig.alloc(mem, len);
            let mut broadcast = |names: [&str; 3]| {
                buffer.all().write(&vec![rig.rank as u8; len]);
                let call = Collective::raw(Broadcast, None, buffer.all().raw());
                let outcome = team.run(typed(call, names[rig.rank]));
                let held = if outcome.is_ok() { 0 } else { rig.rank as u8 };
                assert_eq!(buffer.all().read(), vec![held; len]);
                outcome
            };
            let words = ["rank 1 has called broadcast (days, root 0), but rank 2", &long];
            expect(broadcast(["", "days", &long]), InvalidInput, &words);
            expect(broadcast(["u8", "u8", "days"]), InvalidInput, &["(u8, root", "(days, root"]);
            broadcast(["days", "", "days"]).unwrap();
        }
    });
}

/// Enqueues on a new channel, which must fail on every rank.
fn fail_channel(rig: &Rig, team: &mut Team, rung: ChannelRung, (call, words): Quarrel) {
    let options = ChannelOptions::new().highest(rung).memory(16 * MIB);
    let channel = team.group.channel_with(team.endpoint.within(PATIENCE), &options).unwrap();
    let stream = rig.app.create_stream().unwrap();
    // A rank whose own messages agree may hear of it only in its next call.
    let _ = [call, Collective::barrier()].map(|call| channel.enqueue(call, stream));
    expect(channel.synchronize(stream, Some(PATIENCE)), InvalidInput, words);
    rig.app.synchronize(stream).unwrap();
}

fn on_a_channel(gpu: Gpu) {
    each_way(gpu, 3, |rig| {
        let mut team = Team::new(rig.open(&[]));
        let buffers = [(); 2].map(|()| rig.alloc(Mem::Device, 3 * KIB));
        buffers[0].all().write(&[7; 3 * KIB]);
        for rung in ChannelRung::ALL {
            for number in 0..QUARRELS {
                buffers[1].all().blank();
                fail_channel(rig, &mut team, rung, quarrel(number, rig.rank == 2, &buffers, KIB));
                // Bytes may have been copied, but none reduced.
                assert!(buffers[1].all().read().iter().all(|it| [BLANK, 7].contains(it)));
            }
        }
        team.check_sum(buffers[1].all());
    });
}

fn in_types_on_a_channel(gpu: Gpu) {
    each_way(gpu, 3, |rig| {
        let mut team = Team::new(rig.open(&[]));
        // One has a single piece, and the other several stripes.
        for len in [16, 136 * KIB] {
            let (buffer, stream) = (rig.alloc(Mem::Device, len), rig.app.create_stream().unwrap());
            let raw = |pattern| Collective::raw(pattern, None, buffer.all().raw());
            let broadcast = |names: [&str; 3]| typed(raw(Broadcast), names[rig.rank]);
            let max = raw(Allreduce).op(Op::Max).element(Type::U8);
            let quarrels: [Quarrel; 4] = [
                (broadcast(["", "u32", "f32"]), &["(u32, root 0)", "(f32, root 0)"]),
                (broadcast(["u8", "u8", "days"]), &["(u8, root 0)", "(a named type with the hash"]),
                (broadcast(["", "days", "hours"]), &["rank 1", "rank 2", "a named type with"]),
                (typed(max, ["", "", "bool"][rig.rank]), &["max of u8", "a named type held in u8"]),
            ];
            for quarrel in quarrels {
                fail_channel(rig, &mut team, ChannelRung::DeviceSlots, quarrel);
            }
            let channel = team.group.channel(team.endpoint.within(PATIENCE)).unwrap();
            for names in [["", "f32", "f32"], ["days", "", "days"], ["u8", "", ""]] {
                buffer.all().write(&vec![rig.rank as u8 + 1; len]);
                channel.enqueue(broadcast(names), stream).unwrap();
                channel.synchronize(stream, Some(PATIENCE)).unwrap();
                assert_eq!(buffer.all().read(), vec![1; len]);
            }
        }
    });
}

/// All ranks agree in it, and it is long enough to be sliced.
fn a_target_that_is_shorter_than_its_source(gpu: Gpu) {
    gpu.ranks(3, |rig| {
        let mut team = Team::new(rig.open(&[]));
        let [source, target] = [(); 2].map(|()| rig.alloc(Mem::Device, 300 * KIB));
        let call = || {
            Collective::raw(Allreduce, Some(source.all().raw()), target.part(0, 8).raw())
                .op(Op::Sum)
                .element(Type::U8)
        };
        let words = &["gives 300 KiB", "expects 8 bytes"];
        target.all().blank();
        expect(team.run(call()), InvalidInput, words);
        fail_channel(rig, &mut team, ChannelRung::DeviceSlots, (call(), words));
        target.all().check_blank();
    });
}

#[test]
fn a_refusal_reaches_every_rank() {
    ranks(3, |rank| {
        let (mut team, mut bytes, other) = (Team::new(rank.join()), [0_u8; 48], [0_u8; 48]);
        let (mut floats, mut located) = ([0.0_f32], [Located::new(0.0_f32, 0)]);
        let (start, repeated) = (bytes.as_mut_ptr(), Layout::strided(8, &[4], &[0]).unwrap());
        // SAFETY: the bytes outlive every call.
        let raw = |pattern, len| unsafe {
            Collective::raw(pattern, None, RawBuffer::new(start.cast(), len).host())
        };
        // SAFETY: as above.
        let repeated = unsafe { RawBuffer::with_layout(start.cast(), &repeated).host() };
        let summed = |pattern, len| raw(pattern, len).op(Op::Sum).element(Type::U32);
        let (even, reversed) =
            (Layout::strided(4, &[3], &[8]).unwrap(), Layout::of::<u32>(5, &[6], &[-1]).unwrap());
        // SAFETY: as above.
        let [even, reversed] =
            [&even, &reversed].map(|it| unsafe { RawBuffer::with_layout(start.cast(), it).host() });
        // SAFETY: as above.
        let flat = |at, len| unsafe { RawBuffer::new(start.wrapping_add(at).cast(), len).host() };
        let pair = |pattern, source, target| {
            Collective::raw(pattern, Some(source), target).op(Op::Sum).element(Type::U32)
        };
        // The first is remembered, and has the lengths of one that is refused.
        team.run(pair(Allreduce, flat(0, 24), flat(24, 24))).unwrap();
        let calls = [
            (pair(Allreduce, flat(0, 24), flat(4, 24)), "overlap, but are not the same elements"),
            (pair(Allreduce, flat(0, 24), reversed), "overlap, but are not the same elements"),
            (pair(Scan, even, flat(0, 12)), "overlap, but are not the same elements"),
            (pair(Allgather, flat(0, 4), even), "overlap, but not in just this rank's part"),
            (
                pair(Alltoall, flat(0, 12), flat(0, 12)).parts(vec![8..12, 4..8, 0..4]),
                "have different parts",
            ),
            (raw(Broadcast, 8).root(3), "there is no rank 3 in a group of 3"),
            (raw(Gather, 8).root(usize::MAX), "to be its root"),
            (raw(Allreduce, 8).op(Op::Sum), "it needs an operation and a type"),
            (raw(Scan, 8).op(Op::Xor).element(Type::F32), "xor is not defined for f32"),
            (summed(Allreduce, 7), "7 bytes are no whole number of elements of 4 bytes"),
            (summed(Allreduce, 7).from(&other), "7 bytes are no whole number"),
            (summed(ReduceScatter, 16), "16 bytes make no 3 equal parts"),
            (
                summed(ReduceScatter, 48).parts(part_ranges::<u8>(&[4, 5, 4])),
                "5 bytes are no whole",
            ),
            (summed(ReduceScatter, 48).parts(vec![0..8, 4..12, 16..20]), "ranks 0 and 1 overlap"),
            (raw(Allgather, 8), "8 bytes make no 3 equal parts"),
            (raw(Allgather, 8).parts(vec![0..4, 4..8]), "it gives 2 parts for 3 ranks"),
            (raw(Allgather, 8).parts(part_ranges::<u8>(&[1, 1, 7])), "rank 2, 2..9, is not within"),
            (raw(Allgather, 8).parts(part_ranges::<u64>(&[1, usize::MAX, 1])), "is not within"),
            (raw(Alltoall, 8).parts(vec![4..8, 0..0, 0..5]), "ranks 2 and 0 overlap"),
            (raw(Broadcast, 3).parts(part_ranges::<u8>(&[1; 3])), "no use for the parts"),
            (raw(Alltoall, 3).source_parts(part_ranges::<u8>(&[1; 3])), "no use for the parts"),
            (Collective::raw(Broadcast, None, repeated), "overlaps itself"),
            (Collective::allreduce(&mut floats, Op::MinLocation), "take Located elements"),
            (Collective::allreduce(&mut located, Op::Sum), "take Located elements"),
            (Collective::invalid(&"é".repeat(5000)), "éé"),
        ];
        for (call, words) in calls {
            if rank.rank == 1 {
                expect(team.run(call), InvalidInput, &[words]);
            } else {
                let why = expect(team.run(Collective::barrier()), InvalidInput, &["rank 1", words]);
                assert_eq!(why.peer(), Some(1));
            }
            team.run(Collective::barrier()).unwrap();
        }
    });
}

#[test]
fn a_copy_needs_no_type_but_those_given_must_agree() {
    ranks(3, |rank| {
        let (mut team, mut value) = (Team::new(rank.join()), [rank.rank as u32 + 5]);
        let mut broadcast = |types: [Option<Type>; 3]| {
            let call = Collective::broadcast(&mut value, 0);
            team.run(types[rank.rank].into_iter().fold(call, Collective::element))
        };
        let outcome = broadcast([None, Some(Type::U32), Some(Type::F32)]);
        expect(
            outcome,
            InvalidInput,
            &["rank 1 has called broadcast (u32", "rank 2 broadcast (f32"],
        );
        broadcast([None, Some(Type::U32), Some(Type::U32)]).unwrap();
        assert_eq!(value, [5]);
    });
}
