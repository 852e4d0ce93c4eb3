//! Sending: each fragment is one record, whose label is Open MPI's tag.

use std::ffi::c_int;

use crate::abi::{self, Convertor, Descriptor, Endpoint, Module};
use crate::fragment::Fragment;
use crate::progress::Upcall;
use crate::state::{self, Btl};
use crate::{component, convertor};

/// The labels of the BTL's own records, which lie above Open MPI's tags.
pub mod label {
    /// The sender is about to close, as it should.
    pub const GOODBYE: u64 = 256;
    pub const ATOMIC: u64 = 257;
    pub const ATOMIC_ANSWER: u64 = 258;
}

/// What `send` returns for a fragment that has gone, and will get no callback.
const COMPLETE: c_int = 1;

/// Packs a header and a whole message straight into a record. If there is no room, it offers a
/// descriptor in which ob1 can queue them.
pub unsafe extern "C" fn sendi(
    _: *mut Module,
    endpoint: Endpoint,
    convertor: *mut Convertor,
    header: *const u8,
    header_len: usize,
    len: usize,
    _order: u8,
    flags: u32,
    tag: u8,
    descriptor: *mut *mut Descriptor,
) -> c_int {
    // SAFETY: Open MPI gives a header, and a prepared convertor unless `len` is zero.
    let sent = state::with(|btl| unsafe {
        let header = std::slice::from_raw_parts(header, header_len);
        let peer = endpoint.peer();
        if !btl.backlogs.is_empty() && btl.backlogs.contains_key(&peer) {
            return false;
        }
        let body = match len {
            0 => &[],
            _ if (*convertor).is_plain() => {
                std::slice::from_raw_parts((*convertor).position(), len)
            }
            // ob1 tries a short message here before it looks at its limit for device buffers.
            _ if descriptor.is_null() && prefers_ladder(&*convertor) => return false,
            _ => return btl.send_packed(peer, tag, header, convertor, len),
        };
        // An error comes again when ob1 queues the fragment, and is reported then.
        btl.link.send_parts(peer, tag.into(), [header, body]).unwrap_or(false)
    });
    if sent == Some(true) {
        return abi::SUCCESS;
    }
    // SAFETY: it is null, or a place for a descriptor.
    if let Some(descriptor) = unsafe { descriptor.as_mut() } {
        *descriptor = state::with(|btl| btl.pool.lend(header_len + len, flags)).unwrap_or_default();
    }
    abi::ERR_OUT_OF_RESOURCE
}

fn prefers_ladder(convertor: &Convertor) -> bool {
    let contiguous = convertor.flags & abi::CONVERTOR_NO_OP != 0;
    // SAFETY: the limit does not change while messages are sent.
    contiguous && unsafe { (*component::module()).accelerator_eager_limit } != 0
}

pub unsafe extern "C" fn send(
    _: *mut Module,
    endpoint: Endpoint,
    descriptor: *mut Descriptor,
    tag: u8,
) -> c_int {
    state::with(|btl| {
        // SAFETY: Open MPI sends only what we have lent it.
        let mut fragment = unsafe { Fragment::reclaim(descriptor) };
        fragment.set_label(tag.into());
        btl.send(endpoint.peer(), fragment)
    })
    .unwrap_or(abi::ERR_UNREACH)
}

impl Btl {
    /// # Safety
    /// The convertor must have been prepared for a send of `len` bytes.
    #[inline(never)]
    unsafe fn send_packed(
        &mut self,
        peer: usize,
        tag: u8,
        header: &[u8],
        convertor: *mut Convertor,
        len: usize,
    ) -> bool {
        let Ok(Some(mut record)) = self.link.reserve(peer, header.len() + len) else {
            return false;
        };
        // SAFETY: the caller's promise, and the record has room behind the header.
        let packed = unsafe {
            convertor::pack(self.host, convertor, record.as_mut_ptr().add(header.len()), len)
        };
        if packed != Some(len) {
            return false;
        }
        record.write(0, header);
        record.commit(tag.into());
        true
    }

    /// Sends a fragment, or queues it. Callbacks wait for the next progress, because Open MPI may
    /// be holding a lock that they take.
    fn send(&mut self, peer: usize, fragment: Fragment) -> c_int {
        if self.backlogs.contains_key(&peer)
            || !self.link.send_parts(peer, fragment.label(), fragment.pieces()).unwrap_or(false)
        {
            self.backlogs.entry(peer).or_default().push_back(fragment);
            return abi::SUCCESS;
        }
        if fragment.descriptor().flags & abi::DES_ALWAYS_CALLBACK == 0 {
            self.pool.retire(fragment);
            return COMPLETE;
        }
        self.upcalls.push_back(Upcall::Sent { peer, fragment, status: abi::SUCCESS });
        abi::SUCCESS
    }

    /// Sends a record of the BTL's own.
    pub fn post(&mut self, peer: usize, label: u64, bytes: &[u8]) {
        let fragment = self.pool.take_filled(label, bytes);
        self.send(peer, fragment);
    }

    /// Sends the queued fragments for which there is room now.
    #[inline(never)]
    pub fn send_backlogs(&mut self) {
        let mut backlogs = std::mem::take(&mut self.backlogs);
        backlogs.retain(|&peer, backlog| {
            while let Some(fragment) = backlog.pop_front() {
                let status = match self.link.send_parts(peer, fragment.label(), fragment.pieces()) {
                    Ok(true) => abi::SUCCESS,
                    Ok(false) => {
                        backlog.push_front(fragment);
                        return true;
                    }
                    // Nobody will miss what is sent to a rank that has finalised.
                    Err(_) if self.has_left(peer) => abi::SUCCESS,
                    Err(error) => self.fail(peer, "could not send to", &error),
                };
                self.upcalls.push_back(Upcall::Sent { peer, fragment, status });
            }
            false
        });
        self.backlogs = backlogs;
    }
}
