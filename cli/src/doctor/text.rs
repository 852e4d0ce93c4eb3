//! The report, for people.

use std::fmt::{self, Display, Formatter};

use nearwire::Rung;

use super::report::{Finding, Level, Outcome, Report, Subject};

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "nearwire {} on Linux {}", self.version, Plain(&self.system.kernel))?;
        match &self.gpu {
            None => writeln!(f, "GPU: none that can be used")?,
            Some(gpu) if gpu.simulated => {
                writeln!(f, "GPU: simulated, which says nothing of a real one")?
            }
            Some(gpu) => {
                writeln!(f, "GPU: {}, the first of {} ({})", gpu.name, gpu.count, gpu.driver)?
            }
        }
        for (name, value) in &self.settings {
            writeln!(f, "Set: {}={value:?}", Plain(name))?;
        }
        self.write_mpis(f)?;
        writeln!(f)?;
        self.write_table(f)?;
        writeln!(f)?;
        self.findings.iter().try_for_each(|finding| write!(f, "{finding}"))?;
        let verdict = match self.worst() {
            Some(Level::Error) => "Something does not work: see the errors above.",
            Some(Level::Warning) => "Every message arrived intact, but see the warnings above.",
            _ => "Every message arrived intact.",
        };
        writeln!(f, "{}{verdict}", if self.findings.is_empty() { "" } else { "\n" })
    }
}

impl Report {
    fn write_mpis(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if self.mpis.is_empty() {
            writeln!(f, "MPI: none found in PATH")?;
        }
        for mpi in &self.mpis {
            let version = Plain(mpi.version.as_deref().unwrap_or("of unknown version"));
            let route =
                mpi.route.as_ref().map_or("has no route".into(), |it| format!("goes --via {it}"));
            let layer = mpi
                .layer
                .map(|works| if works { ", with the layer" } else { ", without the layer" });
            let route = format!("{route}{}", layer.unwrap_or_default());
            writeln!(f, "MPI: {} {version} ({}) {route}", mpi.name, Plain(&mpi.launcher))?;
        }
        let plugins = self.plugins.iter().map(|plugin| {
            format!("{} {}", plugin.route, plugin.path.as_ref().map_or("missing", |_| "installed"))
        });
        writeln!(f, "MPI plug-ins: {}", plugins.collect::<Vec<_>>().join(", "))
    }

    /// A row for each kind, and a column for each rung that was tried.
    fn write_table(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let was_tried = |rung: &&str| self.trials.iter().any(|it| it.subject.rung == *rung);
        let rungs: Vec<_> = Rung::ALL.iter().map(|rung| rung.name()).filter(was_tried).collect();
        let mut rows =
            vec![["kind"].iter().chain(&rungs).map(|it| (*it).to_owned()).collect::<Vec<_>>()];
        for trials in self.trials.chunk_by(|one, next| one.subject.kind == next.subject.kind) {
            let label = if trials[0].simulated { " (simulated)" } else { "" };
            let cells = rungs.iter().map(|rung| {
                let trial = trials.iter().find(|it| it.subject.rung == *rung);
                trial.map_or("-", |it| word(it.outcome)).to_owned()
            });
            rows.push(
                [format!("{}{label}", trials[0].subject.kind)].into_iter().chain(cells).collect(),
            );
        }
        let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0) + 2;
        rows.iter().try_for_each(|row| {
            let cells = row.iter().enumerate().map(|(at, cell)| format!("{cell:0$}", width(at)));
            writeln!(f, "{}", cells.collect::<String>().trim_end())
        })
    }
}

/// What needs attention is in capitals.
fn word(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Ok => "ok",
        Outcome::Unneeded => "unneeded",
        Outcome::Unexportable => "unexportable",
        Outcome::Untried => "untried",
        Outcome::Off => "OFF",
        Outcome::Refused => "REFUSED",
        Outcome::Failed => "FAILED",
        Outcome::Hung => "HUNG",
        Outcome::Crashed => "CRASHED",
    }
}

impl Display for Finding {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let level = match self.level {
            Level::Note => "note",
            Level::Warning => "warning",
            Level::Error => "error",
        };
        let list = |part: fn(&Subject) -> &str| {
            let mut names = Vec::new();
            for name in self.affects.iter().map(part) {
                if !names.contains(&name) {
                    names.push(name);
                }
            }
            names.join(", ")
        };
        write!(f, "{level}: ")?;
        if !self.affects.is_empty() {
            write!(f, "{} for {}: ", list(|it| &it.rung), list(|it| &it.kind))?;
        }
        writeln!(f, "{}", Plain(&self.cause))?;
        self.cure.iter().try_for_each(|cure| writeln!(f, "  cure: {}", Plain(cure)))
    }
}

/// Text from elsewhere, kept to one line and from steering the terminal.
struct Plain<'a>(&'a str);

impl Display for Plain<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|it| match it.is_control() {
            true => it.escape_default().fmt(f),
            false => it.fmt(f),
        })
    }
}
