//! Counts a Flux job's tasks on this machine, which no variable does.

use std::process::{Command, Stdio};

use super::unreadable;
use super::vars::Vars;
use crate::Error;

pub(super) fn local_size(vars: Vars<'_>) -> Result<usize, Error> {
    if vars.number("FLUX_JOB_NNODES")? == 1 {
        return vars.number("FLUX_JOB_SIZE");
    }
    // Dividing would be a guess, since nodes need not have equal shares.
    let job = vars.text("FLUX_JOB_ID")?;
    let node = ask_taskmap(&format!("--nodeid={}", vars.number("FLUX_TASK_RANK")?), &job)?;
    ask_taskmap(&format!("--ntasks={node}"), &job)
}

fn ask_taskmap(question: &str, job: &str) -> Result<usize, Error> {
    let mut command = Command::new("flux");
    command.args(["job", "taskmap", question, "--", job]).stdin(Stdio::null());
    let answer = command.output().map_err(|error| error.to_string()).and_then(|output| {
        let [out, err] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
        let number = out.trim().parse().ok().filter(|_| output.status.success());
        number.ok_or_else(|| format!("it said {:?}", (out + err).trim()))
    });
    answer.map_err(|why| {
        unreadable(&format!(
            "this Flux job spans machines, and `flux job taskmap` did not count its tasks on this \
             one: {why}"
        ))
    })
}
