//! Connecting to an address.

use std::collections::VecDeque;
use std::time::Duration;

use nearwire_shm::{Error as Obstacle, Name, Target};

use crate::link::env::Env;
use crate::{Error, ErrorKind, Result};

/// The question of who holds a name.
struct Lookup {
    name: Name,
    asked: Duration,
    answer: Option<Result<u128, Obstacle>>,
}

#[derive(Default)]
pub struct Dials {
    failures: Vec<(u128, Obstacle)>,
    lookups: Vec<Lookup>,
    /// The endpoints that have connected by address lately, each with its number.
    recent: VecDeque<(u128, usize)>,
}

impl Dials {
    pub fn connected(&mut self, endpoint: u128, peer: usize) {
        if self.recent.len() == crate::MAX_RANKS {
            self.recent.pop_front();
        }
        self.recent.push_back((endpoint, peer));
    }

    pub fn failed(&mut self, endpoint: u128, why: Obstacle) {
        self.failures.push((endpoint, why));
    }

    /// One step of a dial that began at `started`. False if there is no such endpoint.
    pub fn dial(&mut self, endpoint: u128, started: Duration, env: &Env) -> Result<bool> {
        let obstacle = match self.failures.extract_if(.., |it| it.0 == endpoint).last() {
            Some((_, error)) => Some(error),
            None => env.port.dial(Target::Endpoint(endpoint)).err(),
        };
        match obstacle {
            Some(Obstacle::Absent) => Ok(false),
            _ => go_on(obstacle, started, env).map(|()| true),
        }
    }

    /// One step of finding the endpoint that has held a name at some time since `started`.
    pub fn look_up(&mut self, name: Name, started: Duration, env: &Env) -> Result<Option<u128>> {
        let is_stale = |it: &Lookup| it.answer.is_some() && it.asked < started;
        self.lookups.retain(|it| it.name != name || !is_stale(it));
        let obstacle = match self.lookups.iter().position(|it| it.name == name) {
            Some(at) => match self.lookups[at].answer {
                Some(Ok(endpoint)) => return Ok(Some(endpoint)),
                Some(Err(_)) => self.lookups.swap_remove(at).answer.and_then(Result::err),
                None => None,
            },
            None => {
                let lookup = Lookup { name, asked: env.port.now(), answer: None };
                env.port.dial(Target::Name(name)).map(|()| self.lookups.push(lookup)).err()
            }
        };
        go_on(obstacle, started, env).map(|()| None)
    }

    pub fn answered(&mut self, name: Name, answer: Result<u128, Obstacle>) {
        if let Some(lookup) = self.lookups.iter_mut().find(|it| it.name == name) {
            lookup.answer = Some(answer);
        }
    }

    pub fn forget(&mut self, name: Name) {
        self.lookups.retain(|it| it.name != name);
    }

    /// An endpoint may connect to us, send and close before we have connected to it. Its number
    /// is still needed, to receive what it sent.
    pub fn departed(&self, endpoint: u128) -> Result<usize> {
        let found = self.recent.iter().rev().find(|(other, _)| *other == endpoint);
        found.map(|(_, id)| *id).ok_or_else(|| Error::of_system(Obstacle::Absent))
    }
}

/// Fails if a dial that began at `started` has no more time, or has met what will not pass.
fn go_on(obstacle: Option<Obstacle>, started: Duration, env: &Env) -> Result<()> {
    let waited = env.settings.join_timeout;
    let text = match obstacle {
        Some(error) if !matches!(error, Obstacle::Busy(_) | Obstacle::Absent) => {
            return Err(Error::of_system(error));
        }
        _ if env.port.now().saturating_sub(started) < waited => return Ok(()),
        Some(Obstacle::Absent) => format!(
            "no endpoint took that name within {waited:?}; start it as this user and with the same \
             NEARWIRE_DIR, or raise NEARWIRE_JOIN_TIMEOUT"
        ),
        _ => {
            let why = obstacle.map_or("its process may be stopped".into(), |it| it.to_string());
            format!("the endpoint did not answer within {waited:?}: {why}")
        }
    };
    Err(Error::new(ErrorKind::TimedOut, text))
}
