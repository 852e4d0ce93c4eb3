//! The records that links exchange. Changing one means a new wire version.

use bytemuck::{Pod, Zeroable, bytes_of_mut};
use nearwire_shm::{Mapped, Memory, Record};

use super::key::Segment;
use crate::{Error, ErrorKind};

/// The longest payload that travels in the lane. It could take four times that, but a stream of
/// such records would keep waiting for room.
pub(crate) const MAX_INLINE: usize = 256;

/// The kinds of record. Those below [`kind::OWN`] are passed up, and the layer above names them.
pub(crate) mod kind {
    pub const USER: u8 = 0;

    pub const OWN: u8 = 16;
    pub const PIECE: u8 = 16;
    pub const PIPE: u8 = 17;
    pub const DATA: u8 = 18;
    pub const CHUNK: u8 = 19;
    pub const RETURN: u8 = 20;
    pub const STOP: u8 = 21;
    pub const END: u8 = 22;
    pub const ASSIST: u8 = 23;
    pub const REFUSED: u8 = 24;
    pub const DELIVERED: u8 = 25;
    pub const REJECTED: u8 = 26;
}

/// The peer sent something that no correct peer sends.
#[derive(Debug)]
pub(crate) struct Corrupt(pub &'static str);

pub(crate) type Checked<T = ()> = Result<T, Corrupt>;

/// Copies a record's head out, once.
#[inline(always)]
pub(crate) fn head<T: Pod>(record: &Record<Mapped>) -> Checked<T> {
    let mut head = T::zeroed();
    if record.head.len() != size_of::<T>() {
        return Err(Corrupt("a record's head has the wrong length"));
    }
    record.head.read(0, bytes_of_mut(&mut head));
    Ok(head)
}

/// Copies a body out into the start of `space`, once.
#[inline]
pub(crate) fn body<'a>(record: &Record<Mapped>, space: &'a mut [u8]) -> Checked<&'a [u8]> {
    let space = space.get_mut(..record.body.len()).ok_or(Corrupt("a record is too long"))?;
    record.body.read(0, space);
    Ok(space)
}

macro_rules! heads {
    ($($(#[$doc:meta])* $name:ident { $($(#[$about:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Pod, Zeroable)]
        #[repr(C)]
        pub(crate) struct $name {
            $($(#[$about])* pub $field: $type,)*
        }
    )*};
}

/// Set in a transfer's id on the records that go to the exposure's owner.
pub(super) const TO_OWNER: u64 = 1 << 63;

heads! {
    /// Part of a record that found no staging buffer. The parts hold its head, then its body.
    Piece {
        total: u32,
        kind: u8,
        head_len: u8,
        first: u16,
    }
    /// Starts a piped transfer. The id names the transfer and its attempt.
    Pipe {
        id: u64,
        generation: u64,
        offset: u64,
        len: u64,
        exposure: u32,
        put: u16,
        via: u16,
    }
    /// The bytes of a piped transfer, in the body.
    Data {
        id: u64,
        offset: u64,
    }
    /// The same in a wide buffer, or in the bounce buffer whose handle is the body. A
    /// `RETURN` with the chunk's number gives it back.
    Chunk {
        id: u64,
        offset: u64,
        len: u64,
        at: u64,
        number: u64,
    }
    /// The owner's side of a piped transfer has ended. Unless it landed, the body says why.
    End {
        id: u64,
        outcome: u64,
    }
    /// Asks the owner to copy for a direct transfer. The body is the initiator's layout if it has
    /// one, and its handle for `gpu-ipc`.
    Assist {
        generation: u64,
        ticket: u64,
        offset: u64,
        len: u64,
        address: u64,
        exposure: u32,
        put: u8,
        rung: u8,
        flags: u8,
        segment: Segment,
    }
    /// The owner could not assist. The body says why.
    Refused {
        allocation: u64,
        rung: u16,
        put: u16,
        scope: u32,
    }
    /// A receive has finished with an offer: with this verdict, or for the reason in the body.
    Receipt {
        generation: u64,
        exposure: u32,
        verdict: u32,
    }
}

impl Assist {
    /// Copy only with the pair's turn.
    pub const ON_TURN: u8 = 1;
    /// No other transfer is under way between the two.
    pub const SOLITARY: u8 = 2;
    pub const HAS_LAYOUT: u8 = 4;
}

impl End {
    pub const LANDED: u64 = 0;
    pub const FAILED: u64 = 1;
    /// The rung failed, and a lower one may work.
    pub const REFUSED: u64 = 2;
    /// The same, and it would for every buffer.
    pub const REFUSED_FOR_PAIR: u64 = 3;
}

const MAX_ERROR: usize = 768;
const MAX_CALL: usize = 64;
/// The kinds that keep their meaning on the other side.
const KINDS: [ErrorKind; 5] = [
    ErrorKind::System,
    ErrorKind::Driver,
    ErrorKind::BadBuffer,
    ErrorKind::Withdrawn,
    ErrorKind::InvalidInput,
];

/// An error as a body: its kind, the length of its call, the code, the call and the text.
pub(crate) fn encode_error(error: &Error) -> Vec<u8> {
    let kind = KINDS.iter().position(|kind| *kind == error.kind()).unwrap_or(0) as u8;
    let call = error.call().filter(|call| call.len() <= MAX_CALL).unwrap_or("");
    let text = error.to_string();
    let text = &text[..text.floor_char_boundary(MAX_ERROR - MAX_CALL - 6)];
    let code = error.code().unwrap_or(0).to_le_bytes();
    [&[kind, call.len() as u8], &code[..], call.as_bytes(), text.as_bytes()].concat()
}

pub(crate) fn decode_error(record: &Record<Mapped>, peer: usize) -> Checked<Error> {
    let mut space = [0; MAX_ERROR];
    let bytes = body(record, &mut space)?;
    let parse = || {
        let (&[kind, call_len, a, b, c, d], rest) = bytes.split_first_chunk()?;
        let (call, text) = rest.split_at_checked(call_len.into())?;
        let clean = |bytes| String::from_utf8_lossy(bytes).replace(char::is_control, " ");
        let (call, code) = (clean(call), u32::from_le_bytes([a, b, c, d]));
        let error = Error::new(*KINDS.get(usize::from(kind))?, clean(text));
        Some(error.with_call((!call.is_empty()).then_some((&call, code))))
    };
    let error = parse().ok_or(Corrupt("an error report is malformed"))?;
    Ok(error.within(format_args!("in rank {peer}")).with_peer(peer))
}
