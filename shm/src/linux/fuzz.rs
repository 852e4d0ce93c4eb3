//! What the handshake's fuzz target needs to run a switchboard without its thread.

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll;

use super::switchboard::KICK;
use super::{Switchboard, futex, handshake};
use crate::Job;

/// Does one round of the service thread's work, and returns whether any socket was ready.
pub fn serve_once(board: &Arc<Switchboard>) -> bool {
    let (epoll, mut space) = (Arc::clone(&board.lock().epoll), [MaybeUninit::uninit(); 32]);
    let no_wait = futex::timespec(Duration::ZERO);
    let Ok((events, _)) = epoll::wait(&*epoll, &mut space, Some(&no_wait)) else { return true };
    let keys = events.iter().map(|event| event.data.u64()).filter(|key| *key != KICK);
    let ready = keys.map(|key| board.answer(key, Duration::ZERO)).count();
    board.tick();
    ready != 0
}

/// The abstract name that an endpoint listens on.
pub fn endpoint_name(endpoint: u128) -> String {
    handshake::endpoint_name(endpoint)
}

/// The abstract name that a rank listens on.
pub fn rank_name(job: &Job, rank: usize) -> String {
    handshake::rank_name(job, rank, true)
}
