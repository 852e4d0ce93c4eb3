//! The header of an array message.
//!
//! It holds, in order: [`MAGIC`]; the count of arrays and the length of the description; each
//! array's length, with [`PACKED`] if its bytes are here; the description; the packed arrays.
//! Numbers are 64 bits, little-endian.

use nearwire::MAX_PARTS;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::view::{View, reserve};

const MAGIC: [u8; 8] = *b"nwarray3";
const PACKED: u64 = 1 << 63;
/// Host arrays are packed while the header stays within the default eager limit.
pub const EAGER: usize = 64 << 10;
/// Past that, an array up to this long still costs less to copy than to fetch.
const SMALL: usize = 4 << 10;

/// The header, and the arrays that it does not hold.
pub fn write(description: &[u8], arrays: Vec<View>) -> PyResult<(Vec<u8>, Vec<View>)> {
    let mut len = MAGIC.len() + 8 * (2 + arrays.len()) + description.len();
    let unpackable = arrays.iter().filter(|array| !array.is_at_hand()).count();
    let mut spare_parts = (MAX_PARTS - 1).checked_sub(unpackable).ok_or_else(|| {
        PyValueError::new_err(format!(
            "a message holds at most {} arrays that are on a GPU or wait for a stream, and this \
             has {unpackable}; send them in several",
            MAX_PARTS - 1
        ))
    })?;
    let mut packs = |array: &View| {
        let is_plain = array.is_at_hand();
        let packed =
            is_plain && (array.len() <= SMALL || len + array.len() <= EAGER || spare_parts == 0);
        spare_parts -= usize::from(is_plain && !packed);
        len += if packed { array.len() } else { 0 };
        array.len() as u64 | if packed { PACKED } else { 0 }
    };
    let entries: Vec<u64> = arrays.iter().map(&mut packs).collect();
    let (mut header, mut parts) = (reserve(len)?, Vec::new());
    header.extend(MAGIC);
    let counts = [arrays.len() as u64, description.len() as u64];
    header.extend(counts.iter().chain(&entries).flat_map(|number| number.to_le_bytes()));
    header.extend_from_slice(description);
    for (array, entry) in arrays.into_iter().zip(entries) {
        if entry & PACKED == 0 || !array.append_to(&mut header, array.len()) {
            parts.push(array);
        }
    }
    Ok((header, parts))
}

pub struct Header<'a> {
    pub description: &'a [u8],
    /// Each array's length, and its bytes if they are here.
    pub arrays: Vec<(usize, Option<&'a [u8]>)>,
}

impl<'a> Header<'a> {
    /// `None` unless it is well formed, and `parts` are the lengths of the arrays that it lacks.
    pub fn read(bytes: &'a [u8], mut parts: impl Iterator<Item = usize>) -> Option<Self> {
        let (count, rest) = bytes.strip_prefix(&MAGIC)?.split_first_chunk()?;
        let (described, rest) = rest.split_first_chunk()?;
        let (entries, rest) =
            rest.split_at_checked(usize::from_le_bytes(*count).checked_mul(8)?)?;
        let (description, mut rest) = rest.split_at_checked(usize::from_le_bytes(*described))?;
        let array = |entry: &[u8; 8]| {
            let entry = u64::from_le_bytes(*entry);
            let len = (entry & !PACKED) as usize;
            match entry & PACKED {
                0 => (parts.next()? == len).then_some((len, None)),
                _ => Some((len, Some(rest.split_off(..len)?))),
            }
        };
        let arrays = entries.as_chunks().0.iter().map(array).collect::<Option<_>>()?;
        (rest.is_empty() && parts.next().is_none()).then_some(Self { description, arrays })
    }
}
