//! Starts one rank.

#![allow(unsafe_code, reason = "a rank is set up between fork and exec")]

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use rustix::process::{
    Resource, Rlimit, Signal, getpid, getppid, set_parent_process_death_signal, setrlimit,
};
use rustix::rand::{GetRandomFlags, getrandom};
use rustix::thread::{CpuSet, sched_setaffinity};

use super::{Job, cores, descriptors, terminal};

/// What the ranks of one launch have in common.
pub struct Starter<'a> {
    job: &'a Job,
    name: String,
    cores: Vec<Vec<usize>>,
    open_files: Rlimit,
}

impl<'a> Starter<'a> {
    pub fn new(job: &'a Job) -> Result<Self> {
        let mut random = [0; 8];
        getrandom(&mut random, GetRandomFlags::empty()).context("cannot draw a job name")?;
        Ok(Self {
            job,
            // By this prefix the library tells our variables from those that are set by hand.
            name: format!("nearwire-run-{:016x}", u64::from_ne_bytes(random)),
            cores: if job.no_bind {
                Vec::new()
            } else {
                cores::choose(job.ranks as usize, job.one_cpu)
            },
            open_files: descriptors::make_room(job.ranks)?,
        })
    }

    /// Starts `rank` with its output led to us. The rank is killed when the calling thread ends.
    pub fn start(&self, rank: u32) -> io::Result<Child> {
        let (program, arguments) = self.job.command.split_first().ok_or(io::ErrorKind::NotFound)?;
        let (our_end, their_end) = terminal::open_for(rank).unzip();
        let mut command = Command::new(program);
        command
            .args(arguments)
            .env("NEARWIRE_JOB", &self.name)
            .env("NEARWIRE_RANK", rank.to_string())
            .env("NEARWIRE_SIZE", self.job.ranks.to_string())
            .stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() })
            .stdout(their_end.map_or_else(Stdio::piped, Stdio::from))
            .stderr(Stdio::piped());
        // Python holds back what it prints to a pipe, and loses that when the job is ended.
        if std::env::var_os("PYTHONUNBUFFERED").is_none() {
            command.env("PYTHONUNBUFFERED", "1");
        }

        let share = self.cores.get(rank as usize).map(|cpus| {
            let mut set = CpuSet::new();
            cpus.iter().for_each(|&cpu| set.set(cpu));
            set
        });
        let (supervisor, open_files) = (getpid(), self.open_files);
        let prepare = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            if getppid() != Some(supervisor) {
                return Err(rustix::io::Errno::SRCH.into());
            }
            if let Some(share) = &share {
                // An unbound rank is only slower.
                let _ = sched_setaffinity(None, share);
            }
            Ok(setrlimit(Resource::Nofile, open_files)?)
        };
        // SAFETY: `prepare` makes only plain system calls; it neither allocates nor locks.
        unsafe { command.pre_exec(prepare) };
        let mut child = command.spawn()?;
        child.stdout = child.stdout.or(our_end.map(Into::into));
        Ok(child)
    }
}
