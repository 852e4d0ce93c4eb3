//! Records that wait for space, and those that go through the lane in pieces.
#![allow(unsafe_code, reason = "views a record that was put together in private memory")]

use std::ptr::NonNull;

use bytemuck::bytes_of;
use nearwire_shm::{MAX_HEAD, Mailbox, Mapped, Memory, Record};

use crate::link::wire::{self, Checked, Corrupt, Piece, kind};

/// A record that waits for space.
#[derive(Debug)]
pub(super) struct Queued {
    kind: u8,
    head_len: usize,
    /// The head, then the body.
    bytes: Vec<u8>,
    /// For a record that goes in pieces, the bytes that have gone.
    trickled: Option<usize>,
}

impl Queued {
    pub fn new(kind: u8, head: &[u8], body: &[u8], in_pieces: bool) -> Self {
        let (bytes, trickled) = ([head, body].concat(), in_pieces.then_some(0));
        Self { kind, head_len: head.len(), bytes, trickled }
    }

    pub fn begins(&self, kind: u8, start: &[u8]) -> bool {
        self.kind == kind && self.bytes.starts_with(start)
    }

    pub fn is_in_pieces(&self) -> bool {
        self.trickled.is_some()
    }

    /// Sends what there is room for, and returns whether that was all.
    pub fn send(&mut self, mailbox: &mut Mailbox<Mapped>, lane: usize, moved: &mut bool) -> bool {
        let Some(sent) = &mut self.trickled else {
            let (head, body) = self.bytes.split_at(self.head_len);
            let sent = mailbox.send(lane, self.kind, head, body).is_ok();
            *moved |= sent;
            return sent;
        };
        for part in self.bytes[*sent..].chunks(mailbox.max_inline()) {
            let (total, head_len) = (self.bytes.len() as u32, self.head_len as u8);
            let piece = Piece { total, kind: self.kind, head_len, first: (*sent == 0).into() };
            if mailbox.send(lane, kind::PIECE, bytes_of(&piece), part).is_err() {
                return false;
            }
            *sent += part.len();
            *moved = true;
        }
        true
    }
}

/// Adds a piece to its record, and returns that record once it is whole. It then lies in `assembled`.
pub(super) fn assemble(
    record: &Record<Mapped>,
    assembly: &mut Vec<u8>,
    assembled: &mut Vec<u8>,
    max_body: usize,
) -> Checked<Option<Record<Mapped>>> {
    let Piece { total, kind, head_len, first } = wire::head(record)?;
    let (total, head_len) = (total as usize, usize::from(head_len));
    if first != 0 {
        assembly.clear();
    }
    let (start, end) = (assembly.len(), assembly.len() + record.body.len());
    if kind >= kind::OWN
        || head_len > MAX_HEAD.min(total)
        || total > head_len + max_body
        || end > total
    {
        return Err(Corrupt("the pieces of a record do not fit together"));
    }
    assembly.resize(end, 0);
    record.body.read(0, &mut assembly[start..]);
    if end < total {
        return Ok(None);
    }
    *assembled = std::mem::take(assembly);
    // SAFETY: `assembled` is left alone until the next poll, by when the record is released.
    let whole = unsafe { Mapped::new(NonNull::from(&mut assembled[..]).cast(), total) };
    let (head, body) = (whole.slice(0, head_len), whole.slice(head_len, total - head_len));
    Ok(Some(Record { lane: record.lane, kind, staged: true, head, body }))
}
