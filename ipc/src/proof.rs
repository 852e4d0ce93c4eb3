//! Proving that one GPU can really read and write another's memory.
//!
//! Behind some PCIe switches and IOMMUs the driver reports peer access, and copies then lose their
//! bytes or never end. So the owner of the far memory lends a block with a pattern in it, which is
//! opened like any other. That needs no context on the far GPU, nor even a sight of it.
#![allow(unsafe_code, reason = "queues copies between buffers of its own")]

use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::mem;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::io::read;

use crate::backend::{Countdown, Life};
use crate::driver::Driver;
use crate::error::Result;
use crate::imports::{Fetch, ask};
use crate::{
    Buffer, CopyOp, DeviceMemory, Error, Extent, GpuId, Gpus, Handle, Import, Place, Side, Stream,
    lock,
};

/// Large enough for the copy engines to carry it.
const LEN: u64 = 32 << 10;
/// The slots of a block. The first has the pattern, and the others are handed out in turn.
const SLOTS: u64 = 64;
/// The top two bits of a token that asks for a block. The rest stands for its GPU.
const TOKEN: u64 = 1 << 62;
const NO_PEER_ACCESS: u32 = 217;

pub(crate) fn is_token(token: u64) -> bool {
    token >> 62 == TOKEN >> 62
}

fn token_of(gpu: GpuId) -> u64 {
    let id = u128::from_be_bytes(gpu.0);
    TOKEN | (id as u64 ^ (id >> 64) as u64) & (TOKEN - 1)
}

fn pattern(seed: u64) -> Vec<u8> {
    let word = |at: u64| (seed ^ at).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes();
    (1..=LEN / 8).flat_map(word).collect()
}

#[derive(Debug, Default)]
pub(crate) struct Proofs {
    /// Where this process has exported, and so has a context already.
    places: Mutex<Vec<Place>>,
    blocks: Mutex<Vec<Arc<Block>>>,
    /// By the near GPU and the far one.
    pairs: Mutex<FxHashMap<(GpuId, GpuId), Pair>>,
}

#[derive(Debug)]
enum Pair {
    /// Its copies have outlasted their wait, which may only mean that a GPU is busy.
    Slow(Trial),
    Judged(Result<()>),
}

#[derive(Debug)]
struct Block {
    memory: DeviceMemory,
    handed_out: AtomicU64,
}

impl Block {
    fn slot(&self) -> Buffer {
        // Relaxed: only the count matters.
        let slot = 1 + self.handed_out.fetch_add(1, Relaxed) % (SLOTS - 1);
        let whole = self.memory.buffer();
        Buffer { address: whole.address + slot * LEN, len: LEN, ..whole }
    }
}

/// A slot on the far GPU, as this process sees it.
#[derive(Debug)]
struct Far {
    pattern: u64,
    slot: u64,
    _owner: (Option<Import>, Option<Arc<Block>>),
}

impl Proofs {
    pub fn note_export(&self, place: Place) {
        let mut places = lock(&self.places);
        places.retain(|other| other.gpu != place.gpu);
        places.push(place);
    }

    /// A pipe that holds the handle of a slot.
    pub fn lend(&self, gpus: &Gpus, token: u64) -> Result<OwnedFd> {
        let place = lock(&self.places).iter().copied().find(|place| token_of(place.gpu) == token);
        let place = place.ok_or_else(|| Error::new("nothing on that GPU has been exported"))?;
        let (handle, _) = gpus.export(&self.block(gpus, &gpus.life(place)?)?.slot())?;
        let mut bytes = [0; Handle::MAX_BYTES];
        let len = handle.encode(&mut bytes);
        let sent = std::io::pipe()
            .and_then(|(reader, mut writer)| writer.write_all(&bytes[..len]).map(|()| reader));
        sent.map(OwnedFd::from).map_err(|error| Error::new(format!("making a pipe: {error}")))
    }

    fn block(&self, gpus: &Gpus, life: &Life) -> Result<Arc<Block>> {
        let mut blocks = lock(&self.blocks);
        blocks.retain(|block| !block.memory.life.is_over());
        if let Some(block) = blocks.iter().find(|block| block.memory.life == *life) {
            return Ok(block.clone());
        }
        let memory = DeviceMemory::new(gpus, life.clone(), SLOTS * LEN)?;
        upload(life, memory.buffer().address, &pattern(0))?;
        blocks.push(Arc::new(Block { memory, handed_out: AtomicU64::new(0) }));
        Ok(blocks[blocks.len() - 1].clone())
    }

    /// Proves the way to another process's GPU. `false` means that its block is awaited.
    pub fn prove_import(
        &self,
        gpus: &Gpus,
        near: &Life,
        far: GpuId,
        fetch: &mut Fetch<'_>,
        open: impl FnOnce(&Handle) -> Result<Option<Import>>,
    ) -> Result<bool> {
        self.prove(gpus, near, far, || {
            let Some(pipe) = ask(fetch, token_of(far))? else { return Ok(None) };
            let mut bytes = [0; Handle::MAX_BYTES];
            // The handle is there already, unless the peer is corrupt.
            let read = fcntl_setfl(&pipe, OFlags::NONBLOCK).and_then(|()| read(&pipe, &mut bytes));
            let len = read.unwrap_or(0);
            let handle = Handle::decode(&bytes[..len])?;
            if (handle.gpu, handle.len) != (far, LEN) {
                return Err(Error::new("the exporter lent other memory than was asked for"));
            }
            Ok(open(&handle)?.map(|import| Far {
                pattern: import.address() - handle.offset,
                slot: import.address(),
                _owner: (Some(import), None),
            }))
        })
    }

    fn prove(
        &self,
        gpus: &Gpus,
        near: &Life,
        far: GpuId,
        reach: impl FnOnce() -> Result<Option<Far>>,
    ) -> Result<bool> {
        let pair = (near.place.gpu, far);
        let mut pairs = lock(&self.pairs);
        let run = || {
            let trial = match pairs.remove(&pair) {
                Some(Pair::Judged(verdict)) => return Ok(Some(Pair::Judged(verdict))),
                Some(Pair::Slow(trial)) => trial,
                None => match reach() {
                    Ok(Some(far)) => Trial::start(self.block(gpus, near)?, far)?,
                    Ok(None) => return Ok(None),
                    Err(error) if error.code() == Some(NO_PEER_ACCESS) => {
                        return Ok(Some(Pair::Judged(Err(error.holding_for(Extent::Pair)))));
                    }
                    Err(error) => return Err(error),
                },
            };
            trial.judge().map(Some)
        };
        let outcome = { run }().and_then(|state| match state {
            None => Ok(false),
            Some(state) => match pairs.entry(pair).insert_entry(state).get() {
                Pair::Judged(verdict) => verdict.clone().map(|()| true),
                Pair::Slow(_) => Err(Error::new("a test copy has not finished yet")),
            },
        });
        outcome.map_err(|error| {
            // No other failure here is about the allocation that was to be opened.
            let extent = if error.extent() == Extent::Pair { Extent::Pair } else { Extent::Moment };
            error.during(format_args!("{} cannot reach {far}", pair.0)).holding_for(extent)
        })
    }

    /// Frees the blocks, which waits for running kernels. Verdicts stay.
    pub fn clear(&self) {
        lock(&self.pairs).retain(|_, pair| matches!(pair, Pair::Judged(_)));
        let blocks = mem::take(&mut *lock(&self.blocks));
        drop(blocks);
    }

    pub fn check_reach(&self, gpus: &Gpus, place: Place, buffer: &Buffer) -> Result<()> {
        let Some(far) = buffer.place.filter(|far| far.gpu != place.gpu) else { return Ok(()) };
        let near = gpus.life(place)?;
        let reach = || {
            if !near.driver.can_reach(place.ordinal, far.ordinal)? {
                return Err(Error::new("the driver reports no peer access"));
            }
            near.enter()?.enable_peer(far.context)?;
            let block = self.block(gpus, &gpus.life(far)?)?;
            let (pattern, slot) = (block.memory.buffer().address, block.slot().address);
            Ok(Some(Far { pattern, slot, _owner: (None, Some(block)) }))
        };
        self.prove(gpus, &near, far.gpu, reach).map(drop)
    }
}

/// Pulls the far pattern, pushes a fresh one to the far slot, and pulls that back.
#[derive(Debug)]
struct Trial {
    /// `None` only while it is dropped.
    ends: Option<(Arc<Block>, Far)>,
    life: Life,
    stream: Stream,
    /// The near slots that are pulled into, each with the seed of what it must then hold.
    expected: [(u64, u64); 2],
}

impl Trial {
    fn start(near: Arc<Block>, far: Far) -> Result<Trial> {
        let life = near.memory.life.clone();
        let [fresh, pulled, echo] = [(); 3].map(|()| near.slot().address);
        let seed = RandomState::new().hash_one(fresh) | 1 << 63;
        // What an earlier trial left in a slot must not pass.
        upload(&life, pulled, &[0; LEN as usize])?;
        upload(&life, fresh, &pattern(seed))?;
        let copies = [(pulled, far.pattern), (far.slot, fresh), (echo, far.slot)];
        let driver = life.enter()?;
        let (stream, expected) = (driver.create_stream()?, [(pulled, 0), (echo, seed)]);
        let trial = Trial { ends: Some((near, far)), life: life.clone(), stream, expected };
        let queued = copies.into_iter().try_for_each(|(to, from)| {
            let copy = copy_at(&life, Side::Device(to), Side::Device(from));
            // SAFETY: the trial holds both blocks, and leaks them unless its copies have ended.
            unsafe { driver.copy(stream, &copy) }
        });
        let mut countdown = Countdown::start(driver.patience());
        while !trial.has_ended(&*driver) && !countdown.has_run_out() {
            std::thread::yield_now();
        }
        queued.map(|()| trial)
    }

    /// A query can fail while copies run, but a wait returns only when they have stopped.
    fn has_ended(&self, driver: &dyn Driver) -> bool {
        driver.is_idle(self.stream).or_else(|_| driver.synchronize(self.stream).map(|()| true))
            != Ok(false)
    }

    fn judge(self) -> Result<Pair> {
        if !self.has_ended(&*self.life.enter()?) {
            return Ok(Pair::Slow(self));
        }
        for (slot, seed) in self.expected {
            let mut found = vec![0; LEN as usize];
            let to = Side::Host(found.as_mut_ptr() as u64);
            // SAFETY: both are one slot long, and outlive the call.
            unsafe { copy_and_wait(&self.life, to, Side::Device(slot)) }?;
            if found != pattern(seed) {
                let lost =
                    Error::new("the driver reports peer access, but a test pattern was lost");
                return Ok(Pair::Judged(Err(lost.holding_for(Extent::Pair))));
            }
        }
        Ok(Pair::Judged(Ok(())))
    }
}

impl Drop for Trial {
    fn drop(&mut self) {
        let mut running = false;
        self.life.release(|driver| {
            running = !self.has_ended(driver);
            driver.destroy_stream(self.stream)
        });
        // The device may touch these blocks at any time, and freeing them would hang.
        mem::forget(self.ends.take_if(|_| running));
    }
}

fn copy_at(life: &Life, to: Side, from: Side) -> CopyOp {
    CopyOp::contiguous([to, from], LEN, life.place, 0)
}

fn upload(life: &Life, slot: u64, bytes: &[u8]) -> Result<()> {
    assert_eq!(bytes.len() as u64, LEN);
    // SAFETY: both are one slot long, and the caller holds the block.
    unsafe { copy_and_wait(life, Side::Device(slot), Side::Host(bytes.as_ptr() as u64)) }
}

/// # Safety
/// Both sides must be one slot long, on the host or on this context's own GPU.
unsafe fn copy_and_wait(life: &Life, to: Side, from: Side) -> Result<()> {
    let driver = life.enter()?;
    let stream = driver.create_stream()?;
    // SAFETY: the caller's promise, and the wait ends the copy before this returns.
    let outcome = unsafe { driver.copy(stream, &copy_at(life, to, from)) };
    let outcome = outcome.and(driver.synchronize(stream));
    let _ = driver.destroy_stream(stream);
    outcome
}
