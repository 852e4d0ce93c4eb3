//! HIP's types and numbers. `tests/hip-layouts` checks this file against hip-sys.

/// `hipPointerAttribute_t`.
#[repr(C)]
#[derive(Debug, Default)]
pub struct PointerAttributes {
    pub memory_type: u32,
    pub device: i32,
    pub device_pointer: u64,
    pub host_pointer: u64,
    pub is_managed: u32,
    pub flags: u32,
}

/// `hipIpcMemHandle_t`, which is passed by value.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct IpcHandle(pub [u8; 64]);

/// `hipMemLocation`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Location {
    kind: u32,
    id: u32,
}

impl Location {
    pub const fn device(id: u32) -> Location {
        Location { kind: 1, id }
    }
}

/// The values of `hipMemoryType`, which ROCm 6 renumbered.
#[derive(Clone, Copy, Debug)]
pub struct MemoryTypes {
    pub unregistered: Option<u32>,
    pub host: u32,
    pub managed: u32,
}

impl MemoryTypes {
    pub const fn of(major_version: u32) -> MemoryTypes {
        match major_version {
            ..6 => MemoryTypes { unregistered: None, host: 0, managed: 4 },
            _ => MemoryTypes { unregistered: Some(0), host: 1, managed: 3 },
        }
    }
}

pub const BUFFER_ID: u32 = 7;
pub const IS_LEGACY_CAPABLE: u32 = 10;
/// `hipDeviceAttributePageableMemoryAccess`.
pub const PAGEABLE_ACCESS: u32 = 65;

/// `hipMemcpyDefault`.
pub const ANY_DIRECTION: u32 = 4;
pub const BLOCKING: u32 = 0;
pub const NON_BLOCKING: u32 = 1;
pub const NO_TIMING: u32 = 2;
/// Portable and mapped.
pub const PIN_FLAGS: u32 = 3;
/// `hipIpcMemLazyEnablePeerAccess` in ROCm 5.2 and in ROCm 7.
pub const ENABLE_PEER_ACCESS: [u32; 2] = [0, 1];
pub const PEER_ALREADY_ENABLED: u32 = 704;
pub const CAPTURE_UNSUPPORTED: u32 = 900;
