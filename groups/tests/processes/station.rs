//! One rank with an open channel.

use std::ops::Deref;
use std::time::{Duration, Instant};

use nearwire::sim::SimDriver;
use nearwire::{Endpoint, Error, ErrorKind};
use nearwire_groups::{Channel, ChannelOptions, ChannelRung, Group, Groups, Stream};

use crate::buf::{Buf, Mem, Part};
use crate::rig::{Gpu, PATIENCE, Rig, simulate};

/// Runs `body` in `size` processes. Simulated ones do so with and without MPS, and a real card is
/// as the test was started.
pub fn each_way(gpu: Gpu, size: usize, body: impl Fn(&Rig)) {
    if gpu == Gpu::Cuda {
        return gpu.ranks(size, body);
    }
    simulate(size, |_| SimDriver::builder(), &body);
    simulate(size, |_| SimDriver::builder().mps(), &body);
}

pub struct Station<'a> {
    pub channel: Channel,
    pub group: Group,
    pub endpoint: Endpoint,
    pub stream: Stream,
    pub rig: &'a Rig<'a>,
}

impl Deref for Station<'_> {
    type Target = Channel;

    fn deref(&self) -> &Channel {
        &self.channel
    }
}

impl<'a> Station<'a> {
    pub fn new(rig: &'a Rig) -> Self {
        Self::on(rig, ChannelRung::DeviceSlots)
    }

    pub fn on(rig: &'a Rig, rung: ChannelRung) -> Self {
        let station = Self::with(rig, &ChannelOptions::new().highest(rung));
        assert_eq!(station.rung(), rung, "{:?}", station.passed_over());
        station
    }

    pub fn with(rig: &'a Rig, options: &ChannelOptions) -> Self {
        let (stream, mut endpoint) = (rig.app.create_stream().unwrap(), rig.open(&[]));
        let group = endpoint.within(PATIENCE).group().unwrap();
        let channel = group.channel_with(endpoint.within(PATIENCE), options).unwrap();
        Self { channel, group, endpoint, stream, rig }
    }

    /// The next rank in a ring, and the one before.
    pub fn neighbours(&self) -> [usize; 2] {
        [1, self.size() - 1].map(|step| (self.rank() + step) % self.size())
    }

    pub fn device(&self, len: usize) -> Buf {
        self.rig.alloc(Mem::Device, len)
    }

    /// Sends up the ring, and receives from below.
    #[track_caller]
    pub fn shift(&self, source: Part, target: Part, stream: Stream) {
        let [up, down] = self.neighbours().map(Some);
        self.exchange(&[(source.raw(), up)], &[(target.raw(), down)], stream).unwrap();
    }

    /// A timeout frees the card whatever has gone wrong.
    #[track_caller]
    pub fn finish(&self) {
        self.synchronize(self.stream, Some(PATIENCE)).unwrap();
    }

    /// Checks that the channel fails with these words, for good, and that its stream is free.
    #[track_caller]
    pub fn expect_failure(&self, kind: ErrorKind, words: &str) -> Error {
        let why = self.synchronize(self.stream, Some(PATIENCE)).unwrap_err();
        assert!(why.kind() == kind && why.to_string().contains(words), "{why:?}");
        let started = Instant::now();
        self.rig.app.synchronize(self.stream).unwrap();
        assert!(started.elapsed() < Duration::from_secs(5));
        assert_eq!(self.check().unwrap_err().to_string(), why.to_string());
        assert_eq!(self.exchange(&[], &[], self.stream).unwrap_err().to_string(), why.to_string());
        why
    }
}
