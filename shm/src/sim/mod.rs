//! The simulated twin of the system: many processes in one, with a clock that is only a number.
//!
//! Nothing here blocks or starts a thread, so one thread can step whole endpoints in any order,
//! and kill them or deny them a system call between any two steps.
//!
//! ```
//! use nearwire_shm::sim::Machine;
//! let machine = Machine::new();
//! let (a, b) = (machine.process(), machine.process());
//! a.deny_kernel_copy();
//! b.kill();
//! ```

mod port;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use crate::{Arrival, Error, Health, Job, Name, Port, PortOptions, System};
use port::{Seat, SimPort};

/// A simulated machine. Clones are the same machine.
#[derive(Clone, Debug, Default)]
pub struct Machine(Arc<Mutex<World>>);

#[derive(Debug, Default)]
struct World {
    now: Duration,
    processes: Vec<Fate>,
    ports: Vec<Booth>,
    scheduler: Option<Scheduler>,
}

/// A point in a call at which its process can be overtaken by another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Point {
    /// It holds a claim, and is about to make its kernel copy or has just made it.
    Copying,
    /// It is between two turns.
    Polling,
    /// It is between two turns, and lets others run.
    Yielding,
    /// It is between two turns, and sleeps until it is woken, for this long at most.
    Sleeping(Duration),
}

/// Called at each [`Point`] with no lock held. If it returns false, a sleep just moves the clock.
pub type Scheduler = fn(Point) -> bool;

/// What has been done to a process.
#[derive(Debug)]
struct Fate {
    health: Health,
    /// The kernel copies that it may still make.
    copies_left: u64,
    /// The reservations of shared memory that it may still make.
    reservations_left: u64,
    /// Whether an armed doorbell of its has rung.
    woken: bool,
    /// The memory that peers' kernel copies can reach. Empty stands for all of it.
    mapped: Vec<Range<u64>>,
}

/// A port, as the machine sees it.
#[derive(Debug)]
struct Booth {
    seat: Weak<Seat>,
    arrivals: VecDeque<Arrival>,
    /// For each lane in use, the port that it leads to.
    lanes: Vec<Option<usize>>,
    chores_due: bool,
    closed: bool,
}

impl Machine {
    /// A machine with no processes, at time zero.
    pub fn new() -> Self {
        Self::default()
    }

    /// The same, with processes that may run by turns within their calls.
    pub fn with_scheduler(scheduler: Scheduler) -> Self {
        Self(Arc::new(Mutex::new(World { scheduler: Some(scheduler), ..World::default() })))
    }

    /// The time since it was made.
    pub fn now(&self) -> Duration {
        self.lock().now
    }

    fn reach(&self, point: Point) -> bool {
        let scheduler = self.lock().scheduler;
        scheduler.is_some_and(|scheduler| scheduler(point))
    }

    /// Each look costs a little, so that a loop that waits for a time always ends.
    fn look_at_clock(&self) -> Duration {
        let mut world = self.lock();
        world.now = world.now.saturating_add(Duration::from_micros(1));
        world.now
    }

    /// Starts a process.
    pub fn process(&self) -> Process {
        let mut world = self.lock();
        let fate = Fate {
            health: Health::Alive,
            copies_left: u64::MAX,
            reservations_left: u64::MAX,
            woken: false,
            mapped: Vec::new(),
        };
        world.processes.push(fate);
        Process { machine: self.clone(), index: world.processes.len() - 1 }
    }

    /// Moves the clock on, and lets each service thread do its chores.
    pub fn advance(&self, time: Duration) {
        let mut world = self.lock();
        world.now = world.now.saturating_add(time);
        let due = world.ports.iter_mut().filter(|booth| !booth.closed);
        let due =
            due.filter_map(|it| std::mem::take(&mut it.chores_due).then(|| it.seat.upgrade())?);
        let due: Vec<_> = due.collect();
        let now = world.now;
        drop(world);
        for seat in due.iter().filter(|seat| seat.process.health() == Health::Alive) {
            let again = seat.options.agent.chores(now).is_some();
            self.lock().ports[seat.index].chores_due |= again;
        }
    }

    fn announce(&self, from: &Seat, address: u64) {
        for seat in self.open_seats() {
            let due = seat.options.agent.released(from.process.id(), address);
            self.lock().ports[seat.index].chores_due |= due;
        }
    }

    fn open_seats(&self) -> Vec<Arc<Seat>> {
        let world = self.lock();
        let open = world.ports.iter().filter(|booth| !booth.closed);
        let seats: Vec<_> = open.filter_map(|booth| booth.seat.upgrade()).collect();
        drop(world);
        seats.into_iter().filter(|seat| seat.process.health() == Health::Alive).collect()
    }

    fn lock(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A simulated process: the [`System`] that its endpoints are opened on.
#[derive(Clone, Debug)]
pub struct Process {
    machine: Machine,
    index: usize,
}

impl Process {
    /// Begins to kill it: its life word stops, but what it has claimed may still land.
    pub fn doom(&self) {
        self.fate(|fate| fate.health = fate.health.max(Health::Dying));
    }

    /// Kills it. Its endpoints must not be stepped again, and may only be dropped.
    pub fn kill(&self) {
        self.fate(|fate| fate.health = Health::Gone);
        for seat in self.machine.open_seats() {
            seat.options.agent.parted(self.id());
            seat.ring_news();
        }
    }

    /// Fails its kernel copies from now on, as a seccomp filter would.
    pub fn deny_kernel_copy(&self) {
        self.deny_kernel_copy_after(0);
    }

    /// Fails its kernel copies after this many more.
    pub fn deny_kernel_copy_after(&self, copies: u64) {
        self.fate(|fate| fate.copies_left = copies);
    }

    /// Fails its reservations of shared memory after this many more.
    pub fn exhaust_memory_after(&self, reservations: u64) {
        self.fate(|fate| fate.reservations_left = reservations);
    }

    /// Whether one of its armed doorbells has rung since the last call.
    pub fn take_wake(&self) -> bool {
        self.fate(|fate| std::mem::take(&mut fate.woken))
    }

    fn wake(&self) {
        self.fate(|fate| fate.woken = true);
    }

    /// Says that it has this memory. From the first such call, a peer's kernel copy to or from any
    /// other address fails with `EFAULT`, as it would where nothing is mapped.
    pub fn map(&self, addresses: Range<u64>) {
        self.fate(|fate| fate.mapped.push(addresses));
    }

    fn has_mapped(&self, address: u64, len: u64) -> bool {
        let holds = |range: &Range<u64>| range.contains(&address) && len <= range.end - address;
        len == 0 || self.fate(|fate| fate.mapped.is_empty() || fate.mapped.iter().any(holds))
    }

    fn fate<T>(&self, use_it: impl FnOnce(&mut Fate) -> T) -> T {
        use_it(&mut self.machine.lock().processes[self.index])
    }

    fn health(&self) -> Health {
        self.fate(|fate| fate.health)
    }

    fn id(&self) -> u128 {
        self.index as u128 + 1
    }

    /// The live port that holds this name.
    fn find_name(&self, name: Name) -> Option<Arc<Seat>> {
        self.machine.open_seats().into_iter().find(|seat| seat.options.name == Some(name))
    }

    /// The live port that has this rank of this job.
    fn find_rank(&self, job: &Job, rank: usize) -> Option<Arc<Seat>> {
        self.machine.open_seats().into_iter().find(|seat| {
            seat.options.job.as_ref().is_some_and(|it| it.name() == job.name() && it.rank() == rank)
        })
    }
}

impl System for Process {
    fn open(&self, options: PortOptions) -> Result<Box<dyn Port>, Error> {
        match (&options.job, options.name) {
            (Some(job), _) if self.find_rank(job, job.rank()).is_some() => Err(job.taken()),
            (_, Some(name)) if self.find_name(name).is_some() => Err(Error::NameTaken(name)),
            _ => Ok(Box::new(SimPort::open(self, options)?)),
        }
    }
}
