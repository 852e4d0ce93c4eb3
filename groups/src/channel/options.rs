//! What can be chosen when a channel is opened, and the rungs of its ladder.

use std::fmt;
use std::time::Duration;

use nearwire_ipc::Place;

/// How a channel carries its messages. All its ranks use the same one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum ChannelRung {
    /// Kernels copy through rings in GPU memory.
    #[default]
    DeviceSlots,
    /// The same, with rings in pinned host memory.
    HostSlots,
    /// A call waits for its stream and its peers, and cannot be captured.
    Blocking,
}

impl ChannelRung {
    /// From the best.
    pub const ALL: [Self; 3] = [Self::DeviceSlots, Self::HostSlots, Self::Blocking];

    /// As in `device-slots`.
    pub fn name(self) -> &'static str {
        ["device-slots", "host-slots", "blocking"][self as usize]
    }
}

impl fmt::Display for ChannelRung {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// One rank's choices for [`Group::channel_with`](crate::Group::channel_with).
#[derive(Clone, Debug)]
#[must_use]
pub struct ChannelOptions {
    pub(super) gpu: Option<u32>,
    pub(super) peers: Option<Vec<usize>>,
    pub(super) memory: u64,
    pub(super) highest: ChannelRung,
    pub(super) call_timeout: Option<Duration>,
    pub(super) refusal: Option<String>,
    /// Set for the channel of a group's blocking collectives.
    pub(super) groups_place: Option<Place>,
}

impl Default for ChannelOptions {
    fn default() -> Self {
        let highest = ChannelRung::default();
        Self {
            gpu: None,
            peers: None,
            memory: 60 << 20,
            highest,
            call_timeout: None,
            refusal: None,
            groups_place: None,
        }
    }
}

impl ChannelOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    pub(crate) fn for_group(place: Place) -> Self {
        Self { groups_place: Some(place), ..Self::default() }
    }

    /// Uses the primary context of this GPU. By default it is the calling thread's context.
    pub fn gpu(self, ordinal: u32) -> Self {
        Self { gpu: Some(ordinal), ..self }
    }

    /// Spends its memory on these ranks, on those that name this one, and on itself. By default it
    /// names all.
    pub fn peers(self, ranks: &[usize]) -> Self {
        Self { peers: Some(ranks.to_vec()), ..self }
    }

    /// The most bytes for this rank's rings and collectives: 60 MiB by default. On the host it takes a quarter.
    pub fn memory(self, bytes: usize) -> Self {
        Self { memory: bytes as u64, ..self }
    }

    /// Passes over the rungs above this one.
    pub fn highest(self, rung: ChannelRung) -> Self {
        Self { highest: rung, ..self }
    }

    /// Fails the channel, and so frees its streams, when a plain call of this rank's has not ended
    /// this long after it was enqueued. It cannot see a graph's replays. By default there is none.
    pub fn call_timeout(self, timeout: Duration) -> Self {
        Self { call_timeout: Some(timeout), ..self }
    }

    /// Has the opening fail on every rank, for a front end that was given bad arguments.
    #[doc(hidden)]
    pub fn refusing(self, why: String) -> Self {
        Self { refusal: Some(why), ..self }
    }
}
