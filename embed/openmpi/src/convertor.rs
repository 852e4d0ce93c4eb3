//! Getting a message's bytes out of Open MPI's convertor.

use crate::abi::{CONVERTOR_NO_OP, CONVERTOR_ON_DEVICE, Convertor};
use crate::host::Host;

impl Convertor {
    /// Whether its bytes are in one piece of host memory.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        self.flags & (CONVERTOR_NO_OP | CONVERTOR_ON_DEVICE) == CONVERTOR_NO_OP
    }

    /// Where the next byte of a plain convertor is.
    ///
    /// # Safety
    /// It must have been prepared for a send.
    #[inline(always)]
    pub unsafe fn position(&self) -> *const u8 {
        // SAFETY: a prepared convertor holds its datatype.
        let lower_bound = unsafe { (*self.datatype).true_lb };
        self.base.wrapping_add(self.converted).wrapping_offset(lower_bound)
    }
}

/// Packs up to `len` bytes at `target`, and returns how many that was, or `None` if Open MPI
/// failed. With a null target a plain convertor only moves on.
///
/// # Safety
/// The convertor must have been prepared for a send, and a target must have room.
pub unsafe fn pack(
    host: &Host,
    convertor: *mut Convertor,
    target: *mut u8,
    mut len: usize,
) -> Option<usize> {
    let mut room = libc::iovec { iov_base: target.cast(), iov_len: len };
    // SAFETY: the caller's promise.
    (unsafe { (host.pack)(convertor, &mut room, &mut 1, &mut len) } >= 0).then_some(len)
}
