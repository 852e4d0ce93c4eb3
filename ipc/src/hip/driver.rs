//! The [`Driver`] over HIP: legacy handles, and plain and 2D copies. A context is a device's ordinal plus
//! one.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use rustc_hash::FxHashMap;

use super::api::Api;
use super::layout::{self, IpcHandle, Location, PointerAttributes};
use super::streams::Streams;
use super::{Runtime, call, get, is_exiting, loaded, not_in_use, runtime, runtime_if};
use crate::driver::{Attributes, CaptureMode, Context, Driver, Event, Opaque, Rows, Span};
use crate::error::Result;
use crate::symbols::{Failure, has_finished, is_capturing};
use crate::{CopyOp, Error, GpuId, Kind, Side, Stream, lock};

/// Ids that are made up start here, far above HIP's own.
const MADE_UP_IDS: u64 = 1 << 59;

#[derive(Debug, Default)]
pub(super) struct Hip {
    witnesses: Mutex<FxHashMap<Context, Witness>>,
    /// A reset ends a GPU's streams, so its entry goes when its witness is replaced.
    streams: Mutex<FxHashMap<u32, Streams>>,
    counter: AtomicU64,
}

/// HIP does not tell when a device was reset, but a small allocation of ours then vanishes.
#[derive(Clone, Copy, Debug)]
struct Witness {
    epoch: u64,
    /// Its address and id, if it could be made.
    allocation: Option<(u64, u64)>,
}

fn ordinal_of(context: Context) -> u32 {
    (context.0 as u32).wrapping_sub(1)
}

/// Whether `hipMemMap` put the memory there. Only such memory has access rights to ask about, and
/// ROCm 5 answers nothing. `hipMemRetainAllocationHandle` would crash on any other memory.
fn is_piece(ordinal: u32, address: u64) -> bool {
    let access =
        get(|api, access| api.hipMemGetAccess(access, &Location::device(ordinal), address));
    access.is_ok_and(|access| access != 0)
}

/// How many of `len` bytes, from `offset` on, lie in one piece. HIP takes an address that it does
/// not know for host memory, whatever direction is named, so this also refuses a freed pointer.
fn within_piece(side: Side, offset: u64, len: u64) -> Result<u64> {
    let Side::Device(start) = side else { return Ok(len) };
    let (address, mut piece) = (start + offset, Span::default());
    call(|api| api.hipMemGetAddressRange(&mut piece.start, &mut piece.len, address))?;
    Ok(if piece.holds(address, 1) { len.min(piece.end() - address) } else { len })
}

/// Queues as much of a copy, from `offset` on, as lies in one piece at each end, and returns how
/// much that is. Not every version lets a copy cross pieces.
///
/// # Safety
/// As for [`Driver::copy`].
unsafe fn copy_part(stream: Stream, copy: &CopyOp, offset: u64) -> Result<u64> {
    let len = within_piece(copy.from, offset, within_piece(copy.to, offset, copy.len - offset)?)?;
    let (to, from) = (copy.to.address() + offset, copy.from.address() + offset);
    // SAFETY: the caller vouches for both ends.
    call(|api| unsafe { api.hipMemcpyAsync(to, from, len, layout::ANY_DIRECTION, stream.0) })?;
    Ok(len)
}

impl Hip {
    fn fresh_number(&self) -> u64 {
        // Relaxed: only uniqueness matters.
        self.counter.fetch_add(1, Ordering::Relaxed)
    }

    fn with_streams<T>(&self, act: impl FnOnce(&mut Streams) -> Result<T>) -> Result<T> {
        let ordinal = get(Api::hipGetDevice)?;
        act(lock(&self.streams).entry(ordinal).or_default())
    }
}

impl Witness {
    fn is_alive(&self, runtime: &Runtime) -> bool {
        self.allocation.is_none_or(|(address, id)| runtime.id_at(address) == Some(id))
    }
}

// SAFETY: every answer is the runtime's own, and a memory type that is not known to be host memory
// is taken for device memory.
unsafe impl Driver for Hip {
    fn describe(&self) -> String {
        let version = match runtime_if(|_| false) {
            Some(runtime) => runtime.version,
            None => return not_in_use().to_string(),
        };
        let name = format!("HIP {}.{}", version / 10_000_000, version / 100_000 % 100);
        match get(Api::hipGetDeviceCount) {
            Ok(1) => format!("{name} with 1 GPU"),
            Ok(count) => format!("{name} with {count} GPUs"),
            Err(error) => format!("{name}, not in use: {error}"),
        }
    }

    fn query(&self, address: u64) -> Result<Option<Attributes>> {
        let Some(runtime) = runtime_if(|hip| hip.may_know(address)) else { return Ok(None) };
        let mut found = PointerAttributes::default();
        match runtime.call(|api| api.hipPointerGetAttributes(&mut found, address)) {
            Ok(()) if Some(found.memory_type) != runtime.types.unregistered => {}
            // ROCm 5 calls host memory an invalid value. The other codes mean that there is no GPU.
            Ok(()) | Err(Failure { code: 1 | 3 | 4 | 35 | 100 | 101, .. }) => return Ok(None),
            Err(failure) => return Err(failure.into()),
        }
        let mut kind = match found.memory_type {
            memory if memory == runtime.types.managed || found.is_managed != 0 => Kind::Managed,
            memory if memory == runtime.types.host => Kind::Pinned,
            _ => Kind::Device,
        };
        let mut range = Span::default();
        let asked = runtime
            .call(|api| api.hipMemGetAddressRange(&mut range.start, &mut range.len, address));
        let bounded = asked.is_ok() && range.holds(address, 1);
        let id = runtime.id_at(address);
        // Only newer versions answer this. On older ones the export fails instead.
        let legacy = runtime.attribute(layout::IS_LEGACY_CAPABLE, address);
        let ordinal = found.device.max(0) as u32;
        if kind == Kind::Device && legacy != Some(1) && is_piece(ordinal, address) {
            kind = Kind::Vmm;
        }
        let extent = if bounded { range } else { Span { start: address, len: u64::MAX - address } };
        Ok(Some(Attributes {
            kind,
            // Without an id, a mapping of freed memory could pass for one of its successor.
            exportable: kind == Kind::Device && bounded && id.is_some() && legacy != Some(0),
            // HIP has the mark, but its blocking copies ignore it.
            copies_block: false,
            context: Context(0),
            ordinal,
            id: id.unwrap_or_else(|| MADE_UP_IDS + self.fresh_number()),
            extent,
            reservation: extent,
            // No version tells which pool an address belongs to.
            pool: 0,
        }))
    }

    fn devices(&self) -> Result<Vec<GpuId>> {
        let identify = |device| {
            // Some cards have no serial number and so share a UUID; their bus addresses differ.
            let uuid = get(|api, uuid| api.hipDeviceGetUuid(uuid, device)).unwrap_or_default();
            // SAFETY: the buffer is as long as stated.
            let bus = get(|api, bus: &mut [u8; 16]| unsafe {
                api.hipDeviceGetPCIBusId(bus.as_mut_ptr(), 16, device)
            })?;
            Ok(GpuId(std::array::from_fn(|at| uuid[at] ^ bus[at])))
        };
        (0..get(Api::hipGetDeviceCount)?).map(identify).collect()
    }

    fn primary_context(&self, ordinal: u32) -> Result<Context> {
        let (runtime, context) = (runtime()?, Context(u64::from(ordinal) + 1));
        let mut witnesses = lock(&self.witnesses);
        if !witnesses.get(&context).is_some_and(|witness| witness.is_alive(runtime)) {
            let previous = self.enter(context)?;
            let address = self.alloc(1).ok();
            self.leave(previous);
            let allocation = address.and_then(|address| Some((address, runtime.id_at(address)?)));
            lock(&self.streams).remove(&ordinal);
            witnesses.insert(context, Witness { epoch: self.fresh_number(), allocation });
        }
        Ok(context)
    }

    fn epoch(&self, context: Context) -> Option<u64> {
        let witness = *lock(&self.witnesses).get(&context)?;
        witness.is_alive(runtime().ok()?).then_some(witness.epoch)
    }

    fn shares_by_time(&self, _ordinal: u32) -> bool {
        // An AMD GPU runs the queues of several processes at once.
        false
    }

    fn can_reach(&self, ordinal: u32, peer: u32) -> Result<bool> {
        Ok(get(|api, can| api.hipDeviceCanAccessPeer(can, ordinal, peer))? != 0)
    }

    fn has_pageable_access(&self) -> bool {
        let has = |device| {
            get(|api, has| api.hipDeviceGetAttribute(has, layout::PAGEABLE_ACCESS, device))
        };
        (0..get(Api::hipGetDeviceCount).unwrap_or(0)).any(|device| has(device) == Ok(1))
    }

    fn locate(&self, stream: Stream) -> Result<Option<(Context, u32)>> {
        let ordinal = loaded().filter(|_| !is_exiting()).and_then(|hip| hip.gpu_of(stream));
        let Some(ordinal) = ordinal.filter(|_| runtime_if(|_| true).is_some()) else {
            return Ok(None);
        };
        // A thread that has chosen no GPU has the first. If the process has neither allocated nor
        // queued anything there, its default stream is idle, and our witness must stay away.
        let is_used = !stream.is_default()
            || get(|api, active| api.hipDevicePrimaryCtxGetState(ordinal, &mut 0, active)) != Ok(0);
        Ok(is_used.then_some((Context(0), ordinal)))
    }

    fn exchange_capture_mode(&self, CaptureMode(mut mode): CaptureMode) -> CaptureMode {
        if let Some(runtime) = runtime_if(|_| false) {
            let _ = runtime.call(|api| api.hipThreadExchangeStreamCaptureMode(&mut mode));
        }
        CaptureMode(mode)
    }

    fn enter(&self, context: Context) -> Result<Context> {
        let previous = get(Api::hipGetDevice)?;
        if previous != ordinal_of(context) {
            call(|api| api.hipSetDevice(ordinal_of(context)))?;
        }
        Ok(Context(u64::from(previous) + 1))
    }

    fn leave(&self, previous: Context) {
        let _ = call(|api| api.hipSetDevice(ordinal_of(previous)));
    }

    fn enable_peer(&self, peer: Context) -> Result<()> {
        match call(|api| api.hipDeviceEnablePeerAccess(ordinal_of(peer), 0)) {
            Err(error) if error.code() == Some(layout::PEER_ALREADY_ENABLED) => Ok(()),
            answer => answer,
        }
    }

    fn alloc(&self, len: u64) -> Result<u64> {
        get(|api, address| api.hipMalloc(address, len))
    }

    fn free(&self, address: u64) -> Result<()> {
        call(|api| api.hipFree(address))
    }

    unsafe fn pin(&self, span: Span) -> Result<()> {
        // SAFETY: the caller keeps the range mapped.
        call(|api| unsafe { api.hipHostRegister(span.start, span.len, layout::PIN_FLAGS) })
    }

    fn unpin(&self, address: u64) -> Result<()> {
        call(|api| api.hipHostUnregister(address))
    }

    fn export_legacy(&self, address: u64) -> Result<Opaque> {
        let mut handle = IpcHandle([0; 64]);
        call(|api| api.hipIpcGetMemHandle(&mut handle, address)).map(|()| handle.0)
    }

    fn open_legacy(&self, handle: &Opaque) -> Result<u64> {
        let open =
            |flag| get(|api, address| api.hipIpcOpenMemHandle(address, IpcHandle(*handle), flag));
        // The one flag changed its value along the way, and a version may refuse the other.
        let [old, new] = layout::ENABLE_PEER_ACCESS;
        open(new).or_else(|error| if error.code() == Some(1) { open(old) } else { Err(error) })
    }

    fn close_legacy(&self, address: u64) -> Result<()> {
        call(|api| api.hipIpcCloseMemHandle(address))
    }

    fn create_stream(&self) -> Result<Stream> {
        self.with_streams(Streams::create)
    }

    fn create_blocking_stream(&self) -> Result<Stream> {
        self.with_streams(Streams::follower)
    }

    fn destroy_stream(&self, stream: Stream) -> Result<()> {
        match self.with_streams(|streams| Ok(streams.give_back(stream)))? {
            true => call(|api| api.hipStreamDestroy(stream.0)),
            false => Ok(()),
        }
    }

    fn is_capturing(&self, stream: Stream) -> Result<bool> {
        let runtime = runtime()?;
        is_capturing(|status| runtime.call(|api| api.hipStreamIsCapturing(stream.0, status)))
    }

    fn is_idle(&self, stream: Stream) -> Result<bool> {
        has_finished(runtime()?.call(|api| api.hipStreamQuery(stream.0)))
    }

    fn synchronize(&self, stream: Stream) -> Result<()> {
        match call(|api| api.hipStreamSynchronize(stream.0)) {
            // ROCm 5 refuses this during any capture, even in the relaxed mode.
            Err(error) if error.code() == Some(layout::CAPTURE_UNSUPPORTED) => {}
            answer => return answer,
        }
        let event = self.create_event()?;
        let outcome = self.record(event, stream).and_then(|()| {
            while !self.has_fired(event)? {
                std::thread::yield_now();
            }
            Ok(())
        });
        let _ = self.destroy_event(event);
        outcome
    }

    fn create_event(&self) -> Result<Event> {
        get(|api, event| api.hipEventCreateWithFlags(event, layout::NO_TIMING)).map(Event)
    }

    fn destroy_event(&self, event: Event) -> Result<()> {
        call(|api| api.hipEventDestroy(event.0))
    }

    fn record(&self, event: Event, stream: Stream) -> Result<()> {
        self.with_streams(|streams| streams.record(event, stream))
    }

    fn has_fired(&self, event: Event) -> Result<bool> {
        has_finished(runtime()?.call(|api| api.hipEventQuery(event.0)))
    }

    unsafe fn copy(&self, stream: Stream, copy: &CopyOp) -> Result<()> {
        let mut queued = 0;
        while queued < copy.len {
            // SAFETY: the caller's promise. It also waits for the stream after a failure, when
            // earlier parts may be running.
            queued += unsafe { copy_part(stream, copy, queued) }?;
        }
        Ok(())
    }

    unsafe fn copy_rows(&self, stream: Stream, rows: &Rows) -> Result<()> {
        let Rows { sides, width, count, pitches } = *rows;
        for (side, pitch) in sides.into_iter().zip(pitches) {
            let span = (count - 1) * pitch + width;
            if within_piece(side, 0, span)? < span {
                return Err(Error::new("a 2D copy cannot cross pieces"));
            }
        }
        let ([to, from], any) = (sides.map(Side::address), layout::ANY_DIRECTION);
        // SAFETY: the caller vouches for both ends.
        call(|api| unsafe {
            api.hipMemcpy2DAsync(to, pitches[0], from, pitches[1], width, count, any, stream.0)
        })
    }
}
