//! Tells which MPI a launcher, a program or a whole command belongs to.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fmt, fs};

use anyhow::{Context, Result, bail};
use clap::ValueEnum;

use super::command_line::CommandLine;
use super::programs::{self, Contents};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Family {
    /// Open MPI
    #[value(name = "openmpi", aliases = ["open-mpi", "ompi"])]
    OpenMpi,
    /// MPICH, or an MPI built from it
    Mpich,
    /// Intel MPI
    #[value(aliases = ["intelmpi", "intel-mpi", "impi"])]
    Intel,
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::OpenMpi => "Open MPI",
            Self::Mpich => "MPICH",
            Self::Intel => "Intel MPI",
        })
    }
}

/// An MPI, and the parts of it that were found.
#[derive(Clone, Debug)]
pub struct Installation {
    pub family: Family,
    /// As its launcher gives it.
    pub version: Option<String>,
    pub launcher: Option<PathBuf>,
    pub library: Option<PathBuf>,
}

impl Installation {
    /// Asks a launcher for its version. `None` if it belongs to no MPI that is known here.
    pub fn of_launcher(launcher: &Path) -> Result<Option<Self>> {
        let version = programs::output(Command::new(launcher).arg("--version"))?;
        let signs = [
            ("Intel(R) MPI", Family::Intel),
            ("HYDRA", Family::Mpich),
            ("Open MPI", Family::OpenMpi),
            ("OpenRTE", Family::OpenMpi),
        ];
        let Some(&(_, family)) = signs.iter().find(|(sign, _)| version.contains(sign)) else {
            return Ok(None);
        };
        let launcher = fs::canonicalize(launcher)?;
        let mut words = version.split_whitespace();
        let number = words.find(|it| it.starts_with(|c: char| c.is_ascii_digit()));
        Ok(Some(Self {
            family,
            version: number.map(str::to_owned),
            library: library_beside(&launcher, family),
            launcher: Some(launcher),
        }))
    }

    /// The MPI that a program is linked with.
    pub fn of_program(program: &Path) -> Option<Self> {
        programs::libraries(program, "libmpi").into_iter().find_map(|library| {
            Some(Self {
                family: family_of(&library)?,
                version: None,
                launcher: None,
                library: Some(library),
            })
        })
    }

    /// One of this MPI's commands.
    pub fn tool(&self, name: &str) -> Option<PathBuf> {
        let beside_launcher = self.launcher.as_ref().map(|it| it.with_file_name(name));
        let beside_library = self.library.as_ref().and_then(|library| {
            let mut folder = library.parent()?;
            if folder.file_name()?.to_str()?.contains("-linux-") {
                folder = folder.parent()?;
            }
            Some(folder.with_file_name("bin").join(name))
        });
        [beside_launcher, beside_library]
            .into_iter()
            .flatten()
            .find(|it| programs::is_executable(it))
    }
}

/// The MPI that a command will use. An empty command stands for the first launcher in `PATH`.
pub fn of_command(line: &CommandLine, named: Option<Family>) -> Result<Installation> {
    let executables = line.words().iter().filter_map(|word| programs::find(word));
    let linked = executables.into_iter().find_map(|program| Installation::of_program(&program));
    let launched = match line.launcher().and_then(programs::find) {
        Some(launcher) => Installation::of_launcher(&launcher).or_else(|error| {
            if linked.is_some() || named.is_some() { Ok(None) } else { Err(error) }
        })?,
        None => None,
    };
    let shown = match (launched, linked) {
        (Some(launched), Some(linked)) if launched.family == linked.family => {
            Some(Installation { library: linked.library, ..launched })
        }
        (Some(launched), Some(linked)) if named.is_none() => bail!(
            "the launcher is {}'s, but the program is linked with {}; if that is meant, name the \
             MPI that the ranks will load with --mpi",
            launched.family,
            linked.family
        ),
        (Some(_), Some(linked)) if named == Some(linked.family) => Some(linked),
        (launched, linked) => launched.or(linked),
    };
    match (shown, named) {
        (Some(shown), Some(named)) if shown.family != named => {
            bail!("--mpi names {named}, but the command uses {}", shown.family)
        }
        (Some(shown), _) => Ok(shown),
        (None, Some(family)) => Ok(in_path(Some(family)).unwrap_or(Installation {
            family,
            version: None,
            launcher: None,
            library: None,
        })),
        (None, None) if line.words().is_empty() => {
            in_path(None).context("no MPI's mpiexec is in PATH; give the command, or --mpi")
        }
        (None, None) => bail!(
            "cannot tell the MPI: the command has no known mpirun or mpiexec, and no program that \
             is linked with one; add --mpi openmpi, --mpi mpich or --mpi intel"
        ),
    }
}

/// The launchers in `PATH`, in that order. One MPI may have several.
pub fn launchers_in_path() -> impl Iterator<Item = PathBuf> {
    let folders: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    // Debian keeps several MPIs in one folder.
    let names = ["mpiexec", "mpirun", "mpiexec.openmpi", "mpiexec.hydra"];
    (folders.into_iter().flat_map(move |folder| names.map(|name| folder.join(name))))
        .filter(|path| programs::is_executable(path))
}

fn in_path(family: Option<Family>) -> Option<Installation> {
    let mut mpis = launchers_in_path().filter_map(|it| Installation::of_launcher(&it).ok()?);
    mpis.find(|mpi| family.is_none_or(|family| mpi.family == family))
}

fn family_of(library: &Path) -> Option<Family> {
    let contents = Contents::of(library).ok()?;
    // Intel MPI is built from MPICH, and has its sign too.
    let signs = [
        ("I_MPI_FABRICS", Family::Intel),
        ("MPIR_CVAR_", Family::Mpich),
        ("ompi_mpi_comm_world", Family::OpenMpi),
    ];
    signs.into_iter().find_map(|(sign, family)| contents.has(sign).then_some(family))
}

/// The library in a launcher's prefix.
fn library_beside(launcher: &Path, family: Family) -> Option<PathBuf> {
    let prefix = launcher.parent()?.parent()?;
    let multiarch = format!("lib/{}-linux-gnu", env::consts::ARCH);
    let names = ["libmpi.so.40", "libmpi.so.12", "libmpich.so.12"].map(OsStr::new);
    (["lib", "lib64", "lib/release", &multiarch].into_iter())
        .flat_map(|folder| names.map(|name| prefix.join(folder).join(name)))
        .filter_map(|library| fs::canonicalize(library).ok())
        .find(|library| family_of(library) == Some(family))
}
