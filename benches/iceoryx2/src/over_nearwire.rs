//! Blocking sends and receives, with default settings, between buffers of the program's own.

use std::ops::DerefMut;

use anyhow::Result;
use nearwire::{Endpoint, from, to};

use crate::{Transport, read, write};

struct Buffers<B> {
    endpoint: Endpoint,
    outgoing: B,
    incoming: B,
}

pub fn on_host(words: usize) -> Result<impl Transport> {
    Ok(Buffers { endpoint: Endpoint::join()?, outgoing: vec![0; words], incoming: vec![0; words] })
}

pub fn on_heap(words: usize) -> Result<impl Transport> {
    let endpoint = Endpoint::join()?;
    Ok(Buffers { outgoing: endpoint.alloc(words)?, incoming: endpoint.alloc(words)?, endpoint })
}

impl<B: DerefMut<Target = [u64]>> Transport for Buffers<B> {
    fn send(&mut self, round: u64) -> Result<()> {
        write(&mut self.outgoing, round);
        self.endpoint.send(&*self.outgoing, to(1 - self.endpoint.rank()))?;
        Ok(())
    }

    fn receive(&mut self, round: u64) -> Result<()> {
        self.endpoint.recv(&mut *self.incoming, from(1 - self.endpoint.rank()))?;
        read(&self.incoming, round)
    }
}
