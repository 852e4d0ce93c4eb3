//! A group's shared memory: its rounds, its guest book and its first failure.

use nearwire_shm::Memory;
use nearwire_shm::model::Region;
use nearwire_shm::model::loom::thread::yield_now;

use crate::protocol::words::board;
use crate::shipped::blame;
use crate::shipped::book::Book;
use crate::shipped::collective::rounds::{INLINE, Rounds};
use crate::support::*;

/// Runs a thread for each rank, and gives what each has returned.
fn each<T: 'static>(size: usize, work: impl Fn(usize) -> T + Clone + 'static) -> Vec<T> {
    let start = |rank| {
        let work = work.clone();
        spawn(move || work(rank))
    };
    let others: Vec<_> = (1..size).map(start).collect();
    [work(0)].into_iter().chain(others.into_iter().map(|it| it.join().unwrap())).collect()
}

fn pass_rounds(size: usize, lens: &'static [usize]) {
    const BUFFER: usize = 128;
    let memory = Region::sparse(Rounds::<Region>::bytes(size, BUFFER), 12 * size, 8 * size);
    each(size, move |rank| {
        let mut rounds = Rounds::new(memory.clone(), rank, size, BUFFER);
        for (round, &len) in lens.iter().enumerate() {
            let kind = |rank: usize| (round * size + rank) as u8;
            let header = |rank: usize| [1, 2, 3].map(|word| 4 * u64::from(kind(rank)) + word);
            rounds.outgoing(len).write(0, &body(kind(rank), len));
            rounds.stamp(header(rank));
            for other in (0..size).filter(|other| *other != rank) {
                while !rounds.has_arrived(other) {
                    yield_now();
                }
                let mut bytes = vec![0; len];
                rounds.incoming(other, len).read(0, &mut bytes);
                assert_eq!((rounds.header(other), bytes), (header(other), body(kind(other), len)));
            }
        }
    });
}

#[test]
fn a_round_is_whole_and_its_buffer_is_not_filled_again_too_soon() {
    for lens in [&[8; 3], &[INLINE + 1; 3]] {
        explore(Some(3), move || pass_rounds(2, lens));
    }
}

/// Each member leaves at any moment, and a guest then tries once more with another entry.
#[test]
fn all_get_the_group_or_none_does() {
    for (size, bound) in [(2, ALL), (3, Some(2))] {
        explore_ends(bound, [false, true], move || {
            let memory = Region::sparse(Book::<Region>::bytes(size), 1 + size, size);
            let ends = each(size, move |index| {
                let book = Book::new(memory.clone(), size);
                let attend = |entry: &u8| {
                    book.sign(index, &[*entry]);
                    book.leave(index)
                };
                let signed = (1..=1 + u8::from(index == 1)).find(attend)?;
                let mut entries = vec![0; size];
                entries.chunks_mut(1).enumerate().for_each(|(at, entry)| book.read(at, entry));
                assert_eq!(entries[index], signed);
                Some(entries)
            });
            assert!(ends.iter().all(|end| *end == ends[0]));
            ends[0].is_some()
        });
    }
}

/// Two ranks fail twice each, while a third looks on.
#[test]
fn all_find_one_whole_reason() {
    explore_ends(Some(3), [0, 1], || {
        let view = Region::sparse(board::entry(3) as usize, 11, 10);
        let ends = each(3, move |rank| {
            let reasons = if rank < 2 { [1, 2].as_slice() } else { &[] };
            let laid =
                reasons.iter().filter(|it| blame::lay(&view, rank, &[**it, rank as u8])).count();
            (rank < 2 || blame::is_laid(&view)).then(|| {
                let (blamed, reason) = blame::find(&view, 3).unwrap();
                assert_eq!(reason.unwrap()[..2], [1, blamed as u8]);
                assert_eq!(laid, usize::from(blamed == rank));
                blamed
            })
        });
        assert!(ends.iter().flatten().all(|blamed| Some(*blamed) == ends[0]));
        ends[0].unwrap()
    });
}

/// The rank whose buffer it is has failed the group itself, or has seen a third do so.
#[test]
fn a_claimant_touches_no_buffer_after_its_call() {
    for size in [2, 3] {
        explore_ends(Some(3), [0, 1], move || {
            let (view, buffer) = (Region::sparse(board::entry(3) as usize, 3, 1), Buffer::new(1));
            let ends = each(size, move |rank| {
                if rank == size - 1 {
                    blame::lay(&view, rank, &[]);
                }
                if rank == 0 {
                    blame::claiming(&view, 0, || {
                        (!blame::is_laid(&view)).then(|| buffer.set(0, 1))
                    });
                }
                (rank == 1).then(|| {
                    while !blame::is_laid(&view) || blame::has_claim(&view, 0) {
                        yield_now();
                    }
                    buffer.get(0)
                })
            });
            ends[1].unwrap()
        });
    }
}
