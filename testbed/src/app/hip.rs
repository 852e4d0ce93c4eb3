//! An application on HIP. No code for AMD GPUs ships with the crate, so there are no kernels:
//! `touch` and `slow_fill` use the runtime's copies and fills, and nothing can spin.

mod pieces;

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use libloading::Library;
use nearwire_ipc::hip::api::Api;
use nearwire_ipc::hip::layout::{ANY_DIRECTION, BLOCKING, NON_BLOCKING, PIN_FLAGS};
use nearwire_ipc::symbols::{functions, output};
use nearwire_ipc::{Error, Gpus, Stream, hip};

use self::pieces::Pieces;
use super::ledger::Ledger;
use super::{Allocator, App, VMM_GRANULE};
use crate::{Result, lock};

functions! {
    /// The functions that only an application calls.
    AppApi {
        safe hipInit(flags: u32);
        raw hipDeviceGetName(name: *mut u8, len: u32, device: u32);
        raw hipDeviceReset();
        safe hipMemGetInfo(free: &mut u64, total: &mut u64);
        safe hipHostMalloc(address: &mut u64, len: u64, flags: u32);
        raw hipHostFree(address: u64);
        safe hipMallocManaged(address: &mut u64, len: u64, flags: u32);
        safe hipMallocAsync(address: &mut u64, len: u64, stream: u64);
        safe hipFreeAsync(address: u64, stream: u64);
        raw hipMemcpy(to: u64, from: u64, len: u64, direction: u32);
        raw hipMemsetAsync(address: u64, byte: u32, len: u64, stream: u64);
        safe hipStreamAddCallback(stream: u64, callback: extern "C" fn(u64, u32, u64), data: u64, flags: u32);
        safe hipStreamBeginCapture(stream: u64, mode: u32);
        safe hipStreamEndCapture(stream: u64, graph: &mut u64);
        safe hipGraphDestroy(graph: u64);
    }
}

#[derive(Debug)]
pub(super) struct HipApp {
    api: Api,
    own: AppApi,
    pieces: Option<Pieces>,
    count: u32,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    selected: u32,
    /// Each GPU's streams. The first is for reads and writes.
    streams: BTreeMap<u32, Vec<u64>>,
    ledger: Ledger,
}

impl State {
    fn check_stream(&self, stream: Stream) -> Result<()> {
        let known =
            stream == Stream::DEFAULT || self.streams[&self.selected].contains(&stream.handle());
        known.then_some(()).ok_or_else(|| Error::new("the selected GPU has no such stream"))
    }
}

extern "C" fn idle(_stream: u64, _status: u32, _data: u64) {
    std::thread::sleep(Duration::from_millis(50));
}

fn lacks<T>(what: impl std::fmt::Display) -> Result<T> {
    Err(Error::new(format!("the HIP application has no {what}")))
}

impl HipApp {
    pub fn start() -> Result<HipApp> {
        let names = ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so"];
        // SAFETY: these are HIP, which an application may load.
        let load = || names.iter().find_map(|name| unsafe { Library::new(*name) }.ok());
        let hip = hip::library().or_else(|| load().and_then(|_library| hip::library()));
        let hip = hip.ok_or_else(|| Error::new("no HIP: libamdhip64 cannot be loaded"))?;
        // SAFETY: this is HIP, it is never unloaded, and callers' handles are checked.
        let (api, own) = unsafe { (Api::load(hip), AppApi::load(hip)) };
        own.hipInit(0)?;
        let count = output(|count| api.hipGetDeviceCount(count))?;
        let has_pieces = output(|version| api.hipRuntimeGetVersion(version))? >= 60_000_000;
        // SAFETY: as above.
        let pieces = has_pieces.then(|| unsafe { Pieces::load(hip) });
        Ok(HipApp { api, own, pieces, count, state: Mutex::default() })
    }

    /// Makes the selected GPU current, and returns the locked state and that GPU's first stream.
    fn selected(&self) -> Result<(MutexGuard<'_, State>, u64)> {
        let mut state = lock(&self.state);
        let ordinal = state.selected;
        self.api.hipSetDevice(ordinal)?;
        let streams = state.streams.entry(ordinal).or_default();
        if streams.is_empty() {
            streams.push(output(|stream| self.api.hipStreamCreateWithFlags(stream, NON_BLOCKING))?);
        }
        let first = streams[0];
        Ok((state, first))
    }

    fn add_stream(&self, flags: u32) -> Result<Stream> {
        let (mut state, _) = self.selected()?;
        let stream = output(|stream| self.api.hipStreamCreateWithFlags(stream, flags))?;
        let ordinal = state.selected;
        state.streams.entry(ordinal).or_default().push(stream);
        // SAFETY: it lasts until a reset, whose caller promises not to use it again.
        Ok(unsafe { Stream::from_raw(stream as _) })
    }

    /// # Safety
    /// The end that is not `checked` must be `len` bytes of the caller's own.
    unsafe fn copy_and_wait(&self, to: u64, from: u64, len: usize, checked: u64) -> Result<()> {
        let (state, stream) = self.selected()?;
        state.ledger.check(checked, len as u64)?;
        // SAFETY: one end was checked, and the other is borrowed until the stream is done.
        unsafe { self.api.hipMemcpyAsync(to, from, len as u64, ANY_DIRECTION, stream) }?;
        Ok(self.api.hipStreamSynchronize(stream)?)
    }
}

impl App for HipApp {
    fn gpus(&self) -> Arc<Gpus> {
        Gpus::system()
    }

    fn name(&self) -> String {
        let mut name = [0; 128];
        // SAFETY: the buffer is longer than stated.
        let _ = unsafe {
            self.own.hipDeviceGetName(name.as_mut_ptr(), 127, lock(&self.state).selected)
        };
        CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned()
    }

    fn gpu_count(&self) -> u32 {
        self.count
    }

    fn select(&self, ordinal: u32) -> Result<()> {
        self.api.hipSetDevice(ordinal)?;
        lock(&self.state).selected = ordinal;
        Ok(())
    }

    /// HIP has only a current device, which on a new thread is device 0.
    fn current_context(&self) -> u64 {
        output(|device| self.api.hipGetDevice(device)).map_or(0, u64::from)
    }

    fn supports(&self, allocator: Allocator) -> bool {
        matches!(
            allocator,
            Allocator::Pinned | Allocator::Managed | Allocator::Device | Allocator::Pool
        ) || allocator == Allocator::VmmPrivate && self.pieces.is_some()
    }

    fn alloc(&self, allocator: Allocator, len: u64) -> Result<u64> {
        if allocator == Allocator::VmmPrivate {
            return self.alloc_pieces(len, len);
        }
        let (mut state, stream) = self.selected()?;
        let (mut address, len, ordinal) = (0, len.max(1), state.selected);
        match allocator {
            Allocator::Pinned => self.own.hipHostMalloc(&mut address, len, PIN_FLAGS),
            Allocator::Managed => self.own.hipMallocManaged(&mut address, len, 1),
            Allocator::Device => self.api.hipMalloc(&mut address, len),
            Allocator::Pool => self.own.hipMallocAsync(&mut address, len, stream),
            _ => return lacks(format_args!("{allocator} memory")),
        }?;
        self.api.hipStreamSynchronize(stream)?;
        Ok(state.ledger.add(address, len, allocator, ordinal))
    }

    /// These pieces cannot be exported.
    fn alloc_pieces(&self, len: u64, piece: u64) -> Result<u64> {
        let Some(pieces) = &self.pieces else { return lacks("vmm memory") };
        let (mut state, _) = self.selected()?;
        let (ordinal, piece) = (state.selected, piece.max(1).next_multiple_of(VMM_GRANULE));
        let span = pieces.map(ordinal, len.max(1), piece)?;
        Ok(state.ledger.add(span.start, span.len, Allocator::VmmPrivate, ordinal))
    }

    fn free(&self, address: u64) -> Result<()> {
        let (mut state, stream) = self.selected()?;
        let entry = state.ledger.remove(address)?;
        if let (Allocator::VmmPrivate, Some(pieces)) = (entry.allocator, &self.pieces) {
            return pieces.unmap(entry.span);
        }
        match entry.allocator {
            // SAFETY: it came from `hipHostMalloc`, and only its address was handed out.
            Allocator::Pinned => unsafe { self.own.hipHostFree(address) },
            Allocator::Pool => self.own.hipFreeAsync(address, stream),
            _ => self.api.hipFree(address),
        }?;
        Ok(self.api.hipStreamSynchronize(stream)?)
    }

    fn free_memory(&self) -> Result<u64> {
        let _state = self.selected()?;
        output(|free| self.own.hipMemGetInfo(free, &mut 0))
    }

    unsafe fn reset(&self) -> Result<()> {
        let (mut state, _) = self.selected()?;
        let ordinal = state.selected;
        state.streams.remove(&ordinal);
        state.ledger.forget_gpu(ordinal);
        // SAFETY: the caller promises that nothing of that GPU's is in use.
        Ok(unsafe { self.own.hipDeviceReset() }?)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the source is the caller's slice.
        unsafe { self.copy_and_wait(address, bytes.as_ptr() as u64, bytes.len(), address) }
    }

    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the destination is the caller's slice.
        unsafe { self.copy_and_wait(bytes.as_mut_ptr() as u64, address, bytes.len(), address) }
    }

    fn write_plain(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let ((state, _), len) = (self.selected()?, bytes.len() as u64);
        state.ledger.check(address, len)?;
        // SAFETY: the destination was checked, and the call is done with the slice when it returns.
        Ok(unsafe { self.own.hipMemcpy(address, bytes.as_ptr() as u64, len, ANY_DIRECTION) }?)
    }

    fn copy_plain(&self, to: u64, from: u64, len: u64) -> Result<()> {
        let (state, _) = self.selected()?;
        state.ledger.check(to, len).and(state.ledger.check(from, len))?;
        // SAFETY: both ends were checked.
        Ok(unsafe { self.own.hipMemcpy(to, from, len, ANY_DIRECTION) }?)
    }

    fn touch(&self, address: u64) -> Result<()> {
        let mut byte = [0];
        self.read(address, &mut byte)?;
        self.write(address, &[byte[0].wrapping_add(1)])
    }

    fn create_stream(&self) -> Result<Stream> {
        self.add_stream(NON_BLOCKING)
    }

    fn synchronize(&self, stream: Stream) -> Result<()> {
        self.selected()?.0.check_stream(stream)?;
        Ok(self.api.hipStreamSynchronize(stream.handle())?)
    }

    fn slow_fill(&self, stream: Stream, address: u64, len: u64, byte: u8) -> Result<()> {
        let (state, _) = self.selected()?;
        state.check_stream(stream).and(state.ledger.check(address, len))?;
        self.own.hipStreamAddCallback(stream.handle(), idle, 0, 0)?;
        // SAFETY: the range was checked.
        Ok(unsafe { self.own.hipMemsetAsync(address, byte.into(), len, stream.handle()) }?)
    }

    fn create_blocking_stream(&self) -> Result<Stream> {
        self.add_stream(BLOCKING)
    }

    fn begin_capture(&self, stream: Stream) -> Result<()> {
        const GLOBAL: u32 = 0;
        self.selected()?.0.check_stream(stream)?;
        Ok(self.own.hipStreamBeginCapture(stream.handle(), GLOBAL)?)
    }

    fn end_capture(&self, stream: Stream) -> Result<()> {
        self.selected()?.0.check_stream(stream)?;
        let graph = output(|graph| self.own.hipStreamEndCapture(stream.handle(), graph))?;
        Ok(self.own.hipGraphDestroy(graph)?)
    }

    fn unmark(&self, _address: u64) -> Result<()> {
        lacks("mark on allocations")
    }

    fn copy_on(&self, stream: Stream, to: u64, from: u64, len: u64) -> Result<()> {
        let (state, _) = self.selected()?;
        state.check_stream(stream)?;
        state.ledger.check(to, len).and(state.ledger.check(from, len))?;
        // SAFETY: both ends were checked, and freeing either waits for the copy.
        Ok(unsafe { self.api.hipMemcpyAsync(to, from, len, ANY_DIRECTION, stream.handle()) }?)
    }

    fn keep_busy(&self, _stream: Stream, _time: Duration) -> Result<()> {
        lacks("spinning kernel")
    }

    fn spin_while(&self, _stream: Stream, _at: u64, _byte: u8, _limit: Duration) -> Result<()> {
        lacks("spinning kernel")
    }

    fn finish_spin(&self, _stream: Stream) -> Result<bool> {
        lacks("spinning kernel")
    }
}
