//! A probe's own end: it reads errands from its input, and prints an answer to each.

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::mpsc;
use std::thread;

use anyhow::Result;
use rustix::process::{Resource, Rlimit, Signal, getpid, kill_process_group, setrlimit};
use serde::{Deserialize, Serialize};

use super::report::Finding;
use super::trial::{Order, Rank};
use super::{gpu, layer, mpis, settings};

/// The subcommand that a probe is started with.
pub const PROBE: &str = "internal-probe";
/// Starts the line of an answer. Drivers may print lines of their own.
pub const ANSWER: &str = "answer: ";

#[derive(Debug, Serialize, Deserialize)]
pub enum Errand {
    OpenEndpoint,
    StartGpu { simulated: bool },
    Try(Order),
    IdentifyMpi(OsString),
    ChooseRoute(OsString),
    TryLayer(String),
}

/// Is a probe, until the doctor ends it or goes away.
pub fn serve() -> Result<ExitCode> {
    // A crash is reported, and should leave no file.
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    let (sender, lines) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        io::stdin().lines().map_while(Result::ok).for_each(|line| _ = sender.send(line));
        // The doctor has gone, and the main thread may be stuck. The doctor made this process the
        // leader of a group; if anybody else started it, there is no group of this number.
        let _ = kill_process_group(getpid(), Signal::KILL);
    })?;
    let mut rank = Rank::default();
    for line in lines {
        match serde_json::from_str(&line)? {
            Errand::OpenEndpoint => answer(settings::open_endpoint()),
            Errand::StartGpu { simulated } => answer(gpu::start(simulated, &mut rank)),
            Errand::Try(order) => answer(rank.try_rung(&order)),
            Errand::IdentifyMpi(launcher) => answer(mpis::identify(launcher.as_ref())),
            Errand::ChooseRoute(launcher) => answer(mpis::choose_route(launcher)),
            Errand::TryLayer(library) => answer(layer::try_with(&library)),
        }?;
    }
    Ok(ExitCode::SUCCESS)
}

fn answer(result: Result<impl Serialize, Finding>) -> Result<()> {
    let line = format!("\n{ANSWER}{}\n", serde_json::to_string(&result)?);
    Ok(io::stdout().write_all(line.as_bytes())?)
}
