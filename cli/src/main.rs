//! The `nearwire` command.

mod launch;
mod run;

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
    #[command(name = launch::SUPERVISE, hide = true)]
    Supervise(launch::Supervise),
}

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Run(job) => run::main(&job),
        Command::Supervise(arguments) => launch::supervise(&arguments),
    };
    result.unwrap_or_else(|error| {
        eprintln!("nearwire: {error:#}");
        ExitCode::FAILURE
    })
}
