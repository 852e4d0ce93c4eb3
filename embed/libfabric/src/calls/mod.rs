//! The functions that libfabric calls.
//!
//! # Safety
//! Each trusts its caller to keep libfabric's rules: an object is one that this provider made and
//! that is still open, a pointer is valid for what the manual page says of it, and a domain of
//! `FI_THREAD_DOMAIN` is used by one thread at a time. The comments here call that *the contract*.
#![allow(unsafe_code, reason = "this is the C boundary")]

mod av;
mod cntr;
mod courier;
mod cq;
mod domain;
mod ep;
mod fabric;
mod info;
mod mr;
mod msg;
mod rma;
#[cfg(feature = "sim")]
pub mod sim;
mod tagged;

use std::cell::UnsafeCell;
use std::ffi::{c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

pub use self::fabric::provider;
use crate::abi::*;
use crate::domain::Domain;
use crate::endpoint::Ep;
use crate::failure::Result;
use crate::shared::{Shared, Yielding};

/// A blocking call that has lasted this long sleeps between polls, for `LONGEST_SLEEP` at most.
const SLEEP_AFTER: Duration = Duration::from_millis(10);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

/// A domain and its lock.
struct Home {
    /// Whether the caller leaves locking to the provider.
    is_thread_safe: bool,
    /// Whether calls take the lock: if that is so, or while the courier runs. Written under it.
    is_shared: AtomicBool,
    lock: Mutex<Courier>,
    domain: UnsafeCell<Domain>,
    /// The objects that are open on it.
    children: AtomicUsize,
}

// SAFETY: two threads reach the domain only while `is_shared` is set, and then under the lock.
unsafe impl Sync for Home where Domain: Send {}

impl Home {
    fn lock(&self) -> MutexGuard<'_, Courier> {
        self.lock.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The thread that `courier` starts.
#[derive(Default)]
struct Courier {
    is_running: bool,
    thread: Option<JoinHandle<()>>,
}

impl Courier {
    /// Waits for the thread, which ends by itself once nothing is kept.
    fn join(self) {
        // A panic of the thread has been reported already.
        drop(self.thread.map(JoinHandle::join));
    }
}

/// An object of a domain, or the domain itself. The caller sees only `fid`, at a fixed distance
/// from the rest whatever its type.
#[repr(C)]
struct Handle<Fid> {
    place: Place,
    fid: Fid,
}

#[derive(Clone, Copy)]
struct Place {
    home: *const Home,
    /// Where the domain keeps the object.
    index: usize,
}

impl Place {
    /// # Safety
    /// `object` must be the `fid` of a `Handle`.
    #[inline(always)]
    unsafe fn of(object: Object) -> Self {
        // SAFETY: a handle's place comes just before its `fid`, and both are made of words.
        unsafe { object.cast::<Self>().sub(1).read() }
    }

    /// Hands out an object that is here.
    ///
    /// # Safety
    /// `out` must be writable, and the home alive.
    unsafe fn hand_out<Fid>(self, fid: Fid, out: Out) {
        let handle = Box::into_raw(Box::new(Handle { place: self, fid }));
        // SAFETY: the caller's promise, and the box was just made.
        unsafe {
            // Relaxed: the caller orders the closing of a domain after that of its objects.
            (*self.home).children.fetch_add(1, Ordering::Relaxed);
            out.write((&raw mut (*handle).fid).cast());
        }
    }
}

/// Frees what `hand_out` made.
///
/// # Safety
/// `object` must be the `fid` of a `Handle<Fid>`, which nothing uses again.
unsafe fn release<Fid>(object: Object) {
    // SAFETY: the caller's promise. A home outlives its handles.
    unsafe {
        let handle = Box::from_raw(object.cast::<Place>().sub(1).cast::<Handle<Fid>>());
        // Relaxed: as in `hand_out`.
        (*handle.place.home).children.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Keeps a panic from crossing into C.
#[inline(always)]
fn guard<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(FI_EOTHER))
}

/// Works on an object's domain, alone. `work` is also given the object's index.
///
/// # Safety
/// The contract.
#[inline(always)]
unsafe fn enter<T>(
    object: Object,
    work: impl FnOnce(&mut Domain, usize) -> Result<T>,
) -> Result<T> {
    // SAFETY: by the contract the object is open, so its home is too.
    let (home, index) = unsafe { (&*Place::of(object).home, Place::of(object).index) };
    // Acquire: pairs with the Release of a courier that has ended.
    let _held = home.is_shared.load(Ordering::Acquire).then(|| home.lock());
    // SAFETY: we hold the lock, or no courier runs and the caller lets in one thread at a time.
    guard(|| work(unsafe { &mut *home.domain.get() }, index))
}

/// The same for a call that starts an operation on an endpoint.
///
/// # Safety
/// The contract.
#[inline(always)]
unsafe fn operate(object: Object, work: impl FnOnce(&mut Ep, &mut Shared) -> Result) -> isize {
    // SAFETY: the contract.
    let result = unsafe { enter(object, |it, at| work(&mut it.endpoints[at], &mut it.shared)) };
    status(result) as isize
}

/// The same for a call that callers repeat until something happens. `work` gives `FI_EAGAIN` or
/// `FI_EAVAIL` while nothing has, and now and then the core is offered to other threads.
///
/// # Safety
/// The contract.
#[inline(always)]
unsafe fn poll<T>(object: Object, work: impl FnOnce(&mut Domain, usize) -> Result<T>) -> Result<T> {
    let mut is_due = false;
    let work = |domain: &mut Domain, index| {
        work(domain, index)
            .inspect_err(|_| is_due = domain.shared.yielding.is_due() && domain.settle())
    };
    // SAFETY: the contract.
    let result = unsafe { enter(object, work) };
    if is_due {
        // SAFETY: the contract.
        unsafe { give_way(object) };
    }
    result
}

/// Yields without the lock, which the thread that runs next may want.
#[inline(never)]
unsafe fn give_way(object: Object) {
    let next = Yielding::yield_now();
    let keep = |domain: &mut Domain, _| Ok(std::mem::replace(&mut domain.shared.yielding, next));
    // SAFETY: the contract.
    let _ = unsafe { enter(object, keep) };
}

/// Polls until `work` gives anything but `FI_EAGAIN`, for `millis` at most unless negative.
///
/// # Safety
/// The contract.
unsafe fn block<T>(
    object: Object,
    millis: c_int,
    mut work: impl FnMut(&mut Domain, usize) -> Result<T>,
) -> Result<T> {
    let (began, limit) = (Instant::now(), millis.try_into().ok().map(Duration::from_millis));
    loop {
        // SAFETY: the contract.
        let result = unsafe { poll(object, &mut work) };
        let Err(FI_EAGAIN) = result else { return result };
        match began.elapsed() {
            waited if limit.is_some_and(|limit| waited >= limit) => return result,
            waited if waited > SLEEP_AFTER => std::thread::sleep((waited / 256).min(LONGEST_SLEEP)),
            _ => {}
        }
    }
}

#[inline(always)]
fn status(result: Result) -> c_int {
    result.map_or_else(|code| -code, |()| 0)
}

/// Waiting is done by polling, so there is no descriptor or condition to give out.
fn check_wait(wait_obj: c_int) -> Result {
    matches!(wait_obj, FI_WAIT_NONE | FI_WAIT_UNSPEC | FI_WAIT_YIELD).then_some(()).ok_or(FI_ENOSYS)
}

/// Copies as much of `bytes` as fits, and says how many there are.
///
/// # Safety
/// `len` must be valid, and `to` have that much room.
unsafe fn give(bytes: &[u8], to: Bytes, len: *mut usize) -> Result {
    // SAFETY: the caller's promise.
    let room = std::mem::replace(unsafe { len.as_mut() }.ok_or(FI_EINVAL)?, bytes.len());
    let room = if to.is_null() { 0 } else { room };
    // SAFETY: the caller's promise.
    unsafe { std::ptr::copy(bytes.as_ptr(), to.cast(), room.min(bytes.len())) };
    if room < bytes.len() { Err(FI_ETOOSMALL) } else { Ok(()) }
}

/// Writes as much of `text` as fits before a zero, and returns how many bytes that made.
///
/// # Safety
/// `to` must be null or have room for `room` bytes.
unsafe fn give_text(text: &[u8], to: *mut c_char, room: usize) -> usize {
    let Some(room) = room.checked_sub(1).filter(|_| !to.is_null()) else { return 0 };
    let len = room.min(text.len());
    // SAFETY: the caller's promise.
    unsafe {
        std::ptr::copy(text.as_ptr(), to.cast(), len);
        to.add(len).write(0);
    }
    len + 1
}

extern "C" fn absent() -> isize {
    -FI_ENOSYS as isize
}

/// The common functions of an object that can only be closed.
const fn closed_by(close: unsafe extern "C" fn(Object) -> c_int) -> fi_ops {
    extern "C" fn bind(_: Object, _: Object, _: u64) -> c_int {
        -FI_ENOSYS
    }
    extern "C" fn control(_: Object, _: c_int, _: Bytes) -> c_int {
        -FI_ENOSYS
    }
    extern "C" fn ops_open(
        _: Object,
        _: *const c_char,
        _: u64,
        _: *mut *const c_void,
        _: Context,
    ) -> c_int {
        -FI_ENOSYS
    }
    fi_ops { size: size_of::<fi_ops>(), close, bind, control, ops_open }
}

/// Closes a queue, a counter, an address vector or an endpoint.
unsafe extern "C" fn close<Fid>(object: Object) -> c_int {
    // SAFETY: the contract. Each table names the type of the objects that have it.
    unsafe {
        let closed = enter(object, |domain, index| domain.close((*object).fclass, index));
        status(closed.map(|()| release::<Fid>(object)))
    }
}

/// Opens an object on a domain. `make` gives its index and what the caller sees of it.
///
/// # Safety
/// The contract.
unsafe fn open<Fid>(
    domain: Object,
    out: Out,
    make: impl FnOnce(&mut Domain) -> Result<(usize, Fid)>,
) -> c_int {
    if out.is_null() {
        return -FI_EINVAL;
    }
    // SAFETY: the contract.
    unsafe {
        let made = enter(domain, |domain, _| make(domain));
        status(made.map(|(index, fid)| Place { index, ..Place::of(domain) }.hand_out(fid, out)))
    }
}
