//! The courier: a thread that moves a domain's work on while it keeps injected messages.
//!
//! Calls take the domain's lock only while it runs, so a caller that never outruns its receivers
//! pays nothing for it.

use std::mem::MaybeUninit;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::Duration;

use super::{Home, Place, enter, guard, status};
use crate::abi::*;
use crate::endpoint::Ep;
use crate::failure::Result;
use crate::shared::Shared;

/// Its pause after a turn that sent something, and the longest that idle turns make of it.
const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(2);

/// Makes an inject, and sees that a message which it keeps leaves with no further call.
///
/// # Safety
/// The contract.
#[inline(always)]
pub unsafe fn see_off(
    ep: Object,
    inject: impl FnOnce(&mut Ep, &mut Shared) -> Result<bool>,
) -> isize {
    // SAFETY: the contract.
    let kept = unsafe { enter(ep, |it, at| inject(&mut it.endpoints[at], &mut it.shared)) };
    if kept == Ok(true) {
        // SAFETY: by the contract the home is alive, and closing it joins the thread.
        summon(unsafe { &*Place::of(ep).home });
    }
    status(kept.map(drop)) as isize
}

/// If no thread can be had, the messages leave with the caller's next calls.
#[cold]
fn summon(home: &'static Home) {
    let mut courier = home.lock();
    if !courier.is_running {
        std::mem::take(&mut *courier).join();
        courier.thread = without_signals(|| {
            thread::Builder::new().name("nearwire-inject".into()).spawn(|| run(home)).ok()
        });
        courier.is_running = courier.thread.is_some();
        // Relaxed: unless it is set for good, the caller orders its next call after this one.
        home.is_shared.store(courier.is_running || home.is_thread_safe, Ordering::Relaxed);
    }
}

fn run(home: &Home) {
    // The caller is likely to be back first.
    let mut nap = LONGEST_NAP;
    loop {
        thread::sleep(nap);
        let mut courier = home.lock();
        // SAFETY: we hold the lock, which every call takes while `is_shared` is set.
        let domain = unsafe { &mut *home.domain.get() };
        let before = domain.kept();
        match guard(|| Ok(domain.settle())).map(|_| domain.kept()) {
            Ok(0) | Err(_) => {
                courier.is_running = false;
                // Release: pairs with the Acquire in `enter`, which then goes on without the lock.
                return home.is_shared.store(home.is_thread_safe, Ordering::Release);
            }
            Ok(left) if left < before => nap = SHORTEST_NAP,
            Ok(_) => nap = LONGEST_NAP.min(2 * nap),
        }
    }
}

/// A thread that `work` starts never gets the application's signals.
fn without_signals<T>(work: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: the first call fills `all`, and the second `before`. Neither can fail.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let result = work();
    // SAFETY: `before` was filled above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    result
}
