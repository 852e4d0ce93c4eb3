//! Finds this process's place on its machine from what its launcher left in the environment.

mod flux;
mod hydra;
mod launchers;
mod nesting;
mod vars;

use crate::{Error, Job};
use launchers::{LAUNCHERS, Launcher};
use vars::Vars;

/// Variables of launchers that do not say which ranks share a machine.
const OTHER_SIGNS: [&str; 11] = [
    "NEARWIRE_JOB",
    "PMI_RANK",
    "PMI_ID",
    "PMIX_RANK",
    "OMPI_COMM_WORLD_RANK",
    "MV2_COMM_WORLD_RANK",
    "JSM_NAMESPACE_RANK",
    "ALPS_APP_PE",
    "PALS_RANKID",
    "HOROVOD_RANK",
    "WORLD_SIZE",
];

/// Reads the environment of a launched process.
#[derive(Debug)]
pub struct Launch;

impl Launch {
    /// This process's job: that of its innermost launcher, or with none a job of one.
    pub fn from_env() -> Result<Job, Error> {
        Self::from_vars(&|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()))
    }

    /// The job that this process would have with these variables.
    pub fn from_vars(var: &dyn Fn(&str) -> Option<String>) -> Result<Job, Error> {
        let vars = Vars(var);
        let present = LAUNCHERS.iter().filter(|launcher| launcher.is_present(vars));
        job_among(present.collect(), vars)?.map_or_else(|| alone(vars), Ok)
    }
}

fn job_among(mut present: Vec<&Launcher>, vars: Vars<'_>) -> Result<Option<Job>, Error> {
    let Some(innermost) = nesting::innermost(&present, vars) else { return Ok(None) };
    let launcher = present.remove(innermost);
    let (rank, size) = (launcher.place)(vars)?;
    let mut name = (launcher.name)(vars)?;
    // Scripts copy their launcher's numbers into torchrun's variables, with a fixed port or none.
    if launcher.imitates_torchrun(vars) {
        name.extend(job_among(present, vars)?.map(|outer| outer.name().to_owned()));
    }
    if name.is_empty() {
        return Err(unreadable(&format!("{} is set, but nothing names the launch", launcher.rank)));
    }
    Job::new(&name.join("/"), rank, size).map(Some)
}

fn alone(vars: Vars<'_>) -> Result<Job, Error> {
    // A Slurm batch script has a rank's variables but no step, and is no launch.
    let is_batch = |name: &str| name.starts_with("SLURM_") && !vars.has("SLURM_STEP_ID");
    for Launcher { rank, beside, .. } in &LAUNCHERS {
        for (set, unset) in [(rank, beside), (beside, rank)] {
            if vars.has(set) && !is_batch(set) {
                return Err(unreadable(&format!("{set} is set, but {unset} is not")));
            }
        }
    }
    // With no launcher, Open MPI's `MPI_Init` gives its own process a launcher's variables.
    let is_singleton = vars.get("OMPI_MCA_ess").is_some_and(|it| it == "singleton");
    if let Some(sign) = OTHER_SIGNS.iter().find(|sign| vars.has(sign) && !is_singleton) {
        return Err(unreadable(&format!(
            "{sign} is set, but no variable tells this process's place on its machine"
        )));
    }
    let id = crate::linux::random().map_err(|error| Error::system("draw a job name", error))?;
    Job::new(&format!("alone-{id:032x}"), 0, 1)
}

/// The advice holds in every language.
fn unreadable(why: &str) -> Error {
    Error::Invalid(format!(
        "{why}; start the ranks with `nearwire run`, or give each NEARWIRE_RANK, NEARWIRE_SIZE and \
         a NEARWIRE_JOB that no other job has"
    ))
}
