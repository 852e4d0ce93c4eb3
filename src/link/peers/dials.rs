//! Connecting to an address.

use std::collections::VecDeque;
use std::time::Duration;

use nearwire_shm::{Error as Obstacle, Target};

use crate::link::env::Env;
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
pub struct Dials {
    failures: Vec<(u128, Obstacle)>,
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
        let waited = env.settings.join_timeout;
        match obstacle {
            Some(Obstacle::Absent) => Ok(false),
            Some(error) if !matches!(error, Obstacle::Busy(_)) => Err(Error::of_system(error)),
            _ if env.port.now().saturating_sub(started) < waited => Ok(true),
            _ => {
                let why = obstacle.map_or("its process may be stopped".into(), |it| it.to_string());
                let text = format!("the endpoint did not answer within {waited:?}: {why}");
                Err(Error::new(ErrorKind::TimedOut, text))
            }
        }
    }

    /// An endpoint may connect to us, send and close before we have connected to it. Its number
    /// is still needed, to receive what it sent.
    pub fn departed(&self, endpoint: u128) -> Result<usize> {
        let found = self.recent.iter().rev().find(|(other, _)| *other == endpoint);
        found.map(|(_, id)| *id).ok_or_else(|| Error::of_system(Obstacle::Absent))
    }
}
