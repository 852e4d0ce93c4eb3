//! Everything that a copier keeps for one context.

use std::sync::Arc;

use super::crowd::Crowd;
use super::events::Events;
use super::kernel::Kernel;
use super::queue::Queue;
use super::routes::Starter;
use super::scratch::Scratch;
use super::{CopyOp, Report};
use crate::backend::{Life, Relaxed, context_gone};
use crate::driver::Driver;
use crate::error::Result;
use crate::{Gpus, Place};

/// Each direction has its own stream, so that the three overlap.
#[derive(Clone, Copy, Debug)]
pub(super) enum Direction {
    Up,
    Down,
    Across,
}

#[derive(Debug)]
pub(super) struct Station {
    pub life: Life,
    work: Work,
}

#[derive(Debug)]
struct Work {
    /// By direction.
    queues: [Queue; 3],
    scratch: [Scratch; 3],
    /// Whether a flush left copies waiting, for a poll to start.
    held_back: bool,
    use_rows: bool,
    kernel: Kernel,
    crowd: Crowd,
    events: Events,
}

impl Station {
    pub fn new(gpus: &Arc<Gpus>, place: Place) -> Result<Station> {
        let life = gpus.life(place)?;
        let work = Work {
            queues: Default::default(),
            scratch: Default::default(),
            held_back: false,
            use_rows: gpus.shares_by_time(place) && life.driver.prefers_rows(),
            kernel: Kernel::new(gpus.clone(), &life),
            crowd: Crowd::default(),
            events: Events::default(),
        };
        Ok(Station { life, work })
    }

    pub fn warm_up(&mut self) {
        self.work.kernel.load(&self.life);
    }

    pub fn push(&mut self, op: CopyOp) {
        let direction = match (op.from.is_on_host(), op.to.is_on_host()) {
            (true, false) => Direction::Up,
            (false, true) => Direction::Down,
            _ => Direction::Across,
        };
        self.work.queues[direction as usize].waiting.push(op);
    }

    pub fn flush(&mut self, report: &mut Report) {
        let Station { life, work } = self;
        if work.queues.iter().all(|queue| queue.waiting.is_empty()) {
            return;
        }
        match life.enter() {
            Ok(driver) => work.start(life, &*driver, report),
            Err(error) => work.queues.iter_mut().for_each(|queue| queue.refuse(&error, report)),
        }
    }

    pub fn poll(&mut self, report: &mut Report) {
        let Station { life, work } = self;
        if !work.queues.iter().any(Queue::is_running) {
            return;
        }
        match life.enter() {
            Ok(driver) => work.poll(life, &*driver, report),
            Err(_) if life.is_over() => work.abandon(report),
            // The copies may still be running, and a stream can be waited for from outside.
            Err(error) => {
                let _relaxed = Relaxed::new(&*life.driver);
                for queue in &mut work.queues {
                    queue.drain(&*life.driver, &mut work.events, report);
                    queue.refuse(&error, report);
                }
            }
        }
    }

    /// Fails every token, once the context has gone.
    pub fn abandon(mut self, report: &mut Report) {
        self.work.abandon(report);
    }
}

impl Work {
    fn start(&mut self, life: &Life, driver: &dyn Driver, report: &mut Report) {
        for direction in [Direction::Across, Direction::Down, Direction::Up] {
            let queue = &mut self.queues[direction as usize];
            if queue.waiting.is_empty() {
                continue;
            }
            let stream = match queue.stream.map_or_else(|| driver.create_stream(), Ok) {
                Ok(stream) => *queue.stream.insert(stream),
                Err(error) => {
                    queue.refuse(&error, report);
                    continue;
                }
            };
            let (scratch, events) = (&mut self.scratch[direction as usize], &mut self.events);
            let starter =
                Starter { life, driver, stream, queue, scratch, events, report, bytes: 0 };
            starter.start(direction, self.use_rows, &mut self.kernel, &mut self.crowd);
        }
        self.held_back = self.queues.iter().any(|queue| !queue.waiting.is_empty());
    }

    fn poll(&mut self, life: &Life, driver: &dyn Driver, report: &mut Report) {
        let before = report.finished.len();
        let across = self.queues[Direction::Across as usize].started.len();
        for queue in &mut self.queues {
            queue.poll(driver, self.kernel.loaded(), &mut self.events, report);
        }
        self.crowd.polled(self.queues[Direction::Across as usize].started.len() < across, driver);
        if self.held_back && report.finished.len() > before {
            self.start(life, driver, report);
        }
    }

    fn abandon(&mut self, report: &mut Report) {
        let error = context_gone();
        self.queues.iter_mut().for_each(|queue| queue.abandon(&error, report));
    }
}

impl Drop for Station {
    fn drop(&mut self) {
        let Station { life, work } = self;
        if life.is_over() {
            return;
        }
        // Even if the context cannot be entered, the copies must end before their buffers do.
        let _entered = life.enter().map_err(|_| Relaxed::new(&*life.driver));
        let (driver, report) = (&*life.driver, &mut Report::default());
        for queue in &mut work.queues {
            queue.drain(driver, &mut work.events, report);
            if let Some(stream) = queue.stream {
                let _ = driver.destroy_stream(stream);
            }
        }
        work.events.destroy(driver);
        if let Some(kernel) = work.kernel.loaded() {
            kernel.unload();
        }
    }
}
