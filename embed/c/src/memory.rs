//! Memory of the kinds that take the best rungs.

use std::ffi::{c_int, c_void};
use std::fmt::Debug;
use std::mem::MaybeUninit;

use nearwire::HostBuffer;

use crate::config::close;
use crate::endpoint::{done, nw_endpoint};
use crate::error::{NW_OK, Out, Result, given};
use crate::link::nw_link;

/// Owns memory that the library has allocated. It may outlive its endpoint or link.
#[derive(Debug)]
pub struct nw_memory {
    _buffer: Box<dyn Debug + Send>,
}

impl nw_memory {
    pub(crate) fn own(buffer: impl Debug + Send + 'static) -> *mut Self {
        Box::into_raw(Box::new(Self { _buffer: Box::new(buffer) }))
    }
}

/// `allocate` gives the first byte and the owner.
fn allocate<B: Debug + Send + 'static>(
    (start, memory): (Out<*mut c_void>, Out<*mut nw_memory>),
    allocate: impl FnOnce() -> nearwire::Result<(*mut c_void, B)>,
) -> Result {
    let start = given(start, "start")?.write(std::ptr::null_mut());
    let memory = given(memory, "memory")?.write(std::ptr::null_mut());
    let (first, buffer) = allocate()?;
    (*start, *memory) = (first, nw_memory::own(buffer));
    Ok(NW_OK)
}

fn with_start(mut buffer: HostBuffer) -> (*mut c_void, HostBuffer) {
    (buffer.as_mut_ptr().cast(), buffer)
}

/// Allocates zeroed host memory in the shared heap, in whole pages. A long message from or into
/// any part of it takes one copy, on any endpoint or link of the process. Allocating is slow, so
/// keep it for many messages. A forked child can read it, and its own writes stay with it. In a page
/// that it has not written it sees what its parent writes or frees later.
#[unsafe(no_mangle)]
pub extern "C" fn nw_alloc(
    endpoint: Option<&mut nw_endpoint>,
    len: usize,
    start: Option<&mut MaybeUninit<*mut c_void>>,
    memory: Option<&mut MaybeUninit<*mut nw_memory>>,
) -> c_int {
    nw_endpoint::call(endpoint, |endpoint, _| {
        allocate((start, memory), || endpoint.alloc(len).map(with_start))
    })
}

/// As nw_alloc().
#[unsafe(no_mangle)]
pub extern "C" fn nw_link_alloc(
    link: Option<&mut nw_link>,
    len: usize,
    start: Option<&mut MaybeUninit<*mut c_void>>,
    memory: Option<&mut MaybeUninit<*mut nw_memory>>,
) -> c_int {
    nw_link::call(link, |state| allocate((start, memory), || state.link.alloc(len).map(with_start)))
}

/// Allocates memory on the GPU with this ordinal, of the kind that takes the best rung. The
/// application must have initialised its driver.
#[unsafe(no_mangle)]
pub extern "C" fn nw_alloc_device(
    endpoint: Option<&mut nw_endpoint>,
    gpu: u32,
    len: usize,
    start: Option<&mut MaybeUninit<*mut c_void>>,
    memory: Option<&mut MaybeUninit<*mut nw_memory>>,
) -> c_int {
    nw_endpoint::call(endpoint, |endpoint, _| {
        allocate((start, memory), || endpoint.alloc_device(gpu, len).map(|it| (it.as_ptr(), it)))
    })
}

/// Frees memory that no operation is using. Any thread may call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_free(memory: *mut nw_memory) -> c_int {
    // SAFETY: C's promise.
    unsafe { close(memory, "memory") }
}

/// Makes what cudaMallocAsync() allocates on this GPU from now on exportable, so that it goes by
/// NW_RUNG_GPU_IPC. It replaces the device's current pool, for the whole process.
#[unsafe(no_mangle)]
pub extern "C" fn nw_make_pool_exportable(endpoint: Option<&mut nw_endpoint>, gpu: u32) -> c_int {
    nw_endpoint::call(endpoint, |endpoint, _| done(endpoint.make_pool_exportable(gpu)))
}

/// Has peers close, at once, what they keep open of the GPU allocation at `start`, which may be
/// null, and of those that have been freed. Without this they do so shortly after each free.
#[unsafe(no_mangle)]
pub extern "C" fn nw_release_device(
    endpoint: Option<&mut nw_endpoint>,
    start: *const c_void,
) -> c_int {
    nw_endpoint::call(endpoint, |endpoint, _| done(endpoint.release_device(start)))
}
