//! The [`Driver`] over CUDA.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::{Arc, Mutex};

use super::api::attribute::SYNC_MEMOPS;
use super::api::{
    self, Access, Api, Copy2d, CopyAttributes, IpcHandle, Location, Plane, Properties,
};
use super::api::{POSIX_DESCRIPTOR, READ_WRITE};
use super::kernel::Kernel;
use super::query::is_not_running;
use crate::driver::{
    Attributes, CaptureMode, Context, CopyKernel, Driver, Event, Opaque, Rows, Span,
};
use crate::error::Result;
use crate::program::{Capture, Module, Program, Programs};
use crate::symbols::{Failure, NOT_FOUND, has_finished, is_capturing, output};
use crate::{CopyOp, GpuId, Side, Stream, lock};

const MULTIPROCESSORS: u32 = 16;
const MPS_ENABLED: u32 = 133;
const CONTEXT_SYNC_MEMOPS: u32 = 0x80;
const PAGEABLE_ACCESS: u32 = 88;
const NO_CONTEXT: u32 = 201;
const DESTROYED: u32 = 709;
const PEER_ALREADY_ENABLED: u32 = 704;
const RELEASE_THRESHOLD: u32 = 4;
/// The longest list for one batched copy.
const MAX_LIST: usize = 64;

#[derive(Debug)]
pub(super) struct Cuda {
    api: &'static Api,
    /// The pools that `make_pool_exportable` has made.
    pools: Mutex<Vec<u64>>,
}

impl Cuda {
    pub fn new(api: &'static Api) -> Cuda {
        Cuda { api, pools: Mutex::default() }
    }
}

/// Takes over a descriptor that the driver has just made.
fn adopt(descriptor: i32) -> OwnedFd {
    // SAFETY: the call that made it succeeded, so it is open, and nobody else owns it.
    unsafe {
        libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC);
        OwnedFd::from_raw_fd(descriptor)
    }
}

// SAFETY: every answer is the driver's own.
unsafe impl Driver for Cuda {
    fn describe(&self) -> String {
        let version = output(|version| self.api.cuDriverGetVersion(version)).unwrap_or(0);
        let name = format!("CUDA {}.{}", version / 1000, version % 1000 / 10);
        match output(|count| self.api.cuDeviceGetCount(count)) {
            Ok(1) => format!("{name} with 1 GPU"),
            Ok(count) => format!("{name} with {count} GPUs"),
            Err(error) => format!("{name}, not in use: {error}"),
        }
    }

    fn query(&self, address: u64) -> Result<Option<Attributes>> {
        self.api.query(address)
    }

    fn devices(&self) -> Result<Vec<GpuId>> {
        (0..output(|count| self.api.cuDeviceGetCount(count))?)
            .map(|device| output(|uuid| self.api.cuDeviceGetUuid(uuid, device)).map(GpuId))
            .collect()
    }

    fn primary_context(&self, ordinal: u32) -> Result<Context> {
        output(|context| self.api.cuDevicePrimaryCtxRetain(context, ordinal)).map(Context)
    }

    fn epoch(&self, context: Context) -> Option<u64> {
        let mut id = 0;
        match self.api.cuCtxGetId(context.0, &mut id) {
            Err(Failure { code: NOT_FOUND, .. }) => self.api.cuCtxGetApiVersion(context.0, &mut 0),
            answer => answer,
        }
        .ok()
        .map(|()| id)
    }

    fn shares_by_time(&self, ordinal: u32) -> bool {
        output(|on| self.api.cuDeviceGetAttribute(on, MPS_ENABLED, ordinal)) != Ok(1)
    }

    fn can_reach(&self, ordinal: u32, peer: u32) -> Result<bool> {
        Ok(output(|can| self.api.cuDeviceCanAccessPeer(can, ordinal, peer))? != 0)
    }

    fn has_pageable_access(&self) -> bool {
        let has =
            |device| output(|has| self.api.cuDeviceGetAttribute(has, PAGEABLE_ACCESS, device));
        (0..output(|count| self.api.cuDeviceGetCount(count)).unwrap_or(0))
            .any(|it| has(it) == Ok(1))
    }

    fn locate(&self, stream: Stream) -> Result<Option<(Context, u32)>> {
        let mut context = 0;
        // Asking about the default stream fails while a blocking stream is being captured.
        let found = match stream.is_default() {
            true => self.api.cuCtxGetCurrent(&mut context),
            false => self.api.cuStreamGetCtx(stream.0, &mut context),
        };
        match found {
            Err(failure) if is_not_running(failure) => return Ok(None),
            Ok(()) if context == 0 => return Ok(None),
            answer => answer?,
        }
        let previous = self.enter(Context(context))?;
        let ordinal = output(|ordinal| self.api.cuCtxGetDevice(ordinal));
        if previous != Context(context) {
            self.leave(previous);
        }
        match ordinal {
            Err(why)
                if stream.is_default() && matches!(why.code(), Some(NO_CONTEXT | DESTROYED)) =>
            {
                Ok(None)
            }
            ordinal => Ok(Some((Context(context), ordinal?))),
        }
    }

    fn exchange_capture_mode(&self, CaptureMode(mut mode): CaptureMode) -> CaptureMode {
        // It fails only while the driver is not running, and then there is no capture.
        let _ = self.api.cuThreadExchangeStreamCaptureMode(&mut mode);
        CaptureMode(mode)
    }

    fn enter(&self, context: Context) -> Result<Context> {
        let previous = output(|previous| self.api.cuCtxGetCurrent(previous))?;
        if previous != context.0 {
            self.api.cuCtxSetCurrent(context.0)?;
        }
        Ok(Context(previous))
    }

    fn leave(&self, previous: Context) {
        let _ = self.api.cuCtxSetCurrent(previous.0);
    }

    fn enable_peer(&self, peer: Context) -> Result<()> {
        match self.api.cuCtxEnablePeerAccess(peer.0, 0) {
            Err(Failure { code: PEER_ALREADY_ENABLED, .. }) => Ok(()),
            answer => Ok(answer?),
        }
    }

    fn alloc(&self, len: u64) -> Result<u64> {
        output(|address| self.api.cuMemAlloc(address, len))
    }

    fn free(&self, address: u64) -> Result<()> {
        Ok(self.api.cuMemFree(address)?)
    }

    unsafe fn pin(&self, span: Span) -> Result<()> {
        // SAFETY: the caller keeps the range mapped.
        Ok(unsafe { self.api.cuMemHostRegister(span.start, span.len, api::PIN_FLAGS) }?)
    }

    fn unpin(&self, address: u64) -> Result<()> {
        Ok(self.api.cuMemHostUnregister(address)?)
    }

    fn make_copies_block(&self, address: u64) -> bool {
        self.api.cuPointerSetAttribute(&1, SYNC_MEMOPS, address).is_ok()
    }

    fn marked_context(&self) -> Option<Context> {
        let (mut context, mut flags) = (0, 0);
        self.api.cuCtxGetCurrent(&mut context).and(self.api.cuCtxGetFlags(&mut flags)).ok()?;
        (flags & CONTEXT_SYNC_MEMOPS != 0).then_some(Context(context))
    }

    fn may_be_capturing(&self) -> bool {
        self.api.has_made_graphs()
    }

    fn make_all_copies_block(&self) -> Result<()> {
        let flags = output(|flags| self.api.cuCtxGetFlags(flags))?;
        Ok(self.api.cuCtxSetFlags(flags | CONTEXT_SYNC_MEMOPS)?)
    }

    fn export_legacy(&self, address: u64) -> Result<Opaque> {
        let mut handle = IpcHandle([0; 64]);
        self.api.cuIpcGetMemHandle(&mut handle, address)?;
        Ok(handle.0)
    }

    fn open_legacy(&self, handle: &Opaque) -> Result<u64> {
        const ENABLE_PEER_ACCESS: u32 = 1;
        output(|address| {
            self.api.cuIpcOpenMemHandle(address, IpcHandle(*handle), ENABLE_PEER_ACCESS)
        })
    }

    fn close_legacy(&self, address: u64) -> Result<()> {
        Ok(self.api.cuIpcCloseMemHandle(address)?)
    }

    fn export_piece(&self, address: u64) -> Result<OwnedFd> {
        let piece = output(|piece| self.api.cuMemRetainAllocationHandle(piece, address))?;
        let descriptor =
            output(|fd| self.api.cuMemExportToShareableHandle(fd, piece, POSIX_DESCRIPTOR, 0))
                .map(adopt);
        self.close_piece(piece).and(descriptor)
    }

    fn open_piece(&self, descriptor: BorrowedFd<'_>) -> Result<u64> {
        let descriptor = descriptor.as_raw_fd() as u64;
        output(|piece| self.api.cuMemImportFromShareableHandle(piece, descriptor, POSIX_DESCRIPTOR))
    }

    fn close_piece(&self, piece: u64) -> Result<()> {
        Ok(self.api.cuMemRelease(piece)?)
    }

    fn map_pieces(&self, pieces: &[(u64, u64)], ordinal: u32) -> Result<u64> {
        self.api.map_pieces(pieces, ordinal)
    }

    fn unmap_pieces(&self, span: Span) -> Result<()> {
        self.api.unmap_pieces(span)
    }

    fn make_pool_exportable(&self, ordinal: u32) -> Result<()> {
        let mut pools = lock(&self.pools);
        let old = output(|pool| self.api.cuDeviceGetMemPool(pool, ordinal))?;
        if pools.contains(&old) {
            return Ok(());
        }
        let properties = Properties::new(ordinal, POSIX_DESCRIPTOR);
        let pool = output(|pool| self.api.cuMemPoolCreate(pool, &properties))?;
        // The application may have tuned how much freed memory the old pool keeps.
        if let Ok(keep) =
            output(|keep| self.api.cuMemPoolGetAttribute(old, RELEASE_THRESHOLD, keep))
        {
            let _ = self.api.cuMemPoolSetAttribute(pool, RELEASE_THRESHOLD, &keep);
        }
        self.api.cuDeviceSetMemPool(ordinal, pool).inspect_err(|_| {
            let _ = self.api.cuMemPoolDestroy(pool);
        })?;
        pools.push(pool);
        Ok(())
    }

    fn export_pool(&self, pool: u64) -> Result<OwnedFd> {
        output(|fd| self.api.cuMemPoolExportToShareableHandle(fd, pool, POSIX_DESCRIPTOR, 0))
            .map(adopt)
    }

    fn export_pointer(&self, address: u64) -> Result<Opaque> {
        let mut data = [0; 64];
        self.api.cuMemPoolExportPointer(&mut data, address)?;
        Ok(data)
    }

    fn open_pool(&self, descriptor: BorrowedFd<'_>, ordinal: u32) -> Result<u64> {
        let fd = descriptor.as_raw_fd() as u64;
        let pool = output(|pool| {
            self.api.cuMemPoolImportFromShareableHandle(pool, fd, POSIX_DESCRIPTOR, 0)
        })?;
        // SAFETY: the list has one entry.
        let granted = unsafe {
            self.api.cuMemPoolSetAccess(pool, &Access(Location::gpu(ordinal), READ_WRITE), 1)
        };
        granted.inspect_err(|_| {
            let _ = self.api.cuMemPoolDestroy(pool);
        })?;
        Ok(pool)
    }

    fn close_pool(&self, pool: u64) -> Result<()> {
        Ok(self.api.cuMemPoolDestroy(pool)?)
    }

    fn open_pointer(&self, pool: u64, data: &Opaque) -> Result<u64> {
        output(|address| self.api.cuMemPoolImportPointer(address, pool, &mut data.clone()))
    }

    fn close_pointer(&self, address: u64) -> Result<()> {
        self.free(address)
    }

    fn create_stream(&self) -> Result<Stream> {
        output(|stream| self.api.cuStreamCreate(stream, api::NON_BLOCKING)).map(Stream)
    }

    fn create_blocking_stream(&self) -> Result<Stream> {
        output(|stream| self.api.cuStreamCreate(stream, 0)).map(Stream)
    }

    fn destroy_stream(&self, stream: Stream) -> Result<()> {
        Ok(self.api.cuStreamDestroy(stream.0)?)
    }

    fn is_capturing(&self, stream: Stream) -> Result<bool> {
        is_capturing(|status| self.api.cuStreamIsCapturing(stream.0, status))
    }

    fn is_idle(&self, stream: Stream) -> Result<bool> {
        has_finished(self.api.cuStreamQuery(stream.0))
    }

    fn synchronize(&self, stream: Stream) -> Result<()> {
        Ok(self.api.cuStreamSynchronize(stream.0)?)
    }

    fn create_event(&self) -> Result<Event> {
        const NO_TIMING: u32 = 2;
        output(|event| self.api.cuEventCreate(event, NO_TIMING)).map(Event)
    }

    fn destroy_event(&self, event: Event) -> Result<()> {
        Ok(self.api.cuEventDestroy(event.0)?)
    }

    fn record(&self, event: Event, stream: Stream) -> Result<()> {
        Ok(self.api.cuEventRecord(event.0, stream.0)?)
    }

    fn has_fired(&self, event: Event) -> Result<bool> {
        has_finished(self.api.cuEventQuery(event.0))
    }

    unsafe fn write_word(&self, stream: Stream, address: u64, value: u32) -> Result<()> {
        let address = output(|found| self.api.cuMemHostGetDevicePointer_v2(found, address, 0))?;
        // SAFETY: the caller keeps the word. With no flags, a memory barrier precedes the store.
        Ok(unsafe { self.api.cuStreamWriteValue32_v2(stream.0, address, value, 0) }?)
    }

    unsafe fn copy(&self, stream: Stream, copy: &CopyOp) -> Result<()> {
        use Side::{Device, Host, Pinned};
        // The typed calls refuse a freed device pointer, where the untyped one would take it for
        // host memory and crash.
        let call = match (copy.to, copy.from) {
            (Device(_), Host(_) | Pinned(_)) => Api::cuMemcpyHtoDAsync,
            (Host(_) | Pinned(_), Device(_)) => Api::cuMemcpyDtoHAsync,
            (Device(_), _) | (_, Device(_)) => Api::cuMemcpyDtoDAsync,
            _ => Api::cuMemcpyAsync,
        };
        // SAFETY: the caller vouches for both ends.
        Ok(unsafe { call(self.api, copy.to.address(), copy.from.address(), copy.len, stream.0) }?)
    }

    unsafe fn copy_list(&self, stream: Stream, copies: &[CopyOp]) -> Result<bool> {
        if copies.len() > MAX_LIST {
            return Ok(false);
        }
        let [mut to, mut from, mut lens] = [[0; MAX_LIST]; 3];
        for (at, copy) in copies.iter().enumerate() {
            (to[at], from[at], lens[at]) = (copy.to.address(), copy.from.address(), copy.len);
        }
        let (to, from, lens, count) =
            (to.as_ptr(), from.as_ptr(), lens.as_ptr(), copies.len() as u64);
        let in_stream_order = CopyAttributes { access_order: 1, ..CopyAttributes::default() };
        // SAFETY: each list has `count` entries, and the caller vouches for them. CUDA 13 dropped
        // an argument of 12.8's call.
        let answer = unsafe {
            match self.api.cuMemcpyBatchAsync_v2(
                to,
                from,
                lens,
                count,
                &in_stream_order,
                &0,
                1,
                stream.0,
            ) {
                Err(Failure { code: NOT_FOUND, .. }) => self.api.cuMemcpyBatchAsync(
                    to,
                    from,
                    lens,
                    count,
                    &in_stream_order,
                    &0,
                    1,
                    &mut 0,
                    stream.0,
                ),
                answer => answer,
            }
        };
        match answer {
            Err(Failure { code: NOT_FOUND, .. }) => Ok(false),
            answer => Ok(answer.map(|()| true)?),
        }
    }

    fn prefers_rows(&self) -> bool {
        true
    }

    unsafe fn copy_rows(&self, stream: Stream, rows: &Rows) -> Result<()> {
        let [to, from] = [0, 1].map(|end| {
            let plane = Plane { pitch: rows.pitches[end], ..Plane::default() };
            match rows.sides[end] {
                Side::Host(host) | Side::Pinned(host) => {
                    Plane { memory_type: api::HOST, host, ..plane }
                }
                Side::Device(device) => Plane { memory_type: api::DEVICE, device, ..plane },
                other => Plane { memory_type: api::UNIFIED, device: other.address(), ..plane },
            }
        });
        let copy = Copy2d { from, to, width: rows.width, height: rows.count };
        // SAFETY: the caller vouches for both ends.
        Ok(unsafe { self.api.cuMemcpy2DAsync(&copy, stream.0) }?)
    }

    fn has_kernel(&self) -> bool {
        true
    }

    fn load_kernel(&self) -> Result<Box<dyn CopyKernel>> {
        Ok(Box::new(Kernel::load(self.api)?))
    }

    fn programs(&self) -> Option<&dyn Programs> {
        Some(self)
    }
}

// SAFETY: every answer is the driver's own.
unsafe impl Programs for Cuda {
    fn multiprocessors(&self, ordinal: u32) -> Result<u32> {
        output(|count| self.api.cuDeviceGetAttribute(count, MULTIPROCESSORS, ordinal))
    }

    fn load(&self, program: &'static Program) -> Result<Module> {
        self.api.load_module(program.text.into(), program.kernels)
    }

    fn unload(&self, module: &Module) -> Result<()> {
        Ok(self.api.cuModuleUnload(module.handle)?)
    }

    fn reach(&self, context: Context, side: Side, span: u64) -> Option<u64> {
        self.api.reach(context.0, side, span)
    }

    unsafe fn launch(
        &self,
        kernel: u64,
        [blocks, threads]: [u32; 2],
        stream: Stream,
        parameter: &[u64],
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.api.launch(kernel, [blocks, 1, threads], stream, parameter.as_ptr().cast()) }
    }

    unsafe fn wait_word(&self, stream: Stream, address: u64, value: u32) -> Result<()> {
        const AT_LEAST: u32 = 0;
        // SAFETY: the caller keeps the word.
        Ok(unsafe { self.api.cuStreamWaitValue32_v2(stream.0, address, value, AT_LEAST) }?)
    }

    fn wait_event(&self, stream: Stream, event: Event) -> Result<()> {
        Ok(self.api.cuStreamWaitEvent(stream.0, event.0, 0)?)
    }

    fn stream_id(&self, stream: Stream) -> Option<u64> {
        output(|id| self.api.cuStreamGetId(stream.0, id)).ok()
    }

    fn capture_of(&self, stream: Stream) -> Result<Option<Capture>> {
        let (mut status, mut id, mut graph) = (0, 0, 0);
        self.api.cuStreamGetCaptureInfo_v2(
            stream.0,
            &mut status,
            &mut id,
            &mut graph,
            None,
            None,
        )?;
        match status {
            0 => Ok(None),
            1 => Ok(Some(Capture { id, graph })),
            _ => Err(crate::Error::new(format!("the capture of {stream} has been spoilt"))),
        }
    }

    fn keep_with(&self, capture: Capture, token: Arc<()>) -> Result<()> {
        self.api.keep_with_graph(capture.graph, token)
    }
}
