//! The `nearwire` command.

mod bench;
mod demo;
mod doctor;
mod launch;
mod memory;
mod mpi;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Moves any host or GPU buffer between processes on one Linux machine.
#[derive(Debug, Parser)]
#[command(name = "nearwire", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Start N ranks of a command on this machine
    Run(launch::Job),
    /// Run an MPI job over nearwire
    Mpi(mpi::Mpi),
    /// Try each rung for each kind of buffer, and say what does not work, why, and the cure
    Doctor(doctor::Doctor),
    /// Exchange checked messages of every kind of buffer, and show how each travelled
    Demo(demo::Demo),
    /// Time one kind of buffer in one pattern of traffic
    Bench(bench::Bench),
    #[command(name = launch::SUPERVISE, hide = true)]
    Supervise(launch::Supervise),
    #[command(name = doctor::PROBE, hide = true)]
    Probe,
}

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Run(job) => job.run().map(ExitCode::from),
        Command::Mpi(mpi) => mpi.main(),
        Command::Doctor(doctor) => doctor.main(),
        Command::Demo(demo) => demo.main(),
        Command::Bench(bench) => bench.main(),
        Command::Supervise(arguments) => launch::supervise(&arguments),
        Command::Probe => doctor::serve(),
    };
    result.unwrap_or_else(|error| {
        eprintln!("nearwire: {error:#}");
        ExitCode::FAILURE
    })
}
