//! A writer leaves a result on a shared board, and a record in the mailbox says that it is there.
//!
//! It is generic over [`Memory`], so the same code runs on mapped pages and under loom.

use nearwire_shm::{Full, Mailbox, Memory};

use crate::Version;

/// The bytes of a board.
pub const BYTES: usize = 8;
/// The kind of the record.
pub const POSTED: u8 = 1;

/// Puts `result` on the board, and tells the reader on `lane`.
pub fn post<M: Memory>(
    mailbox: &mut Mailbox<M>,
    lane: usize,
    board: &M,
    result: u64,
    version: Version,
) -> Result<(), Full> {
    let write = || board.write(0, &result.to_le_bytes());
    if version == Version::Corrected {
        write();
    }
    mailbox.send(lane, POSTED, &[], &[])?;
    // A record publishes only what came before it. This write nearly always wins the race anyway.
    if version == Version::Planted {
        write();
    }
    Ok(())
}

/// Reads the result, once the record has come.
pub fn read<M: Memory>(board: &M) -> u64 {
    let mut bytes = [0; BYTES];
    board.read(0, &mut bytes);
    u64::from_le_bytes(bytes)
}
