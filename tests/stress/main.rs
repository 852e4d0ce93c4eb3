//! Real processes that are killed, stopped and kept busy. `scripts/stress` runs the full sizes.

mod kills;
mod loss;
mod measure;
mod soak;
mod stops;
#[path = "../support/mod.rs"]
mod support;
mod traffic;
