//! Runs a case in its own process, and gives it what it needs.

use std::cell::Cell;
use std::process::Command;
use std::sync::{Arc, RwLock};
use std::time::{Duration, Instant};
use std::{env, thread};

use nearwire_ipc::{After, Buffer, Copier, CopyOp, Error, Gpus, Kind, Place, Readiness, Side};
use nearwire_testbed::app::{Allocator, App};

use crate::peer::{self, PEER, Peer};

pub const MIB: u64 = 1 << 20;
const ROLE: &str = "CONFORMANCE_ROLE";
const DEADLINE: Duration = Duration::from_secs(60);

pub struct Rig {
    pub name: &'static str,
    pub app: Arc<dyn App>,
    pub gpus: Arc<Gpus>,
    pub copier: Copier,
    pub readiness: Readiness,
}

/// This binary, running one test in a role.
pub fn again(name: &str, role: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", name, "--include-ignored", "--nocapture"]).env(ROLE, role);
    command
}

pub fn run(name: &'static str, alone: bool, start: fn() -> Arc<dyn App>, case: fn(&mut Rig)) {
    static CARD: RwLock<()> = RwLock::new(());
    let Ok(role) = env::var(ROLE) else {
        let turn = (alone.then(|| CARD.write()), (!alone).then(|| CARD.read()));
        let output = again(name, "case").output().unwrap();
        drop(turn);
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && errors.is_empty(), "{}\n{errors}", output.status);
        return assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"));
    };
    // The default action of the alarm ends the process, even inside a driver call.
    // SAFETY: it takes no pointer.
    unsafe { libc::alarm(DEADLINE.as_secs() as u32) };
    let app = start();
    let gpus = app.gpus();
    let (copier, readiness) = (Copier::new(gpus.clone()), Readiness::new(gpus.clone()));
    let mut rig = Rig { name, app, copier, readiness, gpus };
    if role == "peer" { peer::serve(&rig) } else { case(&mut rig) }
}

/// Loads the stand-in that has one ROCm version's habits.
pub fn hip_stand_in(major: u32) -> Arc<dyn App> {
    let folder = env::var("HIP_TEST_DIR").expect("ipc/scripts/test-hip runs these tests");
    // SAFETY: the stand-in has no initialisers.
    let _library =
        unsafe { libloading::Library::new(format!("{folder}/libamdhip64-stand-in-{major}.so")) }
            .unwrap();
    nearwire_testbed::app::hip().unwrap()
}

/// Bytes that differ by position and by seed.
pub fn pattern(seed: u64, len: u64) -> Vec<u8> {
    (0..len)
        .map(|at| ((at + (seed << 32) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8)
        .collect()
}

impl Rig {
    pub fn allocators(&self) -> Vec<Allocator> {
        Allocator::ALL.iter().copied().filter(|allocator| self.app.supports(*allocator)).collect()
    }

    pub fn exportable(&self) -> Vec<Allocator> {
        self.allocators().into_iter().filter(|allocator| allocator.is_exportable()).collect()
    }

    /// Whether the driver has CUDA's kernels and routes.
    pub fn is_cuda(&self) -> bool {
        self.app.supports(Allocator::Vmm)
    }

    /// HIP does not tell pool memory from other device memory, until an export fails.
    pub fn kind_of(&self, allocator: Allocator) -> Kind {
        if allocator == Allocator::Pool && self.name.starts_with("hip") {
            Kind::Device
        } else {
            allocator.kind()
        }
    }

    pub fn place(&self) -> Place {
        self.gpus.place(0).unwrap()
    }

    pub fn peer(&self) -> Peer {
        Peer::start(self.name)
    }

    pub fn filled(&self, allocator: Allocator, seed: u64, len: u64) -> Buffer {
        let address = self.app.alloc(allocator, len).unwrap();
        self.app.write(address, &pattern(seed, len)).unwrap();
        self.gpus.classify(address, len).unwrap()
    }

    pub fn read(&self, buffer: &Buffer) -> Vec<u8> {
        self.app.read_vec(buffer.address(), buffer.len() as usize).unwrap()
    }

    /// Runs copies between memory that outlives the call, and returns their outcomes in order.
    pub fn try_copy(&mut self, copies: &[(Side, Side, u64)]) -> Vec<Result<(), Error>> {
        let place = self.place();
        for (token, &(to, from, len)) in (0..).zip(copies) {
            // SAFETY: every token is waited for below.
            unsafe { self.copier.push(CopyOp::contiguous([to, from], len, place, token)) };
        }
        self.copier.flush();
        let mut outcomes = vec![None; copies.len()];
        while !self.copier.is_idle() {
            let (token, outcome) = self.next();
            assert!(outcomes[token as usize].replace(outcome).is_none(), "{token} came back twice");
        }
        outcomes.into_iter().map(|outcome| outcome.expect("a token was lost")).collect()
    }

    pub fn copy(&mut self, copies: &[(Side, Side, u64)]) {
        self.try_copy(copies).into_iter().for_each(Result::unwrap);
    }

    pub fn next(&mut self) -> (u64, Result<(), Error>) {
        let start = Instant::now();
        loop {
            if let Some(finished) = self.copier.poll() {
                return finished;
            }
            assert!(start.elapsed() < DEADLINE / 2, "no token came back");
            thread::yield_now();
        }
    }

    /// Returns whether there was anything to wait for.
    pub fn wait_until_ready(&mut self, buffer: &Buffer, after: After) -> bool {
        let Some(fence) = self.readiness.check(buffer, after).unwrap() else { return false };
        while fence.poll().map(Result::unwrap).is_pending() {
            thread::yield_now();
        }
        true
    }

    /// Closes what is open of the peer's allocation at an address, or of all its memory.
    pub fn forget(&self, address: Option<u64>) {
        address.map_or_else(|| self.gpus.forget_all(PEER), |it| self.gpus.forget(PEER, it));
        self.gpus.close_retired();
    }

    /// Has this many seconds pass for the upkeep, on a clock of its own.
    pub fn tend(&self, seconds: f64) {
        thread_local!(static NOW: Cell<Duration> = const { Cell::new(Duration::ZERO) });
        for _ in 0..(seconds * 20.0).round() as u32 {
            NOW.set(NOW.get() + Duration::from_millis(50));
            self.gpus.tend(NOW.get());
        }
    }

    /// Reads device memory through the copier.
    pub fn download(&mut self, address: u64, len: u64) -> Vec<u8> {
        let mut bytes = vec![0; len as usize];
        self.copy(&[(Side::Host(bytes.as_mut_ptr() as u64), Side::Device(address), len)]);
        bytes
    }
}
