//! A transfer in one copy, as one of its two sides sees it.
//!
//! The sides share a claim word. Each looks at it, and [`Direct::step`] says what to do. A side
//! never ends while a copy, its own or the other's, can still touch its buffer.

use std::ops::Range;

/// How a transfer is cut into the chunks that are claimed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunks {
    len: u64,
    size: u64,
}

impl Chunks {
    /// A claim holds up a cancel until it is copied.
    const LONGEST: u64 = 2 << 20;
    const MOST: u64 = 254;

    /// One chunk.
    pub fn whole(len: u64) -> Self {
        Self { len, size: len.max(1) }
    }

    /// As few chunks as one copier should have.
    pub fn alone(len: u64) -> Self {
        Self { len, size: len.div_ceil(Self::MOST).max(Self::LONGEST).next_multiple_of(4096) }
    }

    /// An even number of chunks of whole pages, of about `preferred` bytes, so that two copiers end
    /// together. If there are only two, the first copier's has `lead` bytes more than the other's.
    pub fn shared(len: u64, preferred: u64, lead: u64) -> Self {
        let size = match len.div_ceil(preferred).next_multiple_of(2).min(Self::MOST) {
            0..=2 => (len + lead.min(len / 2)).div_ceil(2),
            count => len.div_ceil(count),
        };
        Self { len, size: size.max(1).next_multiple_of(4096) }
    }

    /// The number of chunks.
    pub fn count(self) -> u8 {
        self.len.div_ceil(self.size) as u8
    }

    /// The bytes of one chunk. `None` if there is no such chunk.
    pub fn range(self, index: u8) -> Option<Range<u64>> {
        let start = self.size.checked_mul(index.into()).filter(|start| *start < self.len)?;
        Some(start..start + self.size.min(self.len - start))
    }
}

/// When a side copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Duty {
    /// It cannot.
    Never,
    /// Whenever a chunk is unclaimed.
    Always,
    /// When it has the pair's turn, or the other side has let the transfer lie.
    OnTurn,
}

/// The claim word, as last read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seen {
    /// Whether any chunk is unclaimed.
    pub unclaimed: bool,
    /// Whether the other side holds a claim.
    pub other_busy: bool,
    /// Whether new claims have been stopped.
    pub closed: bool,
    /// Whether a side could not do its part.
    pub failed: bool,
}

/// What a side does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Nothing, until a copy ends or the word changes.
    Wait,
    /// Claim a chunk and copy it.
    Claim,
    /// The same, if the pair's turn is ours or can be taken.
    ClaimOnTurn,
    /// Stop new claims, and look again.
    Close,
    /// Every chunk has been copied.
    Done,
    /// A side could not do its part, and nobody is copying any more.
    Failed,
    /// It was stopped short, or the owner has no more to do.
    Over,
}

/// One side of a direct transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Direct {
    initiator: bool,
    duty: Duty,
    copying: bool,
    stopping: bool,
}

impl Direct {
    /// The side that chose the rung, and that decides how the transfer ended.
    pub fn initiator(duty: Duty) -> Self {
        Self { initiator: true, duty, copying: false, stopping: false }
    }

    /// The side that exposed its buffer, and was asked to help.
    pub fn owner(duty: Duty) -> Self {
        Self { initiator: false, ..Self::initiator(duty) }
    }

    /// Our claimed copy has begun, or has ended.
    pub fn set_copying(&mut self, copying: bool) {
        self.copying = copying;
    }

    /// Whether it has begun and not ended.
    pub fn is_copying(&self) -> bool {
        self.copying
    }

    /// Withdraws what is unclaimed.
    pub fn stop(&mut self) {
        self.stopping = true;
    }

    /// `seen` is `None` once the word has passed to another transfer. `other_gone` says that the
    /// other side can touch nothing any more, and must have been read before the word.
    pub fn step(&self, seen: Option<Seen>, other_gone: bool) -> Step {
        let open = seen.filter(|seen| seen.unclaimed && !seen.closed);
        match (seen, open) {
            (_, Some(_)) if self.stopping => Step::Close,
            _ if self.copying => Step::Wait,
            (_, Some(_)) => match self.duty {
                Duty::Never => Step::Wait,
                Duty::Always => Step::Claim,
                Duty::OnTurn => Step::ClaimOnTurn,
            },
            // The owner's buffer is kept by its exposure, which waits for the initiator's claims.
            (Some(seen), None) if self.initiator => match seen {
                Seen { other_busy: true, .. } if other_gone => Step::Over,
                Seen { other_busy: true, .. } => Step::Wait,
                Seen { failed: true, .. } => Step::Failed,
                Seen { unclaimed: true, .. } => Step::Over,
                _ => Step::Done,
            },
            _ => Step::Over,
        }
    }
}
