//! Reads and writes.
//!
//! Each is a request that the target answers, when it next makes progress, with an ordinary send
//! or receive on its registered memory. So the bytes take the ladder, like any message's.

use std::ffi::c_int;

use bytemuck::{Pod, Zeroable, bytes_of};
use nearwire::{Match, Status, from, from_any, to};

use super::finish::{Ended, Op, Report};
use super::{Ep, QUEUE_SIZE, is_final, send, space};
use crate::abi::*;
use crate::domain::Shared;
use crate::failure::{Failure, Result, code};
use crate::memory::{Pieces, Scratch, Span, gather};
use crate::queue::Entry;

/// The far end of a read or a write.
#[derive(Clone, Copy, Debug)]
pub struct Remote {
    pub address: u64,
    pub at: u64,
    pub key: u64,
    /// What a write leaves in the target's queue of receives.
    pub data: Option<u64>,
}

/// The body of a request.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
struct Wanted {
    key: u64,
    at: u64,
    len: u64,
    /// `FI_REMOTE_READ` or `FI_REMOTE_WRITE`, and perhaps `FI_REMOTE_CQ_DATA`.
    flags: u64,
}

/// A peer's request.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    wanted: Wanted,
    /// Its peer, its name and its data.
    status: Status,
    refusal: Option<c_int>,
}

#[derive(Debug)]
pub struct Rma {
    /// Where the next request arrives.
    inbox: Scratch,
    listening: bool,
    /// How many reads and writes have been started, which names each.
    started: u64,
    /// The writes that have not ended.
    writes: usize,
}

impl Request {
    pub fn is_write(&self) -> bool {
        self.wanted.flags & FI_REMOTE_WRITE != 0
    }
}

impl Default for Rma {
    fn default() -> Self {
        let inbox = Scratch::of(bytes_of(&Wanted::default()));
        Self { inbox, listening: false, started: 0, writes: 0 }
    }
}

impl Ep {
    /// `flags` has `FI_READ` or `FI_WRITE`.
    pub fn transfer(
        &mut self,
        shared: &mut Shared,
        pieces: Pieces,
        remote: Remote,
        (context, flags): (usize, u64),
    ) -> Result {
        let (is_write, kept) = (flags & FI_WRITE != 0, FI_READ | FI_WRITE | FI_COMPLETION);
        let flags = if is_write { flags } else { flags & !FI_INJECT };
        send::check(flags, &pieces)?;
        // Unlike messages, writes may be started without end by a caller that waits for none.
        if self.rma.writes >= QUEUE_SIZE {
            self.progress(shared);
            return Err(FI_EAGAIN);
        }
        let report = Report { context, flags: FI_RMA | flags & kept };
        let is_copied = is_write && (flags & FI_INJECT != 0 || pieces.spans().len() > 1);
        let prepared = self.peer(shared, remote.address).and_then(|peer| {
            let copy = is_copied.then(|| gather(&mut self.endpoint, &pieces));
            Ok((peer, copy.transpose()?))
        });
        let (peer, mut copy) = match prepared {
            Ok(prepared) => prepared,
            Err(failure) => return self.refuse(shared, report, failure),
        };
        self.rma.started += 1;
        let (name, len) = (self.rma.started, pieces.len() as u64);
        let reply = from(peer).space(space::REPLY).tag(name);
        let access = if is_write { FI_REMOTE_WRITE } else { FI_REMOTE_READ };
        let flags = access | remote.data.map_or(0, |_| FI_REMOTE_CQ_DATA);
        let wanted = Wanted { key: remote.key, at: remote.at, len, flags };
        if is_write {
            self.rma.writes += 1;
            let buffer = copy.as_mut().map(Scratch::buffer);
            let buffer = buffer.unwrap_or_else(|| pieces.spans()[0].buffer(&self.endpoint).0);
            let op = Op::Write(report, Box::new((reply, copy.unwrap_or_default())));
            self.start_send(shared, buffer, (peer, to(peer).space(space::WRITTEN).tag(name)), op);
        } else {
            self.receive_into(shared, pieces, reply, report)?;
        }
        // If this cannot be sent the peer is lost, which also ends the operation above.
        let to = to(peer).space(space::REQUEST).tag(name).data(remote.data.unwrap_or(0) as u32);
        let mut request = Scratch::of(bytes_of(&wanted));
        self.start_send(shared, request.buffer(), (peer, to), Op::Owed(request));
        Ok(())
    }

    pub(super) fn wrote(&mut self, shared: &mut Shared, report: Report, end: Match, ended: Ended) {
        match ended {
            Ok(_) => self.start_receive(shared, Span::nothing(), end, Op::WriteEnd(report)),
            Err(_) => self.end_write(shared, report, ended),
        }
    }

    pub(super) fn end_write(&mut self, shared: &mut Shared, report: Report, ended: Ended) {
        self.rma.writes -= 1;
        self.received(shared, report, Span::EMPTY, ended);
    }

    pub(super) fn replied(&mut self, shared: &mut Shared, report: Report, reply: &Status) {
        let (code, text) = match reply.data() as c_int {
            0 => return self.succeed(shared, report.entry()),
            code @ FI_EKEYREJECTED => (code, "the peer has no region with that key"),
            code @ FI_EACCES => (code, "the peer's region is too short, or does not allow this"),
            code @ FI_ECANCELED => (code, "the peer closed its region meanwhile"),
            code => (code, "the peer could not read or write its region"),
        };
        self.fail(shared, report.entry(), Failure::new(code, text), 0);
    }

    /// Keeps a receive posted for the next request.
    pub(super) fn listen(&mut self, shared: &mut Shared) {
        while self.enabled && !self.rma.listening {
            self.rma.listening = true;
            let inbox = self.rma.inbox.buffer();
            self.start_receive(shared, inbox, from_any().space(space::REQUEST), Op::Listen);
        }
    }

    pub(super) fn serve(&mut self, shared: &mut Shared, ended: Ended) {
        self.rma.listening = is_final(&ended);
        let Ok(status) = ended else { return };
        let wanted: Wanted = bytemuck::pod_read_unaligned(self.rma.inbox.bytes());
        let is_write = wanted.flags & FI_REMOTE_WRITE != 0;
        let access = if is_write { FI_REMOTE_WRITE } else { FI_REMOTE_READ };
        let span = shared.regions.find(wanted.key, wanted.at, wanted.len, access);
        self.answer(shared, Request { wanted, status, refusal: span.err() }, span);
    }

    fn answer(&mut self, shared: &mut Shared, request: Request, span: Result<Span>) {
        let (request, status) = (Box::new(request), request.status);
        let (buffer, _) = span.unwrap_or(Span::EMPTY).buffer(&self.endpoint);
        let (peer, name) = (status.peer(), status.tag());
        match span {
            // The bytes of a write that is refused are received into nothing.
            _ if request.is_write() => {
                let from = from(peer).space(space::WRITTEN).tag(name);
                self.start_receive(shared, buffer, from, Op::Serve(request));
            }
            Ok(_) => {
                let to = to(peer).space(space::REPLY).tag(name);
                self.start_send(shared, buffer, (peer, to), Op::Serve(request));
            }
            Err(refusal) => self.reply(shared, &request, refusal),
        }
    }

    pub(super) fn served(&mut self, shared: &mut Shared, request: &Request, ended: Ended) {
        let Request { wanted: Wanted { len, flags, .. }, status, refusal } = *request;
        match refusal.or_else(|| ended.err().map(code)) {
            // A cancelled receive leaves its message, for which the writer is waiting.
            Some(code @ FI_ECANCELED) if refusal.is_none() => {
                self.answer(shared, Request { refusal: Some(code), ..*request }, Err(code));
            }
            Some(code) => self.reply(shared, request, code),
            None if !request.is_write() => {}
            None => {
                self.reply(shared, request, 0);
                if flags & FI_REMOTE_CQ_DATA != 0 {
                    let flags = FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA | FI_COMPLETION;
                    let (len, data) = (len as usize, status.data().into());
                    self.tell(shared, Entry { flags, len, data, ..Entry::default() });
                }
            }
        }
    }

    fn reply(&mut self, shared: &mut Shared, request: &Request, code: c_int) {
        let peer = request.status.peer();
        let to = to(peer).space(space::REPLY).tag(request.status.tag()).data(code as u32);
        self.start_send(shared, Span::nothing(), (peer, to), Op::Owed(Scratch::default()));
    }

    /// Withdraws what is under way on a region, and waits for claimed copies to end.
    pub fn stop_serving(&mut self, shared: &mut Shared, key: u64) {
        let uses =
            |op: &Op| matches!(op, Op::Serve(it) if it.wanted.key == key && it.refusal.is_none());
        let serving = self.ops.iter().filter(|(_, op)| uses(op));
        for index in serving.map(|(index, _)| index as u64).collect::<Vec<_>>() {
            drop(self.endpoint.cancel_submitted(index));
        }
        while self.ops.iter().any(|(_, op)| uses(op)) {
            let Ok(Some(completion)) = self.endpoint.poll_for(None) else { return };
            self.complete(shared, completion);
        }
    }
}
