//! Buffers of every kind, and the bytes that go in them.
#![allow(unsafe_code, reason = "GPU memory is given by its address")]

use std::ops::DerefMut;
use std::sync::LazyLock;

use nearwire::sim::{Allocator, GpuRuntime, SimDriver};
use nearwire::{HostBuffer, RawBuffer};

use crate::plan::LONGEST;

pub const POISON: u8 = 0xa5;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let byte = |at: u64| (at.wrapping_mul(at).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8;
    (0..(LONGEST + 4096) as u64).map(byte).collect()
});

pub fn payload(id: usize, len: usize) -> &'static [u8] {
    &NOISE[1 + id * 7..][..len]
}

pub enum Memory {
    Host(Box<dyn DerefMut<Target = [u8]>>),
    Gpu(u64, usize),
}

impl Memory {
    pub fn new(
        gpu: &SimDriver,
        allocator: Option<Allocator>,
        heap: Option<HostBuffer>,
        bytes: &[u8],
    ) -> Self {
        let address = allocator.and_then(|it| gpu.alloc(it, bytes.len() as u64).ok());
        // A ruined context allocates nothing.
        match address.filter(|address| gpu.write(*address, bytes).is_ok()) {
            Some(address) => Self::Gpu(address, bytes.len()),
            None => Self::Host(match heap {
                Some(mut buffer) => {
                    buffer.copy_from_slice(bytes);
                    Box::new(buffer)
                }
                None => Box::new(bytes.to_vec()),
            }),
        }
    }

    pub fn raw(&mut self) -> RawBuffer {
        // SAFETY: each buffer is kept for longer than its endpoint or link, and is written only
        // once its operation has ended. All ranks run in one thread, so no read races.
        unsafe {
            match self {
                Self::Host(bytes) => RawBuffer::new(bytes.as_mut_ptr().cast(), bytes.len()).host(),
                Self::Gpu(address, len) => RawBuffer::new(*address as _, *len),
            }
        }
    }

    /// `None` in a ruined context.
    pub fn read(&self, gpu: &SimDriver) -> Option<Vec<u8>> {
        match self {
            Self::Host(bytes) => Some(bytes.to_vec()),
            Self::Gpu(address, len) => gpu.read_vec(*address, *len).ok(),
        }
    }

    /// A late read then delivers wrong bytes, and a late write spoils these.
    pub fn poison(&mut self, gpu: &SimDriver) {
        match self {
            Self::Host(bytes) => bytes.fill(POISON),
            Self::Gpu(address, len) => drop(gpu.write(*address, &vec![POISON; *len])),
        }
    }

    pub fn check_poison(&self, gpu: &SimDriver) {
        let is_whole = self.read(gpu).is_none_or(|bytes| bytes == vec![POISON; bytes.len()]);
        assert!(is_whole, "a buffer was written after it was handed back");
    }
}
