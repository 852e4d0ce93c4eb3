//! An application on CUDA.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use nearwire_ipc::cuda::api::attribute::SYNC_MEMOPS;
use nearwire_ipc::cuda::api::{Api, NON_BLOCKING, PIN_FLAGS, POSIX_DESCRIPTOR, Properties};
use nearwire_ipc::symbols::{functions, output};
use nearwire_ipc::{Error, Gpus, Stream};

use super::ledger::Ledger;
use super::{Allocator, App, Graph, VMM_GRANULE};
use crate::{Result, lock};

const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");

functions! {
    /// The functions that only an application calls.
    AppApi {
        safe cuInit(flags: u32);
        raw cuDeviceGetName(name: *mut u8, len: u32, device: u32);
        raw cuDevicePrimaryCtxReset | "cuDevicePrimaryCtxReset_v2" (device: u32);
        safe cuMemGetInfo | "cuMemGetInfo_v2" (free: &mut u64, total: &mut u64);
        safe cuMemAllocManaged(address: &mut u64, len: u64, flags: u32);
        safe cuMemAllocAsync(address: &mut u64, len: u64, stream: u64);
        safe cuMemAllocFromPoolAsync(address: &mut u64, len: u64, pool: u64, stream: u64);
        safe cuMemFreeAsync(address: u64, stream: u64);
        safe cuMemCreate(piece: &mut u64, len: u64, properties: &Properties, flags: u64);
        safe cuStreamBeginCapture | "cuStreamBeginCapture_v2" (stream: u64, mode: u32);
        safe cuStreamEndCapture(stream: u64, graph: &mut u64);
        safe cuGraphInstantiateWithFlags(ready: &mut u64, graph: u64, flags: u64);
        safe cuGraphLaunch(ready: u64, stream: u64);
        safe cuGraphExecDestroy(ready: u64);
        raw cuMemcpy(to: u64, from: u64, len: u64);
    }
}

#[derive(Debug)]
pub(super) struct CudaApp {
    api: Api,
    own: AppApi,
    count: u32,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    selected: u32,
    cards: BTreeMap<u32, Card>,
    ledger: Ledger,
}

/// What is kept for one GPU.
#[derive(Debug)]
struct Card {
    context: u64,
    /// The stream for reads, writes and `touch`.
    stream: u64,
    streams: Vec<u64>,
    pool: Option<u64>,
    touch: u64,
    spin: u64,
    fill: u64,
    /// A pinned byte for the spinning kernel's verdict.
    verdict: u64,
}

/// The locked state, with the selected GPU's context current.
struct Selected<'a>(MutexGuard<'a, State>);

impl Selected<'_> {
    fn card(&mut self) -> &mut Card {
        let State { cards, selected, .. } = &mut *self.0;
        cards.get_mut(selected).expect("`selected` sets the card up")
    }

    fn check_stream(&mut self, stream: Stream) -> Result<()> {
        let known = stream == Stream::DEFAULT || self.card().streams.contains(&stream.handle());
        known.then_some(()).ok_or_else(|| Error::new("the selected GPU has no such stream"))
    }
}

impl CudaApp {
    pub fn start() -> Result<CudaApp> {
        let library = nearwire_ipc::cuda::library()?;
        // SAFETY: this is libcuda, it is never unloaded, and callers' handles are checked.
        let (api, own) = unsafe { (Api::load(library), AppApi::load(library)) };
        own.cuInit(0)?;
        let count = output(|count| api.cuDeviceGetCount(count))?;
        Ok(CudaApp { api, own, count, state: Mutex::default() })
    }

    fn selected(&self) -> Result<Selected<'_>> {
        let mut state = lock(&self.state);
        let ordinal = state.selected;
        match state.cards.get(&ordinal) {
            Some(card) => self.api.cuCtxSetCurrent(card.context)?,
            None => drop(state.cards.insert(ordinal, self.set_up(ordinal)?)),
        }
        Ok(Selected(state))
    }

    fn set_up(&self, ordinal: u32) -> Result<Card> {
        let api = &self.api;
        let context = output(|context| api.cuDevicePrimaryCtxRetain(context, ordinal))?;
        api.cuCtxSetCurrent(context)?;
        // SAFETY: the text ends with a zero.
        let module = output(|module| unsafe { api.cuModuleLoadData(module, PTX.as_ptr().cast()) })?;
        let function = |name: &CStr| {
            // SAFETY: so does each name.

            output(|found| unsafe { api.cuModuleGetFunction(found, module, name.as_ptr()) })
        };
        Ok(Card {
            context,
            stream: output(|stream| api.cuStreamCreate(stream, NON_BLOCKING))?,
            streams: Vec::new(),
            pool: None,
            touch: function(c"touch")?,
            spin: function(c"spin")?,
            fill: function(c"fill")?,
            verdict: output(|verdict| api.cuMemHostAlloc(verdict, 1, PIN_FLAGS))?,
        })
    }

    /// # Safety
    /// The arguments must be the kernel's, and its ranges must have been checked.
    unsafe fn launch<const N: usize>(
        &self,
        function: u64,
        width: u32,
        stream: u64,
        values: [u64; N],
    ) -> Result<()> {
        let arguments = values.each_ref().map(|value| ptr::from_ref(value).cast());
        // SAFETY: the caller vouches for the arguments, and the driver copies them.
        Ok(unsafe {
            self.api.cuLaunchKernel(
                function,
                width,
                1,
                1,
                width,
                1,
                1,
                0,
                stream,
                arguments.as_ptr(),
                0,
            )
        }?)
    }

    fn add_stream(&self, flags: u32) -> Result<Stream> {
        let mut gpu = self.selected()?;
        let stream = output(|stream| self.api.cuStreamCreate(stream, flags))?;
        gpu.card().streams.push(stream);
        // SAFETY: it lasts until a reset, whose caller promises not to use it again.
        Ok(unsafe { Stream::from_raw(stream as _) })
    }

    /// With no address and byte to watch, the kernel only takes its time.
    fn spin(&self, stream: Stream, watched: Option<(u64, u8)>, limit: Duration) -> Result<()> {
        let mut gpu = self.selected()?;
        gpu.check_stream(stream)?;
        watched.map_or(Ok(()), |(address, _)| gpu.0.ledger.check(address, 1))?;
        let Card { spin, verdict, .. } = *gpu.card();
        let (address, value) = watched.map_or((verdict, 256), |(at, byte)| (at, byte.into()));
        let limit = limit.as_nanos().min(1 << 62) as u64;
        // SAFETY: the byte was checked, and the verdict's is ours.
        unsafe { self.launch(spin, 1, stream.handle(), [address, value, limit, verdict]) }
    }

    fn fill(&self, stream: Stream, address: u64, len: u64, value: u64) -> Result<()> {
        let mut gpu = self.selected()?;
        gpu.check_stream(stream)?;
        gpu.0.ledger.check(address, len)?;
        let width = (len / 8).isqrt().clamp(1, 256) as u32;
        // SAFETY: the range was checked.
        unsafe { self.launch(gpu.card().fill, width, stream.handle(), [address, len, value]) }
    }

    fn alloc_vmm(&self, len: u64, piece: u64, allocator: Allocator, on_host: bool) -> Result<u64> {
        let mut gpu = self.selected()?;
        let ordinal = gpu.0.selected;
        let too_long = || Error::driver("cuMemCreate", 2);
        let piece = piece.max(1).checked_next_multiple_of(VMM_GRANULE).ok_or_else(too_long)?;
        let handles = if allocator == Allocator::Vmm { POSIX_DESCRIPTOR } else { 0 };
        let properties =
            if on_host { Properties::on_host() } else { Properties::new(ordinal, handles) };
        let mut pieces = Vec::new();
        let start = (0..len.div_ceil(piece))
            .try_for_each(|_| {
                output(|made| self.own.cuMemCreate(made, piece, &properties, 0))
                    .map(|made| pieces.push((made, piece)))
            })
            .and_then(|()| self.api.map_pieces(&pieces, ordinal));
        // The mappings keep the pieces alive.
        pieces.iter().try_for_each(|(made, _)| self.api.cuMemRelease(*made))?;
        Ok(gpu.0.ledger.add(start?, pieces.len() as u64 * piece, allocator, ordinal))
    }

    /// # Safety
    /// The end that is not `checked` must be `len` bytes of the caller's own.
    unsafe fn copy_and_wait(&self, to: u64, from: u64, len: usize, checked: u64) -> Result<()> {
        let mut gpu = self.selected()?;
        gpu.0.ledger.check(checked, len as u64)?;
        let stream = gpu.card().stream;
        // SAFETY: one end was checked, and the other is borrowed until the stream is done.
        unsafe { self.api.cuMemcpyAsync(to, from, len as u64, stream) }?;
        Ok(self.api.cuStreamSynchronize(stream)?)
    }
}

impl App for CudaApp {
    fn gpus(&self) -> Arc<Gpus> {
        Gpus::system()
    }

    fn name(&self) -> String {
        let mut name = [0; 128];
        // SAFETY: the buffer is longer than stated.
        let _ =
            unsafe { self.own.cuDeviceGetName(name.as_mut_ptr(), 127, lock(&self.state).selected) };
        CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned()
    }

    fn gpu_count(&self) -> u32 {
        self.count
    }

    fn select(&self, ordinal: u32) -> Result<()> {
        if ordinal >= self.count {
            return Err(Error::new(format!(
                "there is no GPU {ordinal}: this process sees {}",
                self.count
            )));
        }
        lock(&self.state).selected = ordinal;
        self.selected().map(drop)
    }

    fn current_context(&self) -> u64 {
        output(|context| self.api.cuCtxGetCurrent(context)).unwrap_or(0)
    }

    fn supports(&self, allocator: Allocator) -> bool {
        let attribute = match allocator {
            Allocator::Pinned | Allocator::Device => return true,
            Allocator::Managed => 83,
            Allocator::VmmPrivate => 102,
            Allocator::Vmm => 103,
            Allocator::Pool => 115,
            Allocator::ExportablePool => 119,
        };
        let ordinal = lock(&self.state).selected;
        output(|value| self.api.cuDeviceGetAttribute(value, attribute, ordinal))
            .is_ok_and(|value| value & 1 != 0)
    }

    fn alloc(&self, allocator: Allocator, len: u64) -> Result<u64> {
        let len = len.max(1);
        if allocator.kind() == nearwire_ipc::Kind::Vmm {
            return self.alloc_vmm(len, len, allocator, false);
        }
        let mut gpu = self.selected()?;
        let (ordinal, stream) = (gpu.0.selected, gpu.card().stream);
        let mut address = 0;
        match allocator {
            Allocator::Pinned => self.api.cuMemHostAlloc(&mut address, len, PIN_FLAGS),
            Allocator::Managed => self.own.cuMemAllocManaged(&mut address, len, 1),
            Allocator::Pool => self.own.cuMemAllocAsync(&mut address, len, stream),
            Allocator::ExportablePool => {
                let properties = Properties::new(ordinal, POSIX_DESCRIPTOR);
                let create = || output(|pool| self.api.cuMemPoolCreate(pool, &properties));
                let pool = gpu.card().pool.map_or_else(create, Ok)?;
                gpu.card().pool = Some(pool);
                self.own.cuMemAllocFromPoolAsync(&mut address, len, pool, stream)
            }
            _ => self.api.cuMemAlloc(&mut address, len),
        }?;
        self.api.cuStreamSynchronize(stream)?;
        Ok(gpu.0.ledger.add(address, len, allocator, ordinal))
    }

    fn alloc_pieces(&self, len: u64, piece: u64) -> Result<u64> {
        self.alloc_vmm(len.max(1), piece, Allocator::Vmm, false)
    }

    fn alloc_host_vmm(&self, len: u64) -> Result<u64> {
        self.alloc_vmm(len.max(1), len, Allocator::VmmPrivate, true)
    }

    fn free(&self, address: u64) -> Result<()> {
        let mut gpu = self.selected()?;
        let (entry, stream) = (gpu.0.ledger.remove(address)?, gpu.card().stream);
        match entry.allocator {
            // SAFETY: it came from `cuMemHostAlloc`, and only its address was handed out.
            Allocator::Pinned => unsafe { self.api.cuMemFreeHost(address) }?,
            Allocator::Managed | Allocator::Device => self.api.cuMemFree(address)?,
            Allocator::Pool | Allocator::ExportablePool => {
                self.own.cuMemFreeAsync(address, stream)?
            }
            Allocator::Vmm | Allocator::VmmPrivate => self.api.unmap_pieces(entry.span)?,
        }
        Ok(self.api.cuStreamSynchronize(stream)?)
    }

    fn free_memory(&self) -> Result<u64> {
        let _gpu = self.selected()?;
        output(|free| self.own.cuMemGetInfo(free, &mut 0))
    }

    unsafe fn reset(&self) -> Result<()> {
        let mut state = lock(&self.state);
        let ordinal = state.selected;
        state.cards.remove(&ordinal);
        state.ledger.forget_gpu(ordinal);
        // SAFETY: the caller promises that nothing of that GPU's is in use.
        Ok(unsafe { self.own.cuDevicePrimaryCtxReset(ordinal) }?)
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
        let gpu = self.selected()?;
        gpu.0.ledger.check(address, bytes.len() as u64)?;
        // SAFETY: the destination was checked, and the call is done with the slice when it returns.
        Ok(unsafe { self.own.cuMemcpy(address, bytes.as_ptr() as u64, bytes.len() as u64) }?)
    }

    fn copy_plain(&self, to: u64, from: u64, len: u64) -> Result<()> {
        let gpu = self.selected()?;
        gpu.0.ledger.check(to, len).and(gpu.0.ledger.check(from, len))?;
        // SAFETY: both ends were checked.
        Ok(unsafe { self.own.cuMemcpy(to, from, len) }?)
    }

    fn touch(&self, address: u64) -> Result<()> {
        let mut gpu = self.selected()?;
        gpu.0.ledger.check(address, 1)?;
        let Card { touch, stream, .. } = *gpu.card();
        // SAFETY: the byte was checked.
        unsafe { self.launch(touch, 1, stream, [address]) }?;
        Ok(self.api.cuStreamSynchronize(stream)?)
    }

    fn create_stream(&self) -> Result<Stream> {
        self.add_stream(NON_BLOCKING)
    }

    fn create_blocking_stream(&self) -> Result<Stream> {
        self.add_stream(0)
    }

    fn begin_capture(&self, stream: Stream) -> Result<()> {
        const GLOBAL: u32 = 0;
        self.selected()?.check_stream(stream)?;
        Ok(self.own.cuStreamBeginCapture(stream.handle(), GLOBAL)?)
    }

    fn end_capture(&self, stream: Stream) -> Result<()> {
        self.selected()?.check_stream(stream)?;
        let graph = output(|graph| self.own.cuStreamEndCapture(stream.handle(), graph))?;
        Ok(self.api.cuGraphDestroy(graph)?)
    }

    fn finish_graph(&self, stream: Stream) -> Result<Graph> {
        self.selected()?.check_stream(stream)?;
        let graph = output(|graph| self.own.cuStreamEndCapture(stream.handle(), graph))?;
        let ready = output(|ready| self.own.cuGraphInstantiateWithFlags(ready, graph, 0));
        self.api.cuGraphDestroy(graph)?;
        ready.map(Graph)
    }

    fn replay(&self, graph: &Graph, stream: Stream) -> Result<()> {
        self.selected()?.check_stream(stream)?;
        Ok(self.own.cuGraphLaunch(graph.0, stream.handle())?)
    }

    fn destroy_graph(&self, graph: Graph) -> Result<()> {
        Ok(self.own.cuGraphExecDestroy(graph.0)?)
    }

    fn follow(&self, stream: Stream, earlier: Stream) -> Result<()> {
        let mut gpu = self.selected()?;
        gpu.check_stream(stream).and(gpu.check_stream(earlier))?;
        let event = output(|event| self.api.cuEventCreate(event, 0))?;
        self.api.cuEventRecord(event, earlier.handle())?;
        self.api.cuStreamWaitEvent(stream.handle(), event, 0)?;
        Ok(self.api.cuEventDestroy(event)?)
    }

    fn unmark(&self, address: u64) -> Result<()> {
        self.selected()?.0.ledger.check(address, 1)?;
        // VMM memory has no mark of its own.
        let _ = self.api.cuPointerSetAttribute(&0, SYNC_MEMOPS, address);
        Ok(self.api.cuCtxSetFlags(0)?)
    }

    fn synchronize(&self, stream: Stream) -> Result<()> {
        self.selected()?.check_stream(stream)?;
        Ok(self.api.cuStreamSynchronize(stream.handle())?)
    }

    fn slow_fill(&self, stream: Stream, address: u64, len: u64, byte: u8) -> Result<()> {
        self.keep_busy(stream, Duration::from_millis(50))?;
        self.fill_on(stream, address, len, byte)
    }

    fn fill_on(&self, stream: Stream, address: u64, len: u64, byte: u8) -> Result<()> {
        self.fill(stream, address, len, byte.into())
    }

    fn add_on(&self, stream: Stream, address: u64, len: u64, byte: u8) -> Result<()> {
        self.fill(stream, address, len, 256 + u64::from(byte))
    }

    fn copy_on(&self, stream: Stream, to: u64, from: u64, len: u64) -> Result<()> {
        let mut gpu = self.selected()?;
        gpu.check_stream(stream)?;
        gpu.0.ledger.check(to, len).and(gpu.0.ledger.check(from, len))?;
        // SAFETY: both ends were checked, and freeing either waits for the copy.
        Ok(unsafe { self.api.cuMemcpyAsync(to, from, len, stream.handle()) }?)
    }

    fn keep_busy(&self, stream: Stream, time: Duration) -> Result<()> {
        self.spin(stream, None, time)
    }

    fn spin_while(&self, stream: Stream, address: u64, byte: u8, limit: Duration) -> Result<()> {
        self.spin(stream, Some((address, byte)), limit)
    }

    fn finish_spin(&self, stream: Stream) -> Result<bool> {
        self.synchronize(stream)?;
        let mut gpu = self.selected()?;
        // SAFETY: the byte is pinned memory of this card's, and the kernel has finished.
        Ok(unsafe { ptr::read_volatile(gpu.card().verdict as *const u8) } == 1)
    }
}
