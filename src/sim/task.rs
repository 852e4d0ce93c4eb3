//! A rank's code on a stack of its own, which can be left at any step and entered again.
#![allow(unsafe_code, reason = "lends borrowed code to a coroutine, and finds its yielder")]

use std::any::Any;
use std::cell::Cell;
use std::marker::PhantomData;
use std::panic::{self, AssertUnwindSafe};
use std::ptr;

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult};
use nearwire_shm::sim::Point;

/// As much as a main thread has. Only the pages that are touched cost memory.
const STACK: usize = 8 << 20;

type Yielder = corosensei::Yielder<Order, Paused>;
type Panic = Box<dyn Any + Send>;

thread_local! {
    /// The yielder of the task that is running, or null.
    static RUNNING: Cell<*const Yielder> = const { Cell::new(ptr::null()) };
    /// Whether that task has been told to end, and has not begun to unwind.
    static ENDING: Cell<bool> = const { Cell::new(false) };
    /// The call that it waits in, in words.
    static CALL: Cell<Option<String>> = const { Cell::new(None) };
}

/// What a task is entered for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Order {
    Run,
    /// To unwind, from the first step at which the library's state is whole.
    End,
}

/// Where a task has been left.
pub(super) struct Paused {
    pub point: Point,
    /// A panic belongs to the thread, so no other task may run until this one has ended.
    pub unwinding: bool,
}

pub(super) enum Stepped {
    Paused(Paused),
    Ended,
    Panicked(String),
}

/// What an ended task unwinds with.
pub(crate) struct Killed;

impl Killed {
    pub fn unwind(self) -> ! {
        panic::resume_unwind(Box::new(self))
    }
}

/// Runs `work`, and stops the unwinding of a killed rank, which the caller must then go on with.
pub(crate) fn catch_kill<T>(work: impl FnOnce() -> T) -> Result<T, Killed> {
    panic::catch_unwind(AssertUnwindSafe(work))
        .map_err(|cause| if cause.is::<Killed>() { Killed } else { panic::resume_unwind(cause) })
}

/// Leaves the running task until it is next entered. False if no task is running.
pub(super) fn reach(point: Point) -> bool {
    let yielder = RUNNING.replace(ptr::null());
    // SAFETY: it is set only while its task runs, and lives on that task's stack.
    let Some(running) = (unsafe { yielder.as_ref() }) else { return false };
    let unwinding = std::thread::panicking();
    let order = running.suspend(Paused { point, unwinding });
    RUNNING.set(yielder);
    ENDING.set(order == Order::End && !unwinding);
    if point != Point::Copying {
        end_if_killed();
    }
    true
}

/// Lets the running task be overtaken, or struck, before it sends.
pub(crate) fn before_send() {
    reach(Point::Polling);
}

/// Unwinds a rank that was killed within a kernel copy, now that its transfer is whole again.
#[inline]
pub(crate) fn end_if_killed() {
    if ENDING.take() {
        Killed.unwind();
    }
}

/// Names the call that the running task waits in, for the report of a hang, until the value drops.
pub(crate) fn waiting_in(call: impl FnOnce() -> String) -> Option<Waiting> {
    (!RUNNING.get().is_null()).then(|| CALL.set(Some(call()))).map(|()| Waiting)
}

pub(crate) struct Waiting;

impl Drop for Waiting {
    fn drop(&mut self) {
        CALL.set(None);
    }
}

pub(super) struct Task<'a> {
    pub call: Option<String>,
    coroutine: Coroutine<Order, Paused, Result<(), Panic>>,
    borrows: PhantomData<&'a ()>,
}

impl<'a> Task<'a> {
    pub fn new(work: impl FnOnce() + 'a) -> Self {
        let work: Box<dyn FnOnce() + 'a> = Box::new(work);
        // SAFETY: only the lifetime changes. The work runs only within `step` and the drop of
        // `self`, and `borrows` keeps both within `'a`.
        let work: Box<dyn FnOnce()> = unsafe { std::mem::transmute(work) };
        let stack = DefaultStack::new(STACK).expect("there is no memory for a rank's stack");
        let coroutine = Coroutine::with_stack(stack, move |yielder: &Yielder, order| {
            RUNNING.set(yielder);
            let result = if order == Order::Run {
                panic::catch_unwind(AssertUnwindSafe(work))
            } else {
                Ok(())
            };
            RUNNING.set(ptr::null());
            result
        });
        Self { call: None, coroutine, borrows: PhantomData }
    }

    pub fn has_ended(&self) -> bool {
        self.coroutine.done()
    }

    /// Enters it until its next step.
    pub fn step(&mut self, order: Order) -> Stepped {
        // The caller may itself be a rank of another simulation.
        let (outer, outer_call) = (RUNNING.get(), CALL.replace(self.call.take()));
        let result = self.coroutine.resume(order);
        RUNNING.set(outer);
        self.call = CALL.replace(outer_call);
        match result {
            CoroutineResult::Yield(paused) => Stepped::Paused(paused),
            CoroutineResult::Return(Err(cause)) if !cause.is::<Killed>() => {
                let text = cause.downcast_ref::<String>().map(String::as_str);
                let text = text.or_else(|| cause.downcast_ref::<&str>().copied());
                Stepped::Panicked(text.unwrap_or("its value is not text").to_owned())
            }
            CoroutineResult::Return(_) => Stepped::Ended,
        }
    }
}

/// Its being here makes the compiler keep what the work borrows until the task is dropped.
impl Drop for Task<'_> {
    fn drop(&mut self) {
        self.coroutine.force_unwind();
    }
}
