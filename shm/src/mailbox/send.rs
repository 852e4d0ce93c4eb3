//! Sending: reserve, fill in place, commit.

use super::bypass::Bypass;
use super::lane::{STAMP, max_frame};
use super::{LABEL_HEAD_SHIFT, LABEL_STAGED, Loan, MAX_HEAD, Mailbox, Pair, REFERENCE};
use crate::copy::SHORT;
use crate::layout::SLOT;
use crate::{Memory, Pool, Run};

/// Where a long body starts in its page. Callers' large buffers start near the edge of theirs, and
/// `rep movsb` crawls between places that are almost the same.
const SKEW: usize = 512;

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
    body: M,
    head_len: usize,
    place: Place<M>,
}

#[derive(Debug)]
enum Place<M> {
    /// In this frame.
    Lane(M),
    Staged(Room),
}

/// Part of some staging buffers, which are on no list until it is lent or given back.
#[derive(Debug)]
struct Room {
    run: Run,
    offset: usize,
    /// If earlier records lie in them too, the head that frees those.
    shared: Option<u32>,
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
        matches!(self.place, Place::Staged(_))
    }
}

impl<M: Memory> Space<M> {
    /// Gives up the first bytes of a staged body.
    #[inline(always)]
    pub fn skip(&mut self, bytes: usize) {
        if let Place::Staged(room) = &mut self.place {
            room.offset += bytes;
            self.body = self.body.slice(bytes, self.body.len() - bytes);
        }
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
        self.loan_limit() * self.layout.staging_unit
    }

    /// A division would cost as much as the rest of a short send.
    #[inline(always)]
    fn units_for(&self, len: usize) -> usize {
        (len.saturating_sub(1) >> self.layout.staging_unit.trailing_zeros()) + 1
    }

    /// One peer gets half of the buffers, so that one stopped peer slows nobody.
    fn loan_limit(&self) -> usize {
        self.layout.staging_units / 2
    }

    /// Sends a record, and returns whether its body was staged.
    #[inline(always)]
    pub fn send(&mut self, lane: usize, kind: u8, head: &[u8], body: &[u8]) -> Result<bool, Full> {
        match self.send_in_slot(lane, kind, head, [body, &[]]) {
            true => Ok(false),
            false => self.send_long(lane, kind, head, body),
        }
    }

    /// Sends a record whose body is in two parts, if it takes one slot and that is known to be free.
    #[inline(always)]
    pub fn send_in_slot(&mut self, lane: usize, kind: u8, head: &[u8], [a, b]: [&[u8]; 2]) -> bool {
        let fits = head.len() + a.len() + b.len() <= SLOT - STAMP && head.len() <= MAX_HEAD;
        let Some(Some(pair)) = self.pairs.get_mut(lane).filter(|_| fits) else { return false };
        pair.tx.push_slot(label(kind, head.len()), [head, a, b]) && {
            pair.notify();
            true
        }
    }

    #[inline(never)]
    fn send_long(&mut self, lane: usize, kind: u8, head: &[u8], body: &[u8]) -> Result<bool, Full> {
        let space = self.reserve(lane, head.len(), body.len())?;
        let staged = space.is_staged();
        // The peer spins on the first line, so that is written last and changes hands once.
        let first = if staged { 0 } else { body.len().min(SLOT - STAMP - head.len()) };
        self.fill(&space, first, &body[first..]);
        space.body.write(0, &body[..first]);
        self.commit(space, kind, head);
        Ok(staged)
    }

    /// Sends a record of `kind` with its body in staging buffers, however short that is. Records of
    /// the kind `preview` may come first, with the same head and ever more of the start of the
    /// body, so that the peer can read while the rest is written.
    #[inline]
    pub fn send_staged(
        &mut self,
        lane: usize,
        kinds: [u8; 2],
        head: &[u8],
        body: &[u8],
    ) -> Result<(), Full> {
        let write = |bypass: &mut Bypass, to: &M, at| bypass.write(to, &body[at..at + to.len()]);
        self.stage_in_parts(lane, kinds, head, (body.len(), false), write)
    }

    /// The same for a body of `len` bytes that `pack` writes, given each part and its offset.
    #[inline]
    pub fn send_packed(
        &mut self,
        lane: usize,
        kinds: [u8; 2],
        head: &[u8],
        len: usize,
        mut pack: impl FnMut(&M, usize),
    ) -> Result<(), Full> {
        self.stage_in_parts(lane, kinds, head, (len, true), |_, to, at| {
            // Narrow stores would fetch the lines from their last reader one after another.
            (0..to.len()).step_by(64).for_each(|line| to.prefetch(line));
            pack(to, at);
        })
    }

    #[inline(always)]
    fn stage_in_parts(
        &mut self,
        lane: usize,
        [preview, kind]: [u8; 2],
        head: &[u8],
        (len, is_packed): (usize, bool),
        mut write: impl FnMut(&mut Bypass, &M, usize),
    ) -> Result<(), Full> {
        let room = self.stage(lane, head.len(), len)?;
        let pair = self.pairs[lane].as_mut().ok_or(Full::Never)?;
        let (mut done, part) = (0, pair.bypass.part(len, self.layout.staging_unit, is_packed));
        // A slot is always kept for the record itself.
        while (len - done) / 3 * 2 >= part && pair.tx.has_slots(2) {
            write(&mut pair.bypass, &self.staging.slice(room.offset + done, part), done);
            done += part;
            pair.push_reference(label(preview, head.len()), head, room.offset, done);
        }
        write(&mut pair.bypass, &self.staging.slice(room.offset + done, len - done), done);
        self.lend(lane, room, kind, head, len);
        Ok(())
    }

    /// Writes part of a body, in the way that gets it to its reader soonest.
    ///
    /// # Panics
    /// If that part does not lie within what was reserved.
    #[inline(always)]
    pub fn fill(&mut self, space: &Space<M>, offset: usize, bytes: &[u8]) {
        match self.pairs.get_mut(space.lane).filter(|_| space.is_staged()) {
            Some(Some(pair)) => pair.bypass.write(&space.body.slice(offset, bytes.len()), bytes),
            _ => space.body.write(offset, bytes),
        }
    }

    /// Finds room for a record: in the lane if its body fits there, or else in staging buffers.
    #[inline(always)]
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
        if staged {
            let room = self.stage(lane, head_len, body_len)?;
            let body = self.staging.slice(room.offset, body_len);
            return Ok(Space { lane, body, head_len, place: Place::Staged(room) });
        }
        let pair =
            self.pairs.get_mut(lane).and_then(Option::as_mut).filter(|_| head_len <= MAX_HEAD);
        let Some(frame) = pair.ok_or(Full::Never)?.tx.reserve(head_len + body_len) else {
            return Err(self.want_space(lane));
        };
        Ok(Space {
            lane,
            body: frame.slice(head_len, body_len),
            head_len,
            place: Place::Lane(frame),
        })
    }

    /// Finds a slot, and room in the staging buffers: behind the last body if it fits there, which
    /// lets the reader's prefetcher run on.
    #[inline(always)]
    fn stage(&mut self, lane: usize, head_len: usize, len: usize) -> Result<Room, Full> {
        let fits = head_len <= MAX_HEAD && len <= self.max_body();
        let pair = self
            .pairs
            .get_mut(lane)
            .and_then(Option::as_mut)
            .filter(|_| fits)
            .ok_or(Full::Never)?;
        if !pair.tx.has_slots(1) {
            return Err(self.want_space(lane));
        }
        if !pair.leftover.is_empty()
            && len <= pair.leftover.len()
            && let Some(Loan { end, run }) = pair.loans.pop_back()
        {
            pair.loaned -= run.count();
            return Ok(Room {
                run,
                offset: std::mem::take(&mut pair.leftover).start,
                shared: Some(end),
            });
        }
        let skew = if len > SHORT && len + SKEW <= self.max_body() { SKEW } else { 0 };
        let run = self.borrow(lane, self.units_for(len + skew))?;
        Ok(Room { run, offset: run.first() * self.layout.staging_unit + skew, shared: None })
    }

    /// Publishes a staged record, for which `stage` has found a slot.
    #[inline(always)]
    fn lend(&mut self, lane: usize, room: Room, kind: u8, head: &[u8], len: usize) {
        let Some(Some(pair)) = self.pairs.get_mut(lane) else { return self.unstage(lane, room) };
        pair.push_reference(label(kind, head.len()), head, room.offset, len);
        let end = (room.run.first() + room.run.count()) * self.layout.staging_unit;
        pair.leftover = (room.offset + len).next_multiple_of(SLOT)..end;
        if pair.bypass.warms_next(len, pair.heat) {
            // The next body most likely follows this one, and is as long.
            let next = if pair.leftover.len() < len { end } else { pair.leftover.start };
            let next = if next == self.staging.len() { 0 } else { next };
            (next..next + len).step_by(SLOT).for_each(|line| self.staging.prefetch(line));
        }
        let tail = pair.tx.tail() as u32;
        self.note_loan(lane, tail, room.run);
    }

    /// The peer may read these buffers until its head has come to `end`.
    #[inline(always)]
    fn note_loan(&mut self, lane: usize, end: u32, run: Run) {
        let Some(Some(pair)) = self.pairs.get_mut(lane) else {
            return self.muted.push((lane, run));
        };
        pair.loans.push_back(Loan { end, run });
        pair.loaned += run.count();
        if !std::mem::replace(&mut pair.borrower, true) {
            self.borrowers.push(lane);
        }
    }

    fn unstage(&mut self, lane: usize, room: Room) {
        match room.shared {
            Some(end) => self.note_loan(lane, end, room.run),
            None => self.pool.give(room.run),
        }
    }

    /// Publishes a record whose body has been filled in.
    ///
    /// # Panics
    /// If `head` has another length than was reserved.
    #[inline(always)]
    pub fn commit(&mut self, space: Space<M>, kind: u8, head: &[u8]) {
        assert_eq!(head.len(), space.head_len, "the head is not the one reserved");
        match (space.place, self.pairs.get_mut(space.lane)) {
            (Place::Staged(room), _) => self.lend(space.lane, room, kind, head, space.body.len()),
            (Place::Lane(frame), Some(Some(pair))) => {
                frame.write(0, head);
                pair.tx.commit(frame.len(), label(kind, head.len()));
                pair.notify();
            }
            (Place::Lane(_), _) => {}
        }
    }

    /// Gives back room without sending anything.
    pub fn abandon(&mut self, space: Space<M>) {
        if let Place::Staged(room) = space.place {
            self.unstage(space.lane, room);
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
    ///
    /// A long body must not shut out short ones, which have no other way. So it leaves a quarter of
    /// the buffers free, and its peer may have that quarter beyond the limit.
    fn borrow(&mut self, lane: usize, units: usize) -> Result<Run, Full> {
        let limit = self.loan_limit();
        let (quarter, is_long) = (limit / 2, |units: usize| units > limit / 4 + 1);
        let pair = self.pairs[lane].as_mut().ok_or(Full::Never)?;
        if pair.loaned + units > limit {
            pair.reclaim(&mut self.pool);
            let has_long = || pair.loans.iter().any(|loan| is_long(loan.run.count()));
            let excess = (pair.loaned + units).saturating_sub(limit);
            if excess != 0 && (excess > quarter || is_long(units) || !has_long()) {
                return Err(self.want_space(lane));
            }
        }
        let take = |pool: &mut Pool| {
            (!is_long(units) || pool.free() >= units + quarter).then(|| pool.take_next(units))?
        };
        if let Some(run) = take(&mut self.pool) {
            return Ok(run);
        }
        self.borrowers.retain(|&other| {
            self.pairs[other].as_mut().is_some_and(|pair| {
                pair.reclaim(&mut self.pool);
                pair.borrower = pair.loaned != 0;
                pair.borrower
            })
        });
        match take(&mut self.pool) {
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

    /// Whether a peer has reported more of our records read since we last looked.
    #[inline]
    pub fn has_read_more(&mut self, lane: usize) -> bool {
        let pair = self.pairs.get_mut(lane).and_then(Option::as_mut);
        pair.is_some_and(|pair| pair.tx.head() != pair.tx.refresh())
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
    /// Publishes a staged record into a slot that is known to be free.
    #[inline(always)]
    fn push_reference(&mut self, label: u16, head: &[u8], offset: usize, len: usize) {
        let reference: [u8; REFERENCE] = (offset as u64 | (len as u64) << 32).to_ne_bytes();
        assert!(self.tx.push_slot(label | LABEL_STAGED, [head, &reference]), "its slot was taken");
        self.notify();
    }

    fn reclaim(&mut self, pool: &mut Pool) {
        let (head, tail) = (self.tx.refresh(), self.tx.tail());
        // Back from the tail, since a loan that has long been free may lie any distance behind.
        while let Some(&Loan { end, run }) = self.loans.front()
            && (tail as u32).wrapping_sub(end) >= tail.wrapping_sub(head) as u32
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

#[cfg(test)]
#[allow(unsafe_code, reason = "lays an inbox over a vector")]
mod tests {
    use std::ptr::NonNull;
    use std::sync::Arc;

    use super::*;
    use crate::{Layout, Mapped, Polled, Sleep, Wake};

    struct Awake;

    impl Wake for Awake {
        fn wake(&self, _: Sleep) {}
    }

    #[test]
    fn a_loan_comes_back_however_many_records_have_followed_it() {
        for age in [1, 1 << 31, 3 << 30, u32::MAX] {
            let layout = Layout::mailbox(1).unwrap();
            let mut words = vec![0_u64; layout.bytes() / 8];
            // SAFETY: `words` outlives the view, and is reached only through it.
            let inbox =
                unsafe { Mapped::new(NonNull::from(&mut words[..]).cast(), layout.bytes()) };
            let mut mailbox = Mailbox::new(inbox, layout);
            mailbox.attach(0, 0, inbox, Arc::new(Awake), false);
            for round in 0..200 {
                assert_eq!(mailbox.send(0, 1, &[], &[7; 4096]), Ok(true), "{age}, {round}");
                let Polled::Record(record) = mailbox.poll() else { panic!("it has not come") };
                mailbox.release(&record);
                if round == 0 {
                    let loan = &mut mailbox.pairs[0].as_mut().unwrap().loans[0];
                    loan.end = loan.end.wrapping_sub(age);
                }
            }
        }
    }
}
