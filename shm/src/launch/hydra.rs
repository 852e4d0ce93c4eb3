//! Names a launch of Hydra, the `mpiexec` of MPICH and Intel MPI, which does so in no variable.
//!
//! Its proxy would tell the name over `PMI_FD`, but that socket is the MPI's, and a process that
//! has spoken on it must finalize or have its job killed.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use super::vars::Vars;
use crate::Error;
use crate::linux::Process;

pub(super) const PROXIES: &[&str] = &["hydra_pmi_proxy", "pmi_proxy"];

pub(super) fn name(vars: Vars<'_>) -> Result<Vec<String>, Error> {
    let lineage: Vec<_> = Process::lineage().collect();
    let below_proxy = lineage.windows(2).find(|pair| PROXIES.contains(&pair[1].command.as_str()));
    let is_spawned = vars.get("PMI_SPAWNED").is_some_and(|it| it != "0");
    // Proxies in two containers can agree in pid and age, but each is told a port of its own.
    let of = |proxy: &Process| format!("{}-{:x}", proxy.identity(), proxy.arguments_digest());
    let found = match below_proxy {
        Some([rank, proxy]) if is_spawned => {
            Some(format!("{}/{}", of(proxy), first_of_spawn(rank, proxy, vars)?))
        }
        Some([_, proxy]) => Some(of(proxy)),
        // A PID namespace hides the proxy. With `-pmi-port`, each launch and spawn has its own.
        _ if vars.has("PMI_PORT") && !vars.has("PMI_FD") => vars.get("PMI_PORT"),
        _ => control_socket(vars).filter(|_| !is_spawned),
    };
    // One that `nearwire run` gave is shared by every launch inside that job.
    let given = || vars.get("NEARWIRE_JOB").filter(|_| !vars.has("NEARWIRE_RANK") && !is_spawned);
    let name = found.or_else(given).ok_or_else(|| {
        Error::Invalid(format!(
            "MPI_LOCALRANKID is set, but /proc does not show the hydra_pmi_proxy that started this \
             process, so its job cannot be told from others; share the launcher's PID namespace, \
             or give the ranks {}a NEARWIRE_JOB that no other job has",
            if is_spawned || vars.has("NEARWIRE_RANK") {
                "NEARWIRE_RANK, NEARWIRE_SIZE and "
            } else {
                ""
            }
        ))
    })?;
    Ok(vec!["hydra".to_owned(), name])
}

/// One proxy starts the ranks of every `MPI_Comm_spawn`, each spawn's in a row, so the first of
/// them names it. A rank whose siblings have gone counts back into an earlier spawn, but to the
/// first of that only if it is a smaller one.
fn first_of_spawn(rank: &Process, proxy: &Process, vars: Vars<'_>) -> Result<String, Error> {
    let (before, size) = vars.numbers("MPI_LOCALRANKID", "MPI_LOCALNRANKS")?;
    let siblings = proxy.children().map_err(|e| Error::system("list the ranks of a spawn", e))?;
    let first = (siblings.iter().position(|pid| *pid == rank.pid))
        .and_then(|own| Process::read(siblings[own.checked_sub(before)?]))
        .ok_or_else(|| Error::Refused("a rank of this spawn has exited without joining".into()))?;
    Ok(format!("{}/{size}", first.identity()))
}

/// On the machine of `mpiexec`, the ranks inherit the socket between it and their proxy.
fn control_socket(vars: Vars<'_>) -> Option<String> {
    let file =
        fs::metadata(format!("/proc/self/fd/{}", vars.number("HYDI_CONTROL_FD").ok()?)).ok()?;
    file.file_type().is_socket().then(|| format!("socket-{}", file.ino()))
}
