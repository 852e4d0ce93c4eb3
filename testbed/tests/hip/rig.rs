//! Runs a case in its own process, where HIP has not been loaded yet.

use std::process::Command;
use std::sync::Arc;
use std::{env, thread};

use libloading::Library;
use nearwire_ipc::{After, Buffer, Copier, CopyOp, Error, Fence, Gpus, Operand, Readiness};
use nearwire_testbed::app::App;

const CHILD: &str = "HIP_TEST_CHILD";

pub fn run(path: &str, case: fn()) {
    if env::var_os(CHILD).is_some() {
        return on_main_thread(case);
    }
    let (_crate, name) = path.split_once("::").unwrap();
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", name, "--ignored", "--nocapture"]).env(CHILD, "1");
    let output =
        command.env_remove("HIP_VISIBLE_DEVICES").env_remove("HSA_XNACK").output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{}\n{errors}", output.status);
    assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"));
}

/// The harness keeps the main thread for itself, but the thread that forks is the child's.
fn on_main_thread(case: fn()) {
    let mut status = -1;
    // SAFETY: the only other thread is waiting for this test, and holds no lock.
    unsafe {
        if libc::fork() == 0 {
            // The alarm ends a case that hangs.
            libc::alarm(60);
            libc::exit(std::panic::catch_unwind(case).is_err().into());
        }
        libc::wait(&mut status);
    }
    assert_eq!(status, 0);
}

pub fn major() -> u32 {
    env::var("HIP_TEST_MAJOR").unwrap().parse().unwrap()
}

pub fn set_var(name: &str, value: &str) {
    // SAFETY: no other thread runs at the time.
    unsafe { env::set_var(name, value) };
}

/// HIP, as a program that links it has it: loaded for good, and not started.
pub struct Hip(&'static Library);

impl Hip {
    pub fn load() -> Hip {
        // SAFETY: the script names a HIP library.
        let library = unsafe { Library::new(env::var("HIP_TEST_LIBRARY").unwrap()) };
        Hip(Box::leak(Box::new(library.unwrap())))
    }

    /// Calls a function that takes one number or none.
    pub fn call(&self, name: &str, argument: u64) -> u32 {
        // SAFETY: the cases name only such functions, and a spare argument lies in a register.
        unsafe { self.0.get::<extern "C" fn(u64) -> u32>(name) }.unwrap()(argument)
    }

    pub fn start(&self) -> Arc<dyn App> {
        nearwire_testbed::app::hip().unwrap()
    }
}

pub fn on_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

pub fn classify(address: u64, len: u64) -> Buffer {
    Gpus::system().classify(address, len).unwrap()
}

pub fn host_buffer() -> Buffer {
    static BYTES: [u8; 8] = [1; 8];
    classify(BYTES.as_ptr() as u64, 8)
}

pub fn fence(buffer: &Buffer, after: After) -> Option<Arc<Fence>> {
    Readiness::new(Gpus::system()).check(buffer, after).unwrap()
}

pub fn copy(
    copier: &mut Copier,
    to: impl Into<Operand>,
    from: impl Into<Operand>,
    len: u64,
) -> Result<(), Error> {
    let place = Gpus::system().place(0).unwrap();
    // SAFETY: the caller's buffers outlive the wait below.
    unsafe { copier.push(CopyOp::new([to.into(), from.into()], len, place, 0)) };
    copier.flush();
    std::iter::repeat_with(|| copier.poll()).flatten().next().unwrap().1
}

pub fn wait(fence: &Fence) {
    while fence.poll().map(Result::unwrap).is_pending() {}
}
