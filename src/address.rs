//! The name by which any process on this machine can connect to an endpoint.

use std::fmt;
use std::str::FromStr;

use nearwire_shm::Name;

use crate::{Error, Result};

/// An endpoint's opaque address. No two endpoints ever have the same one, but a
/// [named](Self::named) one leads to whichever holds the name at the time.
///
/// Pass it on as bytes, or as the text that `Display` writes and `FromStr` reads.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Address([u8; Self::MAX_BYTES]);

impl Address {
    /// No address has more bytes, in this release or a later one.
    pub const MAX_BYTES: usize = 64;

    pub(crate) fn new(address: nearwire_shm::Address) -> Self {
        let mut bytes = [0; Self::MAX_BYTES];
        bytes[..nearwire_shm::Address::BYTES].copy_from_slice(&address.to_bytes());
        Self(bytes)
    }

    /// The address of this user's endpoint that has the [name](crate::Builder::name).
    ///
    /// Each connect asks who holds it, and waits up to `NEARWIRE_JOIN_TIMEOUT` for somebody to. The
    /// same endpoint gives the same peer number, and its successor a new one.
    pub fn named(name: &str) -> Result<Self> {
        Name::new(name).map(|name| Self(name.to_bytes())).map_err(Error::of_system)
    }

    pub(crate) fn name(&self) -> Option<Name> {
        Name::from_bytes(&self.0)
    }

    pub(crate) fn inner(&self) -> Result<nearwire_shm::Address> {
        nearwire_shm::Address::from_bytes(&self.0).map_err(Error::of_system)
    }

    /// Its bytes.
    pub fn as_bytes(&self) -> &[u8] {
        if self.name().is_some() { &self.0 } else { &self.0[..nearwire_shm::Address::BYTES] }
    }

    /// Reads what [`as_bytes`](Self::as_bytes) gave. Zero bytes may follow.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        if let Some(name) = Name::from_bytes(bytes) {
            return Ok(Self(name.to_bytes()));
        }
        nearwire_shm::Address::from_bytes(bytes).map(Self::new).map_err(Error::of_system)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_bytes().iter().try_for_each(|byte| write!(f, "{byte:02x}"))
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
