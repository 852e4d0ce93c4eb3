//! Properties of the ladder and of the two state machines.
//!
//! `PROPTEST_CASES` sets the number of cases, and `PROPTEST_RNG_SEED` picks others.

mod direct;
mod ladder;
mod piped;

use proptest::test_runner::{Config, RngSeed};

fn config() -> Config {
    let mut config = Config { failure_persistence: None, ..Config::default() };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = 5000;
    }
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}
