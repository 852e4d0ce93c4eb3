//! The part of `hip_runtime_api.h` that is used.

use super::layout::{IpcHandle, PointerAttributes};
use crate::symbols::functions;

functions! {
    /// The functions of `libamdhip64`.
    Api {
        safe hipRuntimeGetVersion(version: &mut u32);
        safe hipPeekAtLastError();
        safe hipGetLastError();
        safe hipGetDeviceCount(count: &mut u32);
        safe hipGetDevice(device: &mut u32);
        safe hipSetDevice(device: u32);
        safe hipDeviceGetUuid(uuid: &mut [u8; 16], device: u32);
        raw hipDeviceGetPCIBusId(text: *mut u8, len: u32, device: u32);
        safe hipDeviceCanAccessPeer(can: &mut u32, device: u32, peer: u32);
        safe hipDeviceEnablePeerAccess(peer: u32, flags: u32);
        safe hipPointerGetAttributes(attributes: &mut PointerAttributes, address: u64);
        safe hipPointerGetAttribute(value: &mut u64, name: u32, address: u64);
        safe hipMemGetAddressRange(start: &mut u64, len: &mut u64, address: u64);
        safe hipMalloc(address: &mut u64, len: u64);
        safe hipFree(address: u64);
        raw hipHostRegister(address: u64, len: u64, flags: u32);
        safe hipHostUnregister(address: u64);
        safe hipIpcGetMemHandle(handle: &mut IpcHandle, address: u64);
        safe hipIpcOpenMemHandle(address: &mut u64, handle: IpcHandle, flags: u32);
        safe hipIpcCloseMemHandle(address: u64);
        safe hipStreamCreateWithFlags(stream: &mut u64, flags: u32);
        safe hipStreamDestroy(stream: u64);
        safe hipThreadExchangeStreamCaptureMode(mode: &mut u32);
        safe hipStreamGetDevice(stream: u64, device: &mut u32);
        safe hipStreamIsCapturing(stream: u64, status: &mut u32);
        safe hipStreamWaitEvent(stream: u64, event: u64, flags: u32);
        safe hipStreamQuery(stream: u64);
        safe hipStreamSynchronize(stream: u64);
        safe hipEventCreateWithFlags(event: &mut u64, flags: u32);
        safe hipEventDestroy(event: u64);
        safe hipEventRecord(event: u64, stream: u64);
        safe hipEventQuery(event: u64);
        raw hipMemcpyAsync(to: u64, from: u64, len: u64, direction: u32, stream: u64);
    }
}
