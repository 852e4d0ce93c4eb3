//! Each mistake gives an error that names its cause, and costs no other message.

use nearwire::ErrorKind::*;
use nearwire::{Address, Builder, Endpoint, MAX_RANKS, from, to};

use crate::common::*;

#[test]
fn a_place_that_no_job_has_is_refused() {
    fails(Endpoint::join_job("j", 2, 2), InvalidInput, &["rank 2 is out of range", "0 to 1"]);
    fails(Endpoint::join_job("j", 0, 0), InvalidInput, &["at least one rank"]);
    fails(Endpoint::join_job("", 0, 1), InvalidInput, &["name"]);
    fails(Endpoint::join_job("j", 0, MAX_RANKS + 1), Limit, &[&MAX_RANKS.to_string()]);
}

#[test]
fn a_peer_that_is_out_of_range_is_named() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        for peer in [2, MAX_RANKS, MAX_RANKS + 1, usize::MAX] {
            let named = format!("rank {peer}");
            fails(endpoint.send("x", to(peer)), InvalidInput, &["send to", &named]);
            fails(endpoint.send(&vec![0_u8; MIB], to(peer)), InvalidInput, &[&named]);
            fails(endpoint.recv(&mut [0_u8], from(peer)), InvalidInput, &["receive from", &named]);
            fails(endpoint.probe(from(peer)), InvalidInput, &[&named]);
            fails(endpoint.disconnect(peer), InvalidInput, &[]);
        }
        swap_every_way(&mut endpoint, me.other());
    });
}

#[test]
fn a_rank_that_is_taken_twice_fails_the_second_and_not_the_job() {
    for dir in ["", "{board}"] {
        Cast::new(3).env("NEARWIRE_DIR", dir).run(|me| {
            if me.rank == 2 {
                me.take("joined");
                let second = Endpoint::join_job(&me.job, 1, 2);
                fails(second, RankTaken, &["rank 1", &me.job, "already taken"]);
                return me.tell("refused");
            }
            let mut endpoint = Endpoint::join_job(&me.job, me.rank, 2).unwrap();
            me.tell("joined");
            me.take("refused");
            swap_every_way(&mut endpoint, me.other());
        });
    }
}

#[test]
fn ranks_that_disagree_on_the_size_both_say_so() {
    for sizes in [[2, 3], [3, 2]] {
        ranks(2, |me| {
            let (ours, theirs) = (sizes[me.rank], sizes[me.other()]);
            let said = format!("this one says {ours}, and rank {} says {theirs}", me.other());
            fails(Endpoint::join_job(&me.job, me.rank, ours), Incompatible, &["size", &said]);
        });
    }
}

#[test]
fn ranks_that_never_join_are_named_after_the_deadline() {
    ranks(1, |me| {
        let alone = Builder::new().job(&me.job, 1, 4).set("join_timeout", "50ms");
        fails(alone.open(), TimedOut, &["ranks 0, 2, 3", &me.job, "50ms"]);
    });
    Cast::new(2).env("NEARWIRE_JOIN_TIMEOUT", "3s").run(|me| {
        me.meet("started");
        fails(Endpoint::join_job(&me.job, me.rank * 2, 3), TimedOut, &["rank 1 of job"]);
    });
}

#[test]
fn a_bad_variable_is_named_with_its_value() {
    for (name, value, advice) in [
        ("NEARWIRE_EAGER_LIMIT", "4 kilo", "is not a size; write 4096, 4k or 4KiB"),
        ("NEARWIRE_UNEXPECTED_LIMIT", "-1", "is not a size"),
        ("NEARWIRE_RUNGS", "-cma", "names no rung"),
        ("NEARWIRE_RUNGS", "-staged", "switches off staged"),
        ("NEARWIRE_STATS", "maybe", "is neither on nor off"),
        ("NEARWIRE_JOIN_TIMEOUT", "soon", "is not a time"),
    ] {
        Cast::new(1).env(name, value).run(|_| {
            fails(Endpoint::open(), InvalidInput, &[&format!("{name}={value:?} {advice}")]);
        });
    }
}

#[test]
fn a_bad_name_or_folder_given_to_the_builder_is_named() {
    let open = |name, value: &str| Builder::new().set(name, value).open();
    fails(open("eagre_limit", "1"), InvalidInput, &["eagre_limit", "NEARWIRE_EAGER_LIMIT"]);
    fails(open("dir", "/no/such/folder"), System, &["/no/such/folder", "NEARWIRE_DIR"]);
    fails(open("dir", &"/long".repeat(1000)), System, &["NEARWIRE_DIR", "too long"]);
}

#[test]
fn an_address_that_is_malformed_closed_or_far_away_is_refused() {
    ranks(1, |_| {
        let mut endpoint = Endpoint::open().unwrap();
        fails(Address::from_bytes(b"nonsense"), InvalidInput, &["not an address"]);
        fails("xyz".parse::<Address>(), InvalidInput, &["hexadecimal"]);
        let closed = Endpoint::open().unwrap().address();
        fails(endpoint.connect(&closed), PeerLost, &["could not connect", "has closed"]);
        let mut far = closed.as_bytes().to_vec();
        assert!(far.len() <= Address::MAX_BYTES);
        *far.last_mut().unwrap() ^= 1;
        let far = Address::from_bytes(&far).unwrap();
        fails(endpoint.connect(&far), Incompatible, &["another machine"]);
        assert_eq!(endpoint.connect(&endpoint.address()).unwrap(), 0);
    });
}

#[test]
fn a_wait_that_only_this_thread_could_end_is_an_error() {
    let mut endpoint = Endpoint::open().unwrap();
    fails(endpoint.recv(&mut [0_u8], from(0)), InvalidInput, &["for ever"]);
    fails(endpoint.send(&vec![0_u8; MIB], to(0)), InvalidInput, &["for ever"]);
    give(&mut endpoint, 0, 1, 10);
    expect(&mut endpoint, from(0), 1, 10);
}

#[test]
fn requests_and_claims_of_another_endpoint_are_refused() {
    let [mut own, mut other] = [(); 2].map(|()| Endpoint::open().unwrap());
    let mut request = own.irecv(vec![0_u8; 10], from(0).tag(1));
    fails(other.wait(&mut request), InvalidInput, &["another endpoint"]);
    give(&mut own, 0, 1, 10);
    assert_eq!(own.wait(&mut request).unwrap().len(), 10);
    give(&mut own, 0, 2, 10);
    let claimed = own.probe(from(0)).unwrap().claimed();
    fails(other.recv(&mut [0_u8; 10], claimed), InvalidInput, &["another endpoint"]);
    expect(&mut own, claimed, 2, 10);
    fails(own.recv(&mut [0_u8; 10], claimed), InvalidInput, &["received already"]);
}
