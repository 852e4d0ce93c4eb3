//! A victim, an honest peer and a corrupt one, on the simulated machine.
//!
//! The corrupt peer is a real endpoint or link, so transfers get under way on every rung, and
//! [`Vandal`] damages what it writes. The victim must not panic or write outside its receive
//! buffers, must go on serving the honest peer, and must end every operation once the corrupt
//! peer has died.

mod endpoints;
mod host;
mod links;
mod vandal;

use std::time::Duration;

use nearwire::sim::Machine;
use nearwire_shm::Mapped;

use crate::input::Input;
use host::{Extras, Host};
use vandal::Vandal;

const VICTIM: usize = 0;
const HONEST: usize = 1;
const CORRUPT: usize = 2;
/// Each party's number at the victim is its index, and the victim's at the others is this.
const TO_VICTIM: usize = 1;
const MAX_STEPS: usize = 120;
/// Turns within which anything that can end has ended.
const PATIENCE: usize = 2000;

/// The three parties, as endpoints or as links.
trait Parties: Sized {
    fn open(hosts: &[Host; 3]) -> Self;
    /// Starts or withdraws an operation between the victim and the corrupt peer.
    fn operate(&mut self, hosts: &mut [Host; 3], input: &mut Input<'_>);
    /// Starts a transfer from the honest peer to the victim, which must succeed.
    fn fetch_honestly(&mut self, hosts: &mut [Host; 3], input: &mut Input<'_>);
    fn turn(&mut self, party: usize);
    fn forge(&mut self, kind: u8, head: &[u8], body: &[u8]);
    fn inbox(&mut self, party: usize) -> Mapped;
    fn is_corrupt_peer_connected(&mut self) -> bool;
    fn is_honest_work_done(&self) -> bool;
    /// Withdraws the victim's exposures.
    fn wind_up(&mut self) {}
    fn is_victim_done(&self) -> bool;
}

pub fn endpoint(bytes: &[u8]) {
    run::<endpoints::Endpoints>(&mut Input(bytes));
}

pub fn link(bytes: &[u8]) {
    run::<links::Links>(&mut Input(bytes));
}

fn run<P: Parties>(input: &mut Input<'_>) {
    let (machine, extras, options) = (Machine::new(), input.byte(), input.byte());
    let mut hosts = [VICTIM, HONEST, CORRUPT]
        .map(|party| Host::new(&machine, options, Extras::of(extras, party == CORRUPT)));
    // After a panic, dropping them would wait for claims that nobody will end.
    let mut parties = std::mem::ManuallyDrop::new(P::open(&hosts));
    let mut vandal = Vandal::new(parties.inbox(VICTIM), parties.inbox(CORRUPT));
    let mut operations = 0;
    for _ in 0..MAX_STEPS {
        if input.is_empty() {
            break;
        }
        match input.below(16) {
            0..=2 if operations < 12 => {
                operations += 1;
                parties.operate(&mut hosts, input);
            }
            3 if operations < 12 => {
                operations += 1;
                parties.fetch_honestly(&mut hosts, input);
            }
            0..=5 => parties.turn(VICTIM),
            6 | 7 => parties.turn(CORRUPT),
            8 => {
                machine.advance(Duration::from_millis(1));
                for _ in 0..=input.below(8) {
                    [VICTIM, HONEST, CORRUPT].into_iter().for_each(|party| parties.turn(party));
                    vandal.watch();
                }
            }
            9 | 10 => vandal.damage_record(input),
            11..=13 => {
                let (kind, head, body) = vandal.forgery(input);
                parties.forge(kind, &head, &body);
            }
            14 => vandal.damage_lane(input),
            // A peer that has hung up has promised to touch nothing, and its seats are cleared once.
            _ if parties.is_corrupt_peer_connected() => vandal.damage_claim(input),
            _ => {}
        }
        vandal.watch();
    }
    let settle = |parties: &mut P, is_done: fn(&P) -> bool, what: &str| {
        let ended = (0..PATIENCE).any(|turn| {
            machine.advance(Duration::from_millis(1));
            [VICTIM, HONEST].into_iter().for_each(|party| parties.turn(party));
            turn > 2 && is_done(parties)
        });
        assert!(ended, "{what}");
    };
    parties.fetch_honestly(&mut hosts, input);
    settle(&mut parties, P::is_honest_work_done, "the honest peer is held up");
    hosts[CORRUPT].process.kill();
    parties.wind_up();
    settle(&mut parties, P::is_victim_done, "an operation outlives the corrupt peer");
    hosts[VICTIM].check();
    vandal.clear_up();
    drop(std::mem::ManuallyDrop::into_inner(parties));
    hosts[VICTIM].check_driver();
}
