//! One private stream, with the copies that wait for it and those that run on it.

use std::collections::VecDeque;
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};

use super::events::Events;
use super::{CopyOp, Report};
use crate::driver::{CopyKernel, Driver, Event};
use crate::error::Result;
use crate::{Error, Stream};

/// Failed work never reports, so its stream is asked this often. That is a time, because a
/// rank that sleeps polls rarely; the clock is read once in so many polls.
const CHECK_EVERY: Duration = Duration::from_micros(100);
const POLLS_PER_LOOK: u32 = 32;

/// How the end of a group of copies becomes known.
#[derive(Clone, Copy, Debug)]
pub(super) enum Signal {
    Event(Event),
    /// The copy kernel's count of finished launches reaches this.
    Launch(u64),
    /// The stream stores this count in the pinned word at that address.
    Word(u32, u64),
}

#[derive(Debug)]
pub(super) struct Started {
    pub op: CopyOp,
    pub outcome: Result<()>,
    /// Where the bytes land, if the CPU has to take them the rest of the way.
    pub via: Option<u64>,
}

#[derive(Debug, Default)]
pub(super) struct Queue {
    pub stream: Option<Stream>,
    pub waiting: Vec<CopyOp>,
    pub started: VecDeque<Started>,
    /// Each signal, with the number of started copies that it stands for.
    signals: VecDeque<(Signal, usize)>,
    /// How many started copies have a signal.
    covered: usize,
    /// The stores to its word so far, and whether the driver has refused one.
    words: u32,
    lacks_words: bool,
    polls: u32,
    checked: Option<Instant>,
}

fn has_counted(driver: &dyn Driver, word: u64, count: u32) -> bool {
    driver.let_time_pass();
    // SAFETY: `report_to` was promised the word while its queue runs, and the device writes it
    // whole. Acquire: pairs with the barrier before that store, so the copies have landed.
    unsafe { AtomicU32::from_ptr(word as *mut u32) }.load(Acquire) == count
}

impl Queue {
    pub fn is_running(&self) -> bool {
        !self.started.is_empty()
    }

    /// Makes `signal` stand for the copies started since the last one.
    pub fn cover(&mut self, signal: Signal) {
        self.signals.push_back((signal, self.started.len() - self.covered));
        self.covered = self.started.len();
    }

    /// Covers the latest copies with a store to a word, if it can. That is seen 1 µs sooner than an
    /// event, but holds the stream's next copy up for longer.
    ///
    /// # Safety
    /// The word must be the same each time, start as zero, and stay pinned while the queue runs.
    pub unsafe fn report_to(&mut self, driver: &dyn Driver, word: u64) {
        let Some(stream) = self.stream.filter(|_| self.wants_word()) else { return };
        let count = self.words.wrapping_add(1);
        // SAFETY: the caller's promise.
        self.lacks_words = unsafe { driver.write_word(stream, word, count) }.is_err();
        if !self.lacks_words {
            self.words = count;
            self.cover(Signal::Word(count, word));
        }
    }

    /// Whether copies run, and none has a signal. So the word stands for one group at a time.
    pub fn wants_word(&self) -> bool {
        self.is_running() && self.covered == 0 && !self.lacks_words
    }

    /// Covers the latest copies with an event, or waits for them if none can be had.
    pub fn mark(&mut self, driver: &dyn Driver, events: &mut Events, report: &mut Report) {
        let Some(stream) = self.stream.filter(|_| self.started.len() > self.covered) else {
            return;
        };
        match events.record(driver, stream) {
            Ok(event) => self.cover(Signal::Event(event)),
            Err(_) => self.drain(driver, events, report),
        }
    }

    /// Reports the oldest group if it has finished.
    pub fn poll(
        &mut self,
        driver: &dyn Driver,
        kernel: Option<&mut Box<dyn CopyKernel>>,
        events: &mut Events,
        report: &mut Report,
    ) {
        let (Some(&(signal, count)), Some(stream)) = (self.signals.front(), self.stream) else {
            return;
        };
        let finished = match signal {
            Signal::Event(event) => driver.has_fired(event),
            Signal::Launch(launch) if kernel.is_some_and(|kernel| kernel.finished() >= launch) => {
                Ok(true)
            }
            Signal::Word(count, word) if has_counted(driver, word, count) => Ok(true),
            _ if self.is_check_due(driver) => driver.is_idle(stream),
            _ => Ok(false),
        };
        match finished {
            Ok(false) => {}
            Ok(true) => {
                self.signals.pop_front();
                if let Signal::Event(event) = signal {
                    events.give_back(event);
                }
                (self.polls, self.checked) = (0, None);
                self.covered -= count;
                self.finish(count, &Ok(()), report);
            }
            Err(_) => self.drain(driver, events, report),
        }
    }

    /// A driver whose patience takes no time has no real clock.
    fn is_check_due(&mut self, driver: &dyn Driver) -> bool {
        self.polls = (self.polls + 1) % POLLS_PER_LOOK;
        self.polls == 0 && {
            let (now, gap) = (Instant::now(), CHECK_EVERY.min(driver.patience().time));
            self.checked.get_or_insert(now);
            self.checked.take_if(|checked| now - *checked >= gap).is_some()
        }
    }

    /// Waits for every started copy, and reports it. The stream's own answer is the true one: a
    /// failed query does not mean that the copies failed, nor that they have stopped.
    pub fn drain(&mut self, driver: &dyn Driver, events: &mut Events, report: &mut Report) {
        let Some(stream) = self.stream.filter(|_| self.is_running()) else { return };
        let outcome = driver.synchronize(stream);
        for (signal, _) in self.signals.drain(..) {
            if let Signal::Event(event) = signal {
                events.give_back(event);
            }
        }
        self.covered = 0;
        self.finish(self.started.len(), &outcome, report);
    }

    /// Fails the copies that have not started.
    pub fn refuse(&mut self, error: &Error, report: &mut Report) {
        report.finished.extend(self.waiting.drain(..).map(|op| (op.token, Err(error.clone()))));
    }

    /// Fails everything, once the context has gone and taken its work along.
    pub fn abandon(&mut self, error: &Error, report: &mut Report) {
        self.finish(self.started.len(), &Err(error.clone()), report);
        self.refuse(error, report);
        *self = Queue::default();
    }

    fn finish(&mut self, count: usize, outcome: &Result<()>, report: &mut Report) {
        for Started { op, outcome: own, via } in self.started.drain(..count) {
            let outcome = own.and(outcome.clone());
            if let (Some(via), Ok(())) = (via, &outcome) {
                let to = op.to.address() as *mut u8;
                // SAFETY: the device has finished writing `len` bytes of scratch at `via`, and
                // `push` promised host memory at `to` until the token is returned.
                unsafe { ptr::copy_nonoverlapping(via as *const u8, to, op.len as usize) };
            }
            report.finished.push_back((op.token, outcome));
        }
    }
}
