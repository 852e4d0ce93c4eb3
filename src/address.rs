//! The name by which any process on this machine can connect to an endpoint.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Result};

/// An endpoint's opaque address. No two endpoints ever have the same one.
///
/// Pass it on as bytes, or as the text that `Display` writes and `FromStr` reads.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Address([u8; nearwire_shm::Address::BYTES]);

impl Address {
    /// No address has more bytes, in this release or a later one.
    pub const MAX_BYTES: usize = 64;

    pub(crate) fn new(address: nearwire_shm::Address) -> Self {
        Self(address.to_bytes())
    }

    pub(crate) fn inner(&self) -> Result<nearwire_shm::Address> {
        nearwire_shm::Address::from_bytes(&self.0).map_err(Error::of_system)
    }

    /// Its bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Reads what [`as_bytes`](Self::as_bytes) gave. Zero bytes may follow.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        nearwire_shm::Address::from_bytes(bytes).map(Self::new).map_err(Error::of_system)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Address({self})")
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let byte = |pair: &[u8]| {
            let digit = |at: usize| char::from(*pair.get(at)?).to_digit(16);
            Some((digit(0)? * 16 + digit(1)?) as u8)
        };
        let bytes: Option<Vec<_>> = text.trim().as_bytes().chunks(2).map(byte).collect();
        Self::from_bytes(&bytes.ok_or_else(|| Error::invalid("an address is hexadecimal text"))?)
    }
}
