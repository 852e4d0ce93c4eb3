//! Callers' buffers. Only this module turns their addresses into slices or pointers.

#[cfg(feature = "ndarray")]
mod array;
mod buffer;
mod device;
mod heap;
pub(crate) mod pack;
mod raw;
mod region;
mod strided;

#[cfg(feature = "ndarray")]
pub use array::ArrayBuffer;
pub use buffer::{Buffer, BufferMut, OwnedBuffer, Parts};
pub use device::DeviceBuffer;
pub use heap::HostBuffer;
pub use raw::RawBuffer;
pub use strided::Strided;

pub(crate) use buffer::{source, target};
pub(crate) use pack::copy;
pub(crate) use raw::Stated;
pub(crate) use region::{FenceId, HostBytes, Region, Span, Target, copy_of};
