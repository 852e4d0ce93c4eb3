//! `nearwire demo`.

use std::io::Write;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use nearwire::{Endpoint, Rung, Status, Why, from, to};
use nearwire_testbed::app::Allocator;

use crate::launch::Job;
use crate::memory::{Kind, Memory, pattern, real_gpu, simulated_gpu};

const SIZES: [(usize, &str); 4] =
    [(8, "8 B"), (4 << 10, "4 KiB"), (1 << 20, "1 MiB"), (16 << 20, "16 MiB")];
/// Managed memory is scarce on some machines.
const MOST_MANAGED: usize = 1 << 20;
const ROUND_TRIPS: usize = 9;

/// The arguments of `demo`.
#[derive(Debug, clap::Args)]
pub struct Demo {
    /// Use the simulated GPU driver even where there is a GPU
    #[arg(long)]
    simulate: bool,
    #[arg(long, hide = true)]
    as_rank: bool,
}

impl Demo {
    /// Starts two ranks, or is one of them.
    pub fn main(&self) -> Result<ExitCode> {
        if !self.as_rank {
            return Job::of_this_command(2)?.run().map(ExitCode::from);
        }
        let real = (!self.simulate).then(real_gpu).and_then(Result::ok);
        let label = if real.is_some() { "" } else { " (simulated)" };
        let (builder, gpu) = real.map_or_else(simulated_gpu, |gpu| (Endpoint::builder(), gpu));
        let mut endpoint = builder.launch().open()?;
        let mut out: Box<dyn Write> = match endpoint.rank() {
            0 => Box::new(std::io::stdout()),
            _ => Box::new(std::io::sink()),
        };
        match label {
            "" => writeln!(out, "Two ranks on one {}. Every byte is checked.\n", gpu.name())?,
            _ => writeln!(
                out,
                "Two ranks and a simulated GPU, whose times say nothing of a real one. Every byte is checked.\n"
            )?,
        }
        writeln!(out, "{:<29}{:>7}  {:<12}{:>12}  reason", "kind", "size", "rung", "one way")?;
        for kind in Kind::all().filter(|kind| !matches!(kind, Kind::Gpu(it) if !gpu.supports(*it)))
        {
            let fits = |len| kind != Kind::Gpu(Allocator::Managed) || len <= MOST_MANAGED;
            let sizes: Vec<_> = SIZES.into_iter().filter(|(len, _)| fits(*len)).collect();
            let allocate = || Memory::new(kind, sizes[sizes.len() - 1].0, &endpoint, Some(&gpu));
            let mut buffers = [allocate()?, allocate()?];
            let name = format!("{kind}{}", if kind.is_gpu() { label } else { "" });
            for &(len, size) in &sizes {
                let (status, time) = exchange(&mut endpoint, &mut buffers, len)?;
                let (rung, micros) = (status.rung(), time.as_secs_f64() * 1e6);
                writeln!(
                    out,
                    "{name:<29}{size:>7}  {rung:<12}{micros:>9.2} µs  {}",
                    reason(&status)
                )?;
            }
        }
        endpoint.barrier()?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Plays ping-pong, and returns the last receive with the median time of one way.
fn exchange(
    endpoint: &mut Endpoint,
    [ours, theirs]: &mut [Memory; 2],
    len: usize,
) -> Result<(Status, Duration)> {
    let (peer, serves) = (1 - endpoint.rank(), endpoint.rank() == 0);
    let (outgoing, mut incoming) = (ours.raw(0..len), theirs.raw(0..len));
    let round_trip = &mut |endpoint: &mut Endpoint| -> Result<_> {
        let started = Instant::now();
        if serves {
            endpoint.send(&outgoing, to(peer))?;
        }
        let status = endpoint.recv(&mut incoming, from(peer))?;
        if !serves {
            endpoint.send(&outgoing, to(peer))?;
        }
        Ok((status, started.elapsed() / 2))
    };
    ours.write(&pattern(len))?;
    // The first message opens handles and pins memory, so it and the steady ones are both checked.
    let mut trips = Vec::new();
    for count in [1, ROUND_TRIPS] {
        theirs.write(&vec![0xff; len])?;
        endpoint.barrier()?;
        trips = (0..count).map(|_| round_trip(endpoint)).collect::<Result<_>>()?;
        theirs.check(len)?;
    }
    trips.sort_by_key(|(_, time)| *time);
    Ok(trips[ROUND_TRIPS / 2])
}

/// Why no higher rung was taken, without the rungs that are for another sort of memory.
fn reason(status: &Status) -> String {
    let telling = |(_, why): &(Rung, Why)| {
        !matches!(why, Why::TwoProcesses | Why::GpuMemory | Why::HostMemory)
    };
    let reasons = status.passed_over().filter(telling).map(|(rung, why)| format!("{rung}: {why}"));
    let reasons: Vec<_> = reasons.collect();
    if reasons.is_empty() {
        "the highest rung for these buffers".to_owned()
    } else {
        reasons.join("; ")
    }
}
