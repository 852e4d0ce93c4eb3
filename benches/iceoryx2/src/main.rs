//! The mode `touch`: a ping-pong in which the sender writes the whole payload and the receiver
//! reads it all, timed as `mpibench.c` times its modes.
//!
//! ```text
//! nearwire run -n 2 touchbench nearwire|iceoryx2 host|heap touch SIZE...
//! ```

mod over_iceoryx2;
mod over_nearwire;

use std::io::Write;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use nearwire::{Endpoint, from, to};

const USAGE: &str = "usage: nearwire run -n 2 touchbench nearwire|iceoryx2 host|heap touch SIZE...";
const SAMPLES: usize = 5;
const SECONDS_PER_SAMPLE: f64 = 0.02;

/// One end of a ping-pong of one size. It must call [`write`] and [`read`] on each payload.
trait Transport {
    fn send(&mut self, round: u64) -> Result<()>;
    fn receive(&mut self, round: u64) -> Result<()>;
}

/// Never inlined, so that both transports run the same instructions.
#[inline(never)]
fn write(payload: &mut [u64], round: u64) {
    payload.fill(round);
}

#[inline(never)]
fn read(payload: &[u64], round: u64) -> Result<()> {
    let differences = payload.iter().fold(0, |found, word| found | (word ^ round));
    ensure!(differences == 0, "wrong data at {} bytes", size_of_val(payload));
    Ok(())
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let ([transport, kind, mode], sizes) = arguments.split_first_chunk().context(USAGE)?;
    // It agrees on names and numbers of rounds, and is idle while the clock runs.
    let mut control = Endpoint::join()?;
    ensure!(control.size() == 2 && mode == "touch", USAGE);
    let (prints, mut out) = (control.rank() == 0, std::io::stdout());
    if prints {
        write!(out, "{kind} touch (us):")?;
    }
    for size in sizes {
        let len: usize = size.parse().context(USAGE)?;
        ensure!(len != 0 && len.is_multiple_of(8), "a size is a number of 8-byte words, not {len}");
        let words = len / 8;
        let seconds = match (transport.as_str(), kind.as_str()) {
            ("nearwire", "host") => time(over_nearwire::on_host(words)?, &mut control),
            ("nearwire", "heap") => time(over_nearwire::on_heap(words)?, &mut control),
            ("iceoryx2", "host") => {
                time(over_iceoryx2::Ports::new(words, &mut control)?, &mut control)
            }
            _ => bail!(USAGE),
        }?;
        if prints {
            write!(out, " {len}={:.3}", seconds * 1e6).and_then(|()| out.flush())?;
        }
    }
    if prints {
        writeln!(out)?;
    }
    Ok(())
}

/// The median seconds of half a round trip.
fn time(mut transport: impl Transport, control: &mut Endpoint) -> Result<f64> {
    let (starts, mut round) = (control.rank() == 0, 0);
    let mut run = |rounds: u64| {
        let started = Instant::now();
        for _ in 0..rounds {
            round += 1;
            match starts {
                true => transport.send(round).and_then(|()| transport.receive(!round))?,
                false => transport.receive(round).and_then(|()| transport.send(!round))?,
            }
        }
        anyhow::Ok(started.elapsed().as_secs_f64() / rounds as f64)
    };
    run(3)?;
    let mut rounds = [(SECONDS_PER_SAMPLE / run(5)?) as u64 + 2];
    match starts {
        true => control.send(&rounds, to(1))?,
        false => control.recv(&mut rounds, from(0))?,
    };
    let mut samples = (0..SAMPLES).map(|_| run(rounds[0])).collect::<Result<Vec<_>>>()?;
    samples.sort_by(f64::total_cmp);
    control.barrier()?;
    Ok(samples[SAMPLES / 2] / 2.0)
}
