//! Choosing a route for each copy, and starting it. `docs/gpu.md` has the measurements.
//!
//! A route that fails falls back to a plain copy on the same stream, which runs after whatever part
//! of the route was queued.

use std::{mem, ptr};

use super::crowd::{Crowd, DETOUR_MAX};
use super::events::Events;
use super::kernel::Kernel;
use super::queue::{Queue, Signal, Started};
use super::scratch::Scratch;
use super::station::Direction;
use super::{CopyOp, Report, Side, rows};
use crate::Stream;
use crate::backend::Life;
use crate::driver::{Driver, Rows};
use crate::error::Result;

/// From this length on, a plain copy to or from the host is the best.
const SMALL: u64 = 32 << 10;
/// The longest copy for the kernel.
const KERNEL_MAX: u64 = 4 << 20;
/// This many waiting copies are launched without waiting for the launch before.
const WINDOW: usize = 64;
/// The most of a copy that is on the host at a time, and how many copies may go through there together.
const DETOUR_PIECE: u64 = 256 << 10;
const DETOUR_COPIES: usize = 6;
/// Copies share an event until they add up to this, so the chunks of a pipeline end one by one.
const GROUP_BYTES: u64 = 64 << 10;
/// Longer copies are chunks of a pipeline, and more will follow.
const WORD_MAX: u64 = 256 << 10;

fn is_plain_across(op: &CopyOp) -> bool {
    matches!((op.to, op.from), (Side::Device(_), Side::Device(_))) && op.is_contiguous()
}

/// Two rows that lie `pitch` apart in pinned memory, to adjacent device memory.
fn two_rows(to: u64, from: u64, width: u64, pitch: u64) -> Rows {
    Rows { sides: [Side::Device(to), Side::Pinned(from)], width, count: 2, pitches: [width, pitch] }
}

/// Whether all of these together would go through the host in less than a change of process.
fn suit_detour(ops: &[CopyOp]) -> bool {
    let suits = |op: &CopyOp| {
        is_plain_across(op)
            && op.len <= DETOUR_MAX[1]
            && (op.len >= SMALL || op.len.is_multiple_of(2))
    };
    ops.len() <= DETOUR_COPIES && ops.iter().all(suits)
}

/// Starts the waiting copies of one queue, with its context current.
pub(super) struct Starter<'a> {
    pub life: &'a Life,
    pub driver: &'a dyn Driver,
    pub stream: Stream,
    pub queue: &'a mut Queue,
    pub scratch: &'a mut Scratch,
    pub events: &'a mut Events,
    pub report: &'a mut Report,
    /// Started since the last event.
    pub bytes: u64,
}

impl Starter<'_> {
    /// Leaves copies waiting only while others run, whose end brings the next call.
    pub fn start(
        mut self,
        direction: Direction,
        use_rows: bool,
        kernel: &mut Kernel,
        crowd: &mut Crowd,
    ) {
        let mut waiting = mem::take(&mut self.queue.waiting);
        let mut rest = &waiting[..];
        let may_detour = use_rows && matches!(direction, Direction::Across) && suit_detour(rest);
        let detour = may_detour
            && rest.iter().all(|op| crowd.wants_detour(op.len))
            && self.scratch.is_available(self.life);
        if may_detour && !detour && !self.queue.is_running() {
            crowd.start_timing();
        }
        while let [first, ..] = rest {
            if !self.queue.is_running() {
                self.scratch.rewind();
            }
            let taken = match direction {
                _ if !first.is_contiguous() => self.by_layout(first, direction, use_rows, kernel),
                Direction::Up if use_rows => self.by_rows(first),
                Direction::Up => self.plain(first),
                Direction::Down => self.by_list(rest),
                Direction::Across if detour => self.by_host(first, crowd),
                Direction::Across => self.by_kernel(rest, kernel),
            };
            if taken == rest.len() && !matches!(direction, Direction::Across) {
                self.report_soon();
            }
            if taken == 0 || self.bytes >= GROUP_BYTES {
                self.mark();
            }
            if taken == 0 && self.queue.is_running() {
                break;
            }
            rest = &rest[taken..];
        }
        self.mark();
        waiting.drain(..waiting.len() - rest.len());
        self.queue.waiting = waiting;
    }

    /// Has the last copies of a queue report their end in the quickest way, if they are short.
    fn report_soon(&mut self) {
        if self.bytes <= WORD_MAX
            && self.queue.wants_word()
            && self.scratch.is_available(self.life)
            && let Some(word) = self.scratch.word()
        {
            // SAFETY: it is this queue's scratch, which a station drops after draining the queue.
            unsafe { self.queue.report_to(self.driver, word) };
        }
    }

    fn mark(&mut self) {
        self.queue.mark(self.driver, self.events, self.report);
        self.bytes = 0;
    }

    fn note(&mut self, op: &CopyOp, outcome: Result<()>, via: Option<u64>) {
        self.bytes = self.bytes.saturating_add(op.len);
        self.queue.started.push_back(Started { op: *op, outcome, via });
    }

    /// Like the other routes, returns the number of copies that it took.
    fn plain(&mut self, op: &CopyOp) -> usize {
        // SAFETY: `push` promised both ends until the token is returned.
        let outcome = unsafe { self.driver.copy(self.stream, op) };
        self.report.routes.plain += 1;
        self.note(op, outcome, None);
        1
    }

    /// A small plain copy to the device makes a shared GPU change process. One of two rows, with a
    /// gap between them in the source, does not.
    fn by_rows(&mut self, op: &CopyOp) -> usize {
        let (Side::Device(to), 2..SMALL) = (op.to, op.len) else {
            return self.plain(op);
        };
        if !self.scratch.is_available(self.life) {
            return self.plain(op);
        }
        let width = op.len / 2;
        let pitch = (width + 1).next_multiple_of(64);
        let Some(rows) = self.scratch.take(2 * pitch + 128) else { return 0 };
        let send = |offset: u64, rows: u64, width: u64, pitch: u64| {
            let from = (op.from.address() + offset) as *const u8;
            // SAFETY: the source is host memory and the destination device memory, both promised
            // by `push` and `offset + 2 * width` long at least. The rows lie in scratch that is
            // ours until the queue runs empty.
            unsafe {
                ptr::copy_nonoverlapping(from, rows as *mut u8, width as usize);
                let second = from.add(width as usize);
                ptr::copy_nonoverlapping(second, (rows + pitch) as *mut u8, width as usize);
                self.driver.copy_rows(self.stream, &two_rows(to + offset, rows, width, pitch))
            }
        };
        let mut outcome = send(0, rows, width, pitch);
        if op.len % 2 == 1 {
            outcome = outcome.and_then(|()| send(op.len - 2, rows + 2 * pitch, 1, 64));
        }
        if outcome.is_err() {
            return self.plain(op);
        }
        self.report.routes.rows += 1;
        self.note(op, outcome, None);
        1
    }

    /// Down to scratch and up again, both on the copy engines. A small copy goes down in halves,
    /// so that it can go up as two rows.
    fn by_host(&mut self, op: &CopyOp, crowd: &mut Crowd) -> usize {
        let piece = op.len.div_ceil(op.len.div_ceil(DETOUR_PIECE).max(1));
        let (width, (to, from)) = (piece / 2, (op.to.address(), op.from.address()));
        let pitch = (width + 1).next_multiple_of(64);
        let Some(via) = self.scratch.take(2 * pitch) else { return 0 };
        let (driver, stream) = (self.driver, self.stream);
        // SAFETY: `push` promised both ends, and each part lies within them. The scratch is long
        // enough for both rows, and is ours until the queue runs empty.
        let outcome = unsafe {
            let down = |offset, via, len| {
                let (to, from) = (Side::Pinned(via), Side::Device(from + offset));
                driver.copy(stream, &CopyOp { to, from, len, ..*op })
            };
            if op.len < SMALL {
                down(0, via, width)
                    .and_then(|()| down(width, via + pitch, width))
                    .and_then(|()| driver.copy_rows(stream, &two_rows(to, via, width, pitch)))
            } else {
                (0..op.len).step_by(piece as usize).try_for_each(|at| {
                    let (to, len) = (Side::Device(to + at), piece.min(op.len - at));
                    down(at, via, len)?;
                    driver.copy(stream, &CopyOp { to, from: Side::Pinned(via), len, ..*op })
                })
            }
        };
        crowd.took_detour();
        if outcome.is_err() {
            return self.plain(op);
        }
        self.report.routes.detours += 1;
        self.note(op, outcome, None);
        1
    }

    /// Small copies to the host go in one call. Those to pageable memory land in scratch, because
    /// the driver would wait for each.
    fn by_list(&mut self, ops: &[CopyOp]) -> usize {
        let is_small = |op: &CopyOp| {
            op.len < SMALL && matches!(op.from, Side::Device(_)) && op.is_contiguous()
        };
        let mut list = [ops[0]; WINDOW];
        let mut count = 0;
        for op in ops.iter().take(WINDOW).take_while(|op| is_small(op)) {
            list[count] = *op;
            if matches!(op.to, Side::Host(_)) {
                if !self.scratch.is_available(self.life) {
                    break;
                }
                match self.scratch.take(op.len) {
                    Some(via) => list[count].to = Side::Pinned(via),
                    None if count == 0 => return 0,
                    None => break,
                }
            }
            count += 1;
        }
        if count == 0 {
            return self.plain(&ops[0]);
        }
        // SAFETY: each end was promised by `push`, or is scratch that is ours until the queue runs
        // empty.
        let listed =
            count > 1 && unsafe { self.driver.copy_list(self.stream, &list[..count]) } == Ok(true);
        for (op, copy) in ops.iter().zip(&list[..count]) {
            let outcome = match listed {
                true => Ok(()),
                // SAFETY: as for the list.
                false => unsafe { self.driver.copy(self.stream, copy) },
            };
            self.note(op, outcome, (op.to != copy.to).then(|| copy.to.address()));
        }
        let routes = &mut self.report.routes;
        *(if listed { &mut routes.listed } else { &mut routes.plain }) += count as u64;
        count
    }

    /// One launch gathers and scatters. To and from the host, a few 2D copies are better on a shared
    /// GPU, which they do not make change process.
    fn by_layout(
        &mut self,
        op: &CopyOp,
        direction: Direction,
        use_rows: bool,
        kernel: &mut Kernel,
    ) -> usize {
        let is_across = matches!(direction, Direction::Across);
        let is_reachable =
            ![op.to, op.from].iter().any(|it| matches!(it, Side::Host(_) | Side::Mixed(_)));
        if is_reachable && (is_across || !use_rows || !rows::are_few(op)) {
            kernel.load_if_due(self.life, true);
            if let Kernel::Loaded { kernel, launches } = kernel
                // SAFETY: `push` promised both ends, and only one queue's launches are counted.
                && unsafe { kernel.scatter(self.stream, op, is_across) } == Ok(true)
            {
                self.note(op, Ok(()), None);
                if is_across {
                    *launches += 1;
                    self.queue.cover(Signal::Launch(*launches));
                    self.bytes = 0;
                }
                self.report.routes.scattered += 1;
                return 1;
            }
        }
        // SAFETY: `push` promised both ends until the token is returned.
        let outcome = unsafe { rows::copy(self.driver, self.stream, op) };
        self.report.routes.in_rows += 1;
        self.note(op, outcome, None);
        1
    }

    fn by_kernel(&mut self, ops: &[CopyOp], kernel: &mut Kernel) -> usize {
        let suits = |op: &CopyOp| is_plain_across(op) && op.len <= KERNEL_MAX;
        if !suits(&ops[0]) {
            return self.plain(&ops[0]);
        }
        kernel.load_if_due(self.life, false);
        let Kernel::Loaded { kernel, launches } = kernel else { return self.plain(&ops[0]) };
        if self.queue.is_running() && ops.len() < WINDOW {
            return 0;
        }
        let count = ops.iter().take(WINDOW).take_while(|op| suits(op)).count();
        // SAFETY: `push` promised every end, and only this queue's stream runs the kernel.
        let Ok(count @ 1..) = (unsafe { kernel.launch(self.stream, &ops[..count]) }) else {
            return self.plain(&ops[0]);
        };
        *launches += 1;
        ops[..count].iter().for_each(|op| self.note(op, Ok(()), None));
        self.queue.cover(Signal::Launch(*launches));
        self.bytes = 0;
        self.report.routes.kernel += count as u64;
        self.report.routes.launches += 1;
        count
    }
}
