//! Finding the application's work that a transfer must come after.
//!
//! A blocking copy may return before its bytes have landed, and is then on the default stream. Once
//! an allocation is marked so that its copies really block, only the earlier ones are in doubt.

use std::sync::Arc;
use std::task::Poll;

use rustc_hash::FxHashMap;

use crate::backend::Life;
use crate::driver::Driver;
use crate::error::Result;
use crate::{After, Buffer, Error, Fence, Gpus, Kind, Stream};

/// Bounds the table of marked allocations. Forgetting one costs a look at the default stream.
const MAX_MARKED: usize = 4096;

/// What one endpoint knows of its buffers' pending work.
#[derive(Debug)]
pub struct Readiness {
    /// The marked allocations, each with a fence behind its earlier copies until those have landed.
    marked: FxHashMap<u64, Option<Arc<Fence>>>,
    gpus: Arc<Gpus>,
}

impl Readiness {
    /// Knows nothing yet.
    pub fn new(gpus: Arc<Gpus>) -> Readiness {
        Readiness { marked: FxHashMap::default(), gpus }
    }

    /// A fence behind that work, or `None` if it has all finished.
    #[inline]
    pub fn check(&mut self, buffer: &Buffer, after: After) -> Result<Option<Arc<Fence>>> {
        match after {
            After::Stream(stream) => self.after_stream(buffer, stream),
            // A blocking copy is done with host memory when it returns.
            After::BlockingCopies if matches!(buffer.kind, Kind::Host | Kind::Pinned) => Ok(None),
            After::BlockingCopies => self.after_copies(buffer),
            After::Nothing => {
                self.gpus.expect_spinning();
                Ok(None)
            }
        }
    }

    fn after_copies(&mut self, buffer: &Buffer) -> Result<Option<Arc<Fence>>> {
        let Some(place) = buffer.place else { return Ok(None) };
        // The application can take the mark off again.
        if let Some(earlier) =
            self.marked.get_mut(&buffer.allocation).filter(|_| buffer.copies_block)
        {
            match earlier.as_ref().map(|fence| fence.poll()) {
                Some(Poll::Pending) => return Ok(earlier.clone()),
                Some(Poll::Ready(Err(_))) => {}
                Some(Poll::Ready(Ok(()))) | None => {
                    *earlier = None;
                    return Ok(None);
                }
            }
        }
        self.marked.remove(&buffer.allocation);
        let life = self.gpus.life(place)?;
        let driver = life.enter()?;
        let marked = buffer.copies_block
            || buffer.kind == Kind::Device && driver.make_copies_block(buffer.address);
        let mut fence = Fence::default();
        let saw_all = behind_default(&mut fence, &life, &*driver)?;
        let fence = fence.if_needed();
        if marked && saw_all {
            if self.marked.len() == MAX_MARKED {
                self.marked.clear();
            }
            self.marked.insert(buffer.allocation, fence.clone());
        }
        Ok(fence)
    }

    fn after_stream(&self, buffer: &Buffer, stream: Stream) -> Result<Option<Arc<Fence>>> {
        // Any GPU works on these kinds, so the thread's own default stream counts too.
        let is_shared = matches!(buffer.kind, Kind::Host | Kind::Pinned | Kind::Managed);
        let own = buffer.place.filter(|_| stream.is_default());
        let named = match own.is_none() || is_shared {
            true => self.gpus.place_of(stream, buffer.place)?,
            false => None,
        };
        let mut fence = Fence::default();
        for place in named.into_iter().chain(own.filter(|own| Some(*own) != named)) {
            let life = self.gpus.life(place)?;
            let driver = life.enter()?;
            if stream.is_default() && stream != Stream::PER_THREAD {
                behind_default(&mut fence, &life, &*driver)?;
            } else if driver.is_capturing(stream)? {
                return Err(Error::capturing(stream));
            } else {
                fence.add(&life, &*driver, stream)?;
            }
        }
        Ok(fence.if_needed())
    }
}

/// Puts a fence behind the default stream, and returns whether that covers every blocking stream,
/// as it does unless one of them is being captured.
fn behind_default(fence: &mut Fence, life: &Life, driver: &dyn Driver) -> Result<bool> {
    if driver.is_capturing(Stream::DEFAULT) == Ok(false) {
        return fence.add(life, driver, Stream::DEFAULT).map(|()| true);
    }
    fence.follow_default(life, driver)?;
    if driver.is_capturing(Stream::PER_THREAD) == Ok(false) {
        fence.add(life, driver, Stream::PER_THREAD)?;
    }
    Ok(false)
}
