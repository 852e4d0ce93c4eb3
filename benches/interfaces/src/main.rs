//! `nearwire-interfaces INTERFACE host lat|bw SIZE...`, as two ranks: the work and the line of
//! `nearwire bench`, through another of the Rust interfaces.

mod link;
mod tagged;

use std::time::Instant;

use anyhow::{Result, bail, ensure};
use nearwire::{Builder, Endpoint};

const SAMPLES: usize = 5;
const SECONDS_PER_SAMPLE: f64 = 0.02;
const WINDOW: usize = 64;

/// One message for each. An interface may take them out, and must then put them back in order.
type Buffers = Vec<Vec<u8>>;

/// A way to the other rank.
trait Interface {
    fn rank(&self) -> usize;
    fn send(&mut self, buffers: &mut Buffers) -> Result<()>;
    fn recv(&mut self, buffers: &mut Buffers) -> Result<()>;

    /// Rank 0 sends and then receives, and rank 1 does the reverse.
    fn rounds(&mut self, count: u64, there: &mut Buffers, back: &mut Buffers) -> Result<()> {
        (0..count).try_for_each(|_| match self.rank() {
            0 => self.send(there).and_then(|()| self.recv(back)),
            _ => self.recv(there).and_then(|()| self.send(back)),
        })
    }
}

fn pattern(len: usize, seed: usize) -> Vec<u8> {
    (0..len).map(|at| ((at + seed) % 251) as u8 + 1).collect()
}

/// The seconds for each message.
fn time(interface: &mut impl Interface, is_bw: bool, len: usize) -> Result<f64> {
    let shapes = if is_bw { [(WINDOW, len), (1, 1)] } else { [(1, len); 2] };
    let full =
        shapes.map(|(count, len)| (0..count).map(|it| pattern(len, it)).collect::<Buffers>());
    let mut buffers = full.clone();
    buffers[1 - interface.rank()].iter_mut().for_each(|it| it.fill(0));
    let [there, back] = &mut buffers;
    interface.rounds(3, there, back)?;
    let started = Instant::now();
    interface.rounds(5, there, back)?;
    let count = (SECONDS_PER_SAMPLE / (started.elapsed().as_secs_f64() / 5.0)) as u64 + 2;
    let mut told = vec![count.to_ne_bytes().to_vec()];
    interface.rounds(1, &mut told, &mut vec![vec![0]])?;
    let count = u64::from_ne_bytes(told[0][..].try_into()?);
    let mut samples = [0.0; SAMPLES];
    for sample in &mut samples {
        let started = Instant::now();
        interface.rounds(count, there, back)?;
        *sample = started.elapsed().as_secs_f64() / count as f64;
    }
    ensure!(buffers == full, "wrong data at {len} bytes");
    samples.sort_by(f64::total_cmp);
    Ok(samples[SAMPLES / 2] / if is_bw { WINDOW as f64 } else { 2.0 })
}

fn report(mut interface: impl Interface, mode: &str, sizes: &[String]) -> Result<()> {
    let is_bw = mode == "bw";
    let mut line = format!("host {mode} ({}):", if is_bw { "MB/s" } else { "us" });
    for size in sizes {
        let len = size.parse()?;
        let micros = time(&mut interface, is_bw, len)? * 1e6;
        line += &format!(" {len}={:.3}", if is_bw { len as f64 / micros } else { micros });
    }
    if interface.rank() == 0 {
        println!("{line}");
    }
    Ok(())
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [name, _, mode, sizes @ ..] = &arguments[..] else {
        bail!("give INTERFACE host lat|bw SIZE...");
    };
    match name.as_str() {
        "posted" => report(tagged::Posted(Endpoint::join()?, Vec::new()), mode, sizes),
        "submitted" => report(tagged::Submitted(Endpoint::join()?), mode, sizes),
        "shared" => report(tagged::Shared(Endpoint::join()?.into_shared()), mode, sizes),
        "async" => report(tagged::Async::new(Endpoint::join()?.into_shared())?, mode, sizes),
        "link" => report(link::Records(Builder::new().launch().open_link()?), mode, sizes),
        _ => bail!("{name:?} is not posted, submitted, shared, async or link"),
    }
}
