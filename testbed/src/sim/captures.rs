//! Graph captures, and the calls that spoil them. Every capture is in CUDA's global mode.

use std::collections::{BTreeMap, HashMap};
use std::thread::{self, ThreadId};

use nearwire_ipc::driver::CaptureMode;

use super::faults::Call;
use super::state::State;
use crate::Result;

const UNSUPPORTED: u32 = 900;
const IMPLICIT: u32 = 906;

#[derive(Debug, Default)]
pub(super) struct Captures {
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
}

impl State {
    /// Any call that may wait spoils every capture, unless its thread is in the relaxed mode.
    pub fn check_capture_mode(&mut self, call: Call) -> Result<()> {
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
        let is_relaxed =
            || self.captures.modes.get(&thread::current().id()) == Some(&CaptureMode::RELAXED);
        if may_wait && !self.captures.streams.is_empty() && !is_relaxed() {
            self.captures.spoil(call, |_| true);
            return Err(self.error(call, UNSUPPORTED));
        }
        Ok(())
    }

    /// Whether touching a stream would spoil a capture.
    pub fn is_captured(&self, key: u64) -> bool {
        self.streams.ordered_with(key).any(|other| self.captures.streams.contains_key(&other))
    }

    /// In any mode, touching a stream spoils its capture, and touching a default stream spoils those
    /// of the blocking streams.
    pub fn touch_stream(&mut self, call: Call, key: u64) -> Result<()> {
        let ordered: Vec<_> = self.streams.ordered_with(key).collect();
        if self.captures.spoil(call, |captured| ordered.contains(&captured)) {
            let is_own = self.captures.streams.contains_key(&key);
            return Err(self.error(call, if is_own { UNSUPPORTED } else { IMPLICIT }));
        }
        Ok(())
    }
}
