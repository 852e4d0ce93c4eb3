//! The parts of `hip_runtime_api.h` and `hsa_ext_amd.h` that are used.

use super::layout::{IpcHandle, Location, PointerAttributes};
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
        safe hipDevicePrimaryCtxGetState(device: u32, flags: &mut u32, active: &mut u32);
        safe hipDeviceGetAttribute(value: &mut u32, name: u32, device: u32);
        safe hipDeviceGetUuid(uuid: &mut [u8; 16], device: u32);
        raw hipDeviceGetPCIBusId(text: *mut u8, len: u32, device: u32);
        safe hipDeviceCanAccessPeer(can: &mut u32, device: u32, peer: u32);
        safe hipDeviceEnablePeerAccess(peer: u32, flags: u32);
        safe hipPointerGetAttributes(attributes: &mut PointerAttributes, address: u64);
        raw hipDrvPointerGetAttributes(count: u32, names: &u32, values: &*mut u32, address: u64);
        safe hipMemGetAddressRange(start: &mut u64, len: &mut u64, address: u64);
        safe hipMemGetAccess(access: &mut u64, location: &Location, address: u64);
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
        // Its "code" is the GPU, or -1. It neither starts HIP nor touches the last error.
        safe hipGetStreamDeviceId(stream: u64);
        safe hipStreamIsCapturing(stream: u64, status: &mut u32);
        safe hipStreamWaitEvent(stream: u64, event: u64, flags: u32);
        safe hipStreamQuery(stream: u64);
        safe hipStreamSynchronize(stream: u64);
        safe hipEventCreateWithFlags(event: &mut u64, flags: u32);
        safe hipEventDestroy(event: u64);
        safe hipEventRecord(event: u64, stream: u64);
        safe hipEventQuery(event: u64);
        raw hipMemcpyAsync(to: u64, from: u64, len: u64, direction: u32, stream: u64);
        raw hipMemcpy2DAsync(
            to: u64, to_pitch: u64, from: u64, from_pitch: u64, width: u64, height: u64,
            direction: u32, stream: u64
        );
    }
}

functions! {
    /// The functions of `libhsa-runtime64`, which HIP runs on. None of them starts it.
    Rocr {
        safe hsa_system_get_info(name: u32, value: &mut u64);
        raw hsa_amd_pointer_info(address: u64, info: &mut [u32; 14], allocate: u64, count: u64, agents: u64);
        safe hsa_amd_vmem_get_access(address: u64, access: &mut u32, agent: u64);
    }
}
