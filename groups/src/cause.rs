//! An error as one rank tells it to the others.

use nearwire::Error;
use nearwire::ErrorKind::{self, *};
use nearwire::Result;
use nearwire::extension::{error, within};

/// Any other becomes the first.
const KINDS: [ErrorKind; 10] = [
    System,
    InvalidInput,
    Limit,
    TimedOut,
    Cancelled,
    Truncated,
    PeerLost,
    BadBuffer,
    Driver,
    Incompatible,
];

/// Its kind, one more than the rank that it concerns, and its text.
pub fn encode(why: &Error, concerns: Option<usize>) -> Vec<u8> {
    let kind = KINDS.iter().position(|kind| *kind == why.kind()).unwrap_or(0);
    let [low, high] = concerns.map_or(0, |rank| rank as u16 + 1).to_le_bytes();
    [&[kind as u8, low, high], why.reason().as_bytes()].concat()
}

/// The bytes may come from a corrupt peer, and may be cut short or padded with zeros.
pub fn decode(bytes: &[u8]) -> Error {
    let (&[kind, low, high], text) = bytes.split_first_chunk().unwrap_or((&[0; 3], &[]));
    let kind = *KINDS.get(usize::from(kind)).unwrap_or(&System);
    let concerns = usize::from(u16::from_le_bytes([low, high])).checked_sub(1);
    error(kind, String::from_utf8_lossy(text).trim_end_matches('\0'), concerns)
}

/// An error that lies with a rank.
pub fn of_rank(why: &Error, rank: usize) -> Vec<u8> {
    encode(&within(why.clone(), format_args!("on rank {rank}")), Some(rank))
}

/// What a rank has to say, or why it has nothing.
pub fn wrap(own: Result<Vec<u8>>, rank: usize) -> Vec<u8> {
    match own {
        Ok(value) => [&[0], &value[..]].concat(),
        Err(why) => [vec![1], of_rank(&why, rank)].concat(),
    }
}

pub fn unwrap(said: &[u8]) -> Result<Vec<u8>> {
    match said.split_first() {
        Some((0, value)) => Ok(value.to_vec()),
        _ => Err(decode(said.get(1..).unwrap_or_default())),
    }
}
