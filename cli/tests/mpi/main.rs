//! `nearwire mpi` against stand-ins. `scripts/test-mpi` runs it on real MPIs.

mod doctor;
mod links;
mod recognising;
mod rig;
mod settings;
#[allow(dead_code, reason = "other tests use the rest")]
#[path = "../support/mod.rs"]
mod support;
