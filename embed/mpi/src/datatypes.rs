//! Datatypes, each decoded once.
#![allow(unsafe_code, reason = "is told when a datatype is freed")]

use std::sync::{LazyLock, Mutex, OnceLock};

use nearwire::Layout;
use nearwire_groups::Type;

use crate::abi::{Abi, Class, SUCCESS};
use crate::handles::{Handles, never_copy};
use crate::layer::Layer;
use crate::lock;
use crate::shape::Shape;
use crate::symbols::{ask, find, mpi};

static DATATYPES: Handles<Datatype> = Handles::new();

#[derive(Debug)]
pub struct Datatype {
    handle: usize,
    abi: &'static Abi,
    pub size: usize,
    pub extent: isize,
    /// The offset of its lowest byte.
    pub low: isize,
    /// Whether any number of it is one run from the buffer's address on.
    pub is_dense: bool,
    pub element: Option<(Class, Type)>,
    shape: OnceLock<Option<Shape>>,
    /// The latest count that it was used with, and the layout of so many.
    latest: Mutex<Option<(usize, (isize, Layout))>>,
}

extern "C" fn forget(_: usize, _: i32, handle: usize, _: usize) -> i32 {
    // SAFETY: the MPI is freeing it.
    unsafe { DATATYPES.remove(handle) };
    SUCCESS
}

impl Datatype {
    /// `None` for a handle that the MPI will refuse.
    #[inline(always)]
    pub fn get(layer: &Layer, handle: usize) -> Option<&'static Self> {
        DATATYPES.get(handle, || Self::describe(layer, handle), Self::watch)
    }

    fn describe(layer: &Layer, handle: usize) -> Option<Self> {
        let abi = layer.abi;
        // A send to nobody tells whether it is committed, and calls no handler of the application's.
        if !abi.is_like(handle, abi.datatype_null)
            || mpi!(Send(&raw const handle, 1, handle, abi.proc_null, 0, layer.quiet)) != SUCCESS
        {
            return None;
        }
        let (size, extent, (low, span)) =
            (size_of_type(handle), extent_of(handle), bounds_of(handle));
        let is_named = Envelope::of(abi, handle).combiner == NAMED;
        let mut it = Self {
            handle,
            abi,
            size,
            extent,
            low,
            is_dense: false,
            element: is_named.then(|| abi.element(handle, size)).flatten(),
            shape: OnceLock::new(),
            latest: Mutex::new(None),
        };
        it.is_dense = size == 0
            || (low, span, extent) == (0, size as isize, size as isize)
                && it.shape().is_some_and(|shape| shape.as_run().is_some());
        Some(it)
    }

    fn watch(&self) {
        static KEY: LazyLock<i32> = LazyLock::new(|| {
            let mut key = 0;
            mpi!(Type_create_keyval(never_copy as *const (), forget as *const (), &raw mut key, 0));
            key
        });
        if !Envelope::of(self.abi, self.handle).is_predefined() {
            mpi!(Type_set_attr(self.handle, *KEY, self.handle));
        }
    }

    fn shape(&self) -> Option<&Shape> {
        self.shape.get_or_init(|| decode(self.abi, self.handle)).as_ref()
    }

    /// `None` if it has too many pieces.
    pub fn times(&self, count: usize) -> Option<Shape> {
        Some(self.shape()?.clone().repeat(count, self.extent))
    }

    pub fn layout(&self, count: usize) -> Option<(isize, Layout)> {
        if let Some((_, known)) = lock(&self.latest).as_ref().filter(|it| it.0 == count) {
            return Some(known.clone());
        }
        let made = self.times(count)?.into_layout()?;
        *lock(&self.latest) = Some((count, made.clone()));
        Some(made)
    }
}

fn size_of_type(handle: usize) -> usize {
    ask!(Type_size_x(handle) -> usize)
}

fn extent_of(handle: usize) -> isize {
    let mut lower_bound = 0_isize;
    ask!(Type_get_extent_x(handle, &raw mut lower_bound) -> isize)
}

fn bounds_of(handle: usize) -> (isize, isize) {
    let mut low = 0_isize;
    let span = ask!(Type_get_true_extent_x(handle, &raw mut low) -> isize);
    (low, span)
}

// The combiners, which both interfaces have in this order.
const NAMED: i32 = 0;
const DUP: i32 = 1;
const CONTIGUOUS: i32 = 2;
const VECTOR: i32 = 3;
const HVECTOR_INTEGER: i32 = 4;
const HVECTOR: i32 = 5;
const INDEXED: i32 = 6;
const STRUCT: i32 = 11;
const INDEXED_BLOCK: i32 = 9;
const SUBARRAY: i32 = 12;
const DARRAY: i32 = 13;
const RESIZED: i32 = 17;
const HINDEXED_BLOCK: i32 = 18;

struct Envelope {
    combiner: i32,
    /// Of its ints, addresses, large counts and datatypes.
    lens: [usize; 4],
}

/// Only the wide functions take a type that a wide constructor has made.
static HAS_WIDE: LazyLock<bool> = LazyLock::new(|| find("PMPI_Type_get_envelope_c") != 0);

impl Envelope {
    fn of(abi: &Abi, handle: usize) -> Self {
        let mut lens = [0_usize; 4];
        let [ints, addresses, counts, types] = lens.each_mut().map(std::ptr::from_mut);
        let combiner = match *HAS_WIDE {
            true => ask!(Type_get_envelope_c(handle, ints, addresses, counts, types) -> i32),
            false => ask!(Type_get_envelope(handle, ints, addresses, types) -> i32),
        };
        Self { combiner: combiner - abi.first_combiner, lens }
    }

    /// Fortran's parameterised types are too, and pairs.
    fn is_predefined(&self) -> bool {
        !matches!(self.combiner, DUP..=DARRAY | RESIZED | HINDEXED_BLOCK)
    }

    /// The numbers that its constructor was given, in their order, and the datatypes.
    fn contents(&self, abi: &Abi, handle: usize) -> (Vec<i64>, Vec<usize>) {
        let [a, b, c, d] = self.lens;
        let (mut ints, mut addresses) = (vec![0_i32; a], vec![0_i64; b]);
        let (mut counts, mut halves) = (vec![0_i64; c], vec![0_u32; 2 * d]);
        let (i, j, types) = (ints.as_mut_ptr(), addresses.as_mut_ptr(), halves.as_mut_ptr());
        match *HAS_WIDE {
            true => mpi!(Type_get_contents_c(handle, a, b, c, d, i, j, counts.as_mut_ptr(), types)),
            false => mpi!(Type_get_contents(handle, a, b, d, i, j, types)),
        };
        let mut numbers: Vec<_> = ints.into_iter().map(i64::from).chain(addresses).collect();
        let counts_at = match self.combiner {
            SUBARRAY => 1,
            DARRAY => 3,
            _ => numbers.len(),
        };
        numbers.splice(counts_at..counts_at, counts);
        let join = |halves: &[u32]| halves.iter().rev().fold(0, |all, it| all << 32 | *it as usize);
        let width = if abi.handle_mask == usize::MAX { 2 } else { 1 };
        (numbers, halves.chunks(width).take(d).map(join).collect())
    }
}

fn decode(abi: &Abi, handle: usize) -> Option<Shape> {
    let (envelope, size) = (Envelope::of(abi, handle), size_of_type(handle));
    if envelope.is_predefined() || size == 0 {
        // Only a pair can have a gap, which lies before its int.
        let (span, index) = (bounds_of(handle).1, size.min(size_of::<i32>()));
        let parts = [Shape::run(0, size - index), Shape::run(span - index as isize, index)];
        return Shape::join(parts.map(Some));
    }
    let (numbers, types) = envelope.contents(abi, handle);
    let take = |mut inner: usize| {
        let decoded = decode(abi, inner).map(|shape| (shape, extent_of(inner)));
        if !Envelope::of(abi, inner).is_predefined() {
            mpi!(Type_free(&raw mut inner));
        }
        decoded
    };
    // All are freed, even if one cannot be decoded.
    let inners: Vec<_> = types.into_iter().map(take).collect();
    construct(abi, envelope.combiner, &numbers, &inners.into_iter().collect::<Option<Vec<_>>>()?)
}

/// Does what a constructor does, given the shapes and extents of its datatypes.
fn construct(
    abi: &Abi,
    combiner: i32,
    numbers: &[i64],
    inners: &[(Shape, isize)],
) -> Option<Shape> {
    let (inner, extent) = inners.first()?;
    let (count, offset) = (|at: usize| numbers[at] as usize, |at: usize| numbers[at] as isize);
    let block = |len| inner.clone().repeat(len, *extent);
    let unit = if matches!(combiner, VECTOR | INDEXED | INDEXED_BLOCK) { *extent } else { 1 };
    match combiner {
        DUP | RESIZED => Some(inner.clone()),
        CONTIGUOUS => Some(block(count(0))),
        VECTOR | HVECTOR_INTEGER | HVECTOR => {
            Some(block(count(1)).repeat(count(0), offset(2) * unit))
        }
        INDEXED_BLOCK | HINDEXED_BLOCK => {
            Shape::join((0..count(0)).map(|at| Some(block(count(1)).shift(offset(2 + at) * unit))))
        }
        INDEXED..=STRUCT => Shape::join((0..count(0)).map(|at| {
            let (inner, extent) = inners.get(at).unwrap_or(&inners[0]);
            Some(
                inner
                    .clone()
                    .repeat(count(1 + at), *extent)
                    .shift(offset(1 + count(0) + at) * unit),
            )
        })),
        SUBARRAY => {
            let [sizes, lens, starts] = arrays(&numbers[1..], count(0));
            array(abi, numbers, inners, sizes, |axis| vec![(starts[axis], lens[axis])])
        }
        DARRAY => {
            let [sizes, ways, lens, ranks] = arrays(&numbers[3..], count(2));
            array(abi, numbers, inners, sizes, |axis| {
                let (size, all) = (sizes[axis], ranks[axis]);
                let own = numbers[1] / ranks[axis + 1..].iter().product::<i64>() % all;
                let len = match (ways[axis], lens[axis] == abi.default_darg) {
                    (way, _) if way == abi.distribute_none => return vec![(0, size)],
                    (way, true) if way == abi.distribute_block => (size + all - 1) / all,
                    (_, true) => 1,
                    (_, false) => lens[axis],
                };
                let starts = (own * len..size).step_by((all * len).max(1) as usize);
                starts.map(|start| (start, len.min(size - start))).collect()
            })
        }
        _ => None,
    }
}

fn arrays<const N: usize>(numbers: &[i64], len: usize) -> [&[i64]; N] {
    std::array::from_fn(|index| &numbers[index * len..][..len])
}

/// The part of an array that has these starts and lengths along each axis. The last number is its order.
fn array(
    abi: &Abi,
    numbers: &[i64],
    inners: &[(Shape, isize)],
    sizes: &[i64],
    blocks: impl Fn(usize) -> Vec<(i64, i64)>,
) -> Option<Shape> {
    let (mut shape, mut stride) = inners[0].clone();
    for step in 0..sizes.len() {
        let axis = if numbers.last() == Some(&abi.order_c) { sizes.len() - 1 - step } else { step };
        let block = |(start, len)| {
            Some(shape.clone().repeat(len as usize, stride).shift(start as isize * stride))
        };
        shape = Shape::join(blocks(axis).into_iter().map(block))?;
        stride *= sizes[axis] as isize;
    }
    Some(shape)
}
