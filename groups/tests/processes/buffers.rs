//! Collectives on buffers that alias, and on typed ones.

use half::{bf16, f16};
use nearwire::Result;
use nearwire_groups::protocol::element::{Brain, Half, Number};
use nearwire_groups::{Channel, Collective, Located, Op, Pattern, Type, part_ranges};

use crate::buf::Mem;
use crate::rig::{Gpu, KIB, PATIENCE};
use crate::station::each_way;
use crate::support::{pattern, ranks};
use crate::team::Team;

on_both_drivers!(a_target_may_start_where_its_source_does);

/// As MPI's calls do in place.
fn a_target_may_start_where_its_source_does(gpu: Gpu) {
    use Pattern::*;
    each_way(gpu, 3, |rig| {
        let (mut team, rank) = (Team::new(rig.open(&[])), rig.rank);
        let stream = rig.app.create_stream().unwrap();
        let channel = team.group.channel(&mut team.endpoint).unwrap();
        let mut run = |channel: Option<&Channel>, call| -> Result<()> {
            let Some(channel) = channel else { return team.run(call) };
            channel.enqueue(call, stream)?;
            channel.synchronize(stream, Some(PATIENCE))
        };
        let ways = [(Mem::Host, None), (Mem::Device, None), (Mem::Device, Some(&channel))];
        for ((mem, channel), len) in ways.into_iter().flat_map(|it| [(it, 21), (it, 90 * KIB)]) {
            let (buffer, terms) =
                (rig.alloc(mem, 3 * len), [0, 1, 2].map(|it| pattern(it, 3 * len)));
            let sum_of = |ranks: usize| -> Vec<_> {
                let sum = |at: usize| {
                    terms[..ranks].iter().fold(0, |sum, it: &Vec<u8>| it[at].wrapping_add(sum))
                };
                (0..3 * len).map(sum).collect()
            };
            let own = rank * len..(rank + 1) * len;
            let uneven = part_ranges::<u8>(&[5, 2 * len - 5, len]);
            let cases = [
                (Allreduce, None, sum_of(3)),
                (Scan, None, sum_of(rank + 1)),
                (ExclusiveScan, None, sum_of(rank.max(1))),
                (ReduceScatter, None, sum_of(3)[own.clone()].to_vec()),
                (ReduceScatter, Some(&uneven), sum_of(3)[uneven[rank].clone()].to_vec()),
                (Alltoall, None, terms.iter().flat_map(|it| &it[own.clone()]).copied().collect()),
                (Broadcast, None, terms[0].clone()),
            ];
            for (pattern, parts, mut wanted) in cases {
                buffer.all().blank();
                buffer.all().write(&terms[rank]);
                let target = buffer.part(0, wanted.len()).raw();
                let call = Collective::raw(pattern, Some(buffer.all().raw()), target);
                let call = parts.cloned().into_iter().fold(call, Collective::parts);
                run(channel, call.op(Op::Sum).element(Type::U8)).unwrap();
                wanted.extend(&terms[rank][wanted.len()..]);
                assert!(buffer.all().read() == wanted, "{pattern} of {len} in {mem:?}");
            }
        }
    });
}

#[test]
fn a_typed_buffer_gives_the_type() {
    ranks(3, |rank| {
        let (mut team, own) = (Team::new(rank.join()), rank.rank as i32);
        let mut least =
            [Located::new(f64::from(own % 2), 9 - own), Located::new(-f64::from(own), own)];
        team.run(Collective::allreduce(&mut least, Op::MinLocation)).unwrap();
        assert_eq!(least, [Located::new(0.0, 7), Located::new(-2.0, 2)]);
        let mut most = vec![Located::new(own % 2 - 1, own)];
        team.run(Collective::allreduce(&mut most, Op::MaxLocation)).unwrap();
        assert_eq!(most, [Located::new(0, 1)]);
        let mut count = rank.rank + 1;
        team.run(Collective::scan(&mut count, Op::Product)).unwrap();
        assert_eq!(count, [1, 2, 6][rank.rank]);
        let mut bits = [f16::from_f32(own as f32).to_bits()];
        team.run(Collective::allreduce(&mut bits, (Op::Average, Type::F16))).unwrap();
        assert_eq!(bits, [f16::ONE.to_bits()]);
    });
}

/// Widens every value. Narrows it, the tie between it and the next, and what is just beside both.
#[allow(unsafe_code, reason = "the library's 16-bit floats keep their bits to themselves")]
fn check_conversions<N: Number<Wide = f32>>(widen: fn(u16) -> f32, narrow: fn(f32) -> u16) {
    for bits in 0..=u16::MAX {
        // SAFETY: both have two bytes, and any bits are a value.
        let (wide, wanted) =
            (unsafe { std::mem::transmute_copy::<_, N>(&bits) }.widen(), widen(bits));
        assert!(
            wide.to_bits() == wanted.to_bits() || wide.is_nan() && wanted.is_nan(),
            "{bits:#x}"
        );
        let tie = wide + (wide - widen(bits.saturating_sub(1))) / 2.0;
        for value in
            [wide, tie, wide * 3.0].into_iter().flat_map(|it| [it.next_down(), it, it.next_up()])
        {
            // SAFETY: as above.
            let found: u16 = unsafe { std::mem::transmute_copy(&N::narrow(Op::Sum, value, 1)) };
            assert_eq!(found, narrow(if value.is_nan() { f32::NAN } else { value }), "{value:e}");
        }
    }
}

#[test]
fn short_floats_convert_as_in_the_crate_half() {
    check_conversions::<Half>(|it| f16::from_bits(it).into(), |it| f16::from_f32(it).to_bits());
    check_conversions::<Brain>(|it| bf16::from_bits(it).into(), |it| bf16::from_f32(it).to_bits());
}
