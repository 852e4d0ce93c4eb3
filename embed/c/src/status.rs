//! Rungs, and what became of a message.

use std::ffi::{c_char, c_int};

use nearwire::{Error, Rung, Status};

use crate::error::{Failure, NW_OK, Out};

/// No rung: nothing was carried. Given to nw_get_counts(), all rungs.
pub const NW_RUNG_NONE: c_int = 0;
/// In the lane itself.
pub const NW_RUNG_INLINE: c_int = 1;
/// One copy, between two buffers of one process.
pub const NW_RUNG_LOCAL: c_int = 2;
/// One copy in user space, to or from memory that nw_alloc() gave.
pub const NW_RUNG_SHARED_HEAP: c_int = 3;
/// One copy by the kernel.
pub const NW_RUNG_KERNEL_COPY: c_int = 4;
/// One device copy, through a handle to one of the two buffers.
pub const NW_RUNG_GPU_IPC: c_int = 5;
/// Two device copies, through a device buffer of the library.
pub const NW_RUNG_GPU_BOUNCE: c_int = 6;
/// Two copies, through shared host buffers. It serves everything, always.
pub const NW_RUNG_STAGED: c_int = 7;

/// The name of a rung in settings and messages, such as "kernel-copy". "none" for any other number.
#[unsafe(no_mangle)]
pub extern "C" fn nw_rung_name(rung: c_int) -> *const c_char {
    let name = match rung {
        NW_RUNG_INLINE => c"inline",
        NW_RUNG_LOCAL => c"local",
        NW_RUNG_SHARED_HEAP => c"shared-heap",
        NW_RUNG_KERNEL_COPY => c"kernel-copy",
        NW_RUNG_GPU_IPC => c"gpu-ipc",
        NW_RUNG_GPU_BOUNCE => c"gpu-bounce",
        NW_RUNG_STAGED => c"staged",
        _ => c"none",
    };
    name.as_ptr()
}

/// These numbers are fixed, whatever the order of the ladder.
#[inline(always)]
pub(crate) fn rung_number(rung: Rung) -> c_int {
    match rung {
        Rung::Inline => NW_RUNG_INLINE,
        Rung::Local => NW_RUNG_LOCAL,
        Rung::SharedHeap => NW_RUNG_SHARED_HEAP,
        Rung::KernelCopy => NW_RUNG_KERNEL_COPY,
        Rung::GpuIpc => NW_RUNG_GPU_IPC,
        Rung::GpuBounce => NW_RUNG_GPU_BOUNCE,
        Rung::Staged => NW_RUNG_STAGED,
        _ => NW_RUNG_NONE,
    }
}

/// A message that was sent, received or found. After a failure it has what is known, if anything.
#[derive(Debug, Default)]
#[repr(C)]
pub struct nw_status {
    /// The other end, or NW_ANY_PEER if none is known.
    pub peer: i64,
    /// Its tag.
    pub tag: u64,
    /// Its length in bytes, as it was sent.
    pub len: usize,
    /// The sender's nw_options.data.
    pub data: u32,
    /// The NW_RUNG_* that carried it.
    pub rung: c_int,
    /// For later releases.
    pub reserved: [u64; 2],
}

impl nw_status {
    #[inline(always)]
    fn of(status: &Status) -> Self {
        let (peer, rung) = (status.peer() as i64, rung_number(status.rung()));
        Self {
            peer,
            tag: status.tag(),
            len: status.len(),
            data: status.data(),
            rung,
            reserved: [0; 2],
        }
    }

    pub(crate) fn blank(peer: Option<usize>) -> Self {
        Self { peer: peer_or_any(peer), ..Self::default() }
    }

    /// The code and the status of an operation's end.
    #[inline(always)]
    pub(crate) fn of_result(result: nearwire::Result<Status>) -> (c_int, Self) {
        #[cold]
        fn of_error(error: Error) -> (c_int, nw_status) {
            let known = error.status().as_ref().map(nw_status::of);
            let status = known.unwrap_or_else(|| nw_status::blank(error.peer()));
            (Failure::from(error).0, status)
        }
        result.map_or_else(of_error, |status| (NW_OK, Self::of(&status)))
    }

    /// Writes the status if it is wanted, and returns the code.
    #[inline(always)]
    pub(crate) fn report(result: nearwire::Result<Status>, out: Out<Self>) -> c_int {
        match out {
            None => result.map_or_else(|error| Failure::from(error).0, |_| NW_OK),
            Some(out) => {
                let (code, status) = Self::of_result(result);
                out.write(status);
                code
            }
        }
    }
}

pub(crate) fn peer_or_any(peer: Option<usize>) -> i64 {
    peer.map_or(crate::options::NW_ANY_PEER, |peer| peer as i64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rung_has_a_number_and_its_own_name() {
        for rung in Rung::ALL {
            // SAFETY: it is a static string.
            let name = unsafe { std::ffi::CStr::from_ptr(nw_rung_name(rung_number(*rung))) };
            assert_eq!(name.to_str(), Ok(rung.name()));
        }
    }
}
