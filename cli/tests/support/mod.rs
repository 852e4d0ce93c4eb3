//! Runs the command with a deadline on every wait.

use std::io::Read;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::Pid;

pub const NEARWIRE: &str = env!("CARGO_BIN_EXE_nearwire");

/// Far longer than anything takes, even on a busy machine.
const DEADLINE: Duration = Duration::from_secs(60);

/// Waits for `condition`, and fails the test at the deadline.
#[track_caller]
pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < DEADLINE, "timed out waiting until: {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// A command with all three streams piped.
pub fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// `nearwire run`, still without its arguments.
pub fn launcher() -> Command {
    let mut command = command(NEARWIRE);
    command.arg("run");
    command
}

/// Starts `count` ranks of a shell script.
pub fn ranks(count: u32, script: &str) -> Running {
    Running::start(launcher().args(["-n", &count.to_string(), "sh", "-c", script]))
}

/// Starts a shell script in which `$0` is the command.
pub fn shell(script: &str) -> Running {
    Running::start(command("sh").args(["-c", script, NEARWIRE]))
}

/// The kernel's letter for the state of a process.
pub fn state(pid: Pid) -> Option<char> {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero())).ok()?;
    stat.rsplit_once(") ")?.1.chars().next()
}

/// Counts a zombie as gone, since the first process of a container may never reap it.
pub fn is_gone(pid: Pid) -> bool {
    matches!(state(pid), None | Some('Z'))
}

/// A process whose output is being collected. Dropping it kills it.
pub struct Running {
    child: Child,
    stdout: Arc<Mutex<Vec<u8>>>,
    stderr: Arc<Mutex<Vec<u8>>>,
}

pub struct Ended {
    pub status: i32,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        Self { stdout: collect(child.stdout.take()), stderr: collect(child.stderr.take()), child }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().unwrap()
    }

    /// Waits until `text` has been printed `count` times.
    #[track_caller]
    pub fn wait_for(&self, text: &str, count: usize) {
        until(text, || self.printed().matches(text).count() >= count);
    }

    /// Waits for this many lines, and reads them as pids.
    pub fn pids(&self, lines: usize) -> Vec<Pid> {
        self.wait_for("\n", lines);
        let pid = |word: &str| Pid::from_raw(word.parse().unwrap()).unwrap();
        self.printed().split_whitespace().map(pid).collect()
    }

    #[track_caller]
    pub fn finish(mut self) -> Ended {
        until("the command exits", || self.child.try_wait().unwrap().is_some());
        // Each collecting thread lets go of its buffer at the end of its pipe.
        until("its output ends", || {
            Arc::strong_count(&self.stdout) + Arc::strong_count(&self.stderr) == 2
        });
        Ended {
            status: self.child.wait().unwrap().code().expect("an exit code"),
            stdout: self.stdout.lock().unwrap().clone(),
            stderr: String::from_utf8_lossy(&self.stderr.lock().unwrap()).into_owned(),
        }
    }

    fn printed(&self) -> String {
        String::from_utf8_lossy(&self.stdout.lock().unwrap()).into_owned()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Ended {
    pub fn sorted_lines(&self) -> Vec<String> {
        let mut lines: Vec<_> =
            String::from_utf8_lossy(&self.stdout).lines().map(str::to_owned).collect();
        lines.sort();
        lines
    }
}

fn collect(pipe: Option<impl Read + Send + 'static>) -> Arc<Mutex<Vec<u8>>> {
    let bytes = Arc::new(Mutex::new(Vec::new()));
    if let Some(mut pipe) = pipe {
        let bytes = bytes.clone();
        thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = pipe.read(&mut buffer) {
                bytes.lock().unwrap().extend(&buffer[..count]);
            }
        });
    }
    bytes
}
