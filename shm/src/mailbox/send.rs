//! Sending: reserve, fill in place, commit.

use super::lane::{STAMP, max_frame};
use super::{LABEL_HEAD_SHIFT, LABEL_STAGED, MAX_HEAD, Mailbox, Pair, REFERENCE};
use crate::layout::SLOT;
use crate::{Memory, Pool, Run};

/// Why a record cannot be sent now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Full {
    /// The peer has yet to read earlier records. When it does, it wakes us.
    Lane,
    /// Other peers hold the staging buffers and may never return them. Bodies of up to
    /// [`Mailbox::max_inline`] bytes still go.
    Staging,
    /// No peer is attached there, or the record is past a limit.
    Never,
}

/// Room for one record. Commit or abandon it before reserving on the same lane again.
#[derive(Debug)]
#[must_use]
pub struct Space<M> {
    lane: usize,
    frame: M,
    body: M,
    head_len: usize,
    run: Option<Run>,
}

impl<M> Space<M> {
    /// Where the body goes.
    #[inline(always)]
    pub fn body(&self) -> &M {
        &self.body
    }

    /// Whether the body lies in a staging buffer, and not in the lane.
    #[inline(always)]
    pub fn is_staged(&self) -> bool {
        self.run.is_some()
    }
}

impl<M: Memory> Mailbox<M> {
    /// The longest body that travels in the lane itself, whatever the head.
    #[inline(always)]
    pub fn max_inline(&self) -> usize {
        max_frame(self.layout.slots) - (SLOT - STAMP)
    }

    /// The longest body of all.
    pub fn max_body(&self) -> usize {
        self.loan_limit().div_ceil(4) * self.layout.staging_unit
    }

    /// A division would cost as much as the rest of a short send.
    #[inline(always)]
    fn units_for(&self, len: usize) -> usize {
        (len.saturating_sub(1) >> self.layout.staging_unit.trailing_zeros()) + 1
    }

    /// One peer gets half of the buffers at most, so that one stopped peer slows nobody.
    fn loan_limit(&self) -> usize {
        self.layout.staging_units / 2
    }

    /// Sends a record, and returns whether its body was staged.
    #[inline(always)]
    pub fn send(&mut self, lane: usize, kind: u8, head: &[u8], body: &[u8]) -> Result<bool, Full> {
        let len = head.len() + body.len();
        if len <= SLOT - STAMP && head.len() <= MAX_HEAD {
            let pair = self.pairs.get_mut(lane).and_then(Option::as_mut).ok_or(Full::Never)?;
            if pair.tx.push_slot(label(kind, head.len()), head, body) {
                pair.notify();
                return Ok(false);
            }
        }
        self.send_long(lane, kind, head, body)
    }

    #[inline(never)]
    fn send_long(&mut self, lane: usize, kind: u8, head: &[u8], body: &[u8]) -> Result<bool, Full> {
        let space = self.reserve(lane, head.len(), body.len())?;
        let staged = space.is_staged();
        self.fill(&space, body);
        self.commit(space, kind, head);
        Ok(staged)
    }

    /// Sends a record with its body in staging buffers, however short that is.
    #[inline]
    pub fn send_staged(
        &mut self,
        lane: usize,
        kind: u8,
        head: &[u8],
        body: &[u8],
    ) -> Result<(), Full> {
        let space = self.reserve_where(lane, head.len(), body.len(), true)?;
        self.fill(&space, body);
        self.commit(space, kind, head);
        Ok(())
    }

    /// Writes the start of a body, in the way that gets it to its reader soonest.
    ///
    /// # Panics
    /// If it is longer than was reserved.
    #[inline(always)]
    pub fn fill(&mut self, space: &Space<M>, body: &[u8]) {
        if let (true, Some(Some(pair))) = (space.is_staged(), self.pairs.get_mut(space.lane)) {
            return pair.bypass.write(&space.body, body);
        }
        // The peer spins on the first line, so that is written last and changes hands once.
        let first = body.len().min(SLOT - STAMP - space.head_len);
        space.body.write(first, &body[first..]);
        space.body.write(0, &body[..first]);
    }

    /// Finds room for a record: in the lane if its body fits there, or else in staging buffers.
    #[inline]
    pub fn reserve(
        &mut self,
        lane: usize,
        head_len: usize,
        body_len: usize,
    ) -> Result<Space<M>, Full> {
        self.reserve_where(lane, head_len, body_len, body_len > self.max_inline())
    }

    /// Finds room for a record whose body goes in staging buffers, however short it is.
    pub fn reserve_staged(
        &mut self,
        lane: usize,
        head_len: usize,
        body_len: usize,
    ) -> Result<Space<M>, Full> {
        self.reserve_where(lane, head_len, body_len, true)
    }

    #[inline(always)]
    fn reserve_where(
        &mut self,
        lane: usize,
        head_len: usize,
        body_len: usize,
        staged: bool,
    ) -> Result<Space<M>, Full> {
        if head_len > MAX_HEAD || (staged && body_len > self.max_body()) {
            return Err(Full::Never);
        }
        let pair = self.pairs.get_mut(lane).and_then(Option::as_mut).ok_or(Full::Never)?;
        let Some(frame) = pair.tx.reserve(head_len + if staged { REFERENCE } else { body_len })
        else {
            return Err(self.want_space(lane));
        };
        if !staged {
            let body = frame.slice(head_len, body_len);
            return Ok(Space { lane, frame, body, head_len, run: None });
        }
        let run = self.borrow(lane, self.units_for(body_len))?;
        let body = self.staging.slice(run.first() * self.layout.staging_unit, body_len);
        Ok(Space { lane, frame, body, head_len, run: Some(run) })
    }

    /// Publishes a record whose body has been filled in.
    ///
    /// # Panics
    /// If `head` has another length than was reserved.
    #[inline(always)]
    pub fn commit(&mut self, space: Space<M>, kind: u8, head: &[u8]) {
        assert_eq!(head.len(), space.head_len, "the head is not the one reserved");
        let Some(Some(pair)) = self.pairs.get_mut(space.lane) else { return self.abandon(space) };
        space.frame.write(0, head);
        let Some(run) = space.run else {
            pair.tx.commit(space.frame.len(), label(kind, head.len()));
            return pair.notify();
        };
        let offset = run.first() * self.layout.staging_unit;
        let reference = offset as u64 | (space.body.len() as u64) << 32;
        space.frame.write(head.len(), &reference.to_ne_bytes());
        pair.tx.commit(space.frame.len(), label(kind, head.len()) | LABEL_STAGED);
        pair.notify();
        pair.loans.push_back((pair.tx.tail(), run));
        pair.loaned += run.count();
        if !std::mem::replace(&mut pair.borrower, true) {
            self.borrowers.push(space.lane);
        }
    }

    /// Gives back room without sending anything.
    pub fn abandon(&mut self, space: Space<M>) {
        if let Some(run) = space.run {
            self.pool.give(run);
        }
    }

    /// Gets a peer to look again at words that we share with it, waking it if it sleeps.
    #[inline]
    pub fn notify(&self, lane: usize) {
        if let Some(pair) = self.pair(lane) {
            pair.notify();
        }
    }

    /// Takes staging buffers. Peers' heads cost a cache miss, so they are read only at need.
    fn borrow(&mut self, lane: usize, units: usize) -> Result<Run, Full> {
        let limit = self.loan_limit();
        let pair = self.pairs[lane].as_mut().ok_or(Full::Never)?;
        if pair.loaned + units > limit {
            pair.reclaim(&mut self.pool);
            if pair.loaned + units > limit {
                return Err(self.want_space(lane));
            }
        }
        if let Some(run) = self.pool.take(units) {
            return Ok(run);
        }
        self.borrowers.retain(|&other| {
            self.pairs[other].as_mut().is_some_and(|pair| {
                pair.reclaim(&mut self.pool);
                pair.borrower = pair.loaned != 0;
                pair.borrower
            })
        });
        match self.pool.take(units) {
            Some(run) => Ok(run),
            None if self.borrowers.contains(&lane) => Err(self.want_space(lane)),
            None => Err(Full::Staging),
        }
    }

    /// Whether a peer has made room since a record for it found none. Each such time is
    /// reported once.
    pub fn take_new_room(&mut self) -> bool {
        self.look_for_room();
        std::mem::take(&mut self.new_room)
    }

    /// Returns whether it has found any just now.
    pub(super) fn look_for_room(&mut self) -> bool {
        let before = self.wanting.len();
        self.wanting.retain(|&lane| {
            self.pairs[lane].as_mut().is_some_and(|pair| {
                let head = pair.tx.refresh();
                pair.wanted_at.take_if(|then| *then != head).is_none()
            })
        });
        self.new_room |= self.wanting.len() != before;
        self.wanting.len() != before
    }

    #[cold]
    fn want_space(&mut self, lane: usize) -> Full {
        if let Some(pair) = &mut self.pairs[lane]
            && pair.wanted_at.replace(pair.tx.head()).is_none()
        {
            self.wanting.push(lane);
        }
        Full::Lane
    }
}

impl<M: Memory> Pair<M> {
    fn reclaim(&mut self, pool: &mut Pool) {
        let head = self.tx.refresh();
        while let Some(&(end, run)) = self.loans.front()
            && head.wrapping_sub(end) as i64 >= 0
        {
            self.loans.pop_front();
            self.loaned -= run.count();
            pool.give(run);
        }
    }
}

#[inline(always)]
pub(super) fn label(kind: u8, head_len: usize) -> u16 {
    u16::from(kind) | (head_len as u16) << LABEL_HEAD_SHIFT
}
