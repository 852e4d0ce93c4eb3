//! The owners of opened things. Each closes what it holds when it is dropped.

use std::sync::atomic::AtomicU64;
// Relaxed throughout: these are statistics, and nothing is published through them.
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::table::Key;
use crate::backend::Life;
use crate::driver::Span;
use crate::handle::{Form, Piece};
use crate::{Counts, Handle};

/// What mappings share with their table, which they can outlive.
#[derive(Debug, Default)]
pub(super) struct Tally {
    /// Held while a mapping is opened, and while an uncached one is closed.
    pub opening: Mutex<()>,
    opens: AtomicU64,
    closes: AtomicU64,
    /// The threads that are closing retired mappings.
    pub closers: AtomicU64,
    bytes: AtomicU64,
}

impl Tally {
    pub fn counts(&self) -> Counts {
        let (closes, opens) = (self.closes.load(Relaxed), self.opens.load(Relaxed));
        let (imports, imported_bytes) = (opens.saturating_sub(closes), self.bytes.load(Relaxed));
        Counts { exports: 0, imports, imported_bytes, opens, closes }
    }
}

#[derive(Debug)]
pub(super) enum Opened {
    Legacy,
    Pieces(Box<[Piece]>),
    Pool(u64),
    Pointer { _pool: Arc<Mapping> },
}

/// An open mapping, or an open pool.
#[derive(Debug)]
pub(super) struct Mapping {
    pub key: Key,
    pub life: Life,
    pub opened: Opened,
    /// Where it lies in this process. Empty for a pool.
    pub span: Span,
    /// Where it lies in the exporter. Empty for a pool.
    pub origin: Span,
    /// The exporter's addresses by which it may be released. Empty for a pool.
    pub reservation: Span,
    /// Whether the table keeps it open. If not, the last user closes it.
    pub cached: bool,
    pub tally: Arc<Tally>,
}

impl Mapping {
    pub fn counted(self) -> Arc<Mapping> {
        self.tally.opens.fetch_add(1, Relaxed);
        self.tally.bytes.fetch_add(self.span.len, Relaxed);
        Arc::new(self)
    }

    /// Whether this still maps what a handle with the same key names.
    pub fn serves(&self, handle: &Handle) -> bool {
        let same = match (&self.opened, &handle.form) {
            (Opened::Pieces(mapped), Form::Pieces { pieces: named, .. }) => mapped[..] == named[..],
            _ => true,
        };
        same && !self.life.is_over()
    }

    fn has_id(&self, wanted: &dyn Fn(u64) -> bool) -> bool {
        match &self.opened {
            Opened::Pieces(pieces) => pieces.iter().any(|piece| wanted(piece.id)),
            _ => wanted(self.key.id),
        }
    }

    /// Whether the exporter has put the handle's allocation where this one was.
    pub fn is_replaced_by(&self, exporter: u128, handle: &Handle) -> bool {
        let named = |id| match &handle.form {
            Form::Pieces { pieces, .. } => pieces.iter().any(|piece| piece.id == id),
            _ => id == handle.allocation,
        };
        self.key.exporter == exporter && self.origin.overlaps(handle.extent) && !self.has_id(&named)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.life.release(|driver| match self.opened {
            Opened::Legacy => driver.close_legacy(self.span.start),
            Opened::Pieces(_) => driver.unmap_pieces(self.span),
            Opened::Pool(pool) => driver.close_pool(pool),
            Opened::Pointer { .. } => driver.close_pointer(self.span.start),
        });
        self.tally.closes.fetch_add(1, Relaxed);
        self.tally.bytes.fetch_sub(self.span.len, Relaxed);
    }
}

/// The pieces of a VMM range, while their descriptors arrive. Each is opened at once, so that a
/// range of many pieces never holds many descriptors.
#[derive(Debug)]
pub(super) struct Unfinished {
    pub life: Life,
    pub pieces: Box<[Piece]>,
    /// How often the table has aged since the last transfer that could want it ended, if it has.
    pub abandoned: Option<u8>,
    pub opened: Vec<Option<u64>>,
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        for piece in self.opened.iter().flatten() {
            self.life.release(|driver| driver.close_piece(*piece));
        }
    }
}
