//! What the ladder decides, as `tracing` events and as the lines of `NEARWIRE_TRACE`.
//!
//! The target, the messages and the field names are a stable interface: see `docs/settings.md`.

use std::fmt;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use nearwire_fallback::{Class, End, Facts, Verdict};
use tracing::Level;
use tracing::level_filters::{LevelFilter, STATIC_MAX_LEVEL};

use crate::error::Bytes;
use crate::{Error, Rung};

const TARGET: &str = "nearwire";

/// A subscriber runs in the middle of progress, which cannot be unwound while buffers are lent, so
/// its panic goes no further.
macro_rules! event {
    ($tracer:ident, $level:ident, $($fields:tt)*) => {
        drop(catch_unwind(AssertUnwindSafe(|| {
            tracing::event!(target: TARGET, Level::$level, rank = $tracer.rank, $($fields)*);
        })))
    };
}

/// Tells of one endpoint's decisions.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tracer {
    pub rank: usize,
    pub prints: bool,
}

impl Tracer {
    /// Whether anybody wants an event for each message.
    pub fn is_followed(self) -> bool {
        let subscribed = || tracing::enabled!(target: TARGET, Level::TRACE);
        self.prints || catch_unwind(subscribed).unwrap_or(false)
    }

    #[inline(always)]
    fn may_tell(self, level: Level) -> bool {
        self.prints || level <= STATIC_MAX_LEVEL && level <= LevelFilter::current()
    }

    /// A message has left without waiting for its receive.
    #[inline(always)]
    pub fn eager(self, peer: usize, len: usize, verdict: Verdict) {
        if self.may_tell(Level::TRACE) {
            self.tell_eager(peer, len as u64, verdict);
        }
    }

    #[cold]
    fn tell_eager(self, peer: usize, len: u64, verdict: Verdict) {
        let (rung, passed_over) = (verdict.rung().name(), PassedOver(verdict));
        event!(self, TRACE, peer, len, rung, %passed_over, "eager");
        self.print(format_args!("{} to peer {peer}, eager: {verdict:?}", Bytes(len)));
    }

    /// The ladder has answered for a transfer whose verdict so far was `before`.
    #[inline(always)]
    pub fn ladder(
        self,
        (peer, outbound): (usize, bool),
        facts: &Facts,
        [before, now]: [Verdict; 2],
    ) {
        // A transfer that waits for a seat asks again in every pass.
        if self.may_tell(Level::DEBUG) && now != before {
            let is_first = before.passed_over().next().is_none();
            self.tell_ladder((peer, outbound), facts, now, is_first);
        }
    }

    #[cold]
    fn tell_ladder(
        self,
        (peer, outbound): (usize, bool),
        facts: &Facts,
        now: Verdict,
        first: bool,
    ) {
        let (len, source, target) = (facts.len, kind(facts.source), kind(facts.target));
        let (rung, passed_over) = (now.rung().name(), PassedOver(now));
        macro_rules! tell {
            ($level:ident, $it:literal) => {
                event!(self, $level, peer, outbound, len, source, target, rung, %passed_over, $it)
            };
        }
        // An event's level is fixed where it is written.
        if first {
            tell!(TRACE, "chosen")
        } else {
            tell!(DEBUG, "fallback")
        }
        let (way, again) =
            (if outbound { "to" } else { "from" }, if first { "" } else { "falls back to " });
        let len = Bytes(len);
        self.print(format_args!("{len} {way} peer {peer}, {source} to {target}: {again}{now:?}"));
    }

    /// `peer` is `None` for a refusal that holds for every peer.
    pub fn refused(self, rung: Rung, peer: Option<usize>, cause: &Error) {
        let (rung, call, code) = (rung.name(), cause.call(), cause.code());
        event!(self, DEBUG, peer, rung, %cause, call, code, "refused");
        match peer {
            Some(peer) => self.print(format_args!("{rung} with peer {peer} was refused: {cause}")),
            None => self.print(format_args!("{rung} was refused: {cause}")),
        }
    }

    pub fn lost(self, peer: usize, cause: &Error) {
        event!(self, DEBUG, peer, %cause, "lost");
        self.print(format_args!("peer {peer} is lost: {cause}"));
    }

    /// An endpoint has been dropped, so there is no caller to tell.
    pub fn unsent(self, cause: &Error) {
        event!(self, WARN, %cause, "unsent");
        self.print(format_args!("{cause}"));
    }

    pub fn turned_away(self, cause: &nearwire_shm::Error) {
        event!(self, DEBUG, %cause, "turned away");
        self.print(format_args!("a connection was turned away: {cause}"));
    }

    fn print(self, what: fmt::Arguments<'_>) {
        if self.prints {
            // One write, so that the lines of several ranks do not mix. There is nowhere to
            // report a failure.
            let line = format!("nearwire: rank {}: {what}\n", self.rank);
            let _ = std::io::stderr().write_all(line.as_bytes());
        }
    }
}

/// All that the ladder knows of a buffer.
fn kind(end: End) -> &'static str {
    match end.class {
        Class::Host | Class::Pinned if end.in_heap => "heap",
        Class::Host => "host",
        Class::Pinned => "pinned",
        Class::Managed => "managed",
        Class::Device if end.exportable => "exportable",
        Class::Device => "unexportable",
    }
}

struct PassedOver(Verdict);

impl fmt::Display for PassedOver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.passed_over().enumerate().try_for_each(|(index, (rung, why))| {
            write!(f, "{}{rung}: {why}", if index == 0 { "" } else { ", " })
        })
    }
}
