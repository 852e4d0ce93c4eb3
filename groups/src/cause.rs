//! An error as one rank tells it to the others.

use nearwire::Error;
use nearwire::ErrorKind::{self, *};
use nearwire::extension::error;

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
