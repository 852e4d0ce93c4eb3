//! Reductions on the CPU, with the widest vectors that it has.
#![allow(unsafe_code, reason = "reads and writes raw addresses, some of them shared")]

use crate::protocol::element::{Number, Op, Type, Vector, Visitor, reduce, visit};

/// Reduces so many whole vectors of the terms at these addresses, into the first address.
type Kernel = unsafe fn(u64, &[u64], usize);

/// # Safety
/// All must have so many vectors. The result may lie on a term, or below it.
#[inline(always)]
unsafe fn kernel<N: Number, const LANES: usize, const OP: usize>(
    to: u64,
    terms: &[u64],
    vectors: usize,
) {
    /// Enough for a few of the widest registers.
    const BATCH: usize = 16;
    #[inline(always)]
    unsafe fn step<N: Number, const LANES: usize, const K: usize>(
        op: Op,
        to: u64,
        terms: &[u64],
        at: usize,
    ) {
        let place = |start: u64| (start as *mut Vector).wrapping_add(at).cast::<[Vector; K]>();
        // SAFETY: the caller's promise. All of a step's loads come before its store.
        unsafe {
            let load = |term: u32| place(*terms.get_unchecked(term as usize)).read_unaligned();
            place(to).write_unaligned(reduce::<N, LANES, K>(op, terms.len() as u32, load));
        }
    }
    let (op, batches) = (const { Op::ALL[OP] }, vectors / BATCH);
    // SAFETY: the caller's promise.
    unsafe {
        for batch in 0..batches {
            step::<N, LANES, BATCH>(op, to, terms, batch * BATCH);
        }
        for at in batches * BATCH..vectors {
            step::<N, LANES, 1>(op, to, terms, at);
        }
    }
}

/// # Safety
/// As for [`kernel`], on a processor with AVX2.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn with_avx2<N: Number, const LANES: usize, const OP: usize>(
    to: u64,
    terms: &[u64],
    vectors: usize,
) {
    // SAFETY: the caller's promise.
    unsafe { kernel::<N, LANES, OP>(to, terms, vectors) }
}

struct Choose;

impl Visitor for Choose {
    type Output = Kernel;

    #[inline(always)]
    fn visit<N: Number, const LANES: usize, const OP: usize>(self) -> Kernel {
        #[cfg(target_arch = "x86_64")]
        if std::arch::is_x86_feature_detected!("avx2") {
            return with_avx2::<N, LANES, OP>;
        }
        kernel::<N, LANES, OP>
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Reducer(Kernel);

impl Reducer {
    /// The operation must apply to the type.
    #[inline]
    pub fn new((op, element): (Op, Type)) -> Self {
        Self(visit(op as u64, op.simplest(element) as u64, Choose).expect("it has been checked"))
    }

    /// Reduces `len` bytes of whole elements. It uses up `terms`.
    ///
    /// # Safety
    /// There must be a term. Each must have `len` bytes and, but for the one numbered `own`, room up to
    /// a multiple of 16. The result may lie on a term, or below it.
    #[inline]
    pub unsafe fn run(self, to: u64, terms: &mut [u64], own: usize, len: usize) {
        let (whole, rest) = (len / 16 * 16, len % 16);
        // SAFETY: the caller's promise, and the last bytes pass through a whole vector.
        unsafe {
            if whole > 0 {
                self.0(to, terms, len / 16);
            }
            if rest > 0 {
                let mut last = Vector::default();
                let last = (&raw mut last).cast::<u8>();
                terms.iter_mut().for_each(|term| *term += whole as u64);
                if let Some(own) = terms.get_mut(own) {
                    nearwire_shm::copy(std::mem::replace(own, last as u64) as _, last, rest);
                }
                self.0(last as u64, terms, 1);
                nearwire_shm::copy(last, (to + whole as u64) as _, rest);
            }
        }
    }
}
