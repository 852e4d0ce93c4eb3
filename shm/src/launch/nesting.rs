//! Tells which launcher is the innermost.
//!
//! Each passes on the variables of those around it, so the environment cannot say. The ancestors
//! can: going up, the innermost launcher's own process, or the end of its variables, comes first.

use super::launchers::Launcher;
use super::vars::Vars;
use crate::linux::Process;

/// Its index in `present`, unless that is empty.
pub(super) fn innermost(present: &[&Launcher], vars: Vars<'_>) -> Option<usize> {
    if present.len() < 2 {
        return present.first().map(|_| 0);
    }
    Process::lineage().skip(1).find_map(|ancestor| started_by(&ancestor, present, vars)).or(Some(0))
}

/// The launcher whose ranks begin just below `ancestor`.
fn started_by(ancestor: &Process, present: &[&Launcher], vars: Vars<'_>) -> Option<usize> {
    let by_name = present.iter().position(|it| it.starters.contains(&ancestor.command.as_str()));
    // A scheduler's daemon keeps its environment to itself, and has none of its ranks' variables.
    let theirs = ancestor.environment().or_else(|| by_name.map(|_| Default::default()))?;
    let theirs = Vars(&|name| theirs.get(name).cloned());
    let is_new =
        |it: &Launcher| [it.rank, it.beside].iter().any(|it| theirs.get(it) != vars.get(it));
    // Several are new at once below a daemon, which brings the variables of the place where its
    // command was typed, and where a wrapper sets some and then becomes the program.
    (present.iter().position(|it| it.is_set_by_hand(vars) && is_new(it)))
        .or(by_name)
        .or_else(|| present.iter().position(|it| is_new(it)))
}
