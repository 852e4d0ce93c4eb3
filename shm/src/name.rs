//! A name that an endpoint holds, and that another can hold after it.

use std::fmt;

use crate::Error;
use crate::join::fingerprint;

const MAGIC: [u8; 4] = *b"nwn1";
const SHOWN: usize = Name::BYTES - MAGIC.len() - size_of::<u128>();

/// The hash of a name's text, and the start of that text for messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Name {
    pub(crate) id: u128,
    /// Zero bytes follow the text.
    shown: [u8; SHOWN],
}

impl Name {
    /// The length of the encoded form.
    pub const BYTES: usize = 64;

    /// Any text but the empty one is a name, because only its hash is used.
    pub fn new(text: &str) -> Result<Self, Error> {
        if text.is_empty() {
            return Err(Error::Invalid("the name of an endpoint cannot be empty".to_owned()));
        }
        let mut start = text.escape_debug().to_string();
        if start.len() > SHOWN {
            start.replace_range(start.floor_char_boundary(SHOWN - 3).., "...");
        }
        let mut shown = [0; SHOWN];
        shown[..start.len()].copy_from_slice(start.as_bytes());
        Ok(Self { id: fingerprint(text.as_bytes()), shown })
    }

    /// The form that is sent to other processes.
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..4].copy_from_slice(&MAGIC);
        bytes[4..20].copy_from_slice(&self.id.to_le_bytes());
        bytes[20..].copy_from_slice(&self.shown);
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote. Zero bytes may follow it.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (id, rest) = bytes.strip_prefix(&MAGIC)?.split_first_chunk()?;
        let (&shown, padding) = rest.split_first_chunk()?;
        padding.iter().all(|byte| *byte == 0).then(|| Self { id: u128::from_le_bytes(*id), shown })
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", String::from_utf8_lossy(&self.shown).replace(char::is_control, ""))
    }
}
