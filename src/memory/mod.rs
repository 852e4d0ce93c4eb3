//! Callers' buffers. Only this module turns their addresses into slices or pointers.

mod buffer;
mod device;
mod heap;
mod region;

pub use buffer::{Buffer, BufferMut, OwnedBuffer, Parts, RawBuffer};
pub use device::DeviceBuffer;
pub use heap::HostBuffer;

pub(crate) use buffer::{Stated, source, target};
pub(crate) use region::{FenceId, Region, Span, copy, copy_of};
