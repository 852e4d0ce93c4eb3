//! Mapping VMM pieces.

use super::api::{Access, Api, Location, READ_WRITE};
use crate::driver::Span;
use crate::error::Result;
use crate::symbols::output;

impl Api {
    /// Maps pieces one after another in a fresh range. A failure leaves nothing behind.
    pub fn map_pieces(&self, pieces: &[(u64, u64)], ordinal: u32) -> Result<u64> {
        let total = pieces.iter().map(|(_, len)| len).sum();
        let start = output(|start| self.cuMemAddressReserve(start, total, 0, 0, 0))?;
        let mut mapped = 0;
        let outcome = pieces
            .iter()
            .try_for_each(|&(piece, len)| {
                self.cuMemMap(start + mapped, len, 0, piece, 0).map(|()| mapped += len)
            })
            // SAFETY: the list has one entry.
            .and_then(|()| unsafe {
                self.cuMemSetAccess(start, total, &Access(Location::gpu(ordinal), READ_WRITE), 1)
            });
        if let Err(failure) = outcome {
            let _ = self.cuMemUnmap(start, mapped);
            let _ = self.cuMemAddressFree(start, total);
            return Err(failure.into());
        }
        Ok(start)
    }

    pub fn unmap_pieces(&self, span: Span) -> Result<()> {
        self.cuMemUnmap(span.start, span.len)?;
        Ok(self.cuMemAddressFree(span.start, span.len)?)
    }
}
