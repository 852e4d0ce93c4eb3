//! The last rung: a call waits for its stream, and then for tagged messages.
#![allow(unsafe_code, reason = "names the caller's stream")]

use std::time::Duration;

use nearwire::extension::{driver_error, error};
use nearwire::{Endpoint, Error, ErrorKind, RawBuffer, Request, Result, from, to};
use nearwire_ipc::{Entered, Stream};

use crate::board::{Board, closed_early, mismatch};
use crate::{Collective, Group, Member, Patience, invalid};

#[derive(Debug)]
pub struct Blocking {
    /// For collectives, if all ranks are connected.
    pub group: Option<Group>,
    /// The channel's own, so that a call needs no other.
    pub endpoint: Endpoint,
    /// By rank, its number for each peer.
    pub peers: Vec<usize>,
}

/// A buffer, its peer, and whether it is sent.
pub type Call = (RawBuffer, usize, bool);

impl Blocking {
    pub fn check_stream(driver: &Entered<'_>, stream: Stream) -> Result<()> {
        match driver.is_capturing(stream).map_err(driver_error)? {
            true => Err(invalid(format!(
                "{stream} is being captured, which a blocking channel cannot be"
            ))),
            false => Ok(()),
        }
    }

    pub fn collective(
        group: &Group,
        board: &Board,
        driver: &Entered<'_>,
        (call, stream): (&Collective<'_>, Stream),
        mut patience: Patience<'_>,
    ) -> Result<()> {
        let venue = &group.venue;
        let is_over = || {
            driver.is_idle(stream).map_err(driver_error).and_then(|it| board.check().map(|()| it))
        };
        patience.until(|| is_over().map(|it| it.then_some(())).transpose())??;
        let watch = &mut || board.check().map_err(|why| venue.board.fail(why)).is_err();
        let outcome = venue.run(&mut Member::beside(patience.shortened(), watch), call);
        outcome.map_err(|why| board.fail(why))
    }

    pub fn exchange(
        &mut self,
        board: &Board,
        calls: &[Call],
        stream: Stream,
        patience: &mut Patience<'_>,
    ) -> Result<()> {
        let start = |&(buffer, rank, is_send): &Call| {
            // SAFETY: whoever made the stream keeps it.
            let buffer = unsafe { buffer.after_stream(stream.as_raw()) };
            match is_send {
                true => self.endpoint.isend(buffer, to(self.peers[rank])),
                false => self.endpoint.irecv(buffer, from(self.peers[rank])),
            }
        };
        let mut requests: Vec<_> = calls.iter().map(start).collect();
        let mut wait = || {
            let mut slice = Duration::ZERO;
            loop {
                let has_ended = self.endpoint.wait_all(&mut requests, Some(slice));
                calls.iter().zip(&requests).try_for_each(|(call, it)| judge(board, call, it))?;
                if has_ended? {
                    return Ok(());
                }
                slice = board.check().and_then(|()| patience.slice())?;
            }
        };
        // The others must hear of the true cause before they see a message withdrawn.
        let outcome = wait().map_err(|why| board.fail(why));
        for request in requests.iter_mut().filter(|it| it.result().is_none()) {
            let _ = self.endpoint.cancel(request).and_then(|()| self.endpoint.wait(request));
        }
        outcome
    }
}

/// Fails as the rungs with slots would.
fn judge(board: &Board, &(buffer, peer, _): &Call, request: &Request<RawBuffer>) -> Result<()> {
    let Some(result) = request.result() else { return Ok(()) };
    let status = result.as_ref().map_or_else(Error::status, |status| Some(*status));
    if let Some(status) = status.filter(|status| status.len() != buffer.len()) {
        return Err(mismatch([peer, board.rank], [status.len() as u64, buffer.len() as u64]));
    }
    result.map(drop).map_err(|why| match why.kind() {
        ErrorKind::PeerLost if board.is_closed(peer) => closed_early(peer, board.rank),
        ErrorKind::PeerLost => super::watcher::lost(peer),
        kind => error(kind, format!("on rank {}: {}", board.rank, why.reason()), Some(peer)),
    })
}
