//! Sends and receives 8-byte messages in one thread, for `scripts/instructions` to count.
//!
//! `instructions ROUNDS`. The variable `WAY` names the way when it is built, so that no other way's
//! calls change what is inlined: `blocking`, `posted`, `submitted`, `offered` or `link`.
#![allow(unsafe_code, reason = "a submitted operation takes a raw buffer")]

use std::hint::black_box;

use nearwire::link::Event;
use nearwire::{Builder, Endpoint, RawBuffer, Result, from, to};

#[inline(never)]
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

#[inline(never)]
fn through_endpoints(
    rounds: u64,
    round: impl Fn([&mut Endpoint; 2], [RawBuffer; 2], [usize; 2]) -> Result<()>,
) -> Result<()> {
    let (mut near, mut far) = (Endpoint::open()?, Endpoint::open()?);
    let peers = [near.connect(&far.address())?, far.connect(&near.address())?];
    let mut words = [0_u64; 2];
    let start = words.as_mut_ptr();
    // SAFETY: the words outlive the endpoints, and are touched only between operations.
    let buffers = [0, 1].map(|at| unsafe { RawBuffer::new(start.add(at).cast(), 8).host() });
    for number in 0..rounds {
        // SAFETY: no operation is pending, here and below.
        unsafe { start.write(number) };
        round([&mut near, &mut far], black_box(buffers), peers)?;
        // SAFETY: as above.
        assert_eq!(unsafe { start.add(1).read() }, number);
    }
    Ok(())
}

fn main() -> Result<()> {
    let rounds = std::env::args().nth(1).and_then(|it| it.parse().ok()).expect("give the rounds");
    let way = option_env!("WAY").unwrap_or("blocking");
    match way {
        "blocking" => through_endpoints(
            rounds,
            #[inline(always)]
            |[near, far], [source, mut target], peers| {
                near.send(&source, to(peers[0]))?;
                far.recv(&mut target, from(peers[1])).map(drop)
            },
        ),
        "posted" => through_endpoints(
            rounds,
            #[inline(always)]
            |[near, far], [source, target], peers| {
                let mut receive = far.irecv(target, from(peers[1]));
                let mut send = near.isend(source, to(peers[0]));
                near.wait(&mut send)?;
                far.wait(&mut receive).map(drop)
            },
        ),
        "submitted" => through_endpoints(
            rounds,
            #[inline(always)]
            |[near, far], [source, target], peers| {
                assert!(far.submit_recv(target, from(peers[1]), 0).is_none());
                near.submit_send(source, to(peers[0]), 0).expect("the lane has room")?;
                loop {
                    if let Some(completion) = far.poll()? {
                        return completion.result.map(drop);
                    }
                }
            },
        ),
        "offered" => through_endpoints(
            rounds,
            #[inline(always)]
            |[near, far], [source, mut target], peers| {
                assert!(near.submit_send(source, to(peers[0]).synchronous(), 0).is_none());
                far.progress()?;
                far.recv(&mut target, from(peers[1]))?;
                loop {
                    if let Some(completion) = near.poll()? {
                        return completion.result.map(drop);
                    }
                }
            },
        ),
        "link" => through_links(rounds),
        _ => panic!("{way:?} is not a way"),
    }
}
