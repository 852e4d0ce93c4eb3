//! The loop of the service thread.

use std::mem::MaybeUninit;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use rustix::event::{EventfdFlags, epoll, eventfd};

use super::fork::Fd;
use super::kernel_copy::Token;
use super::life::Life;
use super::state::{Key, Stage, State};
use super::wire::{Greeting, MAX_FREED, Message};
use super::{fence, futex, identity};
use crate::{Error, Layout};

/// How often the thread wakes while it has retries, chores or an event loop to look after.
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
    chores_due: AtomicBool,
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
                    last_key: KICK,
                }),
                epoll,
                kick: new_eventfd()?,
                stop: AtomicBool::new(false),
                chores_due: AtomicBool::new(false),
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
        let (start, mut next_tick) = (Instant::now(), None);
        // Relaxed: the kick that follows the store makes us look again.
        while !self.stop.load(Relaxed) {
            if next_tick.is_none() && self.needs_ticks() {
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
                Err(_) => std::thread::sleep(Duration::from_millis(1)),
            }
            if next_tick.take_if(|at| *at <= start.elapsed()).is_some() {
                self.tick();
            }
        }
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

    pub(super) fn request_chores(&self) {
        // SeqCst, here and in `tick`: either the chores see the caller's new work, or the caller
        // sees that they are no longer due.
        std::sync::atomic::fence(SeqCst);
        if !self.chores_due.load(SeqCst) && !self.chores_due.swap(true, SeqCst) {
            self.kick();
        }
    }

    pub(super) fn announce_freed(&self, ids: &[u64]) {
        let mut state = self.lock();
        let is_open = |stage: &Stage| matches!(stage, Stage::Open(_));
        let open = state.sockets.iter().filter(|(_, socket)| is_open(&socket.stage));
        for key in open.map(|(key, _)| *key).collect::<Vec<_>>() {
            for some in ids.chunks(MAX_FREED) {
                if state.send(key, Message::Freed(some.to_vec()), None) {
                    self.kick();
                }
            }
        }
    }

    fn needs_ticks(&self) -> bool {
        let state = self.lock();
        self.chores_due.load(SeqCst)
            || !state.paused.is_empty()
            || !state.clogged.is_empty()
            || state.ports.values().any(|port| port.home.pollable.get().is_some())
    }

    pub(super) fn tick(&self) {
        let mut guard = self.lock();
        let state = &mut *guard;
        state.clogged.retain(|key| state.sockets.get_mut(key).is_some_and(|it| !it.flush()));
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
        let agents = state.ports.values().map(|port| Arc::clone(&port.home.options.agent));
        let agents: Vec<_> = agents.collect();
        drop(guard);
        if self.chores_due.swap(false, SeqCst) {
            std::sync::atomic::fence(SeqCst);
            for chores in agents.iter().map(|agent| agent.chores()) {
                self.announce_freed(&chores.freed);
                self.chores_due.fetch_or(chores.again, SeqCst);
            }
        }
    }
}

pub(super) fn new_eventfd() -> rustix::io::Result<Fd> {
    Fd::new(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))
}
