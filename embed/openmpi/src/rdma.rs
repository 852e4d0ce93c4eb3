//! `get` and `put`.

use std::ffi::{c_int, c_void};

use nearwire::{RawBuffer, Result};

use crate::abi::{self, Endpoint, Module, RdmaCallback};
use crate::component::module;
use crate::progress::Upcall;
use crate::state::{self, Btl};
use crate::{ob1, registration};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Get,
    Put,
    /// With the bytes of its result.
    Atomic(usize),
}

/// A get, a put or an atomic that is under way, and what its callback is given.
pub struct Operation {
    pub kind: Kind,
    pub peer: usize,
    pub local: *mut c_void,
    pub local_handle: *mut c_void,
    pub callback: Option<RdmaCallback>,
    pub context: *mut c_void,
    pub data: *mut c_void,
}

impl Operation {
    pub fn finish(self, status: c_int) {
        let Self { peer, local, local_handle, callback, context, data, .. } = self;
        if let Some(callback) = callback {
            // SAFETY: this is the call that Open MPI asked for.
            unsafe {
                callback(module(), Endpoint::of(peer), local, local_handle, context, data, status);
            }
        }
    }
}

/// The puts to one peer that have left. Open MPI takes a put's callback to mean that its bytes
/// have landed, so each waits for a flush. One flush at a time serves all that came before it.
#[derive(Default)]
pub struct Landing {
    flushing: Vec<usize>,
    later: Vec<usize>,
}

macro_rules! transfer {
    ($name:ident, $kind:expr) => {
        pub unsafe extern "C" fn $name(
            _: *mut Module,
            endpoint: Endpoint,
            local: *mut c_void,
            remote: u64,
            local_handle: *mut c_void,
            remote_handle: *const c_void,
            mut len: usize,
            _flags: c_int,
            _order: c_int,
            callback: Option<RdmaCallback>,
            context: *mut c_void,
            data: *mut c_void,
        ) -> c_int {
            let (kind, peer) = ($kind, endpoint.peer());
            let operation = Operation { kind, peer, local, local_handle, callback, context, data };
            if remote_handle.is_null() {
                return abi::ERR_BAD_PARAM;
            }
            if std::ptr::eq(local_handle.cast(), &registration::RECEIVE) {
                // SAFETY: only ob1's gets have that handle.
                match unsafe { ob1::room(data, remote_handle, (local, remote, len)) } {
                    // ob1 counts the rest as received, and reports the truncation.
                    Some(room) => len = room,
                    // It then asks for the message in fragments.
                    None => return abi::ERR_NOT_SUPPORTED,
                }
            }
            // SAFETY: Open MPI gives a peer's handle, and keeps the buffer until the callback.
            state::with(|btl| unsafe { btl.transfer(operation, remote, remote_handle, len) })
                .map_or(abi::ERR_UNREACH, |()| abi::SUCCESS)
        }
    };
}
transfer!(get, Kind::Get);
transfer!(put, Kind::Put);

impl Btl {
    /// # Safety
    /// `handle` must be the peer's, and the operation's buffer must stay until its callback.
    unsafe fn transfer(
        &mut self,
        operation: Operation,
        remote: u64,
        handle: *const c_void,
        len: usize,
    ) {
        let Operation { kind, peer, local, .. } = operation;
        let index = self.operations.insert(operation);
        // SAFETY: the caller's promise. The link checks the range against the key.
        let started = unsafe {
            let (head, key) = registration::read(handle, self.host.series);
            let (offset, buffer) = (remote.wrapping_sub(head.base), RawBuffer::new(local, len));
            key.and_then(|key| match kind {
                Kind::Put => self.link.put(peer, &key, offset, buffer, index as u64),
                _ => self.link.get(peer, &key, offset, buffer, index as u64),
            })
        };
        if let Err(error) = started {
            self.finish(index, &Err(error));
        }
    }

    pub fn on_transferred(&mut self, index: usize, result: Result<()>) {
        match self.operations.get(index) {
            Some(&Operation { kind: Kind::Put, peer, .. }) if result.is_ok() => {
                self.peers.entry(peer).or_default().landing.later.push(index);
                self.flush(peer);
            }
            _ => self.finish(index, &result),
        }
    }

    fn flush(&mut self, peer: usize) {
        let Landing { flushing, later } = &mut self.peers.entry(peer).or_default().landing;
        if flushing.is_empty() && !later.is_empty() {
            std::mem::swap(flushing, later);
            if let Err(error) = self.link.flush(peer, peer as u64) {
                self.on_flushed(peer, &Err(error));
            }
        }
    }

    pub fn on_flushed(&mut self, peer: usize, result: &Result<()>) {
        for index in std::mem::take(&mut self.peers.entry(peer).or_default().landing.flushing) {
            self.finish(index, result);
        }
        self.flush(peer);
    }

    /// Queues an operation's callback, behind the report of its failure.
    pub fn finish(&mut self, index: usize, result: &Result<()>) {
        let Some(operation) = self.operations.try_remove(index) else { return };
        let what = match operation.kind {
            Kind::Get => "could not get from",
            Kind::Put => "could not put to",
            Kind::Atomic(_) => "could not finish an atomic operation on",
        };
        let status = match result {
            Ok(()) => abi::SUCCESS,
            Err(error) => self.fail(operation.peer, what, error),
        };
        self.upcalls.push_back(Upcall::Finished { operation, status });
    }
}
