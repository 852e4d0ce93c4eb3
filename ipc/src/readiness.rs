//! Finding the application's work that a transfer must come after.
//!
//! A blocking copy may return before its bytes have landed, and is then on the default stream. Once
//! memory is marked so that its copies really block, only the earlier ones are in doubt. That saves
//! a look at the default stream, which takes 1.5 µs, and a wait for its unrelated kernels.

use std::sync::Arc;
use std::task::Poll;

use rustc_hash::FxHashMap;

use crate::backend::Life;
use crate::backoff::Backoff;
use crate::driver::{Context, Driver};
use crate::error::Result;
use crate::{After, Buffer, Error, Fence, Gpus, Kind, Stream};

/// Bounds the table of marks. Forgetting one costs a look at the default stream.
const MAX_MARKED: usize = 4096;

/// What carries the mark. Pool and VMM memory can have only their context's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Marked {
    Allocation(u64),
    Context(Context),
}

/// What one endpoint knows of its buffers' pending work.
#[derive(Debug)]
pub struct Readiness {
    /// Each with a fence behind its earlier copies, until those have landed.
    marked: FxHashMap<Marked, Option<Arc<Fence>>>,
    marking: Backoff,
    gpus: Arc<Gpus>,
}

impl Readiness {
    /// Knows nothing yet.
    pub fn new(gpus: Arc<Gpus>) -> Readiness {
        Readiness { marked: FxHashMap::default(), marking: Backoff::default(), gpus }
    }

    /// A fence behind that work, or `None` if it has all finished.
    #[inline]
    pub fn check(&mut self, buffer: &Buffer, after: After) -> Result<Option<Arc<Fence>>> {
        match after {
            After::Stream(stream) => self.after_stream(buffer, stream),
            // A blocking copy is done with host memory when it returns.
            After::BlockingCopies if matches!(buffer.kind, Kind::Host | Kind::Pinned) => Ok(None),
            // No one mark covers several allocations.
            After::BlockingCopies if buffer.kind == Kind::Mixed => {
                self.after_stream(buffer, Stream::DEFAULT)
            }
            After::BlockingCopies => self.after_copies(buffer),
            After::Nothing => {
                self.gpus.expect_spinning();
                Ok(None)
            }
        }
    }

    fn after_copies(&mut self, buffer: &Buffer) -> Result<Option<Arc<Fence>>> {
        let Some(place) = buffer.place else { return Ok(None) };
        let own = matches!(buffer.kind, Kind::Device | Kind::Managed);
        // The application can take either mark off again.
        let (key, is_marked) = if own {
            (Marked::Allocation(buffer.allocation), buffer.copies_block)
        } else {
            let marked = self.gpus.backend(place)?.driver.marked_context();
            (Marked::Context(place.context), marked == Some(place.context))
        };
        if is_marked && let Some(earlier) = self.earlier_copies(key) {
            return Ok(earlier);
        }
        let mut fence = Fence::default();
        let mut is_covered = true;
        if let Some(other) =
            self.gpus.place_of(Stream::DEFAULT, Some(place))?.filter(|it| *it != place)
        {
            let life = self.gpus.life(other)?;
            is_covered = behind_default(&mut fence, &life, &*life.enter()?)?;
        }
        let life = self.gpus.life(place)?;
        let driver = life.enter()?;
        let was_marked = is_marked || !own && driver.marked_context().is_some();
        if was_marked
            && !fence.is_needed()
            && let Some(earlier) = self.earlier_copies(key)
        {
            return Ok(earlier);
        }
        self.marked.remove(&key);
        is_covered &= was_marked
            || if own {
                driver.make_copies_block(buffer.address)
            } else {
                self.mark(&life, &*driver)
            };
        is_covered &= behind_default(&mut fence, &life, &*driver)?;
        let fence = self.share(fence);
        if is_covered {
            if self.marked.len() == MAX_MARKED {
                self.marked.clear();
            }
            self.marked.insert(key, fence.clone());
        }
        Ok(fence)
    }

    fn share(&self, fence: Fence) -> Option<Arc<Fence>> {
        fence.is_needed().then(|| Arc::new(fence)).inspect(|fence| self.gpus.note_work(fence))
    }

    /// What is left to wait for since a mark was first seen, if it has been.
    fn earlier_copies(&mut self, key: Marked) -> Option<Option<Arc<Fence>>> {
        let earlier = self.marked.get_mut(&key)?;
        if let Some(Poll::Ready(outcome)) = earlier.as_ref().map(|fence| fence.poll()) {
            outcome.ok()?;
            *earlier = None;
        }
        Some(earlier.clone())
    }

    /// Marks a context, if that is due and can do no harm.
    fn mark(&mut self, life: &Life, driver: &dyn Driver) -> bool {
        self.marking.is_due()
            && !self.gpus.expects_spinning()
            && life.lasting_work().is_none()
            && !driver.may_be_capturing()
            && driver.make_all_copies_block().is_ok()
    }

    fn after_stream(&self, buffer: &Buffer, stream: Stream) -> Result<Option<Arc<Fence>>> {
        // The thread's default stream may be another context's than the buffer's, and both count.
        let named = self.gpus.place_of(stream, buffer.place)?;
        let own = buffer.place.filter(|_| stream.is_default());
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
        Ok(self.share(fence))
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
