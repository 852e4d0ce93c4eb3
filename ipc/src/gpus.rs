//! A process's view of its GPU drivers, and classification.

use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use nearwire_layout::Cursor;

use crate::backend::{Backend, Life, Relaxed};
use crate::driver::Span;
use crate::driver::{Attributes, Context, Driver};
use crate::error::Result;
use crate::exports::Exports;
use crate::imports::Imports;
use crate::memory::{DeviceMemory, Pin};
use crate::proof::Proofs;
use crate::upkeep::Schedule;
use crate::{Buffer, Error, Kind, Place, Stream, cuda, hip};

/// The GPU drivers of a process, with its export table and its import table.
#[derive(Debug)]
pub struct Gpus {
    pub(crate) backends: Box<[Backend]>,
    missing: Vec<String>,
    pub(crate) exports: Exports,
    pub(crate) imports: Imports,
    pub(crate) proofs: Proofs,
    pub(crate) schedule: Mutex<Schedule>,
    /// Whether a kernel may be spinning until a message lands.
    pub(crate) spinning: AtomicBool,
    spinners: AtomicUsize,
}

/// Stands for kernels of the library's own that may spin. While it lives, mappings whose leases
/// have ended wait for [`Gpus::close_retired`], and no kernel loads unasked.
#[derive(Debug)]
pub struct Spinner(Arc<Gpus>);

impl Drop for Spinner {
    fn drop(&mut self) {
        // Relaxed: it guards no data.
        self.0.spinners.fetch_sub(1, Ordering::Relaxed);
    }
}

/// The sizes of the tables, and their history.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Allocations in the export table, refused ones included.
    pub exports: u64,
    /// Mappings and pools that are open, retired ones included.
    pub imports: u64,
    /// The bytes that those mappings cover.
    pub imported_bytes: u64,
    /// Mappings and pools opened so far.
    pub opens: u64,
    /// Mappings and pools closed so far.
    pub closes: u64,
}

impl Gpus {
    /// The drivers of this process. CUDA's library is loaded if it is there, HIP's is used once the
    /// application has loaded it, and neither is initialised. A forked child gets fresh tables.
    pub fn system() -> Arc<Gpus> {
        // Not a lock, which a fork could copy while another thread holds it.
        static CURRENT: AtomicPtr<(u32, Arc<Gpus>)> = AtomicPtr::new(ptr::null_mut());
        let process = std::process::id();
        loop {
            // Acquire: pairs with the Release below, so the pair behind the pointer is complete.
            let seen = CURRENT.load(Ordering::Acquire);
            #[allow(unsafe_code, reason = "reads a leaked box")]
            // SAFETY: the pointer is null or a box that is never freed or changed.
            if let Some((owner, gpus)) = unsafe { seen.as_ref() }
                && *owner == process
            {
                return gpus.clone();
            }
            let fresh = Box::into_raw(Box::new((process, Arc::new(Gpus::discover()))));
            // Release: publishes the box. A loser leaks its empty tables and reads the winner's.
            let _ = CURRENT.compare_exchange(seen, fresh, Ordering::Release, Ordering::Relaxed);
        }
    }

    fn discover() -> Gpus {
        let (mut drivers, mut missing) = (Vec::new(), Vec::new());
        for found in [cuda::driver(), hip::driver()] {
            match found {
                Ok(driver) => drivers.push(driver),
                Err(error) => missing.push(error.to_string()),
            }
        }
        Gpus::new(drivers, missing)
    }

    /// Fresh tables over one driver.
    pub fn with_driver(driver: Arc<dyn Driver>) -> Arc<Gpus> {
        Arc::new(Gpus::new(vec![driver], Vec::new()))
    }

    fn new(drivers: Vec<Arc<dyn Driver>>, missing: Vec<String>) -> Gpus {
        let backends = (0..).zip(drivers).map(|(index, driver)| Backend::new(index, driver));
        Gpus {
            backends: backends.collect(),
            missing,
            exports: Exports::default(),
            imports: Imports::default(),
            proofs: Proofs::default(),
            schedule: Mutex::default(),
            spinning: AtomicBool::new(false),
            spinners: AtomicUsize::new(0),
        }
    }

    /// Says which drivers are there, and what is missing.
    pub fn describe(&self) -> String {
        let present = self.backends.iter().map(|backend| backend.driver.describe());
        present.chain(self.missing.iter().cloned()).collect::<Vec<_>>().join("; ")
    }

    /// Finds out what kind of memory a range is, and checks it against its allocation.
    ///
    /// An empty range is host memory. So is a freed device pointer, which no driver remembers, and
    /// a range that is only partly pinned.
    #[inline]
    pub fn classify(&self, address: u64, len: u64) -> Result<Buffer> {
        if len == 0 || self.backends.is_empty() {
            return Ok(Buffer::host(address, len));
        }
        self.ask_drivers(address, len)
    }

    /// Whether every driver says that an address is none of its own, so that it is plain host memory.
    pub fn is_unknown(&self, address: u64) -> bool {
        self.backends.iter().all(|backend| matches!(backend.driver.query(address), Ok(None)))
    }

    fn ask_drivers(&self, address: u64, len: u64) -> Result<Buffer> {
        for backend in &self.backends {
            if let Some(found) = backend.query(address)? {
                return describe_range(backend, &found, address, len);
            }
        }
        Ok(Buffer::host(address, len))
    }

    /// Like [`classify`](Gpus::classify), for a range that the caller says a GPU can use. Host memory
    /// passes only where that is so, and a freed device pointer never does.
    pub fn classify_device(&self, address: u64, len: u64) -> Result<Buffer> {
        let buffer = self.classify(address, len)?;
        let is_usable = || {
            self.backends.iter().any(|backend| backend.driver.has_pageable_access())
                && is_readable(address)
        };
        if buffer.kind == Kind::Host && len > 0 && !is_usable() {
            return Err(Error::bad_buffer(format!(
                "the {len} bytes at {address:#x} were stated to be GPU memory, but no driver knows \
                 them: they were freed, or they are host memory"
            )));
        }
        Ok(buffer)
    }

    /// Whether processes take turns on this GPU, as they do on NVIDIA's without MPS.
    pub fn shares_by_time(&self, place: Place) -> bool {
        self.backend(place).map_or(true, |backend| backend.shares_by_time(place.ordinal))
    }

    /// The primary context of a GPU. Fails if the application has not initialised a driver.
    pub fn place(&self, ordinal: u32) -> Result<Place> {
        let mut refusal = None;
        for backend in &self.backends {
            match backend.place(ordinal, Context(0)) {
                Ok(place) => return Ok(place),
                Err(error) => refusal = refusal.or(Some(error)),
            }
        }
        let refusal = refusal.unwrap_or_else(|| Error::new(self.describe()));
        Err(refusal.during(format_args!("GPU {ordinal} cannot be used")))
    }

    /// Gives a GPU a pool with descriptor handles, so that memory from later calls of
    /// `cudaMallocAsync` can be exported. Does nothing if its pool came from an earlier call.
    pub fn make_pool_exportable(&self, ordinal: u32) -> Result<()> {
        self.life(self.place(ordinal)?)?.enter()?.make_pool_exportable(ordinal)
    }

    /// Says that a kernel may be spinning until a message lands. Closing a mapping and loading a
    /// kernel wait for it and hold that message up, so from now on neither happens unasked.
    pub fn expect_spinning(&self) {
        // Relaxed, here and below: it guards no data.
        self.spinning.store(true, Ordering::Relaxed);
    }

    /// Says the same for as long as the result is kept.
    pub fn spinner(self: &Arc<Self>) -> Spinner {
        self.spinners.fetch_add(1, Ordering::Relaxed);
        Spinner(Arc::clone(self))
    }

    /// Whether either holds.
    pub fn expects_spinning(&self) -> bool {
        self.spinning.load(Ordering::Relaxed) || self.spinners.load(Ordering::Relaxed) > 0
    }

    /// Runs another library's calls so that, like ours, they spoil no unrelated graph capture.
    pub fn sparing_captures<T>(&self, calls: impl FnOnce() -> T) -> T {
        let _relaxed: Vec<_> = self.backends.iter().map(|it| Relaxed::new(&*it.driver)).collect();
        calls()
    }

    /// Whether touching the default stream of this GPU, or else the thread's, would spoil the capture
    /// of a blocking stream.
    pub fn default_is_captured(&self, ordinal: Option<u32>) -> bool {
        let place = match ordinal {
            Some(ordinal) => self.place(ordinal).ok(),
            None => self.place_of(Stream::DEFAULT, None).ok().flatten(),
        };
        let ask = |place| self.life(place)?.enter()?.is_capturing(Stream::DEFAULT);
        place.is_some_and(|place| ask(place) == Ok(true))
    }

    /// The sizes of the tables, and their history.
    pub fn counts(&self) -> Counts {
        Counts { exports: self.exports.len() as u64, ..self.imports.counts() }
    }

    pub(crate) fn backend(&self, place: Place) -> Result<&Backend> {
        let backend = self.backends.get(usize::from(place.backend));
        backend.ok_or_else(|| Error::new("this place belongs to another set of drivers"))
    }

    /// The place of a stream, of the same driver as `beside` or else of the one that is running.
    pub fn place_of(&self, stream: Stream, beside: Option<Place>) -> Result<Option<Place>> {
        if let Some(place) = beside {
            return self.backend(place)?.place_of(stream);
        }
        self.backends.iter().find_map(|backend| backend.place_of(stream).transpose()).transpose()
    }

    /// The present life of a place's context.
    pub fn life(&self, place: Place) -> Result<Life> {
        self.backend(place)?.life(place)
    }

    /// Pins memory that the library owns, so that copies to and from it are asynchronous.
    ///
    /// # Safety
    /// The range must stay mapped until the pin is dropped.
    #[allow(unsafe_code, reason = "passes on its caller's promise")]
    pub unsafe fn pin(self: &Arc<Self>, place: Place, address: u64, len: u64) -> Result<Pin> {
        // SAFETY: the caller's promise is the one needed.
        unsafe { Pin::new(self.life(place)?, Span { start: address, len }) }
    }

    /// Allocates device memory that can be exported.
    pub fn alloc(self: &Arc<Self>, place: Place, len: u64) -> Result<DeviceMemory> {
        DeviceMemory::new(self, self.life(place)?, len)
    }

    /// Checks that copies at `place` really reach a buffer of this process. Between two GPUs the
    /// first call proves that with a pattern.
    pub fn check_reach(&self, place: Place, buffer: &Buffer) -> Result<()> {
        self.proofs.check_reach(self, place, buffer)
    }
}

/// Whether the CPU may read at an address. Drivers keep theirs mapped, but with no access.
fn is_readable(address: u64) -> bool {
    use rustix::mm::{Advice, madvise};
    let page = address & !(rustix::param::page_size() as u64 - 1);
    #[allow(unsafe_code, reason = "asks the kernel about a raw address")]
    // SAFETY: this advice changes no byte and no mapping, and fails where a read would fault.
    unsafe { madvise(page as *mut _, 1, Advice::LinuxPopulateRead) }.is_ok()
}

fn describe_range(backend: &Backend, first: &Attributes, address: u64, len: u64) -> Result<Buffer> {
    let mut exportable = first.exportable;
    if !first.extent.holds(address, len) {
        // Somebody may have registered a neighbour that shares this buffer's first page.
        if first.kind == Kind::Pinned {
            return Ok(Buffer::host(address, len));
        }
        walk_pieces(backend, first, address, len, |piece| {
            exportable &= piece.exportable && piece.ordinal == first.ordinal;
            Ok(())
        })?;
    }
    Ok(Buffer {
        address,
        len,
        cursor: Cursor::CONTIGUOUS,
        kind: first.kind,
        exportable,
        copies_block: first.copies_block,
        place: Some(backend.place(first.ordinal, first.context)?),
        allocation: first.id,
        extent: first.extent,
    })
}

/// Visits `first` and the VMM pieces after it until the range is covered.
pub(crate) fn walk_pieces(
    backend: &Backend,
    first: &Attributes,
    address: u64,
    len: u64,
    mut visit: impl FnMut(&Attributes) -> Result<()>,
) -> Result<()> {
    let mut piece = *first;
    loop {
        visit(&piece)?;
        let end = piece.extent.end();
        let covered = end.saturating_sub(address);
        if covered >= len {
            return Ok(());
        }
        let next = if piece.kind == Kind::Vmm { backend.query(end)? } else { None };
        piece = next
            .filter(|next| {
                next.kind == Kind::Vmm && next.extent.start == end && next.extent.len > 0
            })
            .ok_or_else(|| {
                Error::bad_buffer(format!(
                    "the {len} bytes at {address:#x} run past their {} allocation, which ends \
                     after {covered}",
                    first.kind
                ))
            })?;
    }
}
