//! ndarray's arrays and views as buffers.
#![allow(unsafe_code, reason = "implements the buffer traits")]

use ndarray::{Array, ArrayBase, ArrayViewMut, Data, Dimension};

use crate::{Buffer, BufferMut, Layout, OwnedBuffer, Pod, RawBuffer, Result};

/// An array or a view of ndarray's, with any strides. Its message is its elements in C order.
///
/// ```
/// use ndarray::{Array2, s};
/// use nearwire::{ArrayBuffer, Endpoint, from, to};
///
/// let mut endpoint = Endpoint::open()?;
/// let mut grid = Array2::from_shape_fn((3, 4), |(row, column)| (10 * row + column) as f32);
/// let (edge, halo) = grid.multi_slice_mut((s![..;-1, 1], s![.., 3]));
/// let (edge, mut halo) = (ArrayBuffer::new(edge)?, ArrayBuffer::new(halo)?);
/// endpoint.scope(|scope| {
///     scope.irecv(&mut halo, from(0));
///     scope.isend(&edge, to(0));
///     Ok(())
/// })?;
/// assert_eq!(grid.column(3).to_vec(), [21.0, 11.0, 1.0]);
/// # Ok::<(), nearwire::Error>(())
/// ```
#[derive(Debug)]
pub struct ArrayBuffer<A> {
    array: A,
    layout: Layout,
}

impl<T: Pod, S: Data<Elem = T>, D: Dimension> ArrayBuffer<ArrayBase<S, D>> {
    /// Fails if the array has too many [dimensions](Layout::MAX_DIMENSIONS).
    pub fn new(array: ArrayBase<S, D>) -> Result<Self> {
        Ok(Self { layout: Layout::of::<T>(0, array.shape(), array.strides())?, array })
    }
}

impl<A> ArrayBuffer<A> {
    /// The array.
    pub fn get_ref(&self) -> &A {
        &self.array
    }

    /// The same, to keep.
    pub fn into_inner(self) -> A {
        self.array
    }

    /// # Safety
    /// `first` must be the array's first element.
    unsafe fn at<T>(&self, first: *const T) -> RawBuffer {
        // SAFETY: the layout is that of the array, which is host memory, and is kept beside it.
        RawBuffer {
            contained: true,
            ..unsafe { RawBuffer::with_layout(first.cast(), &self.layout).host() }
        }
    }
}

// SAFETY: an array's elements stay allocated and unchanged while it is borrowed.
unsafe impl<T: Pod, S: Data<Elem = T>, D: Dimension> Buffer for ArrayBuffer<ArrayBase<S, D>> {
    unsafe fn raw(&self) -> RawBuffer {
        // SAFETY: that is its first element.
        unsafe { self.at(self.array.as_ptr()) }
    }
}

/// A shared array is left out, since writing to it may change its strides.
macro_rules! writable {
    ($($type:ty),*) => {$(
        // SAFETY: the mutable borrow is the only way to its elements, which accept any bytes.
        unsafe impl<T: Pod, D: Dimension> BufferMut for ArrayBuffer<$type> {
            unsafe fn raw_mut(&mut self) -> RawBuffer {
                let first = self.array.as_mut_ptr();
                // SAFETY: that is its first element.
                unsafe { self.at(first) }
            }
        }
    )*};
}
writable!(Array<T, D>, ArrayViewMut<'_, T, D>);

// SAFETY: the elements and the layout's description are on the heap.
unsafe impl<T: Pod + Send, D: Dimension + 'static> OwnedBuffer for ArrayBuffer<Array<T, D>> {}
