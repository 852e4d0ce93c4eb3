//! Graph captures, and the calls that spoil them. Every capture is in CUDA's global mode.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::thread::{self, ThreadId};

use nearwire_ipc::driver::CaptureMode;

use super::faults::Call;
use super::streams::{Streams, Task};

const UNSUPPORTED: u32 = 900;
const IMPLICIT: u32 = 906;

/// The work of several streams is kept in the order in which it was queued.
#[derive(Debug, Default)]
pub(super) struct Graph {
    pub tasks: Vec<(Task, u32)>,
    pub tokens: Vec<Arc<()>>,
}

#[derive(Debug, Default)]
pub(super) struct Captures {
    /// The graph that each captured stream's work goes to, and that each captured event is in.
    pub members: BTreeMap<u64, u64>,
    pub graphs: BTreeMap<u64, Graph>,
    /// The streams that are being captured, each with the call that has spoilt its capture.
    pub streams: BTreeMap<u64, Option<Call>>,
    pub ever_begun: bool,
    /// The threads that are not in the global mode.
    pub modes: HashMap<ThreadId, CaptureMode>,
}

impl Captures {
    pub fn spoil(&mut self, call: Call, chosen: impl Fn(u64) -> bool) -> bool {
        let chosen = self.streams.iter_mut().filter(|(key, _)| chosen(**key));
        chosen.map(|(_, spoiler)| spoiler.get_or_insert(call)).count() > 0
    }

    /// Any call that may wait spoils every capture, unless its thread is in the relaxed mode.
    /// Errors here are CUDA's codes.
    pub fn check_mode(&mut self, call: Call) -> Result<(), u32> {
        use Call::*;
        let may_wait = matches!(
            call,
            Alloc
                | Free
                | Pin
                | Unpin
                | ClosePointer
                | QueryStream
                | Synchronize
                | QueryEvent
                | LoadKernel
                | PrimaryContext
        );
        let is_relaxed = || self.modes.get(&thread::current().id()) == Some(&CaptureMode::RELAXED);
        if may_wait && !self.streams.is_empty() && !is_relaxed() {
            self.spoil(call, |_| true);
            return Err(UNSUPPORTED);
        }
        Ok(())
    }

    /// Whether touching a stream would spoil a capture.
    pub fn is_captured(&self, streams: &Streams, key: u64) -> bool {
        streams.ordered_with(key).any(|other| self.streams.contains_key(&other))
    }

    /// In any mode, touching a stream spoils its capture, and touching a default stream spoils those
    /// of the blocking streams.
    pub fn touch_stream(&mut self, streams: &Streams, call: Call, key: u64) -> Result<(), u32> {
        let ordered: Vec<_> = streams.ordered_with(key).collect();
        if self.spoil(call, |captured| ordered.contains(&captured)) {
            let is_own = self.streams.contains_key(&key);
            return Err(if is_own { UNSUPPORTED } else { IMPLICIT });
        }
        Ok(())
    }
}
