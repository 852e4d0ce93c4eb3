//! The patterns of traffic that are timed.

use anyhow::Result;
use nearwire::{Endpoint, RawBuffer, from, to};

use super::{Mode, column};
use crate::memory::Memory;

const WINDOW: usize = 64;

/// One mode at one size.
#[derive(Debug)]
pub struct Rounds<'a> {
    mode: Mode,
    len: usize,
    /// What is sent from, and what is received into.
    buffers: &'a mut [Memory; 2],
    /// The program's own host copies of those, if it stages by hand.
    copies: Option<[Memory; 2]>,
    outgoing: Vec<RawBuffer>,
    incoming: Vec<RawBuffer>,
}

impl<'a> Rounds<'a> {
    /// Lays the messages of one round out in buffers of `capacity` bytes.
    pub fn new(
        mode: Mode,
        buffers: &'a mut [Memory; 2],
        len: usize,
        capacity: usize,
        by_hand: bool,
    ) -> Result<Self> {
        let messages = match mode {
            Mode::Halo => 2,
            Mode::Bw => WINDOW.min(capacity / len),
            _ => 1,
        };
        let copies = by_hand.then(|| [(); 2].map(|()| Memory::host(messages * len)));
        let parts = |memory: &Memory| match mode {
            Mode::Column => column::of(memory, len).map(|it| vec![it]),
            _ => Ok((0..messages).map(|at| memory.raw(at * len..(at + 1) * len)).collect()),
        };
        let [outgoing, incoming] = copies.as_ref().unwrap_or(buffers).each_ref().map(parts);
        Ok(Self { mode, len, buffers, copies, outgoing: outgoing?, incoming: incoming? })
    }

    /// Runs this many rounds, and returns the number of messages in a row that they took.
    pub fn run(&mut self, endpoint: &mut Endpoint, count: u64) -> Result<u64> {
        match self.mode {
            Mode::Halo => {
                (0..count).try_for_each(|round| self.halo(endpoint, round)).map(|()| count)
            }
            Mode::Bw => (0..count)
                .try_for_each(|_| self.window(endpoint))
                .map(|()| count * self.outgoing.len() as u64),
            _ => {
                (0..count).try_for_each(|round| self.ping_pong(endpoint, round)).map(|()| 2 * count)
            }
        }
    }

    #[inline]
    fn before_sending(&mut self, round: u64) -> Result<()> {
        let len = self.len * self.outgoing.len();
        if matches!(self.mode, Mode::Work | Mode::Halo) {
            self.buffers[0].produce(len, round)?;
        }
        self.copies
            .as_mut()
            .map_or(Ok(()), |copies| self.buffers[0].read(copies[0].host_bytes(len)))
    }

    #[inline]
    fn after_receiving(&mut self) -> Result<()> {
        let len = self.len * self.incoming.len();
        self.copies
            .as_mut()
            .map_or(Ok(()), |copies| self.buffers[1].write(copies[1].host_bytes(len)))
    }

    #[inline]
    fn ping_pong(&mut self, endpoint: &mut Endpoint, round: u64) -> Result<()> {
        let rank = endpoint.rank();
        for sender in 0..2 {
            if sender == rank {
                self.before_sending(round)?;
                endpoint.send(&self.outgoing[0], to(1 - rank).tag(1))?;
            } else {
                endpoint.recv(&mut self.incoming[0], from(sender).tag(1))?;
                self.after_receiving()?;
            }
        }
        Ok(())
    }

    fn window(&mut self, endpoint: &mut Endpoint) -> Result<()> {
        let (sends, mut ack) = (endpoint.rank() == 0, [0_u8]);
        endpoint.scope(|scope| {
            if sends {
                self.outgoing.iter().for_each(|part| _ = scope.isend(part, to(1).tag(2)));
            } else {
                self.incoming.iter_mut().for_each(|part| _ = scope.irecv(part, from(0).tag(2)));
            }
            Ok(())
        })?;
        match sends {
            true => endpoint.recv(&mut ack, from(1).tag(3))?,
            false => endpoint.send(&ack, to(0).tag(3))?,
        };
        Ok(())
    }

    fn halo(&mut self, endpoint: &mut Endpoint, round: u64) -> Result<()> {
        let (rank, size) = (endpoint.rank(), endpoint.size());
        let neighbours = [(rank + 1) % size, (rank + size - 1) % size];
        self.before_sending(round)?;
        endpoint.scope(|scope| {
            for (side, part) in self.incoming.iter_mut().enumerate() {
                scope.irecv(part, from(neighbours[1 - side]).tag(side as u64));
            }
            for (side, part) in self.outgoing.iter().enumerate() {
                scope.isend(part, to(neighbours[side]).tag(side as u64));
            }
            Ok(())
        })?;
        self.after_receiving()
    }
}
