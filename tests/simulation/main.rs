//! The simulation kit, and the properties of whole endpoints and links that are checked with it.
//!
//! `PROPTEST_CASES` sets the number of cases, and `PROPTEST_RNG_SEED` picks others.

mod delivery;
mod endings;
mod kit;
mod links;
mod matching;
mod memory;
mod names;
mod once;
mod plan;
mod traffic;

use proptest::test_runner::{Config, RngSeed};

fn config(cases: u32) -> Config {
    let mut config = Config { failure_persistence: None, ..Config::default() };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = cases;
    }
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}
