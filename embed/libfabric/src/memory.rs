//! The caller's buffers, which may be on a GPU whatever the caller believes, and registered ones.
#![allow(unsafe_code, reason = "describes and copies the caller's memory")]

use std::ffi::c_void;

use libc::iovec;
use nearwire::{Endpoint, Layout, RawBuffer, from, to};
use rustc_hash::FxHashMap;

use crate::abi::*;
use crate::failure::{Failure, Result, code};
use crate::space;

/// The most pieces in one operation.
pub const IOV_LIMIT: usize = 8;
pub const MAX_LEN: usize = isize::MAX as usize;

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

    /// See [`stated`].
    #[inline(always)]
    pub fn buffer(self, endpoint: &Endpoint) -> (RawBuffer, bool) {
        stated(self.raw(), endpoint)
    }
}

/// A buffer of which nearwire need not ask again if it is host memory, and whether it is.
#[inline(always)]
fn stated(raw: RawBuffer, endpoint: &Endpoint) -> (RawBuffer, bool) {
    match endpoint.is_host_memory(raw).unwrap_or(false) {
        // SAFETY: it is host memory.
        true => (unsafe { raw.host() }, true),
        false => (raw, raw.is_empty()),
    }
}

/// An operation's buffer. Whoever starts the operation keeps this until that ends.
#[derive(Debug)]
pub struct Pieces {
    /// The address of the first, and the length of all.
    pub span: Span,
    /// Their addresses, if there are several.
    pub layout: Option<Layout>,
}

impl Pieces {
    #[inline(always)]
    pub fn one(span: Span) -> Self {
        Self { span, layout: None }
    }

    /// # Safety
    /// `iov` must point at `count` entries, each of which is as [`Span::new`] asks.
    #[inline(always)]
    pub unsafe fn new(iov: *const iovec, count: usize) -> Result<Self> {
        match count {
            0 => Ok(Self::one(Span::EMPTY)),
            _ if iov.is_null() || count > IOV_LIMIT => Err(FI_EINVAL),
            // SAFETY: the caller's promise.
            1 => Ok(Self::one(unsafe { Span::new((*iov).iov_base, (*iov).iov_len) })),
            // SAFETY: the same.
            _ => Self::many(unsafe { std::slice::from_raw_parts(iov, count) }),
        }
    }

    #[inline(never)]
    fn many(iov: &[iovec]) -> Result<Self> {
        let layout = Layout::pieces(iov.iter().map(|it| (it.iov_base as isize, it.iov_len)));
        let layout = layout.map_err(|why| code(why.into()))?;
        let span = Span { address: iov[0].iov_base as usize, len: layout.len() };
        Ok(Self { span, layout: Some(layout) })
    }

    /// See [`stated`].
    #[inline(always)]
    pub fn buffer(&self, endpoint: &Endpoint) -> (RawBuffer, bool) {
        let raw = match &self.layout {
            None => self.span.raw(),
            // SAFETY: as its maker promised, and the layout is kept with the operation.
            Some(layout) => unsafe { RawBuffer::with_layout(std::ptr::null(), layout) },
        };
        stated(raw, endpoint)
    }
}

/// A few bytes of the provider's own. Whoever starts an operation on them keeps them until it ends.
#[derive(Debug, Default)]
pub struct Scratch(Vec<u8>);

impl Scratch {
    pub fn of(bytes: &[u8]) -> Self {
        Self(bytes.to_vec())
    }

    /// A copy of an injected buffer. What the CPU may not touch goes as a message to ourselves.
    pub fn injected(
        endpoint: &mut Endpoint,
        pieces: &Pieces,
    ) -> std::result::Result<Self, Failure> {
        let mut copy = Self(vec![0; pieces.span.len]);
        let (mut target, (source, is_host)) = (copy.buffer(), pieces.buffer(endpoint));
        if source.is_empty() {
            return Ok(copy);
        }
        if is_host {
            // SAFETY: both are host memory, and the target is new.
            unsafe { target.copy_from(&source) };
            return Ok(copy);
        }
        let own = endpoint.rank();
        let copied = endpoint.scope(|scope| {
            scope.irecv(&mut target, from(own).space(space::COPY));
            scope.isend(&source, to(own).space(space::COPY));
            Ok(())
        });
        // A message that a bad buffer left behind must not be taken for the next copy.
        if copied.is_err() && endpoint.try_peek(from(own).space(space::COPY))?.is_some() {
            drop(endpoint.recv(&mut [0_u8; 0], from(own).space(space::COPY)));
        }
        Ok(copied.map(|()| copy)?)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn buffer(&mut self) -> RawBuffer {
        // SAFETY: it is on the heap, and is kept with the operation.
        unsafe { RawBuffer::new(self.0.as_mut_ptr().cast(), self.0.len()).host() }
    }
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
