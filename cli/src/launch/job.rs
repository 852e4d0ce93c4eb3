//! What to start, and the launcher's side of running it.

use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::thread;

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, getpid, set_child_subreaper};

use super::signals::Relay;
use super::{SUPERVISE, descendants};

/// The most ranks that a job may have.
pub const MAX_RANKS: u32 = nearwire::MAX_RANKS as u32;

/// A command and how many ranks of it to start.
#[derive(Clone, Debug, clap::Args)]
pub struct Job {
    /// How many ranks to start (1 to 4096)
    #[arg(short = 'n', long, value_name = "N", value_parser = parse_ranks, allow_negative_numbers = true)]
    pub ranks: u32,
    /// Let the other ranks run on when one fails
    #[arg(long)]
    pub keep_going: bool,
    /// Do not bind each rank to its share of the cores
    #[arg(long)]
    pub no_bind: bool,
    /// Bind each rank to one CPU, as for timing
    #[arg(long, conflicts_with = "no_bind")]
    pub one_cpu: bool,
    /// The program and its arguments, passed as they are, with no shell
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

impl Job {
    /// Ranks that run this very command line, with `--as-rank` after its subcommand.
    pub fn of_this_command(ranks: u32) -> Result<Self> {
        let mut command: Vec<_> = std::env::args_os().collect();
        command[0] = std::env::current_exe().context("cannot find this program's file")?.into();
        command.insert(2, "--as-rank".into());
        Ok(Self { ranks, keep_going: false, no_bind: false, one_cpu: true, command })
    }

    /// Runs the job, and returns when none of its processes is left: zero, or the first failure as
    /// a shell would give it, whose reason is already on standard error.
    ///
    /// Meanwhile this process's signals go to the ranks, so run one job at a time.
    pub fn run(&self) -> Result<u8> {
        descendants::check_visible()?;
        set_child_subreaper(Some(getpid())).context("cannot adopt orphaned processes")?;
        let mut relay = Relay::new().context("cannot catch signals")?;
        let mut supervisor = self.supervisor().spawn().context("cannot start the supervisor")?;

        let pid = Pid::from_child(&supervisor);
        let handle = relay.handle();
        let status = thread::scope(|scope| {
            scope.spawn(|| relay.pass_on(pid));
            let ended = supervisor.wait();
            handle.close();
            ended
        })
        .context("cannot wait for the supervisor")?;

        if let Some(signal) = status.signal() {
            descendants::kill_all();
            bail!("the supervisor was killed by signal {signal}, so all ranks were ended");
        }
        Ok(shell_status(status))
    }

    fn supervisor(&self) -> Command {
        // This name still works after the file has been replaced by a new build.
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("nearwire")
            .arg(SUPERVISE)
            .arg(format!("--launcher={}", std::process::id()))
            .arg(format!("--ranks={}", self.ranks))
            .args(self.keep_going.then_some("--keep-going"))
            .args(self.no_bind.then_some("--no-bind"))
            .args(self.one_cpu.then_some("--one-cpu"))
            .arg("--")
            .args(&self.command);
        command
    }
}

/// The exit code, or 128 plus the signal.
pub(super) fn shell_status(status: ExitStatus) -> u8 {
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    code.and_then(|code| u8::try_from(code).ok()).unwrap_or(1)
}

/// Reads a number of ranks.
pub fn parse_ranks(text: &str) -> Result<u32, String> {
    text.parse()
        .ok()
        .filter(|ranks| (1..=MAX_RANKS).contains(ranks))
        .ok_or_else(|| format!("a job has 1 to {MAX_RANKS} ranks"))
}
