//! The buffers that a call's arguments describe.
#![allow(unsafe_code, reason = "describes the caller's memory to nearwire")]

use std::ffi::c_void;
use std::ops::Range;

use nearwire::{Layout, RawBuffer};

use crate::call::{Call, Side};
use crate::datatypes::Datatype;
use crate::failure::{Failure, Outcome};
use crate::layer::Layer;
use crate::shape::Shape;

/// Memory that the caller has lent to a call, or that stands in for it, in the message's order.
#[derive(Clone, Debug, Default)]
pub struct Bytes {
    pub address: usize,
    pub len: usize,
    pub layout: Option<Layout>,
}

impl Bytes {
    #[inline(always)]
    pub fn run(address: usize, len: usize) -> Self {
        Self { address, len, layout: None }
    }

    fn laid_out(address: usize, (offset, layout): (isize, Layout)) -> Self {
        let address = address.wrapping_add_signed(offset);
        match layout.is_contiguous() {
            true => Self::run(address.wrapping_add_signed(layout.bounds().start), layout.len()),
            false => Self { address, len: layout.len(), layout: Some(layout) },
        }
    }

    /// The run from its lowest byte to its highest.
    pub fn span(&self) -> Self {
        let bounds = self.layout.as_ref().map_or(0..self.len as isize, Layout::bounds);
        Self::run(self.address.wrapping_add_signed(bounds.start), bounds.len())
    }

    /// It must not be used after `self` has gone.
    #[inline(always)]
    pub fn raw(&self, layer: &Layer) -> RawBuffer {
        let address = self.address as *const c_void;
        // SAFETY: MPI's rules lend the memory until the call or its request ends, and whoever makes a
        // stand-in keeps it as long. With no GPU, all memory is the host's.
        unsafe {
            let raw = match &self.layout {
                None => RawBuffer::new(address, self.len),
                Some(layout) => RawBuffer::with_layout(address, layout),
            };
            if layer.has_gpu { raw } else { raw.host() }
        }
    }
}

/// Elements of one type.
#[derive(Clone, Copy, Debug)]
pub struct Part {
    pub offset: isize,
    pub count: usize,
    pub datatype: &'static Datatype,
}

impl Part {
    /// `None` if it is erroneous, here and in [`Buffer`].
    #[inline(always)]
    fn new(layer: &Layer, offset: isize, count: isize, datatype: usize) -> Option<Self> {
        let datatype = Datatype::get(layer, datatype)?;
        count.checked_mul(datatype.size as isize)?;
        Some(Self { offset, count: count.try_into().ok()?, datatype })
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.count * self.datatype.size
    }
}

#[derive(Clone, Debug)]
pub enum Parts {
    /// It may be cut evenly among ranks.
    One(Part),
    ByRank(Vec<Part>),
}

#[derive(Clone, Debug)]
pub struct Buffer {
    pub address: usize,
    pub parts: Parts,
}

/// Where each rank's part lies in a message, unless that is cut evenly.
pub type Ranges = Option<Vec<Range<usize>>>;

impl Buffer {
    /// One side of a call, with a count for each of so many ranks.
    #[inline(always)]
    pub fn of(layer: &Layer, call: &Call, side: Side, ranks: usize) -> Option<Self> {
        if call.has(side.counts) {
            return Self::uneven(layer, call, side, ranks);
        }
        let count = if call.has(side.count) { call.count(side.count) } else { 1 };
        let count = count.checked_mul(ranks as isize)?;
        let part = Part::new(layer, 0, count, call.handle(layer.abi, side.datatype))?;
        Some(Self { address: call.word(side.address), parts: Parts::One(part) })
    }

    #[inline(never)]
    fn uneven(layer: &Layer, call: &Call, side: Side, ranks: usize) -> Option<Self> {
        let (abi, is_wide, has_types) = (layer.abi, call.entry.is_wide, call.has(side.datatypes));
        let has_wide_places = is_wide || has_types && call.is_among_neighbours();
        let mut next = 0_isize;
        let part = |rank| {
            let count = call.element(side.counts, rank, is_wide)?;
            let datatype = match has_types {
                // A type of which there are none need not be one.
                true if count == 0 => abi.byte,
                true => call.handle_at(abi, side.datatypes, rank)?,
                false => call.handle(abi, side.datatype),
            };
            let place = match call.has(side.places) {
                true => call.element(side.places, rank, has_wide_places)?,
                false => next,
            };
            next = place.checked_add(count)?;
            let part = Part::new(layer, place, count, datatype)?;
            let unit = if has_types { 1 } else { part.datatype.extent };
            Some(Part { offset: place.checked_mul(unit)?, ..part })
        };
        let parts = Parts::ByRank((0..ranks).map(part).collect::<Option<_>>()?);
        Some(Self { address: call.word(side.address), parts })
    }

    #[inline(always)]
    pub fn parts(&self) -> &[Part] {
        match &self.parts {
            Parts::One(part) => std::slice::from_ref(part),
            Parts::ByRank(parts) => parts,
        }
    }

    /// Its bytes and no others. `None` if they are in too many pieces.
    #[inline]
    pub fn bytes(&self) -> Option<Bytes> {
        let layout = match &self.parts {
            Parts::One(part) if part.datatype.is_dense => {
                return Some(Bytes::run(self.address, part.len()));
            }
            Parts::One(part) => part.datatype.layout(part.count),
            Parts::ByRank(parts) => {
                let shape = |it: &Part| Some(it.datatype.times(it.count)?.shift(it.offset));
                Shape::join(parts.iter().map(shape))?.into_layout()
            }
        };
        Some(Bytes::laid_out(self.address, layout?))
    }

    /// The same, where it is on a GPU and there is no other way.
    pub fn bytes_or_fail(&self, layer: &Layer) -> Outcome<Bytes> {
        let text =
            "its datatype has over 16 million separate pieces in GPU memory; pack them first";
        self.bytes().ok_or_else(|| Failure::new(layer.abi.err_unsupported, text))
    }

    /// Its message for a group, which may have gaps between the ranks' parts.
    #[inline]
    pub fn message(&self) -> Option<(Bytes, Ranges)> {
        let Parts::ByRank(parts) = &self.parts else { return Some((self.bytes()?, None)) };
        let used = || parts.iter().filter(|part| part.len() != 0);
        if !used().all(|part| part.datatype.is_dense) {
            let lens: Vec<_> = parts.iter().map(Part::len).collect();
            return Some((self.bytes()?, Some(nearwire_groups::part_ranges::<u8>(&lens))));
        }
        let low = used().map(|part| part.offset).min().unwrap_or(0);
        let range = |part: &Part| {
            let start = if part.len() == 0 { 0 } else { part.offset.abs_diff(low) };
            start..start.saturating_add(part.len())
        };
        let ranges: Vec<_> = parts.iter().map(range).collect();
        let len = ranges.iter().map(|range| range.end).max().unwrap_or(0);
        Some((Bytes::run(self.address.wrapping_add_signed(low), len), Some(ranges)))
    }

    /// The GPU that has it, if the CPU may not touch it.
    pub fn gpu(&self, layer: &Layer) -> Option<u32> {
        let first = self.parts().iter().find(|part| part.len() != 0)?;
        let lowest =
            self.address.wrapping_add_signed(first.offset.wrapping_add(first.datatype.low));
        // From MPI_BOTTOM, each piece may lie anywhere.
        let all = (self.address == 0).then(|| self.bytes()).flatten();
        all.and_then(|all| layer.endpoint.gpu_of(all.raw(layer)).ok()?)
            .or_else(|| gpu_at(layer, lowest))
    }
}

pub fn gpu_at(layer: &Layer, address: usize) -> Option<u32> {
    layer.endpoint.gpu_of(Bytes::run(address, 1).raw(layer)).ok()?
}
