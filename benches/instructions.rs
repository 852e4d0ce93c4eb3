//! Sends and receives 8-byte messages in one thread, for `scripts/instructions` to count.
//!
//! `instructions WAY ROUNDS`, where the way is `blocking`, `posted`, `submitted` or `link`.
#![allow(unsafe_code, reason = "a submitted operation takes a raw buffer")]

use std::hint::black_box;

use nearwire::link::Event;
use nearwire::{Builder, Endpoint, RawBuffer, Result, from, to};

fn through_links(rounds: u64) -> Result<()> {
    let (mut near, mut far) = (Builder::new().open_link()?, Builder::new().open_link()?);
    let (peer, mut word) = (near.connect(&far.address())?, [0; 8]);
    far.connect(&near.address())?;
    for round in 0..rounds {
        assert!(near.send(peer, 1, black_box(&round.to_ne_bytes()))?);
        while !matches!(far.poll()?, Some(Event::Record { .. })) {}
        far.payload().read(0, &mut word);
        assert_eq!(word, round.to_ne_bytes());
    }
    Ok(())
}

fn through_endpoints(way: &str, rounds: u64) -> Result<()> {
    let (mut near, mut far) = (Endpoint::open()?, Endpoint::open()?);
    let (to, from) = (to(near.connect(&far.address())?), from(far.connect(&near.address())?));
    let mut words = [0_u64; 2];
    let start = words.as_mut_ptr();
    // SAFETY: the words outlive the endpoints, and are touched only between operations.
    let [source, mut target] =
        [0, 1].map(|at| unsafe { RawBuffer::new(start.add(at).cast(), 8).host() });
    let mut run = |round: &mut dyn FnMut(&mut Endpoint, &mut Endpoint) -> Result<()>| {
        (0..rounds).try_for_each(|number| {
            // SAFETY: no operation is pending, here and below.
            unsafe { start.write(number) };
            round(&mut near, &mut far)?;
            // SAFETY: as above.
            assert_eq!(unsafe { start.add(1).read() }, number);
            Ok(())
        })
    };
    match way {
        "blocking" => run(&mut |near, far| {
            near.send(black_box(&source), to)?;
            far.recv(black_box(&mut target), from).map(drop)
        }),
        "posted" => run(&mut |near, far| {
            let mut receive = far.irecv(black_box(target), from);
            let mut send = near.isend(black_box(source), to);
            near.wait(&mut send)?;
            far.wait(&mut receive).map(drop)
        }),
        "submitted" => run(&mut |near, far| {
            assert!(far.submit_recv(black_box(target), from, 0).is_none());
            near.submit_send(black_box(source), to, 0).expect("the lane has room")?;
            loop {
                if let Some(completion) = far.poll()? {
                    return completion.result.map(drop);
                }
            }
        }),
        _ => panic!("{way:?} is not a way"),
    }
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [way, rounds] = &arguments[..] else { panic!("usage: instructions WAY ROUNDS") };
    let rounds = rounds.parse().expect("the rounds are a number");
    if way == "link" { through_links(rounds) } else { through_endpoints(way, rounds) }
}
