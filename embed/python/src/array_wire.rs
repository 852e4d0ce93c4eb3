//! How an array message travels.
//!
//! One is several messages of the core, sent in this order with no waiting between them:
//!
//! | message | space | tag | data | bytes |
//! |---|---|---|---|---|
//! | header | [`PARTS_SPACE`] | its number | the count of parts | see `arrays::header` |
//! | each part | [`PARTS_SPACE`] | its number | | one array that the header does not hold |
//! | marker | 0 | the caller's | [`MARKER`] and its number | none |
//!
//! Only the marker is matched against the caller's receives, so array messages keep their order
//! among plain ones, and whoever gets a marker finds the rest waiting. A plain receive that meets
//! one leaves it where it is. `nearwire._arrays` knows shapes, types and libraries.

pub const PARTS_SPACE: u32 = 0x6e77_0001;
/// For copies that an endpoint makes by sending to itself.
pub const OWN_SPACE: u32 = 0x6e77_0002;
pub const MARKER: u32 = 1 << 31;

#[inline]
pub fn is_marker(status: &nearwire::Status) -> bool {
    status.is_empty() && status.data() & MARKER != 0
}

#[inline]
pub fn is_plain(status: &nearwire::Status) -> bool {
    !is_marker(status)
}

/// The source and the number of an array message.
pub type Key = (usize, u32);

pub fn key_of(marker: &nearwire::Status) -> Key {
    (marker.peer(), marker.data())
}
