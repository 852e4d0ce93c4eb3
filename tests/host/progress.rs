//! The progress thread.

use nearwire::{Builder, ErrorKind, RawBuffer, Rung, from, to};

use crate::common::*;
use crate::process::{fork, reap};
use crate::waiting::{is_readable, wait_in_loop};

fn threaded(me: &Rank) -> Builder {
    me.builder().set("progress_thread", "on")
}

#[test]
fn transfers_end_while_neither_side_is_in_the_library() {
    on_each_large_rung(|me, rung| {
        let mut endpoint = threaded(me).open().unwrap();
        // The short ones are far more than a lane holds.
        let lens = || (0..).zip([200; 1000].into_iter().chain([9 * KIB, 8 * MIB]));
        if me.rank == 0 {
            let start = |(tag, len)| endpoint.isend(pattern(tag, len), to(1).tag(tag));
            let _sends: Vec<_> = lens().map(start).collect();
            return drop(me.take("received"));
        }
        let start = |(_, len)| endpoint.irecv(vec![0_u8; len], from(0));
        let receives: Vec<_> = lens().map(start).collect();
        // Reading the counters makes no progress.
        until(|| endpoint.counters().unwrap().received() == 1002);
        for (mut receive, (tag, len)) in receives.into_iter().zip(lens()) {
            let status = endpoint.wait(&mut receive).unwrap();
            assert!(len < MIB || status.rung() == rung, "{status:?}");
            assert_eq!(receive.into_buffer().unwrap(), pattern(tag, len));
        }
        me.tell("received");
    });
}

#[test]
fn it_pushes_into_the_shared_heap_from_a_scope_and_from_a_shared_endpoint() {
    Cast::new(2).env("NEARWIRE_PROGRESS_THREAD", "{rank}").run(|me| {
        let mut endpoint = me.join();
        if me.rank == 0 {
            let mut buffer = endpoint.alloc::<u8>(8 * MIB).unwrap();
            for seed in 0..2 {
                assert_eq!(endpoint.recv(&mut buffer, from(1)).unwrap().rung(), Rung::SharedHeap);
                assert_pattern(&buffer, seed);
                me.tell(&format!("received-{seed}"));
            }
            return assert!(background_threads().is_empty());
        }
        let bytes = pattern(0, 8 * MIB);
        let compute = |seed| me.take(&format!("received-{seed}"));
        endpoint.scope(|scope| Ok((scope.isend(&bytes, to(0)), compute(0)).1)).unwrap();
        let endpoint = endpoint.into_shared();
        let _send = endpoint.isend(pattern(1, 8 * MIB), to(0));
        compute(1);
    });
}

#[test]
fn it_leaves_blocking_calls_working_sleeps_when_idle_and_ends_with_its_endpoint() {
    ranks(2, |me| {
        let before = open_descriptors();
        let mut endpoint = threaded(me).open().unwrap();
        (0..50).for_each(|_| swap_every_way(&mut endpoint, me.other()));
        fails(endpoint.recv(&mut [0_u8], from(me.rank)), ErrorKind::InvalidInput, &["for ever"]);
        let child = fork(|| _ = fails(endpoint.barrier(), ErrorKind::Forked, &[]));
        assert_eq!(reap(child).exit_status(), Some(0));
        // Rank 1 is meanwhile asleep inside a call.
        if me.rank == 0 {
            assert_background_sleeps();
        }
        endpoint.barrier().unwrap();
        drop(endpoint);
        assert_eq!((open_descriptors(), shared_mappings()), (before, vec![]));
        until(|| background_threads().is_empty());
    });
}

#[test]
fn an_event_loop_hears_of_what_the_thread_has_done() {
    ranks(2, |me| {
        let mut endpoint = threaded(me).open().unwrap();
        until(|| endpoint.arm().unwrap().is_none() && !is_readable(&endpoint, BRIEF));
        me.meet("quiet");
        for tag in 0..400 {
            let len = WAYS[tag as usize / 2 % 4].0;
            let mut request = match tag as usize % 2 == me.rank {
                true => endpoint.isend(pattern(tag, len), to(me.other())),
                false => endpoint.irecv(vec![0; len], from(me.other())),
            };
            wait_in_loop(&mut endpoint, &mut request).unwrap();
            assert_pattern(&request.into_buffer().unwrap(), tag);
        }
    });
}

#[test]
#[allow(unsafe_code, reason = "submitted operations take raw buffers")]
fn submitted_operations_end_in_the_queue_with_no_poll() {
    staged_only(2).run(|me| {
        let (mut endpoint, peer) = (threaded(me).open().unwrap(), me.other());
        let (ours, mut theirs) = (pattern(1, MIB), vec![0_u8; MIB]);
        // SAFETY: both are left alone until their completions have come.
        let [source, target] = [ours.as_ptr(), theirs.as_mut_ptr()]
            .map(|it| unsafe { RawBuffer::new(it.cast(), MIB) });
        assert!(endpoint.submit_recv(target, from(peer).tag(1), 1).is_none());
        assert!(endpoint.submit_send(source, to(peer).tag(1), 2).is_none());
        let mut contexts = Vec::new();
        until(|| {
            contexts.extend(
                endpoint.take_completion().map(|it| (it.context, it.result.unwrap().rung())),
            );
            contexts.len() == 2
        });
        assert!([1, 2].iter().all(|context| contexts.contains(&(*context, Rung::Staged))));
        assert_eq!(ours, theirs);
        assert!(endpoint.poll().unwrap().is_none());
        endpoint.try_send(source.slice(0..8).unwrap(), to(peer).tag(1)).unwrap();
        expect(&mut endpoint, from(peer), 1, 8);
    });
}

#[test]
fn a_link_refuses_to_go_without_it() {
    let link = Builder::new().set("progress_thread", "on").open_link();
    fails(link, ErrorKind::InvalidInput, &["NEARWIRE_PROGRESS_THREAD", "link"]);
}
