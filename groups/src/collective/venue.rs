//! A group's shared memory as one rank has it, and the way that each collective takes.
#![allow(unsafe_code, reason = "runs the host's algorithm on the caller's buffers")]

use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use nearwire::extension::{Contact, Dependant, Origin, end_of, error, within};
use nearwire::{Error, ErrorKind, Result};
use nearwire_ipc::Readiness;
use nearwire_shm::linux::lent::Segment;
use nearwire_shm::{Mapped, Memory};

use super::device::{Device, Whereabouts};
use super::flow::{Flow, are_apart};
use super::host::{self, BUFFER, Workspace};
use super::requests::Requests;
use super::rounds::Rounds;
use super::session::{Seat, lost};
use super::{Collective, Session};
use crate::board::Board;
use crate::{Member, Patience, lock};

#[derive(Debug)]
pub struct Venue {
    pub board: Board,
    /// By rank.
    pub contacts: Vec<Contact>,
    pub origin: Origin,
    /// Whether the ranks outnumber their cores.
    pub is_crowded: bool,
    /// False for the group that stands in for a channel's kernels.
    pub may_use_kernels: bool,
    pub(super) readiness: Mutex<Readiness>,
    pub(super) requests: Requests,
    /// A rank that our endpoint has disconnected, or else the size. Relaxed, since the fences of a claim
    /// order it as they do the blame.
    severed: AtomicUsize,
    /// One call at a time has it.
    inside: Mutex<(Seat, Workspace, Device)>,
}

impl Venue {
    /// Its segment has the board, the book in which the group was formed, and the rounds.
    pub fn book_start(size: usize) -> usize {
        Board::bytes(size)
    }

    fn rounds_start(size: usize, book: usize) -> usize {
        (Self::book_start(size) + book).next_multiple_of(4096)
    }

    /// The bytes of that, and those at the start that need memory at once.
    pub fn bytes(size: usize, book: usize) -> [usize; 2] {
        let rounds =
            [Rounds::<Mapped>::bytes(size, BUFFER) + BUFFER, Rounds::<Mapped>::header_bytes(size)];
        rounds.map(|bytes| Self::rounds_start(size, book) + bytes)
    }

    pub fn new(
        (segment, book): (Segment, usize),
        rank: usize,
        contacts: Vec<Contact>,
        origin: Origin,
        is_crowded: bool,
        may_use_kernels: bool,
    ) -> Self {
        let size = contacts.len();
        let (board, start) = (Board::new(segment, rank, size), Self::rounds_start(size, book));
        // SAFETY: the board holds the segment, and `check` precedes every use.
        let memory = unsafe { board.segment.view() };
        let memory = memory.slice(start, memory.len() - start);
        let seat = Seat { rounds: Rounds::new(memory, rank, size, BUFFER), reserved: 0 };
        Self {
            readiness: Mutex::new(Readiness::new(origin.gpus.clone())),
            may_use_kernels,
            requests: Requests::default(),
            severed: AtomicUsize::new(size),
            inside: Mutex::new((seat, Workspace::default(), Device::default())),
            board,
            contacts,
            origin,
            is_crowded,
        }
    }

    #[inline(always)]
    pub fn check(&self) -> Result<()> {
        let board = &self.board;
        let is_sound = !board.is_inherited() && !board.is_closed(board.rank) && !board.has_failed();
        if is_sound { Ok(()) } else { self.find_fault() }
    }

    #[cold]
    fn find_fault(&self) -> Result<()> {
        if self.board.is_inherited() {
            let text = "this group was formed before a fork and belongs to the parent";
            return Err(error(ErrorKind::Forked, text, None));
        }
        if self.board.is_closed(self.board.rank) {
            return Err(error(ErrorKind::Withdrawn, "the group's endpoint has been closed", None));
        }
        self.board.check()
    }

    /// Breaks the group for a cause that lies with this rank. Returns the failure that holds.
    #[cold]
    pub fn give_up(&self, why: Error) -> Error {
        let rank = self.board.rank;
        self.board.fail(error(why.kind(), format!("on rank {rank}: {}", why.reason()), Some(rank)))
    }

    /// Does work on other ranks' buffers, unless one of them may have its own back. An error breaks
    /// the group.
    pub fn claiming(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let outcome = self.board.claiming(|| match self.severed.load(Relaxed) {
            rank if rank < self.board.size => Err(lost(rank)),
            _ => work(),
        });
        outcome.map_err(|why| self.board.fail(why))
    }

    /// For a rank whose buffers others may touch, once its group has failed.
    #[cold]
    pub fn outwait_claims(&self) {
        for rank in (0..self.board.size).filter(|rank| *rank != self.board.rank) {
            let is_over = || !self.board.has_claim(rank) || self.contacts[rank].is_gone();
            let _ = Patience::new(None).until(|| is_over().then_some(()));
        }
    }

    /// Runs something that uses the rounds, after the requests that have been started.
    pub fn session<T>(
        &self,
        member: &mut Member<'_>,
        work: impl FnOnce(&mut Session<'_, '_>) -> Result<T>,
    ) -> Result<T> {
        self.await_requests(member)?;
        let (seat, ..) = &mut *lock(&self.inside);
        self.check()?;
        work(&mut Session { venue: self, seat, member })
    }

    #[inline(always)]
    fn await_requests(&self, member: &mut Member<'_>) -> Result<()> {
        self.check().map_err(|why| within(why, "the group is broken, so form a new one"))?;
        if self.requests.are_pending() {
            let waited = member.until(|| (!self.requests.are_pending()).then_some(()));
            waited.map_err(|why| self.give_up(within(why, "waiting for its earlier requests")))?;
        }
        Ok(())
    }

    #[inline]
    pub fn run(&self, member: &mut Member<'_>, call: &Collective<'_>) -> Result<()> {
        self.run_now(member, call)
            .map_err(|why| within(why, format_args!("{} failed", call.pattern)))
    }

    #[inline(never)]
    fn run_now(&self, member: &mut Member<'_>, call: &Collective<'_>) -> Result<()> {
        self.await_requests(member)?;
        let inside = &mut *lock(&self.inside);
        let (seat, workspace, _) = inside;
        if let Some(recipe) = workspace.recipes.find(call, self.board.size)
            && self.origin.is_flat_host(&call.target)
            && call
                .source
                .as_ref()
                .is_none_or(|it| self.origin.is_flat_host(it) && are_apart(it, &call.target))
        {
            // SAFETY: they are that, and the call has them to itself.
            return unsafe { recipe.run(&mut Session { venue: self, seat, member }, call) };
        }
        self.work_out(inside, member, call, None)
    }

    /// What a call's buffers are, and what they wait for as of now.
    pub(super) fn locate(&self, call: &Collective<'_>) -> Result<Option<Whereabouts>> {
        Whereabouts::of(self, &Flow::new(call, self.board.rank, self.board.size)?)
    }

    /// Runs a request, whose buffers were located when it was started.
    pub(super) fn run_located(
        &self,
        member: &mut Member<'_>,
        call: &Collective<'_>,
        located: Result<Option<Whereabouts>>,
    ) -> Result<()> {
        self.work_out(&mut lock(&self.inside), member, call, Some(located))
    }

    #[inline(never)]
    fn work_out(
        &self,
        (seat, workspace, device): &mut (Seat, Workspace, Device),
        member: &mut Member<'_>,
        call: &Collective<'_>,
        located: Option<Result<Option<Whereabouts>>>,
    ) -> Result<()> {
        let is_request = located.is_some();
        let session = &mut Session { venue: self, seat, member };
        match &Flow::new(call, self.board.rank, self.board.size) {
            Err(why) => Err(session.refuse(why.clone())),
            Ok(flow) => match located.unwrap_or_else(|| Whereabouts::of(self, flow)) {
                Err(why) => Err(session.refuse(why)),
                Ok(Some(found)) => device.run(session, workspace, flow, &found),
                Ok(None) => {
                    let ends = [end_of(&flow.source, false)?, end_of(&flow.target, false)?];
                    if !is_request {
                        workspace.recipes.learn(call, flow, self.is_crowded);
                    }
                    // SAFETY: they are host memory, which the call has to itself.
                    unsafe {
                        match workspace.heaps.run(session, flow, ends)? {
                            true => Ok(()),
                            false => host::run(session, workspace, flow, ends),
                        }
                    }
                }
            },
        }
    }
}

impl Dependant for Venue {
    fn is_busy(&self) -> bool {
        self.check().is_ok() && self.requests.are_pending()
    }

    fn let_go(&self, endpoint: u128) -> bool {
        self.contacts.iter().position(|it| it.endpoint == endpoint).is_none_or(|rank| {
            self.severed.store(rank, Relaxed);
            !self.board.has_claim(self.board.rank)
        })
    }

    fn close(&self) -> Result<()> {
        if self.board.is_inherited() || self.board.is_closed(self.board.rank) {
            return Ok(());
        }
        let text = "it has closed its endpoint before its requests had ended";
        let unfinished =
            self.is_busy().then(|| self.give_up(error(ErrorKind::PeerLost, text, None)));
        self.board.close();
        self.requests.close();
        let (_, workspace, device) = &mut *lock(&self.inside);
        (*workspace, *device) = Default::default();
        unfinished.map_or(Ok(()), Err)
    }
}

impl Drop for Venue {
    fn drop(&mut self) {
        if self.board.is_inherited() {
            std::mem::forget(std::mem::take(&mut self.requests));
            if let Ok(inside) = self.inside.get_mut() {
                std::mem::forget(std::mem::take(&mut inside.2));
            }
        }
        let _ = self.close();
    }
}
