//! The words that a sender reads before each message: the peer's notice, and its signs of life.
#![allow(unsafe_code, reason = "keeps references into a connection")]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use nearwire_shm::{LOST, Line, Mapped};

static ZERO: AtomicU64 = AtomicU64::new(0);

pub struct Signs {
    notice: &'static AtomicU64,
    loss: [&'static AtomicU64; 2],
}

impl Default for Signs {
    fn default() -> Self {
        Self { notice: &ZERO, loss: [&ZERO; 2] }
    }
}

impl Signs {
    /// # Safety
    /// `notice` must be a word in the line's inbox, and this must be dropped before the line.
    pub unsafe fn new(notice: Mapped, line: &dyn Line) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            let loss = line.loss_words().map(|word| &*std::ptr::from_ref(word));
            Self { notice: AtomicU64::from_ptr(notice.as_ptr().cast()), loss }
        }
    }

    /// The notice, with the bit [`LOST`] if the peer is. Relaxed, since it guards no data.
    #[inline(always)]
    pub fn read(&self) -> u64 {
        self.notice.load(Relaxed) | (self.loss[0].load(Relaxed) | self.loss[1].load(Relaxed)) & LOST
    }
}
