//! `nearwire doctor`, run as a user would on machines that are broken in one way each.

mod gpus;
mod host;
#[allow(dead_code, reason = "other tests use the rest")]
#[path = "../support/mod.rs"]
mod support;

use std::process::Command;

use serde_json::Value;
use support::{NEARWIRE, Running, command};

/// The doctor, with no MPI in its `PATH` and no variable set.
fn doctor(arguments: &[&str]) -> Command {
    doctor_at(NEARWIRE, arguments)
}

fn doctor_at(program: &str, arguments: &[&str]) -> Command {
    let mut command = command(program);
    command.arg("doctor").args(arguments).env_clear().env("PATH", "/nowhere");
    command
}

/// For the tests that are about the host: it starts no real GPU.
fn simulated() -> Command {
    doctor(&["--simulate"])
}

struct Report {
    status: i32,
    json: Value,
}

impl Report {
    fn of(command: &mut Command) -> Self {
        let ended = Running::start(command.args(["--json", "--strict"])).finish();
        assert_eq!(ended.stderr, "");
        Self { status: ended.status, json: serde_json::from_slice(&ended.stdout).unwrap() }
    }

    fn list(&self, name: &str) -> &[Value] {
        self.json[name].as_array().unwrap()
    }

    /// The outcome, and the rung that carried the message or else "".
    #[track_caller]
    fn trial(&self, kind: &str, rung: &str) -> (&str, &str) {
        let trial = self.list("trials").iter().find(|it| it["kind"] == kind && it["rung"] == rung);
        let trial = trial.unwrap_or_else(|| panic!("no {kind} by {rung} in {:#}", self.json));
        (trial["outcome"].as_str().unwrap(), trial["carried_by"].as_str().unwrap_or(""))
    }

    fn has(&self, id: &str) -> bool {
        self.list("findings").iter().any(|it| it["id"] == id)
    }

    /// The finding with this id whose cause or cure has each of `words`.
    #[track_caller]
    fn finding(&self, id: &str, words: &[&str]) -> &Value {
        let says = |it: &Value, word: &str| {
            ["cause", "cure"]
                .iter()
                .any(|part| it[part].as_str().is_some_and(|it| it.contains(word)))
        };
        let fits = |it: &&Value| it["id"] == id && words.iter().all(|word| says(it, word));
        let found = self.list("findings").iter().find(fits);
        found.unwrap_or_else(|| panic!("no {id} with {words:?} in {:#}", self.json["findings"]))
    }
}
