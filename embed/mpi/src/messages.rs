//! Sends and receives. GPU memory that the MPI cannot take as it is reaches it as packed bytes.

use crate::abi::Family;
use crate::buffers::Buffer;
use crate::call::{Call, Role, SOURCE, Side, TARGET};
use crate::comms::Comm;
use crate::datatypes::Datatype;
use crate::failure::{Failure, Outcome};
use crate::layer::{Event, Layer};
use crate::relays::{Kept, Relay, Scratch, Way};

/// A shorter message is packed straight to the host, which saves a copy on each side.
const ON_GPU_FROM: usize = 32 << 10;

/// Whether the MPI hands this side's contiguous bytes on without touching them, or may touch them.
#[inline(always)]
fn carries(layer: &Layer, call: &Call, side: Side) -> bool {
    // MPICH copies a rank's message to itself with the CPU. A matched receive names no peer.
    let may_be_own = || {
        let peer = call.int(side.peer);
        peer == layer.abi.any_source
            || Comm::get(layer, call.handle(layer.abi, Role::Comm))
                .is_none_or(|comm| comm.rank == peer as usize)
    };
    layer.mpi_has_gpu || layer.has_provider && !(layer.abi.family == Family::Mpich && may_be_own())
}

/// Whether a side can go to the MPI wherever it lies, so that no driver need be asked.
#[inline(always)]
fn is_safe(layer: &Layer, call: &Call, side: Side) -> bool {
    !call.has(side.address)
        || Datatype::get(layer, call.handle(layer.abi, side.datatype)).is_some_and(|it| it.is_dense)
            && carries(layer, call, side)
}

#[inline(always)]
pub fn plain(layer: &Layer, call: &mut Call) -> Outcome {
    if !layer.has_gpu || is_safe(layer, call, SOURCE) && is_safe(layer, call, TARGET) {
        return call.pass(layer);
    }
    packed(layer, call, false)
}

/// The MPI copies these by itself.
pub fn copied(layer: &Layer, call: &mut Call) -> Outcome {
    if layer.has_gpu { packed(layer, call, !layer.mpi_has_gpu) } else { call.pass(layer) }
}

/// With libfabric, Open MPI 4 forgets the lower bound of what is contiguous in a persistent send.
pub fn persistent(layer: &Layer, call: &mut Call) -> Outcome {
    if layer.repairs()
        && let Some(buffer) = Buffer::of(layer, call, SOURCE, 1)
        && buffer.parts()[0].datatype.low != 0
        && let Some(bytes) = buffer.bytes().filter(|it| it.layout.is_none())
    {
        as_bytes(layer, call, SOURCE, bytes.address, bytes.len)?;
        layer.count(Event::Repaired);
    }
    plain(layer, call)
}

#[inline(never)]
fn packed(layer: &Layer, call: &mut Call, is_touched: bool) -> Outcome {
    let mut kept = Kept::default();
    // MPICH gives MPI_Isendrecv no status.
    let is_blind = call.has(Role::Source) && call.has(Role::Request);
    let sides: &[_] = match call.has(Role::Both) {
        true => &[(TARGET, Way::Round)],
        false => &[(SOURCE, Way::Out), (TARGET, if is_blind { Way::Round } else { Way::In })],
    };
    for &(side, way) in sides {
        let is_idle = call.has(side.peer) && call.int(side.peer) == layer.abi.proc_null;
        if !call.has(side.address) || is_idle || !is_touched && is_safe(layer, call, side) {
            continue;
        }
        let Some(buffer) = Buffer::of(layer, call, side, 1) else { continue };
        let Some(gpu) = buffer.gpu(layer) else { continue };
        let (bytes, is_carried) =
            (buffer.bytes_or_fail(layer)?, !is_touched && carries(layer, call, side));
        if is_carried && bytes.layout.is_none() {
            as_bytes(layer, call, side, bytes.address, bytes.len)?;
            continue;
        }
        let scratch = Scratch::new(
            layer,
            bytes.len,
            Some(gpu).filter(|_| is_carried && bytes.len >= ON_GPU_FROM),
        )?;
        match buffer.parts()[0].datatype.is_dense {
            true => call.replace(side.address, scratch.address),
            false => as_bytes(layer, call, side, scratch.address, bytes.len)?,
        }
        kept.relays.push(Relay::packed(bytes, scratch, way));
        layer.count(Event::Packed);
    }
    kept.around(layer, call, |call| call.pass(layer))
}

/// A status counts bytes in both interfaces, so the caller can still ask it about its own type.
pub fn as_bytes(
    layer: &Layer,
    call: &mut Call,
    side: Side,
    address: usize,
    len: usize,
) -> Outcome<()> {
    if len > i32::MAX as usize && !call.entry.is_wide {
        let text =
            "a derived datatype that nearwire packs may have 2 GiB at most; split the message";
        return Err(Failure::new(layer.abi.err_count, text));
    }
    call.replace(side.address, address);
    call.replace(side.count, len);
    call.replace(side.datatype, layer.abi.byte);
    Ok(())
}
