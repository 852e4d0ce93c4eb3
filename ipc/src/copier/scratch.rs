//! Pinned memory through which small copies pass.

use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::Pin;
use crate::backend::Life;
use crate::driver::Span;

/// Holds a window of 16 of the largest copies that use it, or of 64 of 8 KiB.
const LEN: u64 = 512 << 10;
/// A page after those bytes holds the word to which the queue's stream reports.
const MAPPED: u64 = LEN + 4096;

/// Made on first use, handed out from front to back, and rewound when its queue runs empty.
#[derive(Debug, Default)]
pub(super) enum Scratch {
    #[default]
    Untried,
    Refused,
    Ready {
        // Declared first, so that it is unpinned before it is unmapped.
        _pin: Pin,
        memory: MmapRaw,
        used: u64,
    },
}

impl Scratch {
    pub fn is_available(&mut self, life: &Life) -> bool {
        if let Scratch::Untried = self {
            *self = Scratch::make(life).unwrap_or(Scratch::Refused);
        }
        matches!(self, Scratch::Ready { .. })
    }

    fn make(life: &Life) -> Option<Scratch> {
        // Pinning brings the pages in.
        let memory = MmapRaw::from(MmapOptions::new().len(MAPPED as usize).map_anon().ok()?);
        // A fork would otherwise move our side of these pages away from the device.
        memory.advise(Advice::DontFork).ok()?;
        let span = Span { start: memory.as_mut_ptr() as u64, len: MAPPED };
        // SAFETY: the mapping is stored beside the pin and dropped after it.
        let pin = unsafe { Pin::new(life.clone(), span) }.ok()?;
        Some(Scratch::Ready { _pin: pin, memory, used: 0 })
    }

    /// The address of `len` unused bytes, or `None` until the next rewind.
    pub fn take(&mut self, len: u64) -> Option<u64> {
        let Scratch::Ready { memory, used, .. } = self else { return None };
        let start = *used;
        *used = Some(start + len.next_multiple_of(64)).filter(|end| *end <= LEN)?;
        Some(memory.as_mut_ptr() as u64 + start)
    }

    /// The address of that word, which starts as zero.
    pub fn word(&self) -> Option<u64> {
        let Scratch::Ready { memory, .. } = self else { return None };
        Some(memory.as_mut_ptr() as u64 + LEN)
    }

    pub fn rewind(&mut self) {
        if let Scratch::Ready { used, .. } = self {
            *used = 0;
        }
    }
}
