//! The modes that are enqueued on a channel: the work of `benches/ncclbench.cu`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use nearwire::Endpoint;
use nearwire_groups::{Channel, Group, Stream};
use nearwire_testbed::app::App;

use super::collectives::Together;
use super::{Mode, SAMPLES};
use crate::memory::{Memory, pattern};

/// The steps of a graph, and the graphs of a sample.
const STEPS: u32 = 10;
const REPLAYS: u32 = 3;
const PATIENCE: Option<Duration> = Some(Duration::from_secs(60));

pub struct Streamed {
    pub channel: Channel,
    gpu: Arc<dyn App>,
    stream: Stream,
}

impl Streamed {
    pub fn open(group: &Group, endpoint: &mut Endpoint, gpu: Arc<dyn App>) -> Result<Self> {
        let stream = gpu.create_stream()?;
        Ok(Self { channel: group.channel(endpoint)?, gpu, stream })
    }

    /// Swaps a message with each neighbour in a ring.
    fn swap(&self, [ours, theirs]: &[Memory; 2], len: usize) -> Result<()> {
        let (rank, size) = (self.channel.rank(), self.channel.size());
        let [up, down] = [rank + 1, rank + size - 1].map(|it| Some(it % size));
        let sends = [(ours.raw(0..len), up), (ours.raw(len..2 * len), down)];
        let recvs = [(theirs.raw(0..len), down), (theirs.raw(len..2 * len), up)];
        Ok(self.channel.exchange(&sends, &recvs, self.stream).map(drop)?)
    }

    /// Checks a step, and gives the seconds for each step in each sample.
    pub fn time(&self, endpoint: &mut Endpoint, mut work: Together<'_>) -> Result<[f64; SAMPLES]> {
        let (mode, len) = (work.mode, work.len);
        let finish = || Ok(self.channel.synchronize(self.stream, PATIENCE)?);
        let sum = |call| Ok(self.channel.enqueue(call, self.stream).map(drop)?);
        if mode.is_collective() {
            work.check(|call| sum(call).and_then(|()| finish()))?;
        } else {
            work.buffers[0].write(&pattern(2 * len))?;
            self.swap(work.buffers, len).and_then(|()| finish())?;
            work.buffers[1].check(2 * len)?;
        }
        let steps = || {
            (0..STEPS).try_for_each(|step| {
                let address = work.buffers[0].raw(0..len).as_ptr() as u64;
                self.gpu.fill_on(self.stream, address, len.min(8) as u64, step as u8)?;
                if mode.is_collective() { sum(work.call(0)) } else { self.swap(work.buffers, len) }
            })
        };
        let capture = || {
            self.gpu.begin_capture(self.stream)?;
            steps().and_then(|()| Ok(self.gpu.finish_graph(self.stream)?))
        };
        let graph = (mode == Mode::GraphHalo).then(capture).transpose()?;
        let mut samples = [0.0; SAMPLES];
        for sample in &mut samples {
            endpoint.barrier()?;
            let started = Instant::now();
            (0..REPLAYS).try_for_each(|_| match &graph {
                Some(graph) => Ok(self.gpu.replay(graph, self.stream)?),
                None => steps(),
            })?;
            finish()?;
            *sample = started.elapsed().as_secs_f64() / f64::from(REPLAYS * STEPS);
        }
        graph.map(|graph| self.gpu.destroy_graph(graph)).transpose()?;
        Ok(samples)
    }
}
