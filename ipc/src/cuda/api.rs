//! The part of `cuda.h` that is used. Handles, addresses and sizes are all 64 bits wide.

use std::ffi::{c_char, c_void};

use crate::driver::Opaque;
use crate::symbols::functions;

pub const POSIX_DESCRIPTOR: u32 = 1;
pub const READ_WRITE: u32 = 3;
pub const NON_BLOCKING: u32 = 1;
/// Portable and mapped, for registering and for allocating.
pub const PIN_FLAGS: u32 = 3;
pub const HOST: u32 = 1;
pub const DEVICE: u32 = 2;
pub const UNIFIED: u32 = 4;

/// `CUpointer_attribute`.
pub mod attribute {
    pub const CONTEXT: u32 = 1;
    pub const MEMORY_TYPE: u32 = 2;
    pub const SYNC_MEMOPS: u32 = 6;
    pub const BUFFER_ID: u32 = 7;
    pub const IS_MANAGED: u32 = 8;
    pub const ORDINAL: u32 = 9;
    pub const IS_LEGACY_CAPABLE: u32 = 10;
    pub const RANGE_START: u32 = 11;
    pub const RANGE_SIZE: u32 = 12;
    pub const HANDLE_TYPES: u32 = 14;
    pub const ACCESS_FLAGS: u32 = 16;
    pub const POOL: u32 = 17;
    pub const MAPPING_SIZE: u32 = 18;
    pub const MAPPING_START: u32 = 19;
}

/// `CUipcMemHandle`, which is passed by value.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct IpcHandle(pub Opaque);

/// `CUmemLocation`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Location {
    kind: u32,
    id: u32,
}

impl Location {
    pub fn gpu(ordinal: u32) -> Location {
        Location { kind: 1, id: ordinal }
    }
}

/// `CUmemAccessDesc`.
#[repr(C)]
#[derive(Debug)]
pub struct Access(pub Location, pub u32);

/// `CUmemPoolProps`. `CUmemAllocationProp` has the same start and is shorter.
#[repr(C)]
#[derive(Debug)]
pub struct Properties {
    allocation_type: u32,
    handle_types: u32,
    location: Location,
    zeros: [u64; 9],
}

impl Properties {
    pub fn new(ordinal: u32, handle_types: u32) -> Properties {
        Properties {
            allocation_type: 1,
            handle_types,
            location: Location::gpu(ordinal),
            zeros: [0; 9],
        }
    }

    /// Memory on the host's first NUMA node.
    pub fn on_host() -> Properties {
        Properties { location: Location { kind: 3, id: 0 }, ..Properties::new(0, 0) }
    }
}

/// One end of a `CUDA_MEMCPY2D`.
#[repr(C)]
#[derive(Debug, Default)]
pub struct Plane {
    pub origin: [u64; 2],
    pub memory_type: u32,
    pub host: u64,
    pub device: u64,
    pub array: u64,
    pub pitch: u64,
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
#[derive(Debug)]
pub struct Copy2d {
    pub from: Plane,
    pub to: Plane,
    pub width: u64,
    pub height: u64,
}

/// `CUmemcpyAttributes`.
#[repr(C)]
#[derive(Debug, Default)]
pub struct CopyAttributes {
    pub access_order: u32,
    pub hints: [Location; 2],
    pub flags: u32,
}

functions! {
    /// The functions of `libcuda`.
    Api {
        safe cuDriverGetVersion(version: &mut u32);
        safe cuDeviceGetCount(count: &mut u32);
        safe cuDeviceGetUuid | "cuDeviceGetUuid_v2" (uuid: &mut [u8; 16], device: u32);
        safe cuDeviceGetAttribute(value: &mut u32, attribute: u32, device: u32);
        safe cuDeviceCanAccessPeer(can: &mut u32, device: u32, peer: u32);
        safe cuDevicePrimaryCtxRetain(context: &mut u64, device: u32);
        safe cuCtxGetCurrent(context: &mut u64);
        safe cuCtxSetCurrent(context: u64);
        safe cuCtxGetId(context: u64, id: &mut u64);
        safe cuCtxGetApiVersion(context: u64, version: &mut u32);
        safe cuCtxGetFlags(flags: &mut u32);
        safe cuCtxSetFlags(flags: u32);
        safe cuCtxGetDevice(device: &mut u32);
        safe cuThreadExchangeStreamCaptureMode(mode: &mut u32);
        safe cuCtxEnablePeerAccess(peer: u64, flags: u32);
        raw cuPointerGetAttributes(count: u32, names: *const u32, values: *const *mut u64, address: u64);
        safe cuPointerSetAttribute(value: &u32, name: u32, address: u64);
        safe cuMemAlloc | "cuMemAlloc_v2" (address: &mut u64, len: u64);
        safe cuMemFree | "cuMemFree_v2" (address: u64);
        safe cuMemHostAlloc(address: &mut u64, len: u64, flags: u32);
        raw cuMemFreeHost(address: u64);
        raw cuMemHostRegister | "cuMemHostRegister_v2" (address: u64, len: u64, flags: u32);
        safe cuMemHostUnregister(address: u64);
        safe cuIpcGetMemHandle(handle: &mut IpcHandle, address: u64);
        safe cuIpcOpenMemHandle | "cuIpcOpenMemHandle_v2" (address: &mut u64, handle: IpcHandle, flags: u32);
        safe cuIpcCloseMemHandle(address: u64);
        safe cuMemRetainAllocationHandle(piece: &mut u64, address: u64);
        safe cuMemExportToShareableHandle(descriptor: &mut i32, piece: u64, kind: u32, flags: u64);
        safe cuMemImportFromShareableHandle(piece: &mut u64, descriptor: u64, kind: u32);
        safe cuMemRelease(piece: u64);
        safe cuMemAddressReserve(address: &mut u64, len: u64, align: u64, hint: u64, flags: u64);
        safe cuMemAddressFree(address: u64, len: u64);
        safe cuMemMap(address: u64, len: u64, offset: u64, piece: u64, flags: u64);
        safe cuMemUnmap(address: u64, len: u64);
        raw cuMemSetAccess(address: u64, len: u64, access: &Access, count: u64);
        safe cuMemPoolCreate(pool: &mut u64, properties: &Properties);
        safe cuMemPoolDestroy(pool: u64);
        safe cuDeviceGetMemPool(pool: &mut u64, device: u32);
        safe cuDeviceSetMemPool(device: u32, pool: u64);
        safe cuMemPoolGetAttribute(pool: u64, name: u32, value: &mut u64);
        safe cuMemPoolSetAttribute(pool: u64, name: u32, value: &u64);
        raw cuMemPoolSetAccess(pool: u64, access: &Access, count: u64);
        safe cuMemPoolExportToShareableHandle(descriptor: &mut i32, pool: u64, kind: u32, flags: u64);
        safe cuMemPoolImportFromShareableHandle(pool: &mut u64, descriptor: u64, kind: u32, flags: u64);
        safe cuMemPoolExportPointer(data: &mut Opaque, address: u64);
        safe cuMemPoolImportPointer(address: &mut u64, pool: u64, data: &mut Opaque);
        safe cuStreamCreate(stream: &mut u64, flags: u32);
        safe cuStreamDestroy | "cuStreamDestroy_v2" (stream: u64);
        safe cuStreamGetCtx(stream: u64, context: &mut u64);
        safe cuStreamIsCapturing(stream: u64, status: &mut u32);
        safe cuStreamGetCaptureInfo_v2(
            stream: u64, status: &mut u32, id: &mut u64, graph: &mut u64, nodes: Option<&mut u64>,
            count: Option<&mut u64>
        );
        safe cuStreamGetId(stream: u64, id: &mut u64);
        safe cuStreamWaitEvent(stream: u64, event: u64, flags: u32);
        safe cuStreamQuery(stream: u64);
        safe cuStreamSynchronize(stream: u64);
        safe cuEventCreate(event: &mut u64, flags: u32);
        safe cuEventDestroy | "cuEventDestroy_v2" (event: u64);
        safe cuEventRecord(event: u64, stream: u64);
        safe cuEventQuery(event: u64);
        safe cuMemHostGetDevicePointer_v2(on_device: &mut u64, address: u64, flags: u32);
        raw cuStreamWriteValue32_v2(stream: u64, address: u64, value: u32, flags: u32);
        raw cuStreamWaitValue32_v2(stream: u64, address: u64, value: u32, flags: u32);
        raw cuMemcpyAsync(to: u64, from: u64, len: u64, stream: u64);
        raw cuMemcpyHtoDAsync | "cuMemcpyHtoDAsync_v2" (to: u64, from: u64, len: u64, stream: u64);
        raw cuMemcpyDtoHAsync | "cuMemcpyDtoHAsync_v2" (to: u64, from: u64, len: u64, stream: u64);
        raw cuMemcpyDtoDAsync | "cuMemcpyDtoDAsync_v2" (to: u64, from: u64, len: u64, stream: u64);
        raw cuMemcpy2DAsync | "cuMemcpy2DAsync_v2" (copy: &Copy2d, stream: u64);
        raw cuMemcpyBatchAsync(
            to: *const u64, from: *const u64, lens: *const u64, count: u64,
            attributes: &CopyAttributes, firsts: &u64, groups: u64, failed: &mut u64, stream: u64
        );
        raw cuMemcpyBatchAsync_v2(
            to: *const u64, from: *const u64, lens: *const u64, count: u64,
            attributes: &CopyAttributes, firsts: &u64, groups: u64, stream: u64
        );
        safe cuGraphCreate(graph: &mut u64, flags: u32);
        raw cuGraphDebugDotPrint(graph: u64, path: *const c_char, flags: u32);
        safe cuGraphDestroy(graph: u64);
        raw cuUserObjectCreate(
            object: &mut u64, data: *mut c_void, destroy: unsafe extern "C" fn(*mut c_void),
            references: u32, flags: u32
        );
        safe cuUserObjectRelease(object: u64, references: u32);
        safe cuGraphRetainUserObject(graph: u64, object: u64, references: u32, flags: u32);
        raw cuModuleLoadData(module: &mut u64, text: *const c_char);
        raw cuModuleGetFunction(function: &mut u64, module: u64, name: *const c_char);
        safe cuModuleUnload(module: u64);
        raw cuLaunchKernel(
            function: u64, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32,
            block_z: u32, shared: u32, stream: u64, arguments: *const *const c_void, extra: u64
        );
    }
}

impl Api {
    /// Asks for several attributes of an address in one call. Unknown addresses give zeros.
    #[inline]
    pub fn attributes<const N: usize>(
        &self,
        names: &[u32; N],
        address: u64,
    ) -> Result<[u64; N], crate::symbols::Failure> {
        let mut values = [0u64; N];
        let first = values.as_mut_ptr();
        let slots: [_; N] = std::array::from_fn(|at| first.wrapping_add(at));
        // SAFETY: there are N names and N slots, and no attribute of ours is wider than a slot.
        // Narrower ones fill the low end, as every CUDA platform is little-endian.
        unsafe { self.cuPointerGetAttributes(N as u32, names.as_ptr(), slots.as_ptr(), address) }?;
        Ok(values)
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use cudarc::driver::sys;

    use super::*;

    #[test]
    fn layouts_match_the_generated_bindings() {
        assert_eq!(size_of::<Copy2d>(), size_of::<sys::CUDA_MEMCPY2D>());
        assert_eq!(offset_of!(Copy2d, from.host), offset_of!(sys::CUDA_MEMCPY2D, srcHost));
        assert_eq!(offset_of!(Copy2d, to.device), offset_of!(sys::CUDA_MEMCPY2D, dstDevice));
        assert_eq!(offset_of!(Copy2d, to.pitch), offset_of!(sys::CUDA_MEMCPY2D, dstPitch));
        assert_eq!(size_of::<Properties>(), size_of::<sys::CUmemPoolProps>());
        assert_eq!(
            offset_of!(Properties, location),
            offset_of!(sys::CUmemAllocationProp, location)
        );
        assert_eq!(size_of::<Access>(), size_of::<sys::CUmemAccessDesc>());
        assert_eq!(size_of::<IpcHandle>(), size_of::<sys::CUipcMemHandle>());
    }
}
