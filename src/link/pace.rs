//! Steering host transfers onto the way that is fastest for their pair of ranks.

use nearwire_fallback::contest::{BOTH_FROM, Way};
use nearwire_fallback::{Choice, Facts, Routes, Rung, choose};

use super::core::Core;
use super::transfer::{Ending, Phase, Quest, Role, Transfer};
use crate::{Error, ErrorKind};

/// The shortest message for which `kernel-copy` is tried when no setting says.
pub(super) const KERNEL_COPY_FROM: u64 = 4 << 10;

/// Where a transfer stands with its pair's contests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pace {
    Untimed,
    Timed(Way),
    /// It was timed on `staged`, and has left that because its sender was away.
    Impatient,
}

impl Core {
    /// Asks the ladder, and where that leaves a choice of ways, the pair's contest.
    #[inline]
    pub(super) fn steer(
        &mut self,
        lane: usize,
        outbound: bool,
        pace: &mut Pace,
        facts: Facts,
    ) -> Choice {
        let choice = choose(&facts);
        let heap = match choice.verdict.rung() {
            Rung::SharedHeap => true,
            Rung::KernelCopy if self.settings.kernel_copy_min.is_none() => false,
            _ => return choice,
        };
        let way = match *pace {
            // A put's end does not say when it has landed, so puts are not timed.
            Pace::Untimed if outbound => Way::first(heap, facts.len),
            Pace::Untimed => {
                let Some(peer) = &mut self.peers[lane] else { return choice };
                let way = peer.contests.begin(heap, facts.len, || self.port.now());
                *pace = Pace::Timed(way);
                way
            }
            Pace::Timed(_) | Pace::Impatient => Way::Both,
        };
        if way == facts.way { choice } else { choose(&Facts { way, ..facts }) }
    }

    /// Gives the time of a transfer that has ended to its contest.
    #[inline]
    pub(super) fn clock_off(&mut self, lane: usize, quest: &Quest, delivered: Option<u64>) {
        if let (Pace::Timed(_) | Pace::Impatient, Some(peer)) = (quest.pace, &mut self.peers[lane])
        {
            let as_planned = delivered.filter(|_| quest.excluded == Routes::default());
            peer.contests.end(as_planned, || self.port.now());
        }
    }

    /// Moves long transfers that were staged only for speed, and whose senders have gone quiet,
    /// to `kernel-copy`, which needs no sender. Quiet means silent since the last call, or
    /// `at_once`. Returns whether there were any.
    pub(super) fn lose_patience(&mut self, at_once: bool) -> bool {
        if self.transfers.is_empty() {
            return false;
        }
        let waits = |transfer: &Transfer| {
            matches!(&transfer.role, Role::Initiator(quest) if quest.pace == Pace::Timed(Way::Staged))
                && matches!(transfer.phase, Phase::Drain(_))
                && transfer.ending.is_none()
                && transfer.buffer.len() >= BOTH_FROM
                && (at_once || !self.peer(transfer.lane).heard)
        };
        let waiting = self.transfers.iter().filter(|(_, it)| it.as_deref().is_some_and(waits));
        let waiting: Vec<_> = waiting.map(|(index, _)| index).collect();
        self.peers.iter_mut().flatten().for_each(|peer| peer.heard = false);
        for &index in &waiting {
            let Some(mut transfer) = self.transfers[index].take() else { continue };
            if let Role::Initiator(quest) = &mut transfer.role {
                quest.pace = Pace::Impatient;
            }
            let cause = Error::new(ErrorKind::TimedOut, "the sender is away");
            transfer.end(Ending::Refused { cause, for_pair: false });
            self.step(transfer);
        }
        !waiting.is_empty()
    }
}
