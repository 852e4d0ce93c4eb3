//! `nearwire bench`: the work of `benches/mpibench.c`, through the public API.

mod collectives;
mod column;
mod mode;
mod rounds;
mod streams;

use std::io::Write;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, bail};
use nearwire::{Endpoint, Rung, from, to};
use nearwire_groups::{Groups, Op};
use nearwire_testbed::app::Allocator;

use crate::launch::{Job, parse_ranks};
use crate::memory::{Kind, Memory, pattern, real_gpu, simulated_gpu};
use collectives::Together;
use mode::Mode;
use rounds::Rounds;
use streams::Streamed;

const SAMPLES: usize = 5;
const SECONDS_PER_SAMPLE: f64 = 0.02;
const CONTROL_TAG: u64 = 9;

/// The arguments of `bench`.
#[derive(Debug, clap::Args)]
pub struct Bench {
    /// How many ranks to start; lat, work, bw and column take two
    #[arg(short = 'n', long, value_name = "N", default_value_t = 2, value_parser = parse_ranks)]
    ranks: u32,
    /// Print JSON, with every sample and the rung
    #[arg(long)]
    json: bool,
    /// Copy GPU buffers to and from the host in the program, as one must with no GPU-aware
    /// transport (in lat, work and halo)
    #[arg(long)]
    stage_by_hand: bool,
    /// Use the simulated GPU driver, whose times say nothing of a real one
    #[arg(long)]
    simulate: bool,
    #[arg(long, hide = true)]
    as_rank: bool,
    /// The kind of buffer: host, heap, device, pool, managed, vmm, pinned, exportable-pool or private-vmm
    #[arg(value_parser = Kind::parse)]
    kind: Kind,
    /// The pattern of traffic
    #[arg(ignore_case = true)]
    mode: Mode,
    /// Bytes in each message, as in 8, 4096, 4k or 1m; 32m at most, or 2m if managed, and
    /// a quarter of that in a column
    #[arg(value_name = "SIZE", required = true, value_parser = parse_size)]
    sizes: Vec<usize>,
}

fn parse_size(text: &str) -> Result<usize, String> {
    let size = nearwire::extension::parse_size(text).ok().filter(|size| *size != 0);
    Ok(size.ok_or("write a size above zero, such as 4096, 4k or 1MiB")? as usize)
}

impl Bench {
    /// Starts the ranks, or is one of them.
    pub fn main(&self) -> Result<ExitCode> {
        if self.as_rank {
            return self.measure().map(|()| ExitCode::SUCCESS);
        }
        let most = self.capacity()
            / match self.mode {
                Mode::Column => column::SPREAD,
                Mode::Allgather | Mode::Alltoall => self.ranks.max(2) as usize,
                _ => 2,
            };
        if let Some(size) = self.sizes.iter().find(|size| **size > most) {
            bail!("a {} message may have {most} bytes at most, not {size}", self.kind);
        }
        let ragged = self.sizes.iter().find(|size| **size % column::PIECE != 0);
        if let Some(size) =
            ragged.filter(|_| self.mode == Mode::Column || self.mode.is_collective())
        {
            bail!("{} takes a multiple of {} bytes, not {size}", self.mode.name(), column::PIECE);
        }
        if self.ranks < 2 || (self.ranks > 2 && self.mode.is_pair()) {
            let more = if self.mode.is_pair() { "" } else { " or more" };
            bail!("{} takes two ranks{more}, not {}", self.mode.name(), self.ranks);
        }
        if self.mode.is_streamed() && !self.kind.is_gpu() {
            bail!("{} is for GPU kinds, not {}", self.mode.name(), self.kind);
        }
        if self.stage_by_hand
            && (!self.kind.is_gpu() || !matches!(self.mode, Mode::Lat | Mode::Work | Mode::Halo))
        {
            bail!("--stage-by-hand is for GPU kinds, in the modes lat, work and halo");
        }
        // A bad setting is then reported once, and not by every rank.
        drop(Endpoint::builder().set("stats", "off").open()?);
        Job::of_this_command(self.ranks)?.run().map(ExitCode::from)
    }

    /// The bytes of each of a rank's two buffers.
    fn capacity(&self) -> usize {
        if self.kind == Kind::Gpu(Allocator::Managed) { 4 << 20 } else { 64 << 20 }
    }

    fn measure(&self) -> Result<()> {
        let (builder, gpu) = match (self.kind, self.simulate) {
            (Kind::Host | Kind::Heap, _) => (Endpoint::builder(), None),
            (_, false) => (Endpoint::builder(), Some(real_gpu()?)),
            (_, true) => {
                let (builder, gpu) = simulated_gpu();
                (builder, Some(gpu))
            }
        };
        let mut endpoint = builder.launch().open()?;
        let allocate = || Memory::new(self.kind, self.capacity(), &endpoint, gpu.as_ref());
        let mut buffers = [allocate()?, allocate()?];
        let group = (self.mode.is_streamed() || self.mode.is_collective())
            .then(|| endpoint.group())
            .transpose()?;
        let streamed = group.as_ref().zip(gpu).filter(|_| self.mode.is_streamed());
        let streamed =
            streamed.map(|(group, gpu)| Streamed::open(group, &mut endpoint, gpu)).transpose()?;
        let (prints, mut out, mut rows) = (endpoint.rank() == 0, std::io::stdout(), Vec::new());
        let (unit, digits) = if self.mode == Mode::Bw { ("MB/s", 1) } else { ("us", 3) };
        if prints && !self.json {
            write!(out, "{} {} ({unit}):", self.kind, self.mode.name())?;
        }
        for &len in &self.sizes {
            let work = group.as_ref().map(|group| Together {
                group,
                mode: self.mode,
                len,
                buffers: &mut buffers,
            });
            let (mut seconds, rung) = match (work, &streamed) {
                (Some(work), Some(it)) => {
                    (it.time(&mut endpoint, work)?, Some(it.channel.rung().name()))
                }
                (Some(mut work), None) => {
                    let group = work.group;
                    work.check(|call| Ok(group.run(&mut endpoint, call)?))?;
                    let mut seconds =
                        time(&mut endpoint, |endpoint, count| work.run(endpoint, count))?;
                    group.allreduce(&mut endpoint, &mut seconds, Op::Max)?;
                    (seconds, None)
                }
                (None, _) => self.time_messages(&mut endpoint, &mut buffers, len)?,
            };
            seconds.sort_by(f64::total_cmp);
            let samples = seconds.map(|seconds| match self.mode {
                Mode::Bw => len as f64 / seconds / 1e6,
                _ => seconds * 1e6,
            });
            let median = samples[SAMPLES / 2];
            rows.push(serde_json::json!({ "bytes": len, "median": median, "samples": samples, "rung": rung }));
            if prints && !self.json {
                write!(out, " {len}={median:.digits$}").and_then(|()| out.flush())?;
            }
        }
        match (prints, self.json) {
            (true, true) => {
                let (kind, mode, ranks) = (self.kind.to_string(), self.mode.name(), self.ranks);
                let json = serde_json::json!({
                    "kind": kind, "mode": mode, "ranks": ranks, "unit": unit, "sizes": rows,
                    "simulated": self.simulate && self.kind.is_gpu(),
                });
                writeln!(out, "{json}")?;
            }
            (true, false) => writeln!(out)?,
            (false, _) => {}
        }
        Ok(endpoint.barrier()?)
    }

    fn time_messages(
        &self,
        endpoint: &mut Endpoint,
        buffers: &mut [Memory; 2],
        len: usize,
    ) -> Result<([f64; SAMPLES], Option<&'static str>)> {
        let rung = match self.mode {
            Mode::Column => Some(column::check(endpoint, buffers, len)?),
            _ => check(endpoint, buffers, len)?,
        };
        let mut rounds = Rounds::new(self.mode, buffers, len, self.capacity(), self.stage_by_hand)?;
        Ok((time(endpoint, |endpoint, count| rounds.run(endpoint, count))?, rung.map(Rung::name)))
    }
}

/// Sends one message from rank 0 to rank 1 and checks every byte. Those two learn its rung.
fn check(
    endpoint: &mut Endpoint,
    [ours, theirs]: &mut [Memory; 2],
    len: usize,
) -> Result<Option<Rung>> {
    let status = match endpoint.rank() {
        0 => {
            ours.write(&pattern(len))?;
            endpoint.send(&ours.raw(0..len), to(1).tag(CONTROL_TAG))?
        }
        1 => {
            let status = endpoint.recv(&mut theirs.raw(0..len), from(0).tag(CONTROL_TAG))?;
            theirs.check(len)?;
            status
        }
        _ => return Ok(None),
    };
    Ok(Some(status.rung()))
}

/// The seconds for each message in each sample.
fn time(
    endpoint: &mut Endpoint,
    mut run: impl FnMut(&mut Endpoint, u64) -> Result<u64>,
) -> Result<[f64; SAMPLES]> {
    run(endpoint, 3)?;
    let started = Instant::now();
    run(endpoint, 5)?;
    let mut count = [(SECONDS_PER_SAMPLE / (started.elapsed().as_secs_f64() / 5.0)) as u64 + 2];
    if endpoint.rank() == 0 {
        for rank in 1..endpoint.size() {
            endpoint.send(&count, to(rank).tag(CONTROL_TAG))?;
        }
    } else {
        endpoint.recv(&mut count, from(0).tag(CONTROL_TAG))?;
    }
    let mut samples = [0.0; SAMPLES];
    for sample in &mut samples {
        let started = Instant::now();
        let messages = run(endpoint, count[0])?;
        *sample = started.elapsed().as_secs_f64() / messages as f64;
    }
    Ok(samples)
}
