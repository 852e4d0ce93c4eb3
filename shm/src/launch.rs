//! Finds this process's place on its machine from what its launcher left in the environment.

use crate::{Error, Job};

/// How one launcher says where a process stands among those on the same machine.
struct Launcher {
    rank: &'static str,
    size: &'static str,
    /// Those that are set make up the job's name.
    name: &'static [&'static str],
}

/// The innermost launcher comes first: `torchrun` is started by `mpirun`, and that by `srun`.
const LAUNCHERS: [Launcher; 5] = [
    Launcher { rank: "NEARWIRE_RANK", size: "NEARWIRE_SIZE", name: &["NEARWIRE_JOB"] },
    Launcher {
        rank: "LOCAL_RANK",
        size: "LOCAL_WORLD_SIZE",
        name: &[
            "TORCHELASTIC_RUN_ID",
            "TORCHELASTIC_RESTART_COUNT",
            "MASTER_ADDR",
            "MASTER_PORT",
            "GROUP_RANK",
        ],
    },
    Launcher {
        rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        size: "OMPI_COMM_WORLD_LOCAL_SIZE",
        name: &["PMIX_NAMESPACE", "PMIX_SERVER_TMPDIR", "OMPI_MCA_orte_precondition_transports"],
    },
    // Hydra, the `mpiexec` of MPICH and Intel MPI, names its launch in no variable.
    Launcher { rank: "MPI_LOCALRANKID", size: "MPI_LOCALNRANKS", name: &[] },
    Launcher { rank: "SLURM_LOCALID", size: SLURM_TASKS, name: &["SLURM_JOB_ID", "SLURM_STEP_ID"] },
];

/// The tasks of every node of the step, as in `4(x2),3`.
const SLURM_TASKS: &str = "SLURM_STEP_TASKS_PER_NODE";

/// Reads the environment of a launched process.
#[derive(Debug)]
pub struct Launch;

impl Launch {
    /// This process's job.
    pub fn from_env() -> Result<Job, Error> {
        let var = |name: &str| Some(std::env::var_os(name)?.to_string_lossy().into_owned());
        Self::from_vars(&var, crate::linux::launcher_identity)
    }

    /// The job that these variables describe. `launcher` names the process that started this
    /// one, for launchers that do not name their launch.
    pub fn from_vars(
        var: &dyn Fn(&str) -> Option<String>,
        launcher: impl FnOnce() -> String,
    ) -> Result<Job, Error> {
        let is_set = |name: &str| var(name).is_some();
        let [own, others @ ..] = &LAUNCHERS;
        let found = (is_set(own.rank) || is_set(own.size)).then_some(own).or_else(|| {
            others.iter().find(|launcher| is_set(launcher.rank) && is_set(launcher.size))
        });
        let Some(found) = found else {
            return Err(Error::Invalid(
                "this process was not started by nearwire run, mpirun, mpiexec, srun or torchrun; \
                 use one of them, set NEARWIRE_JOB, NEARWIRE_RANK and NEARWIRE_SIZE, or call \
                 join_job"
                    .to_owned(),
            ));
        };
        let text = |name: &str| {
            var(name).ok_or_else(|| {
                Error::Invalid(format!(
                    "{name} is not set, and joining needs it beside the launcher's other variables"
                ))
            })
        };
        let bad = |name: &str, value: &str| {
            Error::Invalid(format!("{name}={value:?} is not a count; write a whole number"))
        };
        let number = |name: &str| {
            text(name).and_then(|value| value.trim().parse().map_err(|_| bad(name, &value)))
        };
        let size = if found.size == SLURM_TASKS {
            let tasks = text(SLURM_TASKS)?;
            tasks_on_node(&tasks, number("SLURM_NODEID")?)
                .ok_or_else(|| bad(SLURM_TASKS, &tasks))?
        } else {
            number(found.size)?
        };
        let mut name: Vec<_> = found.name.iter().filter_map(|name| var(name)).collect();
        if name.is_empty() {
            name.push(launcher());
        }
        Job::new(&name.join("/"), number(found.rank)?, size)
    }
}

fn tasks_on_node(list: &str, mut node: usize) -> Option<usize> {
    for item in list.trim().split(',') {
        let (tasks, nodes) = match item.split_once("(x") {
            Some((tasks, nodes)) => (tasks, nodes.strip_suffix(')')?.parse().ok()?),
            None => (item, 1),
        };
        match node.checked_sub(nodes) {
            Some(later) => node = later,
            None => return tasks.parse().ok(),
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(vars: &str) -> Result<(String, usize, usize), String> {
        let var = |name: &str| {
            vars.split(' ')
                .find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into()))
        };
        let job = Launch::from_vars(&var, || "parent".into()).map_err(|e| e.to_string())?;
        Ok((job.name().into(), job.rank(), job.size()))
    }

    #[test]
    fn each_launcher_gives_the_local_rank_and_the_innermost_wins() {
        let slurm = "SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=4(x2),3 SLURM_NODEID=2 \
                     SLURM_JOB_ID=7 SLURM_STEP_ID=0";
        assert_eq!(job(slurm), Ok(("7/0".into(), 1, 3)));
        let hydra = format!("{slurm} MPI_LOCALRANKID=4 MPI_LOCALNRANKS=5");
        assert_eq!(job(&hydra), Ok(("parent".into(), 4, 5)));
        let torch = format!("{hydra} LOCAL_RANK=0 LOCAL_WORLD_SIZE=2 MASTER_PORT=29500");
        assert_eq!(job(&torch), Ok(("29500".into(), 0, 2)));
        let own = format!("{torch} NEARWIRE_JOB=a NEARWIRE_RANK=2 NEARWIRE_SIZE=8");
        assert_eq!(job(&own), Ok(("a".into(), 2, 8)));
    }

    #[test]
    fn a_bad_or_missing_variable_is_named() {
        for (vars, named) in [
            ("NEARWIRE_RANK=1", "NEARWIRE_SIZE is not set"),
            ("NEARWIRE_RANK=one NEARWIRE_SIZE=2", "NEARWIRE_RANK=\"one\""),
            ("NEARWIRE_RANK=2 NEARWIRE_SIZE=2", "rank 2 is out of range"),
            ("SLURM_LOCALID=0 SLURM_STEP_TASKS_PER_NODE=2 SLURM_NODEID=1", "TASKS_PER_NODE"),
            ("HOME=/", "nearwire run"),
        ] {
            let error = job(vars).unwrap_err();
            assert!(error.contains(named), "{error}");
        }
    }
}
