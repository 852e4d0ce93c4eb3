//! What endpoints exchange. Changing any of it means a new wire version.

use bytemuck::{Pod, Zeroable};

/// The kinds of record. The head of one that begins a message is its envelope. An `ANNOUNCE`, a
/// `PARTS` or an `UNDELIVERABLE` that keeps a promise has that promise's serial instead.
pub mod kind {
    pub const EAGER: u8 = 1;
    /// The body is a key.
    pub const ANNOUNCE: u8 = 2;
    /// The body is an error.
    pub const UNDELIVERABLE: u8 = 3;
    pub const BARRIER: u8 = 4;
    /// The start of the next `EAGER`.
    pub const PREVIEW: u8 = 5;
    /// The body is the length of the first part, the key of the manifest, and perhaps a copy of
    /// that. A manifest is the first part, and then each other's key behind its 16-bit length.
    pub const PARTS: u8 = 6;
    /// The body is a [`Promise`](super::Promise).
    pub const PROMISE: u8 = 7;
    /// The head is a promise, which a receive has matched.
    pub const WANT: u8 = 8;
    /// The sender has the notice [`CLOSING`](super::CLOSING).
    pub const CLOSING: u8 = 9;
    /// The preview of a `PARTS`.
    pub const IGNORED: u8 = 10;
}

/// The bit of a notice by which a receiver has its senders announce everything.
pub const FLOODED: u64 = 1;
/// The one by which it says that no receive will come.
pub const CLOSING: u64 = 2;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Promise {
    /// The sender's operation.
    pub index: u64,
    pub serial: u64,
    pub len: u64,
}
