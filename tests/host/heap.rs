//! Buffers from `alloc` take one copy in user space, and their memory comes and goes with them.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use nearwire::link::{Access, Event, Key};
use nearwire::{Buffer, BufferMut, Endpoint, ErrorKind, HostBuffer, Rung, Why, from, to};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::common::*;
use crate::process::{fork, reap};
use crate::restrictions::deny;

fn filled(endpoint: &Endpoint, seed: u64, len: usize) -> HostBuffer {
    let mut buffer = endpoint.alloc(len).unwrap();
    buffer.copy_from_slice(&pattern(seed, len));
    buffer
}

/// The bytes of memory behind this process's heap, and its number of segments.
fn heap_memory() -> (usize, usize) {
    let paths = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let is_heap = |path: &_| {
        fs::read_link(path).is_ok_and(|to| to.to_string_lossy().contains("nearwire-heap"))
    };
    let bytes: Vec<_> = paths
        .filter(is_heap)
        .map(|path| fs::metadata(path).unwrap().blocks() as usize * 512)
        .collect();
    (bytes.iter().sum(), bytes.len())
}

fn mapped_segments() -> usize {
    shared_mappings().iter().filter(|line| line.contains("nearwire-heap")).count()
}

#[test]
fn it_serves_when_either_side_uses_it_with_no_right_to_trace() {
    ranks(2, |me| {
        deny(libc::SYS_process_vm_readv, libc::EPERM);
        deny(libc::SYS_process_vm_writev, libc::EPERM);
        let mut endpoint = me.join();
        let (mut heap, mut plain) = (endpoint.alloc(6 * MIB).unwrap(), vec![0; 6 * MIB]);
        let lens = [64 * KIB + 1, 100 * KIB, MIB + 3, 5 * MIB + 7];
        // Enough of each for every way of sharing the copy to be tried.
        let messages = (0..16).flat_map(|_| lens).zip(0..);
        for in_heap in [[true, true], [true, false], [false, true]] {
            for (len, seed) in messages.clone() {
                let whole: &mut [u8] = if in_heap[me.rank] { &mut heap } else { &mut plain };
                let at = 1 + seed as usize + 77 * me.rank;
                let around = &mut whole[at - 1..at + len + 1];
                around.fill(0xee);
                let status = if me.rank == 0 {
                    around[1..=len].copy_from_slice(&pattern(seed, len));
                    endpoint.send(&around[1..=len], to(1))
                } else {
                    endpoint.recv(&mut around[1..=len], from(0))
                };
                assert_pattern(&around[1..=len], seed);
                assert_eq!((around[0], around[len + 1]), (0xee, 0xee));
                assert_eq!(status.unwrap().rung(), Rung::SharedHeap, "{in_heap:?} {len}");
            }
        }
        assert_eq!(endpoint.counters().unwrap().refused(), 0);
    });
}

#[test]
fn it_grows_on_demand_and_freed_memory_leaves_every_process() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        if me.rank == 1 {
            (0..3).for_each(|tag| {
                assert_eq!(expect(&mut endpoint, from(0), tag, 60 * MIB).rung(), Rung::SharedHeap)
            });
            assert_eq!(mapped_segments(), 2);
            return me.meet("freed");
        }
        assert_eq!(heap_memory(), (0, 0));
        let buffers = [0, 1, 2].map(|tag| filled(&endpoint, tag, 60 * MIB));
        for (tag, buffer) in (0..).zip(&buffers) {
            endpoint.send(buffer, to(1).tag(tag)).unwrap();
        }
        assert!(heap_memory().0 >= 180 * MIB);
        drop(buffers);
        // What is left is a page of each segment, which may be a huge one.
        assert!(heap_memory() <= (4 * MIB, 2), "{:?}", heap_memory());
        let again = endpoint.alloc::<u64>(MIB).unwrap();
        assert!(again.iter().all(|word| *word == 0) && heap_memory().1 == 2);
        me.meet("freed");
    });
}

#[test]
fn a_buffer_outlives_its_endpoint_and_its_peer() {
    for victim in 0..2 {
        Cast::new(2).mortal(victim).run(|me| {
            let mut endpoint = me.join();
            let mut buffer = filled(&endpoint, me.rank as u64, MIB);
            let mut pass = |endpoint: &mut Endpoint| match me.rank {
                0 => endpoint.send(&buffer, to(1)),
                _ => endpoint.recv(&mut buffer, from(0)),
            };
            (0..20).for_each(|_| assert_eq!(pass(&mut endpoint).unwrap().rung(), Rung::SharedHeap));
            me.meet("passed");
            if me.rank == victim {
                me.await_death();
            }
            me.kill(victim);
            fails(pass(&mut endpoint), ErrorKind::PeerLost, &["exited"]);
            until(|| endpoint.progress().is_ok() && mapped_segments() == 1);
            drop(endpoint);
            assert_pattern(&buffer, 0);
            let mut other = Endpoint::open().unwrap();
            let mut sent = other.isend(buffer, to(0));
            assert_eq!(expect(&mut other, from(0), 0, MIB).rung(), Rung::Local);
            other.wait(&mut sent).unwrap();
        });
    }
}

#[test]
fn a_heap_that_cannot_be_mapped_costs_a_rung_until_it_can() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        if me.rank == 0 {
            let buffer = filled(&endpoint, 0, MIB);
            return (0..2).for_each(|_| _ = endpoint.send(&buffer, to(1)).unwrap());
        }
        setrlimit(Resource::Nofile, Rlimit { current: Some(64), maximum: Some(64) }).unwrap();
        let hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        let status = expect(&mut endpoint, from(0), 0, MIB);
        assert_eq!(status.rung(), Rung::KernelCopy);
        assert!(status.passed_over().any(|it| it == (Rung::SharedHeap, Why::Refused)));
        let refusal = endpoint.counters().unwrap().refusals()[0].to_string();
        assert!(refusal.contains("shared heap") && refusal.contains("open files"), "{refusal}");
        drop(hoard);
        assert_eq!(expect(&mut endpoint, from(0), 0, MIB).rung(), Rung::SharedHeap);
    });
}

#[test]
fn one_rank_can_switch_it_off() {
    ranks(2, |me| {
        let mut endpoint =
            me.builder().set("rungs", ["all", "-shared-heap"][me.rank]).open().unwrap();
        let mut sent = endpoint.isend(filled(&endpoint, 0, MIB), to(me.other()));
        let status = expect(&mut endpoint, from(me.other()), 0, MIB);
        assert_eq!(status.rung(), Rung::KernelCopy);
        assert!(status.passed_over().any(|it| it == (Rung::SharedHeap, Why::SwitchedOff)));
        endpoint.wait(&mut sent).unwrap();
    });
}

#[test]
#[allow(unsafe_code, reason = "puts and gets")]
fn put_and_get_reach_it_while_its_owner_is_away() {
    ranks(2, |me| {
        let mut link = me.link();
        if me.rank == 0 {
            let mut window = link.alloc::<u8>(2 * MIB).unwrap();
            window[..MIB].copy_from_slice(&pattern(1, MIB));
            // SAFETY: it is left alone until the peer has finished.
            let exposure = link.expose(unsafe { window.raw_mut() }, Access::ReadWrite, 0).unwrap();
            me.post("key", &exposure.key().to_bytes());
            me.take("done");
            drop(link);
            return assert_pattern(&window[MIB..], 1);
        }
        let (key, mut bytes) = (Key::from_bytes(&me.take("key")).unwrap(), vec![0_u8; MIB]);
        let by_heap =
            |event| matches!(event, Event::Transferred { result: Ok(Rung::SharedHeap), .. });
        // SAFETY: the key is a link's, and `bytes` is left alone until each event.
        unsafe {
            link.get(0, &key, 0, bytes.raw_mut(), 0).unwrap();
            assert!(by_heap(event(&mut link)));
            link.put(0, &key, MIB as u64, bytes.raw(), 0).unwrap();
            assert!(by_heap(event(&mut link)));
        }
        me.tell("done");
    });
}

#[test]
fn what_the_machine_lacks_is_refused_and_nothing_is_no_error() {
    ranks(1, |me| {
        let endpoint = me.join();
        for len in [1 << 46, usize::MAX] {
            fails(endpoint.alloc::<u32>(len), ErrorKind::System, &["no room", "shared heap"]);
        }
        assert_eq!(heap_memory(), (0, 0));
        assert!(endpoint.alloc::<u32>(0).unwrap().is_empty());
    });
}

#[test]
fn a_forked_child_sees_it_empty_and_cannot_free_it() {
    ranks(1, |me| {
        let mut buffer = Some(filled(&me.join(), 1, MIB));
        let child = fork(|| {
            assert_eq!((heap_memory(), mapped_segments()), ((0, 0), 1));
            let own = filled(&Endpoint::open().unwrap(), 2, MIB);
            assert!(buffer.take().unwrap().is_empty());
            assert_pattern(&own, 2);
        });
        assert_eq!(reap(child).exit_status(), Some(0));
        assert_eq!(buffer.unwrap()[..], pattern(1, MIB));
    });
}

#[test]
#[allow(unsafe_code, reason = "keeps a pointer across a fork, as an array in Python does")]
fn a_forked_child_reads_it_through_a_pointer_and_keeps_its_writes_to_itself() {
    ranks(1, |me| {
        let mut buffer = filled(&me.join(), 1, MIB);
        let start = buffer.as_mut_ptr();
        let child = fork(|| {
            // SAFETY: the pages stay mapped, and the parent writes only while the child waits.
            let seen = || unsafe { std::slice::from_raw_parts(start, MIB) }.to_vec();
            assert_pattern(&seen(), 1);
            // SAFETY: as above.
            unsafe { start.write_bytes(7, 64 * KIB) };
            assert_eq!(reap(fork(|| assert_eq!(seen()[0], 7))).exit_status(), Some(0));
            let (mut own, mut copy) = (Endpoint::open().unwrap(), vec![0; MIB]);
            let mut other = Endpoint::open().unwrap();
            let peer = own.connect(&other.address()).unwrap();
            // SAFETY: as above.
            let mut send =
                own.isend(unsafe { nearwire::RawBuffer::new(start.cast(), MIB) }, to(peer));
            assert_eq!(other.recv(&mut copy, nearwire::from_any()).unwrap().rung(), Rung::Local);
            own.wait(&mut send).unwrap();
            assert_eq!(copy, seen());
            for (step, last) in [("changed", 9), ("freed", 0)] {
                me.tell(&format!("before-{step}"));
                me.take(step);
                assert_eq!((seen()[0], seen()[MIB - 1]), (7, last));
            }
        });
        me.take("before-changed");
        assert_pattern(&buffer, 1);
        buffer.fill(9);
        me.tell("changed");
        me.take("before-freed");
        drop(buffer);
        me.tell("freed");
        assert_eq!(reap(child).exit_status(), Some(0));
    });
}
