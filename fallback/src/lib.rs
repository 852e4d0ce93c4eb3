//! The decisions of nearwire's transfers: facts and events in, actions out.
//!
//! [`choose`] is the ladder. Every rung is then run by one of two state machines: [`direct`], in
//! which one copy goes from buffer to buffer, and [`piped`], in which the bytes pass through a
//! buffer of the library. A rung only supplies the copy. Nothing here does I/O.
//!
//! Most programs want the crate `nearwire`.
#![forbid(unsafe_code)]

pub mod direct;
mod ladder;
pub mod piped;
mod rung;
pub mod tuning;
mod verdict;

pub use ladder::{Choice, Class, Copiers, End, Facts, HEAP_RUN_MIN, Limits, Route, Routes, choose};
pub use rung::{Rung, Rungs};
pub use verdict::{Verdict, Why};
