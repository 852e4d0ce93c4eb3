//! A libfabric endpoint, on top of one of nearwire's.

mod cancel;
mod close;
mod finish;
mod inject;
mod receive;
mod rma;
mod send;
mod untagged;

use nearwire::{Builder, Endpoint, ErrorKind, Message};
use rustc_hash::FxHashMap;
use slab::Slab;

pub use self::cancel::Cancel;
use self::finish::Op;
pub use self::inject::INJECT_SIZE;
pub use self::receive::Receive;
pub use self::rma::Remote;
pub use self::send::{Send, UNSUPPORTED};
use crate::abi::*;
use crate::domain::Shared;
use crate::failure::{Failure, Result, code};
use crate::name::Name;

/// nearwire's matching spaces, as the provider uses them.
pub mod space {
    pub const TAGGED: u32 = 0;
    /// The tag says whether the message has remote data.
    pub const UNTAGGED: u32 = 1;
    /// Requests to read or write. Their tags name them in the next two spaces.
    pub const REQUEST: u32 = 2;
    /// The bytes of writes.
    pub const WRITTEN: u32 = 3;
    /// The bytes of reads, and the ends of writes. The data is zero or an error's number.
    pub const REPLY: u32 = 4;
    /// Copies within this endpoint.
    pub const COPY: u32 = 5;
    /// Empty messages that only a closing endpoint receives.
    pub const CLOSING: u32 = 6;
}

/// The size that is reported for each direction. Only writes are held to it.
pub const QUEUE_SIZE: usize = 4096;
const UNCONNECTED: usize = usize::MAX;
/// The operations that counters can be bound to, in the order of `Ep::counters`.
const COUNTED: [u64; 4] = [FI_READ, FI_WRITE, FI_RECV, FI_SEND];

/// How sends, reads and writes report, or how receives do.
#[derive(Debug)]
pub struct Side {
    queue: Option<usize>,
    /// `FI_COMPLETION`, unless completions are selective.
    pub forced: u64,
    /// The flags of the calls that take none.
    pub defaults: u64,
}

#[derive(Debug)]
pub struct Ep {
    /// First, so that it has stopped copying when the buffers below are dropped.
    endpoint: Endpoint,
    /// What nearwire has pending, by the context that it was given.
    ops: Slab<Op>,
    /// The peer of each of those that is a send.
    targets: Vec<usize>,
    pub tx: Side,
    pub rx: Side,
    counters: [Option<usize>; 4],
    vector: Option<usize>,
    /// nearwire's number for each address that has been used.
    peers: Vec<usize>,
    enabled: bool,
    /// Whether receives heed their source.
    directed: bool,
    /// How many injected messages have yet to leave.
    pub kept: usize,
    /// Messages that peeks have claimed, by their contexts.
    claims: FxHashMap<usize, Message>,
    pub untagged: untagged::Untagged,
    rma: rma::Rma,
}

impl Ep {
    pub fn open(builder: Builder, caps: u64, [tx, rx]: [u64; 2]) -> Result<Self> {
        let side = |defaults| Side { queue: None, forced: 0, defaults };
        Ok(Self {
            endpoint: builder.open().map_err(code)?,
            ops: Slab::new(),
            targets: Vec::new(),
            tx: side(tx),
            rx: side(rx),
            counters: [None; 4],
            vector: None,
            peers: Vec::new(),
            enabled: false,
            directed: caps & FI_DIRECTED_RECV != 0,
            kept: 0,
            claims: FxHashMap::default(),
            untagged: untagged::Untagged::default(),
            rma: rma::Rma::default(),
        })
    }

    pub fn name(&self, shared: &Shared) -> Name {
        Name::new(&self.endpoint.address(), shared.site)
    }

    pub fn bind(&mut self, class: usize, index: usize, flags: u64) -> Result {
        match class {
            FI_CLASS_AV if self.vector.is_none() => self.vector = Some(index),
            FI_CLASS_CQ if flags & (FI_SEND | FI_RECV) == 0 => return Err(FI_EBADFLAGS),
            FI_CLASS_CQ => {
                let forced = if flags & FI_SELECTIVE_COMPLETION == 0 { FI_COMPLETION } else { 0 };
                let sides = [(FI_SEND, &mut self.tx), (FI_RECV, &mut self.rx)];
                for (_, side) in sides.into_iter().filter(|(bit, _)| flags & bit != 0) {
                    (side.queue, side.forced) = (Some(index), forced);
                }
            }
            FI_CLASS_CNTR if flags & !COUNTED.iter().sum::<u64>() != 0 => return Err(FI_EBADFLAGS),
            FI_CLASS_CNTR => {
                let slots = COUNTED.into_iter().zip(&mut self.counters);
                slots.filter(|(bit, _)| flags & bit != 0).for_each(|(_, it)| *it = Some(index));
            }
            _ => return Err(FI_EINVAL),
        }
        Ok(())
    }

    pub fn is_bound_to(&self, class: usize, index: usize) -> bool {
        match class {
            FI_CLASS_AV => self.vector == Some(index),
            FI_CLASS_CQ => [self.tx.queue, self.rx.queue].contains(&Some(index)),
            FI_CLASS_CNTR => self.counters.contains(&Some(index)),
            _ => false,
        }
    }

    pub fn enable(&mut self, shared: &mut Shared) -> Result {
        self.vector.ok_or(FI_ENOAV)?;
        self.enabled = true;
        self.listen(shared);
        Ok(())
    }

    /// nearwire's number for an address. The first use connects.
    #[inline(always)]
    fn peer(&mut self, shared: &Shared, address: u64) -> std::result::Result<usize, Failure> {
        match self.peers.get(address as usize) {
            Some(&peer) if peer != UNCONNECTED => Ok(peer),
            _ => self.connect(shared, address as usize),
        }
    }

    #[cold]
    fn connect(&mut self, shared: &Shared, at: usize) -> std::result::Result<usize, Failure> {
        let vector = self.vector.filter(|_| self.enabled);
        let vector = vector.ok_or(Failure::new(FI_EOPBADSTATE, "the endpoint is not enabled"))?;
        let name = shared.vectors[vector].get(at).copied().flatten();
        let name = name.ok_or(Failure::new(FI_EINVAL, "the address vector has no such address"))?;
        let peer = self.endpoint.connect(&name.address()?);
        let peer = peer.map_err(|error| name.explain(shared.site, error.into()))?;
        self.peers.resize(self.peers.len().max(at + 1), UNCONNECTED);
        self.peers[at] = peer;
        Ok(peer)
    }

    pub fn forget(&mut self, vector: usize, address: u64) {
        let peer = self.peers.get_mut(address as usize).filter(|_| self.vector == Some(vector));
        peer.into_iter().for_each(|peer| *peer = UNCONNECTED);
    }

    /// Takes a turn, and sees to all that it has completed.
    #[inline(always)]
    pub fn progress(&mut self, shared: &mut Shared) {
        if let Ok(Some(completion)) = self.endpoint.poll() {
            self.complete(shared, completion);
            self.catch_up(shared);
        }
    }

    /// Sees to what has completed already. A tagged call that ends at once does this first, since
    /// MPICH counts on hearing of earlier untagged messages before it.
    #[inline]
    fn catch_up(&mut self, shared: &mut Shared) {
        while let Some(completion) = self.endpoint.take_completion() {
            self.complete(shared, completion);
        }
    }

    pub fn settle(&mut self, shared: &mut Shared) {
        if self.endpoint.progress().is_ok() {
            self.progress(shared);
        }
    }
}

/// Whether an error would only come again if the receive were posted again.
fn is_final(result: &nearwire::Result<nearwire::Status>) -> bool {
    result.as_ref().is_err_and(|it| it.kind() == ErrorKind::Forked || it.status().is_none())
}
