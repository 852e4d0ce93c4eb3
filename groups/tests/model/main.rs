//! A model of channels, which runs the shipped protocol and planner. See docs/verification.md.
//!
//! `MODEL_LONG=1` adds larger cases. `--nocapture` shows the counts.

#[allow(dead_code, reason = "the library uses the rest")]
#[path = "../../src/channel/area.rs"]
mod area;
mod case;
mod memory;
mod mutants;
mod orders;
#[allow(dead_code, reason = "the model has no reductions")]
#[path = "../../src/channel/planning.rs"]
mod planning;
mod properties;
mod replay;
mod search;
mod world;

use nearwire_groups::protocol;

use case::Event::{Abort, Close, Death, DeathInAbort};
use case::{Case, Event, Grain, Message, SLOT, message};
use mutants::{Mutant, Word};
use protocol::words::{LABEL_BITS, SLOTS};

const EVENTS: &[Event] = &[Death, Abort, DeathInAbort, Close];
/// It has a piece in each stripe.
const SPLIT: u64 = 2 * SLOT;
/// It goes round the ring in each.
const LAPPING: u64 = (SLOTS + 1) * SPLIT;
/// The next piece but one starts a lap, whose number wraps round in a mark.
const WRAPPING: u64 = (SLOTS << (64 - LABEL_BITS)) - SLOTS - 1;

fn is_long() -> bool {
    std::env::var_os("MODEL_LONG").is_some()
}

fn check(name: &str, cases: impl IntoIterator<Item = Case>) {
    let (mut count, mut states) = (0, 0);
    for case in cases {
        states += search::exhaust(&case).unwrap_or_else(|why| panic!("{why}\n{case:?}"));
        count += 1;
    }
    println!("{name}: {count} cases, {states} states");
}

fn case(messages: &[Message]) -> Case {
    Case { messages: messages.to_vec(), has_bells: true, ..Case::default() }
}

fn with_and_without_bells(case: Case) -> [Case; 2] {
    [true, false].map(|has_bells| Case { has_bells, ..case.clone() })
}

fn one_way() -> Case {
    case(&[message(0, 1, 8)])
}

fn both_ways() -> Case {
    case(&[message(0, 1, 8), message(1, 0, 8)])
}

fn mismatch(lens: [u64; 2]) -> Case {
    case(&[Message { lens, ..message(0, 1, 0) }])
}

/// Rank 1 finds a mismatch, while rank 0 waits for its answer.
fn unanswered() -> Case {
    let answer = Message { calls: [None, Some(0)], ..message(1, 0, 8) };
    case(&[mismatch([8, 4]).messages[0], answer])
}

/// The sender has filled its ring and sends once more. The receiver takes one message.
fn full_ring() -> Case {
    let sent_in = |call| Message { calls: [Some(call), None], ..message(0, 1, 8) };
    let mut messages = vec![message(0, 1, 8)];
    messages.extend((1..=SLOTS).map(|index| sent_in((index / SLOTS) as usize)));
    Case { has_head_start: true, ..case(&messages) }
}

fn ring_of_three(lens: [u64; 3]) -> Vec<Message> {
    (0..3).map(|rank| message(rank, (rank + 1) % 3, lens[rank])).collect()
}

fn halo(size: usize, len: u64, steps: usize) -> Vec<Message> {
    let mut messages = Vec::new();
    for (step, rank) in (0..steps).flat_map(|step| (0..size).map(move |rank| (step, rank))) {
        let to = |by| Message { calls: [Some(step); 2], ..message(rank, (rank + by) % size, len) };
        messages.extend([to(1), to(size - 1)]);
    }
    messages
}

#[test]
fn two_ranks_with_delayed_stores() {
    let mut cases = vec![
        Case { events: EVENTS, ..one_way() },
        Case { events: &[Close], is_captured: true, ..one_way() },
        Case { count: WRAPPING, ..case(&[message(0, 1, 8), message(0, 1, 0)]) },
        Case { more_blocks: 1, ..case(&[message(0, 0, 8)]) },
        both_ways(),
        Case { events: EVENTS, ..full_ring() },
        unanswered(),
    ];
    if is_long() {
        cases.push(Case { events: EVENTS, ..both_ways() });
        cases.push(Case { more_blocks: 1, ..case(&[message(0, 1, SPLIT)]) });
    }
    check("delayed stores", cases.into_iter().flat_map(with_and_without_bells));
}

#[test]
fn every_interleaving_of_accesses() {
    let mut cases = vec![
        Case { events: EVENTS, ..both_ways() },
        Case { more_blocks: 1, ..case(&[message(0, 1, SPLIT)]) },
        Case { more_blocks: 1, ..mismatch([SPLIT, SPLIT + 8]) },
        case(&[message(0, 2, 8), message(1, 2, 8)]),
    ];
    if is_long() {
        cases.push(case(&ring_of_three([8; 3])));
        cases.push(Case { more_blocks: 1, ..both_ways() });
    }
    let cases = cases.into_iter().map(|case| Case { grain: Grain::Access, ..case });
    check("accesses", cases.flat_map(with_and_without_bells));
}

fn in_every_order(messages: &[Message], base: Case) -> impl Iterator<Item = Case> + use<> {
    let with = move |messages| Case { messages, grain: Grain::Turn, ..base.clone() };
    orders::legal(messages).into_iter().map(with).flat_map(with_and_without_bells)
}

#[test]
fn three_ranks_in_every_legal_order() {
    assert_eq!(orders::legal(&ring_of_three([8; 3])).len(), 25, "all but two cycles of waits");
    let plain = Case { count: WRAPPING, ..Case::default() };
    let two_blocks = Case { more_blocks: 1, ..plain.clone() };
    let len = if is_long() { LAPPING } else { SPLIT };
    let fan = [message(0, 1, len), message(0, 1, 0), message(2, 1, 8), message(2, 0, SPLIT)];
    let cases = in_every_order(&ring_of_three([LAPPING; 3]), plain.clone())
        .chain(in_every_order(&ring_of_three([len, 0, 0]), two_blocks))
        .chain(in_every_order(&fan[..3 + usize::from(is_long())], plain));
    check("orders", cases);
}

#[test]
fn three_ranks_with_an_event_at_every_turn() {
    let lens = if is_long() { [LAPPING, SPLIT, 8] } else { [SPLIT, 8, 0] };
    let plain = Case { events: EVENTS, ..Case::default() };
    let captured = Case { events: &[Close], is_captured: true, ..plain.clone() };
    let cases = [plain, captured].map(|base| in_every_order(&ring_of_three(lens), base));
    let lapping =
        Case { events: EVENTS, grain: Grain::Turn, ..case(&ring_of_three([LAPPING, 8, 8])) };
    check("events", cases.into_iter().flatten().chain(with_and_without_bells(lapping)));
}

#[test]
fn three_ranks_with_lengths_that_disagree() {
    let cases = [[8, SPLIT], [LAPPING, 0], [SPLIT, LAPPING]].map(|lens| {
        let mut messages = ring_of_three([8; 3]);
        messages[0].lens = lens;
        in_every_order(&messages, Case { more_blocks: is_long().into(), ..Case::default() })
    });
    check("mismatches", cases.into_iter().flatten());
}

#[test]
fn a_halo_exchange_never_spins_on_a_time_sliced_gpu() {
    // A ring holds two messages of `half`, but not two of `more`.
    let (half, more) = (SLOTS / 2 * SPLIT, (SLOTS / 2 + 1) * SPLIT);
    let shapes = [(2, LAPPING, 4), (3, 8, 10), (3, half, 4), (3, more, 4), (4, SPLIT, 3)];
    let cases = shapes.into_iter().flat_map(|(size, len, steps)| {
        let circle = Case { grain: Grain::Slice, ..case(&halo(size, len, steps)) };
        let mut line = Case { more_blocks: 3, ..circle.clone() };
        line.messages.retain(|it| it.ranks[0].abs_diff(it.ranks[1]) == 1);
        [circle, line]
    });
    check("slices", cases);
}

#[test]
fn seeded_schedules_of_large_cases() {
    let (seeds, mut steps) = (if is_long() { 2000 } else { 20 }, 0);
    for (len, events) in [8, LAPPING].into_iter().flat_map(|len| [(len, &[][..]), (len, EVENTS)]) {
        let large = Case { events, more_blocks: 2, count: WRAPPING, ..case(&halo(3, len, 2)) };
        for case in with_and_without_bells(large) {
            for first in (0..seeds).step_by(20) {
                let outcome = search::sample(&case, first..first + 20);
                steps += outcome.unwrap_or_else(|why| panic!("{why}\n{case:?}"));
            }
        }
    }
    println!("seeded: {} walks, {steps} steps", 8 * seeds);
}

#[test]
fn every_mutant_fails() {
    use {Mutant::*, Word::*};
    let with = |events| Case { events, ..one_way() };
    let two_blocks = Case { more_blocks: 1, ..case(&[message(0, 0, 8)]) };
    let (stuck, wrong, early, false_cause) = ("never ends", "wrong bytes", "ticket", "false cause");
    let mutants = [
        (FenceBefore(Filled), one_way(), wrong),
        (FenceBefore(Emptied), full_ring(), wrong),
        (FenceBefore(Wanted), one_way(), stuck),
        (SystemBefore(Wanted), one_way(), stuck),
        (FenceAfter(Bell), one_way(), stuck),
        (SystemAfter(Bell), one_way(), stuck),
        (FenceBefore(Arrivals), Case { has_bells: false, ..two_blocks.clone() }, early),
        (FenceBefore(Done), two_blocks, early),
        (FenceBefore(Failed), mismatch([8, 4]), false_cause),
        (SystemBefore(Failed), mismatch([8, 4]), false_cause),
        (SystemAfter(Failed), mismatch([8, 4]), wrong),
        (Store(Wanted), one_way(), stuck),
        (Store(Wanted), full_ring(), stuck),
        (Store(Bell), Case { grain: Grain::Slice, ..case(&halo(3, 8, 1)) }, "spins"),
        (Store(Done), one_way(), early),
        (Store(Failed), mismatch([8, 4]), wrong),
        (Load(Failed), with(&[Death]), stuck),
        (Load(Closed), with(&[Close]), stuck),
        (Reread(Filled), one_way(), stuck),
        (Reread(Emptied), full_ring(), stuck),
        (Reread(Closed), with(&[Close]), stuck),
        (KernelRing, one_way(), stuck),
        (LapCheck, full_ring(), wrong),
        (ClosedFirst, Case { has_bells: false, ..with(&[Close]) }, false_cause),
        (WatcherRing, unanswered(), stuck),
        (WatcherRing, with(&[DeathInAbort]), stuck),
        (HostRing, with(&[Close]), stuck),
    ];
    for (mutant, case, expected) in mutants {
        let outcome = search::exhaust(&Case { mutant: Some(mutant), ..case });
        let verdict = outcome.err().unwrap_or_else(|| panic!("{mutant:?} has survived"));
        let verdict = verdict.lines().next().unwrap();
        assert!(verdict.contains(expected), "{mutant:?}: {verdict}");
    }
}
