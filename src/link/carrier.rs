//! The library's own buffers, through which GPU memory is piped.
#![allow(unsafe_code, reason = "pins the wide buffers")]

use nearwire_ipc::{Buffer, DeviceMemory, Handle, Pin, Place, Side};
use nearwire_shm::{Layout, Mapped, Memory, Pool, Run};

use super::core::Core;
use crate::{Error, Result, Rung};

pub(super) const WIDE_UNIT: u64 = Layout::STANDARD.wide_unit as u64;
pub(super) const BOUNCE_UNIT: u64 = 1 << 20;
const BOUNCE_UNITS: usize = 64;
/// The units that one peer may hold: half of the wide buffers, and half of the bounce buffer.
const SHARE: [usize; 2] = [Layout::STANDARD.wide_units / 2, BOUNCE_UNITS / 2];

/// A buffer that holds part of a message.
#[derive(Debug)]
pub(super) enum Carrier {
    /// Shared host memory, pinned if the driver allows.
    Wide(Run),
    /// Part of the exported device buffer with this index.
    Bounce(usize, Run),
    /// The heap, for when peers hold all the wide buffers.
    Private(Vec<u8>),
}

impl Carrier {
    /// Which of a peer's shares it counts toward, and how much.
    fn share(&self) -> (usize, usize) {
        match self {
            Self::Wide(run) => (0, run.count()),
            Self::Bounce(_, run) => (1, run.count()),
            Self::Private(_) => (0, 0),
        }
    }
}

/// Why a peer gets no carrier.
#[derive(Debug)]
pub(super) enum Shortage {
    /// Wait: it holds some, which will come back unless it has stopped.
    Wait,
    /// Others hold them all, or there are none.
    None(Option<Error>),
}

#[derive(Debug)]
struct Bounce {
    memory: DeviceMemory,
    handle: Handle,
    pool: Pool,
}

#[derive(Debug, Default)]
pub(super) struct Carriers {
    /// Made on first use.
    wide: Option<Pool>,
    /// Our registration of the wide buffers, once tried.
    pin: Option<Option<Pin>>,
    /// One for each context that has needed one.
    bounces: Vec<Bounce>,
}

impl Carriers {
    pub fn give(&mut self, carrier: Carrier) {
        match (carrier, &mut self.wide) {
            (Carrier::Wide(run), Some(pool)) => pool.give(run),
            (Carrier::Bounce(index, run), _) => self.bounces[index].pool.give(run),
            _ => {}
        }
    }

    pub fn bounce_handle(&self, index: usize) -> &Handle {
        &self.bounces[index].handle
    }
}

pub(super) fn wide_of(inbox: &Mapped) -> Mapped {
    let range = Layout::STANDARD.wide();
    inbox.slice(range.start, range.len())
}

impl Core {
    /// A wide buffer of `len` bytes that counts toward no peer's share.
    pub(super) fn take_wide(&mut self, len: u64) -> Option<Run> {
        let layout = Layout::STANDARD;
        if self.device.carriers.wide.is_none() {
            // A shortage of memory may pass, so this is tried each time.
            self.port.reserve(layout.wide()).ok()?;
        }
        let pool = self.device.carriers.wide.get_or_insert_with(|| Pool::new(layout.wide_units));
        pool.take(len.div_ceil(WIDE_UNIT) as usize)
    }

    /// A carrier of `len` bytes to lend to a peer: on the GPU at `bounce`, or else a wide one.
    pub(super) fn take_for(
        &mut self,
        lane: usize,
        len: u64,
        bounce: Option<Place>,
    ) -> Result<Carrier, Shortage> {
        let share = usize::from(bounce.is_some());
        let units = len.div_ceil([WIDE_UNIT, BOUNCE_UNIT][share]) as usize;
        let held = self.peer(lane).units[share];
        let carrier = match bounce {
            _ if held + units > SHARE[share] => None,
            None => self.take_wide(len).map(Carrier::Wide),
            Some(place) => {
                let index = self.bounce_at(place).map_err(|error| Shortage::None(Some(error)))?;
                self.device.carriers.bounces[index]
                    .pool
                    .take(units)
                    .map(|run| Carrier::Bounce(index, run))
            }
        };
        let carrier =
            carrier.ok_or(if held == 0 { Shortage::None(None) } else { Shortage::Wait })?;
        self.peer_mut(lane).units[share] += units;
        Ok(carrier)
    }

    /// Takes back what `take_for` gave.
    pub(super) fn give_back(&mut self, lane: usize, carrier: Carrier) {
        let (share, units) = carrier.share();
        self.peer_mut(lane).units[share] -= units;
        self.device.carriers.give(carrier);
    }

    fn bounce_at(&mut self, place: Place) -> Result<usize> {
        let gpus = &self.device.gpus;
        // After a reset of the device, the address may have gone to the application.
        let is_usable = |buffer: Buffer| {
            buffer.place() == Some(place)
                && gpus
                    .classify(buffer.address(), 1)
                    .is_ok_and(|now| now.allocation() == buffer.allocation())
        };
        let bounces = &mut self.device.carriers.bounces;
        if let Some(index) = bounces.iter().rposition(|bounce| is_usable(bounce.memory.buffer())) {
            return Ok(index);
        }
        let memory =
            gpus.alloc(place, BOUNCE_UNITS as u64 * BOUNCE_UNIT).map_err(Error::of_driver)?;
        let (handle, _) = gpus.export(&memory.buffer()).map_err(Error::of_driver)?;
        bounces.push(Bounce { memory, handle, pool: Pool::new(BOUNCE_UNITS) });
        Ok(bounces.len() - 1)
    }

    /// Where a carrier starts within the buffers of its kind.
    pub(super) fn offset_of(carrier: &Carrier) -> u64 {
        match carrier {
            Carrier::Wide(run) => run.first() as u64 * WIDE_UNIT,
            Carrier::Bounce(_, run) => run.first() as u64 * BOUNCE_UNIT,
            Carrier::Private(_) => 0,
        }
    }

    /// One of our carriers as the end of a copy at `place`.
    pub(super) fn side_of(&mut self, carrier: &mut Carrier, place: Place) -> Side {
        let offset = Self::offset_of(carrier);
        match carrier {
            Carrier::Wide(_) => self.wide_side(self.rank, offset, place),
            Carrier::Bounce(index, _) => {
                Side::of(&self.device.carriers.bounces[*index].memory.buffer(), offset)
            }
            Carrier::Private(bytes) => Side::Host(bytes.as_mut_ptr() as u64),
        }
    }

    /// The same for `offset` in the wide buffers of a peer, or our own. They are pinned on first
    /// use, and stay pageable if that is refused.
    pub(super) fn wide_side(&mut self, lane: usize, offset: u64, place: Place) -> Side {
        let Self { peers, device, counters, .. } = self;
        let (wide, pin) = match peers[lane].as_deref_mut().filter(|_| lane != self.rank) {
            Some(peer) => (wide_of(&peer.connection.inbox), &mut peer.pin),
            None => (wide_of(&self.inbox), &mut device.carriers.pin),
        };
        let address = wide.as_ptr() as u64;
        let pin = pin.get_or_insert_with(|| {
            // SAFETY: the pin is dropped before the connection or the port that maps the range.
            let pin = unsafe { device.gpus.pin(place, address, wide.len() as u64) };
            let unpinned = |error| Error::of_driver(error).within("staging stays unpinned");
            pin.map_err(|error| counters.count_refusal(Rung::Staged, None, &unpinned(error))).ok()
        });
        if pin.is_some() { Side::Pinned(address + offset) } else { Side::Host(address + offset) }
    }
}
