//! `nearwire run`.

use std::process::ExitCode;

use crate::launch::{Job, Stdout};

/// Runs the job with its output passed on, and takes its status as ours.
pub fn main(job: &Job) -> anyhow::Result<ExitCode> {
    Ok(job.run(Stdout::PassOn)?.status.into())
}
