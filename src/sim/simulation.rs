//! Describing a simulated job, and running it.

use std::cell::{Cell, RefCell};
use std::ffi::OsStr;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use nearwire_shm::sim::Machine;

use super::dice::Dice;
use super::schedule::{Planned, Runner, Schedule};
use super::task::{self, Task};
use super::{Failure, FailureKind, Fault, Outcome, Rank, SimDriver};
use crate::Builder;

/// A job on a simulated machine. The [module](super) has an example.
#[derive(Clone, Debug)]
#[must_use]
pub struct Simulation {
    builder: Builder,
    /// By rank.
    gpus: Vec<super::Builder>,
    faults: Vec<(usize, Fault, Range<u64>)>,
    patience: Duration,
    step_limit: u64,
}

impl Simulation {
    /// A job of `size` processes that share one simulated GPU, with no faults.
    pub fn new(size: usize) -> Self {
        Self {
            // Spinning takes steps and shows nothing new, so waits reach their sleep early.
            builder: Builder::new().set("spin", "25us"),
            gpus: vec![SimDriver::builder(); size],
            faults: Vec::new(),
            patience: Duration::from_secs(100),
            step_limit: 5_000_000,
        }
    }

    /// Gives every rank a setting, as [`Builder::set`] does. The environment's also apply.
    pub fn set(self, name: &str, value: impl AsRef<OsStr>) -> Self {
        Self { builder: self.builder.set(name, value), ..self }
    }

    /// Describes the GPU driver of each rank.
    pub fn gpus(self, of_rank: impl FnMut(usize) -> super::Builder) -> Self {
        Self { gpus: (0..self.gpus.len()).map(of_rank).collect(), ..self }
    }

    /// Has `fault` strike `rank` at one of these steps of its own, unless it has ended by then.
    /// The seed picks the step. [`Outcome::steps`] says how many there are.
    ///
    /// # Panics
    /// If there is no such rank.
    pub fn fault(mut self, rank: usize, fault: Fault, steps: Range<u64>) -> Self {
        assert!(rank < self.gpus.len(), "a job of {} has no rank {rank}", self.gpus.len());
        self.faults.push((rank, fault, steps));
        self
    }

    /// Sets the simulated time for which all ranks may sleep unwoken before that is a deadlock.
    /// It must exceed the program's own timeouts and sleeps. The default is 100 seconds.
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// Sets the steps, of all ranks together, after which a run is a livelock. The default is
    /// five million.
    pub fn step_limit(self, step_limit: u64) -> Self {
        Self { step_limit, ..self }
    }

    /// Runs `code` as every rank, once for each seed, until a run fails. It also fails if one of
    /// the faults struck in no run, since nothing was then checked under it.
    pub fn check(
        &self,
        seeds: impl IntoIterator<Item = u64>,
        code: impl Fn(&Rank),
    ) -> Result<(), Failure> {
        let (mut spared, mut last) = (vec![true; self.faults.len()], 0);
        let mut most_steps = vec![0; self.gpus.len()];
        for seed in seeds {
            let outcome = self.run_noting(seed, &code, |struck| spared[struck] = false)?;
            most_steps.iter_mut().zip(outcome.steps).for_each(|(most, it)| *most = it.max(*most));
            last = seed;
        }
        let Some(((rank, fault, steps), _)) = self.faults.iter().zip(spared).find(|it| it.1) else {
            return Ok(());
        };
        let text = format!(
            "no seed had {fault:?} strike rank {rank} in its steps {steps:?}, for it took at most \
             {} steps; give the fault earlier steps, or run more seeds",
            most_steps[*rank]
        );
        Err(Failure { seed: last, kind: FailureKind::Untested, text })
    }

    /// Runs `code` as every rank, under the schedule of one seed. With one version of nearwire,
    /// code that has no other source of chance does exactly the same each time.
    pub fn run<T>(&self, seed: u64, code: impl Fn(&Rank) -> T) -> Result<Outcome<T>, Failure> {
        self.run_noting(seed, code, drop)
    }

    /// Gives `struck` the index of each fault that struck.
    fn run_noting<T>(
        &self,
        seed: u64,
        code: impl Fn(&Rank) -> T,
        struck: impl FnMut(usize),
    ) -> Result<Outcome<T>, Failure> {
        let (machine, mut dice) = (Machine::with_scheduler(task::reach), Dice(seed));
        let results: Vec<_> = self.gpus.iter().map(|_| Cell::new(None)).collect();
        let over = Cell::new(false);
        let runners = results.iter().enumerate().map(|(index, result)| {
            let (process, gpu) = (machine.process(), self.gpus[index].clone().build());
            let builder = self.builder.clone().simulated_process(process.clone());
            let rank = Rank {
                index,
                size: self.gpus.len(),
                builder: builder.simulated_gpu(Arc::clone(&gpu)),
                gpu: Arc::clone(&gpu),
                machine: machine.clone(),
                dice: RefCell::new(Dice(dice.roll())),
            };
            let faults = self.faults.iter().enumerate().filter(|(_, (rank, ..))| *rank == index);
            let faults = faults
                .map(|(at, (_, fault, steps))| Planned {
                    step: dice.within(steps.clone()),
                    fault: *fault,
                    index: Some(at),
                })
                .collect();
            let (code, over) = (&code, &over);
            let task = Task::new(move || result.set(Some(code(&rank)).filter(|_| !over.get())));
            Runner::new(task, process, gpu, faults, &mut dice)
        });
        let mut schedule = Schedule::new(machine.clone(), runners.collect(), dice);
        let result = schedule.run(self.patience, self.step_limit);
        let elapsed = machine.now();
        over.set(true);
        schedule.finish(result).map_err(|(kind, text)| Failure { seed, kind, text })?;
        let missed = |at: usize| schedule.runners[self.faults[at].0].is_still_planned(at);
        (0..self.faults.len()).filter(|at| !missed(*at)).for_each(struck);
        Ok(Outcome {
            results: results.iter().map(Cell::take).collect(),
            steps: schedule.runners.iter().map(|runner| runner.steps).collect(),
            elapsed,
            longest_lull: schedule.longest_lull,
            fingerprint: schedule.fingerprint,
        })
    }
}
