//! The parent of the ranks: starts them, notes the first failure, and ends what is left.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::{self, Pid, Signal, WaitOptions, getpid};
use signal_hook::iterator::Signals;

use super::descendants::{self, KILL_PATIENCE, KILL_ROUND};
use super::job::shell_status;
use super::output::{Output, Report};
use super::rank::Starter;
use super::{Job, signals};

/// The hidden subcommand by which the launcher starts the supervisor.
pub const SUPERVISE: &str = "internal-supervise";

/// Time for the other ranks to notice a failure and print their own errors.
const GRACE: Duration = Duration::from_secs(1);
/// Time between SIGTERM and SIGKILL.
const TERM_GRACE: Duration = Duration::from_secs(2);

/// The arguments of [`SUPERVISE`].
#[derive(Debug, clap::Args)]
pub struct Supervise {
    /// The pid of our parent, whose death ends the job
    #[arg(long)]
    launcher: i32,
    #[command(flatten)]
    job: Job,
}

/// The supervisor's `main`.
pub fn supervise(arguments: &Supervise) -> Result<ExitCode> {
    descendants::check_visible()?;
    let starter = Starter::new(&arguments.job)?;
    let mut supervisor = Supervisor::new(arguments).context("cannot set up the supervisor")?;
    supervisor.start_ranks(&starter);
    // Out of the launcher's process group, we outlive a SIGKILL that is sent to all of it.
    let _ = process::setsid();
    supervisor.wait_for_processes();
    supervisor.wait_for_output();
    Ok(supervisor.failure.unwrap_or(0).into())
}

enum Event {
    Signal,
    Output(Report),
}

struct Supervisor<'a> {
    launcher: i32,
    job: &'a Job,
    events: Receiver<Event>,
    output: Output,
    output_finished: bool,
    /// The last signal that asked the job to end, or zero.
    interrupted: Arc<AtomicUsize>,
    running: HashMap<Pid, u32>,
    failure: Option<u8>,
    /// Once the job is ending: when SIGTERM is due.
    term_at: Option<Instant>,
}

impl<'a> Supervisor<'a> {
    fn new(arguments: &'a Supervise) -> io::Result<Self> {
        let (sender, events) = mpsc::channel();
        let interrupted = Arc::default();
        watch_signals(&interrupted, sender.clone())?;
        // A name without "nearwire", so that killing by that name leaves us to clean up.
        rustix::thread::set_name(c"nw-supervisor")?;
        process::set_child_subreaper(Some(getpid()))?;
        // SIGCONT wakes us even when the job is stopped.
        process::set_parent_process_death_signal(Some(Signal::CONT))?;
        Ok(Self {
            launcher: arguments.launcher,
            job: &arguments.job,
            events,
            output: Output::start(move |report| _ = sender.send(Event::Output(report)))?,
            output_finished: false,
            interrupted,
            running: HashMap::new(),
            failure: None,
            term_at: None,
        })
    }

    fn start_ranks(&mut self, starter: &Starter) {
        for rank in 0..self.job.ranks {
            let child = match starter.start(rank) {
                Ok(child) => child,
                Err(error) => return self.fail_to_start(rank, &error),
            };
            self.running.insert(Pid::from_child(&child), rank);
            let signal = self.interrupted.load(Ordering::SeqCst);
            self.output.add(child);
            if signal != 0 {
                // The newest ranks may have missed that signal, and the job will never be whole.
                self.failure.get_or_insert(128 + signal as u8);
                return self.end_after(Duration::ZERO);
            }
            self.take_events(Duration::ZERO);
            self.reap();
            if self.term_at.is_some() || self.launcher_died() {
                return;
            }
        }
    }

    fn fail_to_start(&mut self, rank: u32, error: &io::Error) {
        let program = self.job.command.first().cloned().unwrap_or_default();
        let is_here =
            !program.as_encoded_bytes().contains(&b'/') && std::path::Path::new(&program).is_file();
        let (status, reason) = match error.kind() {
            ErrorKind::NotFound if is_here => {
                (127, "command not found; write ./ before it".to_owned())
            }
            ErrorKind::NotFound => (127, "command not found".to_owned()),
            _ => (126, error.to_string()),
        };
        self.output.say(&format!("cannot start {program:?} as rank {rank}: {reason}"));
        self.failure.get_or_insert(status);
        self.end_after(Duration::ZERO);
    }

    fn wait_for_processes(&mut self) {
        let mut sent_term = false;
        while self.reap() {
            if self.launcher_died() {
                return descendants::kill_all();
            }
            if self.running.is_empty() {
                self.end_after(GRACE);
            }
            let overdue = self.term_at.and_then(|at| Instant::now().checked_duration_since(at));
            match overdue {
                Some(late) if late > KILL_PATIENCE => {
                    self.output.say("some processes of the job cannot be killed");
                    self.failure.get_or_insert(1);
                    return;
                }
                Some(_) if !sent_term => {
                    sent_term = true;
                    descendants::signal(getpid(), Signal::TERM);
                    descendants::signal(getpid(), Signal::CONT);
                }
                Some(late) if late > TERM_GRACE => descendants::signal(getpid(), Signal::KILL),
                _ => {}
            }
            self.take_events(if self.term_at.is_some() { KILL_ROUND } else { Duration::MAX });
        }
    }

    /// Waits as long as the reader likes, unless the job was told to end.
    fn wait_for_output(&mut self) {
        self.output.finish();
        let start = Instant::now();
        while !self.output_finished && !self.launcher_died() {
            if self.interrupted.load(Ordering::SeqCst) != 0 && start.elapsed() > TERM_GRACE {
                self.failure.get_or_insert(1);
                return;
            }
            self.take_events(GRACE);
        }
    }

    /// Waits up to `timeout` for one event, and handles all that have come.
    fn take_events(&mut self, mut timeout: Duration) {
        while let Ok(event) = self.events.recv_timeout(timeout) {
            timeout = Duration::ZERO;
            match event {
                Event::Signal => {}
                Event::Output(Report::Finished) => self.output_finished = true,
                Event::Output(Report::Failed(error)) => {
                    if error.kind() == ErrorKind::BrokenPipe {
                        self.failure.get_or_insert(128 + libc::SIGPIPE as u8);
                    } else {
                        self.output.say(&format!("cannot write the ranks' output: {error}"));
                        self.failure.get_or_insert(1);
                    }
                    self.end_after(Duration::ZERO);
                }
            }
        }
    }

    /// Collects the children that have exited, and says whether any is left.
    fn reap(&mut self) -> bool {
        loop {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => {
                    if let Some(rank) = self.running.remove(&pid) {
                        self.rank_ended(rank, ExitStatus::from_raw(status.as_raw()));
                    }
                }
                Ok(None) => return true,
                Err(_) => return false,
            }
        }
    }

    fn rank_ended(&mut self, rank: u32, status: ExitStatus) {
        if status.success() || self.term_at.is_some() {
            return;
        }
        self.failure.get_or_insert(shell_status(status));
        self.output.say(&match status.signal() {
            Some(signal) => match signal_hook::low_level::signal_name(signal) {
                Some(name) => format!("rank {rank} was killed by {name}"),
                None => format!("rank {rank} was killed by signal {signal}"),
            },
            None => format!("rank {rank} exited with status {}", shell_status(status)),
        });
        if !self.job.keep_going {
            self.end_after(GRACE);
        }
    }

    fn end_after(&mut self, grace: Duration) {
        self.term_at.get_or_insert(Instant::now() + grace);
    }

    fn launcher_died(&self) -> bool {
        Pid::as_raw(process::getppid()) != self.launcher
    }
}

/// Turns signals into events. The launcher, not the supervisor, passes them on to the ranks.
fn watch_signals(interrupted: &Arc<AtomicUsize>, events: Sender<Event>) -> io::Result<()> {
    let mut caught = signals::ending();
    for &signal in &caught {
        signal_hook::flag::register_usize(signal, interrupted.clone(), signal as usize)?;
    }
    caught.extend([libc::SIGCHLD, libc::SIGCONT, libc::SIGUSR1, libc::SIGUSR2]);
    let mut caught = Signals::new(caught)?;
    thread::Builder::new().spawn(move || {
        for _ in &mut caught {
            let _ = events.send(Event::Signal);
        }
    })?;
    Ok(())
}
