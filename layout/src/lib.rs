//! Where the bytes of a message lie in a buffer.
//!
//! A [`Layout`] describes that, and a [`Cursor`] is a place in one. [`blocks`] cuts a copy between
//! any two cursors into regular parts, which the CPU, the kernel and GPUs all copy by. Nothing here
//! touches a buffer.
//!
//! ```
//! use nearwire_layout::Layout;
//!
//! // A column of a matrix of 3 by 4 values.
//! let column = Layout::of::<f64>(1, &[3], &[4])?;
//! assert_eq!((column.len(), column.bounds()), (24, 8..80));
//! # Ok::<(), nearwire_layout::LayoutError>(())
//! ```

mod blocks;
mod cursor;
mod layout;
mod overlap;
mod sharing;
mod wire;

pub use blocks::{Block, Repeat, blocks};
pub use cursor::{Cursor, End, LayoutRef};
pub use layout::{Axis, Form, Layout, LayoutError, Piece, Shape};
pub use sharing::{coincide, intersect};
