//! Makes Open MPI 4.1's `MPI_Compare_and_swap` take the lock that its accumulates take.
//!
//! Its accumulates are right for every type and address only as a get and a put under that lock,
//! which `nearwire mpi` asks for. But it hands a swap of 8 bytes to the BTL with no lock, where the
//! put would undo it. Only if the BTL turns the swap down does it take the lock. The locks
//! themselves need no BTL in a window of one machine, and no other window gets ours or `vader`.

use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::{env, ptr};

use crate::abi::{self, Function, Module};
use crate::host::Host;

/// A module's `atomic_cswap`. It reads none of its arguments, which C's caller clears away.
pub extern "C" fn turn_down() -> c_int {
    abi::ERR_NOT_SUPPORTED
}

/// Whether the provider carries the messages, so that we were loaded only for [`lock_vaders`].
pub fn is_our_only_task() -> bool {
    [("OMPI_MCA_pml", "cm"), ("OMPI_MCA_mtl_ofi_provider_include", "nearwire")]
        .iter()
        .all(|(name, value)| env::var_os(name).is_some_and(|it| it == *value))
}

/// Has `vader`, which keeps the windows beside the provider, turn swaps down too. It may start
/// after us, so its module is found through a parameter that it stores there.
///
/// # Safety
/// Open MPI must be starting its BTLs.
pub unsafe fn lock_vaders(host: &Host) {
    let [framework, name, field] = [c"btl", c"vader", c"exclusivity"].map(|it| it.as_ptr());
    let mut place: *mut c_void = ptr::null_mut();
    // SAFETY: `mca_btl_base_param_register` stores this parameter in that field of the module, and
    // a component's parameters go when it is unloaded. No other thread uses the module yet.
    unsafe {
        let index = (host.find_parameter)(ptr::null(), framework, name, field);
        if index >= 0
            && (host.locate_parameter)(index, &raw mut place, ptr::null_mut(), ptr::null_mut())
                == abi::SUCCESS
        {
            let module = place.byte_sub(offset_of!(Module, exclusivity)).cast::<Module>();
            (*module).atomic_cswap = turn_down as Function;
        }
    }
}
