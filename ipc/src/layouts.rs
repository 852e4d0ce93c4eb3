//! Classifying a buffer that has a layout.

use nearwire_layout::{End, Form, Piece};

use crate::error::Result;
use crate::{Buffer, Error, Gpus, Kind};

impl Gpus {
    /// [`classify`](Gpus::classify) or, if `on_gpu`, [`classify_device`](Gpus::classify_device), for
    /// bytes with any layout. Pinned memory that has one counts as host memory, which the CPU packs.
    #[inline]
    pub fn classify_at(&self, end: End, len: u64, on_gpu: bool) -> Result<Buffer> {
        match (end.1.is_contiguous(), on_gpu) {
            (true, true) => self.classify_device(end.0, len),
            (true, false) => self.classify(end.0, len),
            (false, _) => self.classify_laid_out(end, len, on_gpu),
        }
    }

    fn classify_laid_out(&self, (address, cursor): End, len: u64, on_gpu: bool) -> Result<Buffer> {
        let span = cursor.span(len);
        let whole = self.classify(address, span);
        let found = match cursor.shape().map(|shape| &shape.form) {
            _ if whole.as_ref().is_ok_and(is_on_gpu) => whole.map(Some),
            Some(Form::Pieces(pieces)) => self.classify_pieces(address, pieces),
            // A stride of the wrong sign puts the lowest byte below the allocation.
            Some(&Form::Strided { first, .. }) => whole
                .and_then(|_| self.check_on_host(address, [first, span - 1]))
                .map_err(|why| blame("the layout", why)),
            None => Ok(None),
        };
        match found? {
            Some(found) => Ok(Buffer { address, len, cursor, ..found }),
            None => {
                if on_gpu {
                    self.classify_device(address, 1)?;
                }
                Ok(Buffer::host_at((address, cursor), len))
            }
        }
    }

    fn check_on_host(&self, lowest: u64, offsets: [u64; 2]) -> Result<Option<Buffer>> {
        for offset in offsets {
            let byte = self.classify(lowest + offset, 1)?;
            if is_on_gpu(&byte) {
                let (before, kind) = (byte.extent.start.saturating_sub(lowest), byte.kind);
                let text = format!("its lowest byte lies {before} bytes before its {kind} memory");
                return Err(Error::bad_buffer(text));
            }
        }
        Ok(None)
    }

    /// `None` if the CPU may touch them all.
    fn classify_pieces(&self, address: u64, pieces: &[Piece]) -> Result<Option<Buffer>> {
        let (mut first, mut start) = (None::<Buffer>, 0);
        for piece in pieces {
            let len = piece.end - std::mem::replace(&mut start, piece.end);
            let found = self.classify(address + piece.limit - len, len);
            let found = found.map_err(|why| blame("a piece", why))?;
            if is_on_gpu(&found) && first.get_or_insert(found).place != found.place {
                return Err(Error::bad_buffer(
                    "the pieces lie on several GPUs, or in several contexts".into(),
                ));
            }
        }
        Ok(first.map(|it| Buffer {
            kind: Kind::Mixed,
            exportable: false,
            copies_block: false,
            ..it
        }))
    }
}

/// A failure of the driver's says nothing of where the bytes lie.
fn blame(what: &str, why: Error) -> Error {
    if why.is_bad_buffer() { why.during(format_args!("{what} leaves its allocation")) } else { why }
}

fn is_on_gpu(buffer: &Buffer) -> bool {
    !matches!(buffer.kind, Kind::Host | Kind::Pinned)
}
