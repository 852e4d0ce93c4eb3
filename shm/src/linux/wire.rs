//! The messages on a connection's socket.
//!
//! Each starts with a magic number, the wire version and its type. Those twelve bytes and the
//! type [`Message::Mismatch`] never change, so any two versions can refuse each other clearly.

use bytemuck::{Pod, Zeroable, bytes_of, try_pod_read_unaligned};

const MAGIC: [u8; 4] = *b"nwir";
/// Covers these messages, the inbox, and the records of every layer above.
pub(super) const VERSION: u32 = 4;
pub(super) const MAX_MESSAGE: usize = 1024;
const MAX_TEXT: usize = 512;

/// What each side tells the other. It comes with the descriptors of an inbox and a life word.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Greeting {
    pub endpoint: u128,
    pub process: u128,
    /// Zero unless this connection is part of a join.
    pub job: u128,
    pub layout: [u32; 8],
    pub abilities: u64,
    pub token_address: u64,
    pub token: u64,
    /// The lane that the sender has set aside for the receiver.
    pub lane: u32,
    pub rank: u32,
    pub size: u32,
    pub light_fences: u32,
    pub padding: u64,
}

#[derive(Clone, Debug)]
pub(super) enum Message {
    /// The other side has this wire version, which is not ours.
    Mismatch(u32),
    Hello(Greeting),
    Welcome(Greeting),
    /// The dialler has mapped everything. Only now does the other side count it as connected.
    Ready,
    /// The other side is dialling too, or is connected already: drop this dial.
    Crossed,
    /// Not now, for this reason.
    Busy(String),
    /// Never, for this reason.
    Refused(String),
    /// The job has this size here.
    OtherSize(u32),
    /// Make the pollable descriptor readable.
    Wake,
    Fetch(u64),
    /// Comes with the descriptor.
    Fetched(u64),
    FetchFailed(u64, String),
    Released(u64),
    /// In place of a hello: asks for the id of the endpoint that listens here.
    Who,
    Id(u128),
}

impl Message {
    pub fn encode(&self) -> Vec<u8> {
        fn text(text: &str) -> &[u8] {
            &text.as_bytes()[..text.floor_char_boundary(MAX_TEXT)]
        }
        let (code, body, more): (u32, &[u8], &[u8]) = match self {
            Self::Mismatch(_) => (0, &[], &[]),
            Self::Hello(greeting) => (1, bytes_of(greeting), &[]),
            Self::Welcome(greeting) => (2, bytes_of(greeting), &[]),
            Self::Ready => (3, &[], &[]),
            Self::Crossed => (4, &[], &[]),
            Self::Busy(why) => (5, text(why), &[]),
            Self::Refused(why) => (6, text(why), &[]),
            Self::OtherSize(size) => (7, bytes_of(size), &[]),
            Self::Wake => (8, &[], &[]),
            Self::Fetch(token) => (9, bytes_of(token), &[]),
            Self::Fetched(token) => (10, bytes_of(token), &[]),
            Self::FetchFailed(token, why) => (11, bytes_of(token), text(why)),
            Self::Released(address) => (12, bytes_of(address), &[]),
            Self::Who => (13, &[], &[]),
            Self::Id(endpoint) => (14, bytes_of(endpoint), &[]),
        };
        [&MAGIC, &VERSION.to_le_bytes(), &code.to_le_bytes(), body, more].concat()
    }

    /// `None` for anything that no version of nearwire sends.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        fn plain<T: Pod>(bytes: &[u8]) -> Option<T> {
            try_pod_read_unaligned(bytes).ok()
        }
        let text = |bytes| String::from_utf8_lossy(bytes).replace(char::is_control, " ");
        let (version, rest) = bytes.strip_prefix(&MAGIC)?.split_first_chunk()?;
        let (code, body) = rest.split_first_chunk()?;
        let version = u32::from_le_bytes(*version);
        if version != VERSION {
            return Some(Self::Mismatch(version));
        }
        Some(match u32::from_le_bytes(*code) {
            1 => Self::Hello(plain(body)?),
            2 => Self::Welcome(plain(body)?),
            3 => Self::Ready,
            4 => Self::Crossed,
            5 => Self::Busy(text(body)),
            6 => Self::Refused(text(body)),
            7 => Self::OtherSize(plain(body)?),
            8 => Self::Wake,
            9 => Self::Fetch(plain(body)?),
            10 => Self::Fetched(plain(body)?),
            11 => Self::FetchFailed(plain(body.get(..8)?)?, text(&body[8..])),
            12 => Self::Released(plain(body)?),
            13 => Self::Who,
            14 => Self::Id(plain(body)?),
            _ => return None,
        })
    }
}
