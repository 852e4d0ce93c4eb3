//! The library's own buffers, through which GPU memory is piped.
#![allow(unsafe_code, reason = "pins the wide buffers")]

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use nearwire_ipc::{Buffer, DeviceMemory, Gpus, Handle, Pin, Place, Side};
use nearwire_shm::{Layout, Mapped, Memory, Pool, Run};

use crate::link::env::{Env, Lanes};
use crate::link::peers::Peer;
use crate::memory::HostBytes;
use crate::{Error, Result, Rung};

pub const WIDE_UNIT: u64 = Layout::STANDARD.wide_unit as u64;
pub const BOUNCE_UNIT: u64 = 1 << 20;
const BOUNCE_UNITS: usize = 64;
/// The units that one peer may hold: half of the wide buffers, and half of the bounce buffer.
const SHARE: [usize; 2] = [Layout::STANDARD.wide_units / 2, BOUNCE_UNITS / 2];

/// A buffer that holds part of a message.
#[derive(Debug)]
pub enum PipeBuffer {
    /// Shared host memory, pinned if the driver allows.
    Wide(Run),
    /// Part of the exported device buffer with this index.
    Bounce(usize, Run),
    /// The heap, for when peers hold all the wide buffers.
    Private(Vec<u8>),
}

impl PipeBuffer {
    /// Where it starts within the buffers of its kind.
    pub fn offset(&self) -> u64 {
        match self {
            Self::Wide(run) => run.first() as u64 * WIDE_UNIT,
            Self::Bounce(_, run) => run.first() as u64 * BOUNCE_UNIT,
            Self::Private(_) => 0,
        }
    }

    /// Which of a peer's shares it counts toward, and how much.
    fn share(&self) -> (usize, usize) {
        match self {
            Self::Wide(run) => (0, run.count()),
            Self::Bounce(_, run) => (1, run.count()),
            Self::Private(_) => (0, 0),
        }
    }
}

/// Why a peer gets no pipe buffer.
#[derive(Debug)]
pub enum Shortage {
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
struct Account {
    /// Our buffers that the peer has been told to read, by chunk number.
    chunks_out: VecDeque<(u64, PipeBuffer)>,
    /// The wide and the bounce buffers that are being filled for it or are out with it.
    units: [usize; 2],
    /// Our registration of its wide buffers, once tried.
    pin: Option<Option<Pin>>,
}

#[derive(Debug)]
pub struct PipeBuffers {
    accounts: Lanes<Account>,
    /// Made on first use.
    wide: Option<Pool>,
    /// One for each context that has needed one.
    bounces: Vec<Bounce>,
    /// Our own lane, and our inbox.
    own: (usize, Mapped),
    gpus: Arc<Gpus>,
}

pub fn wide_of(inbox: &Mapped) -> Mapped {
    let range = Layout::STANDARD.wide();
    inbox.slice(range.start, range.len())
}

impl PipeBuffers {
    pub(super) fn new(gpus: Arc<Gpus>, lane: usize, inbox: Mapped) -> Self {
        Self {
            accounts: Lanes::default(),
            wide: None,
            bounces: Vec::new(),
            own: (lane, inbox),
            gpus,
        }
    }

    /// Takes back all that a lane's last peer held. That peer's inbox must still be mapped.
    pub(super) fn reset(&mut self, peer: &Peer, env: &Env) {
        let Account { chunks_out, pin, .. } = self.accounts.reset(peer.lane);
        chunks_out.into_iter().for_each(|(_, piped)| self.give(piped));
        if let Some(pin) = pin.flatten() {
            self.gpus.retire_pin(pin, peer.connection.line.keep_inbox());
            env.port.request_chores(Duration::ZERO);
        }
    }

    pub fn give(&mut self, piped: PipeBuffer) {
        match (piped, &mut self.wide) {
            (PipeBuffer::Wide(run), Some(pool)) => pool.give(run),
            (PipeBuffer::Bounce(index, run), _) => self.bounces[index].pool.give(run),
            _ => {}
        }
    }

    pub fn bounce_handle(&self, index: usize) -> &Handle {
        &self.bounces[index].handle
    }

    /// A wide buffer of `len` bytes that counts toward no peer's share.
    pub fn take_wide(&mut self, len: u64, env: &Env) -> Option<Run> {
        let layout = Layout::STANDARD;
        if self.wide.is_none() {
            // A shortage of memory may pass, so this is tried each time.
            env.port.reserve(layout.wide()).ok()?;
        }
        let pool = self.wide.get_or_insert_with(|| Pool::new(layout.wide_units));
        pool.take(len.div_ceil(WIDE_UNIT) as usize)
    }

    /// A pipe buffer of `len` bytes to lend to a peer: on the GPU at `bounce`, or else a wide one.
    pub fn take_for(
        &mut self,
        lane: usize,
        len: u64,
        bounce: Option<Place>,
        env: &Env,
    ) -> Result<PipeBuffer, Shortage> {
        let share = usize::from(bounce.is_some());
        let units = len.div_ceil([WIDE_UNIT, BOUNCE_UNIT][share]) as usize;
        let held = self.accounts[lane].units[share];
        let piped = match bounce {
            _ if held + units > SHARE[share] => None,
            None => self.take_wide(len, env).map(PipeBuffer::Wide),
            Some(place) => {
                let index = self.bounce_at(place).map_err(|error| Shortage::None(Some(error)))?;
                self.bounces[index].pool.take(units).map(|run| PipeBuffer::Bounce(index, run))
            }
        };
        let piped = piped.ok_or(if held == 0 { Shortage::None(None) } else { Shortage::Wait })?;
        self.accounts[lane].units[share] += units;
        Ok(piped)
    }

    /// Takes back what `take_for` gave.
    pub fn give_back(&mut self, lane: usize, piped: PipeBuffer) {
        let (share, units) = piped.share();
        self.accounts[lane].units[share] -= units;
        self.give(piped);
    }

    fn bounce_at(&mut self, place: Place) -> Result<usize> {
        let gpus = &self.gpus;
        // After a reset of the device, the address may have gone to the application.
        let is_usable = |buffer: Buffer| {
            buffer.place() == Some(place)
                && gpus
                    .classify(buffer.address(), 1)
                    .is_ok_and(|now| now.allocation() == buffer.allocation())
        };
        let bounces = &mut self.bounces;
        if let Some(index) = bounces.iter().rposition(|bounce| is_usable(bounce.memory.buffer())) {
            return Ok(index);
        }
        let memory =
            gpus.alloc(place, BOUNCE_UNITS as u64 * BOUNCE_UNIT).map_err(Error::of_driver)?;
        let (handle, _) = gpus.export(&memory.buffer()).map_err(Error::of_driver)?;
        bounces.push(Bounce { memory, handle, pool: Pool::new(BOUNCE_UNITS) });
        Ok(bounces.len() - 1)
    }

    /// One of our pipe buffers as the end of a copy at `place`.
    pub fn side_of(&mut self, piped: &mut PipeBuffer, place: Place, env: &mut Env) -> Side {
        let offset = piped.offset();
        match piped {
            PipeBuffer::Wide(_) => self.wide_side(self.own, offset, place, env),
            PipeBuffer::Bounce(index, _) => Side::of(&self.bounces[*index].memory.buffer(), offset),
            PipeBuffer::Private(bytes) => Side::Host(bytes.as_mut_ptr() as u64),
        }
    }

    /// The same for `offset` in the wide buffers of the inbox on a lane. They are pinned on first
    /// use, and stay pageable if that is refused.
    pub fn wide_side(
        &mut self,
        (lane, inbox): (usize, Mapped),
        offset: u64,
        place: Place,
        env: &mut Env,
    ) -> Side {
        let (wide, pin) = (wide_of(&inbox), &mut self.accounts[lane].pin);
        let address = wide.as_ptr() as u64;
        let pin = pin.get_or_insert_with(|| {
            // SAFETY: the pin is dropped before the connection or the port that maps the range.
            let pin = unsafe { self.gpus.pin(place, address, wide.len() as u64) };
            let unpinned = |error| Error::of_driver(error).within("staging stays unpinned");
            pin.map_err(|error| env.counters.count_refusal(Rung::Staged, None, &unpinned(error)))
                .ok()
        });
        if pin.is_some() { Side::Pinned(address + offset) } else { Side::Host(address + offset) }
    }

    /// Copies host bytes into one of our wide buffers.
    pub fn fill(&self, piped: &PipeBuffer, bytes: HostBytes) {
        bytes.read_at(0, &wide_of(&self.own.1).slice(piped.offset() as usize, bytes.len()));
    }

    /// Keeps a pipe buffer from `take_for` while the peer reads it.
    pub fn lend(&mut self, lane: usize, number: u64, piped: PipeBuffer) {
        self.accounts[lane].chunks_out.push_back((number, piped));
    }

    /// The peer has read a chunk. `None` if it had no such one.
    pub fn end_chunk(&mut self, lane: usize, number: u64) -> Option<()> {
        let chunks_out = &mut self.accounts[lane].chunks_out;
        let (_, piped) = chunks_out.remove(chunks_out.iter().position(|it| it.0 == number)?)?;
        self.give_back(lane, piped);
        Some(())
    }
}
