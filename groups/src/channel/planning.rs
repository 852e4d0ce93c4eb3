//! Turning a call into a plan.

use nearwire::extension::error;
use nearwire::{ErrorKind, Result};
use nearwire_layout::{End, Form};

use super::area::{GRAIN, PLAN_WORDS};
use crate::protocol::plan::{BURST, Message, Route};
use crate::protocol::words::SLOTS;

/// A message has fewer stripes, rather than shares that are shorter than this.
const LEAST_SHARE: u64 = 8 << 10;

/// A send or a receive whose buffer a kernel can reach.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// Its index in the table of routes: twice the peer, and one more for a send.
    pub route: usize,
    pub end: End,
    pub len: u64,
}

/// What follows a launch's header.
#[derive(Debug, Default)]
pub struct Plan {
    pub words: Vec<u64>,
    pub routes: u64,
    pub jobs: u64,
    /// How often the call would wait for a peer that does all that it can each time.
    pub waits: u64,
    /// Whether every job can be a burst.
    pub bursts: bool,
}

impl Plan {
    /// Replaces it. `table` has the routes of the transfers.
    pub fn make(&mut self, transfers: &mut [Transfer], table: &[Route]) -> Result<()> {
        // A block does its sends before it waits for anything.
        transfers.sort_by_key(|it| (it.route % 2 == 0, it.route));
        let by_route = || transfers.chunk_by(|a, b| a.route == b.route);
        (self.routes, self.jobs, self.waits) = (by_route().count() as u64, 0, 0);
        self.bursts = true;
        let mut next = self.routes as usize * Route::WORDS as usize;
        self.words.clear();
        self.words.resize(next + transfers.len() * Message::WORDS as usize, 0);
        for (index, group) in by_route().enumerate() {
            let whole = table[group[0].route];
            let (first, messages) = (next as u64, group.len() as u64);
            let (mut route, mut pieces) = (Route { stripes: 1, first, messages, ..whole }, 0);
            for transfer in group {
                let stripes = (transfer.len / LEAST_SHARE).clamp(1, whole.stripes);
                let share = transfer.len.div_ceil(stripes).max(1).next_multiple_of(GRAIN);
                let stripes = transfer.len.div_ceil(share).max(1);
                self.bursts &=
                    share <= route.slot_bytes && (pieces == 0 || stripes == route.stripes);
                route.stripes = route.stripes.max(stripes);
                pieces += share.div_ceil(route.slot_bytes);
                let message = Message { share, ..self.describe(transfer)? }.packed();
                self.words[next..][..message.len()].copy_from_slice(&message);
                next += message.len();
            }
            let words = route.packed();
            self.words[index * words.len()..][..words.len()].copy_from_slice(&words);
            self.bursts &= messages <= BURST;
            self.jobs += route.stripes;
            // A peer that sends to us is one call behind at most, so a ring that holds two calls
            // always has room.
            let has_receive = transfers.binary_search_by_key(&(true, group[0].route ^ 1), |it| {
                (it.route % 2 == 0, it.route)
            });
            self.waits +=
                pieces.div_ceil(SLOTS) - u64::from(has_receive.is_ok() && 2 * pieces <= SLOTS);
        }
        Ok(())
    }

    /// Adds a transfer's rows.
    fn describe(&mut self, transfer: &Transfer) -> Result<Message> {
        let ((address, cursor), len, first) = (transfer.end, transfer.len, self.words.len());
        let mut message = Message { address, len, ..Message::default() };
        let shape = cursor.shape().filter(|_| len > 0);
        match shape.map(|shape| &shape.form) {
            None => {}
            Some(Form::Strided { first, item, axes }) => {
                (message.address, message.item) = (address + first, *item);
                self.words.extend(axes.iter().flat_map(|it| [it.count, it.stride as u64]));
            }
            Some(Form::Pieces(pieces)) => {
                self.words.extend(pieces.iter().take(PLAN_WORDS).flat_map(|it| [it.end, it.limit]));
            }
        }
        if self.words.len() > PLAN_WORDS {
            let (most, each) = (PLAN_WORDS, Message::WORDS);
            let text = format!(
                "one call can take {most} words to describe, at {each} for each buffer and 2 for \
                 each piece of a list; make several calls"
            );
            return Err(error(ErrorKind::Limit, text, None));
        }
        let alignment = address | len | shape.map_or(0, |shape| shape.alignment) | 16;
        let (rows, shift) =
            ((self.words.len() - first) as u64 / 2, alignment.trailing_zeros().into());
        Ok(Message { first: first as u64, rows, shift, ..message })
    }
}
