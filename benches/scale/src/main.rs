//! How nearwire's costs grow, measured through the public API. See `benches/README.md`.

mod matching;
mod peers;
mod resident;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

const USAGE: &str = "usage: nearwire-scale peers RANKS... | nearwire-scale matching DEPTH...";

/// The sizes take turns in samples this short, so that a change in the machine hits all alike.
const SAMPLE: Duration = Duration::from_millis(2);

fn main() -> ExitCode {
    let Err(error) = measure() else { return ExitCode::SUCCESS };
    // In one write, since hundreds of ranks may fail together.
    let line = format!("nearwire-scale: {error:#}\n");
    eprint!("{line}");
    ExitCode::FAILURE
}

fn measure() -> Result<()> {
    let words: Vec<_> = std::env::args().skip(1).collect();
    let (case, sizes) = words.split_first().filter(|it| !it.1.is_empty()).context(USAGE)?;
    let sizes: Vec<usize> =
        sizes.iter().map(|it| it.parse()).collect::<Result<_, _>>().context(USAGE)?;
    match case.as_str() {
        "peers" if sizes.iter().all(|ranks| (2..=nearwire::MAX_RANKS).contains(ranks)) => {
            peers::main(&sizes)
        }
        "matching" if !sizes.contains(&0) => matching::main(&sizes),
        _ => bail!(USAGE),
    }
}

/// The median seconds of one `step` on each subject, over `samples` turns.
fn race<T>(
    subjects: &mut [T],
    samples: usize,
    mut step: impl FnMut(&mut T) -> Result<()>,
) -> Result<Vec<f64>> {
    const STEPS_PER_LOOK_AT_THE_CLOCK: u32 = 256;
    let mut times = vec![Vec::new(); subjects.len()];
    for _ in 0..samples {
        for (subject, times) in subjects.iter_mut().zip(&mut times) {
            // Not timed: the caches still hold the last subject.
            (0..STEPS_PER_LOOK_AT_THE_CLOCK).try_for_each(|_| step(subject))?;
            let (started, mut steps) = (Instant::now(), 0);
            while steps == 0 || started.elapsed() < SAMPLE {
                (0..STEPS_PER_LOOK_AT_THE_CLOCK).try_for_each(|_| step(subject))?;
                steps += STEPS_PER_LOOK_AT_THE_CLOCK;
            }
            times.push(started.elapsed().as_secs_f64() / f64::from(steps));
        }
    }
    let median = |mut times: Vec<f64>| {
        times.sort_by(f64::total_cmp);
        times[times.len() / 2]
    };
    Ok(times.into_iter().map(median).collect())
}

/// Prints a line in the form of `mpibench.c`.
fn print(mode: &str, unit: &str, values: impl IntoIterator<Item = (usize, f64)>) {
    let cells: String = values.into_iter().map(|(at, value)| format!(" {at}={value:.3}")).collect();
    println!("scale {mode} ({unit}):{cells}");
}
