//! What is done by age, away from the threads that deliver: dropping idle exports, ending leases,
//! and choosing the moment at which retired imports close.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::backend::Life;
use crate::{Fence, Gpus, lock};

/// The time between two looks at the tables.
const ROUND: Duration = Duration::from_millis(50);
/// An export that has been idle for between one and two of these is dropped.
const EXPORT_AGE: Duration = Duration::from_millis(400);
/// How long a close waits for a quiet moment.
const PATIENCE: Duration = Duration::from_millis(300);

#[derive(Debug, Default)]
pub(crate) struct Schedule {
    upkeeps: usize,
    last_round: Option<Duration>,
    last_aging: Duration,
    /// The imports' clock at the last round.
    traffic: u64,
    /// Whether an exporter has asked for a close.
    hurried: bool,
    lulls: Vec<Lull>,
    /// The oldest work that a transfer has had to wait for and that may still run, and whether it
    /// did at the last round. That is the only sight there is of the other streams.
    awaited: Option<(Arc<Fence>, bool)>,
}

/// The wait for a moment at which a context's retired imports can close.
#[derive(Debug)]
struct Lull {
    life: Life,
    since: Duration,
    /// Behind the work that the default stream had when it was last looked at.
    work: Option<Fence>,
}

impl Lull {
    /// A quiet moment is best. Failing that, one after some of the default stream's work has ended:
    /// its kernels then come to an end, and do not spin for a message that the close would hold up.
    fn has_come(&mut self, now: Duration, calm: bool) -> bool {
        let overdue = now.saturating_sub(self.since) >= PATIENCE;
        match &self.work {
            Some(work) if work.poll().is_pending() => false,
            Some(_) if overdue => true,
            _ if calm || overdue => {
                self.work = self.life.lasting_work();
                self.work.is_none()
            }
            _ => false,
        }
    }
}

/// Stands for somebody who calls [`Gpus::tend`]. When the last one goes the tables are emptied,
/// since nothing would age them any more. That waits for running kernels.
#[derive(Debug)]
pub struct Upkeep(Arc<Gpus>);

impl std::ops::Deref for Upkeep {
    type Target = Gpus;

    fn deref(&self) -> &Gpus {
        &self.0
    }
}

impl Drop for Upkeep {
    fn drop(&mut self) {
        let mut schedule = lock(&self.schedule);
        schedule.upkeeps -= 1;
        if schedule.upkeeps == 0 {
            *schedule = Schedule::default();
            self.proofs.clear();
            self.exports.clear();
            self.close_imports();
            // Relaxed: it guards no data. With no endpoint, no kernel waits for a message.
            self.spinning.store(false, Relaxed);
        }
    }
}

impl Gpus {
    /// Promises to call [`tend`](Gpus::tend) for as long as the result is kept.
    pub fn upkeep(self: &Arc<Self>) -> Upkeep {
        lock(&self.schedule).upkeeps += 1;
        Upkeep(Arc::clone(self))
    }

    pub(crate) fn hurry_if(&self, hurry: bool) -> bool {
        lock(&self.schedule).hurried |= hurry;
        hurry
    }

    pub(crate) fn note_work(&self, fence: &Arc<Fence>) {
        let awaited = &mut lock(&self.schedule).awaited;
        if awaited.as_ref().is_none_or(|(earlier, _)| earlier.peek().is_ready()) {
            *awaited = Some((fence.clone(), false));
        }
    }

    fn leases_run(&self) -> bool {
        // Relaxed: it guards no data.
        !self.spinning.load(Relaxed)
    }

    fn needs_upkeep(&self) -> bool {
        self.exports.len() > 0 || self.imports.needs_upkeep(self.leases_run())
    }

    /// Does what is due at `now`, on any steady clock. Returns how soon to call again, or `None` if
    /// that can wait for the next export or import. It may wait for running kernels.
    pub fn tend(&self, now: Duration) -> Option<Duration> {
        let mut schedule = lock(&self.schedule);
        let passed = schedule.last_round.and_then(|last| now.checked_sub(last));
        if let Some(passed) = passed.filter(|passed| *passed < ROUND && !schedule.hurried) {
            drop(schedule);
            return self.needs_upkeep().then(|| ROUND - passed);
        }
        schedule.last_round = Some(now);
        let aging = now.abs_diff(schedule.last_aging) >= EXPORT_AGE;
        if aging {
            schedule.last_aging = now;
        }
        let traffic = self.imports.clock();
        schedule.awaited.take_if(|(fence, _)| fence.poll().is_ready());
        let lasting = schedule.awaited.as_mut().is_some_and(|(_, seen)| mem::replace(seen, true));
        let calm = (mem::take(&mut schedule.hurried)
            | (mem::replace(&mut schedule.traffic, traffic) == traffic))
            && schedule.awaited.is_none();
        let mut lulls = mem::take(&mut schedule.lulls);
        drop(schedule);

        if aging {
            self.exports.age();
            self.imports.drop_abandoned(false);
        }
        if self.leases_run() {
            self.imports.expire(now);
        }
        if !self.expects_spinning() {
            let lives = self.imports.unused_lives();
            lulls.retain(|lull| lives.contains(&lull.life));
            for life in lives {
                if lulls.iter().all(|lull| lull.life != life) {
                    lulls.push(Lull { life, since: now, work: None });
                }
            }
            for lull in lulls.extract_if(.., |lull| !lasting && lull.has_come(now, calm)) {
                if !self.expects_spinning() {
                    self.imports.close_retired(|life| *life == lull.life);
                }
            }
            lock(&self.schedule).lulls = lulls;
        }
        self.needs_upkeep().then_some(ROUND)
    }
}
