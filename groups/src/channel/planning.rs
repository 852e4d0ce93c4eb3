//! Turning a call into a plan.

use nearwire::extension::error;
use nearwire::{ErrorKind, Result};
use nearwire_layout::{End, Form};

use super::area::{GRAIN, PLAN_WORDS};
use crate::protocol::element::{Op, Type};
use crate::protocol::plan::{BURST, Fold, Message, Route};
use crate::protocol::words::SLOTS;

/// A message has fewer stripes, rather than shares that are shorter than this.
const LEAST_SHARE: u64 = 8 << 10;
/// With more messages, a launch that moves them side by side is worth a second for the reduction.
const MOST_JOINED: usize = 4;

/// A send or a receive whose buffer a kernel can reach.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// Its index in the table of routes: twice the peer, and one more for a send.
    pub route: usize,
    pub end: End,
    pub len: u64,
    pub label: u64,
}

/// What is reduced once a call's messages have come. Neither of its ends may be a list, so that it
/// fits a short parameter.
#[derive(Clone, Copy, Debug)]
pub struct Reduction {
    pub op: Op,
    pub element: Type,
    pub cells: u64,
    pub cell_bytes: u64,
    pub terms: usize,
    /// The term that is not in its cell.
    pub own: Option<(usize, End)>,
    pub result: End,
    pub len: u64,
    /// Whether a block may write its share of the result while others still send theirs.
    pub may_join: bool,
}

/// The bytes for each stripe of a message, and the stripes that then have some.
fn share_of(len: u64, most_stripes: u64) -> (u64, u64) {
    let stripes = (len / LEAST_SHARE).clamp(1, most_stripes);
    let share = len.div_ceil(stripes).max(1).next_multiple_of(GRAIN);
    (share, len.div_ceil(share).max(1))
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
                let (share, stripes) = share_of(transfer.len, whole.stripes);
                self.bursts &=
                    share <= route.slot_bytes && (pieces == 0 || stripes == route.stripes);
                route.stripes = route.stripes.max(stripes);
                pieces += share.div_ceil(route.slot_bytes);
                let message = self.describe(transfer.end, transfer.len)?;
                let message = Message { share, label: transfer.label, ..message }.packed();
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

    /// Ends the plan of these transfers with a reduction, and gives the blocks that it must have. That
    /// works if there are none, or if each block would move just the share of each that it reduces.
    pub fn add(
        &mut self,
        reduction: &Reduction,
        (transfers, table): (&[Transfer], &[Route]),
        most_blocks: u64,
    ) -> Result<Option<u64>> {
        let Reduction { op, element, cells, cell_bytes, terms, own, result, len, may_join } =
            *reduction;
        let share = |it: &Transfer| (it.len == len).then(|| share_of(len, table[it.route].stripes));
        let cut = transfers.first().map_or(Some(share_of(len, most_blocks)), share);
        let is_apart = transfers.windows(2).all(|it| it[0].route != it[1].route);
        let joins = is_apart
            && may_join
            && transfers.len() <= MOST_JOINED
            && transfers.iter().all(|it| share(it) == cut);
        let Some((share, blocks)) =
            cut.filter(|it| it.1 <= most_blocks && (joins || transfers.is_empty()))
        else {
            return Ok(None);
        };
        let (index, source) = own.unwrap_or((terms, result));
        let messages = [self.describe(source, len)?, self.describe(result, len)?];
        let (terms, own, element) = (terms as u64, index as u64, op.simplest(element) as u64);
        self.words.extend(Fold { cells, cell_bytes, terms, own, op: op as u64, element }.packed());
        self.words.extend(messages.iter().flat_map(|it| Message { share, ..*it }.packed()));
        Ok(Some(blocks))
    }

    /// Adds a buffer's rows.
    fn describe(&mut self, (address, cursor): End, len: u64) -> Result<Message> {
        let (first, skip) = (self.words.len(), cursor.offset());
        let mut message = Message { address, len, skip, ..Message::default() };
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
        if self.words.len() + (Fold::WORDS + 2 * Message::WORDS) as usize > PLAN_WORDS {
            let (most, each) = (PLAN_WORDS, Message::WORDS);
            let text = format!(
                "one call can take {most} words to describe, at {each} for each buffer and 2 for \
                 each piece of a list; make several calls"
            );
            return Err(error(ErrorKind::Limit, text, None));
        }
        let alignment = address | len | skip | shape.map_or(0, |shape| shape.alignment) | 16;
        let (rows, shift) =
            ((self.words.len() - first) as u64 / 2, alignment.trailing_zeros().into());
        Ok(Message { first: first as u64, rows, shift, ..message })
    }
}
