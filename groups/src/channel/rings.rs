//! What a channel's launches use, which lasts until the last of them can have run.
#![allow(unsafe_code, reason = "pins its own memory, and queues work on it")]

use std::sync::{Arc, Mutex, Weak};

use nearwire_ipc::driver::{Event, Span};
use nearwire_ipc::program::{Module, Programs};
use nearwire_ipc::{
    CopyOp, DeviceMemory, Entered, Error, Gpus, Import, Life, Pin, Place, Side, Stream,
};
use nearwire_shm::linux::fork::PerProcess;
use nearwire_shm::linux::lent::Segment;

use super::program::PROGRAM;
use crate::board::Board;
use crate::lock;
use crate::protocol::words::board;
use crate::protocol::{PARAMETERS, THREADS};

type Result<T> = std::result::Result<T, Error>;

/// The rings of closed channels that a graph or a queued call may still use.
static RETIRED: PerProcess<Mutex<Vec<Rings>>> = PerProcess::new();

/// A rank's area, as this process has it.
#[derive(Debug)]
pub enum Mapping {
    Own {
        _memory: DeviceMemory,
    },
    Imported {
        _import: Import,
    },
    /// The pin goes first.
    OnHost {
        _pin: Pin,
        span: Span,
        _segment: Segment,
    },
}

#[derive(Debug)]
pub struct Rings {
    pub gpus: Arc<Gpus>,
    pub place: Place,
    pub life: Life,
    /// By rank, each with its address on the GPU.
    pub areas: Vec<Option<(Mapping, u64)>>,
    /// The board's address on the GPU.
    pub board_address: u64,
    /// The ticket of the last plain call.
    pub issued: u64,
    /// A token for each graph that has a call.
    pub graphs: Vec<Weak<()>>,
    pub event: Option<Event>,
    module: Option<Module>,
    /// For what no caller has named a stream for.
    pub stream: Option<Stream>,
    board_pin: Option<Pin>,
    pub board: Arc<Board>,
}

/// Fails for a driver that has no kernels.
pub fn programs<'a>(driver: &'a Entered<'_>) -> Result<&'a dyn Programs> {
    driver.programs().ok_or_else(|| Error::new("nearwire has no kernels for this driver"))
}

impl Rings {
    /// Loads the kernels. It runs each once, and a wait, since a first launch would hold up its
    /// caller behind a stream that waits.
    pub fn new(gpus: &Arc<Gpus>, place: Place, board: &Arc<Board>) -> Result<Self> {
        let life = gpus.life(place)?;
        let mut rings = Self {
            gpus: Arc::clone(gpus),
            place,
            life: life.clone(),
            areas: Vec::new(),
            board_address: 0,
            issued: 0,
            graphs: Vec::new(),
            event: None,
            module: None,
            stream: None,
            board_pin: None,
            board: Arc::clone(board),
        };
        let driver = life.enter()?;
        rings.module = Some(programs(&driver)?.load(&PROGRAM)?);
        rings.event = Some(driver.create_event()?);
        let stream = *rings.stream.insert(driver.create_stream()?);
        // SAFETY: the board is dropped after its pin.
        let (pin, address) = unsafe { rings.pin(board.span()) }?;
        (rings.board_pin, rings.board_address) = (Some(pin), address);
        // SAFETY: a plan with no routes touches nothing, and the stream is waited for.
        let queued = unsafe {
            programs(&driver)?.wait_word(stream, rings.own_word(board::BELL), 1).and_then(|()| {
                let mut lens = PARAMETERS.into_iter();
                lens.try_for_each(|len| rings.launch(&driver, 1, stream, &mut vec![0; len]))
            })
        };
        queued.and(driver.synchronize(stream)).map(|()| rings)
    }

    /// Pins host memory, and gives its address on the GPU.
    ///
    /// # Safety
    /// It must stay mapped until the pin is dropped.
    unsafe fn pin(&self, span: Span) -> Result<(Pin, u64)> {
        // SAFETY: the same promise.
        let pin = unsafe { self.gpus.pin(self.place, span.start, span.len) }?;
        let driver = self.life.enter()?;
        let found =
            programs(&driver)?.reach(self.place.context(), Side::Pinned(span.start), span.len);
        Ok((pin, found.ok_or_else(|| Error::new("the GPU cannot reach pinned memory"))?))
    }

    pub fn pin_area(&self, segment: Segment) -> Result<(Mapping, u64)> {
        use nearwire_shm::Memory;
        // SAFETY: only its bounds are taken.
        let view = unsafe { segment.view() };
        let span = Span { start: view.as_ptr() as u64, len: view.len() as u64 };
        // SAFETY: the mapping drops the segment after the pin.
        let (pin, address) = unsafe { self.pin(span) }?;
        Ok((Mapping::OnHost { _pin: pin, span, _segment: segment }, address))
    }

    /// Allocates an area whose first `head` bytes are zero.
    pub fn alloc_area(&self, len: u64, head: u64) -> Result<DeviceMemory> {
        let (memory, zeros) = (self.gpus.alloc(self.place, len)?, vec![0_u8; head as usize]);
        let sides = [Side::Device(memory.buffer().address()), Side::Host(zeros.as_ptr() as u64)];
        // SAFETY: both have so many bytes.
        unsafe { self.copy(sides, head.min(len)) }.map(|()| memory)
    }

    /// The first words of our own area, which must have so many.
    pub fn read_head(&self, len: u64) -> Result<Vec<u64>> {
        let mut words = vec![0; len as usize / 8];
        let from = match &self.areas[self.board.rank] {
            Some((Mapping::OnHost { span, .. }, _)) => Side::Pinned(span.start),
            _ => Side::Device(self.own_area()),
        };
        // SAFETY: both have so many bytes.
        unsafe { self.copy([Side::Host(words.as_mut_ptr() as u64), from], len) }.map(|()| words)
    }

    /// # Safety
    /// Both sides must have `len` bytes.
    unsafe fn copy(&self, sides: [Side; 2], len: u64) -> Result<()> {
        let (driver, stream) = (self.life.enter()?, self.stream.unwrap_or(Stream::DEFAULT));
        // SAFETY: the caller's promise, and the copy is waited for.
        let queued = unsafe { driver.copy(stream, &CopyOp::contiguous(sides, len, self.place, 0)) };
        queued.and(driver.synchronize(stream))
    }

    pub fn own_area(&self) -> u64 {
        self.areas[self.board.rank].as_ref().map_or(0, |(_, address)| *address)
    }

    /// Where the GPU has a word of our entry on the board.
    pub fn own_word(&self, word: u64) -> u64 {
        self.board_address + board::entry(self.board.rank as u64) + word
    }

    /// Queues the shortest kernel that takes a parameter, which it pads.
    ///
    /// # Safety
    /// The parameter must be a plan of these rings, whose buffers outlast the launch.
    pub unsafe fn launch(
        &self,
        driver: &Entered<'_>,
        blocks: u32,
        stream: Stream,
        parameter: &mut Vec<u64>,
    ) -> Result<()> {
        let index = usize::from(parameter.len() > PARAMETERS[0]);
        parameter.resize(PARAMETERS[index], 0);
        let kernel = self.module.as_ref().map_or(0, |module| module.kernels[index]);
        // SAFETY: the caller's promise, and `retire` keeps the rings for as long as they are used.
        unsafe { programs(driver)?.launch(kernel, [blocks, THREADS], stream, parameter) }
    }

    fn is_in_use(&self) -> bool {
        let has_graph = self.graphs.iter().any(|token| token.strong_count() > 0);
        (has_graph || !self.board.has_ended(self.issued)) && !self.life.is_over()
    }

    /// Frees them now, or else in a later [`sweep`].
    pub fn retire(self) {
        lock(RETIRED.get()).push(self);
        sweep();
    }
}

/// Frees the retired rings that nothing uses any more, which waits for running kernels.
pub fn sweep() {
    let unused: Vec<_> = lock(RETIRED.get()).extract_if(.., |it| !it.is_in_use()).collect();
    drop(unused);
}

/// Whether the rings of a channel wait for a sweep.
pub fn are_retired(board: &Arc<Board>) -> bool {
    lock(RETIRED.get()).iter().any(|it| Arc::ptr_eq(&it.board, board))
}

impl Drop for Rings {
    fn drop(&mut self) {
        self.life.release(|driver| {
            let _ = self.event.map(|event| driver.destroy_event(event));
            let _ = self.stream.map(|stream| driver.destroy_stream(stream));
            self.module.as_ref().zip(driver.programs()).map_or(Ok(()), |(it, by)| by.unload(it))
        });
    }
}
