//! Sleepers are woken, and nobody needs a peer that is busy elsewhere.

use nearwire::{Endpoint, ErrorKind, Request, Result, Rung, Status, from, to};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::common::*;

pub fn is_readable(endpoint: &Endpoint, limit: std::time::Duration) -> bool {
    let (fd, limit) = (endpoint.descriptor().unwrap(), Timespec::try_from(limit).unwrap());
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&limit)).unwrap() == 1
}

/// Waits as an event loop would, so that a lost wake-up is not hidden by a sleeper's own rounds.
pub fn wait_in_loop(endpoint: &mut Endpoint, request: &mut Request<Vec<u8>>) -> Result<Status> {
    loop {
        if let Some(result) = endpoint.test(request) {
            return result;
        }
        match endpoint.arm().unwrap() {
            Some(limit) => _ = is_readable(endpoint, limit),
            None => assert!(is_readable(endpoint, AMPLE / 3), "a wake-up was lost"),
        }
    }
}

#[test]
fn the_descriptor_is_quiet_until_a_message_or_a_death_comes() {
    Cast::new(2).mortal(1).run(|me| {
        let mut endpoint = me.join();
        if me.rank == 1 {
            me.take("armed");
            give(&mut endpoint, 0, 1, 10);
            me.take("armed-again");
            me.die();
        }
        until(|| endpoint.arm().unwrap().is_none());
        assert!(!is_readable(&endpoint, BRIEF));
        me.tell("armed");
        assert!(is_readable(&endpoint, AMPLE));
        expect(&mut endpoint, from(1), 1, 10);
        let mut receive = endpoint.irecv(vec![0_u8], from(1));
        until(|| endpoint.arm().unwrap().is_none());
        assert!(!is_readable(&endpoint, BRIEF));
        me.tell("armed-again");
        fails(wait_in_loop(&mut endpoint, &mut receive), ErrorKind::PeerLost, &[]);
    });
}

#[test]
fn event_loops_miss_no_message_that_comes_as_they_fall_asleep() {
    on_each_large_rung(|me, _| {
        let mut endpoint = me.join();
        for tag in 0..2000 {
            let len = if tag % 49 == 0 { WAYS[tag as usize / 49 % 4].0 } else { 8 };
            let mut request = match tag as usize % 2 == me.rank {
                true => endpoint.isend(pattern(tag, len), to(me.other())),
                false => endpoint.irecv(vec![0; len], from(me.other())),
            };
            assert_eq!(wait_in_loop(&mut endpoint, &mut request).unwrap().len(), len);
            assert_pattern(&request.into_buffer().unwrap(), tag);
        }
    });
}

#[test]
fn freed_space_wakes_a_sender_in_an_event_loop() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        for tag in 0..20_000 {
            let len = [8, 8, 700, 9 * KIB][tag as usize / 500 % 4];
            if me.rank == 0 {
                let mut send = endpoint.isend(pattern(tag, len), to(1).tag(tag));
                wait_in_loop(&mut endpoint, &mut send).unwrap();
            } else {
                expect(&mut endpoint, from(0), tag, len);
            }
        }
    });
}

#[test]
fn five_ranks_on_one_core_pass_a_token_round() {
    for spin in ["0", "1ms"] {
        Cast::new(5).env("NEARWIRE_SPIN", spin).run(|me| {
            let allowed = rustix::thread::sched_getaffinity(None).unwrap();
            let mut one = rustix::thread::CpuSet::new();
            one.set((0..).find(|core| allowed.is_set(*core)).unwrap());
            rustix::thread::sched_setaffinity(None, &one).unwrap();
            let mut endpoint = me.join();
            for hop in 0..2500 {
                if hop as usize % 5 == me.rank {
                    give(&mut endpoint, (me.rank + 1) % 5, hop, 24);
                } else if (hop as usize + 1) % 5 == me.rank {
                    expect(&mut endpoint, from((me.rank + 4) % 5), hop, 24);
                }
            }
        });
    }
}

#[test]
fn a_receiver_finishes_alone_while_its_sender_computes() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        let ways = [WAYS[0], WAYS[1], (32 * MIB, Rung::KernelCopy)];
        if me.rank == 0 {
            let mut sends = ways.map(|(len, _)| endpoint.isend(pattern(1, len), to(1).tag(1)));
            me.take("received");
            return sends.iter_mut().for_each(|send| _ = endpoint.wait(send).unwrap());
        }
        for (len, rung) in ways {
            assert_eq!(expect(&mut endpoint, from(0), 1, len).rung(), rung);
        }
        me.tell("received");
    });
}
