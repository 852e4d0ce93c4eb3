//! What must hold at each step. That every stream ends is for the search to show.

use crate::case::{AREAS, Case, FAILED, Launch, SOURCES, SPAN, TARGETS, on_board};
use crate::memory::{Memory, piece};
use crate::protocol::words::{Fault, board};

pub type Verdict<T = ()> = Result<T, String>;

fn require(holds: bool, otherwise: &str) -> Verdict {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

/// For a store that is about to land.
pub fn may_store(
    case: &Case,
    memory: &Memory,
    rank: usize,
    launch: &Launch,
    [to, value]: [u64; 2],
) -> Verdict {
    let done = on_board(rank, board::DONE);
    if to == done {
        require(value == launch.ticket, "a call has stored a wrong ticket")?;
        return has_received(case, memory, rank, launch.call);
    }
    if to >= TARGETS {
        let message = case.messages[((to - TARGETS) / SPAN) as usize];
        let is_own = (message.ranks[1], message.calls[1]) == (rank, Some(launch.call));
        require(is_own && to % SPAN < message.lens[1], "a call writes outside its buffers")?;
    }
    let is_bell = to < AREAS && to % board::ENTRY == board::BELL && to != FAILED;
    let is_late = launch.ticket != 0 && memory.get(done) >= launch.ticket;
    require(is_bell || !is_late, "a call's ticket has come before its work")
}

pub fn call_has_ended(case: &Case, memory: &Memory, rank: usize, launch: &Launch) -> Verdict {
    require(memory.get(on_board(rank, board::DONE)) == launch.ticket, "a call has left no ticket")?;
    has_received(case, memory, rank, launch.call)
}

/// Unless a check would now fail.
fn has_received(case: &Case, memory: &Memory, rank: usize, call: usize) -> Verdict {
    for (index, message) in (0..).zip(&case.messages) {
        if (message.ranks[1], message.calls[1]) == (rank, Some(call)) && memory.get(FAILED) == 0 {
            require(message.lens[0] == message.lens[1], "wrong bytes: the lengths disagree")?;
            let mut at = index * SPAN;
            while at % SPAN != message.lens[1] {
                let found = memory.get(TARGETS + at);
                let len = u64::from(found as u32);
                require(len > 0 && found == piece(SOURCES + at, len), "wrong bytes")?;
                at += len;
            }
        }
    }
    Ok(())
}

/// For a kernel's blame that has just landed.
pub fn is_true_cause(case: &Case, memory: &Memory, has_closed_early: bool) -> Verdict {
    let rank = (memory.get(FAILED) >> 1) as usize - 1;
    let [fault, wanted, sent] = [0, 8, 16].map(|at| memory.get(on_board(rank, board::FAULT + at)));
    let is_true = if fault as u8 == Fault::Length as u8 {
        let said = ([(fault >> 8) as usize, rank], [sent, wanted]);
        sent != wanted && case.messages.iter().any(|it| (it.ranks, it.lens) == said)
    } else {
        // A stripe that a mismatch has blocked may find first that its peer has closed.
        let has_mismatch = case.messages.iter().any(|it| it.lens[0] != it.lens[1]);
        fault as u8 == Fault::Closed as u8 && (has_closed_early || has_mismatch)
    };
    require(is_true, "a false cause")
}
