//! The caller's buffers, which may be on a GPU whatever the caller believes, and registered ones.
#![allow(unsafe_code, reason = "describes and copies the caller's memory")]

use std::ffi::c_void;

use libc::iovec;
use nearwire::{Endpoint, RawBuffer, from, to};
use rustc_hash::FxHashMap;

use crate::abi::*;
use crate::failure::{Failure, Result};
use crate::space;

/// The most pieces in one operation.
pub const IOV_LIMIT: usize = 8;
pub const MAX_LEN: usize = isize::MAX as usize;
const NO_MEMORY: Failure = Failure::new(FI_ENOMEM, "there was no memory for a message's pieces");

/// Bytes that are ours to use until the operation that has them completes.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub address: usize,
    pub len: usize,
}

impl Span {
    pub const EMPTY: Self = Self { address: 0, len: 0 };

    /// # Safety
    /// The promises of [`RawBuffer::new`] must hold for as long as the span is used.
    #[inline(always)]
    pub unsafe fn new(address: *const c_void, len: usize) -> Self {
        Self { address: address as usize, len }
    }

    /// The buffer of a message that has no bytes, or whose bytes are not wanted.
    pub fn nothing() -> RawBuffer {
        Self::EMPTY.raw()
    }

    /// What follows the first `skipped` bytes.
    pub fn after(self, skipped: usize) -> Self {
        let skipped = skipped.min(self.len);
        Self { address: self.address + skipped, len: self.len - skipped }
    }

    fn first(self, len: usize) -> Self {
        Self { len: self.len.min(len), ..self }
    }

    #[inline(always)]
    fn raw(self) -> RawBuffer {
        // SAFETY: as its maker promised.
        unsafe { RawBuffer::new(self.address as *const c_void, self.len) }
    }

    #[inline(always)]
    fn is_host(self, endpoint: &Endpoint) -> bool {
        endpoint.is_host_memory(self.raw()).unwrap_or(false)
    }

    /// Describes it to nearwire, which need not then ask about host memory again.
    #[inline(always)]
    pub fn buffer(self, endpoint: &Endpoint) -> (RawBuffer, bool) {
        match self.is_host(endpoint) {
            // SAFETY: no driver knows it.
            true => (unsafe { self.raw().host() }, true),
            false => (self.raw(), self.len == 0),
        }
    }
}

/// An operation's buffer. Nearly all are in one piece.
#[derive(Debug)]
pub enum Pieces {
    One(Span),
    Many(Vec<Span>),
}

impl Pieces {
    /// # Safety
    /// `iov` must point at `count` entries, each of which is as [`Span::new`] asks.
    #[inline(always)]
    pub unsafe fn new(iov: *const iovec, count: usize) -> Result<Self> {
        // SAFETY: the caller's promise.
        let span = |at| unsafe { Span::new((*iov.add(at)).iov_base, (*iov.add(at)).iov_len) };
        match count {
            0 => Ok(Self::One(Span::EMPTY)),
            _ if iov.is_null() || count > IOV_LIMIT => Err(FI_EINVAL),
            1 => Ok(Self::One(span(0))),
            _ => Ok(Self::Many((0..count).map(span).collect())),
        }
    }

    pub fn spans(&self) -> &[Span] {
        match self {
            Self::One(span) => std::slice::from_ref(span),
            Self::Many(spans) => spans,
        }
    }

    pub fn len(&self) -> usize {
        self.spans().iter().fold(0, |sum, span| sum.saturating_add(span.len))
    }
}

/// Host memory of the provider's own. Whoever starts an operation on it keeps it until that ends.
#[derive(Debug, Default)]
pub struct Scratch(Vec<u8>, usize);

impl Scratch {
    pub fn new(len: usize) -> std::result::Result<Self, Failure> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(len).map_err(|_| NO_MEMORY)?;
        Ok(Self(bytes, len))
    }

    pub fn of(bytes: &[u8]) -> Self {
        Self(bytes.to_vec(), bytes.len())
    }

    /// What is now in one that `of` made.
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    fn span(&mut self) -> Span {
        Span { address: self.0.as_mut_ptr() as usize, len: self.1 }
    }

    pub fn buffer(&mut self) -> RawBuffer {
        // SAFETY: it is on the heap.
        unsafe { self.span().raw().host() }
    }
}

/// Copies the pieces into one.
pub fn gather(endpoint: &mut Endpoint, pieces: &Pieces) -> std::result::Result<Scratch, Failure> {
    let mut scratch = Scratch::new(pieces.len())?;
    let mut rest = scratch.span();
    for piece in pieces.spans() {
        let host = piece.is_host(endpoint);
        copy(endpoint, [rest.first(piece.len), *piece], host)?;
        rest = rest.after(piece.len);
    }
    Ok(scratch)
}

/// Spreads the first `len` bytes, which a receive has written, over the pieces.
pub fn scatter(
    endpoint: &mut Endpoint,
    (scratch, len): (&mut Scratch, usize),
    pieces: &[Span],
) -> nearwire::Result<()> {
    let mut rest = scratch.span().first(len);
    for piece in pieces {
        let piece = piece.first(rest.len);
        let host = piece.is_host(endpoint);
        copy(endpoint, [piece, rest.first(piece.len)], host)?;
        rest = rest.after(piece.len);
    }
    Ok(())
}

/// Copies between spans of one length. What the CPU may not touch goes as a message to ourselves.
fn copy(endpoint: &mut Endpoint, [target, source]: [Span; 2], host: bool) -> nearwire::Result<()> {
    if source.len == 0 {
        return Ok(());
    }
    if host {
        let (source, target, len) = (source.address as *const u8, target.address as _, source.len);
        // SAFETY: both are host memory of that length, and one is a scratch buffer of our own.
        unsafe { std::ptr::copy_nonoverlapping(source, target, len) };
        return Ok(());
    }
    let (own, mut target, source) = (endpoint.rank(), target.raw(), source.raw());
    let copied = endpoint.scope(|scope| {
        scope.irecv(&mut target, from(own).space(space::COPY));
        scope.isend(&source, to(own).space(space::COPY));
        Ok(())
    });
    // A message that a bad buffer left behind must not be taken for the next copy.
    if copied.is_err() && endpoint.try_peek(from(own).space(space::COPY))?.is_some() {
        drop(endpoint.recv(&mut [0_u8; 0], from(own).space(space::COPY)));
    }
    copied
}

#[derive(Debug)]
struct Region {
    span: Span,
    access: u64,
}

/// The memory that peers may read or write. A local buffer needs no registration.
#[derive(Debug, Default)]
pub struct Regions {
    by_key: FxHashMap<u64, Region>,
    last_key: u64,
    /// Whether the provider picks the keys.
    own_keys: bool,
    /// Whether peers give addresses, and not offsets.
    absolute: bool,
}

impl Regions {
    pub fn new(mode: i32) -> Self {
        let has = |bit| mode == FI_MR_BASIC || mode & bit != 0;
        Self { own_keys: has(FI_MR_PROV_KEY), absolute: has(FI_MR_VIRT_ADDR), ..Self::default() }
    }

    /// Returns the key, if peers are given any access.
    pub fn insert(&mut self, span: Span, access: u64, requested: u64) -> Result<Option<u64>> {
        if access & (FI_REMOTE_READ | FI_REMOTE_WRITE) == 0 {
            return Ok(None);
        }
        span.address.checked_add(span.len).ok_or(FI_EINVAL)?;
        self.last_key += 1;
        let key = if self.own_keys { self.last_key } else { requested };
        if self.by_key.contains_key(&key) {
            return Err(FI_ENOKEY);
        }
        self.by_key.insert(key, Region { span, access });
        Ok(Some(key))
    }

    pub fn remove(&mut self, key: u64) {
        self.by_key.remove(&key);
    }

    /// The bytes that a peer asks for, if it may have them.
    pub fn find(&self, key: u64, address: u64, len: u64, access: u64) -> Result<Span> {
        let Region { span, access: allowed } = self.by_key.get(&key).ok_or(FI_EKEYREJECTED)?;
        let base = if self.absolute { span.address } else { 0 };
        let rest = (address as usize).checked_sub(base).filter(|offset| *offset <= span.len);
        let found = rest.map(|offset| span.after(offset).first(len as usize));
        found.filter(|it| it.len as u64 == len && allowed & access != 0).ok_or(FI_EACCES)
    }
}
