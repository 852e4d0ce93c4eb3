//! Runs an unmodified MPI job over nearwire.
//!
//! It recognises the MPI, chooses the plug-in that this MPI can load, merges the settings for it
//! with the user's, and becomes the launcher. Every set of settings leaves the MPI no other way
//! between the ranks of one machine, so a plug-in that does not load ends the job.

mod command_line;
mod layer;
mod mpich;
mod ompi_info;
mod open_mpi;
mod plugins;
mod programs;
mod recognise;
mod settings;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};

use command_line::CommandLine;
pub use plugins::{file as plugin_file, layer as layer_file};
use recognise::Family;
pub use recognise::{Installation, launchers_in_path};
use settings::Settings;

/// The plug-in through which an MPI reaches nearwire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Route {
    /// The Open MPI BTL; the job may span machines
    Btl,
    /// The libfabric provider; one machine only
    Ofi,
}

impl Route {
    /// As `--via` takes it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Btl => "btl",
            Self::Ofi => "ofi",
        }
    }
}

#[derive(Debug, Args)]
pub struct Mpi {
    /// The plug-in to use [default: the BTL for Open MPI, unless only the provider will do]
    #[arg(long, value_name = "ROUTE", ignore_case = true)]
    via: Option<Route>,
    /// The MPI, where the command does not show it
    #[arg(long, value_name = "NAME", ignore_case = true)]
    mpi: Option<Family>,
    /// Leave out the MPI layer, which runs collectives and serves GPU memory
    #[arg(long)]
    no_layer: bool,
    /// Print the settings as shell commands, and run nothing
    #[arg(long)]
    print: bool,
    /// The launcher and its arguments, as in `nearwire mpi -- mpirun -n 4 ./program`
    #[arg(value_name = "CMD", required_unless_present = "print", trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Mpi {
    pub fn main(self) -> Result<ExitCode> {
        if let Some(first) = self.command.first()
            && !programs::exists(first)
        {
            eprintln!("nearwire: cannot start {first:?}: not found");
            return Ok(ExitCode::from(127));
        }
        let line = CommandLine::new(self.command);
        line.check_that_settings_pass()?;
        let mpi = recognise::of_command(&line, self.mpi)?;

        let (_, mut settings) = configure(&mpi, self.via, &line)?;
        if !self.no_layer {
            layer::preload(&mut settings)?;
        } else if self.via.is_none() {
            settings.warnings.append(&mut settings.warnings_without_layer);
        }
        if self.print {
            ensure!(
                settings.line == line,
                "the command's own settings would override the printed ones; give them as \
                 variables, or write: {}",
                settings.line
            );
        } else if mpi.family == Family::OpenMpi && mpi.launcher.is_some() {
            open_mpi::forward(&mut settings)?;
        }
        for warning in &settings.warnings {
            eprintln!("nearwire: {warning}");
        }
        if self.print { print(&settings) } else { Ok(execute(&settings)) }
    }
}

fn configure(
    mpi: &Installation,
    via: Option<Route>,
    line: &CommandLine,
) -> Result<(Route, Settings)> {
    let mut settings = Settings::new(line.clone());
    settings.require("NEARWIRE_REQUIRED", "1")?;
    let route = match mpi.family {
        Family::OpenMpi => open_mpi::configure(mpi, via, &mut settings)?,
        Family::Mpich | Family::Intel => {
            mpich::configure(mpi, via, &mut settings).map(|()| Route::Ofi)?
        }
    };
    Ok((route, settings))
}

/// The route that a job of this launcher would take, and what its user would be warned of.
pub fn rehearse(launcher: OsString) -> Result<(Route, Vec<String>)> {
    let line = CommandLine::new(vec![launcher]);
    let (route, settings) = configure(&recognise::of_command(&line, None)?, None, &line)?;
    Ok((route, settings.warnings))
}

fn print(settings: &Settings) -> Result<ExitCode> {
    let export = |(name, value)| format!("export {name}={}\n", command_line::quote(value));
    let script: String = settings.variables().map(export).collect();
    io::stdout().write_all(script.as_bytes()).context("cannot print the settings")?;
    Ok(ExitCode::SUCCESS)
}

/// Returns only if the launcher could not take this process's place.
fn execute(settings: &Settings) -> ExitCode {
    let words = settings.line.words();
    let error = Command::new(&words[0]).args(&words[1..]).envs(settings.variables()).exec();
    eprintln!("nearwire: cannot start {:?}: {error}", words[0]);
    ExitCode::from(126)
}
