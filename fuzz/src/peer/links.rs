//! The parties as links.

use nearwire::link::{Access, Event, Exposure, Key, Link, Operation};
use nearwire_shm::Mapped;

use super::host::Host;
use super::{CORRUPT, HONEST, Parties, TO_VICTIM, VICTIM};
use crate::input::Input;

/// The context of an honest transfer. All others have zero.
const HONESTLY: u64 = 1;

pub struct Links {
    links: [Link; 3],
    exposures: Vec<(usize, Exposure)>,
    operations: Vec<(usize, Operation)>,
    /// The events that the victim is owed, by context.
    owed: [usize; 2],
}

impl Links {
    fn owe(&mut self, party: usize) {
        self.owed[0] += usize::from(party == VICTIM);
    }

    fn transfer(
        &mut self,
        hosts: &mut [Host; 3],
        input: &mut Input<'_>,
        party: usize,
        peer: usize,
    ) {
        let (owner, len, put) =
            (VICTIM + CORRUPT - party, hosts[VICTIM].length(input), input.flag());
        let exposed = hosts[owner].buffer(input, len, 1, (!put).then_some(1));
        let access = if put { Access::ReadWrite } else { Access::Read };
        let exposure = self.links[owner].expose(exposed, access, 0).unwrap();
        let mut key = exposure.key().to_bytes();
        self.exposures.push((owner, exposure));
        self.owe(owner);
        if party == VICTIM && input.below(4) == 3 {
            input.damage(&mut key);
        }
        let Ok(key) = Key::from_bytes(&key) else { return };
        let offset = input.pick(&[0, len / 3]);
        let (buffer, link) =
            (hosts[party].buffer(input, len - offset, 3, put.then_some(3)), &mut self.links[party]);
        let start = if put { Link::put } else { Link::get };
        // SAFETY: the buffer outlives the link. A damaged key is another process's, whose simulated
        // kernel and driver check every address.
        if let Ok(operation) = unsafe { start(link, peer, &key, offset as u64, buffer, 0) } {
            self.operations.push((party, operation));
            self.owe(party);
        }
    }
}

impl Parties for Links {
    fn open(hosts: &[Host; 3]) -> Self {
        let mut links = hosts.each_ref().map(|host| host.builder().open_link().unwrap());
        let addresses = links.each_ref().map(Link::address);
        for party in [HONEST, CORRUPT] {
            assert_eq!(links[VICTIM].connect(&addresses[party]).unwrap(), party);
            assert_eq!(links[party].connect(&addresses[VICTIM]).unwrap(), TO_VICTIM);
        }
        Self { links, exposures: Vec::new(), operations: Vec::new(), owed: [0; 2] }
    }

    fn operate(&mut self, hosts: &mut [Host; 3], input: &mut Input<'_>) {
        let (party, peer) = input.pick(&[(VICTIM, CORRUPT), (CORRUPT, TO_VICTIM)]);
        match input.below(10) {
            6 => drop(self.links[party].send(peer, 0, &vec![1; hosts[VICTIM].length(input)])),
            7 if self.links[party].flush(peer, 0).is_ok() => self.owe(party),
            8 if !self.exposures.is_empty() => {
                let (owner, exposure) = self.exposures.remove(input.below(self.exposures.len()));
                self.links[owner].withdraw(exposure).unwrap();
            }
            9 if !self.operations.is_empty() => {
                let (party, operation) = input.pick(&self.operations);
                self.links[party].cancel(operation).unwrap();
            }
            _ => self.transfer(hosts, input, party, peer),
        }
    }

    fn fetch_honestly(&mut self, hosts: &mut [Host; 3], input: &mut Input<'_>) {
        let len = hosts[VICTIM].length(input);
        let (source, target) = (
            hosts[HONEST].buffer(input, len, 2, None),
            hosts[VICTIM].buffer(input, len, 0, Some(2)),
        );
        let exposure = self.links[HONEST].expose(source, Access::Read, 0).unwrap();
        // SAFETY: the key is as the link made it, and the buffer outlives the link.
        unsafe { self.links[VICTIM].get(HONEST, exposure.key(), 0, target, HONESTLY) }.unwrap();
        self.owed[HONESTLY as usize] += 1;
    }

    fn turn(&mut self, party: usize) {
        for _ in 0..4 {
            let context = match self.links[party].poll().unwrap() {
                Some(Event::Record { .. }) => {
                    assert!(self.links[party].payload().to_vec().len() <= Link::MAX_RECORD);
                    continue;
                }
                Some(Event::Transferred { context, result, .. }) => {
                    assert!(context != HONESTLY || result.is_ok(), "{result:?}");
                    context
                }
                Some(Event::Flushed { context, .. } | Event::Withdrawn { context, .. }) => context,
                _ => continue,
            };
            let owed = &mut self.owed[context as usize];
            *owed = owed.checked_sub((party == VICTIM).into()).expect("an operation ended twice");
        }
    }

    fn forge(&mut self, kind: u8, head: &[u8], body: &[u8]) {
        self.links[CORRUPT].forge(TO_VICTIM, kind, head, body);
    }

    fn inbox(&mut self, party: usize) -> Mapped {
        self.links[party].inbox()
    }

    fn is_corrupt_peer_connected(&mut self) -> bool {
        self.links[CORRUPT].reserve(TO_VICTIM, 0).is_ok()
    }

    fn is_honest_work_done(&self) -> bool {
        self.owed[HONESTLY as usize] == 0
    }

    fn wind_up(&mut self) {
        for (_, exposure) in self.exposures.extract_if(.., |(owner, _)| *owner == VICTIM) {
            self.links[VICTIM].withdraw(exposure).unwrap();
        }
    }

    fn is_victim_done(&self) -> bool {
        self.owed == [0; 2]
    }
}
