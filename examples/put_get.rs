//! One-sided transfers on a link: rank 0 exposes a table, and each other rank gets a row of it,
//! doubles the row and puts it back.
//!
//! ```text
//! cargo build --release --example put_get
//! cargo run --release -- run -n 3 target/release/examples/put_get
//! ```
#![allow(unsafe_code, reason = "put and get take raw buffers")]

use nearwire::link::{Access, Event, Key, Link};
use nearwire::{Buffer, BufferMut, Builder, Result, Rung};

const ROW: usize = 1 << 18;

// The labels of the two records.
const KEY: u64 = 0;
const DONE: u64 = 1;

fn main() -> Result<()> {
    let link = Builder::new().launch().open_link()?;
    // The memory is made here so that it outlives the link, even when an error ends the work.
    // Dropping a link waits for any copy that is under way.
    if link.rank() == 0 {
        let mut table: Vec<_> = (0..((link.size() - 1) * ROW) as u32).collect();
        own(link, &mut table)
    } else {
        double_a_row(link, &mut vec![0; ROW])
    }
}

fn own(mut link: Link, table: &mut [u32]) -> Result<()> {
    // SAFETY: the table outlives the link, and is left alone until it has been withdrawn.
    let exposure = link.expose(unsafe { table.raw_mut() }, Access::ReadWrite, 0)?;
    for peer in 1..link.size() {
        send(&mut link, peer, KEY, &exposure.key().to_bytes())?;
    }
    // Waiting is also what serves the transfers that need this side's help.
    let mut working: Vec<_> = (1..link.size()).collect();
    while !working.is_empty() {
        match link.wait(None)? {
            Some(Event::Record { peer, label: DONE, .. }) => working.retain(|it| *it != peer),
            Some(Event::Lost { peer, error, .. }) if working.contains(&peer) => return Err(error),
            _ => {}
        }
    }
    link.withdraw(exposure)?;
    while !matches!(link.wait(None)?, Some(Event::Withdrawn { .. })) {}
    assert!((0..).zip(&*table).all(|(at, value)| *value == 2 * at));
    println!("all {} values are doubled", table.len());
    Ok(())
}

fn double_a_row(mut link: Link, row: &mut [u32]) -> Result<()> {
    while !matches!(next(&mut link)?, Event::Record { peer: 0, label: KEY, .. }) {}
    let key = Key::from_bytes(&link.payload().to_vec())?;
    let offset = ((link.rank() - 1) * size_of_val(row)) as u64;

    // SAFETY: the key is as rank 0 sent it, and the row is left alone until the get has ended.
    unsafe { link.get(0, &key, offset, row.raw_mut(), 0) }?;
    let got = transferred(&mut link)?;
    row.iter_mut().for_each(|value| *value *= 2);
    // SAFETY: likewise.
    unsafe { link.put(0, &key, offset, row.raw(), 0) }?;
    let put = transferred(&mut link)?;

    // The row is free now, but only a flush says that it has landed.
    link.flush(0, 0)?;
    loop {
        if let Event::Flushed { result, .. } = next(&mut link)? {
            break result?;
        }
    }
    println!("rank {} got its row by {got} and put it by {put}", link.rank());
    send(&mut link, 0, DONE, &[])
}

fn send(link: &mut Link, peer: usize, label: u64, bytes: &[u8]) -> Result<()> {
    let sent = link.send(peer, label, bytes)?;
    assert!(sent, "a lane that holds so few records has room");
    Ok(())
}

/// The next event, unless rank 0 is lost.
fn next(link: &mut Link) -> Result<Event> {
    loop {
        match link.wait(None)? {
            Some(Event::Lost { peer: 0, error, .. }) => return Err(error),
            Some(event) => return Ok(event),
            None => {}
        }
    }
}

fn transferred(link: &mut Link) -> Result<Rung> {
    loop {
        if let Event::Transferred { result, .. } = next(link)? {
            return result;
        }
    }
}
