//! What a launch command says about the ranks' environment.
//!
//! Each launcher has its own options, so where the program's arguments begin is not known. Only
//! words that are unlikely to mean anything else are looked for.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::{env, fmt};

use anyhow::{Result, bail};

/// The start of each name that an MPI's own launcher goes by, as in `mpiexec.hydra`.
const LAUNCHERS: [&str; 3] = ["mpirun", "mpiexec", "orterun"];
const MCA_OPTIONS: [&str; 4] = ["mca", "gmca", "omca", "gomca"];
const HYDRA_OPTIONS: [&str; 2] = ["genv", "env"];
const HYDRA_FILTERS: [&str; 4] = ["genvnone", "envnone", "genvlist", "envlist"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CommandLine {
    words: Vec<OsString>,
}

/// Where a value stands: in which word, and from which byte on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    word: usize,
    start: usize,
}

impl CommandLine {
    pub fn new(words: Vec<OsString>) -> Self {
        Self { words }
    }

    pub fn words(&self) -> &[OsString] {
        &self.words
    }

    /// The word that names an MPI's own launcher. It may follow a wrapper such as `timeout`.
    pub fn launcher(&self) -> Option<&OsStr> {
        self.launcher_index().map(|index| &*self.words[index])
    }

    /// Each value that the command gives to a variable.
    pub fn values_of(&self, name: &str) -> Vec<(Place, String)> {
        let parameter = name.strip_prefix("OMPI_MCA_");
        let value_at = |word: usize| {
            let text = self.text(word)?;
            if let Some(value) = text.strip_prefix(name).and_then(|it| it.strip_prefix('=')) {
                return Some((Place { word, start: name.len() + 1 }, value.to_owned()));
            }
            let option = self.option(word.checked_sub(2)?)?;
            let key = self.text(word - 1)?;
            let named = (MCA_OPTIONS.contains(&option) && Some(key) == parameter)
                || (HYDRA_OPTIONS.contains(&option) && key == name);
            named.then(|| (Place { word, start: 0 }, text.to_owned()))
        };
        (0..self.words.len()).filter_map(value_at).collect()
    }

    pub fn replace(&mut self, place: Place, value: &str) {
        let kept = &self.text(place.word).unwrap_or_default()[..place.start];
        self.words[place.word] = format!("{kept}{value}").into();
    }

    /// Gives options to each of the launcher's programs, which are separated by `:`.
    pub fn add_options(&mut self, options: &[&str]) {
        let Some(launcher) = self.launcher_index() else { return };
        for index in (launcher..self.words.len()).rev() {
            if index == launcher || self.words[index] == ":" {
                self.words.splice(index + 1..index + 1, options.iter().map(OsString::from));
            }
        }
    }

    /// Fails if the launcher is told to keep the environment from the ranks.
    pub fn check_that_settings_pass(&self) -> Result<()> {
        let all = 0..self.words.len();
        let filter = all.filter_map(|it| self.option(it)).find(|it| HYDRA_FILTERS.contains(it));
        let what = match (filter, self.slurm_export()) {
            (Some(option), _) if self.launcher().is_some() => format!("-{option}"),
            (_, Some((source, list))) if !list.split(',').any(is_all) => format!("{source}={list}"),
            _ => return Ok(()),
        };
        bail!(
            "{what} keeps nearwire's settings from the ranks; let the whole environment pass, or \
             pass the variables that `nearwire mpi --print` shows by hand"
        )
    }

    /// What tells `srun` which variables to pass, and its value.
    fn slurm_export(&self) -> Option<(&'static str, String)> {
        let srun = self.words.iter().position(|word| file_name(word) == "srun")?;
        let option = (srun..self.words.len()).find_map(|index| match self.text(index)? {
            "--export" => self.text(index + 1),
            word => word.strip_prefix("--export="),
        });
        let variable = |name| Some((name, env::var(name).ok()?));
        option
            .map(|list| ("--export", list.to_owned()))
            .or_else(|| variable("SRUN_EXPORT_ENV"))
            .or_else(|| variable("SLURM_EXPORT_ENV"))
    }

    fn launcher_index(&self) -> Option<usize> {
        self.words.iter().position(|word| {
            LAUNCHERS.iter().any(|name| file_name(word).starts_with(name))
                && super::programs::find(word).is_some()
        })
    }

    fn text(&self, word: usize) -> Option<&str> {
        self.words.get(word)?.to_str()
    }

    /// An option's name. Launchers take one dash or two.
    fn option(&self, word: usize) -> Option<&str> {
        self.text(word)?.strip_prefix('-').map(|name| name.strip_prefix('-').unwrap_or(name))
    }
}

impl fmt::Display for CommandLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words: Vec<_> = self.words.iter().map(|it| quote(&it.to_string_lossy())).collect();
        f.write_str(&words.join(" "))
    }
}

/// Makes one word of `text` for a POSIX shell.
pub fn quote(text: &str) -> String {
    let plain = |it: char| it.is_ascii_alphanumeric() || "_-+.,/:".contains(it);
    match !text.is_empty() && text.chars().all(plain) {
        true => text.to_owned(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}

fn file_name(word: &OsStr) -> &str {
    Path::new(word).file_name().and_then(OsStr::to_str).unwrap_or_default()
}

fn is_all(entry: &str) -> bool {
    entry.eq_ignore_ascii_case("all")
}
