//! The simulator as the library sees it.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::thread;
use std::time::Duration;

use nearwire_ipc::driver::{
    Attributes, CaptureMode, Context, CopyKernel, Driver, Event, Opaque, Patience, Rows, Span,
};
use nearwire_ipc::program::Programs;
use nearwire_ipc::{CopyOp, GpuId, Kind, Stream};

use super::faults::Call;
use super::memory::Owner;
use super::state::context_of;
use super::streams::Task;
use super::work::{Kernel, ends};
use super::{PeerAccess, SimDriver};
use crate::{Result, lock};

// SAFETY: device addresses are all in the arena, which `query` knows, and a task counts as finished
// only after its bytes have moved or it has been dropped.
#[doc(hidden)]
unsafe impl Driver for SimDriver {
    fn describe(&self) -> String {
        let config = &lock(&self.state).config;
        let (name, count) = (if config.rocm { "ROCm" } else { "CUDA" }, config.visible.len());
        match (config.initialised, count) {
            (false, _) => {
                format!("simulated {name}, not in use: the application has not initialised it")
            }
            (true, 1) => format!("simulated {name} with 1 GPU"),
            (true, _) => format!("simulated {name} with {count} GPUs"),
        }
    }

    fn query(&self, address: u64) -> Result<Option<Attributes>> {
        let mut state = lock(&self.state);
        match state.begin(Call::Query) {
            Err(_) if state.gone || !state.config.initialised => return Ok(None),
            outcome => outcome?,
        }
        state.check_not_freeing(Call::Query, address)?;
        Ok(state.memory.find(address).map(|region| {
            let has_context = !matches!(region.kind, Kind::Pool | Kind::Vmm);
            Attributes {
                kind: region.kind,
                exportable: region.exportable().is_some(),
                copies_block: region.blocking,
                context: if has_context { context_of(region.ordinal) } else { Context(0) },
                ordinal: region.ordinal,
                id: region.id,
                extent: region.span,
                reservation: region.reservation,
                pool: region.pool,
            }
        }))
    }

    fn devices(&self) -> Result<Vec<GpuId>> {
        let mut state = lock(&self.state);
        state.begin(Call::Devices)?;
        Ok(state.config.visible.iter().copied().map(SimDriver::gpu_id).collect())
    }

    fn primary_context(&self, ordinal: u32) -> Result<Context> {
        let mut state = lock(&self.state);
        state.begin(Call::PrimaryContext)?;
        state.cards.get_mut(ordinal as usize).into_iter().for_each(|card| card.started = true);
        Ok(context_of(ordinal))
    }

    fn epoch(&self, context: Context) -> Option<u64> {
        let state = lock(&self.state);
        let ordinal = state.ordinal_of(context).filter(|_| !state.gone)?;
        Some(state.cards[ordinal as usize].epoch)
    }

    fn shares_by_time(&self, _ordinal: u32) -> bool {
        !lock(&self.state).config.mps
    }

    fn can_reach(&self, _ordinal: u32, _peer: u32) -> Result<bool> {
        let mut state = lock(&self.state);
        state.begin(Call::CanReach).map(|()| state.config.peer_access != PeerAccess::Absent)
    }

    fn has_pageable_access(&self) -> bool {
        let config = &lock(&self.state).config;
        config.pageable_access && config.initialised
    }

    fn locate(&self, stream: Stream) -> Result<Option<(Context, u32)>> {
        let mut state = lock(&self.state);
        let current = state.current_ordinal();
        if state.gone || !state.config.initialised || stream.is_default() && current.is_none() {
            return Ok(None);
        }
        state.begin(Call::LocateStream)?;
        let key =
            state.streams.key(stream, current).ok_or_else(|| state.misuse(Call::LocateStream))?;
        let ordinal = state.streams.all[&key].ordinal;
        Ok(Some((context_of(ordinal), ordinal)))
    }

    fn exchange_capture_mode(&self, mode: CaptureMode) -> CaptureMode {
        let (modes, thread) = (&mut lock(&self.state).captures.modes, thread::current().id());
        match mode {
            CaptureMode(0) => modes.remove(&thread),
            _ => modes.insert(thread, mode),
        }
        .unwrap_or(CaptureMode(0))
    }

    fn patience(&self) -> Patience {
        let polls = lock(&self.state).config.lateness.saturating_mul(20).saturating_add(1000);
        Patience { polls, time: Duration::ZERO }
    }

    fn enter(&self, context: Context) -> Result<Context> {
        let mut state = lock(&self.state);
        state.begin(Call::Enter)?;
        let ordinal = state.ordinal_of(context).ok_or_else(|| state.misuse(Call::Enter))?;
        Ok(state.current.insert(thread::current().id(), ordinal).map_or(Context(0), context_of))
    }

    fn leave(&self, previous: Context) {
        let mut state = lock(&self.state);
        match state.ordinal_of(previous) {
            Some(ordinal) => state.current.insert(thread::current().id(), ordinal),
            None => state.current.remove(&thread::current().id()),
        };
    }

    fn enable_peer(&self, _peer: Context) -> Result<()> {
        lock(&self.state).begin_in_context(Call::EnablePeer).map(drop)
    }

    fn alloc(&self, len: u64) -> Result<u64> {
        let mut state = lock(&self.state);
        let ordinal = state.begin_in_context(Call::Alloc)?;
        let address = state.allocate(Kind::Device, ordinal, (1, len), true, 0, Owner::Library);
        address.ok_or_else(|| state.error(Call::Alloc, 2))
    }

    fn free(&self, address: u64) -> Result<()> {
        self.after_kernels().give_back(Call::Free, |state| {
            state
                .memory
                .unmap(address, |region| region.owner == Owner::Library && region.is_on_device())
        })
    }

    unsafe fn pin(&self, span: Span) -> Result<()> {
        let mut state = lock(&self.state);
        let ordinal = state.begin_in_context(Call::Pin)?;
        let fresh = span.len > 0 && state.memory.register(span, ordinal);
        fresh.then_some(()).ok_or_else(|| state.error(Call::Pin, 712))
    }

    fn unpin(&self, address: u64) -> Result<()> {
        self.after_kernels().give_back(Call::Unpin, |state| {
            state.memory.unmap(address, |region| region.backing.is_none())
        })
    }

    fn make_copies_block(&self, address: u64) -> bool {
        let mut state = lock(&self.state);
        state.begin_in_context(Call::MakeCopiesBlock).is_ok() && state.memory.mark(address, true)
    }

    fn marked_context(&self) -> Option<Context> {
        let state = lock(&self.state);
        state
            .current_ordinal()
            .filter(|ordinal| state.cards[*ordinal as usize].blocking)
            .map(context_of)
    }

    fn may_be_capturing(&self) -> bool {
        lock(&self.state).captures.ever_begun
    }

    fn make_all_copies_block(&self) -> Result<()> {
        let (mut state, call) = (self.after_kernels(), Call::MakeAllCopiesBlock);
        let ordinal = state.begin_in_context(call)?;
        if state.captures.spoil(call, |_| true) {
            return Err(state.error(call, 900));
        }
        state.cards[ordinal as usize].blocking = true;
        Ok(())
    }

    fn export_legacy(&self, address: u64) -> Result<Opaque> {
        lock(&self.state).export_legacy(address)
    }

    fn open_legacy(&self, handle: &Opaque) -> Result<u64> {
        lock(&self.state).open_legacy(handle)
    }

    fn close_legacy(&self, address: u64) -> Result<()> {
        self.after_kernels()
            .give_back(Call::CloseLegacy, |state| state.close(address, Kind::Device))
    }

    fn export_piece(&self, address: u64) -> Result<OwnedFd> {
        let mut state = lock(&self.state);
        state.check_not_freeing(Call::ExportPiece, address)?;
        state.export_piece(address)
    }

    fn open_piece(&self, descriptor: BorrowedFd<'_>) -> Result<u64> {
        lock(&self.state).open_piece(descriptor)
    }

    fn close_piece(&self, piece: u64) -> Result<()> {
        lock(&self.state).give_back(Call::ClosePiece, |state| state.pieces.remove(&piece).is_some())
    }

    fn map_pieces(&self, pieces: &[(u64, u64)], _ordinal: u32) -> Result<u64> {
        lock(&self.state).map_pieces(pieces)
    }

    fn unmap_pieces(&self, span: Span) -> Result<()> {
        self.after_kernels()
            .give_back(Call::UnmapPieces, |state| state.close(span.start, Kind::Vmm))
    }

    fn make_pool_exportable(&self, ordinal: u32) -> Result<()> {
        let mut state = lock(&self.state);
        state.begin_in_context(Call::MakePoolExportable)?;
        let current = state.cards.get(ordinal as usize).map(|card| card.current_pool);
        let current = current.ok_or_else(|| state.error(Call::MakePoolExportable, 101))?;
        if !state.pools.get(&current).is_some_and(|pool| pool.exportable) {
            state.cards[ordinal as usize].current_pool = state.create_pool(ordinal, true);
        }
        Ok(())
    }

    fn export_pool(&self, pool: u64) -> Result<OwnedFd> {
        lock(&self.state).export_pool(pool)
    }

    fn export_pointer(&self, address: u64) -> Result<Opaque> {
        lock(&self.state).export_pointer(address)
    }

    fn open_pool(&self, descriptor: BorrowedFd<'_>, _ordinal: u32) -> Result<u64> {
        lock(&self.state).open_pool(descriptor)
    }

    fn close_pool(&self, pool: u64) -> Result<()> {
        self.after_kernels().give_back(Call::ClosePool, |state| state.pools.remove(&pool).is_some())
    }

    fn open_pointer(&self, pool: u64, data: &Opaque) -> Result<u64> {
        lock(&self.state).open_pointer(pool, data)
    }

    fn close_pointer(&self, address: u64) -> Result<()> {
        lock(&self.state).give_back(Call::ClosePointer, |state| state.close(address, Kind::Pool))
    }

    fn create_stream(&self) -> Result<Stream> {
        lock(&self.state).create_stream(false)
    }

    fn create_blocking_stream(&self) -> Result<Stream> {
        lock(&self.state).create_stream(true)
    }

    fn destroy_stream(&self, stream: Stream) -> Result<()> {
        lock(&self.state).give_back(Call::DestroyStream, |state| {
            state.streams.all.remove(&stream.handle()).is_some()
        })
    }

    fn is_capturing(&self, stream: Stream) -> Result<bool> {
        let mut state = lock(&self.state);
        state.begin_work(Call::IsCapturing)?;
        let key = state.streams.key(stream, state.current_ordinal());
        let key = key.ok_or_else(|| state.misuse(Call::IsCapturing))?;
        Ok(state.captures.is_captured(&state.streams, key))
    }

    fn is_idle(&self, stream: Stream) -> Result<bool> {
        let mut state = lock(&self.state);
        state.begin_work(Call::QueryStream)?;
        let key = state.stream_key(Call::QueryStream, stream)?;
        let marks = state.streams.marks(key);
        state.poll(Call::QueryStream, &marks)
    }

    fn synchronize(&self, stream: Stream) -> Result<()> {
        let mut state = lock(&self.state);
        let key = state.stream_key(Call::Synchronize, stream)?;
        self.drain(state, key).begin_work(Call::Synchronize)
    }

    fn create_event(&self) -> Result<Event> {
        let mut state = lock(&self.state);
        let (ordinal, key) = (state.begin_in_context(Call::CreateEvent)?, state.new_handle());
        state.streams.events.insert(key, (ordinal, Vec::new()));
        Ok(Event(key))
    }

    fn destroy_event(&self, event: Event) -> Result<()> {
        lock(&self.state)
            .give_back(Call::DestroyEvent, |state| state.streams.events.remove(&event.0).is_some())
    }

    fn record(&self, event: Event, stream: Stream) -> Result<()> {
        let mut state = lock(&self.state);
        state.begin_work(Call::RecordEvent)?;
        if state.record_in_capture(event, stream) {
            return Ok(());
        }
        let key = state.stream_key(Call::RecordEvent, stream)?;
        let (ordinal, marks) =
            (state.streams.all[&key].ordinal, state.streams.marks_for_event(key));
        match state.streams.events.get_mut(&event.0) {
            Some((on, behind)) if *on == ordinal => *behind = marks,
            Some(_) => return Err(state.error(Call::RecordEvent, 400)),
            None => return Err(state.misuse(Call::RecordEvent)),
        }
        Ok(())
    }

    fn has_fired(&self, event: Event) -> Result<bool> {
        let mut state = lock(&self.state);
        state.begin_work(Call::QueryEvent)?;
        let found = state.streams.events.get(&event.0).cloned();
        let (_, marks) = found.ok_or_else(|| state.misuse(Call::QueryEvent))?;
        state.poll(Call::QueryEvent, &marks)
    }

    unsafe fn write_word(&self, stream: Stream, address: u64, value: u32) -> Result<()> {
        let mut state = lock(&self.state);
        state.begin_in_context(Call::WriteWord)?;
        let key = state.stream_key(Call::WriteWord, stream)?;
        state.streams.push(key, Task::Word { address, value }, 0);
        Ok(())
    }

    fn let_time_pass(&self) {
        lock(&self.state).tick();
    }

    unsafe fn copy(&self, stream: Stream, copy: &CopyOp) -> Result<()> {
        lock(&self.state).enqueue(Call::Copy, stream, [ends(copy)].into_iter()).map(drop)
    }

    unsafe fn copy_list(&self, stream: Stream, copies: &[CopyOp]) -> Result<bool> {
        lock(&self.state).enqueue(Call::CopyList, stream, copies.iter().map(ends)).map(|_| true)
    }

    fn prefers_rows(&self) -> bool {
        !lock(&self.state).config.rocm
    }

    unsafe fn copy_rows(&self, stream: Stream, rows: &Rows) -> Result<()> {
        let (Rows { sides, width, count, pitches }, mut state) = (*rows, lock(&self.state));
        if pitches.iter().any(|pitch| *pitch < width) {
            return Err(state.misuse(Call::CopyRows));
        }
        let at = move |end: usize, row| sides[end].at(sides[end].address() + row * pitches[end]);
        let rows = (0..count).map(|row| (at(0, row), at(1, row), width));
        state.enqueue(Call::CopyRows, stream, rows).map(drop)
    }

    fn has_kernel(&self) -> bool {
        !lock(&self.state).config.rocm
    }

    fn load_kernel(&self) -> Result<Box<dyn CopyKernel>> {
        let mut state = self.after_kernels();
        let ordinal = state.begin_in_context(Call::LoadKernel)?;
        let sim = self.this.upgrade().ok_or_else(|| state.error(Call::LoadKernel, 4))?;
        state.cards[ordinal as usize].kernels += 1;
        Ok(Box::new(Kernel::new(sim, ordinal)))
    }

    fn programs(&self) -> Option<&dyn Programs> {
        self.has_kernel().then_some(self)
    }
}
