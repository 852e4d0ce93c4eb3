//! Whole ranks, under many schedules and faults.

use model_check::Version;
use model_check::sum::sum;
use nearwire::ErrorKind;
use nearwire::sim::{FailureKind, Fault, Rank, Simulation};

/// Every sum is right, or else a rank was lost.
fn rounds(rank: &Rank, version: Version) {
    let Ok(mut endpoint) = rank.join() else { return };
    for round in 1..=3 {
        match sum(&mut endpoint, round, version) {
            Ok(total) => assert!(total.is_none_or(|total| total == 3 * round), "a wrong sum"),
            Err(error) => return assert_eq!(error.kind(), ErrorKind::PeerLost),
        }
    }
}

#[test]
fn the_simulation_finds_the_planted_bug_and_replays_it() {
    let (simulation, code) = (Simulation::new(3), |rank: &Rank| rounds(rank, Version::Planted));
    let failure = simulation.check(0..200, code).unwrap_err();
    assert_eq!(failure.kind(), FailureKind::Panic);
    assert!(failure.to_string().contains("a wrong sum"), "{failure}");
    assert_eq!(simulation.run(failure.seed(), code), Err(failure));
}

#[test]
fn the_corrected_version_passes_even_if_a_rank_is_killed() {
    for simulation in [Simulation::new(3), Simulation::new(3).fault(2, Fault::Kill, 0..4)] {
        simulation.check(0..200, |rank| rounds(rank, Version::Corrected)).unwrap();
    }
}
