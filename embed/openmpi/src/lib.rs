//! The BTL `nearwire`, for Open MPI 4.1 and 5.0.
//!
//! Open MPI loads this library under the name `mca_btl_nearwire.so`, and its PML `ob1` does the
//! matching and the datatypes. A fragment is one record of a [`nearwire::link::Link`], a
//! registration is an exposure, and `get` and `put` are the link's own.
//!
//! The library links no part of Open MPI. `abi` declares the layouts, and `host` finds the symbols
//! in the process that has loaded it. `calls` turns each of Open MPI's calls into one on `Btl`,
//! which owns the parts and passes on their outcomes.
#![allow(unsafe_code, reason = "every function here calls Open MPI or is called by it")]

mod abi;
mod atomics;
mod btl;
mod calls;
mod component;
mod convertor;
mod fragment;
mod host;
mod library;
mod modex;
mod ob1;
mod operations;
mod outbox;
mod peers;
mod registration;
mod report;
#[cfg(feature = "sim")]
mod sim;
mod state;
mod swaps;
mod tcp;
