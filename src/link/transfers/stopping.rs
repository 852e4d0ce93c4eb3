//! Ending transfers early: at the caller's wish, or because the other side has gone quiet.

use std::time::Duration;

use nearwire_fallback::tuning::{BOTH_FROM, Way};

use super::transfer::{Ending, Initiator, OtherEnd, Phase, Role, Transfer};
use super::tuning::Trial;
use super::{Parts, Slot, TransferId, Transfers};
use crate::link::exposures::withdrawn;
use crate::link::gpu::fences::Fences;
use crate::link::key::Key;
use crate::{Error, ErrorKind};

impl Transfers {
    /// The indices of the chosen transfers, pulls apart.
    pub(super) fn select(&self, chosen: impl Fn(&Transfer) -> bool) -> Vec<usize> {
        let is_chosen = |slot: &Slot| matches!(slot, Slot::Transfer(Some(it)) if chosen(it));
        self.table.iter().filter(|(_, slot)| is_chosen(slot)).map(|(index, _)| index).collect()
    }

    /// The transfer that an id names, unless it has ended.
    fn find(&mut self, id: TransferId) -> Option<&mut Transfer> {
        let transfer = self.unfold(id.index)?.as_deref_mut()?;
        matches!(&transfer.role, Role::Initiator(initiator) if initiator.serial == id.serial)
            .then_some(transfer)
    }

    pub(super) fn end(&mut self, index: usize, ending: Ending, parts: &mut Parts<'_>) {
        if let Some(mut transfer) = self.unfold(index).and_then(Option::take) {
            transfer.end(ending);
            self.step(transfer, parts);
        }
    }

    /// Fails a transfer as soon as its claimed work has ended.
    pub fn stop(&mut self, id: TransferId, why: Error, parts: &mut Parts<'_>) {
        if self.find(id).is_some() {
            self.end(id.index, Ending::Failed(why), parts);
        }
    }

    /// The same for all with the peer on a lane, or with anyone.
    pub fn stop_all(&mut self, lane: Option<usize>, why: &Error, parts: &mut Parts<'_>) {
        for index in self.table.iter().map(|(index, _)| index).collect::<Vec<_>>() {
            let transfer = self.unfold(index).and_then(|place| place.as_deref());
            if transfer.is_some_and(|it| lane.is_none_or(|lane| it.lane == lane)) {
                self.end(index, Ending::Failed(why.clone()), parts);
            }
        }
    }

    /// The same for those that serve an exposure of ours.
    pub fn stop_serving(&mut self, exposure: usize, parts: &mut Parts<'_>) {
        for index in self.select(|transfer| transfer.serves(exposure)) {
            self.end(index, Ending::Failed(withdrawn()), parts);
        }
    }

    /// Lets a transfer end by itself if all that is left of it is claimed work, which must be
    /// waited for anyway. Returns whether that is so.
    pub fn let_finish(&mut self, id: TransferId, why: &Error) -> bool {
        let Some(transfer) = self.find(id) else { return false };
        let copying = matches!(transfer.phase, Phase::Direct(_) | Phase::Drain(_));
        let too_late = copying && transfer.ending.is_none() && transfer.left() == 0;
        if let (Role::Initiator(initiator), true) = (&mut transfer.role, too_late) {
            initiator.last_chance = Some(why.clone());
        }
        too_late
    }

    /// About how many bytes nobody has begun to copy.
    pub fn left(&mut self, id: TransferId) -> u64 {
        self.find(id).map_or(0, |transfer| transfer.left())
    }

    /// Has a timeout say which stream was busy, if a transfer waits for one.
    pub fn explain(&mut self, id: TransferId, why: Error, fences: &Fences) -> Error {
        let Some(Transfer { role: Role::Initiator(initiator), .. }) = self.find(id) else {
            return why;
        };
        match &initiator.other_end {
            OtherEnd::Remote(key, _)
                if initiator.fence.is_none()
                    && key.has(Key::WAITING)
                    && why.kind() == ErrorKind::TimedOut =>
            {
                why.and("while the peer's buffer was waiting for a busy GPU stream")
            }
            _ => fences.explain(initiator.fence, why),
        }
    }

    /// Looks for transfers whose other side has withdrawn or gone quiet, less often the more there are.
    pub fn check_senders(&mut self, now: Duration, parts: &mut Parts<'_>) -> bool {
        !self.is_empty() && now >= self.next_check && {
            self.next_check = now + Duration::from_micros(2) * self.table.len() as u32;
            self.check_gates(parts) | self.lose_patience(false, parts) | self.drop_unasked(parts)
        }
    }

    /// Fails our piped transfers whose exposures have been withdrawn. Their owners say so too, but
    /// only when they next poll.
    fn check_gates(&mut self, parts: &mut Parts<'_>) -> bool {
        let shut = self.select(|transfer| match (&transfer.role, &transfer.phase) {
            (
                Role::Initiator(Initiator { other_end: OtherEnd::Remote(key, _), .. }),
                Phase::Drain(_) | Phase::Feed(..),
            ) => transfer.ending.is_none() && !parts.peers[transfer.lane].is_offered(key),
            _ => false,
        });
        shut.iter().for_each(|&index| self.end(index, Ending::Failed(withdrawn()), parts));
        !shut.is_empty()
    }

    /// Moves long transfers that were staged only for speed, and whose senders have gone quiet,
    /// to `kernel-copy`, which needs no sender. Quiet means silent since the last call, or
    /// `at_once`. Returns whether there were any.
    pub fn lose_patience(&mut self, at_once: bool, parts: &mut Parts<'_>) -> bool {
        if self.is_empty() {
            return false;
        }
        let waiting = self.select(|transfer| {
            transfer.way().is_some_and(Way::is_staged)
                && matches!(transfer.phase, Phase::Drain(_))
                && transfer.ending.is_none()
                && transfer.buffer.len() >= BOTH_FROM
                && (at_once || !self.pairs[transfer.lane].heard)
        });
        self.pairs.iter_mut().for_each(|pair| pair.heard = false);
        for &index in &waiting {
            if let Some(Some(transfer)) = self.place(index)
                && let Role::Initiator(initiator) = &mut transfer.role
            {
                initiator.trial = Trial::Impatient;
            }
            let cause = Error::new(ErrorKind::TimedOut, "the sender is away");
            self.end(index, Ending::Refused { cause, for_pair: false }, parts);
        }
        !waiting.is_empty()
    }
}
