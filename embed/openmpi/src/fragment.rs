//! Fragments: the descriptors that Open MPI fills in and then sends.

use std::ptr::{self, NonNull};

use nearwire::link::Link;

use crate::abi::{self, Descriptor, Segment};

/// The most fragments that are kept for reuse.
const POOL_LIMIT: usize = 128;

#[repr(C)]
struct Parts {
    descriptor: Descriptor,
    /// The start of `buffer`, and then perhaps a piece of the user's own.
    segments: [Segment; 2],
    label: u64,
    /// Words, so that Open MPI's headers are aligned.
    buffer: Vec<u64>,
}

/// A fragment that we hold. Open MPI keeps pointers into it, so it is not a `Box`.
pub struct Fragment(NonNull<Parts>);

impl Fragment {
    /// # Safety
    /// The descriptor must be one that [`lend`](Self::lend) gave, which Open MPI has handed back.
    pub unsafe fn reclaim(descriptor: *mut Descriptor) -> Self {
        // SAFETY: it is the first field of its `Parts`.
        Self(unsafe { NonNull::new_unchecked(descriptor.cast()) })
    }

    /// Hands it to Open MPI.
    pub fn lend(self) -> *mut Descriptor {
        std::mem::ManuallyDrop::new(self).0.as_ptr().cast()
    }

    fn parts(&self) -> &Parts {
        // SAFETY: nobody else touches a fragment while we hold it.
        unsafe { self.0.as_ref() }
    }

    fn parts_mut(&mut self) -> &mut Parts {
        // SAFETY: as above.
        unsafe { self.0.as_mut() }
    }

    pub fn descriptor(&self) -> &Descriptor {
        &self.parts().descriptor
    }

    pub fn label(&self) -> u64 {
        self.parts().label
    }

    pub fn set_label(&mut self, label: u64) {
        self.parts_mut().label = label;
    }

    /// Where its own buffer starts.
    pub fn start(&self) -> *mut u8 {
        self.parts().segments[0].address
    }

    /// Keeps `len` bytes of its own buffer, and then perhaps a piece of the user's.
    pub fn set_pieces(&mut self, len: usize, users: Option<Segment>) {
        let Parts { descriptor, segments, .. } = self.parts_mut();
        segments[0].len = len;
        if let Some(users) = users {
            (segments[1], descriptor.segment_count) = (users, 2);
        }
    }

    /// Its bytes, in two pieces.
    pub fn pieces(&self) -> [&[u8]; 2] {
        self.parts().segments.map(|segment| match segment.len {
            0 => &[][..],
            // SAFETY: Open MPI may only shorten our buffer's segment, and it keeps the user's
            // bytes until we complete the fragment.
            len => unsafe { std::slice::from_raw_parts(segment.address, len) },
        })
    }
}

impl Drop for Fragment {
    fn drop(&mut self) {
        // SAFETY: it came from a `Box`, and we are its only holder.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

#[derive(Default)]
pub struct Pool(Vec<Fragment>);

impl Pool {
    /// A fragment with one segment of `len` bytes.
    pub fn take(&mut self, len: usize, flags: u32) -> Fragment {
        let mut fragment = self.0.pop().unwrap_or_else(|| {
            // SAFETY: these have only numbers and pointers that may be null.
            let (descriptor, segments) = unsafe { std::mem::zeroed() };
            let parts = Parts { descriptor, segments, label: 0, buffer: Vec::new() };
            Fragment(Box::leak(Box::new(parts)).into())
        });
        let start = fragment.0.as_ptr();
        let Parts { descriptor, segments, buffer, .. } = fragment.parts_mut();
        if buffer.len() < len.div_ceil(size_of::<u64>()) {
            *buffer = vec![0; len.div_ceil(size_of::<u64>()).next_power_of_two()];
        }
        segments[0] = Segment { address: buffer.as_mut_ptr().cast(), len };
        segments[1].len = 0;
        descriptor.segments = start.wrapping_byte_add(std::mem::offset_of!(Parts, segments)).cast();
        (descriptor.segment_count, descriptor.callback) = (1, None);
        (descriptor.flags, descriptor.order) = (flags, abi::NO_ORDER);
        fragment
    }

    /// A fragment of the BTL's own.
    pub fn take_filled(&mut self, label: u64, bytes: &[u8]) -> Fragment {
        let mut fragment = self.take(bytes.len(), abi::DES_BTL_OWNERSHIP);
        let parts = fragment.parts_mut();
        bytemuck::cast_slice_mut(&mut parts.buffer)[..bytes.len()].copy_from_slice(bytes);
        parts.label = label;
        fragment
    }

    /// A descriptor for Open MPI to fill in, or null if it would not fit in a record.
    pub fn lend(&mut self, len: usize, flags: u32) -> *mut Descriptor {
        if len <= Link::MAX_RECORD { self.take(len, flags).lend() } else { ptr::null_mut() }
    }

    /// Takes back a fragment that has been sent, unless Open MPI is to free it itself.
    pub fn retire(&mut self, fragment: Fragment) {
        match fragment.descriptor().flags & abi::DES_BTL_OWNERSHIP {
            0 => _ = fragment.lend(),
            _ => self.give(fragment),
        }
    }

    pub fn give(&mut self, fragment: Fragment) {
        if self.0.len() < POOL_LIMIT {
            self.0.push(fragment);
        }
    }
}
