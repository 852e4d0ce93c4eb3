//! The name by which an endpoint is reached.

use crate::Error;

const MAGIC: [u8; 4] = *b"nwa1";

/// An endpoint's random id, and the machine that it is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    /// Never used twice.
    pub endpoint: u128,
    /// The kernel's boot id, or zero where that cannot be read.
    pub machine: u128,
}

impl Address {
    /// The length of the encoded form.
    pub const BYTES: usize = 36;

    /// The form that is sent to other processes.
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..4].copy_from_slice(&MAGIC);
        bytes[4..20].copy_from_slice(&self.endpoint.to_le_bytes());
        bytes[20..].copy_from_slice(&self.machine.to_le_bytes());
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote. Zero bytes may follow it, so that it can
    /// travel in a field of fixed size.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let parse = || {
            let (endpoint, rest) = bytes.strip_prefix(&MAGIC)?.split_first_chunk()?;
            let (machine, padding) = rest.split_first_chunk()?;
            padding.iter().all(|byte| *byte == 0).then(|| Self {
                endpoint: u128::from_le_bytes(*endpoint),
                machine: u128::from_le_bytes(*machine),
            })
        };
        parse().ok_or_else(|| {
            let len = bytes.len();
            Error::Invalid(format!("these {len} bytes are not an address of this nearwire version"))
        })
    }

    /// Whether the two can share memory, as far as their addresses tell.
    pub fn is_near(self, other: Self) -> bool {
        self.machine == other.machine || self.machine == 0 || other.machine == 0
    }
}
