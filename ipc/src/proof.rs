//! Proving that one GPU can really read and write another's memory.
//!
//! Behind some PCIe switches and IOMMUs the driver reports peer access, and copies then lose their
//! bytes or never end.
#![allow(unsafe_code, reason = "queues copies between buffers of its own")]

use std::mem;
use std::sync::Mutex;

use rustc_hash::FxHashMap;

use crate::backend::{Countdown, Life};
use crate::driver::Context;
use crate::error::Result;
use crate::{CopyOp, DeviceMemory, Error, GpuId, Gpus, Side, lock};

/// Large enough for the copy engines to carry it.
const LEN: u64 = 64 << 10;

#[derive(Debug, Default)]
pub(super) struct Proofs {
    verdicts: Mutex<FxHashMap<(GpuId, GpuId), Result<()>>>,
    /// Freeing waits for the device, so it is left to `reap`.
    leftovers: Mutex<Vec<DeviceMemory>>,
}

impl Proofs {
    pub fn prove(&self, gpus: &Gpus, near: &Life, far: GpuId) -> Result<()> {
        let pair = (near.place.gpu, far);
        let mut verdicts = lock(&self.verdicts);
        if let Some(verdict) = verdicts.get(&pair) {
            return verdict.clone();
        }
        let mut trial = Trial { memory: Vec::new(), host: Vec::new(), stuck: false };
        let outcome = trial.run(gpus, near, far);
        if trial.stuck {
            // The device may touch these buffers at any time, and freeing them would hang.
            mem::forget(trial);
        } else {
            lock(&self.leftovers).append(&mut trial.memory);
        }
        let verdict = match outcome {
            // A shortage of memory or a lost context says nothing about the pair.
            Err(error) if error.code() == Some(2) || error.is_sticky() => return Err(error),
            outcome => outcome.map_err(|error| {
                error.during(format_args!("{} cannot reach {far}", pair.0)).about_pair()
            }),
        };
        verdicts.insert(pair, verdict.clone());
        verdict
    }

    pub fn has_leftovers(&self) -> bool {
        !lock(&self.leftovers).is_empty()
    }

    pub fn free_leftovers(&self) {
        let mut leftovers = mem::take(&mut *lock(&self.leftovers));
        leftovers.retain(|memory| !memory.life.is_quiet());
        lock(&self.leftovers).append(&mut leftovers);
    }
}

struct Trial {
    memory: Vec<DeviceMemory>,
    host: Vec<u8>,
    stuck: bool,
}

impl Trial {
    /// Sends a pattern from the host to the far GPU, has the near one pull it and push it back, and
    /// reads it from there.
    fn run(&mut self, gpus: &Gpus, near: &Life, far: GpuId) -> Result<()> {
        let backend = gpus.backend(near.place)?;
        let hidden = || Error::new("this process cannot see that GPU");
        let ordinal = backend.ordinal_of(far)?.ok_or_else(hidden)?;
        if !near.driver.can_reach(near.place.ordinal, ordinal)? {
            return Err(Error::new("the driver reports no peer access"));
        }
        let far = backend.life(backend.place(ordinal, Context(0))?)?;
        near.enter()?.enable_peer(far.place.context)?;
        let (here, there) = (self.alloc(gpus, near)?, self.alloc(gpus, &far)?);

        // The second half starts as zeros, so that what an earlier trial left there cannot pass.
        let pattern: Vec<u8> = (0..LEN).map(|at| (at % 251) as u8 + 1).collect();
        self.host = [&pattern[..], &vec![0; LEN as usize]].concat();
        let host = self.host.as_mut_ptr() as u64;
        self.copy(&far, Side::Device(there), Side::Host(host), 2 * LEN)?;
        self.copy(near, Side::Device(here), Side::Host(host + LEN), LEN)?;
        self.copy(near, Side::Device(here), Side::Device(there), LEN)?;
        self.copy(near, Side::Device(there + LEN), Side::Device(here), LEN)?;
        self.copy(&far, Side::Host(host + LEN), Side::Device(there + LEN), LEN)?;
        if self.host[LEN as usize..] != pattern {
            return Err(Error::new("the driver reports peer access, but a test pattern was lost"));
        }
        Ok(())
    }

    fn alloc(&mut self, gpus: &Gpus, life: &Life) -> Result<u64> {
        let memory = gpus.alloc_in(life.clone(), 2 * LEN)?;
        let address = memory.buffer().address();
        self.memory.push(memory);
        Ok(address)
    }

    fn copy(&mut self, life: &Life, to: Side, from: Side, len: u64) -> Result<()> {
        let driver = life.enter()?;
        let stream = driver.create_stream()?;
        let copy = CopyOp { to, from, len, place: life.place, token: 0 };
        // SAFETY: both ends lie in this trial's buffers, which are leaked unless the copy ends.
        let outcome = unsafe { driver.copy(stream, &copy) }.and_then(|()| {
            let mut countdown = Countdown::start(driver.patience());
            while !driver.is_idle(stream).or_else(|_| driver.synchronize(stream).map(|()| true))? {
                if countdown.has_run_out() {
                    self.stuck = true;
                    return Err(Error::new("a test copy did not finish in time"));
                }
                std::thread::yield_now();
            }
            Ok(())
        });
        let _ = driver.destroy_stream(stream);
        outcome
    }
}
