//! Where everything lies in an inbox.

use std::ops::Range;

/// The most lanes of one inbox, and so the most peers of one endpoint, itself included.
pub const MAX_LANES: usize = 4096;

pub(crate) const SLOT: usize = 64;
/// Words with different writers lie this far apart, because processors fetch lines in pairs.
pub(crate) const APART: usize = 128;
pub(crate) const LANE_CONTROL: usize = 2 * APART;
const DOORBELL: usize = 5 * APART;
const HEADER: usize = 4096;
/// The largest page size of the supported processors: a driver pins whole pages.
const PAGE: usize = 64 << 10;

/// The shape of an inbox. Both ends of a connection must use the same one.
///
/// An inbox starts out zeroed. In order, it holds the doorbell, the owner's staging buffers, one
/// lane for each sender, the owner's exposures, and the owner's wide buffers for GPU staging.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Layout {
    /// The number of lanes.
    pub lanes: usize,
    /// The 64-byte slots of each lane.
    pub slots: usize,
    /// The number of staging buffers.
    pub staging_units: usize,
    /// The bytes of each staging buffer: a power of two.
    pub staging_unit: usize,
    /// The number of entries in the table of exposures.
    pub exposures: usize,
    /// The number of wide buffers.
    pub wide_units: usize,
    /// The bytes of each wide buffer.
    pub wide_unit: usize,
}

impl Layout {
    /// The layout of every endpoint. Only the parts in use take memory.
    pub const STANDARD: Self = Self {
        lanes: MAX_LANES,
        slots: 64,
        staging_units: 128,
        staging_unit: 4096,
        exposures: 1 << 18,
        wide_units: 128,
        wide_unit: 128 << 10,
    };

    /// A mailbox alone for `lanes` senders, for memory that an embedder owns.
    /// `None` unless `lanes` is from 1 to [`MAX_LANES`].
    pub fn mailbox(lanes: usize) -> Option<Self> {
        let layout = Self { lanes, exposures: 0, wide_units: 0, ..Self::STANDARD };
        (1..=MAX_LANES).contains(&lanes).then_some(layout)
    }

    /// The smallest mailbox that can wrap and run out of buffers, for model checks.
    pub fn tiny(lanes: usize) -> Option<Self> {
        Some(Self { slots: 4, staging_units: 2, staging_unit: 128, ..Self::mailbox(lanes)? })
    }

    /// The bytes of a whole inbox.
    pub fn bytes(&self) -> usize {
        if self.wide_units == 0 { self.exposure_table().end } else { self.wide().end }
    }

    /// What must have memory behind it before any peer connects.
    pub fn header(&self) -> Range<usize> {
        0..self.staging().end
    }

    pub(crate) fn doorbell(&self) -> Range<usize> {
        0..DOORBELL
    }

    /// A word that the owner writes rarely and senders read often.
    pub(crate) fn notice(&self) -> usize {
        DOORBELL
    }

    /// The staging buffers.
    pub fn staging(&self) -> Range<usize> {
        HEADER..HEADER + self.staging_units * self.staging_unit
    }

    /// One sender's lane, control words included.
    pub fn lane(&self, lane: usize) -> Range<usize> {
        let stride = LANE_CONTROL + self.slots * SLOT;
        let start = self.staging().end + lane * stride;
        start..start + stride
    }

    /// The table of exposures.
    pub fn exposure_table(&self) -> Range<usize> {
        let start = self.lane(self.lanes).start;
        start..start + self.exposures * crate::claim::ENTRY
    }

    /// The wide buffers.
    pub fn wide(&self) -> Range<usize> {
        let start = self.exposure_table().end.next_multiple_of(PAGE);
        start..start + self.wide_units * self.wide_unit
    }

    /// The layout as it is compared between peers.
    pub(crate) fn fingerprint(&self) -> [u32; 8] {
        let Self { lanes, slots, staging_units, staging_unit, exposures, wide_units, wide_unit } =
            *self;
        [lanes, slots, staging_units, staging_unit, exposures, wide_units, wide_unit, SLOT]
            .map(|n| n as u32)
    }
}
