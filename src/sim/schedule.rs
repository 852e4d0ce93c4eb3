//! Decides which rank takes the next step, strikes with the faults, and notices a hang.

use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use nearwire_shm::sim::{Machine, Point, Process};

use super::dice::Dice;
use super::task::{Order, Paused, Stepped, Task};
use super::{FailureKind, Fault, SimDriver};

/// The steps in which a rank that has lost every peer must get through its destructors.
const STEPS_TO_END: u64 = 1_000_000;
/// CUDA's code for a context that has been destroyed.
const CONTEXT_DESTROYED: u32 = 709;

/// A fault that is still to strike.
pub(super) struct Planned {
    pub step: u64,
    pub fault: Fault,
    /// Its place among the simulation's faults. The kill that ends a dying rank has none.
    pub index: Option<usize>,
}

/// A rank, as the schedule sees it.
pub(super) struct Runner<'a> {
    task: Task<'a>,
    process: Process,
    gpu: Arc<SimDriver>,
    faults: Vec<Planned>,
    /// Its share of the steps. Uneven shares let one rank get far ahead of another.
    weight: u64,
    pub steps: u64,
    asleep_until: Duration,
    stopped_until: Duration,
    alive: bool,
}

impl<'a> Runner<'a> {
    pub fn new(
        task: Task<'a>,
        process: Process,
        gpu: Arc<SimDriver>,
        faults: Vec<Planned>,
        dice: &mut Dice,
    ) -> Self {
        let (weight, zero) = (dice.pick(&[1, 4, 4, 32]), Duration::ZERO);
        let (asleep_until, stopped_until) = (zero, zero);
        Self {
            task,
            process,
            gpu,
            faults,
            weight,
            steps: 0,
            asleep_until,
            stopped_until,
            alive: true,
        }
    }

    pub fn is_still_planned(&self, index: usize) -> bool {
        self.faults.iter().any(|it| it.index == Some(index))
    }

    fn due(&self) -> Duration {
        self.asleep_until.max(self.stopped_until)
    }

    fn exit(&mut self) {
        if std::mem::take(&mut self.alive) {
            self.process.kill();
        }
    }

    fn take_fault(&mut self) -> Option<Fault> {
        let at = self.faults.iter().position(|it| it.step <= self.steps)?;
        Some(self.faults.remove(at).fault)
    }

    fn suffer(&mut self, fault: Fault, now: Duration) {
        match fault {
            Fault::Kill => {
                // Its device copies end with it.
                self.gpu.fail_sticky(CONTEXT_DESTROYED);
                self.exit();
            }
            Fault::Die(steps) => {
                self.process.doom();
                let step = self.steps.saturating_add(steps);
                self.faults.push(Planned { step, fault: Fault::Kill, index: None });
            }
            Fault::Stop(time) => self.stopped_until = now.saturating_add(time),
            Fault::DenyKernelCopyAfter(copies) => self.process.deny_kernel_copy_after(copies),
            Fault::ExhaustMemoryAfter(count) => self.process.exhaust_memory_after(count),
            Fault::FailDriverCall { after, code } => self.gpu.fail_nth(after, code),
        }
    }
}

pub(super) struct Schedule<'a> {
    pub runners: Vec<Runner<'a>>,
    pub longest_lull: Duration,
    pub fingerprint: u64,
    machine: Machine,
    dice: Dice,
    /// The mean number of steps that a rank takes before it is overtaken.
    burst: u64,
    /// When a rank was last woken, resumed or ended.
    last_event: Duration,
    /// The faults that have struck, in words.
    struck: String,
}

type Problem = (FailureKind, String);

impl<'a> Schedule<'a> {
    pub fn new(machine: Machine, runners: Vec<Runner<'a>>, mut dice: Dice) -> Self {
        Self {
            runners,
            longest_lull: Duration::ZERO,
            fingerprint: 0,
            machine,
            burst: dice.pick(&[1, 3, 10, 100]),
            dice,
            last_event: Duration::ZERO,
            struck: String::new(),
        }
    }

    /// Unwinds the ranks that have not ended, and gives the first problem of the run.
    pub fn finish(&mut self, result: Result<(), Problem>) -> Result<(), Problem> {
        let calls = self.runners.iter().enumerate().filter(|(_, runner)| runner.alive);
        let calls: String = calls
            .filter_map(|(rank, it)| {
                Some(format!("; rank {rank} is in {}", it.task.call.as_ref()?))
            })
            .collect();
        let ended: Vec<_> = (0..self.runners.len()).map(|rank| self.end(rank)).collect();
        ended
            .into_iter()
            .fold(result, Result::and)
            .map_err(|(kind, text)| (kind, text + &calls + &self.struck))
    }

    /// Runs until no rank is left. [`finish`](Self::finish) must follow.
    pub fn run(&mut self, patience: Duration, step_limit: u64) -> Result<(), Problem> {
        let mut favourite = None;
        for _ in 0..step_limit {
            let Some(rank) = self.choose(favourite, patience)? else { return Ok(()) };
            favourite = (self.step(rank)? && !self.dice.one_in(self.burst)).then_some(rank);
            if self.dice.one_in(64) {
                self.machine.advance(Duration::ZERO);
            }
        }
        let text = format!("{} had not ended after {step_limit} steps", self.name_living());
        Err((FailureKind::Livelock, text))
    }

    /// The next rank to run, after moving the clock on if need be. `None` if none is left.
    fn choose(
        &mut self,
        favourite: Option<usize>,
        patience: Duration,
    ) -> Result<Option<usize>, Problem> {
        let mut now = self.machine.now();
        for runner in self.runners.iter_mut().filter(|it| it.alive && it.asleep_until > now) {
            if runner.process.take_wake() {
                (runner.asleep_until, self.last_event) = (now, self.last_event.max(now));
            }
        }
        let living = || self.runners.iter().enumerate().filter(|(_, runner)| runner.alive);
        let Some(first) = living().map(|(_, runner)| runner.due()).min() else { return Ok(None) };
        if first > now {
            if first.saturating_sub(self.last_event) > patience {
                let text =
                    format!("deadlock: nothing woke {} for {patience:?}", self.name_living());
                return Err((FailureKind::Deadlock, text));
            }
            self.longest_lull = self.longest_lull.max(first - now);
            self.machine.advance(first - now);
            now = first;
        }
        let ready = || living().filter(|(_, runner)| runner.due() <= now);
        if ready().any(|(rank, _)| Some(rank) == favourite) {
            return Ok(favourite);
        }
        let mut ticket = self.dice.within(0..ready().map(|(_, runner)| runner.weight).sum());
        let winner = ready().find(|(_, runner)| {
            ticket.checked_sub(runner.weight).inspect(|left| ticket = *left).is_none()
        });
        Ok(winner.map(|(rank, _)| rank))
    }

    /// Gives a rank one step or one fault, and returns whether it wants to go straight on.
    fn step(&mut self, rank: usize) -> Result<bool, Problem> {
        let (runner, now) = (&mut self.runners[rank], self.machine.now());
        self.fingerprint =
            Dice(self.fingerprint ^ (now.as_nanos() as u64) << 10 ^ rank as u64).roll();
        if let Some(fault) = runner.take_fault() {
            runner.suffer(fault, now);
            self.last_event = self.last_event.max(now).max(runner.stopped_until);
            // Writing to a string cannot fail.
            _ = write!(self.struck, "; rank {rank} had {fault:?} at its step {}", runner.steps);
            return Ok(false);
        }
        runner.steps += 1;
        match runner.task.step(Order::Run) {
            Stepped::Paused(Paused { unwinding: true, .. }) => {
                self.end(rank).and(Err(panicked(rank, "it caught the panic itself")))
            }
            Stepped::Paused(Paused { point: Point::Sleeping(limit), .. }) => {
                runner.asleep_until = self.machine.now().saturating_add(limit);
                Ok(false)
            }
            Stepped::Paused(Paused { point, .. }) => Ok(point != Point::Yielding),
            Stepped::Ended => {
                runner.exit();
                self.last_event = self.last_event.max(now);
                Ok(false)
            }
            Stepped::Panicked(text) => Err(panicked(rank, &text)),
        }
    }

    /// Ends the run, and unwinds a rank.
    fn end(&mut self, rank: usize) -> Result<(), Problem> {
        // From here on no copy may touch a buffer, because unwinding frees them.
        self.runners.iter_mut().for_each(Runner::exit);
        let runner = &mut self.runners[rank];
        if runner.task.has_ended() {
            return Ok(());
        }
        runner.gpu.fail_sticky(CONTEXT_DESTROYED);
        for _ in 0..STEPS_TO_END {
            match runner.task.step(Order::End) {
                Stepped::Paused(_) => self.machine.advance(Duration::from_millis(1)),
                Stepped::Ended => return Ok(()),
                Stepped::Panicked(text) => return Err(panicked(rank, &text)),
            }
        }
        // Its stack borrows from the caller, and can be neither unwound nor left behind.
        eprintln!("nearwire: simulated rank {rank} hangs in a destructor{}", self.struck);
        std::process::abort()
    }

    fn name_living(&self) -> String {
        let living = self.runners.iter().enumerate().filter(|(_, runner)| runner.alive);
        let names: Vec<_> = living.map(|(rank, _)| rank.to_string()).collect();
        format!("rank{} {}", if names.len() == 1 { "" } else { "s" }, names.join(", "))
    }
}

fn panicked(rank: usize, text: &str) -> Problem {
    (FailureKind::Panic, format!("rank {rank} panicked: {text}"))
}
