//! What Open MPI looks up, and the BTL's start and end.

use std::ffi::c_int;
use std::ptr;

use nearwire::Builder;
use nearwire::link::Link;

use crate::abi::{self, BaseComponent, Component, Function, Module};
use crate::calls::{peers, progress, rdma, send};
use crate::host::{self, Host, module};
use crate::library::Series;
use crate::{registration, report, state, swaps};

/// The longest fragment that is sent without waiting for its receive. Its two copies do not overlap,
/// but up to here that costs less than the records that a `get` needs.
const EAGER_LIMIT: usize = Link::MAX_RECORD;
/// The pieces of a long message that has to be packed.
const MAX_SEND_SIZE: usize = 32 << 10;
/// Longer than any header of Open MPI's, so that each fragment carries some of its message.
const MIN_SEND_SIZE: usize = 256;

#[unsafe(export_name = "mca_btl_nearwire_component")]
static mut COMPONENT: Component = Component {
    base: BaseComponent {
        mca_version: [2, 1, 0],
        project: padded("opal"),
        project_version: [0; 3],
        framework: padded("btl"),
        framework_version: [3, 1, 0],
        name: padded("nearwire"),
        version: [
            number(env!("CARGO_PKG_VERSION_MAJOR")),
            number(env!("CARGO_PKG_VERSION_MINOR")),
            number(env!("CARGO_PKG_VERSION_PATCH")),
        ],
        open: ptr::null(),
        close: ptr::null(),
        query: ptr::null(),
        register: register as Function,
        flags: [0; 8],
    },
    data: [0; 9],
    init: init as Function,
    progress: progress::progress as Function,
};

const fn padded<const N: usize>(text: &str) -> [u8; N] {
    let mut bytes = [0; N];
    bytes.split_at_mut(text.len()).0.copy_from_slice(text.as_bytes());
    bytes
}

const fn number(text: &str) -> c_int {
    match c_int::from_str_radix(text, 10) {
        Ok(number) => number,
        Err(_) => panic!("a version is made of numbers"),
    }
}

/// Sets the defaults, which Open MPI then replaces with the user's `btl_nearwire_*` parameters.
unsafe extern "C" fn register() -> c_int {
    let host = match host::find() {
        Ok(host) => host,
        Err(_) if swaps::is_our_only_task() => return abi::ERR_NOT_AVAILABLE,
        Err(why) => {
            report::decline_everywhere(&format!("the BTL cannot run here: {why}"));
            return abi::ERR_NOT_AVAILABLE;
        }
    };
    // SAFETY: Open MPI registers from one thread, and does not use the module meanwhile. It knows
    // the parameter only in the builds that have the field.
    unsafe {
        module().write(defaults(host));
        let status = (host.register_parameters)(&raw mut COMPONENT.base, module());
        let [framework, name, limit] =
            [c"btl", c"nearwire", c"accelerator_eager_limit"].map(|it| it.as_ptr());
        if (host.find_parameter)(ptr::null(), framework, name, limit) >= 0
            && (*module()).accelerator_eager_limit == 0
        {
            // To ob1 this means that no device buffer is eager, so each one takes the ladder.
            (*module()).accelerator_eager_limit = usize::MAX;
        }
        status
    }
}

fn defaults(host: &Host) -> Module {
    // SAFETY: it has only numbers and raw pointers.
    let mut module: Module = unsafe { std::mem::zeroed() };
    module.component = &raw mut COMPONENT;
    // Above `self`, `sm` and `smcuda`.
    module.exclusivity = abi::EXCLUSIVITY_HIGH + 2;
    // With the latency, which stays zero, this puts us first wherever several BTLs could do.
    module.bandwidth = 100_000;
    module.flags = abi::FLAGS_SEND | abi::FLAGS_RDMA;
    module.eager_limit = EAGER_LIMIT;
    module.rndv_eager_limit = MAX_SEND_SIZE;
    module.max_send_size = MAX_SEND_SIZE;
    // Exposing costs the same at any length, so ob1 need never cut a message up for it.
    module.min_rdma_pipeline_size = isize::MAX as usize;
    module.rdma_pipeline_frag_size = isize::MAX as usize;
    module.registration_handle_size = registration::handle_size(host.series);
    module.get_local_registration_threshold = usize::MAX;
    module.put_local_registration_threshold = usize::MAX;

    module.add_procs = peers::add_procs as Function;
    module.del_procs = peers::del_procs as Function;
    module.register_error = peers::register_error as Function;
    module.finalize = finalize as Function;
    module.dump = host.dump;
    module.alloc = send::alloc as Function;
    module.free = send::free as Function;
    module.prepare_src = send::prepare_src as Function;
    module.send = send::send as Function;
    module.sendi = send::sendi as Function;
    module.register_mem = rdma::register_mem as Function;
    module.deregister_mem = rdma::deregister_mem as Function;
    module.put = rdma::put as Function;
    module.get = rdma::get as Function;
    match host.series {
        // Its windows pass over a BTL that has no atomics. 5.0 makes its own from fragments.
        Series::V4 => {
            module.flags |= abi::FLAGS_ATOMIC_FOPS;
            module.atomic_flags = abi::ATOMIC_SUPPORT;
            module.atomic_fop = rdma::fetch_and_op as Function;
            module.atomic_cswap = swaps::turn_down as Function;
        }
        Series::V5 => module.flags |= abi::FLAGS_ACCELERATOR_GET,
    }
    module
}

/// Returns an array from `malloc` that holds our one module or none, or null.
unsafe extern "C" fn init(count: *mut c_int, _: bool, _: bool) -> *mut *mut Module {
    // SAFETY: Open MPI starts its BTLs from one thread, and frees the array.
    unsafe {
        *count = 0;
        let Ok(host) = host::find() else { return ptr::null_mut() };
        let modules = libc::malloc(size_of::<*mut Module>()).cast::<*mut Module>();
        if !modules.is_null() && host.series == Series::V4 && swaps::is_our_only_task() {
            swaps::lock_vaders(host);
            // After a null Open MPI would unload us, and `vader` now calls into us.
            return modules;
        }
        let link = if modules.is_null() { Err("memory ran out".into()) } else { open(host) };
        match link {
            Ok(link) => state::install(host, link),
            Err(why) => {
                report::decline(&format!("rank {} could not start: {why}", host.name().rank));
                libc::free(modules.cast());
                return ptr::null_mut();
            }
        }
        // A fragment is one record.
        for limit in [&raw mut (*module()).eager_limit, &raw mut (*module()).max_send_size] {
            *limit = (*limit).clamp(MIN_SEND_SIZE, Link::MAX_RECORD);
        }
        (*modules, *count) = (module(), 1);
        modules
    }
}

fn open(host: &Host) -> Result<Link, String> {
    let builder = Builder::new().known_as(host.name().rank as usize);
    #[cfg(feature = "sim")]
    let builder = crate::sim::equip(builder);
    let link = builder.open_link().map_err(|error| error.to_string())?;
    host.modex.publish(&link.address())?;
    Ok(link)
}

unsafe extern "C" fn finalize(_: *mut Module) -> c_int {
    let Some(mut btl) = state::remove() else { return abi::SUCCESS };
    if !btl.peers.is_chosen() && report::is_required() {
        report::decline("Open MPI did not choose the PML ob1, which a BTL needs");
    }
    btl.take_leave();
    abi::SUCCESS
}
