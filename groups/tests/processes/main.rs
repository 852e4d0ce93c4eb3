//! Groups and channels between real processes.
//!
//! A channel's cases run on the simulated driver and on CUDA. Those need no cargo: run this binary
//! with `--ignored cuda`.

#[macro_use]
#[path = "../../../tests/gpu/both.rs"]
mod both;
#[allow(dead_code, reason = "shared with the core's tests")]
#[path = "../../../tests/gpu"]
mod shared {
    pub mod buf;
    pub mod rig;
    pub mod rules;
    pub mod views;
}
#[path = "../../../tests/support/mod.rs"]
mod support;

mod cases;
mod reference;
mod station;
mod team;

mod breaks;
mod buffers;
mod collectives;
mod deaths;
mod disagreements;
mod exchanges;
mod failures;
mod forming;
mod graphs;
mod heap;
mod ladder;
mod scale;
mod waiting;

use shared::{buf, rig, rules, views};
