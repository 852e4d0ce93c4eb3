//! What the doctor has found. These names are those of `--json`, so they may only be added to.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::Display;

use serde::{Deserialize, Serialize};

use super::system::System;

#[derive(Debug, Serialize)]
pub struct Report {
    pub version: &'static str,
    /// `ok`, `warning` or `error`.
    verdict: &'static str,
    pub system: System,
    pub settings: BTreeMap<String, String>,
    pub gpu: Option<Gpu>,
    pub trials: Vec<Trial>,
    pub mpis: Vec<Mpi>,
    pub plugins: Vec<Plugin>,
    pub findings: Vec<Finding>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gpu {
    pub name: String,
    pub driver: String,
    pub count: u32,
    pub simulated: bool,
}

/// One rung, tried with one kind of buffer at both ends.
#[derive(Debug, Serialize)]
pub struct Trial {
    #[serde(flatten)]
    pub subject: Subject,
    pub bytes: usize,
    pub simulated: bool,
    pub outcome: Outcome,
    pub carried_by: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subject {
    pub kind: String,
    pub rung: String,
}

/// From the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Ok,
    /// A higher rung, which cannot be switched off alone, took the message.
    Unneeded,
    Unexportable,
    Off,
    Refused,
    Untried,
    Failed,
    Hung,
    Crashed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mpi {
    pub name: String,
    pub version: Option<String>,
    pub launcher: String,
    pub library: Option<String>,
    pub route: Option<String>,
    /// Whether the MPI layer has passed its trial with it, if it had one.
    pub layer: Option<bool>,
}

#[derive(Debug, Serialize)]
pub struct Plugin {
    pub route: &'static str,
    pub path: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    /// Worth knowing, on a machine that is set up well.
    Note,
    /// Messages arrive, but not as well as they could.
    Warning,
    /// A program would fail.
    Error,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub id: String,
    pub level: Level,
    /// The trials that it explains.
    pub affects: Vec<Subject>,
    pub cause: String,
    pub call: Option<String>,
    pub code: Option<u32>,
    /// Only where the cause is known.
    pub cure: Option<String>,
}

impl Finding {
    pub fn new(level: Level, id: &str, cause: impl Display) -> Self {
        let (id, cause) = (id.to_owned(), cause.to_string());
        Self { id, level, affects: Vec::new(), cause, call: None, code: None, cure: None }
    }

    /// With the call and the code that the library or a driver gave, if `error` is from one.
    pub fn of_error(level: Level, id: &str, error: &anyhow::Error) -> Self {
        let library = error.downcast_ref::<nearwire::Error>().map(|it| (it.call(), it.code()));
        let driver = error.downcast_ref::<nearwire_ipc::Error>().map(|it| (it.call(), it.code()));
        let (call, code) = library.or(driver).unwrap_or_default();
        Self::new(level, id, format!("{error:#}")).with_call(call, code)
    }

    pub fn with_call(self, call: Option<&str>, code: Option<u32>) -> Self {
        Self { call: call.map(str::to_owned), code, ..self }
    }

    pub fn cured_by(self, cure: impl Display) -> Self {
        Self { cure: Some(cure.to_string()), ..self }
    }

    /// Says what was being done.
    pub fn during(self, what: impl Display) -> Self {
        Self { cause: format!("{what}: {}", self.cause), ..self }
    }

    /// Adds what has turned out to lie behind the cause.
    pub fn because(self, id: &str, reason: impl Display) -> Self {
        Self { id: id.to_owned(), cause: format!("{}; {reason}", self.cause), ..self }
    }
}

impl Report {
    pub fn new(system: System, settings: BTreeMap<String, String>) -> Self {
        let (gpu, trials, mpis, plugins, findings) = Default::default();
        let version = env!("CARGO_PKG_VERSION");
        Self { version, verdict: "ok", system, settings, gpu, trials, mpis, plugins, findings }
    }

    /// Each cause is listed once, with all the trials that met it.
    pub fn note(&mut self, finding: Finding) {
        let same = |it: &&mut Finding| (&it.id, &it.cause) == (&finding.id, &finding.cause);
        let Some(known) = self.findings.iter_mut().find(same) else {
            return self.findings.push(finding);
        };
        for subject in finding.affects {
            if !known.affects.contains(&subject) {
                known.affects.push(subject);
            }
        }
    }

    pub fn note_all(&mut self, findings: impl IntoIterator<Item = Finding>) {
        findings.into_iter().for_each(|finding| self.note(finding));
    }

    pub fn worst(&self) -> Option<Level> {
        self.findings.iter().map(|finding| finding.level).max()
    }

    pub fn conclude(&mut self) {
        self.findings.sort_by_key(|finding| Reverse(finding.level));
        self.verdict = match self.worst() {
            Some(Level::Error) => "error",
            Some(Level::Warning) => "warning",
            Some(Level::Note) | None => "ok",
        };
    }
}
