//! The buffers of `demo`, `bench` and `doctor`, in host memory or from any GPU allocator.
#![allow(unsafe_code, reason = "hands the library raw GPU pointers")]

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use nearwire::{Builder, Endpoint, Layout, RawBuffer};
use nearwire_testbed::app::{self, Allocator, App};
use nearwire_testbed::sim::SimDriver;

const PAGE: usize = 4096;

/// Where a buffer comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The program's own heap.
    Host,
    /// The library's shared heap.
    Heap,
    /// A GPU driver.
    Gpu(Allocator),
}

impl Kind {
    /// Every kind.
    pub fn all() -> impl Iterator<Item = Self> {
        [Self::Host, Self::Heap].into_iter().chain(Allocator::ALL.iter().copied().map(Self::Gpu))
    }

    /// Whether it comes from a GPU driver.
    pub fn is_gpu(self) -> bool {
        matches!(self, Self::Gpu(_))
    }

    /// The kind with this name.
    pub fn parse(name: &str) -> Result<Self, String> {
        Self::all().find(|kind| kind.to_string().eq_ignore_ascii_case(name)).ok_or_else(|| {
            let names: Vec<_> = Self::all().map(|kind| kind.to_string()).collect();
            format!("the kinds are {}", names.join(", "))
        })
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.pad("host"),
            Self::Heap => f.pad("heap"),
            Self::Gpu(allocator) => allocator.fmt(f),
        }
    }
}

/// Starts this machine's GPU driver, as an application would.
pub fn real_gpu() -> Result<Arc<dyn App>> {
    match app::cuda().or_else(|cuda| app::hip().map_err(|hip| format!("{cuda}; {hip}"))) {
        Ok(gpu) if gpu.gpu_count() != 0 => Ok(gpu),
        Ok(_) => bail!("the GPU driver shows no device"),
        Err(why) => {
            bail!("this machine has no usable GPU ({why}); --simulate uses a simulated one")
        }
    }
}

/// Makes a simulated driver, and a builder of endpoints that use it.
pub fn simulated_gpu() -> (Builder, Arc<dyn App>) {
    let driver = SimDriver::builder().build();
    (Builder::new().simulated_gpu(Arc::clone(&driver)), driver)
}

/// Bytes that differ with their offset and with the length of the whole.
pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at.wrapping_mul(2_654_435_761).wrapping_add(len) >> 13) as u8).collect()
}

/// A page-aligned buffer that lasts as long as the process, so its raw views are always valid.
#[derive(Debug)]
pub struct Memory {
    address: u64,
    len: usize,
    gpu: Option<Arc<dyn App>>,
}

impl Memory {
    /// Allocates `len` bytes of host memory.
    pub fn host(len: usize) -> Self {
        let bytes = vec![1_u8; len + PAGE].leak();
        Self { address: (bytes.as_mut_ptr() as u64).next_multiple_of(PAGE as u64), len, gpu: None }
    }

    /// Allocates `len` bytes of any kind. Only a GPU kind needs `gpu`.
    pub fn new(
        kind: Kind,
        len: usize,
        endpoint: &Endpoint,
        gpu: Option<&Arc<dyn App>>,
    ) -> Result<Self> {
        let allocator = match kind {
            Kind::Host => return Ok(Self::host(len)),
            Kind::Heap => {
                let bytes = Box::leak(Box::new(endpoint.alloc::<u8>(len)?));
                bytes.fill(1);
                return Ok(Self { address: bytes.as_mut_ptr() as u64, len, gpu: None });
            }
            Kind::Gpu(allocator) => allocator,
        };
        let gpu = Arc::clone(gpu.context("there is no GPU")?);
        let address = gpu.alloc(allocator, len as u64);
        let address = address.with_context(|| format!("cannot allocate {kind} memory"))?;
        Ok(Self { address, len, gpu: Some(gpu) })
    }

    /// Part of it, for a send or a receive. Host memory is stated to be so, as a Rust slice
    /// would be. The library has to find out what GPU memory is.
    pub fn raw(&self, range: Range<usize>) -> RawBuffer {
        assert!(range.end <= self.len, "a view runs past its buffer");
        // SAFETY: the memory is never freed, and callers touch it only between operations.
        self.stated(unsafe {
            RawBuffer::new((self.address + range.start as u64) as _, range.len())
        })
    }

    /// The same for the bytes that a layout puts at their offsets from its start.
    pub fn laid_out(&self, layout: Layout) -> RawBuffer {
        let Range { start, end } = layout.bounds();
        assert!(start >= 0 && end as usize <= self.len, "a view runs past its buffer");
        let layout = Box::leak(Box::new(layout));
        // SAFETY: as in `raw`, and the layout is never freed either.
        self.stated(unsafe { RawBuffer::with_layout(self.address as _, layout) })
    }

    fn stated(&self, view: RawBuffer) -> RawBuffer {
        // SAFETY: what no GPU driver allocated is host memory.
        if self.gpu.is_none() { unsafe { view.host() } } else { view }
    }

    /// The start of host memory.
    pub fn host_bytes(&mut self, len: usize) -> &mut [u8] {
        assert!(self.gpu.is_none(), "the CPU may not touch this memory");
        // SAFETY: this is leaked host memory, `raw` checks the length, and no operation is pending.
        unsafe { std::slice::from_raw_parts_mut(self.raw(0..len).as_ptr().cast(), len) }
    }

    /// Overwrites its start.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        match &self.gpu {
            Some(gpu) => gpu.write(self.address, bytes)?,
            None => self.host_bytes(bytes.len()).copy_from_slice(bytes),
        }
        Ok(())
    }

    /// Copies out its start.
    pub fn read(&mut self, bytes: &mut [u8]) -> Result<()> {
        match &self.gpu {
            Some(gpu) => gpu.read(self.address, bytes)?,
            None => bytes.copy_from_slice(self.host_bytes(bytes.len())),
        }
        Ok(())
    }

    /// Fails unless it starts with the [`pattern`] of `len`.
    pub fn check(&mut self, len: usize) -> Result<()> {
        let mut found = vec![0; len];
        self.read(&mut found)?;
        if found != pattern(len) {
            bail!("wrong data at {len} bytes");
        }
        Ok(())
    }

    /// What an application does before it sends: it fills host memory, or runs a kernel.
    pub fn produce(&mut self, len: usize, round: u64) -> Result<()> {
        match &self.gpu {
            Some(gpu) => gpu.touch(self.address)?,
            None => self.host_bytes(len).fill(round as u8),
        }
        Ok(())
    }
}
