//! The processors of one execution: their asymmetric fence, and their sudden stop.

use std::cell::{Cell, RefCell};
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use loom::MAX_THREADS;
use loom::model::Builder;
use loom::sync::atomic::AtomicU64;
use loom::thread::{self, ThreadId};

use super::mutant;

thread_local! {
    // All threads of a model are coroutines of one real thread, and so share this.
    static MACHINE: RefCell<Option<Rc<Machine>>> = const { RefCell::new(None) };
}

/// One processor for each thread of the model.
#[derive(Default)]
pub(super) struct Machine {
    threads: RefCell<Vec<ThreadId>>,
    pub processors: [Processor; MAX_THREADS],
}

#[derive(Default)]
pub(super) struct Processor {
    /// Where its light fences meet everybody's heavy ones.
    interrupt: AtomicU64,
    /// Touched with each of its loads: see `Word::before_write`.
    pub loads: AtomicU64,
    steps_left: Cell<Option<usize>>,
}

/// What a stopped thread unwinds with.
struct Stopped;

impl Machine {
    pub fn current() -> Rc<Self> {
        MACHINE.with_borrow(Clone::clone).expect("this only works within `model::check`")
    }

    /// The number of the calling thread's processor.
    pub fn here(&self) -> usize {
        let (id, mut threads) = (thread::current().id(), self.threads.borrow_mut());
        threads.iter().position(|other| *other == id).unwrap_or_else(|| {
            threads.push(id);
            threads.len() - 1
        })
    }
}

/// Runs `model` in every interleaving, and returns their number. Loom's variables, such as
/// `LOOM_MAX_PREEMPTIONS`, apply.
///
/// # Panics
/// If the model fails, which may also abort the process.
pub fn check(model: impl Fn() + Send + Sync + 'static) -> usize {
    check_with(&Builder::new(), model)
}

/// [`check`] with loom's settings given.
pub fn check_with(builder: &Builder, model: impl Fn() + Send + Sync + 'static) -> usize {
    let executions = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&executions);
    builder.check(move || {
        // Relaxed: only one real thread counts.
        counter.fetch_add(1, Relaxed);
        MACHINE.set(Some(Rc::default()));
        model();
    });
    MACHINE.set(None);
    executions.load(Relaxed)
}

/// Stands in for `membarrier`, and always succeeds.
///
/// It orders the caller with every thread's light fences, and light fences order nothing among
/// themselves. The real one interrupts a thread anywhere; this one only at a light fence, which
/// is all that the compiler lets a program rely on.
pub fn heavy_fence() -> bool {
    if !mutant::removes_heavy_fence() {
        settle();
    }
    true
}

/// Makes visible whatever came before any thread's last light fence.
pub(super) fn settle() {
    for processor in &Machine::current().processors {
        // AcqRel: pairs with `light_fence`. Whichever is second sees all that the first had done.
        processor.interrupt.swap(0, AcqRel);
    }
}

pub(super) fn light_fence() {
    let machine = Machine::current();
    // AcqRel: pairs with `settle`.
    machine.processors[machine.here()].interrupt.swap(0, AcqRel);
}

/// Runs `work` like a process that is killed after `steps` writes to a [`Region`](super::Region)
/// or wakes of a [`Futex`](super::Futex). `None` if it needed more.
///
/// Unlike a kill it runs destructors, and it never tears one write.
pub fn stop_after<T>(steps: usize, work: impl FnOnce() -> T) -> Option<T> {
    let machine = Machine::current();
    let left = &machine.processors[machine.here()].steps_left;
    left.set(Some(steps));
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    left.set(None);
    match result {
        Ok(value) => Some(value),
        Err(cause) if cause.is::<Stopped>() => None,
        Err(cause) => panic::resume_unwind(cause),
    }
}

/// Comes before everything that another thread could notice.
pub(super) fn step() {
    let machine = Machine::current();
    let left = &machine.processors[machine.here()].steps_left;
    match left.get() {
        Some(0) => panic::resume_unwind(Box::new(Stopped)),
        steps => left.set(steps.map(|steps| steps - 1)),
    }
}
