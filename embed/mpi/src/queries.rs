//! The extensions by which a program asks whether it may pass device pointers.
#![allow(unsafe_code, reason = "defines and calls the MPI's symbols")]

use crate::abi::{Abi, SUCCESS};
use crate::layer::{has_amd, has_nvidia};
use crate::symbols::{find, invoke, words};

const CUDA: &[&str] = &["MPIX_Query_cuda_support"];
/// MPICH's name, and Open MPI's.
const HIP: &[&str] = &["MPIX_Query_hip_support", "MPIX_Query_rocm_support"];

fn mpi_says_yes(names: &[&str]) -> bool {
    // SAFETY: these take nothing.
    names.iter().map(|name| find(name)).any(|it| it != 0 && unsafe { invoke(it, &words(&[])) } == 1)
}

pub fn mpi_has_gpu() -> bool {
    has_nvidia() && mpi_says_yes(CUDA) || has_amd() && mpi_says_yes(HIP)
}

fn answer(is_here: bool, names: &[&str]) -> i32 {
    (is_here && find("PMPI_Comm_rank") != 0 && Abi::get().is_ok() || mpi_says_yes(names)).into()
}

#[unsafe(no_mangle)]
extern "C" fn MPIX_Query_cuda_support() -> i32 {
    answer(has_nvidia(), CUDA)
}

#[unsafe(no_mangle)]
extern "C" fn MPIX_Query_hip_support() -> i32 {
    answer(has_amd(), HIP)
}

#[unsafe(no_mangle)]
extern "C" fn MPIX_Query_rocm_support() -> i32 {
    answer(has_amd(), HIP)
}

/// MPICH's. The sorts are `MPIX_GPU_SUPPORT_CUDA`, `ZE` and `HIP`.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn MPIX_GPU_query_support(sort: i32, is_supported: *mut i32) -> i32 {
    let own = find("PMPIX_GPU_query_support");
    // SAFETY: it is the same function, and the caller gives room for an int.
    unsafe {
        match sort {
            0 if !is_supported.is_null() => is_supported.write(MPIX_Query_cuda_support()),
            2 if !is_supported.is_null() => is_supported.write(MPIX_Query_hip_support()),
            _ if own != 0 => return invoke(own, &words(&[sort as usize, is_supported as usize])),
            _ if !is_supported.is_null() => is_supported.write(0),
            _ => {}
        }
    }
    SUCCESS
}
