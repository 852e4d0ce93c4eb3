//! What the service thread does when a listener or a socket has something to read.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::time::Duration;

use rustix::io::Errno;

use super::fork::Fd;
use super::handshake::{admit, turn_away};
use super::line::Peer;
use super::socket::{self, Received};
use super::state::{Home, Key, Stage, State};
use super::wire::Message;
use super::{Switchboard, heap, lent, lock};
use crate::{Arrival, Error, Sleep};

/// Callers that have not yet said hello. One more pushes out the oldest, which can dial again.
const MAX_SILENT: usize = 32;
/// How often a descriptor is fetched again when this process had no room for it.
const FETCH_RETRIES: u32 = 3;

impl Switchboard {
    /// Takes one connection or message, so that no peer can keep the thread to itself.
    pub(super) fn answer(self: &Arc<Self>, key: Key, now: Duration) {
        let mut state = self.lock();
        if state.listeners.contains_key(&key) {
            return accept(&mut state, key, now);
        }
        let Some((socket, port)) = state.get(key) else { return };
        let message = match socket::receive(&socket.fd) {
            Received::Nothing => return,
            // Taking that for a hang-up would end the claims of a peer that may be copying.
            Received::Garbage if matches!(socket.stage, Stage::Open(_)) => {
                drop(state);
                return std::thread::sleep(Duration::from_millis(1));
            }
            Received::End | Received::Garbage => None,
            Received::Message(message, fds) => Some((message, fds)),
        };
        let Stage::Open(peer) = &socket.stage else { return self.shake(&mut state, key, message) };
        let (peer, home) = (Arc::clone(peer), Arc::clone(&port.home));
        match message {
            Some((message, fds)) => {
                drop(state);
                self.serve_peer(key, &home, &peer, message, fds);
            }
            None => {
                end(&mut state, key, &peer);
                let saved = state.get(key).and_then(|(it, port)| port.save_departed(it.lane?));
                drop(state);
                drop(saved);
                home.ring_news();
                if home.options.agent.parted(peer.greeting.process) {
                    self.request_chores(Duration::ZERO);
                }
            }
        }
    }

    fn serve_peer(
        &self,
        key: Key,
        home: &Home,
        peer: &Peer,
        message: Message,
        fds: Option<Vec<Fd>>,
    ) {
        let agent = &home.options.agent;
        let (token, answer) = match message {
            Message::Wake => return home.wake(Sleep::Descriptor),
            Message::Released(address) if agent.released(peer.greeting.process, address) => {
                return self.request_chores(Duration::ZERO);
            }
            Message::Fetch(token) => {
                let found = heap::descriptor(token)
                    .or_else(|| lent::descriptor(token))
                    .unwrap_or_else(|| agent.descriptor(token).and_then(|fd| Fd::new(|| Ok(fd))));
                let (answer, fd) = match found {
                    Ok(fd) => (Message::Fetched(token), Some(fd)),
                    Err(why) => (Message::FetchFailed(token, why), None),
                };
                self.lock().send(key, answer, fd);
                return;
            }
            Message::Fetched(token) => (token, fds.and_then(|mut fds| fds.pop()).map(Ok)),
            Message::FetchFailed(token, why) => (token, Some(Err(io::Error::other(why)))),
            _ => return,
        };
        let mut fetches = lock(&peer.fetches);
        let Some(fetch) = fetches.iter_mut().find(|fetch| fetch.token == token) else { return };
        if answer.is_none() && fetch.dropped < FETCH_RETRIES {
            fetch.dropped += 1;
            drop(fetches);
            return self.send(key, Message::Fetch(token));
        }
        fetch.answer = Some(answer.unwrap_or_else(|| Err(Errno::MFILE.into())));
        home.ring_news();
    }
}

fn accept(state: &mut State, key: Key, now: Duration) {
    let (port, listener) = &state.listeners[&key];
    let port = *port;
    let fd = match listener.accept() {
        Ok(fd) => fd,
        Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => return,
        Err(error) => {
            // The caller stays queued, so the listener would be reported again without end.
            state.unwatch(&listener.socket);
            state.paused.push(key);
            if let Some(port) = state.ports.get_mut(&port) {
                port.post(Arrival::Turned(Error::system("accept a connection", error)));
            }
            return;
        }
    };
    let admitted = admit(&fd);
    let Ok(new) = state.add_socket(port, fd, Stage::Silent(now)) else { return };
    if let Err(error) = admitted {
        return turn_away(state, new, error);
    }
    let silent = || {
        state.sockets.iter().filter_map(|(key, socket)| match socket.stage {
            Stage::Silent(since) => Some((since, *key)),
            _ => None,
        })
    };
    if silent().count() > MAX_SILENT
        && let Some((_, oldest)) = silent().min()
    {
        state.remove(oldest);
    }
}

/// The peer has hung up. Our side stays open until the endpoint has finished with it, because
/// closing would tell the peer that we no longer touch its memory.
fn end(state: &mut State, key: Key, peer: &Peer) {
    // Release: pairs with the Acquire in `Line::health`; the hang-up followed all that it wrote.
    peer.gone.store(crate::LOST, Release);
    state.unlink(key);
    let Some(socket) = state.sockets.get_mut(&key) else { return };
    socket.ended = true;
    socket.unsent.clear();
    if socket.dropped {
        state.remove(key);
    } else {
        state.unwatch(&state.sockets[&key].fd);
    }
}
