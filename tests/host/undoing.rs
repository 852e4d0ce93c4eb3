//! Receives that decline a message, and receives that are undone.
#![allow(unsafe_code, reason = "`try_recv` takes a raw buffer")]

use nearwire::ErrorKind::{Cancelled, Declined, InvalidInput, Truncated, Withdrawn};
use nearwire::{Endpoint, RawBuffer, Status, from, from_any, to};

use crate::common::*;

fn is_even(status: &Status) -> bool {
    status.tag().is_multiple_of(2)
}

#[test]
fn a_declined_message_goes_on_to_the_next_receive() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        for len in [8, 4096, MIB] {
            if me.rank == 0 {
                me.take(&format!("posted {len}"));
                for tag in [1, 3, 4] {
                    give(&mut endpoint, 1, tag, len);
                }
                continue;
            }
            let even = from(0).only_if(is_even);
            let (mut first, mut second) =
                (endpoint.irecv(vec![0_u8; len], even), endpoint.irecv(vec![0_u8; len], from(0)));
            me.tell(&format!("posted {len}"));
            assert_eq!(fails(endpoint.wait(&mut first), Declined, &[]).status().unwrap().tag(), 1);
            endpoint.wait(&mut second).unwrap();
            assert!(second.into_buffer().unwrap() == pattern(1, len));

            fails(endpoint.recv(&mut vec![0_u8; len], even), Declined, &["waiting"]);
            fails(endpoint.probe(even), Declined, &["probe of rank 0"]);
            fails(endpoint.try_probe(even), Declined, &[]);
            fails(
                endpoint.probe(even.only_if(|_| std::panic::resume_unwind(Box::new(())))),
                Declined,
                &[],
            );
            expect(&mut endpoint, from(0), 3, len);
            expect(&mut endpoint, even, 4, len);
        }
    });
}

#[test]
fn an_undone_receive_leaves_its_message_in_its_place() {
    let endpoint = Endpoint::open().unwrap().into_shared();
    let mut sends = [8, MIB, 8].map(|len| endpoint.isend(pattern(len as u64, len), to(0).space(5)));
    let mut requests = [8, MIB].map(|len| endpoint.irecv(vec![0_u8; len], from_any().space(5)));
    assert!(!endpoint.unreceive(&mut sends[0], vec![0; 8]).unwrap());
    for (request, len) in requests.iter_mut().zip([8, MIB]).rev() {
        endpoint.wait(request).unwrap();
        fails(endpoint.unreceive(request, vec![0; 3]), InvalidInput, &["not as many"]);
        let other = Endpoint::open().unwrap().into_shared();
        fails(other.unreceive(request, pattern(0, len)), InvalidInput, &["another endpoint"]);
    }
    for (request, len) in requests.iter_mut().zip([8, MIB]).rev() {
        assert!(endpoint.unreceive(request, pattern(1 + len as u64, len)).unwrap());
        fails(request.result().unwrap(), Cancelled, &[]);
        assert!(!endpoint.unreceive(request, Vec::new()).unwrap());
    }
    for (seed, len) in [(9, 8), (1 + MIB as u64, MIB), (8, 8)] {
        assert!(endpoint.recv_vec::<u8>(from(0).space(5)).unwrap().0 == pattern(seed, len));
    }
    assert_eq!(endpoint.counters().unwrap().received(), 3);
}

#[test]
fn undoing_a_quick_or_a_truncated_receive() {
    let (endpoint, mut word) = (Endpoint::open().unwrap().into_shared(), [0_u8; 4]);
    // SAFETY: `word` outlives the request, which has ended when it is given.
    let buffer = unsafe { RawBuffer::new(word.as_mut_ptr().cast(), 4).host() };
    assert!(endpoint.try_recv(buffer, from(0)).is_none());
    endpoint.send("four", to(0)).unwrap();
    let mut quick = endpoint.try_recv(buffer, from(0)).unwrap();
    assert!(endpoint.unreceive(&mut quick, word.to_vec()).unwrap());

    let mut short = endpoint.irecv(vec![0_u8; 2], from(0));
    fails(endpoint.wait(&mut short), Truncated, &[]);
    assert!(endpoint.unreceive(&mut short, Vec::new()).unwrap());
    assert_eq!(short.into_buffer().unwrap(), b"fo");
    fails(endpoint.recv_vec::<u8>(from(0)), Withdrawn, &["too short a buffer"]);
}
