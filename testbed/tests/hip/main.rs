//! What only HIP can get wrong. `ipc/scripts/test-hip` names the library that the cases load.
#![allow(unsafe_code, reason = "loads HIP and calls it, as an application does")]

/// Makes a test of each case, which runs on the main thread of a process of its own.
macro_rules! cases {
    ($($case:ident),* $(,)?) => {
        mod alone {
            $(#[test]
            #[ignore = "needs ROCm's headers and libraries: run ipc/scripts/test-hip"]
            fn $case() {
                crate::rig::run(concat!(module_path!(), "::", stringify!($case)), super::$case);
            })*
        }
    };
}

mod errors;
mod pieces;
mod real;
mod rig;
mod starting;
mod streams;
