//! The shared words through which two ranks agree on who may touch an exposed buffer.
//!
//! Each exposure has one cache line in its owner's inbox: a *gate*, which says whether it is
//! still on offer, and seven *seats*. A transfer in which one rank reaches into the other's
//! buffer takes a seat, and both ranks claim its chunks there. A claim is never revoked: closing
//! a seat stops new claims, and whoever closed it waits for the ones that are held.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::Memory;

pub(crate) const ENTRY: usize = 64;
/// The transfers that can hold claims on one exposure at a time.
pub const SEATS: u8 = 7;
/// The most chunks of one transfer.
pub const MAX_CHUNKS: u64 = 255;

// The gate: the exposure's generation, its readiness, a note from its receiver, and its state.
const GATE: usize = 0;
const GENERATION_SHIFT: u32 = 8;
const READINESS_SHIFT: u32 = 6;
const READINESS: u64 = 3 << READINESS_SHIFT;
const NOTE_SHIFT: u32 = 2;
const NOTE: u8 = 15;
const STATE: u64 = 3;
const OPEN: u64 = 1;
const MATCHED: u64 = 2;
const DELIVERED: u64 = 3;

// A seat: the next chunk from the front, the end of the unclaimed ones, flags, the lane of the
// rank that took it, and a serial number that tells one taking from the next.
const BACK_SHIFT: u32 = 8;
const INITIATOR_BUSY: u64 = 1 << 16;
const OWNER_BUSY: u64 = 1 << 17;
const CLOSED: u64 = 1 << 18;
const FAILED: u64 = 1 << 19;
const TAKEN: u64 = 1 << 20;
const LANE_SHIFT: u32 = 21;
const LANE: u64 = (crate::MAX_LANES as u64 - 1) << LANE_SHIFT;
const SERIAL_SHIFT: u32 = 33;
const SERIAL: u64 = u64::MAX << SERIAL_SHIFT;
const IDENTITY: u64 = SERIAL | LANE | TAKEN;

/// One end of a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The rank that called put or get. It claims from the front.
    Initiator,
    /// The rank that exposed the buffer. It claims from the back.
    Owner,
}

impl Role {
    fn busy(self) -> u64 {
        match self {
            Self::Initiator => INITIATOR_BUSY,
            Self::Owner => OWNER_BUSY,
        }
    }
}

/// Whether an exposed buffer may be touched yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readiness {
    /// It may.
    Ready = 0,
    /// Its owner's earlier work on it has not finished.
    Waiting = 1,
    /// That work has failed. Only the owner can say how.
    Spoilt = 2,
}

/// Why [`Entry::sit`] gave no seat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoSeat {
    /// The owner has taken the buffer back.
    Withdrawn,
    /// Other transfers have them all. `ours` says whether one of those is from this lane.
    Crowded {
        /// Whether a seat will come free without any other rank's help.
        ours: bool,
    },
}

/// One exposure's entry in a table.
#[derive(Clone, Copy, Debug)]
pub struct Entry<M> {
    words: M,
    /// The gate without its state.
    gate: u64,
}

impl<M: Memory> Entry<M> {
    /// Entry `index` of `table`, in its use number `generation`. `None` if there is no such entry.
    #[inline]
    pub fn new(table: &M, index: u32, generation: u64) -> Option<Self> {
        let at = index as usize * ENTRY;
        (at + ENTRY <= table.len())
            .then(|| Self { words: table.slice(at, ENTRY), gate: generation << GENERATION_SHIFT })
    }

    /// A hint that entry `index` of `table` will be used soon.
    #[inline]
    pub fn prefetch(table: &M, index: u32) {
        table.prefetch(index as usize * ENTRY);
    }

    /// The bytes that the first `count` entries of a table take.
    pub const fn bytes(count: usize) -> usize {
        count * ENTRY
    }

    /// Owner: puts the buffer on offer.
    #[inline]
    pub fn open(&self, readiness: Readiness) {
        // Relaxed: peers learn the generation from a record, whose stamp publishes this too.
        self.words.store(GATE, self.gate | (readiness as u64) << READINESS_SHIFT | OPEN, Relaxed);
    }

    /// Owner: ends [`Readiness::Waiting`].
    pub fn set_ready(&self, ready: bool) {
        if !ready {
            // Relaxed: nobody will touch the buffer.
            self.words.fetch_or(GATE, (Readiness::Spoilt as u64) << READINESS_SHIFT, Relaxed);
        }
        // Release: pairs with the Acquire in `readiness`; the owner's work comes before any copy.
        self.words.fetch_and(GATE, !((Readiness::Waiting as u64) << READINESS_SHIFT), Release);
    }

    /// The readiness of the buffer, or `None` if it is no longer on offer.
    #[inline]
    pub fn readiness(&self) -> Option<Readiness> {
        // Acquire: pairs with the Release in `set_ready`.
        let gate = self.words.load(GATE, Acquire);
        let open = [OPEN, MATCHED].contains(&((gate & !READINESS) ^ self.gate));
        open.then_some(match (gate & READINESS) >> READINESS_SHIFT {
            0 => Readiness::Ready,
            1 => Readiness::Waiting,
            _ => Readiness::Spoilt,
        })
    }

    fn is_open(&self) -> bool {
        self.readiness().is_some()
    }

    #[inline]
    fn shift(&self, from: u64, to: u64) -> bool {
        let mut readiness = 0;
        loop {
            let (old, new) = (self.gate | readiness | from, self.gate | readiness | to);
            // Relaxed: the gate only picks a winner. Seats and lanes order the buffer's bytes.
            match self.words.compare_exchange(GATE, old, new, Relaxed, Relaxed) {
                Ok(_) => return true,
                Err(found) if (found ^ old) & !READINESS == 0 => readiness = found & READINESS,
                Err(_) => return false,
            }
        }
    }

    /// Receiver: says that a receive has matched. False if the owner withdrew first.
    #[inline]
    pub fn set_matched(&self) -> bool {
        self.shift(OPEN, MATCHED)
    }

    /// Receiver: undoes [`set_matched`](Self::set_matched). False if the owner withdrew first.
    pub fn unset_matched(&self) -> bool {
        self.shift(MATCHED, OPEN)
    }

    /// Receiver: says that it has all it wants, with a `note` below 16. False if the owner
    /// withdrew first, so that both ranks agree on whether the message was delivered.
    #[inline]
    pub fn set_delivered(&self, note: u8) -> bool {
        self.shift(MATCHED, DELIVERED | u64::from(note & NOTE) << NOTE_SHIFT)
    }

    /// Owner: ends the offer and stops new claims. Returns the receiver's note if it had been
    /// delivered. The buffer is free once [`is_held`](Self::is_held) is false.
    pub fn withdraw(&self) -> Option<u8> {
        // Relaxed: the fence below orders it.
        let gate = self.words.swap(GATE, 0, Relaxed);
        // Pairs with the fence in `sit`: either we see its seat, or it sees the gate shut.
        M::fence(SeqCst);
        self.seats().for_each(|seat| seat.close());
        (gate & STATE == DELIVERED).then_some((gate as u8) >> NOTE_SHIFT & NOTE)
    }

    /// Owner: the seats that are taken.
    pub fn seats(&self) -> impl Iterator<Item = Seat<M>> {
        (0..SEATS).filter_map(|index| {
            let word = self.seat_word(index);
            // Acquire: pairs with the Release in `Seat::update`. If a rank has left this seat,
            // its copies are over.
            let value = word.load(0, Acquire);
            (value & TAKEN != 0).then_some(Seat { word, index, identity: value & IDENTITY })
        })
    }

    /// Owner, after [`withdraw`](Self::withdraw): whether another rank is still copying.
    pub fn is_held(&self) -> bool {
        self.seats().any(|seat| seat.state().is_some_and(|state| state.is_busy(Role::Initiator)))
    }

    /// Initiator: takes a seat for a transfer of `chunks`. `lane` is ours in the owner's inbox.
    pub fn sit(&self, lane: usize, chunks: u8) -> Result<Seat<M>, NoSeat> {
        let lane = ((lane as u64) << LANE_SHIFT) & LANE;
        let mut ours = false;
        for index in 0..SEATS {
            let word = self.seat_word(index);
            // Relaxed: the exchange below checks it.
            let old = word.load(0, Relaxed);
            if old & TAKEN != 0 {
                ours |= old & LANE == lane;
                continue;
            }
            let identity = (old & SERIAL).wrapping_add(1 << SERIAL_SHIFT) | lane | TAKEN;
            let new = identity | u64::from(chunks) << BACK_SHIFT;
            // Relaxed: the fence below orders it, and a record tells the owner of the seat.
            if word.compare_exchange(0, old, new, Relaxed, Relaxed).is_ok() {
                // Pairs with the fence in `withdraw`.
                M::fence(SeqCst);
                let seat = Seat { word, index, identity };
                if self.is_open() {
                    return Ok(seat);
                }
                seat.leave();
                return Err(NoSeat::Withdrawn);
            }
        }
        Err(if self.is_open() { NoSeat::Crowded { ours } } else { NoSeat::Withdrawn })
    }

    /// Initiator: takes a seat for one chunk and claims that, or else leaves no trace.
    #[inline]
    pub fn sit_and_claim(&self, lane: usize) -> Option<Seat<M>> {
        let seat = self.sit(lane, 1).ok()?;
        if seat.claim(Role::Initiator).is_none() {
            seat.leave();
            return None;
        }
        Some(seat)
    }

    /// Owner: the seat that the initiator on `lane` named with [`Seat::ticket`].
    pub fn seat(&self, lane: usize, ticket: u64) -> Option<Seat<M>> {
        let index = ticket as u8;
        let identity = ticket & SERIAL | ((lane as u64) << LANE_SHIFT) & LANE | TAKEN;
        (index < SEATS).then(|| Seat { word: self.seat_word(index), index, identity })
    }

    fn seat_word(&self, index: u8) -> M {
        self.words.slice(8 + 8 * usize::from(index), 8)
    }
}

/// One transfer's claim word. Once the seat has been left, every call does nothing.
#[derive(Clone, Copy, Debug)]
pub struct Seat<M> {
    word: M,
    index: u8,
    identity: u64,
}

/// What a [`Seat`] said at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SeatState(u64);

impl SeatState {
    /// The number of chunks that nobody has claimed.
    pub fn unclaimed(self) -> u8 {
        ((self.0 >> BACK_SHIFT) as u8).saturating_sub(self.0 as u8)
    }

    /// Whether this side holds a claim.
    pub fn is_busy(self, role: Role) -> bool {
        self.0 & role.busy() != 0
    }

    /// Whether new claims are stopped.
    pub fn is_closed(self) -> bool {
        self.0 & CLOSED != 0
    }

    /// Whether a side could not do its part.
    pub fn has_failed(self) -> bool {
        self.0 & FAILED != 0
    }
}

impl<M: Memory> Seat<M> {
    /// Names this seat to the owner.
    pub fn ticket(&self) -> u64 {
        self.identity & SERIAL | u64::from(self.index)
    }

    /// The lane of the rank that took it.
    pub fn lane(&self) -> usize {
        ((self.identity & LANE) >> LANE_SHIFT) as usize
    }

    /// The state, or `None` if the seat has been left.
    #[inline]
    pub fn state(&self) -> Option<SeatState> {
        // Acquire: pairs with the Release in `update`. A side that is no longer busy has finished
        // its copy, and we see the bytes.
        let value = self.word.load(0, Acquire);
        (value & IDENTITY == self.identity).then_some(SeatState(value))
    }

    /// Applies `change` unless it declines or the seat has been left, and returns the old word.
    #[inline]
    fn update(&self, change: impl Fn(SeatState) -> Option<u64>) -> Option<SeatState> {
        loop {
            let old = self.state()?;
            // Release: pairs with the Acquire in `state` and `Entry::seats`, which then see our
            // finished copy. `state` has acquired this very value: a seat never repeats one.
            if self.word.compare_exchange(0, old.0, change(old)?, Release, Relaxed).is_ok() {
                return Some(old);
            }
        }
    }

    /// Claims a chunk, which the caller must copy and then [`finish`](Self::finish).
    #[inline]
    pub fn claim(&self, role: Role) -> Option<u8> {
        let old = self.update(|state| {
            let free = !state.is_closed() && !state.is_busy(role) && state.unclaimed() != 0;
            free.then(|| match role {
                Role::Initiator => (state.0 + 1) | role.busy(),
                Role::Owner => (state.0 - (1 << BACK_SHIFT)) | role.busy(),
            })
        })?;
        Some(match role {
            Role::Initiator => old.0 as u8,
            Role::Owner => (old.0 >> BACK_SHIFT) as u8 - 1,
        })
    }

    /// Ends this side's claim. A copy that failed fails the whole attempt.
    #[inline]
    pub fn finish(&self, role: Role, copied: bool) {
        let flags = if copied { 0 } else { FAILED | CLOSED };
        self.update(|state| Some(state.0 & !role.busy() | flags));
    }

    /// Fails the attempt without having claimed. False if there was nothing left to claim.
    pub fn decline(&self) -> bool {
        let open = |state: SeatState| state.unclaimed() != 0 && !state.is_closed();
        self.update(|state| open(state).then_some(state.0 | FAILED | CLOSED)).is_some()
    }

    /// Stops new claims.
    pub fn close(&self) {
        self.update(|state| (!state.is_closed()).then_some(state.0 | CLOSED));
    }

    /// Frees the seat. The initiator calls it once nobody is busy and nothing more can be
    /// claimed; the owner calls it for an initiator that has gone.
    #[inline]
    pub fn leave(&self) {
        self.update(|state| Some(state.0 & SERIAL));
    }
}
