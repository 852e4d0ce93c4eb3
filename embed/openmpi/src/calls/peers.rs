//! Adding and deleting processes.

use std::ffi::{c_int, c_void};
use std::sync::Once;

use nearwire::Address;

use crate::abi::{self, Endpoint, ErrorCallback, Module, Proc};
use crate::btl::Btl;
use crate::host::{self, Host};
use crate::library::Series;
use crate::peers::describe;
use crate::{report, state, tcp};

/// Connects to those of the processes that are on this machine. `reachable` may be null.
pub unsafe extern "C" fn add_procs(
    _: *mut Module,
    count: usize,
    processes: *const *mut Proc,
    endpoints: *mut Endpoint,
    reachable: *mut c_void,
) -> c_int {
    let Ok(host) = host::find() else { return abi::ERROR };
    let is_first = state::with(|btl| btl.peers.choose());
    if is_first == Some(true) && host.series == Series::V5 {
        // SAFETY: the first processes come while the PML starts, which is after the BTLs.
        unsafe { tcp::screen(host) };
    }
    for index in 0..count {
        // SAFETY: both arrays, and the bitmap if there is one, have `count` entries.
        unsafe {
            let process = *processes.add(index);
            let Some(peer) = connect(host, process) else { continue };
            *endpoints.add(index) = Endpoint::of(peer);
            if !reachable.is_null() {
                (host.set_bit)(reachable, index as c_int);
            }
        }
    }
    abi::SUCCESS
}

/// # Safety
/// The process must be one of Open MPI's.
unsafe fn connect(host: &Host, process: *mut Proc) -> Option<usize> {
    static DECLINED: Once = Once::new();
    // SAFETY: the caller's promise.
    let (name, locality) = unsafe { ((*process).name, (*process).locality) };
    let ours = host.name();
    if name == ours || locality & abi::PROC_ON_NODE != abi::PROC_ON_NODE {
        return None;
    }
    let add = |btl: &mut Btl, address: &[u8]| {
        let peer = btl.link.connect(&Address::from_bytes(address)?);
        peer.inspect(|&peer| btl.peers.add(peer, name, process))
    };
    let why = match host.modex.look_up(name, name.job == ours.job) {
        // Another job need not have been started with nearwire.
        None if name.job != ours.job => return None,
        None => "that rank has not started the BTL".to_owned(),
        Some(bytes) => match state::with(|btl| add(btl, &bytes))? {
            Ok(peer) => return Some(peer),
            Err(error) => error.to_string(),
        },
    };
    DECLINED.call_once(|| {
        let theirs = describe(Some(name), ours);
        report::decline(&format!("rank {} cannot reach {theirs} on its machine: {why}", ours.rank));
    });
    None
}

/// The connections stay until either side closes: the peer may not have finished with them.
pub unsafe extern "C" fn del_procs(
    _: *mut Module,
    count: usize,
    _: *const *mut Proc,
    endpoints: *const Endpoint,
) -> c_int {
    // SAFETY: the array has `count` entries.
    let peers = (0..count).map(|index| unsafe { *endpoints.add(index) }.peer());
    state::with(|btl| peers.for_each(|peer| btl.peers.delete(peer)));
    abi::SUCCESS
}

pub extern "C" fn register_error(_: *mut Module, callback: Option<ErrorCallback>) -> c_int {
    state::with(|btl| btl.peers.report_to(callback));
    abi::SUCCESS
}
