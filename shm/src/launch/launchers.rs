//! How each launcher says where a process stands among those on the same machine.

use std::path::{Path, PathBuf};

use super::vars::Vars;
use super::{flux, hydra};
use crate::Error;

pub(super) struct Launcher {
    /// The variable with the local rank.
    pub rank: &'static str,
    /// The variable that must be set beside it.
    pub beside: &'static str,
    /// The kernel's names for the processes that start its ranks.
    pub starters: &'static [&'static str],
    /// The local rank, and the number of ranks on this machine.
    pub place: fn(Vars<'_>) -> Result<(usize, usize), Error>,
    /// The parts of a name that only this launch has.
    pub name: fn(Vars<'_>) -> Result<Vec<String>, Error>,
}

/// Where the ancestors do not show which is the innermost, the first is taken.
pub(super) static LAUNCHERS: [Launcher; 7] = [
    Launcher {
        rank: "NEARWIRE_RANK",
        beside: "NEARWIRE_SIZE",
        starters: &["nw-supervisor"],
        place: |vars| vars.numbers("NEARWIRE_RANK", "NEARWIRE_SIZE"),
        name: |vars| Ok(vec![vars.text("NEARWIRE_JOB")?]),
    },
    Launcher {
        rank: "LOCAL_RANK",
        beside: "LOCAL_WORLD_SIZE",
        starters: &["pt_elastic", "torchrun"],
        place: torchrun_place,
        name: torchrun_name,
    },
    Launcher {
        rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        beside: "OMPI_COMM_WORLD_LOCAL_SIZE",
        starters: &["mpirun", "mpirun.openmpi", "mpiexec", "orted", "prterun", "prte", "prted"],
        place: |vars| vars.numbers("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
        // The first two come from a pid, which launchers in two containers can share.
        name: |vars| {
            Ok(vars.all(&[
                "PMIX_NAMESPACE",
                "PMIX_SERVER_TMPDIR",
                "PMIX_SERVER_URI2",
                "OMPI_MCA_orte_precondition_transports",
            ]))
        },
    },
    Launcher {
        rank: "PALS_LOCAL_RANKID",
        beside: "PALS_LOCAL_SIZE",
        starters: &["palsd"],
        place: |vars| vars.numbers("PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
        name: |vars| Ok([vec![vars.text("PALS_APID")?], vars.all(&["PALS_NODEID"])].concat()),
    },
    Launcher {
        rank: "MPI_LOCALRANKID",
        beside: "MPI_LOCALNRANKS",
        starters: hydra::PROXIES,
        place: |vars| vars.numbers("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
        name: hydra::name,
    },
    Launcher {
        rank: "FLUX_TASK_LOCAL_ID",
        beside: "FLUX_JOB_ID",
        starters: &["flux-shell"],
        place: |vars| Ok((vars.number("FLUX_TASK_LOCAL_ID")?, flux::local_size(vars)?)),
        // An id is unique only within its instance of Flux, and instances nest.
        name: |vars| Ok(vars.all(&["FLUX_JOB_ID", "FLUX_URI", "FLUX_JOB_TMPDIR"])),
    },
    Launcher {
        rank: "SLURM_LOCALID",
        beside: "SLURM_STEP_ID",
        starters: &["slurmstepd"],
        // The tasks of this node. In a heterogeneous step `SLURM_STEP_TASKS_PER_NODE` is in the
        // order of host names, which `SLURM_NODEID` does not follow.
        place: |vars| {
            Ok((vars.number("SLURM_LOCALID")?, vars.text("SLURM_GTIDS")?.split(',').count()))
        },
        // One machine can be several nodes, and each counts its ranks from 0.
        name: |vars| {
            Ok(vars.all(&["SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_NODEID"]))
        },
    },
];

impl Launcher {
    /// Half of our own pair is a mistake to report, whatever else is set.
    pub fn is_present(&self, vars: Vars<'_>) -> bool {
        let (rank, beside) = (vars.has(self.rank), vars.has(self.beside));
        if self.is_ours() { rank || beside } else { rank && beside }
    }

    /// Whether these are our own variables, and not from `nearwire run`.
    pub fn is_set_by_hand(&self, vars: Vars<'_>) -> bool {
        self.is_ours()
            && !vars.get("NEARWIRE_JOB").is_some_and(|it| it.starts_with("nearwire-run-"))
    }

    pub fn imitates_torchrun(&self, vars: Vars<'_>) -> bool {
        self.rank == "LOCAL_RANK" && !vars.has("TORCHELASTIC_RUN_ID")
    }

    fn is_ours(&self) -> bool {
        self.rank == "NEARWIRE_RANK"
    }
}

/// `RANDOM/attempt_N/LOCAL_RANK`, unless torchrun's logs go to `/dev/null`.
fn torchrun_folder(vars: Vars<'_>) -> Option<PathBuf> {
    Path::new(&vars.get("TORCHELASTIC_ERROR_FILE")?).parent().map(Path::to_owned)
}

fn torchrun_place(vars: Vars<'_>) -> Result<(usize, usize), Error> {
    let (rank, size) = vars.numbers("LOCAL_RANK", "LOCAL_WORLD_SIZE")?;
    // `--virtual-local-rank` gives every rank 0, and leaves no mark.
    if rank != 0 || !vars.has("TORCHELASTIC_RUN_ID") {
        return Ok((rank, size));
    }
    let by_folder = || torchrun_folder(vars)?.file_name()?.to_str()?.parse().ok();
    let on_first_node =
        || vars.number("RANK").ok().filter(|_| vars.number("GROUP_RANK").ok() == Some(0));
    Ok((by_folder().or_else(on_first_node).unwrap_or(0), size))
}

fn torchrun_name(vars: Vars<'_>) -> Result<Vec<String>, Error> {
    // By default these are the same in every launch.
    let mut name = vars.all(&[
        "TORCHELASTIC_RUN_ID",
        "TORCHELASTIC_RESTART_COUNT",
        "MASTER_ADDR",
        "MASTER_PORT",
        "GROUP_RANK",
    ]);
    let folder = torchrun_folder(vars);
    name.extend(folder.as_deref().and_then(Path::parent).map(|it| it.display().to_string()));
    Ok(name)
}
