//! Cases that run on the simulated driver and on CUDA.

/// Makes two tests of each case: `simulated::case` and `cuda::case`.
macro_rules! on_both_drivers {
    ($($case:ident),* $(,)?) => {
        mod simulated {
            $(#[test]
            fn $case() {
                super::$case(crate::rig::Gpu::Simulated);
            })*
        }
        mod cuda {
            $(#[test]
            #[ignore = "needs an NVIDIA GPU"]
            fn $case() {
                super::$case(crate::rig::Gpu::Cuda);
            })*
        }
    };
}
