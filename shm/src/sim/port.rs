//! Simulated ports and lines. A dial connects at once, and memory is simply this process's.
#![allow(unsafe_code, reason = "views an inbox, and copies where the kernel would")]

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::Poll;
use std::time::Duration;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use super::{Booth, Machine, Point, Process};
use crate::linux::heap::FarSegment;
use crate::mailbox::Doorbell;
use crate::{
    Address, Arrival, Connection, CopyError, Error, Health, Job, Layout, Line, MAX_LANES, Mapped,
    Port, PortOptions, Sleep, Stretch, Stretches, Target, Wake,
};

/// The unchanging part of a port.
#[derive(Debug)]
pub(super) struct Seat {
    pub index: usize,
    pub process: Process,
    pub options: PortOptions,
    memory: Inbox,
}

/// It asks the kernel itself, because a sanitizer's `mmap` remaps its own shadow of the whole range
/// each time.
#[derive(Debug)]
struct Inbox(Mapped);

impl Inbox {
    fn new() -> io::Result<Self> {
        let (len, access) = (Layout::STANDARD.bytes(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks an unused address.
        let base = unsafe { mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE) }?;
        let base = NonNull::new(base.cast()).ok_or(rustix::io::Errno::NOMEM)?;
        // SAFETY: whoever is given the view is also given a line, which holds the seat.
        Ok(Self(unsafe { Mapped::new(base, len) }))
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        // SAFETY: the mapping is its own, and the last line to it has gone.
        _ = unsafe { munmap(self.0.as_ptr().cast(), Layout::STANDARD.bytes()) };
    }
}

impl Seat {
    fn inbox(&self) -> Mapped {
        self.memory.0
    }

    pub fn ring_news(&self) {
        if Doorbell::new(&self.inbox(), &Layout::STANDARD).ring_news().is_some() {
            self.process.wake();
        }
    }

    fn rank(&self) -> usize {
        self.options.job.as_ref().map_or(0, Job::rank)
    }

    fn size(&self) -> usize {
        self.options.job.as_ref().map_or(1, Job::size)
    }

    fn machine(&self) -> &Machine {
        &self.process.machine
    }

    fn post(&self, arrival: Arrival) {
        self.machine().lock().ports[self.index].arrivals.push_back(arrival);
        self.ring_news();
    }
}

pub(super) struct SimPort(Arc<Seat>);

impl SimPort {
    pub fn open(process: &Process, options: PortOptions) -> Result<Self, Error> {
        let memory = Inbox::new().map_err(|error| Error::system("create an inbox", error))?;
        let mut world = process.machine.lock();
        let index = world.ports.len();
        let seat = Arc::new(Seat { index, process: process.clone(), options, memory });
        world.ports.push(Booth {
            seat: Arc::downgrade(&seat),
            arrivals: VecDeque::new(),
            lanes: (0..seat.size()).map(|lane| (lane == seat.rank()).then_some(index)).collect(),
            chores_due: false,
            closed: false,
        });
        Ok(Self(seat))
    }
}

/// The connection of `near` to `far`. `hung_up` has the flag of each, in that order.
fn connection(
    [near, far]: [&Arc<Seat>; 2],
    [lane, remote_lane]: [usize; 2],
    hung_up: [&Arc<AtomicBool>; 2],
) -> Connection {
    Connection {
        lane,
        remote_lane,
        endpoint: far.index as u128 + 1,
        process: far.process.id(),
        abilities: far.options.abilities,
        light_fences: false,
        inbox: far.inbox(),
        line: Arc::new(SimLine {
            near: Arc::clone(near),
            far: Arc::clone(far),
            lanes: [lane, remote_lane],
            hung_up: hung_up.map(Arc::clone),
            asked: Mutex::default(),
        }),
    }
}

impl Port for SimPort {
    fn address(&self) -> Address {
        Address { endpoint: self.0.index as u128 + 1, machine: 1 }
    }

    fn loopback(&self) -> Connection {
        connection([&self.0; 2], [self.0.rank(); 2], [&Arc::default(), &Arc::default()])
    }

    fn reserve(&self, _: Range<usize>) -> Result<(), Error> {
        let left = self.0.process.fate(|fate| spend(&mut fate.reservations_left));
        left.ok_or_else(|| Error::system("reserve shared memory", rustix::io::Errno::NOMEM))
    }

    fn dial(&self, target: Target) -> Result<(), Error> {
        let (near, machine) = (&self.0, self.0.machine());
        let far = match (target, &near.options.job) {
            (Target::Rank(rank), Some(job)) => near.process.find_rank(job, rank),
            (Target::Endpoint(id), _) => {
                machine.open_seats().into_iter().find(|seat| seat.index as u128 + 1 == id)
            }
            (Target::Name(name), _) => {
                let holder = near.process.find_name(name).ok_or(Error::Absent)?;
                near.post(Arrival::Found(name, holder.index as u128 + 1));
                return Ok(());
            }
            (Target::Rank(_), None) => None,
        };
        let far = &far.ok_or(Error::Absent)?;
        let by_rank = matches!(target, Target::Rank(_));
        if by_rank && near.size() != far.size() {
            let disagree = |a: &Seat, b: &Seat| Error::SizeMismatch {
                ours: a.size(),
                rank: b.rank(),
                theirs: b.size(),
            };
            far.post(Arrival::Turned(disagree(far, near)));
            return Err(disagree(near, far));
        }
        let mut world = machine.lock();
        if world.ports[near.index].lanes.contains(&Some(far.index)) {
            return Ok(());
        }
        if [near, far]
            .iter()
            .any(|seat| !by_rank && world.ports[seat.index].lanes.len() == MAX_LANES)
        {
            return Err(Error::Limit("the simulation has used every lane of an endpoint".into()));
        }
        let [here, there] = [(near, far), (far, near)].map(|(owner, sender)| {
            let lanes = &mut world.ports[owner.index].lanes;
            let lane = if by_rank { sender.rank() } else { lanes.len() };
            lanes.resize(lanes.len().max(lane + 1), None);
            lanes[lane] = Some(sender.index);
            lane
        });
        drop(world);
        let (ours, theirs) = (&Arc::default(), &Arc::default());
        near.post(Arrival::Connected(connection([near, far], [here, there], [ours, theirs])));
        far.post(Arrival::Connected(connection([far, near], [there, here], [theirs, ours])));
        Ok(())
    }

    fn arrival(&self) -> Option<Arrival> {
        self.0.machine().lock().ports[self.0.index].arrivals.pop_front()
    }

    fn now(&self) -> Duration {
        self.0.machine().look_at_clock()
    }

    fn coarse_now(&self) -> Duration {
        self.0.machine().reach(Point::Polling);
        self.now()
    }

    fn yield_now(&self) {
        self.0.machine().reach(Point::Yielding);
    }

    fn sleep(&self, limit: Duration) {
        if !self.0.machine().reach(Point::Sleeping(limit)) {
            self.0.machine().advance(limit);
        }
    }

    fn interrupt(&self) {
        self.0.ring_news();
    }

    fn descriptor(&self) -> Result<BorrowedFd<'_>, Error> {
        Err(Error::Invalid("a simulated endpoint has no pollable descriptor".into()))
    }

    fn clear_descriptor(&self) {}

    fn heavy_fence(&self) -> bool {
        false
    }

    fn request_chores(&self, _within: Duration) {
        self.0.machine().lock().ports[self.0.index].chores_due = true;
    }

    fn announce_release(&self, address: u64) {
        self.0.machine().announce(&self.0, address);
    }
}

impl Drop for SimPort {
    fn drop(&mut self) {
        let mut world = self.0.machine().lock();
        world.ports[self.0.index].closed = true;
        // Lines lock the world as they drop.
        let unclaimed = std::mem::take(&mut world.ports[self.0.index].arrivals);
        drop(world);
        drop(unclaimed);
    }
}

fn spend(left: &mut u64) -> Option<()> {
    left.checked_sub(1).map(|less| *left = less)
}

struct SimLine {
    near: Arc<Seat>,
    far: Arc<Seat>,
    lanes: [usize; 2],
    hung_up: [Arc<AtomicBool>; 2],
    /// Descriptors that were asked for, and will be there at the next call.
    asked: Mutex<Vec<u64>>,
}

impl SimLine {
    /// The answer to a request is there at the second call.
    fn ask(&self, token: u64) -> Poll<()> {
        let mut asked = self.asked.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(at) = asked.iter().position(|other| *other == token) else {
            asked.push(token);
            self.near.ring_news();
            return Poll::Pending;
        };
        asked.remove(at);
        Poll::Ready(())
    }

    /// # Safety
    /// Both ranges must be valid host memory, or mapped with no access.
    unsafe fn copy(
        &self,
        call: &'static str,
        stretches: Stretches<'_>,
        writes: bool,
    ) -> Result<(), CopyError> {
        let failed = |code| CopyError { call, source: io::Error::from_raw_os_error(code) };
        self.near.machine().reach(Point::Copying);
        self.near.process.fate(|fate| spend(&mut fate.copies_left)).ok_or(failed(libc::EPERM))?;
        if self.health() == Health::Gone {
            return Err(failed(libc::ESRCH));
        }
        for Stretch { remote, local, len } in stretches.filter(|it| it.len != 0) {
            if !self.far.process.has_mapped(remote, len) {
                return Err(failed(libc::EFAULT));
            }
            let [from, to] = if writes { [local, remote] } else { [remote, local] };
            // SAFETY: the caller's promise.
            unsafe { ptr::copy(from as *const u8, to as *mut u8, len as usize) };
        }
        self.near.machine().reach(Point::Copying);
        Ok(())
    }
}

impl Wake for SimLine {
    fn wake(&self, _: Sleep) {
        self.far.process.wake();
    }
}

impl Line for SimLine {
    fn health(&self) -> Health {
        // Acquire: pairs with the Release in `hang_up`.
        let hung_up = self.hung_up[1].load(Acquire);
        match self.far.process.health() {
            _ if hung_up => Health::Gone,
            // A process does not live to act on the news of its own death.
            Health::Dying if self.far.process.id() == self.near.process.id() => Health::Alive,
            health => health,
        }
    }

    unsafe fn read(&self, stretches: Stretches<'_>) -> Result<(), CopyError> {
        // SAFETY: the peer is in this process, and holds its buffer for the transfer.
        unsafe { self.copy("process_vm_readv", stretches, false) }
    }

    unsafe fn write(&self, stretches: Stretches<'_>) -> Result<(), CopyError> {
        // SAFETY: as above.
        unsafe { self.copy("process_vm_writev", stretches, true) }
    }

    fn keep_inbox(&self) -> Box<dyn std::any::Any + Send> {
        Box::new(Arc::clone(&self.far))
    }

    fn fetch(&self, token: u64) -> Poll<io::Result<OwnedFd>> {
        self.ask(token).map(|()| self.far.options.agent.descriptor(token).map_err(io::Error::other))
    }

    /// A mapping takes one of the process's reservations, so that it can be made to fail.
    fn open_heap(&self, segment: u8) -> Poll<io::Result<FarSegment>> {
        self.ask(!u64::from(segment)).map(|()| {
            let granted = self.near.process.fate(|fate| spend(&mut fate.reservations_left));
            granted.ok_or(rustix::io::Errno::NOMEM)?;
            FarSegment::own(segment)
        })
    }

    fn hang_up(&self) {
        // Release: pairs with the Acquire in `health`.
        if self.hung_up[0].swap(true, Release) || self.near.index == self.far.index {
            return;
        }
        let mut world = self.near.machine().lock();
        for (seat, lane) in [&self.near, &self.far].into_iter().zip(self.lanes) {
            // Still in use, but leading nowhere, so that the two can connect afresh.
            world.ports[seat.index].lanes[lane] = Some(usize::MAX);
        }
        drop(world);
        if self.far.process.health() == Health::Alive {
            self.far.options.agent.parted(self.near.process.id());
        }
        self.far.ring_news();
    }
}

impl Drop for SimLine {
    fn drop(&mut self) {
        self.hang_up();
    }
}
