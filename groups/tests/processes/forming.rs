//! Groups, and their tagged messages.

use std::thread;
use std::time::{Duration, Instant};

use nearwire::{Address, Endpoint, ErrorKind, from_any, to};
use nearwire_groups::{Group, Groups, Member, Patience};

use crate::rig::PATIENCE;
use crate::support::{Cast, ranks};
use crate::views::Dice;

const BRIEF: Duration = Duration::from_millis(100);

/// Each member hears from the one before it.
fn pass_around(endpoint: &mut Endpoint, group: &Group, tag: u64) {
    let (rank, size) = (group.rank(), group.size());
    endpoint.send(&rank, group.to((rank + 1) % size).unwrap().tag(tag)).unwrap();
    let mut heard = usize::MAX;
    let status = endpoint.recv(&mut heard, group.from_any().timeout(PATIENCE)).unwrap();
    let before = (rank + size - 1) % size;
    assert_eq!((heard, group.rank_of(status.peer()), status.tag()), (before, Some(before), tag));
}

#[test]
fn a_member_with_no_endpoint_makes_no_group_and_no_channel() {
    let (mut endpoint, bare) = (Endpoint::open().unwrap(), || Member::alone(Patience::new(None)));
    let group = endpoint.group().unwrap();
    let errors = [bare().group().err(), bare().group_of(&[0]).err(), group.channel(bare()).err()];
    assert_eq!(errors.map(|it| it.map(|it| it.kind())), [Some(ErrorKind::InvalidInput); 3]);
}

#[test]
fn only_its_members_form_a_group_in_their_order() {
    ranks(4, |rank| {
        let mut endpoint = rank.join();
        if let Some(place) = [2, 0, 3].iter().position(|it| *it == rank.rank) {
            let group = endpoint.group_of(&[2, 0, 3]).unwrap();
            assert_eq!((group.rank(), group.size(), group.peer(0).unwrap()), (place, 3, 2));
            assert_eq!(group.rank_of(1), None);
            pass_around(&mut endpoint, &group, 5);
        }
        let whole = endpoint.group().unwrap();
        assert_eq!((whole.rank(), whole.size()), (rank.rank, 4));
        pass_around(&mut endpoint, &whole, 6);
    });
}

#[test]
fn no_receive_outside_a_group_meets_its_messages() {
    ranks(2, |rank| {
        let (mut endpoint, other) = (rank.join(), rank.rank ^ 1);
        // One rank has formed more groups, so their spaces differ.
        let _own = (rank.rank == 0).then(|| endpoint.group_of(&[0]).unwrap());
        let groups = [(); 2].map(|()| endpoint.group().unwrap());
        endpoint.send(&1_u8, groups[0].to(other).unwrap()).unwrap();
        endpoint.send(&2_u8, groups[1].to(other).unwrap()).unwrap();
        endpoint.send(&3_u8, to(other)).unwrap();
        for (from, wanted) in
            [(from_any(), 3), (groups[1].from_any(), 2), (groups[0].from(other).unwrap(), 1)]
        {
            assert_eq!(endpoint.recv_vec::<u8>(from).unwrap().0, [wanted]);
        }
    });
}

#[test]
fn peers_that_have_connected_form_one() {
    ranks(3, |rank| {
        let mut endpoint = Endpoint::open().unwrap();
        rank.post(&format!("address-{}", rank.rank), endpoint.address().as_bytes());
        let connect = |it| Address::from_bytes(&rank.take(&format!("address-{it}"))).unwrap();
        let peers = [0, 1, 2].map(connect).map(|it| endpoint.connect(&it).unwrap());
        let group = endpoint.group_of(&peers).unwrap();
        assert_eq!(group.rank(), rank.rank);
        pass_around(&mut endpoint, &group, 0);
    });
}

#[test]
fn threads_form_and_use_different_groups() {
    ranks(3, |rank| {
        let (endpoint, own) = (&rank.join().into_shared(), rank.rank);
        thread::scope(|threads| {
            for other in (0..3).filter(|it| *it != own) {
                threads.spawn(move || {
                    for round in 0..50_u64 {
                        let group = endpoint.group_of(&[own.min(other), own.max(other)]).unwrap();
                        endpoint.send(&round, group.to(group.rank() ^ 1).unwrap()).unwrap();
                        assert_eq!(endpoint.recv_vec::<u64>(group.from_any()).unwrap().0, [round]);
                    }
                });
            }
        });
    });
}

#[test]
fn bad_lists_are_refused_by_name() {
    ranks(2, |rank| {
        let (mut endpoint, own, other) = (rank.join(), rank.rank, rank.rank ^ 1);
        let lists = [(vec![], "not named"), (vec![other], "not named"), (vec![own, own], "twice")];
        let more = [(vec![own, 7], "7"), (vec![own, other], "another order")];
        for (list, words) in lists.into_iter().chain(more) {
            let why = endpoint.group_of(&list).unwrap_err();
            assert!(why.kind() == ErrorKind::InvalidInput && why.reason().contains(words), "{why}");
        }
        let group = endpoint.group().unwrap();
        assert!(group.to(2).unwrap_err().reason().contains("no rank 2 in a group of 2"));
        let why = group.channel(&mut Endpoint::open().unwrap()).unwrap_err();
        assert!(why.reason().contains("another endpoint"), "{why}");
        pass_around(&mut endpoint, &group, 0);
        endpoint.close().unwrap();
    });
}

#[test]
fn a_timeout_names_the_late_and_leaves_nothing_behind() {
    ranks(4, |rank| {
        let mut endpoint = rank.join();
        if rank.rank == 0 {
            let why = endpoint.within(BRIEF).group().unwrap_err();
            assert!(
                why.kind() == ErrorKind::TimedOut
                    && why.reason().contains("waited for the ranks ["),
                "{why}"
            );
            rank.post("timed-out", b"");
        }
        rank.take("timed-out");
        let group = endpoint.group().unwrap();
        pass_around(&mut endpoint, &group, 0);
        endpoint.close().unwrap();
    });
}

/// Each rank gives up after random times until it has the group, which all then have.
#[test]
fn attempts_that_time_out_at_any_moment_stay_in_step() {
    ranks(4, |rank| {
        let (mut endpoint, mut dice) = (rank.join(), Dice::new(rank.rank as u64));
        for tag in 0..100 {
            let started = Instant::now();
            let group = loop {
                thread::sleep(Duration::from_micros(dice.below(300) as u64));
                match endpoint.within(Duration::from_micros(dice.below(3000) as u64)).group() {
                    Ok(group) => break group,
                    Err(why) => assert!(
                        why.kind() == ErrorKind::TimedOut && started.elapsed() < PATIENCE,
                        "{why}"
                    ),
                }
            };
            pass_around(&mut endpoint, &group, tag);
            group.barrier(endpoint.within(PATIENCE)).unwrap();
        }
        endpoint.close().unwrap();
    });
}

#[test]
fn the_survivors_of_a_death_form_another() {
    Cast::new(3).mortal(1).run(|rank| {
        let mut endpoint = rank.join();
        endpoint.barrier().unwrap();
        if rank.rank == 1 {
            thread::sleep(BRIEF);
            rank.die();
        }
        assert_eq!(endpoint.group().unwrap_err().kind(), ErrorKind::PeerLost);
        let group = endpoint.group_of(&[2, 0]).unwrap();
        pass_around(&mut endpoint, &group, 0);
    });
}
