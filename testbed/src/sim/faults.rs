//! The calls of the simulated driver, their counts, and the failures ordered for them.

macro_rules! calls {
    ($($call:ident $cuda:literal $($hip:literal)?,)*) => {
        /// A call that the library makes.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Call {
            $(#[doc = concat!("`", $cuda, "`")] $call,)*
        }

        impl Call {
            /// Every call.
            pub const ALL: &[Call] = &[$(Call::$call),*];

            /// Its name in errors, as CUDA.
            pub fn name(self) -> &'static str {
                self.names()[0]
            }

            /// CUDA's name, then HIP's if the HIP driver has the call.
            pub(super) fn names(self) -> &'static [&'static str] {
                match self {
                    $(Call::$call => &[$cuda $(, $hip)?],)*
                }
            }
        }
    };
}

calls! {
    Query "cuPointerGetAttributes" "hipPointerGetAttributes",
    Devices "cuDeviceGetCount" "hipGetDeviceCount",
    PrimaryContext "cuDevicePrimaryCtxRetain" "hipGetDevice",
    CanReach "cuDeviceCanAccessPeer" "hipDeviceCanAccessPeer",
    Enter "cuCtxSetCurrent" "hipSetDevice",
    EnablePeer "cuCtxEnablePeerAccess" "hipDeviceEnablePeerAccess",
    Alloc "cuMemAlloc" "hipMalloc",
    Free "cuMemFree" "hipFree",
    Pin "cuMemHostRegister" "hipHostRegister",
    Unpin "cuMemHostUnregister" "hipHostUnregister",
    MakeCopiesBlock "cuPointerSetAttribute",
    MakeAllCopiesBlock "cuCtxSetFlags",
    ExportLegacy "cuIpcGetMemHandle" "hipIpcGetMemHandle",
    OpenLegacy "cuIpcOpenMemHandle" "hipIpcOpenMemHandle",
    CloseLegacy "cuIpcCloseMemHandle" "hipIpcCloseMemHandle",
    ExportPiece "cuMemExportToShareableHandle",
    OpenPiece "cuMemImportFromShareableHandle",
    ClosePiece "cuMemRelease",
    MapPieces "cuMemMap",
    UnmapPieces "cuMemUnmap",
    MakePoolExportable "cuDeviceSetMemPool",
    ExportPool "cuMemPoolExportToShareableHandle",
    ExportPointer "cuMemPoolExportPointer",
    OpenPool "cuMemPoolImportFromShareableHandle",
    ClosePool "cuMemPoolDestroy",
    OpenPointer "cuMemPoolImportPointer",
    ClosePointer "cuMemFree",
    CreateStream "cuStreamCreate" "hipStreamCreateWithFlags",
    DestroyStream "cuStreamDestroy" "hipStreamDestroy",
    LocateStream "cuStreamGetCtx" "hipStreamGetDevice",
    IsCapturing "cuStreamIsCapturing" "hipStreamIsCapturing",
    QueryStream "cuStreamQuery" "hipStreamQuery",
    Synchronize "cuStreamSynchronize" "hipStreamSynchronize",
    CreateEvent "cuEventCreate" "hipEventCreateWithFlags",
    DestroyEvent "cuEventDestroy" "hipEventDestroy",
    RecordEvent "cuEventRecord" "hipEventRecord",
    QueryEvent "cuEventQuery" "hipEventQuery",
    WriteWord "cuStreamWriteValue32",
    Copy "cuMemcpyAsync" "hipMemcpyAsync",
    CopyList "cuMemcpyBatchAsync",
    CopyRows "cuMemcpy2DAsync" "hipMemcpy2DAsync",
    LoadKernel "cuModuleLoadData",
    Launch "cuLaunchKernel",
    WaitWord "cuStreamWaitValue32",
    WaitEvent "cuStreamWaitEvent",
    CaptureInfo "cuStreamGetCaptureInfo",
    KeepWithGraph "cuGraphRetainUserObject",
}

#[derive(Debug)]
pub(super) struct Faults {
    pub counts: [u64; Call::ALL.len()],
    pub failed: Vec<Call>,
    /// A call, its code, and whether it fails only once.
    rules: Vec<(Call, u32, bool)>,
    /// How many calls pass first, and the code.
    nth: Option<(u64, u32)>,
}

impl Faults {
    pub fn new() -> Faults {
        Faults { counts: [0; Call::ALL.len()], failed: Vec::new(), rules: Vec::new(), nth: None }
    }

    pub fn add(&mut self, call: Call, code: u32, once: bool) {
        self.rules.push((call, code, once));
    }

    pub fn set_nth(&mut self, n: u64, code: u32) {
        self.nth = Some((n, code));
    }

    pub fn clear(&mut self) {
        (self.rules, self.nth) = (Vec::new(), None);
    }

    /// Counts a call, and returns the code that it must fail with.
    pub fn strike(&mut self, call: Call) -> Option<u32> {
        self.counts[call as usize] += 1;
        let nth = self.nth.take_if(|(left, _)| *left == 0).map(|(_, code)| code);
        if let Some((left, _)) = &mut self.nth {
            *left -= 1;
        }
        let code = nth.or_else(|| {
            let at = self.rules.iter().position(|(failing, ..)| *failing == call)?;
            let (_, code, once) = self.rules[at];
            if once {
                self.rules.remove(at);
            }
            Some(code)
        })?;
        self.failed.push(call);
        Some(code)
    }
}
