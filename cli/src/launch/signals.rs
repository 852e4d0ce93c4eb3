//! Passes the launcher's signals on to every process of the job.

#![allow(unsafe_code, reason = "libc calls that have no safe wrapper")]

use std::io;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use libc::{SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2, c_int};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::iterator::exfiltrator::WithRawSiginfo;
use signal_hook::iterator::{Handle, SignalsInfo};

use super::descendants;

/// The signals that ask a job to end. Under `nohup`, SIGHUP is not one: it stays ignored.
pub fn ending() -> Vec<c_int> {
    let mut signals = vec![SIGINT, SIGTERM, SIGQUIT];
    if !is_ignored(SIGHUP) {
        signals.push(SIGHUP);
    }
    signals
}

fn is_ignored(signal: c_int) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with a null new action the call only writes `action`, and all zeros
    // are a valid `sigaction` if it does not.
    let action = unsafe {
        libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr());
        action.assume_init()
    };
    action.sa_sigaction == libc::SIG_IGN
}

/// Catches the launcher's signals for as long as it lives.
pub struct Relay {
    caught: SignalsInfo<WithRawSiginfo>,
    between_jobs: &'static AtomicBool,
}

impl Relay {
    pub fn new() -> io::Result<Self> {
        // A handler cannot be removed again, so between jobs it acts as the default would.
        static BETWEEN_JOBS: OnceLock<Arc<AtomicBool>> = OnceLock::new();
        let mut signals = ending();
        // SIGCHLD is caught because children cannot be waited for if it came to us ignored.
        signals.extend([SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT, SIGCHLD]);
        let first = BETWEEN_JOBS.get().is_none();
        let between_jobs = BETWEEN_JOBS.get_or_init(|| Arc::new(AtomicBool::new(true)));
        if first {
            for &signal in &signals {
                signal_hook::flag::register_conditional_default(signal, between_jobs.clone())?;
            }
        }
        let caught = SignalsInfo::new(signals)?;
        between_jobs.store(false, Ordering::SeqCst);
        Ok(Self { caught, between_jobs })
    }

    /// Closing this ends [`Self::pass_on`].
    pub fn handle(&self) -> Handle {
        self.caught.handle()
    }

    /// Sends each signal to the supervisor and to everything below it.
    pub fn pass_on(&mut self, supervisor: Pid) {
        let send = |signal| {
            let _ = kill_process(supervisor, signal);
            descendants::signal(supervisor, signal);
        };
        for info in &mut self.caught {
            let from_terminal = info.si_code == libc::SI_KERNEL;
            match info.si_signo {
                SIGCHLD => {}
                // The terminal has sent these to the ranks too, and a second one often means "abort".
                SIGINT | SIGQUIT if from_terminal => {}
                // With no shell to continue it, the kernel does not stop the ranks either.
                SIGTSTP if from_terminal && leads_session() => {}
                SIGTSTP => {
                    if !from_terminal {
                        send(Signal::STOP);
                    }
                    let _ = signal_hook::low_level::raise(libc::SIGSTOP);
                }
                other => Signal::from_named_raw(other).into_iter().for_each(send),
            }
        }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.between_jobs.store(true, Ordering::SeqCst);
    }
}

fn leads_session() -> bool {
    // SAFETY: neither call touches memory.
    unsafe { libc::getsid(0) == libc::getpgrp() }
}
