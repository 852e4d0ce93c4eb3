//! nearwire's matching spaces, as the provider uses them.

pub const TAGGED: u32 = 0;
/// The tag says whether the message has remote data.
pub const UNTAGGED: u32 = 1;
/// Requests to read or write. Their tags name them in the next two spaces.
pub const REQUEST: u32 = 2;
/// The bytes of writes.
pub const WRITTEN: u32 = 3;
/// The bytes of reads, and the ends of writes. The data is zero or an error's number.
pub const REPLY: u32 = 4;
/// Copies within this endpoint.
pub const COPY: u32 = 5;
