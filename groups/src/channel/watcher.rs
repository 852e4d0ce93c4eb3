//! A channel's thread, which frees its stream while the application is elsewhere.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use nearwire::extension::{Contact, error, spawn};
use nearwire::{Error, ErrorKind, Result};
use nearwire_ipc::{Gpus, Life};

use super::rings;
use crate::board::Board;
use crate::patience::SLICE;

pub fn lost(rank: usize) -> Error {
    let text = format!("rank {rank} has exited or been disconnected without closing the channel");
    error(ErrorKind::PeerLost, text, Some(rank))
}

/// It ends once the channel has closed and its rings have been freed.
pub fn start(
    board: Arc<Board>,
    contacts: Vec<Contact>,
    gpus: Arc<Gpus>,
    life: Life,
    call_timeout: Option<Duration>,
) -> Result<Thread> {
    let watch = move || {
        // A ticket, and a time by which it had been issued.
        let mut watched = (0, Instant::now());
        while !board.is_closed(board.rank) {
            life.let_time_pass();
            if board.has_ended(watched.0) {
                watched = (board.issued.load(Relaxed), Instant::now());
            }
            // In this order, since a rank closes the channel before its endpoint.
            let is_lost = |rank: &usize| {
                !contacts[*rank].is_alive()
                    && !board.is_closed(*rank)
                    && !board.is_closed(board.rank)
            };
            if board.has_failed() {
                // A kernel that fails rings nobody, and a host can die before it has.
                board.ring(board.rank);
            } else if let Some(rank) = (0..board.size).find(is_lost) {
                board.fail(lost(rank));
            } else if let Some(limit) = call_timeout.filter(|it| watched.1.elapsed() > *it)
                && !board.has_ended(watched.0)
            {
                let text = format!("a call of rank {} has not ended in {limit:?}", board.rank);
                board.fail(error(ErrorKind::TimedOut, text, Some(board.rank)));
            }
            thread::park_timeout(SLICE);
        }
        // The closing thread wakes this one when it has retired the rings.
        thread::park_timeout(50 * SLICE);
        while rings::are_retired(&board) {
            thread::sleep(5 * SLICE);
            if !gpus.expects_spinning() {
                rings::sweep();
            }
        }
    };
    Ok(spawn("nearwire-watch", watch)?.thread().clone())
}
