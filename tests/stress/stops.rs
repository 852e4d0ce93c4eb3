//! A rank is stopped and resumed at random instants.

use std::sync::Arc;
use std::time::{Duration, Instant};

use nearwire::{from, to};
use rustix::process::{Signal, kill_process};

use crate::measure::{self, random, reported};
use crate::support::{Cast, Rank, assert_pattern, pattern};
use crate::traffic::{ROUND, Traffic};

const BYSTANDER: usize = 1;
const SLEEPER: usize = 2;
/// At every eighth stop, more eager messages go to the stopped rank than staging can hold.
const FLOOD_EVERY: u64 = 8;
const FLOOD: u64 = 48;
const FLOOD_LEN: usize = 16_000;
const FLOOD_TAG: u64 = 1;

#[test]
fn a_stopped_rank_loses_nothing_and_stalls_no_other_pair() {
    let stops = measure::size("STRESS_STOPS", 32);
    let cast = Cast::new(3).deadline(Duration::from_secs(120 + stops));
    let logs = cast.run(|rank| {
        let mut traffic = Traffic::join(rank);
        match rank.rank {
            0 => interrupt(rank, &mut traffic, stops),
            SLEEPER => take_floods(&mut traffic, stops.div_ceil(FLOOD_EVERY) * FLOOD),
            _ => {}
        }
        while !rank.is_posted("over") {
            traffic.step();
        }
        traffic.finish();
        assert_eq!(traffic.lost, None);
        traffic.close();
    });
    let [stops, held] = ["stops", "held"].map(|word| reported(logs.as_ref().unwrap(), word)[0]);
    println!("{stops} stops, {held} of them while the rank held a claim");
}

fn interrupt(rank: &Rank, traffic: &mut Traffic, wanted: u64) {
    let (pid, flood) = (rank.pid_of(SLEEPER), Arc::new(pattern(1, FLOOD_LEN)));
    let (mut stops, mut held, mut floods) = (0, 0, Vec::new());
    // Where the kernel copies nothing, the claims are those of device copies.
    while stops < wanted || held == 0 {
        let (resumed, pause) = (traffic.exchanged(SLEEPER), Duration::from_micros(random(3000)));
        while traffic.exchanged(SLEEPER) == resumed {
            traffic.step();
        }
        let started = Instant::now();
        while started.elapsed() < pause {
            traffic.step();
        }
        kill_process(pid, Signal::STOP).unwrap();
        while measure::status(pid, "State") != "T" {
            std::thread::sleep(Duration::from_micros(100));
        }
        traffic.cancel_receive(SLEEPER);
        held += u64::from(traffic.is_receive_held(SLEEPER));
        if stops < wanted && stops.is_multiple_of(FLOOD_EVERY) {
            let send = |_| traffic.endpoint.isend(flood.clone(), to(SLEEPER).tag(FLOOD_TAG));
            floods.extend((0..FLOOD).map(send));
        }
        // Some of the bystander's messages may have been on their way before the stop.
        let enough = traffic.exchanged(BYSTANDER) + 2 * ROUND;
        while traffic.exchanged(BYSTANDER) < enough {
            traffic.step();
        }
        kill_process(pid, Signal::CONT).unwrap();
        stops += 1;
    }
    for mut send in floods {
        traffic.endpoint.wait(&mut send).unwrap();
    }
    rank.post("over", &[]);
    eprintln!("stops {stops}\nheld {held}");
}

fn take_floods(traffic: &mut Traffic, count: u64) {
    for _ in 0..count {
        let mut receive = traffic.endpoint.irecv(vec![0_u8; FLOOD_LEN], from(0).tag(FLOOD_TAG));
        while traffic.endpoint.test(&mut receive).transpose().unwrap().is_none() {
            traffic.step();
        }
        assert_pattern(&receive.into_buffer().unwrap(), 1);
    }
}
