//! A transfer through buffers of the library: a [`Feed`] at the source, a [`Drain`] at the target.
//!
//! Each side touches only its own buffer, so either can stop without the other's help, as soon
//! as its own copies have ended.

use std::collections::VecDeque;

/// Part of a message on its way out, in a buffer `B` of the library.
#[derive(Debug)]
struct Chunk<B> {
    end: u64,
    buffer: B,
    filled: bool,
}

/// The sending side. Chunks may be filled in any order, and are published in order.
#[derive(Debug)]
pub struct Feed<B> {
    len: u64,
    published: u64,
    chunks: VecDeque<Chunk<B>>,
    stopping: bool,
}

impl<B> Feed<B> {
    /// A feed of `len` bytes.
    pub fn new(len: u64) -> Self {
        Self { len, published: 0, chunks: VecDeque::new(), stopping: false }
    }

    /// The offset and the length of what no chunk covers yet, unless the feed has stopped.
    pub fn unstarted(&self) -> Option<(u64, u64)> {
        let start = self.chunks.back().map_or(self.published, |chunk| chunk.end);
        (start < self.len && !self.stopping).then(|| (start, self.len - start))
    }

    /// Whether it holds no chunk, so that the next bytes may be published straight from the
    /// caller's buffer.
    pub fn is_clear(&self) -> bool {
        self.chunks.is_empty()
    }

    /// The next `len` bytes are being copied into `buffer`. Returns the chunk's name.
    pub fn filling(&mut self, len: u64, buffer: B) -> u64 {
        let end = self.chunks.back().map_or(self.published, |chunk| chunk.end) + len;
        self.chunks.push_back(Chunk { end, buffer, filled: false });
        end
    }

    /// The copy of that chunk has ended. If it failed, [`stop`](Self::stop) the feed.
    pub fn filled(&mut self, name: u64) {
        if let Some(chunk) = self.chunks.iter_mut().find(|chunk| chunk.end == name) {
            chunk.filled = true;
        }
    }

    /// What can be published now: its offset, its length, and the buffer that ends with it.
    pub fn ready(&self) -> Option<(u64, u64, &B)> {
        let chunk = self.chunks.front().filter(|chunk| chunk.filled && !self.stopping)?;
        Some((self.published, chunk.end - self.published, &chunk.buffer))
    }

    /// The next `len` bytes have been published. Returns the buffer that they emptied.
    pub fn published(&mut self, len: u64) -> Option<B> {
        self.published += len;
        self.chunks.pop_front_if(|chunk| chunk.end <= self.published).map(|chunk| chunk.buffer)
    }

    /// Publishes no more.
    pub fn stop(&mut self) {
        self.stopping = true;
    }

    /// How it stands.
    pub fn state(&self) -> State {
        match self.stopping {
            false if self.published == self.len => State::Done,
            true if self.chunks.iter().all(|chunk| chunk.filled) => State::Stopped,
            _ => State::Running,
        }
    }

    /// The buffers that a stopped feed still holds.
    pub fn take_buffers(&mut self) -> impl Iterator<Item = B> {
        self.chunks.drain(..).map(|chunk| chunk.buffer)
    }

    /// The bytes that have not been published.
    pub fn left(&self) -> u64 {
        self.len - self.published
    }
}

/// How one side of a piped transfer stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The caller's buffer is still in use.
    Running,
    /// Every byte has passed.
    Done,
    /// It was stopped, and no copy touches the caller's buffer any more.
    Stopped,
}

/// What to do with bytes that have arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrived {
    /// Copy them to the caller's buffer, and call [`Drain::copied`] when that has ended.
    Copy,
    /// Drop them: the drain has stopped.
    Drop,
    /// No correct feed sends them.
    OutOfPlace,
}

/// The receiving side.
#[derive(Debug)]
pub struct Drain {
    len: u64,
    arrived: u64,
    copying: u32,
    stopping: bool,
}

impl Drain {
    /// A drain of `len` bytes.
    pub fn new(len: u64) -> Self {
        Self { len, arrived: 0, copying: 0, stopping: false }
    }

    /// A record with `len` bytes for `offset` has come.
    #[inline]
    pub fn arrived(&mut self, offset: u64, len: u64) -> Arrived {
        if self.stopping {
            return Arrived::Drop;
        }
        if offset != self.arrived || len > self.left() {
            return Arrived::OutOfPlace;
        }
        self.arrived += len;
        self.copying += 1;
        Arrived::Copy
    }

    /// One copy has ended. If it failed, [`stop`](Self::stop) the drain.
    #[inline]
    pub fn copied(&mut self) {
        self.copying -= 1;
    }

    /// Takes no more.
    pub fn stop(&mut self) {
        self.stopping = true;
    }

    /// How it stands.
    #[inline]
    pub fn state(&self) -> State {
        match (self.copying, self.stopping) {
            (0, true) => State::Stopped,
            (0, false) if self.left() == 0 => State::Done,
            _ => State::Running,
        }
    }

    /// The bytes that have not arrived.
    #[inline]
    pub fn left(&self) -> u64 {
        self.len - self.arrived
    }
}
