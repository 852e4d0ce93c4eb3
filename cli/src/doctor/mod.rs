//! `nearwire doctor`.
//!
//! This process only asks and reports. Whatever could hang or crash, from opening an endpoint to
//! asking an MPI for its version, is done by a *probe*: this program, started again.
#![allow(clippy::result_large_err, reason = "a finding is made a few dozen times at most")]

mod errands;
mod gpu;
mod kernel_copy;
mod layer;
mod mpis;
mod pair;
mod probe;
mod report;
mod settings;
mod system;
mod text;
mod trial;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};

pub use errands::{PROBE, serve};
use pair::Pair;
use probe::Prober;
use report::{Level, Report};
use system::System;

use crate::memory::Kind;

/// The arguments of `doctor`.
#[derive(Debug, clap::Args)]
#[command(after_help = "The exit status is 0 if messages arrive, even by a slower rung, and 1 if \
    there is an error.")]
pub struct Doctor {
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
    /// Exit with status 3 if there is a warning
    #[arg(long)]
    strict: bool,
    /// Try the GPU kinds on the simulated driver, which says nothing of a real one
    #[arg(long)]
    simulate: bool,
    /// How long one step may take before it counts as hung (1 to 3600)
    #[arg(long, value_name = "SECONDS", default_value_t = 20)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=3600))]
    timeout: u64,
}

impl Doctor {
    /// Examines the machine, and prints the report.
    pub fn main(&self) -> Result<ExitCode> {
        let report = self.examine();
        let text = match self.json {
            true => serde_json::to_string_pretty(&report)? + "\n",
            false => report.to_string(),
        };
        match std::io::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
            written => written.context("cannot print the report")?,
        }
        Ok(ExitCode::from(match report.worst() {
            Some(Level::Error) => 1,
            Some(Level::Warning) if self.strict => 3,
            _ => 0,
        }))
    }

    fn examine(&self) -> Report {
        let mut report = Report::new(System::of_this_process(), settings::given());
        report.note_all(report.system.findings());
        let prober = Prober::new(Duration::from_secs(self.timeout));
        let (prober, findings) = settings::check(prober, &report.settings);
        report.note_all(findings);

        let (mpis, findings) = thread::scope(|threads| {
            // Asking an MPI takes about as long as starting a GPU.
            let mpis = thread::Builder::new().spawn_scoped(threads, || mpis::survey(&prober));
            let host = Kind::all().filter(|kind| !kind.is_gpu());
            Pair::new(&prober, None).try_kinds(host, &mut report);
            gpu::examine(&prober, self.simulate, &mut report);
            match mpis {
                Ok(thread) => thread.join().unwrap_or_else(|it| std::panic::resume_unwind(it)),
                Err(_) => mpis::survey(&prober),
            }
        });
        report.mpis = mpis;
        report.note_all(findings);
        mpis::find_plugins(&mut report);
        report.conclude();
        report
    }
}
