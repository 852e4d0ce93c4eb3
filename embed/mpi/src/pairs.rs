//! Reductions of pairs that end in padding, such as `MPI_DOUBLE_INT`.
//!
//! A group reads and writes whole structures. The padding is no part of the datatype, so it may be
//! a field of the caller's, or lie past the end of a mapping.
#![allow(unsafe_code, reason = "copies from and to the caller's memory")]

use crate::buffers::{Buffer, Bytes};
use crate::layer::Layer;

/// A value of 8 bytes and its index.
type Pair = [u8; 12];
const EXTENT: usize = 16;

/// A copy of the caller's pairs, with padding of its own.
pub struct Padded {
    address: usize,
    pairs: Vec<[u8; EXTENT]>,
}

impl Padded {
    /// Points `bytes`, which are those of the buffer, at a copy. `None` if they are null or on a GPU,
    /// or if there is no memory.
    #[inline(never)]
    pub fn replace(layer: &Layer, buffer: &Option<Buffer>, bytes: &mut Bytes) -> Option<Self> {
        let (address, count, mut pairs) = (bytes.address, bytes.len / EXTENT, Vec::new());
        let is_on_gpu = layer.has_gpu && buffer.as_ref().is_some_and(|it| it.gpu(layer).is_some());
        if is_on_gpu || address == 0 && count != 0 {
            return None;
        }
        pairs.try_reserve_exact(count).ok()?;
        pairs.extend((0..count).map(|index| {
            let mut whole = [0; EXTENT];
            // SAFETY: the caller has lent this host memory to the call, and bytes need no alignment.
            whole[..size_of::<Pair>()].copy_from_slice(unsafe { &*at(address, index) });
            whole
        }));
        bytes.address = pairs.as_mut_ptr() as usize;
        Some(Self { address, pairs })
    }

    /// Ends the call whose target it stands for.
    pub fn write_back(self) {
        for (index, whole) in self.pairs.iter().enumerate() {
            // SAFETY: as above, and a structure starts with its pair.
            unsafe { at(self.address, index).write(whole.as_ptr().cast::<Pair>().read()) };
        }
    }
}

fn at(address: usize, index: usize) -> *mut Pair {
    (address + index * EXTENT) as *mut Pair
}
