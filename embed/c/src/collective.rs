//! The description of a collective, and its translation.
#![allow(dead_code, reason = "the constants are for C, and are read by their order")]

use std::ffi::{c_int, c_void};
use std::ops::Range;

use nearwire_groups::{Collective, Op, Pattern, Type};

use crate::error::{Result, given, invalid};
use crate::layout::nw_layout;
use crate::opaque::{list, sized};
use crate::options::Options;

/// No rank goes on until all have come.
pub const NW_PATTERN_BARRIER: c_int = 1;
/// Every rank gets the root's bytes.
pub const NW_PATTERN_BROADCAST: c_int = 2;
/// The root gets each rank's bytes, in that rank's part.
pub const NW_PATTERN_GATHER: c_int = 3;
/// Each rank gets its part of the root's bytes.
pub const NW_PATTERN_SCATTER: c_int = 4;
/// Every rank gets each rank's bytes, in that rank's part.
pub const NW_PATTERN_ALLGATHER: c_int = 5;
/// Each rank gets its part of every rank's bytes, in the part for that rank.
pub const NW_PATTERN_ALLTOALL: c_int = 6;
/// The root gets the reduction of all ranks' elements.
pub const NW_PATTERN_REDUCE: c_int = 7;
/// Every rank gets that.
pub const NW_PATTERN_ALLREDUCE: c_int = 8;
/// Each rank gets its part of that.
pub const NW_PATTERN_REDUCE_SCATTER: c_int = 9;
/// Each rank gets the reduction over the ranks up to itself.
pub const NW_PATTERN_SCAN: c_int = 10;
/// The same without itself. The first rank's target is left as it is.
pub const NW_PATTERN_EXCLUSIVE_SCAN: c_int = 11;

/// For any type. Terms are combined in the order of the ranks, and integers wrap.
pub const NW_OP_SUM: c_int = 1;
/// Likewise.
pub const NW_OP_PRODUCT: c_int = 2;
/// For integers and floats. A NaN wins.
pub const NW_OP_MIN: c_int = 3;
/// Likewise.
pub const NW_OP_MAX: c_int = 4;
/// The sum over the number of its terms, for floats and complex numbers.
pub const NW_OP_AVERAGE: c_int = 5;
/// Bitwise, for integers.
pub const NW_OP_AND: c_int = 6;
/// Likewise.
pub const NW_OP_OR: c_int = 7;
/// Likewise.
pub const NW_OP_XOR: c_int = 8;
/// Zero or one, for integers.
pub const NW_OP_LOGICAL_AND: c_int = 9;
/// Likewise.
pub const NW_OP_LOGICAL_OR: c_int = 10;
/// Likewise.
pub const NW_OP_LOGICAL_XOR: c_int = 11;
/// For `struct { T value; int32_t index; }` of an integer or a float. Of equal values the lowest
/// index wins.
pub const NW_OP_MIN_LOCATION: c_int = 12;
/// Likewise.
pub const NW_OP_MAX_LOCATION: c_int = 13;

/// uint8_t
pub const NW_TYPE_U8: c_int = 1;
/// uint16_t
pub const NW_TYPE_U16: c_int = 2;
/// uint32_t
pub const NW_TYPE_U32: c_int = 3;
/// uint64_t
pub const NW_TYPE_U64: c_int = 4;
/// int8_t
pub const NW_TYPE_I8: c_int = 5;
/// int16_t
pub const NW_TYPE_I16: c_int = 6;
/// int32_t
pub const NW_TYPE_I32: c_int = 7;
/// int64_t
pub const NW_TYPE_I64: c_int = 8;
/// IEEE's 16-bit float, which is summed in 32 bits.
pub const NW_TYPE_F16: c_int = 9;
/// bfloat16, likewise.
pub const NW_TYPE_BF16: c_int = 10;
/// float
pub const NW_TYPE_F32: c_int = 11;
/// double
pub const NW_TYPE_F64: c_int = 12;
/// float _Complex
pub const NW_TYPE_COMPLEX64: c_int = 13;
/// double _Complex
pub const NW_TYPE_COMPLEX128: c_int = 14;

/// A buffer of a collective. One that the rank does not use may be null.
#[derive(Debug)]
#[repr(C)]
pub struct nw_operand {
    /// Any memory; on a channel, any that its GPU can reach. A target is written to.
    pub buffer: *const c_void,
    /// Its bytes, from which all parts are cut.
    pub len: usize,
    /// Null for nw_options.layout, or as that. A channel needs it only during the call.
    pub layout: *const nw_layout,
    /// If it has a part for each rank, the bytes of each. With null they are equal.
    pub part_lens: *const usize,
    /// With those, the byte at which each starts. With null they follow each other.
    pub part_offsets: *const usize,
}

/// One rank's part in a collective. It and its lists of parts are read during the call. Zero is the
/// default of every field but `size` and `pattern`.
#[derive(Debug)]
#[repr(C)]
pub struct nw_collective {
    /// sizeof(nw_collective).
    pub size: u32,
    /// From NW_PATTERN_BARRIER to NW_PATTERN_EXCLUSIVE_SCAN.
    pub pattern: c_int,
    /// For a reduction, an NW_OP_*.
    pub op: c_int,
    /// An NW_TYPE_*. A reduction needs it. Otherwise the ranks that give one must agree.
    pub r#type: c_int,
    /// For a broadcast, a gather, a scatter or a reduce, a rank of the group.
    pub root: i64,
    /// What the rank gives. If it is all zero the call is in place: `target` is the one buffer, and
    /// the rank's own part stays where it is.
    pub source: nw_operand,
    /// What the rank gets.
    pub target: nw_operand,
}

impl nw_operand {
    fn is_zero(&self) -> bool {
        self.buffer.is_null() && self.len == 0 && self.part_lens.is_null()
    }

    /// # Safety
    /// Each of its lists is null, or has an entry for each rank.
    unsafe fn parts(&self, ranks: usize) -> Result<Option<Vec<Range<usize>>>> {
        if self.part_lens.is_null() && self.part_offsets.is_null() {
            return Ok(None);
        }
        // SAFETY: the caller's promise.
        let lens = unsafe { list(self.part_lens, ranks, "part_lens") }?;
        if self.part_offsets.is_null() {
            return Ok(Some(nearwire_groups::part_ranges::<u8>(lens)));
        }
        // SAFETY: the caller's promise.
        let offsets = unsafe { list(self.part_offsets, ranks, "part_offsets") }?.iter();
        Ok(Some(offsets.zip(lens).map(|(at, len)| *at..at.saturating_add(*len)).collect()))
    }
}

/// What a constant stands for. They count from one, so zero gives none.
#[inline]
fn named<T: Copy>(all: &[T], number: c_int, field: &str) -> Result<Option<T>> {
    let found = || all.get((number as usize).wrapping_sub(1)).copied();
    let unknown = || invalid(format!("the {field} {number} is none that this nearwire knows"));
    (number != 0).then(|| found().ok_or_else(unknown)).transpose()
}

impl nw_collective {
    /// One in place, with no operation, type or root.
    pub(crate) fn on(pattern: c_int, buffer: *const c_void, len: usize) -> Self {
        // SAFETY: zero is a value of every field.
        let zero: Self = unsafe { std::mem::zeroed() };
        let target = nw_operand { buffer, len, ..zero.target };
        Self { size: size_of::<Self>() as u32, pattern, target, ..zero }
    }

    /// # Safety
    /// `this` is null or as its fields describe, and the options are true of both its buffers.
    #[inline]
    pub(crate) unsafe fn read(
        this: *const Self,
        options: Options<'_>,
        ranks: usize,
    ) -> Result<Collective<'static>> {
        // SAFETY: the caller's promise.
        let this: &Self = given(unsafe { sized(this, "nw_collective") }?, "collective")?;
        let pattern = named(Pattern::ALL, this.pattern, "pattern")?
            .ok_or_else(|| invalid("nw_collective.pattern is not set"))?;
        // SAFETY: the caller's promise. The collective checks the ranges that this rank uses.
        let [source, target] = [&this.source, &this.target].map(|it| unsafe {
            let buffer = options.preferring(it.layout.as_ref()).unchecked_buffer(it.buffer, it.len);
            Result::Ok((buffer?, it.parts(ranks)?))
        });
        let ((source, mut source_parts), (target, mut parts)) = (source?, target?);
        let source = (!this.source.is_zero()).then_some(source);
        if source.is_some() && matches!(pattern, Pattern::Scatter | Pattern::ReduceScatter) {
            std::mem::swap(&mut parts, &mut source_parts);
        }
        let mut call = Collective::raw(pattern, source, target);
        if pattern.has_root() {
            let negative = |_| invalid(format!("there is no rank {} to be its root", this.root));
            call = call.root(usize::try_from(this.root).map_err(negative)?);
        }
        call = named(Op::ALL, this.op, "op")?.into_iter().fold(call, Collective::op);
        call = named(Type::ALL, this.r#type, "type")?.into_iter().fold(call, Collective::element);
        call = parts.into_iter().fold(call, Collective::parts);
        Ok(source_parts.into_iter().fold(call, Collective::source_parts))
    }
}
