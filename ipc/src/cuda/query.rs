//! Telling the kinds of CUDA memory apart, in one call.

use super::api::attribute::*;
use super::api::{self, Api, POSIX_DESCRIPTOR};
use crate::Kind;
use crate::driver::{Attributes, Context, Span};
use crate::error::Result;
use crate::symbols::Failure;

const ALL: [u32; 13] = [
    MEMORY_TYPE,
    IS_MANAGED,
    IS_LEGACY_CAPABLE,
    HANDLE_TYPES,
    CONTEXT,
    ORDINAL,
    BUFFER_ID,
    RANGE_START,
    RANGE_SIZE,
    POOL,
    MAPPING_START,
    MAPPING_SIZE,
    SYNC_MEMOPS,
];

/// Whether the driver has not started, could not, or has ended, so that there is no GPU memory.
pub(super) fn is_not_running(failure: Failure) -> bool {
    matches!(failure.code, 3 | 4 | 34 | 35 | 100 | 802..=804)
}

impl Api {
    #[inline]
    pub(super) fn query(&self, address: u64) -> Result<Option<Attributes>> {
        let values = match self.attributes(&ALL, address) {
            Err(Failure { code: 1, .. }) => self.query_older(address),
            values => values,
        };
        let [
            memory,
            managed,
            legacy,
            handles,
            context,
            ordinal,
            id,
            start,
            len,
            pool,
            piece,
            piece_len,
            marked,
        ] = match values {
            Ok([0, ..]) => return Ok(None),
            Ok(values) => values,
            Err(failure) if is_not_running(failure) => return Ok(None),
            Err(failure) => return Err(failure.into()),
        };
        let reservation = Span { start, len };
        let on_gpu = memory as u32 == api::DEVICE;
        let by_descriptor = on_gpu && handles as u32 & POSIX_DESCRIPTOR != 0;
        let (kind, exportable, extent) = match () {
            () if managed != 0 => (Kind::Managed, false, reservation),
            () if pool != 0 => (Kind::Pool, by_descriptor, reservation),
            () if context == 0 && piece_len == 0 => (Kind::Vmm, false, reservation),
            () if context == 0 => (Kind::Vmm, by_descriptor, Span { start: piece, len: piece_len }),
            () if on_gpu => (Kind::Device, legacy != 0, reservation),
            () => (Kind::Pinned, false, reservation),
        };
        // Memory that is located on the host may belong to no GPU.
        let ordinal = (ordinal as i32).max(0) as u32;
        let context = Context(context);
        // Pool memory accepts the mark, and its copies ignore it.
        let copies_block = marked != 0 && matches!(kind, Kind::Device | Kind::Managed);
        Ok(Some(Attributes {
            kind,
            exportable,
            copies_block,
            context,
            ordinal,
            id,
            extent,
            reservation,
            pool,
        }))
    }

    /// Asks for the attributes one by one, of a driver that lacks some. Without the bounds of its
    /// pieces, VMM memory passes for one allocation that cannot be exported.
    #[cold]
    fn query_older(&self, address: u64) -> Result<[u64; 13], Failure> {
        let mut values = [0; 13];
        for (value, name) in values.iter_mut().zip(ALL) {
            match self.attributes(&[name], address) {
                Ok([answer]) => *value = answer,
                Err(Failure { code: 1, .. }) if name != MEMORY_TYPE => {}
                Err(failure) => return Err(failure),
            }
        }
        Ok(values)
    }
}
