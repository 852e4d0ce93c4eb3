//! The loop of the service thread.

use std::mem::MaybeUninit;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use rustix::event::{EventfdFlags, epoll, eventfd};

use super::chores::ChoreTimer;
use super::fork::Fd;
use super::kernel_copy::Token;
use super::life::Life;
use super::port::clock;
use super::state::{Key, Stage, State};
use super::wire::{Greeting, Message};
use super::{fence, futex, identity};
use crate::{Error, Layout};

/// How often the thread wakes while it has retries or an event loop to look after.
const TICK: Duration = Duration::from_millis(40);
pub(super) const KICK: Key = 0;

/// Answers the sockets of every port in this process.
///
/// One thread must run [`serve`](Self::serve) for as long as there are ports. It holds the word
/// by which peers know that this process lives, and no peer can block it.
#[derive(Debug)]
pub struct Switchboard {
    state: Mutex<State>,
    epoll: Arc<Fd>,
    kick: Fd,
    stop: AtomicBool,
    chores: ChoreTimer,
    pub(super) life: Life,
    pub(super) process: u128,
    pub(super) light_fences: bool,
    _token: Token,
}

impl Switchboard {
    /// Makes one, with no ports and no thread.
    pub fn new() -> Result<Arc<Self>, Error> {
        let make = || -> std::io::Result<Self> {
            let epoll = Arc::new(Fd::new(|| epoll::create(epoll::CreateFlags::CLOEXEC))?);
            let (token, process) = (Token::new()?, identity::random()?);
            let light_fences = fence::register();
            let greeting = Greeting {
                process,
                layout: Layout::STANDARD.fingerprint(),
                token_address: token.address(),
                token: token.value,
                light_fences: light_fences.into(),
                ..Greeting::zeroed()
            };
            Ok(Self {
                state: Mutex::new(State {
                    epoll: Arc::clone(&epoll),
                    greeting,
                    ports: Default::default(),
                    listeners: Default::default(),
                    sockets: Default::default(),
                    paused: Vec::new(),
                    clogged: Vec::new(),
                    abandoned: Default::default(),
                    last_key: KICK,
                }),
                epoll,
                kick: new_eventfd()?,
                stop: AtomicBool::new(false),
                chores: ChoreTimer::new(),
                life: Life::new()?,
                process,
                light_fences,
                _token: token,
            })
        };
        let board = make().map_err(|error| Error::system("set up the service thread", error))?;
        board.lock().watch(&board.kick, KICK)?;
        Ok(Arc::new(board))
    }

    /// Serves until [`stop`](Self::stop). The thread must end when this returns, and be joined
    /// before the switchboard is dropped.
    pub fn serve(self: &Arc<Self>) {
        self.life.hold();
        let (start, mut next_tick, mut worker) = (Instant::now(), None, None);
        // Relaxed: the kick that follows the store makes us look again.
        while !self.stop.load(Relaxed) {
            let lacks_worker = |worker: &Option<_>| worker.is_none() && self.chores.is_set();
            if lacks_worker(&worker) {
                // It inherits this thread's signal mask. After a failure, each tick tries again.
                let (board, thread) = (Arc::clone(self), thread::Builder::new());
                worker =
                    thread.name("nearwire-chores".into()).spawn(move || board.do_chores()).ok();
            }
            if next_tick.is_none() && (lacks_worker(&worker) || self.needs_ticks()) {
                next_tick = Some(start.elapsed() + TICK);
            }
            let limit = next_tick.map(|at| futex::timespec(at.saturating_sub(start.elapsed())));
            let mut space = [MaybeUninit::uninit(); 32];
            match epoll::wait(&*self.epoll, &mut space, limit.as_ref()) {
                Ok((events, _)) => events.iter().for_each(|event| match event.data.u64() {
                    KICK => drop(rustix::io::read(&self.kick, &mut [0; 8])),
                    key => self.answer(key, start.elapsed()),
                }),
                // Ending the thread would tell peers that we have died, so it only slows down.
                Err(_) => thread::sleep(Duration::from_millis(1)),
            }
            if next_tick.take_if(|at| *at <= start.elapsed()).is_some() {
                self.tick();
            }
        }
        // A panic of the thread has been reported already.
        drop(worker.inspect(|worker| worker.thread().unpark()).map(JoinHandle::join));
    }

    fn do_chores(&self) {
        let round = || {
            let state = self.lock();
            let agents = state.ports.values().map(|port| Arc::clone(&port.home.options.agent));
            let agents: Vec<_> = agents.collect();
            drop(state);
            agents.iter().filter_map(|agent| agent.chores(clock(libc::CLOCK_MONOTONIC))).min()
        };
        // Relaxed: the unpark that follows the store makes it look again.
        self.chores.run(|| self.stop.load(Relaxed), round);
    }

    /// Makes [`serve`](Self::serve) return.
    pub fn stop(&self) {
        // Relaxed: see `serve`.
        self.stop.store(true, Relaxed);
        self.kick();
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        super::lock(&self.state)
    }

    pub(super) fn kick(&self) {
        // It fails only when the count is full, and then it is readable already.
        let _ = rustix::io::write(&self.kick, &1_u64.to_ne_bytes());
    }

    pub(super) fn send(&self, key: Key, message: Message) {
        if self.lock().send(key, message, None) {
            self.kick();
        }
    }

    pub(super) fn request_chores(&self, within: Duration) {
        if self.chores.request(within) {
            self.kick();
        }
    }

    pub(super) fn announce_release(&self, address: u64) {
        let mut state = self.lock();
        let is_open = |stage: &Stage| matches!(stage, Stage::Open(_));
        let open = state.sockets.iter().filter(|(_, socket)| is_open(&socket.stage));
        for key in open.map(|(key, _)| *key).collect::<Vec<_>>() {
            if state.send(key, Message::Released(address), None) {
                self.kick();
            }
        }
    }

    fn needs_ticks(&self) -> bool {
        let state = self.lock();
        !state.paused.is_empty()
            || !state.clogged.is_empty()
            || !state.abandoned.is_empty()
            || state.ports.values().any(|port| port.home.pollable.get().is_some())
    }

    pub(super) fn tick(&self) {
        let mut guard = self.lock();
        let state = &mut *guard;
        state.clogged.retain(|key| state.sockets.get_mut(key).is_some_and(|it| !it.flush()));
        state.abandoned.retain(|key| {
            let stage = state.sockets.get(key).map(|socket| &socket.stage);
            matches!(stage, Some(Stage::Open(peer)) if peer.age_fetches())
        });
        for key in std::mem::take(&mut state.paused) {
            if state.listeners.get(&key).is_some_and(|it| state.watch(&it.1.socket, key).is_err()) {
                state.paused.push(key);
            }
        }
        // An endpoint that sleeps on its futex wakes by itself to look at its peers' pulses.
        for socket in state.sockets.values() {
            if let (Stage::Open(peer), Some(port)) = (&socket.stage, state.ports.get(&socket.port))
                && port.home.pollable.get().is_some()
                && peer.pulse.has_stopped()
                // Relaxed: only this thread uses it.
                && !peer.mourned.swap(true, Relaxed)
            {
                port.home.ring_news();
            }
        }
    }
}

pub(super) fn new_eventfd() -> rustix::io::Result<Fd> {
    Fd::new(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))
}
