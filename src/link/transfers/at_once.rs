//! The short way for a get of host memory that this process maps: one `memcpy`, and no [`Transfer`].
//!
//! [`Transfer`]: super::transfer::Transfer
#![allow(unsafe_code, reason = "copies between the two buffers")]

use std::task::Poll;

use nearwire_fallback::tuning::Way;
use nearwire_fallback::{Choice, Class, Copiers, Facts, Routes, Rung, Verdict, choose};

use super::context::Cx;
use super::direct::finish_alone;
use crate::link::env::{Lent, Report};
use crate::link::key::Key;

/// A host copy that nobody shares is made as soon as it is begun, up to this length.
pub const AT_ONCE: u64 = 128 << 10;

/// Makes a get and reports it, or else leaves no trace.
#[inline]
pub fn get(cx: &mut Cx<'_>, (key, offset): (&Key, u64), lent: &Lent) -> Option<()> {
    let (peer, buffer, segment) = (cx.peer, &lent.region.buffer, key.fixed.segment.index());
    let len = buffer.len();
    let is_simple = (peer.same_process || segment.is_some())
        && (1..=AT_ONCE).contains(&len)
        && lent.region.fence.is_none()
        && buffer.place().is_none()
        && key.end().class == Class::Host
        && !key.has(Key::WAITING);
    let facts = is_simple.then(|| cx.facts(buffer, key, false, Routes::default()))?;
    let is_timed = !peer.same_process && facts.run_len() == u64::MAX;
    let way = if is_timed { cx.pair.tuner.way(true, len) } else { Way::Alone };
    let facts = Facts { way, ..facts };
    let Choice { verdict, copiers } = choose(&facts);
    let (address, cursor) = key.cursor().after(key.fixed.address, offset);
    let address = match (verdict.rung(), copiers) {
        (Rung::Local, _) => address,
        (Rung::SharedHeap, Copiers::Initiator | Copiers::Target) => {
            let found = cx.pair.heap.locate(peer, segment?, address, cursor.span(len), cx.env);
            let Poll::Ready(Ok(here)) = found else { return None };
            here
        }
        _ => return None,
    };
    let seat = peer.entry(key)?.sit_and_claim(peer.connection.remote_lane)?;
    cx.env.counters.tracer.ladder((peer.id, false), &facts, [Verdict::of(Rung::Staged), verdict]);
    if is_timed {
        cx.pair.tuner.begin(true, len, || cx.env.port.now());
    }
    // SAFETY: both are host memory that this process maps, the range lies within both, and we hold
    // its claim.
    unsafe { crate::memory::copy([buffer.at(0), (address, cursor)], len) };
    finish_alone(&seat, peer.lane, cx.records);
    if is_timed {
        cx.pair.tuner.end(Some(len), || cx.env.port.now());
    }
    cx.env.reports.push_back(Report::Got(lent.context, Ok(verdict)));
    Some(())
}
