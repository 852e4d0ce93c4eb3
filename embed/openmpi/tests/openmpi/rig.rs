//! Builds the test programs, and runs them under an Open MPI that has the BTL.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

/// Open MPI's own shared memory stays, so that nearwire has to outrank it.
pub const NO_NETWORKS: &str = "^tcp,ofi,openib,uct,usnic";
const PACKAGE: &str = env!("CARGO_MANIFEST_DIR");

/// Cargo puts it beside the tests.
pub fn library() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libnearwire_btl.so")
}

fn prefix() -> PathBuf {
    std::env::var_os("NEARWIRE_TEST_OPENMPI").unwrap_or("/usr".into()).into()
}

/// Debian's plain names may belong to another MPI.
fn tool(name: &str) -> PathBuf {
    let own = prefix().join(format!("bin/{name}.openmpi"));
    if own.exists() { own } else { prefix().join("bin").join(name) }
}

fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub struct Rig {
    folder: TempDir,
    settings: Vec<(String, String)>,
    pub is_5: bool,
}

impl Rig {
    /// Builds `tests/programs/PROGRAM.c` as `./PROGRAM` in the jobs' folder.
    pub fn new(program: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let [components, none] = ["components", "none"].map(|name| folder.path().join(name));
        [&components, &none].into_iter().try_for_each(std::fs::create_dir).unwrap();
        std::os::unix::fs::symlink(library(), components.join("mca_btl_nearwire.so")).unwrap();
        output_of(
            Command::new(tool("mpicc"))
                .env("OMPI_CC", "cc")
                .arg(Path::new(PACKAGE).join(format!("tests/programs/{program}.c")))
                .args(["-O1", "-pthread", "-ldl", "-o", program])
                .current_dir(&folder),
        );
        let info = ["--parsable", "--path", "pkglibdir", "--version"];
        let ask = |what| output_of(Command::new(tool("ompi_info")).args(what));
        let (stock, is_5) = (ask(&info[..3]), ask(&info[3..]).contains(" v5"));
        let stock = stock.trim().trim_start_matches("path:pkglibdir:");
        let rig = Self { folder, settings: Vec::new(), is_5 }
            .set("OMPI_MCA_mca_base_component_path", format!("{}:{stock}", components.display()))
            .set("OMPI_ALLOW_RUN_AS_ROOT", "1")
            .set("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")
            .set("OMPI_MCA_pml", "ob1")
            .set("OMPI_MCA_osc", "^ucx,pt2pt")
            .set("OMPI_MCA_btl", NO_NETWORKS)
            .set("NEARWIRE_KERNEL_COPY_MIN", "256k")
            .set("NEARWIRE_REQUIRED", "1")
            .set("NEARWIRE_STATS", "1");
        if is_5 { rig.set("PMIX_MCA_mca_base_component_path", none.display()) } else { rig }
    }

    pub fn set(mut self, name: &str, value: impl ToString) -> Self {
        self.settings.push((name.to_owned(), value.to_string()));
        self
    }

    /// Runs `mpirun` with these words, and then with `more`.
    pub fn run_with(&self, words: &str, more: &[&str]) -> Job {
        let output = Command::new("timeout")
            .args(["-k", "5", "240"])
            .arg(tool("mpirun"))
            .args(["--oversubscribe", "--bind-to", "none"])
            .args(words.split(' ').chain(more.iter().copied()))
            .envs(self.settings.iter().cloned())
            // Launchers that start together race to make their session folder.
            .env("TMPDIR", self.folder.path())
            .current_dir(&self.folder)
            .stdin(Stdio::null())
            .output()
            .unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        // The harness shows it if the test fails.
        println!("mpirun {words} {more:?}: {}\n{text}", output.status);
        assert!(!matches!(output.status.code(), Some(124 | 137) | None), "the job hung");
        Job { is_ok: output.status.success(), text }
    }

    pub fn run(&self, words: &str) -> Job {
        self.run_with(words, &[])
    }
}

pub struct Job {
    pub is_ok: bool,
    pub text: String,
}

impl Job {
    /// The lines that nearwire printed, other than its counters.
    pub fn complaints(&self) -> Vec<&str> {
        // Open MPI 5 may leave a zero byte after the last line of its own report.
        let ours = self.text.split(['\n', '\0']).filter_map(|line| line.strip_prefix("nearwire: "));
        ours.filter(|line| !line.contains("; refusals ")).collect()
    }

    /// The counters of a job that went well on this many processes, in the order of their ranks.
    pub fn counters(&self, processes: usize) -> Vec<Counters<'_>> {
        assert!(self.is_ok && self.complaints().is_empty());
        assert_eq!(self.text.matches(" is done\n").count(), processes);
        let mut lines: Vec<_> = self.text.lines().filter(|it| it.contains("; refusals ")).collect();
        assert_eq!(lines.len(), processes);
        lines.sort_unstable();
        lines.into_iter().map(Counters).collect()
    }

    /// Asserts that the job failed, and that nearwire gave this cause.
    pub fn failed_with(&self, cause: &str) {
        assert!(!self.is_ok && self.complaints().iter().any(|line| line.contains(cause)));
    }
}

pub struct Counters<'job>(pub &'job str);

impl Counters<'_> {
    fn count(&self, part: usize, rung: &str) -> u64 {
        let mut words = self.0.split(';').nth(part).unwrap().split(' ');
        words.find_map(|word| word.strip_prefix(rung)?.strip_prefix('=')?.parse().ok()).unwrap_or(0)
    }

    pub fn sent(&self, rung: &str) -> u64 {
        self.count(0, rung)
    }

    pub fn received(&self, rung: &str) -> u64 {
        self.count(1, rung)
    }

    /// Whether this many transfers went by `kernel-copy`, or the system would not allow it.
    pub fn has_kernel_copies(&self, counted: u64, wanted: u64) -> bool {
        counted == wanted || self.0.contains("[kernel-copy")
    }
}
