//! What MPICH would say of ranks that share a machine. It takes the provider only if it believes
//! that none do, and the provider serves one machine, so all do.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Mutex;

use memmap2::{MmapOptions, MmapRaw};

use crate::abi::{Family, SUCCESS, UNDEFINED};
use crate::call::{Call, Role};
use crate::comms::Comm;
use crate::failure::{Failure, Outcome};
use crate::layer::{Event, Layer};
use crate::lock;
use crate::symbols::mpi;

const COMM_TYPE_SHARED: i32 = 1;
const COMM_TYPE_HW_GUIDED: i32 = 2;
const COMM_TYPE_RESOURCE_GUIDED: i32 = 4;
const WIN_CREATE_FLAVOR: i32 = 0x6600_0007;
static WIN_FLAVOR_SHARED: i32 = 4;

/// By handle. To the MPI, each is an ordinary window.
static WINDOWS: Mutex<BTreeMap<usize, (MmapRaw, Vec<Share>)>> = Mutex::new(BTreeMap::new());

/// A rank's part of a window. The parts follow each other.
#[derive(Clone, Copy)]
#[repr(C)]
struct Share {
    len: usize,
    unit: isize,
    /// The first rank's names the file.
    name: u64,
}

/// The call's communicator, if the MPI is wrong about it.
fn misjudged(layer: &Layer, call: &Call) -> Option<&'static Comm> {
    let is_hidden = layer.has_provider && layer.abi.family == Family::Mpich;
    let comm = is_hidden.then(|| Comm::get(layer, call.handle(layer.abi, Role::Comm)))??;
    (comm.remote_size.is_none() && comm.size > 1).then_some(comm)
}

pub fn split(layer: &Layer, call: &mut Call) -> Outcome {
    let Some(comm) = misjudged(layer, call) else { return call.pass(layer) };
    let (sort, info) = (call.int(Role::A), call.handle(layer.abi, Role::Info));
    let is_guided = matches!(sort, COMM_TYPE_HW_GUIDED | COMM_TYPE_RESOURCE_GUIDED);
    let is_shared = sort == COMM_TYPE_SHARED || is_guided && names_shared_memory(layer, info);
    // A rank that stays out does not say what the others ask for.
    if comm.if_all_have(layer, (is_shared || sort == UNDEFINED).then_some(())).is_none() {
        return call.pass(layer);
    }
    layer.count(Event::Repaired);
    let colour = if is_shared { 0 } else { UNDEFINED };
    Ok(mpi!(Comm_split(comm.handle, colour, call.int(Role::Key), call.word(Role::Answer))))
}

fn names_shared_memory(layer: &Layer, info: usize) -> bool {
    let (key, mut value, mut is_set) = (c"mpi_hw_resource_type", [0_u8; 32], 0);
    if info != layer.abi.info_null {
        mpi!(Info_get(info, key.as_ptr(), value.len() - 1, value.as_mut_ptr(), &raw mut is_set));
    }
    value.starts_with(b"mpi_shared_memory\0")
}

pub fn allocate(layer: &Layer, call: &mut Call) -> Outcome {
    let (len, unit) = (call.word(Role::Size), call.count(Role::Number));
    let is_sound = len as isize >= 0
        && (1..=i32::MAX as isize).contains(&unit)
        && call.word(Role::Answer) != 0;
    let Some(comm) = misjudged(layer, call).filter(|_| is_sound) else { return call.pass(layer) };
    let own = Share { len, unit, name: RandomState::new().hash_one(0) };
    let (memory, shares) = map(layer, comm, own).ok_or_else(|| {
        Failure::new(layer.abi.err_no_mem, "a rank could not map the window's memory in /dev/shm")
    })?;
    let base = address_of(&memory, &shares, comm.rank);
    let code =
        mpi!(Win_create(base, len, unit, call.word(Role::Info), comm.handle, call.word(Role::A)));
    if let (SUCCESS, Some(window)) = (code, call.handle_at(layer.abi, Role::A, 0)) {
        call.answer(Role::Answer, base);
        lock(&WINDOWS).insert(window, (memory, shares));
        layer.count(Event::Repaired);
    }
    Ok(code)
}

fn map(layer: &Layer, comm: &Comm, own: Share) -> Option<(MmapRaw, Vec<Share>)> {
    let path = |share: &Share| format!("/dev/shm/nearwire-window-{:016x}", share.name);
    let open = |share: &Share, is_new| {
        File::options().read(true).write(true).create_new(is_new).mode(0o600).open(path(share)).ok()
    };
    let made = (comm.rank == 0).then(|| open(&own, true)).flatten();
    let mapped = comm.gather(layer, own).and_then(|shares| {
        let len = shares.iter().try_fold(1_usize, |len, it| len.checked_add(it.len))?;
        let file = open(&shares[0], false)?;
        file.set_len(len as u64).ok()?;
        Some((MmapOptions::new().len(len).map_raw(&file).ok()?, shares))
    });
    let mapped = comm.if_all_have(layer, mapped);
    if made.is_some() {
        let _ = fs::remove_file(path(&own));
    }
    mapped
}

fn address_of(memory: &MmapRaw, shares: &[Share], rank: usize) -> usize {
    memory.as_ptr() as usize + shares[..rank].iter().map(|it| it.len).sum::<usize>()
}

pub fn query(layer: &Layer, call: &mut Call) -> Outcome {
    let find = |(memory, shares): &(MmapRaw, Vec<Share>)| {
        let rank = match call.int(Role::Index) {
            rank if rank == layer.abi.proc_null => {
                shares.iter().position(|it| it.len != 0).unwrap_or(0)
            }
            rank => rank as usize,
        };
        Some((*shares.get(rank)?, address_of(memory, shares, rank)))
    };
    let found = lock(&WINDOWS).get(&call.handle(layer.abi, Role::Win)).and_then(find);
    call.clear_if_wide(Role::A);
    let Some((share, address)) = found else { return call.pass(layer) };
    call.answer(Role::Size, share.len);
    call.answer(Role::A, share.unit as i32);
    call.answer(Role::Answer, address);
    Ok(SUCCESS)
}

pub fn attribute(layer: &Layer, call: &mut Call) -> Outcome {
    let (code, window) = (call.pass(layer)?, call.handle(layer.abi, Role::Win));
    if call.int(Role::Key) == WIN_CREATE_FLAVOR && lock(&WINDOWS).contains_key(&window) {
        call.answer(Role::Answer, &raw const WIN_FLAVOR_SHARED);
    }
    Ok(code)
}

/// Peers may write the memory until the MPI has freed the window.
pub fn free(layer: &Layer, call: &mut Call) -> Outcome {
    let window = call.handle_at(layer.abi, Role::A, 0).unwrap_or_default();
    let ours = lock(&WINDOWS).remove(&window);
    let code = call.pass(layer)?;
    lock(&WINDOWS).extend(ours.filter(|_| code != SUCCESS).map(|it| (window, it)));
    Ok(code)
}
