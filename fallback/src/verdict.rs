//! Which rung carried a message, and why the higher ones did not.

use std::fmt;

use crate::Rung;

/// Why a rung was passed over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Why {
    /// One of the two ranks has switched it off.
    SwitchedOff = 1,
    /// The message is longer than the rung takes.
    TooLarge,
    /// The message is too short to pay for the rung.
    TooSmall,
    /// The receive had to match first: the send is synchronous, or the receiver is flooded.
    Announced,
    /// The two ends are different processes.
    TwoProcesses,
    /// A buffer is GPU memory, which the CPU and the kernel never touch.
    GpuMemory,
    /// The rung is for GPU memory, and this is host memory.
    HostMemory,
    /// The driver cannot share the buffer that would have to be shared.
    NotExportable,
    /// The system or the driver refused, for this message or an earlier one.
    Refused,
    /// Neither buffer is in the shared heap.
    NotInHeap,
    /// A lower rung is taken to be faster for these two ranks and this length, or is being timed.
    Slower,
    /// A buffer's pieces are too short for the rung, or too many to tell the peer.
    Scattered,
}

impl Why {
    const ALL: &[Self] = &[
        Self::SwitchedOff,
        Self::TooLarge,
        Self::TooSmall,
        Self::Announced,
        Self::TwoProcesses,
        Self::GpuMemory,
        Self::HostMemory,
        Self::NotExportable,
        Self::Refused,
        Self::NotInHeap,
        Self::Slower,
        Self::Scattered,
    ];
}

impl fmt::Display for Why {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::SwitchedOff => "switched off",
            Self::TooLarge => "too large",
            Self::TooSmall => "too small",
            Self::Announced => "had to be matched first",
            Self::TwoProcesses => "two processes",
            Self::GpuMemory => "GPU memory",
            Self::HostMemory => "host memory",
            Self::NotExportable => "not exportable",
            Self::Refused => "refused",
            Self::NotInHeap => "not in the shared heap",
            Self::Slower => "slower for this pair",
            Self::Scattered => "too scattered",
        })
    }
}

/// A rung, and the reason for passing over each one above it. Four bits hold each.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Verdict(u32);

impl Verdict {
    /// `rung`, with no reasons.
    #[inline]
    pub const fn of(rung: Rung) -> Self {
        Self(rung as u32)
    }

    /// The same, with a reason for passing over `rung`.
    #[must_use]
    #[inline]
    pub const fn passing(self, rung: Rung, why: Why) -> Self {
        Self(self.0 | (why as u32) << (4 + 4 * rung as u32))
    }

    pub(crate) const fn ending_on(self, rung: Rung) -> Self {
        Self(self.0 & !15 | rung as u32)
    }

    /// The rung that was taken.
    #[inline]
    pub fn rung(self) -> Rung {
        Rung::ALL.get(self.0 as usize & 15).copied().unwrap_or(Rung::Staged)
    }

    /// The rungs that were passed over, from the top, each with its reason.
    pub fn passed_over(self) -> impl Iterator<Item = (Rung, Why)> {
        Rung::ALL.iter().filter_map(move |&rung| {
            let code = self.0.checked_shr(4 + 4 * rung as u32)? & 15;
            Some((rung, *Why::ALL.get(code.checked_sub(1)? as usize)?))
        })
    }

    /// The form that is sent to a peer.
    pub const fn to_bits(self) -> u32 {
        self.0
    }

    /// Any bits are some verdict.
    pub const fn from_bits(bits: u32) -> Self {
        Self(bits)
    }
}

impl fmt::Debug for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.rung())?;
        self.passed_over().try_for_each(|(rung, why)| write!(f, ", not {rung} ({why})"))
    }
}
