//! Where a message goes, which messages a receive takes, and what was found.

use std::fmt;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use nearwire_fallback::Verdict;

use crate::link::MAX_INLINE;
use crate::{Rung, Why};

/// The head of each record that begins a message.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Envelope {
    pub tag: u64,
    pub space: u32,
    pub data: u32,
}

/// Where a message goes, and how. [`to`] makes one.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct To {
    pub(super) peer: usize,
    pub(super) envelope: Envelope,
    pub(super) synchronous: bool,
    pub(super) timeout: Option<Duration>,
}

/// A message to `peer`, with tag 0 in space 0.
#[inline(always)]
pub const fn to(peer: usize) -> To {
    To { peer, envelope: Envelope { tag: 0, space: 0, data: 0 }, synchronous: false, timeout: None }
}

impl To {
    /// Its tag.
    #[inline(always)]
    pub const fn tag(mut self, tag: u64) -> Self {
        self.envelope.tag = tag;
        self
    }

    /// Its matching space. As with MPI's communicators, no wildcard reaches from one to another.
    #[inline(always)]
    pub const fn space(mut self, space: u32) -> Self {
        self.envelope.space = space;
        self
    }

    /// Bits that ride along to the receiver's [`Status::data`], and play no part in matching.
    #[inline(always)]
    pub const fn data(mut self, data: u32) -> Self {
        self.envelope.data = data;
        self
    }

    /// Has the send complete only once a receive has taken the message.
    #[inline(always)]
    pub const fn synchronous(mut self) -> Self {
        self.synchronous = true;
        self
    }

    /// Withdraws the message if it has not gone within this time.
    #[inline(always)]
    pub const fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }
}

const ANY: usize = usize::MAX;

/// What a receive takes.
#[derive(Clone, Copy, Debug)]
pub struct Filter {
    source: usize,
    any_source: bool,
    pub space: u32,
    pub tag: u64,
    pub ignore: u64,
}

impl Filter {
    #[inline(always)]
    pub fn takes(&self, source: usize, space: u32, tag: u64) -> bool {
        (self.tag ^ tag) & !self.ignore == 0
            && self.space == space
            && (self.any_source || self.source == source)
    }

    #[inline(always)]
    pub fn source(&self) -> Option<usize> {
        (!self.any_source).then_some(self.source)
    }

    #[inline(always)]
    pub fn exact_tag(&self) -> Option<u64> {
        (self.ignore == 0).then_some(self.tag)
    }

    #[inline(always)]
    pub const fn to_match(self) -> Match {
        Match { filter: self, claim: None, timeout: None, takes: None }
    }

    pub fn of(to: &To) -> Self {
        from(to.peer).space(to.envelope.space).tag(to.envelope.tag).filter
    }
}

/// As in "rank 3 (tag 7)".
impl fmt::Display for Match {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Filter { space, tag, ignore, .. } = self.filter;
        match self.source() {
            Some(rank) => write!(f, "rank {rank}")?,
            None => f.write_str("any rank")?,
        }
        match ignore {
            0 => write!(f, " (tag {tag}")?,
            u64::MAX => f.write_str(" (any tag")?,
            _ => write!(f, " (tag {tag:#x} ignoring {ignore:#x}")?,
        }
        if space != 0 {
            write!(f, " in space {space}")?;
        }
        f.write_str(")")
    }
}

/// Which message a receive or a probe takes. [`from`] and [`from_any`] make one.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Match {
    pub(super) filter: Filter,
    /// The arrival number of the probed message that it stands for.
    pub(crate) claim: Option<u64>,
    pub(crate) timeout: Option<Duration>,
    pub(super) takes: Option<fn(&Status) -> bool>,
}

/// A message from `peer`, with any tag, in space 0.
#[inline(always)]
pub const fn from(peer: usize) -> Match {
    let filter = Filter { source: peer, any_source: false, space: 0, tag: 0, ignore: u64::MAX };
    filter.to_match()
}

/// A message from any peer, with any tag, in space 0.
#[inline(always)]
pub const fn from_any() -> Match {
    let mut any = from(ANY);
    any.filter.any_source = true;
    any
}

impl Match {
    /// Only with this tag.
    #[inline(always)]
    pub const fn tag(self, tag: u64) -> Self {
        self.tag_ignoring(tag, 0)
    }

    /// Only with a tag that equals this one in the bits that are not set in `ignore`.
    #[inline(always)]
    pub const fn tag_ignoring(mut self, tag: u64, ignore: u64) -> Self {
        (self.filter.tag, self.filter.ignore) = (tag, ignore);
        self
    }

    /// In this matching space.
    #[inline(always)]
    pub const fn space(mut self, space: u32) -> Self {
        self.filter.space = space;
        self
    }

    /// Gives up after this time. A message that had begun to arrive waits for another receive.
    #[inline(always)]
    pub const fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Unless `takes` says yes to the message that it matches, the call fails as
    /// [`Declined`](crate::ErrorKind::Declined), and the message goes on to the next receive.
    /// `takes` may be asked more than once, on any thread, and must not call the endpoint. A blocking
    /// receive that declines a message may have written part of its buffer.
    #[inline(always)]
    pub const fn only_if(mut self, takes: fn(&Status) -> bool) -> Self {
        self.takes = Some(takes);
        self
    }

    /// The peer whose messages it takes, unless it takes anybody's.
    pub fn source(&self) -> Option<usize> {
        self.filter.source()
    }

    /// The space in which it takes them.
    #[doc(hidden)]
    pub fn matching_space(&self) -> u32 {
        self.filter.space
    }
}

/// A message that was sent, received or found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Status {
    pub(super) peer: usize,
    pub(super) tag: u64,
    pub(super) len: usize,
    /// The sender's data, and above it the verdict. Two fields would be written narrow and then
    /// moved wide, which waits until the message has reached the other core.
    data_and_verdict: u64,
}

impl fmt::Debug for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { peer, tag, len, .. }, data, verdict) = (self, self.data(), self.verdict());
        write!(f, "Status {{ peer: {peer}, tag: {tag}, len: {len}, data: {data}, {verdict:?} }}")
    }
}

impl Status {
    /// A message that has gone in the lane, or else through staging.
    #[inline(always)]
    pub(super) fn new(peer: usize, envelope: &Envelope, len: usize, staged: bool) -> Self {
        let verdict = match staged {
            false => Verdict::of(Rung::Inline),
            true if len > MAX_INLINE => {
                Verdict::of(Rung::Staged).passing(Rung::Inline, Why::TooLarge)
            }
            true => Verdict::of(Rung::Staged).passing(Rung::Inline, Why::SwitchedOff),
        };
        Self { peer, tag: envelope.tag, len, data_and_verdict: envelope.data.into() }.by(verdict)
    }

    /// The same, with another verdict.
    #[inline(always)]
    pub(super) fn by(self, verdict: Verdict) -> Self {
        let data_and_verdict = u64::from(self.data()) | u64::from(verdict.to_bits()) << 32;
        Self { data_and_verdict, ..self }
    }

    #[inline(always)]
    pub(super) fn verdict(&self) -> Verdict {
        Verdict::from_bits((self.data_and_verdict >> 32) as u32)
    }

    /// The same, for a part of its message.
    pub(super) fn with_len(self, len: usize) -> Self {
        Self { len, ..self }
    }

    /// Asks a caller's predicate. That runs in the middle of progress, so its panic only means no.
    #[inline]
    pub(super) fn passes(self, takes: fn(&Self) -> bool) -> bool {
        std::panic::catch_unwind(|| takes(&self)).unwrap_or(false)
    }

    /// The result of an operation that carries no message.
    pub(super) fn of_peer(peer: usize) -> Self {
        Self::new(peer, &Envelope::zeroed(), 0, false)
    }

    /// The other end: the source of a received message, and the destination of a sent one.
    #[inline]
    pub fn peer(&self) -> usize {
        self.peer
    }

    /// Its tag.
    #[inline]
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// Its length in bytes, as it was sent.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether that length is zero.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// What the sender gave to [`To::data`].
    #[inline]
    pub fn data(&self) -> u32 {
        self.data_and_verdict as u32
    }

    /// The rung that carried it. For a message that has only been probed and is still with its
    /// sender, this is [`Rung::Staged`], the one that is sure to work.
    #[inline]
    pub fn rung(&self) -> Rung {
        self.verdict().rung()
    }

    /// The higher rungs that were considered and passed over, from the top, each with the reason.
    pub fn passed_over(&self) -> impl Iterator<Item = (Rung, Why)> + use<> {
        self.verdict().passed_over()
    }
}

/// A message that a probe has claimed. No receive matches it but one that is given
/// [`claimed`](Self::claimed), and it is kept until then or until its endpoint closes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "a claimed message waits until it is received"]
pub struct Message {
    pub(super) status: Status,
    pub(super) space: u32,
    pub(super) arrival: u64,
}

impl Message {
    /// Its source, tag and length.
    pub fn status(&self) -> Status {
        self.status
    }

    /// What to receive it with.
    pub fn claimed(&self) -> Match {
        let like = from(self.status.peer).space(self.space).tag(self.status.tag);
        Match { claim: Some(self.arrival), ..like }
    }
}
