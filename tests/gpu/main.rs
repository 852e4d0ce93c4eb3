//! GPU buffers from end to end, between real processes.
//!
//! Each case is written once and runs on the simulated driver and, where one card can show it, on
//! CUDA. Those need no cargo: run this binary with `--ignored cuda`.

#[macro_use]
mod both;
#[path = "../support/mod.rs"]
mod support;

mod buf;
mod rig;
mod routes;
mod rules;
mod views;

mod ahead;
mod background;
mod bad_input;
mod bad_layouts;
mod captures;
mod contexts;
mod crowds;
mod failing_calls;
mod founding;
mod handles;
mod interruptions;
mod layouts;
mod leases;
mod lifetimes;
mod manual;
mod matrix;
mod parts;
mod put_get;
mod readiness;
mod refusals;
mod rocm;
mod several_gpus;
mod shutdown;
#[cfg(feature = "cudarc")]
mod slices;
mod spinning;
mod stopped_peers;
