//! What the layer knows of a communicator or a datatype, for as long as that lives.
#![allow(unsafe_code, reason = "lends values that the MPI's objects keep alive")]

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use crate::abi::SUCCESS;
use crate::lock;

const SLOTS: usize = 256;

/// A value is removed when the MPI deletes its object's attribute, in whatever language that was
/// freed. No call may be using the object then, so a call may keep a reference until it returns.
pub struct Handles<T> {
    /// A handle and its value, for finding that with no lock. Written under the lock: a slot is
    /// taken only while its handle is zero, and freed only with its value.
    slots: [(AtomicUsize, AtomicPtr<T>); SLOTS],
    all: Mutex<BTreeMap<usize, AtomicPtr<T>>>,
}

impl<T: Send + Sync> Handles<T> {
    pub const fn new() -> Self {
        let slots = [const { (AtomicUsize::new(0), AtomicPtr::new(std::ptr::null_mut())) }; SLOTS];
        Self { slots, all: Mutex::new(BTreeMap::new()) }
    }

    #[inline(always)]
    fn slot(&self, handle: usize) -> &(AtomicUsize, AtomicPtr<T>) {
        &self.slots[handle.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - SLOTS.ilog2())]
    }

    /// `make` describes an object that is not known yet, and `watch` sees to its removal.
    #[inline(always)]
    pub fn get(
        &self,
        handle: usize,
        make: impl FnOnce() -> Option<T>,
        watch: impl FnOnce(&T),
    ) -> Option<&T> {
        let (key, value) = self.slot(handle);
        // Acquire: pairs with the Release in `look_up`, so the value is whole.
        let found = match handle != 0 && key.load(Acquire) == handle {
            true => value.load(Relaxed),
            false => self.look_up(handle, make, watch),
        };
        // SAFETY: it is null, or a box that stays until the caller's object is freed.
        unsafe { found.as_ref() }
    }

    /// The MPI is never called under the lock, since it calls `remove` under its own.
    #[inline(never)]
    fn look_up(
        &self,
        handle: usize,
        make: impl FnOnce() -> Option<T>,
        watch: impl FnOnce(&T),
    ) -> *mut T {
        if let Some(known) = lock(&self.all).get(&handle) {
            return known.load(Relaxed);
        }
        let Some(made) = make() else { return std::ptr::null_mut() };
        let mut all = lock(&self.all);
        if let Some(known) = all.get(&handle) {
            return known.load(Relaxed);
        }
        let (made, (key, value)) = (Box::into_raw(Box::new(made)), self.slot(handle));
        all.insert(handle, AtomicPtr::new(made));
        if key.load(Relaxed) == 0 {
            value.store(made, Relaxed);
            key.store(handle, Release);
        }
        drop(all);
        // SAFETY: as in `get`.
        watch(unsafe { &*made });
        made
    }

    /// # Safety
    /// No call may be using the object.
    pub unsafe fn remove(&self, handle: usize) {
        let mut all = lock(&self.all);
        let _ = self.slot(handle).0.compare_exchange(handle, 0, Relaxed, Relaxed);
        let removed = all.remove(&handle);
        drop(all);
        // SAFETY: it is a box from `look_up`, to which nothing refers any more.
        drop(removed.map(|it| unsafe { Box::from_raw(it.into_inner()) }));
    }

    pub fn any(&self) -> Option<usize> {
        lock(&self.all).keys().next().copied()
    }
}

/// The callback that keeps an attribute from an object's duplicates.
pub unsafe extern "C" fn never_copy(
    _: usize,
    _: i32,
    _: usize,
    _: usize,
    _: usize,
    is_copied: *mut i32,
) -> i32 {
    // SAFETY: the MPI gives room for the flag.
    unsafe { is_copied.write(0) };
    SUCCESS
}
