//! Our streams on one GPU.
//!
//! Two habits of HIP shape them. Destroying a stream waits for its work. And from ROCm 6, asking
//! about an event reads the stream that it was recorded on: that spoils a capture which has begun
//! there since, and reads freed memory if the stream has gone. So an event that outlives our call
//! is never left on a stream that the application could capture or destroy.

use std::thread::{self, ThreadId};

use super::layout::{BLOCKING, NON_BLOCKING};
use super::{call, get};
use crate::Stream;
use crate::driver::Event;
use crate::error::Result;

/// The GPU must be the thread's current one at each call.
#[derive(Debug, Default)]
pub(super) struct Streams {
    plain: Vec<Stream>,
    /// The one blocking stream, which is kept because it may have to wait for long.
    follower: Option<Stream>,
    relays: Vec<Relay>,
}

/// A stream that only ever waits for one of the application's.
#[derive(Debug)]
struct Relay {
    stream: Stream,
    /// What it last waited for. The thread tells per-thread streams apart.
    source: (Stream, ThreadId),
}

fn create(flags: u32) -> Result<Stream> {
    get(|api, stream| api.hipStreamCreateWithFlags(stream, flags)).map(Stream)
}

impl Streams {
    pub fn create(&mut self) -> Result<Stream> {
        create(NON_BLOCKING).inspect(|stream| self.plain.push(*stream))
    }

    pub fn follower(&mut self) -> Result<Stream> {
        Ok(*self.follower.insert(self.follower.map_or_else(|| create(BLOCKING), Ok)?))
    }

    /// Forgets a stream, and says whether it is to be destroyed.
    pub fn give_back(&mut self, stream: Stream) -> bool {
        self.plain.retain(|plain| *plain != stream);
        self.follower != Some(stream)
    }

    pub fn record(&mut self, event: Event, stream: Stream) -> Result<()> {
        call(|api| api.hipEventRecord(event.0, stream.0))?;
        if stream == Stream::DEFAULT
            || self.plain.contains(&stream)
            || self.follower == Some(stream)
        {
            return Ok(());
        }
        let relay = self.relay_for((stream, thread::current().id()))?;
        call(|api| api.hipStreamWaitEvent(relay.0, event.0, 0))?;
        call(|api| api.hipEventRecord(event.0, relay.0))
    }

    /// A relay that is not waiting for any other source.
    fn relay_for(&mut self, source: (Stream, ThreadId)) -> Result<Stream> {
        let is_idle = |relay: &Relay| call(|api| api.hipStreamQuery(relay.stream.0)).is_ok();
        let same = self.relays.iter().position(|relay| relay.source == source);
        let stream = match same.or_else(|| self.relays.iter().position(is_idle)) {
            Some(at) => self.relays.swap_remove(at).stream,
            None => create(NON_BLOCKING)?,
        };
        self.relays.push(Relay { stream, source });
        Ok(stream)
    }
}
