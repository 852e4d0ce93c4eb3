//! The message of the mode `column`: a column of a matrix of doubles that is eight wide.

use anyhow::{Result, bail};
use nearwire::{Endpoint, Layout, RawBuffer, Rung, from, to};

use super::CONTROL_TAG;
use crate::memory::{Memory, pattern};

/// The bytes of a piece.
pub const PIECE: usize = 8;
/// How many times its length a column spans.
pub const SPREAD: usize = 8;

/// A column of `len` bytes from the start of `memory`.
pub fn of(memory: &Memory, len: usize) -> Result<RawBuffer> {
    Ok(memory.laid_out(Layout::strided(PIECE, &[len / PIECE], &[(PIECE * SPREAD) as isize])?))
}

/// Swaps a column between two ranks, and checks its bytes and those between its pieces.
pub fn check(
    endpoint: &mut Endpoint,
    [ours, theirs]: &mut [Memory; 2],
    len: usize,
) -> Result<Rung> {
    let (rank, span) = (endpoint.rank(), len * SPREAD);
    let matrix = |rank| pattern(span).into_iter().map(move |byte| byte ^ rank as u8);
    // The gaps start unlike the sender's, so that copying them shows.
    let mut wanted: Vec<_> = matrix(1 - rank).map(|byte| !byte).collect();
    ours.write(&matrix(rank).collect::<Vec<_>>())?;
    theirs.write(&wanted)?;
    let (outgoing, mut incoming) = (of(ours, len)?, of(theirs, len)?);
    let (to, from) = (to(1 - rank).tag(CONTROL_TAG), from(1 - rank).tag(CONTROL_TAG));
    if rank == 0 {
        endpoint.send(&outgoing, to)?;
    }
    let status = endpoint.recv(&mut incoming, from)?;
    if rank == 1 {
        endpoint.send(&outgoing, to)?;
    }
    for row in wanted.chunks_mut(PIECE * SPREAD) {
        row[..PIECE].iter_mut().for_each(|byte| *byte = !*byte);
    }
    let mut found = vec![0; span];
    theirs.read(&mut found)?;
    if found != wanted {
        bail!("wrong data at {len} bytes");
    }
    Ok(status.rung())
}
