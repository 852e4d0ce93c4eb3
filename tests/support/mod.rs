//! Runs the body of a test in several real processes, under a deadline.
//!
//! Each rank is this test binary again, running only the calling test. A test may run several
//! casts in turn: a rank skips the ones that are not its own, and exits after its own.
#![allow(dead_code, reason = "each test binary uses a part of this")]

use std::cell::Cell;
use std::fs::{self, File};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};
use std::{env, thread};

use nearwire::{Builder, Endpoint};
use rustix::process::{PTracer, Pid, Signal};

const ROLE: &str = "TEST_CAST_ROLE";
const BOARD: &str = "TEST_CAST_BOARD";

thread_local!(static CASTS: Cell<usize> = const { Cell::new(0) });

/// Bytes that differ with every seed and at every offset.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    for chunk in bytes.chunks_mut(8) {
        state =
            state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        chunk.copy_from_slice(&(state ^ state >> 32).to_le_bytes()[..chunk.len()]);
    }
    bytes
}

/// Checks every byte against [`pattern`].
#[track_caller]
pub fn assert_pattern(bytes: &[u8], seed: u64) {
    let wanted = pattern(seed, bytes.len());
    if bytes != wanted {
        let at = bytes.iter().zip(&wanted).position(|(a, b)| a != b);
        panic!("byte {at:?} of {} is wrong (seed {seed})", bytes.len());
    }
}

/// Runs a future, and polls it again only when it has been woken.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Bell(Sender<()>);
    impl Wake for Bell {
        fn wake(self: Arc<Self>) {
            let _ = self.0.send(());
        }
    }
    let ((bell, rung), mut future) = (channel(), pin!(future));
    let waker = Waker::from(Arc::new(Bell(bell)));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => rung.recv().unwrap(),
        }
    }
}

/// Runs `body` in `size` processes that must all succeed.
pub fn ranks(size: usize, body: impl FnOnce(&Rank)) {
    Cast::new(size).run(body);
}

/// What ranks are given in place of `auto`, so that no rung depends on how fast this machine is.
pub const KERNEL_COPY_MIN: &str = "256KiB";
/// And their eager limit, so that some lengths are offered and then staged.
pub const EAGER_LIMIT: &str = "64KiB";

/// The processes of one run.
pub struct Cast {
    size: usize,
    vars: Vec<(String, String)>,
    deadline: Duration,
    mortal: Vec<usize>,
    wrapper: Vec<String>,
}

impl Cast {
    pub fn new(size: usize) -> Self {
        let (mortal, wrapper) = Default::default();
        let vars =
            [("NEARWIRE_KERNEL_COPY_MIN", KERNEL_COPY_MIN), ("NEARWIRE_EAGER_LIMIT", EAGER_LIMIT)];
        let vars = vars.map(|(name, value)| (name.into(), value.into())).into();
        Self { size, vars, deadline: Duration::from_secs(120), mortal, wrapper }
    }

    /// In `value`, `{rank}`, `{job}` and `{board}` stand for those of each [`Rank`].
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.vars.push((name.into(), value.into()));
        self
    }

    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// Starts each rank through this command, such as `unshare`.
    pub fn under(self, command: &[&str]) -> Self {
        Self { wrapper: command.iter().map(|word| (*word).to_owned()).collect(), ..self }
    }

    /// Lets this rank end by SIGKILL.
    pub fn mortal(mut self, rank: usize) -> Self {
        self.mortal.push(rank);
        self
    }

    /// Returns each rank's standard error; `None` in a rank of a later cast.
    pub fn run(self, body: impl FnOnce(&Rank)) -> Option<Vec<String>> {
        let cast = CASTS.replace(CASTS.get() + 1);
        let Ok(role) = env::var(ROLE) else { return Some(self.direct(cast)) };
        let (own_cast, rank) = role.split_once(' ').unwrap();
        if own_cast != cast.to_string() {
            return None;
        }
        let board = PathBuf::from(env::var_os(BOARD).unwrap());
        let job = board.file_name().unwrap().to_string_lossy().into_owned();
        let rank = Rank { rank: rank.parse().unwrap(), size: self.size, job, board };
        if let Some(test) = rustix::process::getppid() {
            // Under Yama this lets the test's ranks copy from each other. Without Yama it fails.
            let _ = rustix::process::set_ptracer(PTracer::ProcessID(test));
        }
        rank.post(&format!("pid-{}", rank.rank), std::process::id().to_string().as_bytes());
        body(&rank);
        std::process::exit(0)
    }

    fn direct(&self, cast: usize) -> Vec<String> {
        let test = thread::current().name().expect("call this on the test's own thread").to_owned();
        let board = tempfile::Builder::new().prefix("nw").tempdir().unwrap();
        let log = |rank| board.path().join(format!("stderr-{rank}"));
        let start =
            |rank| self.start(&test, (cast, rank), board.path(), File::create(log(rank)).unwrap());
        let mut children: Vec<_> = (0..self.size).map(start).collect();
        let failure = self.watch(&mut children, board.path());
        for child in &mut children {
            let _ = child.kill();
            let _ = child.wait();
        }
        let logs = (0..self.size)
            .map(|rank| String::from_utf8_lossy(&fs::read(log(rank)).unwrap()).into_owned());
        let logs: Vec<_> = logs.collect();
        if let Some(failure) = failure {
            let said = logs.iter().enumerate().filter(|(_, log)| !log.is_empty());
            let said: String = said.map(|(rank, log)| format!("--- rank {rank}\n{log}")).collect();
            panic!("cast {cast} {:?}: {failure}\n{said}", self.vars);
        }
        logs
    }

    #[allow(unsafe_code, reason = "ties the rank's life to the test's")]
    fn start(&self, test: &str, (cast, rank): (usize, usize), board: &Path, log: File) -> Child {
        let mut words = self.wrapper.iter().map(PathBuf::from).chain(env::current_exe());
        let mut command = Command::new(words.next().unwrap());
        command.args(words);
        command.args([test, "--exact", "--include-ignored", "--nocapture", "--test-threads=2"]);
        for (name, _) in
            env::vars_os().filter(|var| var.0.to_string_lossy().starts_with("NEARWIRE_"))
        {
            command.env_remove(name);
        }
        for (name, value) in &self.vars {
            let value = value
                .replace("{rank}", &rank.to_string())
                .replace("{job}", &board.file_name().unwrap().to_string_lossy())
                .replace("{board}", &board.to_string_lossy());
            command.env(name, value);
        }
        command.env(ROLE, format!("{cast} {rank}")).env(BOARD, board);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
        // SAFETY: the closure makes one system call and allocates nothing.
        unsafe {
            command.pre_exec(|| {
                Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)
            })
        };
        command.spawn().unwrap_or_else(|error| panic!("could not start {command:?}: {error}"))
    }

    /// Waits for every rank, and says what went wrong first.
    fn watch(&self, children: &mut [Child], board: &Path) -> Option<String> {
        let is_fine = |rank: usize, status: ExitStatus| match status.signal() {
            Some(signal) => signal == Signal::KILL.as_raw() && self.mortal.contains(&rank),
            // A rank that never reached its body must not count as having passed.
            None => status.success() && board.join(format!("pid-{rank}")).exists(),
        };
        let started = Instant::now();
        loop {
            let states: Vec<_> =
                children.iter_mut().map(|child| child.try_wait().unwrap()).collect();
            let failed = (0..)
                .zip(&states)
                .find(|(rank, state)| state.is_some_and(|it| !is_fine(*rank, it)));
            if let Some((rank, Some(status))) = failed {
                // The others may be about to say what they saw.
                thread::sleep(Duration::from_millis(200));
                return Some(format!("rank {rank} failed: {status}"));
            }
            let running: Vec<_> = (0..self.size).filter(|rank| states[*rank].is_none()).collect();
            if running.is_empty() {
                return None;
            }
            if started.elapsed() > self.deadline {
                return Some(format!(
                    "ranks {running:?} were still running after {:?}",
                    self.deadline
                ));
            }
            thread::sleep(Duration::from_millis(2));
        }
    }
}

/// One process of a cast. Ranks can talk past the library through a board of files.
pub struct Rank {
    pub rank: usize,
    pub size: usize,
    /// A job name that no other cast has.
    pub job: String,
    /// A folder that the cast shares, and that is removed after it.
    pub board: PathBuf,
}

impl Rank {
    pub fn builder(&self) -> Builder {
        Builder::new().job(&self.job, self.rank, self.size)
    }

    pub fn join(&self) -> Endpoint {
        self.builder().open().unwrap()
    }

    pub fn post(&self, name: &str, bytes: &[u8]) {
        let draft = self.board.join(format!("draft-{}-{name}", self.rank));
        fs::write(&draft, bytes).unwrap();
        fs::rename(draft, self.board.join(name)).unwrap();
    }

    pub fn is_posted(&self, name: &str) -> bool {
        self.board.join(name).exists()
    }

    /// Waits, outside the library, for what another rank posts.
    pub fn take(&self, name: &str) -> Vec<u8> {
        while !self.is_posted(name) {
            thread::sleep(Duration::from_micros(500));
        }
        fs::read(self.board.join(name)).unwrap()
    }

    pub fn pid_of(&self, rank: usize) -> Pid {
        let text = String::from_utf8(self.take(&format!("pid-{rank}"))).unwrap();
        Pid::from_raw(text.parse().unwrap()).unwrap()
    }

    pub fn signal(&self, rank: usize, signal: Signal) {
        rustix::process::kill_process(self.pid_of(rank), signal).unwrap();
    }

    /// Ends this process as `kill -9` would.
    pub fn die(&self) -> ! {
        self.signal(self.rank, Signal::KILL);
        unreachable!("SIGKILL cannot be survived")
    }
}
