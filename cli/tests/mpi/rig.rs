//! An installation of the command, and stand-ins for MPIs whose launcher prints what it was given.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::support::{self, Ended, NEARWIRE, Running};

pub const BTL: &str = "libnearwire_btl.so";
pub const PROVIDER: &str = "libnearwire_fi.so";
pub const LAYER: &str = "libnearwire_mpi.so";

/// As Debian's reports itself, but aware of every GPU, so that this machine's has no say.
pub const OPEN_MPI: &str = r#"ompi:version:full:4.1.4
option:dlopen:yes
mca:opal:base:param:opal_built_with_cuda_support:value:true
mca:accelerator:rocm:version:"component:4.1.4"
mca:btl:self:version:"component:4.1.4"
mca:btl:openib:version:"component:4.1.4"
mca:btl:tcp:version:"component:4.1.4"
mca:mtl:ofi:version:"component:4.1.4"
mca:osc:ucx:version:"component:4.1.4"
mca:mca:base:param:mca_base_component_path:value:"/stock:/home/components"
mca:btl:base:param:btl:value:^openib
mca:btl:base:param:btl:source:file (/etc/openmpi/openmpi-mca-params.conf:68)
mca:mtl:base:param:mtl:value:^ofi
mca:mtl:base:param:mtl:source:file (/etc/openmpi/openmpi-mca-params.conf:67)
"#;

pub struct Rig {
    /// On the command's own file system, so that a hard link can stand for a copy.
    prefix: TempDir,
    /// In the system's temporary folder, since all above it must be safe from other users.
    home: TempDir,
}

impl Rig {
    pub fn new() -> Self {
        let private = || Permissions::from_mode(0o700);
        let mut folder = tempfile::Builder::new();
        let folder = folder.prefix("it's $a ").permissions(private());
        let rig = Self {
            prefix: folder.tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap(),
            home: folder.tempdir().unwrap(),
        };
        for folder in ["bin", "lib/nearwire", "mpi/bin", "mpi/lib"] {
            fs::create_dir_all(rig.path(folder)).unwrap();
        }
        fs::hard_link(NEARWIRE, rig.path("bin/nearwire")).unwrap();
        for plugin in [BTL, PROVIDER] {
            fs::write(rig.path("lib/nearwire").join(plugin), plugin).unwrap();
        }
        // The launcher loads it, so it must be some library.
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let library = maps.split_whitespace().find(|it| it.contains("/libgcc_s")).unwrap();
        fs::copy(library, rig.path("lib/nearwire").join(LAYER)).unwrap();
        rig
    }

    pub fn open_mpi(info: &str) -> Self {
        let rig = Self::new();
        rig.launcher("mpirun (Open MPI) 4.1.4");
        rig.script("ompi_info", &format!("cat <<'END'\n{info}\nEND"));
        rig
    }

    /// `strings` are those in its library.
    pub fn mpich(strings: &str) -> Self {
        let rig = Self::new();
        rig.launcher("HYDRA build details:");
        fs::write(rig.path("mpi/lib/libmpi.so.12"), format!("MPIR_CVAR_\0{strings}\0")).unwrap();
        rig
    }

    pub fn launcher(&self, version: &str) {
        let report = r#"echo "ARGUMENTS=$*"; env; exit "${STATUS:-0}""#;
        self.script(
            "mpirun",
            &format!("[ \"$1\" = --version ] && exec echo '{version}'\n{report}"),
        );
        self.script("srun", report);
    }

    /// Another process writes it, or a child that a test forks meanwhile would keep it busy.
    pub fn script(&self, name: &str, body: &str) {
        let write = r#"printf '#!/bin/sh\n%s\n' "$1" >"$0" && chmod +x "$0""#;
        let path = self.path("mpi/bin").join(name);
        assert!(
            Command::new("sh").args(["-c", write]).arg(path).arg(body).status().unwrap().success()
        );
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.prefix.path().canonicalize().unwrap().join(relative)
    }

    pub fn home(&self) -> PathBuf {
        self.home.path().canonicalize().unwrap()
    }

    pub fn run(&self, arguments: &str, variables: &[(&str, &str)]) -> Ended {
        self.shell(&format!("nearwire mpi {arguments}"), variables)
    }

    pub fn shell(&self, script: &str, variables: &[(&str, &str)]) -> Ended {
        let folders = [self.path("bin"), self.path("mpi/bin"), "/usr/bin".into(), "/bin".into()];
        let mut command = support::command("/bin/sh");
        command
            .args(["-c", script])
            .env_clear()
            .env("PATH", std::env::join_paths(folders).unwrap());
        command.env("HOME", self.home()).env("TMPDIR", self.home());
        Running::start(command.envs(variables.iter().copied())).finish()
    }
}

impl Ended {
    /// A variable that the launcher had, or its `ARGUMENTS`.
    #[track_caller]
    pub fn got(&self, name: &str) -> String {
        assert_eq!(self.status, 0, "{}", self.stderr);
        let value = |line: &String| Some(line.strip_prefix(name)?.strip_prefix('=')?.to_owned());
        self.sorted_lines().iter().find_map(value).unwrap_or_else(|| panic!("{name} is not set"))
    }

    /// The first folder of a search path, which must lead from this name to this plug-in.
    #[track_caller]
    pub fn folder(&self, variable: &str, name: &str, plugin: &str) -> PathBuf {
        let path = self.got(variable);
        let folder = Path::new(path.split(':').next().unwrap());
        assert_eq!(fs::read_to_string(folder.join(name)).unwrap(), plugin);
        folder.to_owned()
    }

    #[track_caller]
    pub fn refused(&self, cause: &str) {
        assert!(self.stderr.contains(cause), "{}", self.stderr);
        assert_eq!((self.status, self.stderr.lines().count()), (1, 1), "{}", self.stderr);
        assert!(self.stdout.is_empty(), "the job started");
    }
}
