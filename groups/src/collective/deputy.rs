//! On a GPU whose processes take turns, one rank, the *deputy*, runs a blocking collective for all, on
//! their own buffers. A kernel of each rank would make the GPU change process several times.
//!
//! The deputy *claims* the buffers before it looks whether the group has failed, and a rank that has
//! seen it fail looks for a claim before it returns. So nobody touches a buffer after its call.

use std::ops::Range;
use std::task::Poll;
use std::time::Duration;

use nearwire::Result;
use nearwire::extension::{driver_error, end_of};
use nearwire_ipc::{Buffer, Handle, Hold, Import};
use nearwire_layout::{Cursor, End};
use nearwire_shm::Memory;

use super::flow::Flow;
use super::{Pattern, Session};
use crate::channel::State;
use crate::{Member, Patience, invalid};

/// Its work grows with the square of the ranks.
const MOST_RANKS: usize = 64;
/// A rank that comes so long after the deputy has probably run a kernel, and so has the GPU.
const LATE: Duration = Duration::from_micros(60);
/// An offer has the lengths of two handles, their bytes, and then its ranges.
const HANDLES: usize = 16 + 2 * Handle::MAX_BYTES;

/// What lets any rank do this one's part. Its holds must outlast the call.
pub struct Offer {
    pub bytes: Vec<u8>,
    _holds: [Hold; 2],
}

/// When a rank has come, on a clock that all share.
pub fn now() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000 + time.tv_nsec as u64 / 1000
}

/// Chooses the next deputy by the times in a round's headers. That one gets all the offers.
pub fn hear(session: &Session<'_, '_>, deputy: &mut usize) -> Vec<Vec<u8>> {
    let (rounds, board) = (&session.seat.rounds, &session.venue.board);
    let time = |rank: usize| rounds.header(rank)[2];
    let latest = (0..board.size).max_by_key(|rank| time(*rank)).unwrap_or(*deputy);
    if time(latest).saturating_sub(time(*deputy)) > LATE.as_micros() as u64 {
        *deputy = latest;
    }
    let copy = |rank| {
        let mut offer = vec![0; HANDLES + 32 * board.size];
        rounds.incoming(rank, offer.len()).read(0, &mut offer);
        offer
    };
    (0..board.size).filter(|_| *deputy == board.rank).map(copy).collect()
}

impl Offer {
    /// `None` for a call that a deputy does not take, or buffers that it could not open.
    pub fn new(
        session: &Session<'_, '_>,
        flow: &Flow<'_>,
        buffers: &[Option<Buffer>; 2],
    ) -> Option<Self> {
        let is_plain = matches!(flow.pattern, Pattern::Allreduce | Pattern::Reduce)
            || flow.reduction.is_none();
        if !is_plain || flow.is_tangled() || flow.size > MOST_RANKS {
            return None;
        }
        let (mut bytes, mut holds) = (vec![0; HANDLES], <[Hold; 2]>::default());
        for (index, buffer) in buffers.iter().enumerate() {
            let Some(buffer) = buffer else { continue };
            let (handle, hold) =
                session.venue.origin.export(buffer).filter(|_| buffer.cursor().is_contiguous())?;
            let len = handle.encode(bytes[16 + index * Handle::MAX_BYTES..].first_chunk_mut()?);
            bytes[8 * index..][..8].copy_from_slice(&len.to_ne_bytes());
            holds[index] = hold;
        }
        let ranges = (0..flow.size).flat_map(|rank| [flow.gives.of(rank), flow.takes.of(rank)]);
        bytes.extend(ranges.flat_map(|it| [it.start, it.len()]).flat_map(usize::to_ne_bytes));
        Some(Self { bytes, _holds: holds })
    }
}

/// A rank's buffers, as the deputy has them.
#[derive(Debug, Default)]
pub struct Client {
    /// Its source and its target.
    buffers: [Range<u64>; 2],
    /// For each rank, the start and the length of what it gives and takes.
    ranges: Vec<[[u64; 2]; 2]>,
    _imports: Vec<Import>,
}

impl Client {
    fn open(
        session: &mut Session<'_, '_>,
        channel: &State,
        flow: &Flow<'_>,
        rank: usize,
        offer: &[u8],
    ) -> Result<Self> {
        let word = |at: usize| offer[at..].first_chunk().map_or(0, |it| u64::from_ne_bytes(*it));
        let range = |at: usize| [word(at), word(at + 8)];
        let ranges =
            (HANDLES..offer.len()).step_by(32).map(|at| [range(at), range(at + 16)]).collect();
        let (mut client, venue) = (Self { ranges, ..Self::default() }, session.venue);
        for (index, raw) in [&flow.source, &flow.target].into_iter().enumerate() {
            let bytes = offer[16 + index * Handle::MAX_BYTES..].get(..word(8 * index) as usize);
            let (address, len) = match bytes.unwrap_or_default() {
                _ if rank == flow.rank => (end_of(raw, false)?.0, raw.len() as u64),
                [] => (0, 0),
                bytes => {
                    let handle = Handle::decode(bytes).map_err(driver_error)?;
                    if handle.gpu() != channel.place.gpu() {
                        return Err(invalid("it is on another GPU"));
                    }
                    let import =
                        || match venue.origin.import(&venue.contacts[rank], &handle, channel.place)
                        {
                            Poll::Ready(import) => Some(import),
                            Poll::Pending => None,
                        };
                    let import = session.member.until(import)??;
                    let address = import.address();
                    client._imports.push(import);
                    (address, handle.len())
                }
            };
            client.buffers[index] = address..address + len;
        }
        let fits = |[start, len]: [u64; 2], buffer: &Range<u64>| {
            start.checked_add(len).is_some_and(|end| len == 0 || end <= buffer.end - buffer.start)
        };
        let all_fit = client
            .ranges
            .iter()
            .all(|it| fits(it[0], &client.buffers[0]) && fits(it[1], &client.buffers[1]));
        all_fit.then_some(client).ok_or_else(|| invalid("its ranges leave its buffers"))
    }

    fn side(&self, side: usize, rank: usize) -> (End, u64) {
        let [start, len] = self.ranges[rank][side];
        ((self.buffers[side].start.wrapping_add(start), Cursor::CONTIGUOUS), len)
    }

    pub fn gives(&self, rank: usize) -> (End, u64) {
        self.side(0, rank)
    }

    pub fn takes(&self, rank: usize) -> (End, u64) {
        self.side(1, rank)
    }
}

/// Follows the round in which the offers were made, which the deputy has copied. False if it could
/// not open them, and has touched nothing.
pub fn run(
    session: &mut Session<'_, '_>,
    channel: &State,
    flow: &Flow<'_>,
    deputy: usize,
    offers: &[Vec<u8>],
) -> Result<bool> {
    let venue = session.venue;
    let open = |(rank, offer): (usize, &Vec<u8>)| Client::open(session, channel, flow, rank, offer);
    let clients = offers.iter().enumerate().map(open).collect::<Result<Vec<_>>>();
    if let Some(clients) = clients.as_ref().ok().filter(|_| deputy == flow.rank) {
        venue.claiming(|| {
            let call = channel.enqueue_for(flow, clients)?;
            // It waits for no peer, and the claim must outlast it.
            channel.finish(&call, &mut Member::alone(Patience::new(None)))
        })?;
    }
    session.meet([0, clients.is_ok().into(), 0])?;
    Ok(session.seat.rounds.header(deputy)[1] != 0)
}
