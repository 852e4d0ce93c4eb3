//! What a collective is asked to do.
#![allow(unsafe_code, reason = "holds the borrows of the buffers whose bytes it names")]

use std::borrow::Cow;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use nearwire::{Buffer, BufferMut, Error, RawBuffer};

use super::Reduction;
use crate::protocol::element::named;
use crate::{Op, Type};

named! {
    /// Who gets what in a collective.
    Pattern {
        Barrier "barrier",
        Broadcast "broadcast",
        Gather "gather",
        Scatter "scatter",
        Allgather "allgather",
        Alltoall "alltoall",
        Reduce "reduce",
        Allreduce "allreduce",
        ReduceScatter "reduce-scatter",
        Scan "scan",
        ExclusiveScan "exclusive-scan",
    }
}

impl Pattern {
    /// Whether it needs an [`Op`].
    pub fn reduces(self) -> bool {
        self as u8 >= Self::Reduce as u8
    }

    /// Whether it needs a root.
    pub fn has_root(self) -> bool {
        matches!(self, Self::Broadcast | Self::Gather | Self::Scatter | Self::Reduce)
    }
}

/// The ranges of bytes that so many elements of type `T` take, one rank's after another's.
pub fn part_ranges<T>(counts: &[usize]) -> Vec<Range<usize>> {
    let next = |end: &mut usize, count: &usize| {
        let start = *end;
        *end = start.saturating_add(count.saturating_mul(size_of::<T>()));
        Some(start..*end)
    };
    counts.iter().scan(0, next).collect()
}

/// One rank's part in a collective, for [`Group::run`](crate::Group::run),
/// [`Group::start`](crate::Group::start) or [`Channel::enqueue`](crate::Channel::enqueue).
///
/// It works in place on one buffer, unless [`from`](Self::from) names a source. The buffer that has
/// a part for each rank is cut evenly, unless [`parts`](Self::parts) says otherwise. In place, that
/// is the one buffer, and a rank's own part stays where it is. A buffer that a rank does not use, such
/// as the target of a gather away from its root, may be empty.
///
/// ```
/// use nearwire_groups::{Collective, Groups, Op};
///
/// let mut endpoint = nearwire::Endpoint::join()?;
/// let group = endpoint.group()?;
/// let (own, mut all) = ([1.5_f32, 2.5], vec![0.0_f32; 2 * group.size()]);
/// group.run(&mut endpoint, Collective::allgather(&mut all).from(&own))?;
/// group.run(&mut endpoint, Collective::reduce(&mut all, 0, Op::Max))?;
/// assert_eq!(all[..2], own);
/// # Ok::<(), nearwire::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Collective<'a> {
    pub(crate) pattern: Pattern,
    pub(crate) root: usize,
    pub(crate) op: Option<Op>,
    pub(crate) element: Option<Type>,
    pub(crate) element_name: Option<Arc<str>>,
    pub(crate) source: Option<RawBuffer>,
    pub(crate) target: RawBuffer,
    pub(crate) parts: Option<Cow<'a, [Range<usize>]>>,
    pub(crate) source_parts: Option<Cow<'a, [Range<usize>]>>,
    pub(crate) refusal: Option<Error>,
    borrows: PhantomData<&'a mut [u8]>,
}

/// Defines the makers that take a buffer, and perhaps a reduction and a root.
macro_rules! makers {
    ($($(#[$doc:meta])* $name:ident $pattern:ident $(by $how:ident)? $(at $root:ident)?;)*) => {$(
        $(#[$doc])*
        #[inline]
        pub fn $name<B: BufferMut + ?Sized>(
            buffer: &'a mut B $(, $root: usize)? $(, $how: impl Reduction<B>)?
        ) -> Self {
            // SAFETY: the result holds the borrow.
            Self::raw(Pattern::$pattern, None, unsafe { buffer.raw_mut() })
                $(.by::<B>($how))? $(.root($root))?
        }
    )*};
}

impl<'a> Collective<'a> {
    /// Any of them, on buffers whose makers keep them. With no source it is in place.
    ///
    /// A source and a target that overlap are refused, except as in MPI's calls in place: they may
    /// start at one address, with one layout, unless it gathers or scatters, and then the smaller may be
    /// the rank's own part of the larger. An all-to-all must then have the same parts in both.
    #[inline]
    pub fn raw(pattern: Pattern, source: Option<RawBuffer>, target: RawBuffer) -> Self {
        let (root, op, element, element_name, parts, source_parts, refusal, borrows) =
            Default::default();
        Self {
            pattern,
            root,
            op,
            element,
            element_name,
            source,
            target,
            parts,
            source_parts,
            refusal,
            borrows,
        }
    }

    /// No rank goes on until all have come.
    #[inline]
    pub fn barrier() -> Self {
        // SAFETY: it has no bytes.
        Self::raw(Pattern::Barrier, None, unsafe { [0_u8; 0].raw() })
    }

    /// One that fails on every rank, for a front end that was given bad arguments. The error is
    /// [`InvalidInput`](nearwire::ErrorKind::InvalidInput), and the group stays as it was.
    pub fn invalid(why: &str) -> Self {
        Self { refusal: Some(crate::invalid(why)), ..Self::barrier() }
    }

    makers! {
        /// Every rank gets the root's bytes.
        broadcast Broadcast at root;
        /// The root gets each rank's bytes, in that rank's part.
        gather Gather at root;
        /// Each rank gets its part of the root's bytes.
        scatter Scatter at root;
        /// Every rank gets each rank's bytes, in that rank's part.
        allgather Allgather;
        /// Each rank gets its part of every rank's bytes, in the part for that rank.
        alltoall Alltoall;
        /// The root gets the reduction of all ranks' elements.
        reduce Reduce by how at root;
        /// Every rank gets that.
        allreduce Allreduce by how;
        /// Each rank gets its part of that.
        reduce_scatter ReduceScatter by how;
        /// Each rank gets the reduction over the ranks up to itself.
        scan Scan by how;
        /// The same without itself. The first rank's target is left as it is.
        exclusive_scan ExclusiveScan by how;
    }

    #[inline]
    fn by<B: ?Sized>(self, how: impl Reduction<B>) -> Self {
        let misfit = || {
            crate::invalid("min-location and max-location, and only those, take Located elements")
        };
        Self { refusal: how.misfits().then(misfit), ..self.op(how.op()).element(how.element()) }
    }

    /// Reads this rank's bytes from another buffer.
    #[inline]
    pub fn from<B: Buffer + ?Sized>(self, source: &'a B) -> Self {
        // SAFETY: the result holds the borrow, and never writes a source.
        Self { source: Some(unsafe { source.raw() }), ..self }
    }

    /// Gives each rank's range of bytes in the buffer that has a part for each. That is the target,
    /// but for a scatter or a reduce-scatter. Bytes between the ranges are left alone.
    pub fn parts(self, ranges: impl Into<Cow<'a, [Range<usize>]>>) -> Self {
        Self { parts: Some(ranges.into()), ..self }
    }

    /// The same for the source of an all-to-all.
    pub fn source_parts(self, ranges: impl Into<Cow<'a, [Range<usize>]>>) -> Self {
        Self { source_parts: Some(ranges.into()), ..self }
    }

    /// Its root, which is rank 0 at first.
    #[inline]
    pub fn root(self, root: usize) -> Self {
        Self { root, ..self }
    }

    /// Its reduction.
    #[inline]
    pub fn op(self, op: Op) -> Self {
        Self { op: Some(op), ..self }
    }

    /// The type of its elements. A reduction needs it. Otherwise the ranks that give one must agree.
    #[inline]
    pub fn element(self, element: Type) -> Self {
        Self { element: Some(element), ..self }
    }

    /// Names a type that no [`Type`] tells from all others, such as a structure or a date. On a group
    /// it counts as part of the type, by a hash of 19 bits. On a channel a hash of 8 bits replaces
    /// the type, except in a reduction, which compares the type and whether there is a name.
    #[inline]
    pub fn element_name(self, name: impl Into<Arc<str>>) -> Self {
        Self { element_name: Some(name.into()), ..self }
    }
}
