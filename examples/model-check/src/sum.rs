//! Rank 0 adds up one number from each other rank, round after round.

use nearwire::{Endpoint, Result, from, from_any, to};

use crate::Version;

/// Takes part in one round, and returns the sum on rank 0.
pub fn sum(endpoint: &mut Endpoint, value: u64, version: Version) -> Result<Option<u64>> {
    if endpoint.rank() != 0 {
        return endpoint.send(&[value], to(0)).map(|_| None);
    }
    let mut total = value;
    for peer in 1..endpoint.size() {
        let wanted = match version {
            // A fast rank's next number can come before a slow rank's present one.
            Version::Planted => from_any(),
            Version::Corrected => from(peer),
        };
        let mut part = [0_u64];
        endpoint.recv(&mut part, wanted)?;
        total += part[0];
    }
    Ok(Some(total))
}
