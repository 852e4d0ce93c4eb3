//! Open MPI's and PMIx's layouts and constants. `scripts/check-layouts` compares each with the
//! real headers. Unless a comment says otherwise, 4.1 and 5.0 agree.

use std::ffi::{c_char, c_int, c_void};

pub const SUCCESS: c_int = 0;
pub const ERROR: c_int = -1;
pub const ERR_OUT_OF_RESOURCE: c_int = -2;
pub const ERR_BAD_PARAM: c_int = -5;
pub const ERR_NOT_SUPPORTED: c_int = -8;
pub const ERR_UNREACH: c_int = -12;
pub const ERR_NOT_AVAILABLE: c_int = -16;

pub const FLAGS_SEND: u32 = 0x1;
pub const FLAGS_RDMA: u32 = 0x6;
/// 5.0 only.
pub const FLAGS_ACCELERATOR_GET: u32 = 0x800;
pub const FLAGS_ATOMIC_FOPS: u32 = 0x1_0000;
pub const EXCLUSIVITY_HIGH: u32 = 64 << 10;
pub const ERROR_FLAGS_FATAL: i32 = 0x1;
pub const DES_BTL_OWNERSHIP: u32 = 0x2;
pub const DES_ALWAYS_CALLBACK: u32 = 0x4;
pub const NO_ORDER: u8 = 255;
pub const TAG_MAX: u64 = 255;
pub const REG_HANDLE_MAX_SIZE: usize = 256;
pub const REG_LOCAL_WRITE: u32 = 0x1;
pub const REG_REMOTE_READ: u32 = 0x2;
pub const REG_REMOTE_WRITE: u32 = 0x4;
pub const REG_REMOTE_ATOMIC: u32 = 0x8;
pub const PROC_ON_NODE: u16 = 0xc;

pub const CONVERTOR_NO_OP: u32 = 0x10_0000;
/// Device memory, or managed memory.
pub const CONVERTOR_ON_DEVICE: u32 = 0x1040_0000;

pub const ATOMIC_ADD: c_int = 0x01;
pub const ATOMIC_AND: c_int = 0x11;
pub const ATOMIC_OR: c_int = 0x12;
pub const ATOMIC_XOR: c_int = 0x14;
pub const ATOMIC_LAND: c_int = 0x15;
pub const ATOMIC_LOR: c_int = 0x16;
pub const ATOMIC_LXOR: c_int = 0x17;
pub const ATOMIC_SWAP: c_int = 0x1a;
pub const ATOMIC_MIN: c_int = 0x20;
pub const ATOMIC_MAX: c_int = 0x21;
pub const ATOMIC_FLAG_32BIT: c_int = 0x1;
/// Those operations and compare-and-swap, on 32 and 64 bits, and atomic with the processor's own.
pub const ATOMIC_SUPPORT: u32 = 0x3131_7e01;

/// The scope of a published value, in 4.1's wrapper and in PMIx alike.
pub const SCOPE_LOCAL: u8 = 1;
/// 4.1 only.
pub const OPAL_BYTE_OBJECT: u8 = 20;
pub const PMIX_BYTE_OBJECT: u16 = 27;

/// `opal_class_t`
#[repr(C)]
pub struct Class {
    pub name: *const c_char,
    pub parent: *const Class,
    _head: [usize; 4],
    pub destructors: *const Option<unsafe extern "C" fn(*mut c_void)>,
    pub size: usize,
}

/// `opal_list_item_t`, which is longer in a debug build.
#[repr(C)]
pub struct ListItem {
    pub class: *const Class,
    _references: usize,
    pub next: *const ListItem,
    _rest: [usize; 2],
}

/// The start of `opal_list_t`.
#[repr(C)]
pub struct List {
    _object: [usize; 2],
    pub sentinel: ListItem,
}

/// `mca_btl_base_selected_module_t`
#[repr(C)]
pub struct Selected {
    _item: ListItem,
    pub component: *const Component,
    pub module: *mut Module,
}

/// `opal_process_name_t`
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Name {
    pub job: u32,
    pub rank: u32,
}

/// The start of `opal_proc_t`.
#[repr(C)]
pub struct Proc {
    _item: ListItem,
    pub name: Name,
    _arch: u32,
    pub locality: u16,
}

/// The start of `opal_datatype_t`.
#[repr(C)]
pub struct Datatype {
    _head: [usize; 4],
    pub true_lb: isize,
}

/// The start of `opal_convertor_t`.
#[repr(C)]
pub struct Convertor {
    _object: [usize; 2],
    _remote_arch: u32,
    pub flags: u32,
    _sizes: [usize; 2],
    pub datatype: *const Datatype,
    _description: [usize; 3],
    pub base: *const u8,
    _stack: [usize; 5],
    pub converted: usize,
}

/// Its whole size: in 4.1 without CUDA, and in every other build.
pub const CONVERTOR_SIZES: [usize; 2] = [264, 280];

/// `mca_btl_base_segment_t`
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Segment {
    pub address: *mut u8,
    pub len: usize,
}

/// `mca_btl_base_descriptor_t`
#[repr(C)]
pub struct Descriptor {
    _item: [usize; 7],
    pub segments: *mut Segment,
    pub segment_count: usize,
    pub callback: Option<SendCallback>,
    pub callback_data: *mut c_void,
    pub context: *mut c_void,
    pub flags: u32,
    pub order: u8,
}

/// `mca_btl_base_receive_descriptor_t`, 5.0 only.
#[repr(C)]
pub struct ReceiveDescriptor {
    pub endpoint: Endpoint,
    pub segments: *const Segment,
    pub segment_count: usize,
    pub tag: u8,
    pub data: *mut c_void,
}

/// `mca_btl_active_message_callback_t`. The function is a [`Receive4`] or a [`Receive5`].
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Trigger {
    pub function: *const c_void,
    pub data: *mut c_void,
}

/// A pointer that Open MPI only passes back. Ours is a peer's number plus one, so never null.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Endpoint(usize);

impl Endpoint {
    pub fn of(peer: usize) -> Self {
        Self(peer.wrapping_add(1))
    }

    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    pub fn peer(self) -> usize {
        self.0.wrapping_sub(1)
    }
}

pub type AddProcs =
    unsafe extern "C" fn(*mut Module, usize, *const *mut Proc, *mut Endpoint, *mut c_void) -> c_int;
pub type Receive4 = unsafe extern "C" fn(*mut Module, u8, *mut Descriptor, *mut c_void);
pub type Receive5 = unsafe extern "C" fn(*mut Module, *const ReceiveDescriptor);
pub type SendCallback = unsafe extern "C" fn(*mut Module, Endpoint, *mut Descriptor, c_int);
pub type ErrorCallback = unsafe extern "C" fn(*mut Module, i32, *mut Proc, *const c_char);
pub type RdmaCallback = unsafe extern "C" fn(
    *mut Module,
    Endpoint,
    *mut c_void,
    *mut c_void,
    *mut c_void,
    *mut c_void,
    c_int,
);

/// A function that we give to Open MPI, or null.
pub type Function = *const ();

/// `mca_base_component_t`
#[repr(C)]
pub struct BaseComponent {
    pub mca_version: [c_int; 3],
    pub project: [u8; 16],
    pub project_version: [c_int; 3],
    pub framework: [u8; 32],
    pub framework_version: [c_int; 3],
    pub name: [u8; 64],
    pub version: [c_int; 3],
    pub open: Function,
    pub close: Function,
    pub query: Function,
    pub register: Function,
    pub flags: [u32; 8],
}

/// `mca_btl_base_component_t`
#[repr(C)]
pub struct Component {
    pub base: BaseComponent,
    pub data: [u32; 9],
    pub init: Function,
    pub progress: Function,
}

/// `mca_btl_base_module_t`
#[repr(C)]
pub struct Module {
    pub component: *mut Component,
    pub eager_limit: usize,
    pub rndv_eager_limit: usize,
    pub max_send_size: usize,
    pub rdma_pipeline_send_length: usize,
    pub rdma_pipeline_frag_size: usize,
    pub min_rdma_pipeline_size: usize,
    pub exclusivity: u32,
    pub latency: u32,
    pub bandwidth: u32,
    pub flags: u32,
    pub atomic_flags: u32,
    pub registration_handle_size: usize,
    pub get_limit: usize,
    pub get_alignment: usize,
    pub put_limit: usize,
    pub put_alignment: usize,
    pub get_local_registration_threshold: usize,
    pub put_local_registration_threshold: usize,
    pub add_procs: Function,
    pub del_procs: Function,
    pub register: Function,
    pub finalize: Function,
    pub alloc: Function,
    pub free: Function,
    pub prepare_src: Function,
    pub send: Function,
    pub sendi: Function,
    pub put: Function,
    pub get: Function,
    pub dump: Function,
    pub atomic_op: Function,
    pub atomic_fop: Function,
    pub atomic_cswap: Function,
    pub register_mem: Function,
    pub deregister_mem: Function,
    pub mpool: *mut c_void,
    pub register_error: Function,
    /// Only a 5.0 with `OPAL_CUDA_GDR_SUPPORT` has this here. In any other build it stays zero.
    pub accelerator_eager_limit: usize,
    /// What follows differs from build to build. Zero is right for all of it.
    _tail: [usize; 48],
}

/// `opal_value_t` that holds bytes, 4.1 only.
#[repr(C)]
pub struct OpalValue {
    pub item: ListItem,
    pub key: *const c_char,
    pub kind: u8,
    _padding: [u8; 7],
    pub len: i32,
    pub bytes: *const u8,
    _rest: [usize; 8],
}

/// The start of `opal_pmix_base_module_t`, 4.1 only.
#[repr(C)]
pub struct PmixTable {
    _before: [usize; 8],
    pub put: Option<unsafe extern "C" fn(c_int, *mut OpalValue) -> c_int>,
    pub get: Option<
        unsafe extern "C" fn(*const Name, *const c_char, *mut c_void, *mut *mut OpalValue) -> c_int,
    >,
}

/// `pmix_value_t` that holds bytes.
#[repr(C)]
pub struct PmixValue {
    pub kind: u16,
    pub bytes: *const u8,
    pub len: usize,
    pub rest: usize,
}

/// `pmix_proc_t`
#[repr(C)]
pub struct PmixProc {
    pub namespace: [c_char; 256],
    pub rank: u32,
}
