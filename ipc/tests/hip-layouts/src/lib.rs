//! Compiles only if our HIP types and numbers are those of hip-sys, which describes ROCm 5.

#[path = "../../../src/hip/layout.rs"]
pub mod layout;

use std::mem::offset_of;

use hip_sys::hiprt::{self, hipMemoryType, hipPointer_attribute::*, hipPointerAttribute_t};
use layout::*;

const _: () = {
    type Ours = PointerAttributes;
    type Theirs = hipPointerAttribute_t;
    assert!(size_of::<Ours>() == size_of::<Theirs>() && align_of::<Ours>() == align_of::<Theirs>());
    assert!(offset_of!(Ours, memory_type) == offset_of!(Theirs, memoryType));
    assert!(offset_of!(Ours, device) == offset_of!(Theirs, device));
    assert!(offset_of!(Ours, is_managed) == offset_of!(Theirs, isManaged));
    assert!(size_of::<IpcHandle>() == size_of::<hiprt::hipIpcMemHandle_t>());

    assert!(MemoryTypes::of(5).host == hipMemoryType::hipMemoryTypeHost as u32);
    assert!(MemoryTypes::of(5).managed == hipMemoryType::hipMemoryTypeManaged as u32);
    assert!(BUFFER_ID == HIP_POINTER_ATTRIBUTE_BUFFER_ID as u32);
    assert!(IS_LEGACY_CAPABLE == HIP_POINTER_ATTRIBUTE_IS_LEGACY_HIP_IPC_CAPABLE as u32);
    assert!(
        PAGEABLE_ACCESS
            == hiprt::hipDeviceAttribute_t::hipDeviceAttributePageableMemoryAccess as u32
    );
    assert!(ANY_DIRECTION == hiprt::hipMemcpyKind::hipMemcpyDefault as u32);
    assert!(BLOCKING == hiprt::hipStreamDefault);
    assert!(NON_BLOCKING == hiprt::hipStreamNonBlocking);
    assert!(NO_TIMING == hiprt::hipEventDisableTiming);
    assert!(PIN_FLAGS == hiprt::hipHostRegisterPortable | hiprt::hipHostRegisterMapped);
    assert!(ENABLE_PEER_ACCESS[0] == hiprt::hipIpcMemLazyEnablePeerAccess);
    assert!(PEER_ALREADY_ENABLED == hiprt::hipError_t::hipErrorPeerAccessAlreadyEnabled as u32);
    assert!(CAPTURE_UNSUPPORTED == hiprt::hipError_t::hipErrorStreamCaptureUnsupported as u32);
};
