//! The ways in which a message can travel.

use std::fmt;

/// One way for a message to travel. The ladder tries them from the top.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rung {
    /// In the lane itself.
    Inline,
    /// One copy, between two buffers of one process.
    Local,
    /// One copy, through a mapping of a buffer in the shared heap.
    SharedHeap,
    /// One copy by the kernel, with both ranks copying.
    KernelCopy,
    /// One device copy, through a handle to one of the two buffers.
    GpuIpc,
    /// Two device copies, through a device buffer of the library.
    GpuBounce,
    /// Two copies, through shared host buffers. It serves everything, always.
    Staged,
}

impl Rung {
    /// Every rung, from the top.
    pub const ALL: &[Self] = &[
        Self::Inline,
        Self::Local,
        Self::SharedHeap,
        Self::KernelCopy,
        Self::GpuIpc,
        Self::GpuBounce,
        Self::Staged,
    ];

    /// The name used in settings, counters and messages.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Inline => "inline",
            Self::Local => "local",
            Self::SharedHeap => "shared-heap",
            Self::KernelCopy => "kernel-copy",
            Self::GpuIpc => "gpu-ipc",
            Self::GpuBounce => "gpu-bounce",
            Self::Staged => "staged",
        }
    }
}

impl fmt::Display for Rung {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A set of rungs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rungs(pub u8);

impl Rungs {
    /// Every rung.
    pub const ALL: Self = Self(u8::MAX);

    /// Whether it has `rung`.
    #[inline]
    pub const fn has(self, rung: Rung) -> bool {
        self.0 & 1 << rung as u8 != 0
    }

    /// The set with `rung` in it or out of it.
    #[must_use]
    pub const fn with(self, rung: Rung, present: bool) -> Self {
        Self(self.0 & !(1 << rung as u8) | (present as u8) << rung as u8)
    }
}
