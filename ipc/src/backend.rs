//! One driver with what is remembered about it, and the guards that enter its contexts.

use std::ops::Deref;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use crate::driver::{Attributes, CaptureMode, Context, Driver, Patience};
use crate::error::Result;
use crate::{Error, GpuId, Place, Stream};

/// Allocation ids carry the backend's index from this bit on, so two drivers cannot collide.
const INDEX_SHIFT: u32 = 60;

#[derive(Debug)]
pub(crate) struct Backend {
    pub driver: Arc<dyn Driver>,
    index: u8,
    devices: OnceLock<Box<[Device]>>,
}

#[derive(Debug)]
struct Device {
    id: GpuId,
    primary: OnceLock<Context>,
    by_time: OnceLock<bool>,
}

impl Backend {
    pub fn new(index: u8, driver: Arc<dyn Driver>) -> Backend {
        Backend { driver, index, devices: OnceLock::new() }
    }

    #[inline]
    pub fn query(&self, address: u64) -> Result<Option<Attributes>> {
        let tag = u64::from(self.index) << INDEX_SHIFT;
        Ok(self.driver.query(address)?.map(|found| Attributes { id: found.id | tag, ..found }))
    }

    /// A failure is not remembered: the application may start the driver later.
    fn devices(&self) -> Result<&[Device]> {
        if let Some(devices) = self.devices.get() {
            return Ok(devices);
        }
        let device = |id| Device { id, primary: OnceLock::new(), by_time: OnceLock::new() };
        let devices = self.driver.devices()?.into_iter().map(device).collect();
        Ok(self.devices.get_or_init(|| devices))
    }

    fn device(&self, ordinal: u32) -> Result<&Device> {
        let devices = self.devices()?;
        devices.get(ordinal as usize).ok_or_else(|| {
            Error::new(format!("there is no GPU {ordinal}: this process sees {}", devices.len()))
        })
    }

    /// The place for a context, or for the GPU's primary context if there is none.
    pub fn place(&self, ordinal: u32, context: Context) -> Result<Place> {
        let device = self.device(ordinal)?;
        let context = match (context, device.primary.get()) {
            (Context(0), Some(primary)) => *primary,
            (Context(0), None) => {
                let primary = self.retain_primary(ordinal)?;
                *device.primary.get_or_init(|| primary)
            }
            _ => context,
        };
        Ok(Place { context, gpu: device.id, ordinal, backend: self.index })
    }

    fn retain_primary(&self, ordinal: u32) -> Result<Context> {
        let _relaxed = Relaxed::new(&*self.driver);
        self.driver.primary_context(ordinal)
    }

    /// The place of a stream; for a default stream, that of the thread's context if it has one.
    pub fn place_of(&self, stream: Stream) -> Result<Option<Place>> {
        let found = self.driver.locate(stream)?;
        found.map(|(context, ordinal)| self.place(ordinal, context)).transpose()
    }

    pub fn shares_by_time(&self, ordinal: u32) -> bool {
        self.device(ordinal).map_or(true, |device| {
            *device.by_time.get_or_init(|| self.driver.shares_by_time(ordinal))
        })
    }

    /// The present life of a place's context.
    pub fn life(&self, place: Place) -> Result<Life> {
        let epoch = self.driver.epoch(place.context).or_else(|| {
            // A primary context that was reset comes back when it is retained again.
            let primary = self.device(place.ordinal).ok()?.primary.get();
            primary.filter(|primary| **primary == place.context)?;
            self.retain_primary(place.ordinal).ok()?;
            self.driver.epoch(place.context)
        });
        Ok(Life { driver: self.driver.clone(), place, epoch: epoch.ok_or_else(context_gone)? })
    }
}

pub(crate) fn context_gone() -> Error {
    Error::driver("entering the buffer's context", 709)
}

/// A context between two resets. Streams, events, pins and mappings die with it, and passing a
/// dead one to the driver can crash, so their owners hold this and enter through it.
#[derive(Clone, Debug)]
pub struct Life {
    pub(crate) driver: Arc<dyn Driver>,
    pub(crate) place: Place,
    epoch: u64,
}

impl PartialEq for Life {
    fn eq(&self, other: &Life) -> bool {
        (self.place, self.epoch) == (other.place, other.epoch)
    }
}

impl Life {
    /// See [`Driver::let_time_pass`].
    pub fn let_time_pass(&self) {
        self.driver.let_time_pass();
    }

    /// Whether the context has been reset or destroyed.
    pub fn is_over(&self) -> bool {
        self.driver.epoch(self.place.context) != Some(self.epoch)
    }

    /// Makes the context current, for calls that no unrelated capture notices.
    pub fn enter(&self) -> Result<Entered<'_>> {
        if self.is_over() {
            return Err(context_gone());
        }
        let relaxed = Relaxed::new(&*self.driver);
        let previous = self.driver.enter(self.place.context)?;
        let previous = (previous != self.place.context).then_some(previous);
        Ok(Entered { relaxed, previous })
    }

    /// Gives something back to the driver. Nobody could act on a failure, so none is reported; a
    /// second try at entering keeps a passing one from becoming a leak.
    pub fn release(&self, release: impl FnOnce(&dyn Driver) -> Result<()>) {
        if let Ok(driver) = self.enter().or_else(|_| self.enter()) {
            let _ = release(&*driver);
        }
    }
}

/// A driver whose calls no graph capture notices. Dropping it restores the thread's capture mode.
#[derive(Debug)]
pub(crate) struct Relaxed<'a> {
    driver: &'a dyn Driver,
    previous: CaptureMode,
}

impl<'a> Relaxed<'a> {
    pub fn new(driver: &'a dyn Driver) -> Relaxed<'a> {
        Relaxed { driver, previous: driver.exchange_capture_mode(CaptureMode::RELAXED) }
    }
}

impl Drop for Relaxed<'_> {
    fn drop(&mut self) {
        // That is also the answer of a driver that was not running, and it may be running now.
        if self.previous != CaptureMode::RELAXED {
            self.driver.exchange_capture_mode(self.previous);
        }
    }
}

/// The same with a context current. Dropping it restores the caller's.
#[derive(Debug)]
pub struct Entered<'a> {
    relaxed: Relaxed<'a>,
    previous: Option<Context>,
}

impl<'a> Deref for Entered<'a> {
    type Target = dyn Driver + 'a;

    fn deref(&self) -> &Self::Target {
        self.relaxed.driver
    }
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        if let Some(previous) = self.previous {
            self.relaxed.driver.leave(previous);
        }
    }
}

/// Counts a wait against a [`Patience`].
#[derive(Debug)]
pub(crate) struct Countdown {
    left: Patience,
    since: Instant,
}

impl Countdown {
    pub fn start(patience: Patience) -> Countdown {
        Countdown { left: patience, since: Instant::now() }
    }

    /// Counts one poll, and says whether the wait is over.
    pub fn has_run_out(&mut self) -> bool {
        self.left.polls = self.left.polls.saturating_sub(1);
        self.left.polls == 0 && self.since.elapsed() >= self.left.time
    }
}
