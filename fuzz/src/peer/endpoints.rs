//! The parties as tagged endpoints.

use std::time::Duration;

use nearwire::{Endpoint, Message, Parts, RawBuffer, Request, SharedEndpoint, from, to};
use nearwire_shm::Mapped;

use super::host::Host;
use super::{CORRUPT, HONEST, Parties, TO_VICTIM, VICTIM};
use crate::input::Input;

enum AnyEndpoint {
    Own(Endpoint),
    Shared(SharedEndpoint),
}

/// Calls a method that both kinds of endpoint have.
macro_rules! call {
    ($endpoint:expr, $($call:tt)*) => {
        match &mut $endpoint {
            AnyEndpoint::Own(it) => it.$($call)*,
            AnyEndpoint::Shared(it) => it.$($call)*,
        }
    };
}

pub struct Endpoints {
    endpoints: [AnyEndpoint; 3],
    inboxes: [Mapped; 3],
    /// Each with its party, and whether it is part of the honest traffic.
    pending: Vec<(usize, bool, Request<RawBuffer>)>,
    /// Each with its party.
    in_parts: Vec<(usize, Request<Parts<RawBuffer>>)>,
    claims: Vec<(usize, Message)>,
}

impl Endpoints {
    /// Sends a message in parts, or takes a step in receiving one. A side is a party and its peer.
    fn operate_on_parts(
        &mut self,
        hosts: &mut [Host; 3],
        input: &mut Input<'_>,
        [(receiver, source), (sender, target)]: [(usize, usize); 2],
    ) {
        let len = hosts[VICTIM].length(input);
        let endpoint = &mut self.endpoints[receiver];
        let claim = call!(*endpoint, try_probe(from(source))).ok().flatten();
        self.claims.extend(claim.map(|message| (receiver, message)));
        let claim = self.claims.iter().rfind(|it| it.0 == receiver).map(|it| it.1);
        match (input.below(8), claim) {
            (0..=2, Some(message)) => {
                for part in 0..=input.below(4) {
                    let buffer = hosts[receiver].buffer(input, len, 0, None);
                    let read = call!(*endpoint, read_part(&message, part, buffer));
                    self.pending.push((receiver, false, read));
                }
            }
            (3, Some(message)) => drop(call!(*endpoint, consume(message))),
            (4, Some(message)) => call!(*endpoint, unprobe(message)).unwrap(),
            (5, _) if !self.in_parts.is_empty() => {
                let (party, send) = &self.in_parts[input.below(self.in_parts.len())];
                call!(self.endpoints[*party], cancel(send)).unwrap();
            }
            (6, _) if sender == CORRUPT => {
                call!(self.endpoints[sender], linger_for(Duration::ZERO)).unwrap();
            }
            _ => {
                let first = vec![1; input.pick(&[0, 24, len])];
                let parts =
                    (0..input.below(4)).map(|_| hosts[sender].buffer(input, len, 1, Some(1)));
                let parts = parts.collect();
                let send = call!(self.endpoints[sender], isend_parts(first, parts, to(target)));
                self.in_parts.push((sender, send));
            }
        }
    }
}

impl Parties for Endpoints {
    fn open(hosts: &[Host; 3]) -> Self {
        let mut endpoints = hosts.each_ref().map(|host| host.builder().open().unwrap());
        let addresses = endpoints.each_ref().map(Endpoint::address);
        for party in [HONEST, CORRUPT] {
            assert_eq!(endpoints[VICTIM].connect(&addresses[party]).unwrap(), party);
            assert_eq!(endpoints[party].connect(&addresses[VICTIM]).unwrap(), TO_VICTIM);
        }
        for party in [VICTIM, CORRUPT].into_iter().filter(|it| hosts[*it].extras.promises) {
            endpoints[party].promise_past(1);
        }
        let (inboxes, mut hosts) = (endpoints.each_mut().map(Endpoint::inbox), hosts.iter());
        let endpoints = endpoints.map(|it| match hosts.next().unwrap().extras.shared_endpoint {
            true => AnyEndpoint::Shared(it.into_shared()),
            false => AnyEndpoint::Own(it),
        });
        Self { endpoints, inboxes, pending: Vec::new(), in_parts: Vec::new(), claims: Vec::new() }
    }

    fn operate(&mut self, hosts: &mut [Host; 3], input: &mut Input<'_>) {
        let mut sides = [(VICTIM, CORRUPT), (CORRUPT, TO_VICTIM)];
        sides.rotate_left(input.below(2));
        if hosts[VICTIM].extras.parts && input.below(4) != 0 {
            return self.operate_on_parts(hosts, input, sides);
        }
        let ([(receiver, source), (sender, target)], choice) = (sides, input.below(8));
        if choice == 7 {
            let chosen = self.pending.get(input.below(16)).filter(|(_, honest, _)| !honest);
            return chosen
                .into_iter()
                .for_each(|it| call!(self.endpoints[it.0], cancel(&it.2)).unwrap());
        }
        let len = hosts[VICTIM].length(input);
        if choice != 6 {
            let buffer = hosts[sender].buffer(input, len, 1, Some(1));
            let request = call!(self.endpoints[sender], isend(buffer, to(target)));
            self.pending.push((sender, false, request));
        }
        if choice != 5 {
            let buffer =
                hosts[receiver].buffer(input, if choice == 4 { len / 2 } else { len }, 0, None);
            let request = call!(self.endpoints[receiver], irecv(buffer, from(source)));
            self.pending.push((receiver, false, request));
        }
    }

    fn fetch_honestly(&mut self, hosts: &mut [Host; 3], input: &mut Input<'_>) {
        let len = hosts[VICTIM].length(input);
        let (source, target) = (
            hosts[HONEST].buffer(input, len, 2, None),
            hosts[VICTIM].buffer(input, len, 0, Some(2)),
        );
        let send = call!(self.endpoints[HONEST], isend(source, to(TO_VICTIM)));
        let receive = call!(self.endpoints[VICTIM], irecv(target, from(HONEST)));
        self.pending.extend([(HONEST, true, send), (VICTIM, true, receive)]);
    }

    fn turn(&mut self, party: usize) {
        let endpoint = &mut self.endpoints[party];
        call!(*endpoint, progress()).unwrap();
        self.pending.retain_mut(|(owner, honest, request)| {
            let result = (*owner == party).then(|| call!(*endpoint, test(request))).flatten();
            assert!(!(*honest && matches!(result, Some(Err(_)))), "{result:?}");
            result.is_none()
        });
        self.in_parts
            .retain_mut(|(owner, send)| *owner != party || call!(*endpoint, test(send)).is_none());
    }

    fn forge(&mut self, kind: u8, head: &[u8], body: &[u8]) {
        let AnyEndpoint::Own(endpoint) = &mut self.endpoints[CORRUPT] else { unreachable!() };
        endpoint.forge(TO_VICTIM, kind, head, body);
    }

    fn inbox(&mut self, party: usize) -> Mapped {
        self.inboxes[party]
    }

    fn is_corrupt_peer_connected(&mut self) -> bool {
        !call!(self.endpoints[CORRUPT], peers()).unwrap().is_empty()
    }

    fn is_honest_work_done(&self) -> bool {
        self.pending.iter().all(|(_, honest, _)| !honest)
    }

    fn is_victim_done(&self) -> bool {
        self.pending.iter().all(|(party, ..)| *party != VICTIM)
            && self.in_parts.iter().all(|(party, _)| *party != VICTIM)
    }
}
