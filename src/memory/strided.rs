//! A safe view of some of a buffer's bytes.
#![allow(unsafe_code, reason = "implements the buffer traits")]

use super::{source, target};
use crate::{Buffer, BufferMut, Error, Layout, OwnedBuffer, RawBuffer, Result};

/// The bytes that a [`Layout`] picks out of a buffer, which is borrowed or owned.
///
/// ```
/// use nearwire::{Endpoint, Layout, Strided, from, to};
///
/// let mut endpoint = Endpoint::open()?;
/// let mut grid = [[1.0, 2.0, 0.0], [3.0, 4.0, 0.0]];
/// let column = |index| Layout::of::<f64>(index, &[2], &[3]);
/// endpoint.send(&Strided::new(&grid, column(0)?)?, to(0))?;
/// endpoint.recv(&mut Strided::new(&mut grid, column(2)?)?, from(0))?;
/// assert_eq!(grid, [[1.0, 2.0, 1.0], [3.0, 4.0, 3.0]]);
/// # Ok::<(), nearwire::Error>(())
/// ```
#[derive(Debug)]
pub struct Strided<B> {
    buffer: B,
    layout: Layout,
}

impl<B: Buffer> Strided<B> {
    /// Fails if the layout leaves the buffer, or if that has a layout itself.
    pub fn new(buffer: B, layout: Layout) -> Result<Self> {
        let (whole, bounds) = (source(&buffer), layout.bounds());
        if !whole.is_contiguous() {
            return Err(Error::invalid("this buffer has a layout already"));
        }
        if !holds(&whole, &layout) {
            let len = whole.len();
            let text =
                format!("the layout leaves its buffer: it lies in the bytes {bounds:?} of {len}");
            return Err(Error::invalid(text));
        }
        Ok(Self { buffer, layout })
    }

    /// The whole buffer.
    pub fn get_ref(&self) -> &B {
        &self.buffer
    }

    /// The same, to keep.
    pub fn into_inner(self) -> B {
        self.buffer
    }

    /// It is empty if the buffer has shrunk, as a heap buffer does in a forked child.
    #[inline]
    fn within(&self, whole: RawBuffer) -> RawBuffer {
        if !whole.is_contiguous() || !holds(&whole, &self.layout) {
            return RawBuffer { len: 0, layout: None, ..whole };
        }
        // SAFETY: the bytes lie within the buffer, and the layout is kept beside that.
        let RawBuffer { address, len, layout, .. } =
            unsafe { RawBuffer::with_layout(whole.as_ptr(), &self.layout) };
        RawBuffer { address, len, layout, ..whole }
    }
}

#[inline]
fn holds(whole: &RawBuffer, layout: &Layout) -> bool {
    let bounds = layout.bounds();
    bounds.start >= 0 && bounds.end as usize <= whole.len()
}

// SAFETY: it names some of the bytes of a buffer that it holds, and holds their layout.
unsafe impl<B: Buffer> Buffer for Strided<B> {
    #[inline]
    unsafe fn raw(&self) -> RawBuffer {
        self.within(source(&self.buffer))
    }
}

// SAFETY: as above.
unsafe impl<B: BufferMut> BufferMut for Strided<B> {
    #[inline]
    unsafe fn raw_mut(&mut self) -> RawBuffer {
        let whole = target(&mut self.buffer);
        self.within(whole)
    }
}

// SAFETY: as above, and a layout's description stays in place when it moves.
unsafe impl<B: OwnedBuffer> OwnedBuffer for Strided<B> {}
